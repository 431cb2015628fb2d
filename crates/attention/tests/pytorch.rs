//! Holds the reference against PyTorch's `scaled_dot_product_attention`, since agreeing with
//! itself cannot catch a wrong convention. `fixtures/write.py` writes the fixture.

use headspan_attention::{
    Attention, BlockLayout, DenseMask, DenseValues, Heads, Layout, Mask, Operand, Order, Output,
    Problem, Serial,
};
use headspan_tensor::Element;
use safetensors::SafeTensors;

fn tensor<T: Element>(name: &str) -> ([usize; 4], Vec<T>) {
    let file = SafeTensors::deserialize(include_bytes!("fixtures/pytorch.safetensors")).unwrap();
    let tensor = file.tensor(name).unwrap();
    let shape = std::array::from_fn(|axis| tensor.shape().get(axis).copied().unwrap_or(1));
    (shape, bytemuck::pod_collect_to_vec(tensor.data()))
}

fn problem(mask: Mask) -> Problem {
    let [batch, query, queries, key_dim] = tensor::<f64>("q").0;
    let [_, kv, keys, value_dim] = tensor::<f64>("v").0;
    let heads = Heads { query, kv, key_dim, value_dim };
    Problem::new(heads, vec![(queries, keys); batch]).with_mask(mask)
}

/// Compares the reference's result with the tensor `name`, and returns its log-sum-exp.
fn check(name: &str, problem: &Problem) -> Vec<f64> {
    let inputs = ["q", "k", "v"].map(tensor::<f64>);
    let [q, k, v] = inputs.each_ref().map(|&([_, heads, tokens, dim], ref values)| {
        Operand::<_, f64>::new(&values[..], Layout::batched(heads, tokens, dim))
    });
    let mut values = vec![f64::NAN; problem.rows() * problem.heads.value_dim];
    let mut log_sum_exp = vec![f64::NAN; problem.rows()];
    let out = Output::partial(&mut values[..], &mut log_sum_exp[..]).in_order(Order::HeadMajor);
    Serial::default().attend(problem, q, k, v, out).unwrap();
    assert_equals_tensor(&values, name);
    log_sum_exp
}

fn assert_equals_tensor(actual: &[f64], name: &str) {
    let (_, expected) = tensor::<f64>(name);
    assert_eq!(actual.len(), expected.len());
    for (index, (&ours, theirs)) in actual.iter().zip(expected).enumerate() {
        let agrees = ours == theirs || (ours - theirs).abs() < 1e-14;
        assert!(agrees, "{name}[{index}] is {ours}, and {theirs} in PyTorch");
    }
}

#[test]
fn grouped_heads_with_the_default_scale_and_another() {
    check("unmasked", &problem(Mask::none()));
    check("scaled", &problem(Mask::none()).with_scale(0.9));
}

#[test]
fn causal_masks_align_bottom_right() {
    check("causal", &problem(Mask::causal()));
    check("window", &problem(Mask::window(4)));
    check("sinks", &problem(Mask::window(4).with_sinks(2)));
}

#[test]
fn a_block_layout_counts_from_the_top_left() {
    let blocks = BlockLayout::empty(2, 5, 11).unwrap().with(|row, column| (row + column) % 3 == 0);
    check("blocks", &problem(Mask::none().with_blocks(blocks)));
}

#[test]
fn a_boolean_mask_broadcasts_and_may_hide_a_whole_row() {
    let (shape, flags) = tensor::<u8>("boolean_mask");
    let visible = DenseValues::Boolean(flags.iter().map(|&flag| flag != 0).collect());
    let mask = Mask::none().with_dense(DenseMask::new(shape, visible).unwrap());
    let log_sum_exp = check("boolean", &problem(mask));
    assert_equals_tensor(&log_sum_exp, "boolean_log_sum_exp");
    assert_eq!(log_sum_exp.last(), Some(&f64::NEG_INFINITY));
}

#[test]
fn an_additive_mask_comes_after_the_scale() {
    let (shape, biases) = tensor("additive_mask");
    let dense = DenseMask::new(shape, DenseValues::F64(biases)).unwrap();
    check("additive", &problem(Mask::none().with_dense(dense)));
}
