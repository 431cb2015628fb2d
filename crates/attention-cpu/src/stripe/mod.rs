//! Rows across the lanes of a few vectors: what the flash and the three-pass kernel are built from.
//!
//! A *stripe* keeps its queries, scores and results transposed, one row to a lane. Keys and values
//! are then only ever broadcast, so they need no transposing, and the softmax is all vertical: no
//! lane ever meets another. That is also why a row's bits do not depend on which rows are beside it.

mod factors;
mod softmax;

use std::ops::Range;

use headspan_simd::{MAX_LANES, MAX_VECTORS, Real, dispatch, product_width, transpose};

pub(crate) use self::factors::Wide;
use crate::aligned::Aligned;
use crate::call::{Call, Group};
use crate::partial::Row;
use crate::sight::{Keys, Lanes, Sight};
use crate::source::Number;
use crate::tree::{Tiles, Tree};

const MAX_WIDTH: usize = MAX_VECTORS * MAX_LANES;

/// One value per row of a stripe.
#[repr(align(64))]
struct PerRow<R>([R; MAX_WIDTH]);

impl<R: Real> Default for PerRow<R> {
    fn default() -> Self {
        Self([R::ZERO; MAX_WIDTH])
    }
}

/// A stripe's rows on the keys of a stream, or of several that have been joined.
#[derive(Default)]
struct Running<R: Real> {
    /// `[padded value_dim, width]`, not yet divided by `sum`.
    results: Aligned<R>,
    max: PerRow<R>,
    sum: PerRow<R>,
    /// Whether `results` has been written. The first tile replaces it, which saves clearing it.
    begun: bool,
}

impl<R: Number> Running<R> {
    fn clear(&mut self, call: &Call<R>, width: usize) {
        let dim = call.problem.heads.value_dim;
        self.results.resize(call.padded(dim) * width)[dim * width..].fill(R::ZERO);
        self.max.0.fill(R::NEG_INFINITY);
        self.sum.0.fill(R::ZERO);
        self.begun = false;
    }

    fn join(&mut self, call: &Call<R>, other: &Self, width: usize) {
        dispatch!(call.target, |simd| softmax::join::<R::Vector<_>>(simd, self, other, width));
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
    tree: Tree<Running<R>>,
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
        let key_dim = call.padded(call.problem.heads.key_dim);
        (self.group, self.width) = (group, call.padded(rows.len()));
        self.sight.reset(call, group, rows.clone());

        let (queries, padding) =
            spare.resize(self.width * key_dim).split_at_mut(rows.len() * key_dim);
        call.load_queries(group, rows.clone(), queries);
        padding.fill(R::ZERO);
        transpose(call.target, spare, key_dim, self.queries.resize(spare.len()));
        call.pack_rows(&mut self.queries, self.width);

        self.tree.restart().clear(call, self.width);
        self.rows = rows;
    }

    /// Moves to a tile, and returns what any row sees of it.
    pub(crate) fn look(&mut self, call: &Call<R>, tile: usize) -> Keys {
        self.sight.look(call, tile)
    }

    /// Moves to the stream at `leaf`, of which it will now take a tile.
    pub(crate) fn enter(&mut self, call: &Call<R>, leaf: usize) {
        let width = self.width;
        if let Some(stream) = self.tree.enter(leaf, |ours, theirs| ours.join(call, theirs, width)) {
            stream.clear(call, width);
        }
    }

    /// Writes the masked scores of `keys` of the tile that it is looking at, as `[keys, width]`,
    /// while prefetching `lines`.
    pub(crate) fn score(
        &self,
        call: &Call<R>,
        keys: Range<usize>,
        k: &Wide<R>,
        scores: &mut [R],
        lines: &[usize],
    ) {
        let queries = &self.queries[..call.words(call.problem.heads.key_dim) * self.width];
        call.product((k.keys_from(keys.start), queries, scores), self.width, None, lines);
        self.sight.apply(call, keys, scores, Lanes::Rows { width: self.width });
    }

    /// Raises each row's maximum to cover `scores`, and scales its sum down to match.
    pub(crate) fn raise_max(&mut self, call: &Call<R>, scores: &[R]) {
        let Running { max, sum, .. } = self.tree.current();
        let (max, sum, decay) = (&mut max.0[..self.width], &mut sum.0, &mut self.decay.0);
        dispatch!(call.target, |simd| softmax::raise_max::<R::Vector<_>>(
            simd, scores, max, sum, decay
        ));
    }

    /// Turns one tile's scores under the maximum into packed weights, and adds to each row's sum.
    pub(crate) fn exponentiate(&mut self, call: &Call<R>, scores: &mut [R]) {
        let Running { max, sum, .. } = self.tree.current();
        let (max, sum) = (&max.0[..self.width], &mut sum.0);
        dispatch!(call.target, |simd| softmax::exponentiate::<R::Vector<_>>(
            simd, scores, max, sum
        ));
        call.pack_rows(scores, self.width);
    }

    /// Adds the values of `keys`, by their weights, to results scaled down by the latest rise of
    /// the maximum, while prefetching `lines`.
    pub(crate) fn accumulate(
        &mut self,
        call: &Call<R>,
        keys: Range<usize>,
        v: &Wide<R>,
        weights: &[R],
        lines: &[usize],
    ) {
        let (v, weights) = (v.values_from(call, keys.start), &weights[..call.words(weights.len())]);
        let Running { results, begun, .. } = self.tree.current();
        let results = &mut results[..call.problem.heads.value_dim * self.width];
        call.product((v, weights, results), self.width, begun.then_some(&self.decay.0), lines);
        *begun = true;
        self.decay.0.fill(Real::from_f64(1.0));
    }

    /// Joins the streams and writes the rows out.
    ///
    /// # Safety
    /// No other stripe of this call may have the same rows.
    pub(crate) unsafe fn finish(&mut self, call: &Call<R>, spare: &mut Aligned<R>) {
        let width = self.width;
        let Running { results, max, sum, .. } =
            self.tree.root(|ours, theirs| ours.join(call, theirs, width));
        transpose(call.target, results, width, spare.resize(results.len()));
        let results = spare.chunks(results.len() / width);
        for (lane, (row, values)) in self.rows.clone().zip(results).enumerate() {
            let result = Row { values, max: max.0[lane], sum: sum.0[lane] };
            // SAFETY: the caller vouches that these rows are this stripe's alone.
            unsafe { call.write(self.group, row, result) };
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        let results: usize = self.tree.all().iter().map(|running| running.results.bytes()).sum();
        size_of::<Self>() + self.queries.bytes() + results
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
pub(crate) fn tiles<R: Number>(stripes: &[Stripe<R>], call: &Call<R>) -> Tiles {
    let (first, last) = (&stripes[0], &stripes[stripes.len() - 1]);
    Tiles::new(call.sequence(first.group).keys, first.sight.hull(), last.sight.hull())
}

/// Moves all of `stripes` to a tile, and returns what any of them sees of it.
pub(crate) fn look_all<R: Number>(stripes: &mut [Stripe<R>], call: &Call<R>, tile: usize) -> Keys {
    stripes.iter_mut().fold(0, |seen, stripe| seen | stripe.look(call, tile))
}
