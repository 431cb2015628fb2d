//! Where rows come from: strided slices, arrays and cache pages, all read as [`Tile`]s.

// `Stored` is sealed by a supertrait that names these types.
#![allow(unreachable_pub, missing_debug_implementations)]

use std::ops::Range;

use headspan_attention::{Accumulator, HostCache, Layout, Operand, Problem, Rows, Storage};
use headspan_simd::{BLOCK_BYTES, Real, Simd, Target, Vector, Widen, dispatch};
use headspan_tensor::{Cpu, bf16, f16};
use ndarray::{ArrayView2, ShapeBuilder};

use crate::TILE;
use crate::aligned::LINE;

/// A core's bandwidth depends on how many misses it keeps in flight, and it keeps more across
/// several pages than within one.
pub(crate) const FETCH_STREAMS: usize = 4;

/// A type that the kernels compute in.
pub trait Number: Real + Accumulator {}

impl Number for f32 {}
impl Number for f64 {}

pub(crate) type VectorOf<E, S> = <<E as Widen>::Real as Real>::Vector<S>;

/// A type that the kernels read: `f64`, `f32`, `f16`, `bf16` or `i8`.
pub trait Stored: Storage + Erase {}

pub trait Erase: Widen<Real: Number> {
    fn erase<'a, const N: usize>(sources: [&'a dyn Source<Self>; N]) -> Any<'a, N>;
}

macro_rules! stored {
    ($($variant:ident: $type:ty),*) => {
        /// Sources of one type, known at run time. Passing through this keeps the kernels out of
        /// callers' generic code, so they are compiled once, with this crate's optimisation.
        #[derive(Clone, Copy)]
        pub enum Any<'a, const N: usize> {
            $($variant([&'a dyn Source<$type>; N]),)*
        }

        $(
            impl Stored for $type {}

            impl Erase for $type {
                fn erase<'a, const N: usize>(sources: [&'a dyn Source<Self>; N]) -> Any<'a, N> {
                    Any::$variant(sources)
                }
            }
        )*
    };
}

stored!(F64: f64, F32: f32, F16: f16, Bf16: bf16, I8: i8);

/// The queries, the keys or the values of a batch.
pub trait Source<E>: Sync {
    /// Some tokens of one head of one sequence. Keys and values stay inside one [`TILE`].
    fn tile(&self, rows: Rows, head: usize, tokens: Range<usize>) -> Tile<'_, E>;
}

/// Rows of a [`Source`]. Each is contiguous.
#[derive(Clone, Copy)]
pub struct Tile<'a, E> {
    values: ArrayView2<'a, E>,
    scales: Option<ArrayView2<'a, f32>>,
    /// Shifting a column right by this gives its scale's index.
    block_shift: u32,
}

/// One row of a [`Tile`].
#[derive(Clone, Copy)]
pub(crate) struct Row<'a, E> {
    values: &'a [E],
    scales: &'a [f32],
    block_shift: u32,
}

/// # Safety
/// The row must exist, and be contiguous.
#[inline(always)]
unsafe fn row_unchecked<T>(matrix: ArrayView2<'_, T>, index: usize) -> &[T] {
    let start = matrix.as_ptr().wrapping_offset(index as isize * matrix.strides()[0]);
    // SAFETY: the caller vouches for the row.
    unsafe { std::slice::from_raw_parts(start, matrix.ncols()) }
}

fn has_contiguous_rows<T>(matrix: ArrayView2<T>) -> bool {
    matrix.nrows() == 0 || matrix.row(0).to_slice().is_some()
}

impl<'a, E: Widen> Tile<'a, E> {
    pub(crate) const SCALED: bool = size_of::<E>() == 1;

    pub(crate) fn new(values: ArrayView2<'a, E>, scales: Option<ArrayView2<'a, f32>>) -> Self {
        assert!(has_contiguous_rows(values) && scales.is_none_or(has_contiguous_rows));
        let block = values.ncols() / scales.map_or(1, |scales| scales.ncols());
        let block_shift = block.next_power_of_two().ilog2();
        let covers = |scales: ArrayView2<f32>| {
            scales.nrows() == values.nrows() && values.ncols() <= scales.ncols() << block_shift
        };
        assert!(!Self::SCALED || scales.is_some_and(covers));
        Self { values, scales, block_shift }
    }

    #[inline(always)]
    pub(crate) fn dim(&self) -> usize {
        self.values.ncols()
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.values.nrows()
    }

