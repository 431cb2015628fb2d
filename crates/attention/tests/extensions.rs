//! The options that came after the first kernels, and what a kernel without them is given.

use headspan_attention::*;

fn picture(mask: &Mask, queries: usize, keys: usize) -> Vec<String> {
    let sequence = Sequence::whole(0, queries, keys);
    let cell = |query, key| if mask.bias(&sequence, 0, query, key).is_some() { '#' } else { '.' };
    (0..queries).map(|query| (0..keys).map(|key| cell(query, key)).collect()).collect()
}

#[test]
fn windows_alignment_and_key_lengths_have_their_shapes() {
    assert_eq!(picture(&Mask::around(1, 2), 4, 5), ["####.", ".####", "..###", "...##"]);
    assert_eq!(picture(&Mask::around(0, usize::MAX), 2, 4), ["..##", "...#"]);
    assert_eq!(picture(&Mask::around(usize::MAX, 1), 4, 2), ["..", "#.", "##", "##"]);
    assert_eq!(picture(&Mask::causal().with_top_left(), 2, 4), ["#...", "##.."]);
    assert_eq!(picture(&Mask::window(2).with_top_left(), 4, 2), ["#.", "##", ".#", ".."]);
    assert_eq!(picture(&Mask::causal().with_key_lengths([3]), 3, 4), ["##..", "###.", "###."]);
}

#[test]
fn alibi_grows_with_the_distance_on_both_sides_of_the_diagonal() {
    let (mask, sequence) = (Mask::none().with_alibi([9.0, 0.5]), Sequence::whole(0, 2, 4));
    let row = |mask: &Mask| [0, 1, 2, 3].map(|key| mask.bias(&sequence, 1, 0, key).unwrap());
    assert_eq!(row(&mask), [-1.0, -0.5, 0.0, -0.5]);
    assert_eq!(row(&mask.with_top_left()), [0.0, -0.5, -1.0, -1.5]);
}

#[test]
fn the_soft_cap_comes_before_the_bias() {
    let bias = DenseMask::new([1, 1, 1, 2], DenseValues::F64(vec![0.0, 3.0])).unwrap();
    let problem = Problem::new(Heads::new(1, 1, 1), [(1, 2)]).with_softcap(2.0);
    let problem = problem.with_mask(Mask::none().with_dense(bias));
    let [q, k, v] =
        [&[1.0][..], &[4.0, 0.0], &[1.0, 0.0]].map(|x| Operand::new(x, Layout::packed(1, 1)));
    let mut result = [f64::NAN];
    Serial::default().attend::<f64, f64>(&problem, q, k, v, Output::new(&mut result[..])).unwrap();
    assert!((result[0] - 1.0 / (1.0 + (3.0 - 2.0 * 2.0_f64.tanh()).exp())).abs() < 1e-15);
}

#[test]
fn a_kernel_without_extensions_gets_an_equal_dense_mask_or_nothing() {
    let mut problem = Problem::new(Heads::new(2, 1, 4), [(3, 6), (5, 4)]);
    problem.first_head = 1;
    for mask in [
        Mask::around(1, 2),
        Mask::causal().with_top_left(),
        Mask::window(2).with_key_lengths([5, 0]),
        Mask::causal().with_alibi([0.1, 0.2, 0.3]),
    ] {
        let problem = problem.clone().with_mask(mask);
        assert!(matches!(problem.validate(), Err(Error::Unsupported(_))));
        let lowered = problem.lowered(&[]).unwrap();
        lowered.validate().unwrap();
        for sequence in &problem.sequences {
            for (head, query, key) in
                ndarray::indices((3, sequence.total_queries, sequence.total_keys))
            {
                let bias = |mask: &Mask| mask.bias(sequence, head, query, key);
                assert_eq!(bias(&lowered.mask), bias(&problem.mask));
            }
        }
    }
    let refusal = problem.with_softcap(1.0).lowered(&[Extension::Alibi]).unwrap_err();
    assert_eq!(refusal.to_string(), "this kernel does not support soft-capping");
}

#[test]
fn wrong_options_are_refused_with_their_values() {
    let problem = || Problem::new(Heads::new(2, 1, 4), [(3, 6), (5, 4)]);
    let masked = |mask| problem().with_mask(mask);
    for (problem, words) in [
        (problem().with_softcap(0.0), "the soft cap must lie between 1e-30 and 1e30, but is 0"),
        (problem().with_softcap(f64::NAN), "but is NaN"),
        (masked(Mask::none().with_alibi([1.0])), "the number of ALiBi slopes is 1, but 2"),
        (masked(Mask::none().with_alibi([1.0, f64::INFINITY])), "slope must be finite in f32"),
        (masked(Mask::none().with_key_lengths([6])), "the number of key lengths is 1, but 2"),
        (masked(Mask::none().with_key_lengths([6, 5])), "a key length is 5, but can be at most 4"),
    ] {
        let error = Serial::default().plan(&problem).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
