//! What the studies of scaling share: curves, their fits, shares of time and rankings.

use anyhow::Result;

use super::{fastest, kernels, layout, rate, series};
use crate::bench::fit::Amdahl;
use crate::bench::grouping::groups;
use crate::bench::html::Page;
use crate::bench::plot::{Bars, Lines, Scale, Series};
use crate::bench::row::{Row, Varies};
use crate::bench::units::{figure, percent, seconds, shown, times};

/// Rows that differ only in their ranks, or only in their threads.
pub(super) struct Curve<'a> {
    pub(super) varies: Varies,
    /// The first is the one that the others are measured against.
    rows: Vec<&'a Row>,
}

/// The curves whose first point was measured.
pub(super) fn curves<'a>(rows: &[&'a Row]) -> Vec<Curve<'a>> {
    let work = |row: &'a Row| (&row.case, row.size, row.link(), &row.algorithm);
    let varied = rows.iter().copied().filter(|row| row.varies.is_some());
    let curves = groups(varied, |row| (work(row), &row.strategy, row.varies));
    let curves = curves.into_iter().filter_map(|((shared, _, varies), mut members)| {
        let starts = rows.iter().filter(|row| row.varies.is_none() && work(row) == shared);
        let suits =
            |row: &&&Row| varies == Some(Varies::Threads) || row.threads == members[0].threads;
        members.insert(0, starts.filter(suits).min_by_key(|row| row.threads)?);
        Some(Curve { varies: varies?, rows: members })
    });
    curves.collect()
}

impl<'a> Curve<'a> {
    /// The row with the most cores.
    pub(super) fn last(&self) -> &'a Row {
        self.rows[self.rows.len() - 1]
    }

    pub(super) fn over(&self) -> String {
        match self.varies {
            Varies::Ranks => format!("ranks ({})", self.last().link()),
            Varies::Threads => "threads".into(),
        }
    }

    /// The cores of `row` in multiples of the first row's.
    fn workers(&self, row: &Row) -> f64 {
        row.cores() / self.rows[0].cores()
    }

    /// A ratio of rates, so that it also holds where the work grows with the ranks.
    fn speed_up(&self, row: &Row) -> Option<f64> {
        Some(row.rate? / self.rows[0].rate?)
    }

    fn fitting(&self) -> impl Iterator<Item = &'a Row> {
        self.rows.iter().copied().filter(|row| row.fits())
    }

    /// Amdahl's law is about a fixed amount of work.
    fn fit(&self) -> Option<Amdahl> {
        let is_fixed = self.last().case != "weak" && self.last().batch == self.rows[0].batch;
        let points = self.fitting().filter_map(|row| Some((self.workers(row), row.seconds?)));
        Amdahl::fit(&points.collect::<Vec<_>>()).filter(|_| is_fixed)
    }

    fn speed_ups(&self, name: String) -> Series {
        let point = |row: &Row| Some((self.workers(row), self.speed_up(row)?));
        let mut series = series(name, &self.rows, point);
        // Any law passes through two points.
        if let (Some(fit), Some(first), [_, _, .., (most, _)]) =
            (self.fit(), self.rows[0].seconds, &series.points[..])
        {
            let steps = (0..=32).map(|step| most.powf(f64::from(step) / 32.0));
            series.fit = steps.map(|workers| (workers, first / fit.time(workers))).collect();
        }
        series
    }

    fn efficiencies(&self, name: String) -> Series {
        series(name, &self.rows, |row| {
            Some((self.workers(row), 100.0 * self.speed_up(row)? / self.workers(row)))
        })
    }
}

/// Speed-up and efficiency, side by side.
pub(super) fn plots(
    page: &mut Page,
    study: &str,
    title: &str,
    curves: &[&Curve],
    name: fn(&Curve) -> String,
) -> Result<()> {
    let all = |varies| curves.iter().all(|curve| curve.varies == varies);
    let x = match curves.iter().all(|curve| curve.rows[0].threads == 1) {
        _ if all(Varies::Ranks) => "Ranks",
        true if all(Varies::Threads) => "Threads",
        true => "Ranks × threads",
        false => "Ranks × threads, relative to the first point",
    };
    let speed_up = Lines {
        title: format!("Speed-up: {title}"),
        x: (x, Scale::Doubling),
        y: ("Speed-up", Scale::Ratio),
        series: curves.iter().map(|curve| curve.speed_ups(name(curve))).collect(),
        ideal: Some(|workers| workers),
    };
    let efficiency = Lines {
        title: format!("Efficiency: {title}"),
        x: (x, Scale::Doubling),
        y: ("Speed-up over ideal, %", Scale::Linear),
        series: curves.iter().map(|curve| curve.efficiencies(name(curve))).collect(),
        ideal: Some(|_| 100.0),
    };
    [speed_up, efficiency].iter().try_for_each(|it| page.plot(&format!("{study} {}", it.title), it))
}

