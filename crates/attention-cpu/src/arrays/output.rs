//! From the kernels' dense rows to the caller's arrays.

use headspan_attention::{Accumulator, Error, Order, Output, Problem, Result};
use headspan_tensor::{Cpu, Device, Element};
use ndarray::{Array, ArrayViewMut, ArrayViewMut4, Axis, Dimension, s};

const WHOLE: &str = "the shape has one element for each that was computed or filled";

/// Gives an output with at most four axes exactly four. Fails unless it then has this shape.
pub(super) fn check<O, D: Dimension>(
    out: ArrayViewMut<'_, O, D>,
    shape: [usize; 4],
) -> Result<ArrayViewMut4<'_, O>> {
    const AXES: [&str; 4] = [
        "the batch size of the output",
        "the number of heads of the output",
        "the number of tokens of the output",
        "the width of the output",
    ];
    let out = with_four_axes(out);
    for axis in 0..4 {
        Error::check_eq(AXES[axis], out.shape()[axis], shape[axis])?;
    }
    Ok(out)
}

fn with_four_axes<O, D: Dimension>(out: ArrayViewMut<'_, O, D>) -> ArrayViewMut4<'_, O> {
    let mut out = out.into_dyn();
    (out.ndim()..4).for_each(|_| out.insert_axis_inplace(Axis(0)));
    out.into_dimensionality().expect("the queries have as many axes, and at most four")
}

/// Lets `attend` write to `out` itself where it can, and otherwise to rows that are then copied.
pub(super) fn write<A: Accumulator, O: Element>(
    cpu: &Cpu,
    problem: &Problem,
    mut out: ArrayViewMut4<O>,
    attend: impl FnOnce(Output<Cpu, A>) -> Result<()>,
) -> Result<()> {
    let len = problem.rows().saturating_mul(problem.heads.value_dim);
    if O::DTYPE == A::DTYPE && len == out.len() {
        for (order, axes) in [(Order::HeadMajor, [0, 1, 2, 3]), (Order::TokenMajor, [0, 2, 1, 3])] {
            if let Some(dense) = out.view_mut().permuted_axes(axes).into_slice() {
                return attend(
                    Output::<Cpu, A>::new(bytemuck::cast_slice_mut(dense)).in_order(order),
                );
            }
        }
    }
    let mut rows = cpu.zeros::<A>(len)?;
    attend(Output::<Cpu, A>::new(&mut rows).in_order(Order::HeadMajor))?;
    spread(problem, &rows, out, 0.0);
    Ok(())
}

/// Head-major `rows` of `dim`, shaped like the queries, with `filler` past each sequence's last.
pub(super) fn padded<A: Element, D: Dimension>(
    cpu: &Cpu,
    problem: &Problem,
    rows: Vec<A>,
    mut shape: D,
    dim: usize,
    filler: f64,
) -> Result<Array<A, D>> {
    let last = shape.ndim() - 1;
    shape[last] = dim;
    let len = shape.size_checked().unwrap_or(usize::MAX);
    if rows.len() == len {
        return Ok(Array::from_shape_vec(shape, rows).expect(WHOLE));
    }
    let mut padded = Array::from_shape_vec(shape, cpu.zeros(len)?).expect(WHOLE);
    spread(problem, &rows, with_four_axes(padded.view_mut()), filler);
    Ok(padded)
}

/// Rounds head-major `rows` into their places, with `filler` past each sequence's queries.
fn spread<A: Element, O: Element>(
    problem: &Problem,
    rows: &[A],
    mut out: ArrayViewMut4<O>,
    filler: f64,
) {
    let mut rows = rows.chunks_exact(out.dim().3);
    for (_, queries, _) in problem.placed() {
        out.slice_mut(s![queries.sequence, .., queries.len.., ..]).fill(O::from_f64(filler));
        let mut used = out.slice_mut(s![queries.sequence, .., ..queries.len, ..]);
        for (mut to, from) in used.rows_mut().into_iter().zip(&mut rows) {
            match to.as_slice_mut() {
                Some(to) => round(from, to),
                None => {
                    to.iter_mut().zip(from).for_each(|(to, from)| *to = O::from_f64(from.to_f64()))
                }
            }
        }
    }
}

fn round<A: Element, O: Element>(from: &[A], to: &mut [O]) {
    use bytemuck::{cast_slice, cast_slice_mut};
    use half::slice::HalfFloatSliceExt;
    use headspan_tensor::{DType, bf16, f16};
    match (A::DTYPE, O::DTYPE) {
        (DType::F32, DType::F16) => {
            cast_slice_mut::<O, f16>(to).convert_from_f32_slice(cast_slice(from))
        }
        (DType::F32, DType::Bf16) => {
            cast_slice_mut::<O, bf16>(to).convert_from_f32_slice(cast_slice(from))
        }
        _ => to.iter_mut().zip(from).for_each(|(to, from)| *to = O::from_f64(from.to_f64())),
    }
}
