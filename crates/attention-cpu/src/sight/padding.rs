//! Padding that is marked by a finite bias, such as −10,000 or the least f32.
//!
//! Such a key is still visible: it counts in a row that has nothing better, and its NaN spreads. But
//! its weight is exactly zero, so that its tile can be skipped with no change to any bit, when
//! - every query, key and value is finite,
//! - the row sees an *anchor*, a key whose bias is at least [`ANCHOR`], and
//! - its own bias is at most the *floor*, which lies further below that than two scores can differ.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use headspan_attention::Positions;
use headspan_simd::{MAX_LANES, Real, Vector, dispatch};

use super::dense::{Dense, Row};
use crate::TILE;
use crate::call::{Call, Group, KeyValues};
use crate::source::{Number, Stored};

/// Below any bias that a model learns, and far above any that it pads with.
const ANCHOR: f64 = -500.0;
/// A score this far below its row's maximum has the weight 0, in f64 too.
const UNDERFLOW: f64 = 750.0;
/// With fewer rows on each key, finding the floor costs about as much as skipping saves.
const LEAST_ROWS: usize = 64;
/// No sum of scores or values below this overflows, which a weight of zero would turn into NaN.
const LARGEST: f64 = 1e20;

/// Sets the floor of the call's mask, if that seems to have whole tiles of padding.
pub(crate) fn find_floor<E: Stored>(call: &mut Call<E::Real>, data: &KeyValues<E>) {
    let mask = &call.problem.mask;
    // Blocks could hide an anchor, and ALiBi could sink it.
    let is_alone = mask.blocks.is_none() && mask.alibi.is_none();
    let Some(mut dense) = call.dense.filter(|dense| dense.is_additive() && is_alone) else {
        return;
    };
    if !call.groups(|_| true).any(|group| group.kv_head == 0 && seems_padded(call, &dense, group)) {
        return;
    }
    let [query, key, value] = largest_operands(call, data);
    let score = call.problem.heads.key_dim as f64 * query * key;
    // Twice what is needed leaves room for every rounding.
    let floor = 2.0 * (ANCHOR - 2.0 * score - UNDERFLOW);
    if score < LARGEST && value < LARGEST {
        dense.floor = floor;
        call.dense = Some(dense);
    }
}

/// The floor of a row that may see a `window` of `keys`: −∞ unless that holds an anchor.
pub(super) fn floor_of_row<R: Number>(
    call: &Call<R>,
    row: Row,
    keys: Positions,
    window: Range<usize>,
) -> f64 {
    let is_anchored = |dense: &Dense| {
        tiles(keys.slice(window.clone())).any(|keys| {
            let mut spare = None;
            let biases = &dense.biases::<R>(call.target, row, keys, &mut spare)[..keys.len()];
            biases.iter().any(|bias| bias.to_f64() >= ANCHOR)
        })
    };
    let dense = call.dense.as_ref().filter(|dense| dense.floor.is_finite() && is_anchored(dense));
    dense.map_or(f64::NEG_INFINITY, |dense| dense.floor)
}

fn ranges(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(TILE).map(move |first| first..len.min(first + TILE))
}

fn tiles(keys: Positions) -> impl Iterator<Item = Positions> {
    ranges(keys.len()).map(move |tile| keys.slice(tile))
}

/// Whether the group's first or last query has a tile of nothing but finite padding.
fn seems_padded<R: Number>(call: &Call<R>, dense: &Dense, group: Group) -> bool {
    let sequence = call.sequence(group);
    let has_padding = |token| {
        let row = [sequence.id, call.problem.first_head, sequence.queries.at(token)];
        tiles(sequence.keys).any(|keys| {
            let mut spare = None;
            let biases = &dense.biases::<R>(call.target, row, keys, &mut spare)[..keys.len()];
            biases.iter().all(|bias| (f64::MIN..2.0 * ANCHOR).contains(&bias.to_f64()))
        })
    };
    call.rows(group) >= LEAST_ROWS && (has_padding(0) || has_padding(group.queries.len - 1))
}

/// The largest magnitude among the scaled queries, the keys and the values; ∞ if there is a NaN.
fn largest_operands<E: Stored>(call: &Call<E::Real>, data: &KeyValues<E>) -> [f64; 3] {
    let (heads, groups) = (call.problem.heads, Vec::from_iter(call.groups(|_| true)));
    let (key_dim, value_dim) = (call.padded(heads.key_dim), call.padded(heads.value_dim));
    // Floats that are not negative have the order of their bits.
    let largest = [0, 0, 0].map(AtomicU64::new);
    let raise = |operand: usize, values: &[E::Real]| {
        let here =
            dispatch!(call.target, |simd| magnitude::<<E::Real as Real>::Vector<_>>(simd, values));
        if here.to_bits() > largest[operand].load(Relaxed) {
            largest[operand].fetch_max(here.to_bits(), Relaxed);
        }
    };
    call.cpu.for_each(groups.len(), |index| {
        let (group, one) = (groups[index], Real::from_f64(1.0));
        let mut wide = vec![E::Real::ZERO; TILE * key_dim.max(value_dim)];
        for rows in ranges(call.rows(group)) {
            call.load_queries(group, rows.clone(), &mut wide);
            raise(0, &wide[..rows.len() * key_dim]);
        }
        for (tile, keys) in ranges(group.keys.len).enumerate() {
            data.key_tile(group, tile).widen(call.target, one, &mut wide, key_dim);
            raise(1, &wide[..keys.len() * key_dim]);
            data.value_tile(group, tile).widen(call.target, one, &mut wide, value_dim);
            raise(2, &wide[..keys.len() * value_dim]);
        }
    });
    largest.map(|bits| f64::from_bits(bits.into_inner()))
}

/// The largest magnitude in whole vectors of `values`, or ∞ if a square is not finite.
#[inline(always)]
fn magnitude<V: Vector<Scalar: Number>>(simd: V::Simd, values: &[V::Scalar]) -> f64 {
    use headspan_tensor::Element;
    let zero = V::splat(simd, Real::ZERO);
    // The sum keeps a NaN, which a maximum may drop.
    let (mut most, mut sum) = (zero, zero);
    for values in values.chunks_exact(V::LANES) {
        let square = V::load(simd, values) * V::load(simd, values);
        (most, sum) = (most.max(square), sum + square);
    }
    let mut lanes = [V::Scalar::ZERO; MAX_LANES];
    most.store(&mut lanes);
    let most = lanes.iter().fold(0.0, |most: f64, lane| most.max(lane.to_f64()));
    if sum.sum().to_f64().is_finite() { most.sqrt() } else { f64::INFINITY }
}