pub(super) fn amdahl(page: &mut Page, curves: &[Curve]) {
    let cells = curves.iter().filter_map(|curve| {
        let (fit, most) = (curve.fit()?, curve.fitting().last()?);
        let (points, speed_up) = (curve.fitting().count(), curve.speed_up(most)?);
        let limit = (0.0 < fit.serial && fit.serial <= 1.0).then(|| 1.0 / fit.serial);
        Some(vec![
            ("Case", most.case.clone()),
            ("Size", most.size.to_string()),
            ("Over", curve.over()),
            ("Strategy", most.strategy_shown()),
            ("Algorithm", kernels::algorithm(most).into()),
            ("Up to", layout(most)),
            ("Speed-up", times(speed_up)),
            ("Efficiency", percent(speed_up / curve.workers(most))),
            ("Serial fraction", percent(fit.serial)),
            ("Limit", shown(limit, |limit| figure(limit) + "×")),
            ("Points", points.to_string()),
            ("Residual", shown((points > 2).then_some(fit.residual), percent)),
        ])
    });
    let cells: Vec<_> = cells.collect();
    if cells.is_empty() {
        return;
    }
    page.add("h3", "Amdahl's law");
    page.add(
        "p",
        "time = t × (s + (1 − s) / p), with t and the serial fraction s fitted by least squares of \
         the relative error, over all points that fit the cores. Above 100%, more cores slow the \
         job down; below 0, they gain more than their number. Two points are met exactly, so such \
         a fit restates the speed-up and cannot test the law.",
    );
    page.table(cells);
}

/// Where the time of several ranks goes, with a chart for each transport.
pub(super) fn shares<'a>(
    page: &mut Page,
    study: &str,
    rows: impl Iterator<Item = &'a Row>,
    name: fn(&Row) -> String,
) -> Result<()> {
    let rows = rows.filter(|row| row.ranks > 1 && row.fits() && row.shares().is_some());
    for (index, (link, rows)) in groups(rows, |row| row.link()).into_iter().enumerate() {
        if index == 0 {
            page.add("h3", "Where the time goes");
        }
        let bar = |row: &&Row| Some((name(row), row.shares()?.map(|share| 100.0 * share).to_vec()));
        let chart = Bars {
            title: format!("Shares of time: {link}"),
            axis: "% of the time, as the mean of the ranks",
            parts: vec!["computation", "communication", "waiting"],
            bars: rows.iter().filter_map(bar).collect(),
            ceiling: None,
        };
        page.plot(&format!("{study} {}", chart.title), &chart)?;
    }
    Ok(())
}

pub(super) fn best<'a>(page: &mut Page, rows: impl Iterator<Item = &'a Row>) {
    page.add("h3", "The best configuration for each size");
    let sizes = groups(rows, |row| (&row.case, row.size, row.link()));
    page.table(sizes.into_iter().filter_map(|((case, size, link), rows)| {
        let best = fastest(rows)?;
        Some(vec![
            ("Case", case.clone()),
            ("Size", size.to_string()),
            ("Transport", link),
            ("Best", layout(best)),
            ("Strategy", if best.ranks > 1 { best.strategy_shown() } else { String::new() }),
            ("Algorithm", kernels::algorithm(best).into()),
            ("Time", shown(best.seconds, seconds)),
            ("Spread", shown(best.spread, percent)),
            ("Rate", rate(best)),
        ])
    }));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::row::Status;

    #[test]
    fn oversubscribed_points_are_drawn_apart_and_not_fitted() {
        let row = |ranks: usize, seconds: f64| Row {
            status: Status::Ok,
            ranks,
            threads: 1,
            varies: (ranks > 1).then_some(Varies::Ranks),
            oversubscribed: ranks > 4,
            seconds: Some(seconds),
            rate: Some(1.0 / seconds),
            ..Row::default()
        };
        let rows = [row(1, 8.0), row(2, 5.0), row(4, 3.5), row(8, 0.1)];
        let curves = curves(&rows.each_ref());
        assert!((curves[0].fit().unwrap().serial - 0.25).abs() < 1e-9);
        let series = curves[0].speed_ups(String::new());
        assert_eq!((series.points[1], series.points.len()), ((2.0, 1.6), 3));
        assert_eq!(series.oversubscribed, [(8.0, 80.0)]);
        assert_eq!(fastest(&rows).unwrap().ranks, 4);
    }
}
