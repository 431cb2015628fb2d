use std::cmp::Ordering;

use crate::top_k_order;

/// Logits tested at once against the threshold, which nearly all of them miss.
const CHUNK: usize = 64;

/// Leaves the `k` best of `logits` in `best`, in order. `k` is 1 to `logits.len()`.
pub(super) fn select(logits: &[f32], k: usize, best: &mut Vec<(u32, f32)>) {
    best.clear();
    // Nothing is at most NaN, so everything is kept until there is a real threshold.
    let mut threshold = f32::NAN;
    for (chunk, first) in logits.chunks(CHUNK).zip((0..).step_by(CHUNK)) {
        if chunk.iter().fold(true, |all, &logit| all & (logit <= threshold)) {
            continue;
        }
        let beats =
            |&(_, logit): &(u32, f32)| logit.partial_cmp(&threshold).is_none_or(Ordering::is_gt);
        best.extend((first..).zip(chunk.iter().copied()).filter(beats));
        if best.len() >= 2 * k {
            threshold = best.select_nth_unstable_by(k - 1, top_k_order).1.1;
            best.truncate(k);
        }
    }
    best.sort_unstable_by(top_k_order);
    best.truncate(k);
}
