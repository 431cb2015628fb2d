//! Least-squares fits of the two laws that explain most scaling.
//!
//! Both are lines, and both minimise relative errors: times span decades, and absolute errors
//! would let the longest alone decide.

/// `y = intercept + slope · x`.
struct Line {
    intercept: f64,
    slope: f64,
    /// The root mean square of the relative errors.
    residual: f64,
}

impl Line {
    /// There is none without two different `x`, or with a `y` that is not positive.
    fn through(points: &[(f64, f64)]) -> Option<Self> {
        let varied = points.iter().any(|point| point.0 != points[0].0);
        if !varied || !points.iter().all(|&(x, y)| x.is_finite() && y.is_finite() && y > 0.0) {
            return None;
        }
        let weighted = |term: &dyn Fn(f64, f64) -> f64| -> f64 {
            points.iter().map(|&(x, y)| term(x, y) / (y * y)).sum()
        };
        let weight = weighted(&|_, _| 1.0);
        let (mean_x, mean_y) = (weighted(&|x, _| x) / weight, weighted(&|_, y| y) / weight);
        let slope =
            weighted(&|x, y| (x - mean_x) * (y - mean_y)) / weighted(&|x, _| (x - mean_x).powi(2));
        let intercept = mean_y - slope * mean_x;
        let squares = weighted(&|x, y| (intercept + slope * x - y).powi(2));
        Some(Self { intercept, slope, residual: (squares / points.len() as f64).sqrt() })
    }
}

/// `time = single · (serial + (1 − serial) / workers)`.
pub(super) struct Amdahl {
    /// The fitted time of one worker, which is as noisy as any other and so is not taken as given.
    pub(super) single: f64,
    /// Above 1 where workers slow the job down, and below 0 where they gain more than their number.
    pub(super) serial: f64,
    pub(super) residual: f64,
}

impl Amdahl {
    /// From pairs of workers and time.
    pub(super) fn fit(points: &[(f64, f64)]) -> Option<Self> {
        let points: Vec<_> = points.iter().map(|&(workers, time)| (1.0 / workers, time)).collect();
        let Line { intercept, slope, residual } = Line::through(&points)?;
        let single = intercept + slope;
        (single > 0.0).then_some(Self { single, serial: intercept / single, residual })
    }

    pub(super) fn time(&self, workers: f64) -> f64 {
        self.single * (self.serial + (1.0 - self.serial) / workers)
    }
}

/// `time = alpha + beta · bytes`.
pub(super) struct AlphaBeta {
    pub(super) alpha: f64,
    pub(super) beta: f64,
    pub(super) residual: f64,
}

impl AlphaBeta {
    /// From pairs of bytes and time.
    pub(super) fn fit(points: &[(f64, f64)]) -> Option<Self> {
        let Line { intercept, slope, residual } = Line::through(points)?;
        Some(Self { alpha: intercept, beta: slope, residual })
    }

    pub(super) fn time(&self, bytes: f64) -> f64 {
        self.alpha + self.beta * bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `law` at each of `places`, in turn too high and too low by `noise`.
    fn sampled(places: &[f64], noise: f64, law: impl Fn(f64) -> f64) -> Vec<(f64, f64)> {
        let signs = [1.0, -1.0].into_iter().cycle();
        places.iter().zip(signs).map(|(&x, sign)| (x, law(x) * (1.0 + sign * noise))).collect()
    }

    fn assert_near(found: f64, known: f64, tolerance: f64) {
        assert!((found / known - 1.0).abs() <= tolerance, "{found} is not {known}");
    }

    #[test]
    fn amdahl_recovers_the_serial_fraction() {
        let workers = [1.0, 2.0, 3.0, 4.0, 8.0, 16.0, 32.0, 64.0];
        for serial in [0.02, 0.3, 0.9, 1.5] {
            let law = |workers: f64| 7.0 * (serial + (1.0 - serial) / workers);
            for (noise, tolerance) in [(0.0, 1e-9), (0.03, 0.05)] {
                let fit = Amdahl::fit(&sampled(&workers, noise, law)).unwrap();
                assert_near(fit.serial, serial, tolerance);
                assert_near(fit.single, 7.0, tolerance);
                assert_near(fit.time(5.0), law(5.0), tolerance);
                assert!((fit.residual - noise).abs() < 0.005, "{}", fit.residual);
            }
        }
    }

    #[test]
    fn alpha_beta_recovers_a_latency_far_below_the_longest_time() {
        let sizes: Vec<_> = (2..14).map(|power| 4_f64.powi(power)).collect();
        for (noise, tolerance) in [(0.0, 1e-9), (0.05, 0.03)] {
            let fit = AlphaBeta::fit(&sampled(&sizes, noise, |size| 20e-6 + 8e-9 * size)).unwrap();
            assert_near(fit.alpha, 20e-6, tolerance);
            assert_near(fit.beta, 8e-9, tolerance);
        }
    }

    #[test]
    fn too_little_gives_no_fit() {
        let nan = [(1.0, 1.0), (2.0, f64::NAN)];
        for points in [&[][..], &[(2.0, 1.0)], &[(2.0, 1.0), (2.0, 1.1)], &nan] {
            assert!(Amdahl::fit(points).is_none() && AlphaBeta::fit(points).is_none());
        }
    }
}
