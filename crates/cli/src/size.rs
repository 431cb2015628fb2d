//! Numbers of bytes on the command line.

/// A decimal number with an optional `K`, `M` or `G`, which are powers of 1024 as in nccl-tests,
/// also when written as `MB` or `MiB`.
pub(crate) fn parse(text: &str) -> Result<usize, &'static str> {
    const WRONG: &str = "expected a number of bytes with an optional K, M or G, as in 1.5G";
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    let power = match &*unit.trim().to_ascii_uppercase() {
        "" | "B" => 0,
        "K" | "KB" | "KIB" => 1,
        "M" | "MB" | "MIB" => 2,
        "G" | "GB" | "GIB" => 3,
        _ => return Err(WRONG),
    };
    let bytes = number.parse::<f64>().map_err(|_| WRONG)? * 1024_f64.powi(power);
    if bytes < isize::MAX as f64 { Ok(bytes as usize) } else { Err("no buffer can be so large") }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::parse;

    #[test]
    fn sizes_read_as_in_nccl_tests() {
        let sizes = ["0", "8", "1k", "1.5G", "2MiB", "4 KB"].map(parse);
        assert_eq!(sizes, [0, 8, 1024, 3 << 29, 2 << 20, 4096].map(Ok));
        for wrong in ["", "M", "-1", "1T", "1.2.3", "nan", "99999999999999G", "1Gbit", "1M,2M"] {
            assert!(parse(wrong).is_err(), "{wrong}");
        }
    }

    proptest! {
        #![proptest_config(crate::tests::seeded())]

        #[test]
        fn any_text_is_a_size_or_an_error(text in "[0-9.]{0,25}([KMG]|\\PC{0,3})") {
            prop_assert!(parse(&text).ok().is_none_or(|bytes| bytes <= isize::MAX as usize));
        }
    }
}
