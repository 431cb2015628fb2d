//! Axes that reach a little past their data, with round ticks.

use std::ops::Range;

use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter};

use crate::bench::units::{bytes, figure, seconds};

const MOST_TICKS: f64 = 8.0;
/// The room beyond the outer ticks, as a share of the axis, so that no marker is cut.
const PADDING: f64 = 0.04;
/// No measurement comes near these bounds, inside which the ticks' arithmetic cannot overflow.
const MAGNITUDES: Range<f64> = 1e-30..1e30;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::bench) enum Scale {
    /// From zero.
    Linear,
    /// Logarithmic, with ticks at powers of two.
    Doubling,
    /// The same, with ticks in between where there is room.
    Ratio,
    Bytes,
    /// Logarithmic, with ticks at powers of ten.
    Seconds,
}

impl Scale {
    pub(super) fn holds(self, value: f64) -> bool {
        MAGNITUDES.contains(&value) || (self == Self::Linear && value == 0.0)
    }
}

#[derive(Clone)]
pub(super) struct Ticks {
    ticks: Vec<(f64, String)>,
    range: Range<f64>,
    is_logarithmic: bool,
}

impl Ticks {
    pub(super) fn around(scale: Scale, values: impl Iterator<Item = f64>) -> Self {
        let extend = |(low, high): (f64, f64), (value, _)| (low.min(value), high.max(value));
        let values = values.filter(|&value| scale.holds(value)).map(|value| (value, value));
        let (low, high) = values.reduce(extend).unwrap_or((1.0, 1.0));
        match scale {
            Scale::Linear => Self::linear(high.max(MAGNITUDES.start)),
            Scale::Doubling => Self::logarithmic(2.0, low, high, figure),
            Scale::Ratio => Self::logarithmic(2.0, low, high, figure).subdivided(),
            Scale::Bytes => Self::logarithmic(2.0, low, high, bytes),
            Scale::Seconds => Self::logarithmic(10.0, low, high, seconds),
        }
    }

    fn linear(high: f64) -> Self {
        let decade = 10_f64.powf((high / MOST_TICKS).log10().floor());
        let mut steps = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * decade);
        let step = steps.find(|step| high / step <= MOST_TICKS).unwrap_or(10.0 * decade);
        let count = (high / step - 1e-6).ceil();
        let ticks = (0..=count as u32).map(|index| f64::from(index) * step);
        Self {
            ticks: ticks.map(|tick| (tick, figure(tick))).collect(),
            range: 0.0..count * step * (1.0 + PADDING),
            is_logarithmic: false,
        }
    }

    fn logarithmic(base: f64, low: f64, high: f64, label: fn(f64) -> String) -> Self {
        let first = (low.log(base) + 1e-6).floor();
        let span = ((high.log(base) - 1e-6).ceil() - first).max(1.0);
        let step = (span / MOST_TICKS).ceil();
        let count = (span / step).ceil();
        let ticks = (0..=count as u32).map(|index| base.powf(first + f64::from(index) * step));
        let span = count * step;
        Self {
            ticks: ticks.map(|tick| (tick, label(tick))).collect(),
            range: base.powf(first - PADDING * span)..base.powf(first + (1.0 + PADDING) * span),
            is_logarithmic: true,
        }
    }

    fn subdivided(mut self) -> Self {
        let parts = match self.ticks.len() {
            ..=3 => 4,
            4 | 5 => 2,
            _ => 1,
        };
        let last = self.ticks.pop();
        let up_to_double =
            |tick| (0..parts).map(move |part| tick * (1.0 + f64::from(part) / f64::from(parts)));
        let ticks = self.ticks.iter().flat_map(|tick| up_to_double(tick.0));
        self.ticks = ticks.map(|tick| (tick, figure(tick))).chain(last).collect();
        self
    }

    /// From the top down, at 0, −1 and so on.
    pub(super) fn named(names: &[String]) -> Self {
        let places = (0..).map(|index| -f64::from(index));
        Self {
            ticks: places.zip(names.iter().cloned()).collect(),
            range: 0.5 - names.len() as f64..0.5,
            is_logarithmic: false,
        }
    }

    /// The first and the last tick.
    pub(super) fn ends(&self) -> [f64; 2] {
        [0, self.ticks.len() - 1].map(|index| self.ticks[index].0)
    }

    pub(super) fn covers(&self, value: f64) -> bool {
        self.range.contains(&value)
    }
}

impl Ranged for Ticks {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (from, to): (i32, i32)) -> i32 {
        let [start, end, value] = [self.range.start, self.range.end, *value]
            .map(|value| if self.is_logarithmic { value.ln() } else { value });
        let share = ((value - start) / (end - start)).clamp(0.0, 1.0);
        from + (share * f64::from(to - from)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, _: Hint) -> Vec<f64> {
        self.ticks.iter().map(|tick| tick.0).collect()
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

impl ValueFormatter<f64> for Ticks {
    fn format_ext(&self, value: &f64) -> String {
        self.ticks.iter().find(|tick| tick.0 == *value).map_or(String::new(), |tick| tick.1.clone())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn an_axis_covers_its_data_with_few_ticks(powers in prop::collection::vec(-9.0..12.0, 1..5)) {
            let values = || powers.iter().map(|&power: &f64| 10_f64.powf(power));
            for scale in [Scale::Linear, Scale::Ratio, Scale::Bytes, Scale::Seconds] {
                let axis = Ticks::around(scale, values().chain([f64::NAN, f64::INFINITY, -1.0]));
                prop_assert!(values().all(|value| axis.covers(value)));
                prop_assert!((2..=9).contains(&axis.ticks.len()));
            }
        }
    }
}