    pub(crate) fn stride_bytes(&self) -> isize {
        self.values.strides()[0].wrapping_mul(size_of::<E>() as isize)
    }

    /// Loads `(row, vector)` from a part of the tile that is whole vectors wide, counting from its
    /// corner. The bounds are checked here, once.
    #[inline(always)]
    pub(crate) fn vectors<S: Simd>(
        &self,
        simd: S,
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> impl Fn(usize, usize) -> VectorOf<E, S> + use<'a, E, S> {
        assert!(rows.end <= self.len() && columns.end <= self.dim());
        let (tile, stride) = (*self, self.stride_bytes());
        let corner = self.values.as_ptr().wrapping_add(columns.start);
        let corner = corner.wrapping_byte_offset(rows.start as isize * stride);
        #[inline(always)]
        move |row, vector| {
            let lanes = VectorOf::<E, S>::LANES;
            assert!(row < rows.len() && vector < columns.len() / lanes);
            // SAFETY: the row and the columns exist, and `new` checked both matrices.
            unsafe {
                let from = corner.byte_offset(row as isize * stride).add(vector * lanes);
                let wide = E::widen(simd, std::slice::from_raw_parts(from, lanes));
                if !Self::SCALED {
                    return wide;
                }
                let scales = row_unchecked(tile.scales.unwrap_unchecked(), rows.start + row);
                let scale =
                    *scales.get_unchecked((columns.start + vector * lanes) >> tile.block_shift);
                wide * Vector::splat(simd, Real::from_f64(scale.into()))
            }
        }
    }

    pub(crate) fn block_shift(&self) -> u32 {
        self.block_shift
    }

    /// Reads `(row, block)` from a part of the tile, counting from its corner. A block is 16 bytes of
    /// a row. The bounds are checked here, once.
    #[inline(always)]
    pub(crate) fn blocks(
        &self,
        rows: Range<usize>,
        blocks: Range<usize>,
    ) -> impl Fn(usize, usize) -> &'a [u8; BLOCK_BYTES] + use<'a, E> {
        assert!(rows.end <= self.len() && blocks.end <= self.dim() * size_of::<E>() / BLOCK_BYTES);
        let stride = self.stride_bytes();
        let corner = self.values.as_ptr().wrapping_byte_offset(rows.start as isize * stride);
        let corner = corner.wrapping_byte_add(blocks.start * BLOCK_BYTES);
        #[inline(always)]
        move |row, block| {
            assert!(row < rows.len() && block < blocks.len());
            // SAFETY: the row exists, is contiguous as `new` checked, and is wide enough.
            unsafe {
                &*corner.byte_offset(row as isize * stride).byte_add(block * BLOCK_BYTES).cast()
            }
        }
    }

    #[inline(always)]
    pub(crate) fn row(&self, index: usize) -> Row<'a, E> {
        assert!(index < self.len());
        // SAFETY: the row exists, and `new` checked both matrices.
        let (values, scales) = unsafe {
            let scales = match self.scales {
                Some(scales) if Self::SCALED => row_unchecked(scales, index),
                _ => &[],
            };
            (row_unchecked(self.values, index), scales)
        };
        Row { values, scales, block_shift: self.block_shift }
    }

    /// The cache lines of the row whose `turn` it is, of [`TILE`]; the row need not exist. The turns
    /// go round [`FETCH_STREAMS`] parts of the tile.
    #[inline(always)]
    pub(crate) fn lines(&self, turn: usize) -> impl Iterator<Item = *const E> + use<E> {
        let streams = FETCH_STREAMS;
        let index = (turn % streams * (TILE / streams) + turn / streams) as isize;
        let row =
            self.values.as_ptr().wrapping_offset(index.wrapping_mul(self.values.strides()[0]));
        let lines = size_of::<E>().saturating_mul(self.dim()).div_ceil(LINE);
        (0..lines).map(move |line| row.wrapping_byte_add(line * LINE))
    }

    /// Widens each row, times `factor`, into rows `stride` apart, padded with zeros to whole vectors.
    pub(crate) fn widen(&self, target: Target, factor: E::Real, to: &mut [E::Real], stride: usize) {
        dispatch!(target, |simd| self.widen_with(simd, factor, to, stride));
    }

    #[inline(always)]
    fn widen_with<S: Simd>(&self, simd: S, factor: E::Real, to: &mut [E::Real], stride: usize) {
        let (lanes, factor) = (VectorOf::<E, S>::LANES, Vector::splat(simd, factor));
        let whole = self.dim() / lanes * lanes;
        for index in 0..self.values.nrows() {
            let (row, to) = (self.row(index), &mut to[index * stride..]);
            for column in (0..whole).step_by(lanes) {
                (row.load::<S, true>(simd, column) * factor).store(&mut to[column..]);
            }
            if whole < self.dim() {
                (row.load::<S, false>(simd, whole) * factor).store(&mut to[whole..]);
            }
        }
    }
}

