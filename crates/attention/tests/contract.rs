//! Positions, masks, merging and the checks on a problem.

use headspan_attention::*;
use headspan_tensor::Cpu;
use proptest::prelude::*;

proptest! {
    #[test]
    fn positions_agree_with_a_plain_list(
        (start, len) in (0..40_usize, 0..60_usize),
        (period, first, width) in (1..12_usize, 0..12_usize, 0..12_usize),
        cut in 0..20_usize,
    ) {
        let owned = first..first + width;
        let all = (start..start + len).filter(|position| owned.contains(&(position % period)));
        let listed: Vec<_> = all.skip(cut).collect();
        let positions = Positions::interleaved(start..start + len, period, owned).slice(cut..99);

        prop_assert_eq!(&(0..positions.len()).map(|i| positions.at(i)).collect::<Vec<_>>(), &listed);
        prop_assert_eq!(&positions.runs().flat_map(|(_, run)| run).collect::<Vec<_>>(), &listed);
        for position in 0..110 {
            prop_assert_eq!(positions.count_below(position), listed.partition_point(|&p| p < position));
            prop_assert_eq!(positions.index_of(position), listed.binary_search(&position).ok());
        }
    }
}

fn picture(mask: &Mask, queries: usize, keys: usize) -> Vec<String> {
    let sequence = Sequence::whole(0, queries, keys);
    let cell = |query, key| if mask.bias(&sequence, 0, query, key).is_some() { '#' } else { '.' };
    (0..queries).map(|query| (0..keys).map(|key| cell(query, key)).collect()).collect()
}

#[test]
fn causal_masks_align_bottom_right() {
    assert_eq!(picture(&Mask::causal(), 2, 5), ["####.", "#####"]);
    assert_eq!(picture(&Mask::causal(), 5, 2), ["..", "..", "..", "#.", "##"]);
}

#[test]
fn sinks_outlive_the_window_but_stay_causal() {
    let mask = Mask::window(2).with_sinks(2);
    assert_eq!(picture(&mask, 5, 5), ["#....", "##...", "###..", "####.", "##.##"]);
}

#[test]
fn block_patterns_have_their_shapes() {
    let of = |layout| picture(&Mask::none().with_blocks(layout), 3, 5);
    let empty = BlockLayout::empty(1, 3, 5).unwrap();
    assert_eq!(of(empty.clone().local(1)), [".###.", "..###", "...##"]);
    assert_eq!(of(empty.clone().strided(2)), ["#.#.#", ".#.#.", "#.#.#"]);
    assert_eq!(of(empty.global(3)), ["#####", "###..", "###.."]);
}

#[test]
fn empty_results_merge_to_empty_and_leave_a_real_one_unchanged() {
    let (mut values, mut log) = ([0.0_f32; 2], [f32::NEG_INFINITY]);
    merge(&mut values, &mut log, &[0.0; 2], &[f32::NEG_INFINITY]).unwrap();
    assert_eq!((values, log), ([0.0; 2], [f32::NEG_INFINITY]));
    merge(&mut values, &mut log, &[0.3, -7.1], &[1.7]).unwrap();
    merge(&mut values, &mut log, &[0.0; 2], &[f32::NEG_INFINITY]).unwrap();
    assert_eq!((values, log), ([0.3, -7.1], [1.7]));
}

#[test]
fn a_wrong_problem_is_refused_with_its_values() {
    let refusal = |problem: Problem| problem.validate().unwrap_err().to_string();
    let problem = Problem::new(Heads::new(4, 2, 8), [(3, 5)]);
    assert!(refusal(Problem::new(Heads::new(5, 2, 8), [])).contains("5 query heads"));
    assert!(refusal(problem.clone().with_mask(Mask::window(0))).contains("window"));
    assert!(refusal(problem.clone().with_scale(f64::NAN)).contains("NaN"));
    let dense = DenseMask::new([1, 1, 3, 4], DenseValues::Boolean(vec![true; 12])).unwrap();
    assert_eq!(
        refusal(problem.clone().with_mask(Mask::none().with_dense(dense))),
        "the mask's number of keys is 4, but 5 was expected"
    );

    let short = Operand::<Cpu, f32>::new(&[0.0; 79], Layout::packed(2, 8));
    let error = problem.check_keys(&short, &short).unwrap_err();
    assert_eq!(error.to_string(), "k holds 79 elements, but 80 are needed");
}
