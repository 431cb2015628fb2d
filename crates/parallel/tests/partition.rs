//! Shares, grids and their refusals.

use headspan_parallel::{GridShape, Partition, Shares, Split, Strategy, Work};
use proptest::prelude::*;

proptest! {
    #[test]
    fn cuts_tile_the_whole_and_follow_the_shares(
        weights in prop::collection::vec(0..9_u8, 1..9),
        total in 0..5000_usize,
        unit in 1..20_usize,
    ) {
        let sum: f64 = weights.iter().map(|&weight| f64::from(weight)).sum();
        prop_assume!(sum > 0.0);
        let shares = Shares::new(weights.iter().map(|&weight| f64::from(weight) / 10.0).collect::<Vec<_>>()).unwrap();
        let mut end = 0;
        for (part, weight) in weights.into_iter().map(f64::from).enumerate() {
            let cut = shares.cut(part, total, unit);
            prop_assert_eq!(cut.start, end);
            prop_assert!((cut.len() as f64 - total as f64 * weight / sum).abs() <= 2.0 * unit as f64);
            let dealt = (0..1000).filter(|&job| shares.deal(job) == part).count();
            prop_assert!((dealt as f64 - 1000.0 * weight / sum).abs() <= 4.0);
            prop_assert!(weight > 0.0 || (cut.is_empty() && dealt == 0));
            end = cut.end;
        }
        prop_assert_eq!(end, total);
    }
}

#[test]
fn hybrid_finds_a_grid_for_any_rank_count() {
    let grid = |ranks, node_ranks| {
        let partition =
            Partition::new(&Split::new(Strategy::Hybrid), ranks, node_ranks, Work::Model);
        partition.unwrap().shape().to_string()
    };
    assert_eq!(
        [1, 2, 4, 6, 7].map(|ranks| grid(ranks, ranks)),
        ["1x1", "2x1", "2x2", "3x2", "7x1"]
    );
    assert_eq!(grid(16, 8), "8x2");
}

#[test]
fn a_wrong_split_is_refused_with_its_cause() {
    let refusal = |split: Split| Partition::new(&split, 4, 4, Work::Model).unwrap_err().to_string();
    assert!(
        refusal(Split::new(Strategy::Rows))
            .ends_with("auto, headwise, sequence, hybrid, data, pipeline")
    );
    assert!(refusal(Split::default().with_grid("3x2".parse().unwrap())).contains("3x2"));
    assert!(
        refusal(Split::new(Strategy::Data).with_grid("2x2".parse().unwrap())).contains("not data")
    );
    assert!(refusal(Split::default().with_shares(Shares::equal(3))).contains("3 shares"));
    for text in ["", "1,,2", "0,0", "-1,2", "nan,1", "inf,1", "1e308,1e308"] {
        let message = text.parse::<Shares>().unwrap_err().to_string();
        assert!(message.contains(text), "{message}");
    }
    for text in ["", "2", "0x2", "2x", "2x2x2"] {
        assert!(text.parse::<GridShape>().is_err(), "{text}");
    }
}
