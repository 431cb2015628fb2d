//! Figures as people read them.

/// Three significant digits, or all those before the point, without trailing zeros.
pub(super) fn figure(value: f64) -> String {
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 9.0) as usize;
    let text = format!("{value:.decimals$}");
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
}

pub(super) fn seconds(value: f64) -> String {
    in_units(value, &[(1e-9, "ns"), (1e-6, "µs"), (1e-3, "ms"), (1.0, "s")])
}

pub(super) fn bytes(value: f64) -> String {
    let [kibi, mebi, gibi] = [10, 20, 30].map(|power| f64::from(1 << power));
    in_units(value, &[(1.0, "B"), (kibi, "KiB"), (mebi, "MiB"), (gibi, "GiB")])
}

fn in_units(value: f64, units: &[(f64, &str)]) -> String {
    let (scale, unit) =
        units.iter().rfind(|unit| value.abs() >= 0.9995 * unit.0).unwrap_or(&units[0]);
    format!("{}\u{a0}{unit}", figure(value / scale))
}

pub(super) fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub(super) fn times(ratio: f64) -> String {
    format!("{ratio:.2}×")
}

/// The text for a value that may be missing.
pub(super) fn shown(value: Option<f64>, text: impl Fn(f64) -> String) -> String {
    value.map(text).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_short() {
        let figures = [0.0, 0.125, 1.0, 99.96, 4096.0, -2.345_1].map(figure);
        assert_eq!(figures, ["0", "0.125", "1", "100", "4096", "-2.35"]);
        let with_units = [seconds(0.000_999_9), seconds(12.34), bytes(4_194_304.0)];
        assert_eq!(with_units.map(|text| text.replace('\u{a0}', " ")), ["1 ms", "12.3 s", "4 MiB"]);
    }
}
