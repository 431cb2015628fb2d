//! The micro-kernel of attention: a matrix with any strides times a narrow dense one.

use std::ptr::without_provenance;

use crate::{Real, Simd, Target, Vector, dispatch, prefetch};

/// The most vectors across a [`product`] on any instruction set.
pub const MAX_VECTORS: usize = 3;

/// The widest [`product`], which is also the fastest. Its tile, 8 × 3 or 6 × 2 vectors, fills three
/// quarters of the registers with sums and leaves a few to spare, without which the compiler spills.
pub fn product_width<R: Real>(target: Target) -> usize {
    fn vectors<S: Simd>(_: S) -> usize {
        if S::REGISTERS >= 32 { MAX_VECTORS } else { 2 }
    }
    dispatch!(target, |simd| vectors(simd)) * target.lanes::<R>()
}

/// The left side of a [`product`]. Its elements are broadcast one by one, so any strides do.
#[derive(Debug, Clone, Copy)]
pub struct Factor<'a, R> {
    /// Starts at row 0, depth 0.
    pub values: &'a [R],
    /// The distance between rows.
    pub row_stride: usize,
    /// The distance between steps along the sum.
    pub depth_stride: usize,
}

/// What a [`product`] does with its output's old values.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Update<'a, R> {
    /// `c = a b`
    Replace,
    /// `c = c · factor + a b`, with one factor per column.
    Rescale(&'a [R]),
}

/// Multiplies `a`, `[rows, depth]`, by the dense `b`, `[depth, width]`, into the dense `c`,
/// `[rows, width]`.
///
/// Each output is one chain of multiply-adds from zero, in order of depth. It does not depend on
/// the other columns, on the width, or on steps where its column of `b` is zero and `a` is finite.
///
/// # Panics
/// Unless `width` is whole vectors up to [`product_width`], and `a` covers the rows and the depth.
pub fn product<R: Real>(
    target: Target,
    a: Factor<R>,
    b: &[R],
    c: &mut [R],
    width: usize,
    update: Update<R>,
) {
    prefetching_product(target, (a, b, c), width, update, &[]);
}

/// A [`product`] that prefetches a few of the addresses in `lines` before each tile. All at once,
/// they would stall the core until most had arrived.
#[doc(hidden)]
pub fn prefetching_product<R: Real>(
    target: Target,
    matrices: Matrices<R>,
    width: usize,
    update: Update<R>,
    lines: &[usize],
) {
    dispatch!(target, |simd| choose_tile::<R::Vector<_>>(
        simd,
        #[inline(always)]
        |sums, a, b| a.mul_add(b, sums),
        matrices,
        width,
        update,
        lines
    ));
}

/// The two factors and the output.
type Matrices<'a, R> = (Factor<'a, R>, &'a [R], &'a mut [R]);

/// `step` adds the product of its last two arguments to the first.
#[inline(always)]
pub(crate) fn choose_tile<V: Vector>(
    simd: V::Simd,
    step: impl Fn(V, V, V) -> V + Copy,
    matrices: Matrices<V::Scalar>,
    width: usize,
    update: Update<V::Scalar>,
    lines: &[usize],
) {
    assert!(width.is_multiple_of(V::LANES));
    match (width / V::LANES, V::Simd::REGISTERS >= 32) {
        (1, _) => tiles::<V, 8, 1>(simd, step, matrices, update, lines),
        (2, true) => tiles::<V, 8, 2>(simd, step, matrices, update, lines),
        (2, false) => {
            // One or two tiles of four rows finish what those of six do not divide.
            let (a, b, c) = matrices;
            let rows = c.len() / width;
            let first = rows.saturating_sub([0, 7, 8, 3, 4, 0][rows % 6]);
            let (sixes, fours) = c.split_at_mut(first * width);
            let rest = Factor { values: a.values.get(first * a.row_stride..).unwrap_or(&[]), ..a };
            tiles::<V, 6, 2>(simd, step, (a, b, sixes), update, lines);
            tiles::<V, 4, 2>(simd, step, (rest, b, fours), update, &[]);
        }
        (3, true) => tiles::<V, 8, 3>(simd, step, matrices, update, lines),
        _ => panic!("this instruction set has no product {width} wide"),
    }
}

#[inline(always)]
fn tiles<V: Vector, const ROWS: usize, const VECTORS: usize>(
    simd: V::Simd,
    step: impl Fn(V, V, V) -> V,
    (a, b, c): Matrices<V::Scalar>,
    update: Update<V::Scalar>,
    lines: &[usize],
) {
    let width = VECTORS * V::LANES;
    let (rows, depth) = (c.len() / width, b.len() / width);
    if rows > 0 && depth > 0 {
        let last_row = (rows - 1).saturating_mul(a.row_stride);
        assert!(
            last_row.saturating_add((depth - 1).saturating_mul(a.depth_stride)) < a.values.len()
        );
    }
    let mut shares = lines.chunks((lines.len() * ROWS).div_ceil(rows.max(1)).max(1));
    let mut offsets: [usize; ROWS] = std::array::from_fn(|i| i.wrapping_mul(a.row_stride));
    let mut a_tile = a.values.as_ptr();
    for c_tile in c[..rows * width].chunks_mut(ROWS * width) {
        for &line in shares.next().unwrap_or_default() {
            prefetch(without_provenance::<u8>(line));
        }
        let height = c_tile.len() / width;
        if height < ROWS {
            // A short last tile repeats its first row, and stores only what it should.
            offsets = std::array::from_fn(|i| if i < height { offsets[i] } else { 0 });
        }
        let mut sums = [[V::splat(simd, Real::ZERO); VECTORS]; ROWS];
        let mut a_step = a_tile;
        for b_step in b.chunks_exact(width) {
            let mut columns = sums[0];
            for j in 0..VECTORS {
                columns[j] = V::load(simd, &b_step[j * V::LANES..]);
            }
            for i in 0..ROWS {
                // SAFETY: the last row's last step is in bounds, as asserted, and this is no further.
                let factor = V::splat(simd, unsafe { *a_step.add(offsets[i]) });
                for j in 0..VECTORS {
                    sums[i][j] = step(sums[i][j], factor, columns[j]);
                }
            }
            a_step = a_step.wrapping_add(a.depth_stride);
        }
        // The constant length of a whole tile spares its rows their checks.
        if height == ROWS {
            store(sums, &mut c_tile[..ROWS * width], update);
        } else {
            store(sums, c_tile, update);
        }
        a_tile = a_tile.wrapping_add(ROWS.wrapping_mul(a.row_stride));
    }
}

/// Stores as many rows of `sums` as `c` has.
#[inline(always)]
fn store<V: Vector, const ROWS: usize, const VECTORS: usize>(
    mut sums: [[V; VECTORS]; ROWS],
    c: &mut [V::Scalar],
    update: Update<V::Scalar>,
) {
    let (simd, width) = (sums[0][0].simd(), VECTORS * V::LANES);
    let height = c.len() / width;
    if let Update::Rescale(factors) = update {
        let factors = &factors[..width];
        for i in 0..ROWS {
            if i < height {
                for j in 0..VECTORS {
                    let old = V::load(simd, &c[i * width + j * V::LANES..]);
                    sums[i][j] = old.mul_add(V::load(simd, &factors[j * V::LANES..]), sums[i][j]);
                }
            }
        }
    }
    for i in 0..ROWS {
        if i < height {
            for j in 0..VECTORS {
                sums[i][j].store(&mut c[i * width + j * V::LANES..]);
            }
        }
    }
}
