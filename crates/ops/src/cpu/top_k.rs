use std::cmp::Ordering;

/// Logits tested at once against the threshold, which nearly all of them miss.
const CHUNK: usize = 64;

/// Largest first, NaN before all, and the lower column among equals.
fn order((a, a_column): &(f32, u32), (b, b_column): &(f32, u32)) -> Ordering {
    b.partial_cmp(a).unwrap_or_else(|| b.is_nan().cmp(&a.is_nan())).then(a_column.cmp(b_column))
}

/// Leaves the `k` best of `logits` in `best`, in order. `k` is 1 to `logits.len()`.
pub(super) fn select(logits: &[f32], k: usize, best: &mut Vec<(f32, u32)>) {
    best.clear();
    // Nothing is at most NaN, so everything is kept until there is a real threshold.
    let mut threshold = f32::NAN;
    for (chunk, first) in logits.chunks(CHUNK).zip((0..).step_by(CHUNK)) {
        if chunk.iter().fold(true, |all, &logit| all & (logit <= threshold)) {
            continue;
        }
        let beats =
            |&(logit, _): &(f32, u32)| logit.partial_cmp(&threshold).is_none_or(Ordering::is_gt);
        best.extend(chunk.iter().copied().zip(first..).filter(beats));
        if best.len() >= 2 * k {
            threshold = best.select_nth_unstable_by(k - 1, order).1.0;
            best.truncate(k);
        }
    }
    best.sort_unstable_by(order);
    best.truncate(k);
}
