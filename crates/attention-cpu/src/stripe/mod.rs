//! Rows across the lanes of a few vectors: what the flash and the three-pass kernel are built from.
//!
//! A *stripe* keeps its queries, scores and results transposed, one row to a lane. Keys and values
//! are then only ever broadcast, so they need no transposing, and the softmax is all vertical: no
//! lane ever meets another. That is also why a row's bits do not depend on which rows are beside it.

mod factors;
mod softmax;

use std::ops::Range;

use headspan_attention::Mass;
use headspan_simd::{MAX_LANES, MAX_VECTORS, Real, dispatch, product_width, transpose};

pub(crate) use self::factors::Wide;
use crate::TILE;
use crate::aligned::Aligned;
use crate::call::{Call, Group};
use crate::sight::{Keys, Lanes, Sight};
use crate::source::Number;

const MAX_WIDTH: usize = MAX_VECTORS * MAX_LANES;

/// One value per row of a stripe.
#[repr(align(64))]
struct PerRow<R>([R; MAX_WIDTH]);

impl<R: Real> Default for PerRow<R> {
    fn default() -> Self {
        Self([R::ZERO; MAX_WIDTH])
    }
}

/// Up to [`MAX_VECTORS`] vectors of rows of one group, and their running softmax.
#[derive(Default)]
pub(crate) struct Stripe<R: Real> {
    group: Group,
    rows: Range<usize>,
    /// The rows, rounded up to whole vectors.
    pub(crate) width: usize,
    pub(crate) sight: Sight,
    /// `[key_dim, width]`
    queries: Aligned<R>,
    /// `[value_dim, width]`, not yet divided by `sum`.
    results: Aligned<R>,
    max: PerRow<R>,
    sum: PerRow<R>,
    /// What the latest rise of `max` leaves of earlier sums.
    decay: PerRow<R>,
}

impl<R: Number> Stripe<R> {
    /// Takes up new rows, which have seen no key yet.
    pub(crate) fn start(
        &mut self,
        call: &Call<R>,
        group: Group,
        rows: Range<usize>,
        spare: &mut Aligned<R>,
    ) {
        let heads = call.problem.heads;
        let (key_dim, value_dim) = (call.padded(heads.key_dim), call.padded(heads.value_dim));
        (self.group, self.width) = (group, call.padded(rows.len()));
        self.sight.reset(call, group, rows.clone());

        let (queries, padding) =
            spare.resize(self.width * key_dim).split_at_mut(rows.len() * key_dim);
        call.load_queries(group, rows.clone(), queries);
        padding.fill(R::ZERO);
        transpose(call.target, spare, key_dim, self.queries.resize(spare.len()));
        call.pack_rows(&mut self.queries, self.width);

        self.results.resize(value_dim * self.width).fill(R::ZERO);
        self.max.0.fill(R::NEG_INFINITY);
        self.sum.0.fill(R::ZERO);
        self.rows = rows;
    }

    /// Moves to a tile, and returns what any row sees of it.
    pub(crate) fn look(&mut self, call: &Call<R>, tile: usize) -> Keys {
        self.sight.look(call, tile)
    }

    /// Writes the masked scores of `keys` of the tile that it is looking at, as `[keys, width]`.
    pub(crate) fn score(&self, call: &Call<R>, keys: Range<usize>, k: &Wide<R>, scores: &mut [R]) {
        let queries = &self.queries[..call.words(call.problem.heads.key_dim) * self.width];
        call.product(k.keys_from(keys.start), queries, scores, self.width, None);
        self.sight.apply(call, keys, scores, Lanes::Rows { width: self.width });
    }

    /// Raises each row's maximum to cover `scores`, and scales its sum down to match.
    pub(crate) fn raise_max(&mut self, call: &Call<R>, scores: &[R]) {
        let (max, sum, decay) = (&mut self.max.0[..self.width], &mut self.sum.0, &mut self.decay.0);
        dispatch!(call.target, |simd| softmax::raise_max::<R::Vector<_>>(
            simd, scores, max, sum, decay
        ));
    }

    /// Turns one tile's scores under the maximum into packed weights, and adds to each row's sum.
    pub(crate) fn exponentiate(&mut self, call: &Call<R>, scores: &mut [R]) {
        let (max, sum) = (&self.max.0[..self.width], &mut self.sum.0);
        dispatch!(call.target, |simd| softmax::exponentiate::<R::Vector<_>>(
            simd, scores, max, sum
        ));
        call.pack_rows(scores, self.width);
    }

    /// Adds the values of `keys`, by their weights, to results scaled down by the latest rise of
    /// the maximum.
    pub(crate) fn accumulate(
        &mut self,
        call: &Call<R>,
        keys: Range<usize>,
        v: &Wide<R>,
        weights: &[R],
    ) {
        let (v, weights) = (v.values_from(call, keys.start), &weights[..call.words(weights.len())]);
        let results = &mut self.results[..call.problem.heads.value_dim * self.width];
        call.product(v, weights, results, self.width, Some(&self.decay.0));
        self.decay.0.fill(Real::from_f64(1.0));
    }

    /// Divides by the sums and writes the rows out.
    ///
    /// # Safety
    /// No other stripe of this call may have the same rows.
    pub(crate) unsafe fn finish(&mut self, call: &Call<R>, spare: &mut Aligned<R>) {
        let (results, sum) = (&mut *self.results, &self.sum.0[..self.width]);
        dispatch!(call.target, |simd| softmax::normalise::<R::Vector<_>>(simd, results, sum));
        transpose(call.target, results, self.width, spare.resize(results.len()));
        let results = spare.chunks(results.len() / self.width);
        for (lane, (row, result)) in self.rows.clone().zip(results).enumerate() {
            let mass = Mass { max: self.max.0[lane].to_f64(), sum: sum[lane].to_f64() };
            // SAFETY: the caller vouches that these rows are this stripe's alone.
            unsafe { call.write(self.group, row, result, mass) };
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>() + self.queries.bytes() + self.results.bytes()
    }
}

/// The rows in a full stripe.
pub(crate) fn full_width<R: Real>(call: &Call<R>) -> usize {
    product_width::<R>(call.target)
}

/// Starts as many of `stripes` as `rows` need, and returns those.
pub(crate) fn start_all<'a, R: Number>(
    stripes: &'a mut Vec<Stripe<R>>,
    call: &Call<R>,
    (group, rows): (Group, Range<usize>),
    spare: &mut Aligned<R>,
) -> &'a mut [Stripe<R>] {
    let width = full_width(call);
    let count = rows.len().div_ceil(width);
    if stripes.len() < count {
        stripes.resize_with(count, Stripe::default);
    }
    for (stripe, first) in stripes.iter_mut().zip(rows.clone().step_by(width)) {
        stripe.start(call, group, first..rows.end.min(first + width), spare);
    }
    &mut stripes[..count]
}

/// The tiles that any of `stripes`, which are in order, may see.
pub(crate) fn tiles<R: Number>(stripes: &[Stripe<R>]) -> impl Iterator<Item = usize> + use<R> {
    let (first, last) = (stripes[0].sight.hull(), stripes[stripes.len() - 1].sight.hull());
    let sinks = last.sinks.div_ceil(TILE);
    (0..sinks).chain(sinks.max(first.window.start / TILE)..last.window.end.div_ceil(TILE))
}

/// Moves all of `stripes` to a tile, and returns what any of them sees of it.
pub(crate) fn look_all<R: Number>(stripes: &mut [Stripe<R>], call: &Call<R>, tile: usize) -> Keys {
    stripes.iter_mut().fold(0, |seen, stripe| seen | stripe.look(call, tile))
}
