use crate::{MAX_LANES, Real, Target, Vector, dispatch};

/// Writes the transpose of `from`, a dense matrix with `columns` columns, densely to `to`.
///
/// # Panics
/// Unless both sides of the matrix are whole numbers of vectors, and `to` is as long as `from`.
pub fn transpose<R: Real>(target: Target, from: &[R], columns: usize, to: &mut [R]) {
    if !from.is_empty() {
        dispatch!(target, |simd| by_squares::<R::Vector<_>>(simd, from, columns, to));
    }
}

#[inline(always)]
fn by_squares<V: Vector>(simd: V::Simd, from: &[V::Scalar], columns: usize, to: &mut [V::Scalar]) {
    let (lanes, rows) = (V::LANES, from.len() / columns);
    assert!(rows % lanes == 0 && columns.is_multiple_of(lanes) && to.len() == from.len());
    for row in (0..rows).step_by(lanes) {
        for column in (0..columns).step_by(lanes) {
            let mut square = [V::splat(simd, Real::ZERO); MAX_LANES];
            for i in 0..lanes {
                square[i] = V::load(simd, &from[(row + i) * columns + column..]);
            }
            transpose_square(&mut square);
            for i in 0..lanes {
                square[i].store(&mut to[(column + i) * rows + row..]);
            }
        }
    }
}

/// Transposes the square that the first [`LANES`](Vector::LANES) vectors make.
#[inline(always)]
#[doc(hidden)]
pub fn transpose_square<V: Vector>(square: &mut [V; MAX_LANES]) {
    let lanes = V::LANES;
    // A perfect shuffle rotates each element's (row, lane) index by one bit, so after
    // log₂(lanes) of them the two have changed places.
    for _ in 0..lanes.ilog2() {
        let before = *square;
        for i in 0..lanes / 2 {
            (square[2 * i], square[2 * i + 1]) = before[i].interleave(before[i + lanes / 2]);
        }
    }
}
