//! The factors of a stripe's two products. A word of them is one number, or in a
//! [paired](Call::paired) call two bf16 that are neighbours along the sum.

use std::ptr::without_provenance;

use bytemuck::{cast_slice, cast_slice_mut};
use headspan_simd::{
    Factor, Real, Update, pair_columns, pair_product, pair_rows, prefetch, prefetching_product,
};

use crate::TILE;
use crate::aligned::{Aligned, LINE};
use crate::call::Call;
use crate::sight::{self, Keys};
use crate::source::{Number, Stored, Tile};

impl<R: Number> Call<'_, R> {
    fn numbers_per_word(&self) -> usize {
        1 + usize::from(self.paired)
    }

    /// The words that hold so many steps along a sum.
    pub(super) fn words(&self, depth: usize) -> usize {
        depth.div_ceil(self.numbers_per_word())
    }

    /// Turns an even number of rows, along which a sum will run, into words.
    pub(super) fn pack_rows(&self, rows: &mut [R], width: usize) {
        if self.paired {
            pair_rows(self.target, cast_slice_mut(rows), width);
        }
    }

    /// `c = a b`, plus the old `c` times its column's `decay` if there is one. Prefetches `lines`.
    pub(super) fn product(
        &self,
        (a, b, c): (Factor<R>, &[R], &mut [R]),
        width: usize,
        decay: Option<&[R]>,
        lines: &[usize],
    ) {
        if self.paired {
            lines.iter().for_each(|&line| prefetch(without_provenance::<u8>(line)));
            let Factor { values, row_stride, depth_stride } = a;
            let a = Factor { values: cast_slice(values), row_stride, depth_stride };
            let update = decay.map(cast_slice).map_or(Update::Replace, Update::Rescale);
            pair_product(self.target, a, cast_slice(b), cast_slice_mut(c), width, update);
        } else {
            let update = decay.map_or(Update::Replace, Update::Rescale);
            prefetching_product(self.target, (a, b, c), width, update, lines);
        }
    }
}

/// A tile of keys or of values, made into words once for all the stripes that meet it.
#[derive(Default)]
pub(crate) struct Wide<R> {
    rows: Aligned<R>,
    stride: usize,
}

impl<R: Number> Wide<R> {
    pub(crate) fn load_keys<E: Stored<Real = R>>(
        &mut self,
        call: &Call<R>,
        tile: &Tile<E>,
        seen: Keys,
    ) {
        self.widen(call, tile, seen, call.numbers_per_word());
        if call.paired {
            let used = sight::even_span(seen).end * self.stride;
            pair_columns(call.target, cast_slice_mut(&mut self.rows[..used]));
            self.stride /= 2;
        }
    }

    pub(crate) fn load_values<E: Stored<Real = R>>(
        &mut self,
        call: &Call<R>,
        tile: &Tile<E>,
        seen: Keys,
    ) {
        self.widen(call, tile, seen, 1);
        call.pack_rows(&mut self.rows[..sight::even_span(seen).end * self.stride], self.stride);
    }

    /// Each row is followed by `spare_lines`: one line more than a power of two spreads a column
    /// over all the sets of L1. Rows outside `seen` become zeros, since a weight of zero would not
    /// keep a NaN there out of the sum.
    fn widen<E: Stored<Real = R>>(
        &mut self,
        call: &Call<R>,
        tile: &Tile<E>,
        seen: Keys,
        spare_lines: usize,
    ) {
        self.stride = call.padded(tile.dim()) + spare_lines * LINE / size_of::<R>();
        let rows = self.rows.resize(TILE * self.stride);
        tile.widen(call.target, Real::from_f64(1.0), rows, self.stride);
        for unseen in sight::runs(sight::between(sight::even_span(seen)) & !seen) {
            rows[unseen.start * self.stride..unseen.end * self.stride].fill(R::ZERO);
        }
    }

    /// The loaded keys, as `[keys, key_dim]`.
    pub(super) fn keys_from(&self, key: usize) -> Factor<'_, R> {
        Factor { values: &self.rows[key * self.stride..], row_stride: self.stride, depth_stride: 1 }
    }

    /// The loaded values, as `[value_dim, keys]`.
    pub(super) fn values_from(&self, call: &Call<R>, key: usize) -> Factor<'_, R> {
        let values = &self.rows[call.words(key) * self.stride..];
        Factor { values, row_stride: 1, depth_stride: self.stride }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.rows.bytes()
    }
}