impl<'a, E: Widen> Row<'a, E> {
    pub(crate) fn stored(self) -> &'a [E] {
        self.values
    }

    /// Empty unless the row is i8.
    pub(crate) fn scales(self) -> &'a [f32] {
        self.scales
    }

    /// The numbers from `column` on. Unless the vector is known to be `WHOLE`, zeros pad it.
    #[inline(always)]
    pub(crate) fn load<S: Simd, const WHOLE: bool>(
        &self,
        simd: S,
        column: usize,
    ) -> VectorOf<E, S> {
        let from = &self.values[column..];
        let wide = if WHOLE { E::widen(simd, from) } else { E::widen_padded(simd, from) };
        if !Tile::<E>::SCALED {
            return wide;
        }
        let scale = self.scales[column >> self.block_shift];
        wide * Vector::splat(simd, Real::from_f64(scale.into()))
    }
}

fn strided<T>(values: &[T], rows: usize, columns: usize, stride: usize) -> ArrayView2<'_, T> {
    // A lone row's stride is arbitrary, and need not fit an `isize`.
    let stride = if rows > 1 { stride } else { 0 };
    ArrayView2::from_shape((rows, columns).strides((stride, 1)), values)
        .expect("bounds were checked")
}

/// An [`Operand`] whose bounds have been checked.
pub(crate) struct Strided<'a, E> {
    values: (&'a [E], Layout, usize),
    scales: Option<(&'a [f32], Layout, usize)>,
}

impl<'a, E: Stored> Strided<'a, E> {
    /// `T` must be `E`: the caller has matched on its `DType`.
    pub(crate) fn new<T: Storage>(operand: Operand<'a, Cpu, T>, dim: usize) -> Self {
        Self {
            values: (bytemuck::cast_slice(operand.values), operand.layout, dim),
            scales: operand.scales.map(|scales| (scales.values, scales.layout, scales.per_row)),
        }
    }
}

impl<E: Widen> Source<E> for Strided<'_, E> {
    fn tile(&self, rows: Rows, head: usize, tokens: Range<usize>) -> Tile<'_, E> {
        fn cut<'a, T>(
            (values, layout, dim): (&'a [T], Layout, usize),
            rows: Rows,
            head: usize,
            tokens: &Range<usize>,
        ) -> ArrayView2<'a, T> {
            strided(
                &values[layout.offset(rows, head, tokens.start)..],
                tokens.len(),
                dim,
                layout.token,
            )
        }
        let scales = self.scales.map(|scales| cut(scales, rows, head, &tokens));
        Tile::new(cut(self.values, rows, head, &tokens), scales)
    }
}

const _: () = assert!(HostCache::PAGE.is_multiple_of(TILE));

/// The keys, or the values, of one layer of a cache.
pub(crate) struct Cached<'a> {
    pub(crate) cache: &'a HostCache,
    pub(crate) problem: &'a Problem,
    pub(crate) layer: usize,
    pub(crate) values: bool,
}

impl<E: Widen> Source<E> for Cached<'_> {
    fn tile(&self, rows: Rows, head: usize, tokens: Range<usize>) -> Tile<'_, E> {
        fn cut<'a, T>(part: &'a [T], tokens: &Range<usize>) -> ArrayView2<'a, T> {
            let dim = part.len() / HostCache::PAGE;
            strided(&part[tokens.start % HostCache::PAGE * dim..], tokens.len(), dim, dim)
        }
        let id = self.problem.sequences[rows.sequence].id;
        let page = self.cache.page(id, self.layer, head, tokens.start / HostCache::PAGE);
        let (values, scales) = if self.values {
            (page.values, page.value_scales)
        } else {
            (page.keys, page.key_scales)
        };
        Tile::new(cut(values, &tokens), (!scales.is_empty()).then(|| cut(scales, &tokens)))
    }
}
