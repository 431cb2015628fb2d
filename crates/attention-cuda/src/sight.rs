//! Which keys each query sees, in the forms that the kernels read.

use headspan_attention::{Mask, Sequence};

use crate::arguments::{Address, Query, Sight};

/// The table entry of each of a sequence's queries.
pub(crate) fn queries(
    mask: &Mask,
    index: usize,
    sequence: &Sequence,
) -> impl Iterator<Item = Query> {
    (0..sequence.queries.len()).map(move |token| {
        let position = sequence.queries.at(token);
        let seen = mask.interval(sequence, position).among(sequence.keys);
        let slot = sequence.keys.index_of(sequence.past() + position);
        Query {
            sequence: index as i32,
            token: token as i32,
            position: position as i32,
            sinks: seen.sinks as i32,
            start: seen.window.start as i32,
            end: seen.window.end as i32,
            slot: slot.map_or(-1, |slot| slot as i32),
        }
    })
}

/// A sequence's `queries` as the prefill kernels take them, given where they lie on the GPU.
///
/// Those kernels multiply whole tiles of V, so each key from the first seen to the last must be
/// seen by some query, or a NaN there would spread. `None` if that is not so, or nothing is seen.
pub(crate) fn of_prefill(queries: &[Query], table: Address) -> Option<Sight> {
    let (first, last) = (queries.first()?, queries.last()?);
    let (origin, keys) = (first.start, last.end - first.start);
    if keys == 0 || queries.windows(2).any(|pair| pair[1].start > pair[0].end) {
        return None;
    }
    // Bounds that rise by one a query, as on any unbroken shard, need no loads from the table.
    let start_offset = last.start - origin - last.token;
    let rising = queries.iter().find(|query| query.end > origin)?;
    let end_offset = rising.end - origin - rising.token;
    let is_even = queries.iter().all(|query| {
        query.start - origin == (query.token + start_offset).max(0)
            && query.end - origin == (query.token + end_offset).clamp(0, keys)
    });
    let (table, queries) = (if is_even { 0 } else { table }, queries.len() as i32);
    Some(Sight { table, origin, start_offset, end_offset, queries, keys, padding: 0 })
}

#[cfg(test)]
mod tests {
    use headspan_attention::{Mask, Positions, Sequence};

    use super::{Sight, of_prefill, queries};

    fn sight(mask: Mask, sequence: Sequence) -> Option<Sight> {
        of_prefill(&queries(&mask, 0, &sequence).collect::<Vec<_>>(), 0x1000)
    }

    #[test]
    fn whole_sequences_need_no_table_and_unseen_keys_are_trimmed() {
        let summary = |mask, queries, keys| {
            let sight = sight(mask, Sequence::whole(0, queries, keys)).unwrap();
            (sight.table, sight.origin, sight.keys, sight.start_offset, sight.end_offset)
        };
        assert_eq!(summary(Mask::none(), 10, 50), (0, 0, 50, -9, 50));
        assert_eq!(summary(Mask::causal(), 10, 50), (0, 0, 50, -9, 41));
        assert_eq!(summary(Mask::causal(), 50, 10), (0, 0, 10, -49, -39));
        assert_eq!(summary(Mask::window(5), 10, 50), (0, 36, 14, 0, 5));
        assert_eq!(summary(Mask::window(5), 50, 50), (0, 0, 50, -4, 1));
    }

    #[test]
    fn an_interleaved_shard_takes_the_table_unless_it_leaves_keys_unseen() {
        let queries = Positions::interleaved(0..64, 16, 0..8);
        let shard = Sequence { queries, ..Sequence::whole(0, 64, 64) };
        let causal = sight(Mask::causal(), shard).unwrap();
        assert_eq!((causal.table, causal.keys), (0x1000, 56));
        assert!(sight(Mask::window(9), shard).is_some());
        assert_eq!(sight(Mask::window(8), shard), None);
        assert_eq!(sight(Mask::causal(), Sequence { keys: (60..64).into(), ..shard }), None);
    }
}
