//! Cutting a problem into each rank's shard.

use headspan_attention::{Error as AttentionError, Extension, Problem, Sequence};

use crate::{Partition, Result, Shares, Strategy};

/// What a query costs besides its keys, counted in keys: reading it, and writing its result.
const QUERY_COST: usize = 16;

pub(super) struct Shards {
    pub(super) whole: Problem,
    pub(super) of_rank: Vec<Problem>,
}

impl Shards {
    pub(super) fn new(whole: &Problem, partition: &Partition) -> Result<Self> {
        whole.validate_with(Extension::ALL)?;
        for Sequence { total_queries, total_keys, queries, keys, .. } in &whole.sequences {
            AttentionError::check_eq(
                "the number of queries to split",
                queries.len(),
                *total_queries,
            )?;
            AttentionError::check_eq("the number of keys to split", keys.len(), *total_keys)?;
        }
        let ranks = 0..partition.shares().weights().len();
        let of_rank = match partition.strategy() {
            Strategy::Rows => by_rows(whole, partition.shares()),
            _ => ranks.map(|rank| on_grid(whole, partition, rank)).collect(),
        };
        Ok(Self { whole: whole.clone(), of_rank })
    }
}

/// Unbroken runs of the batch's queries, cut by the keys that they see. So under a causal mask the
/// first rank takes more rows than the last, and the same work.
fn by_rows(whole: &Problem, shares: &Shares) -> Vec<Problem> {
    let (mut cost_before, mut total) = (Vec::new(), 0_usize);
    for sequence in &whole.sequences {
        for query in 0..sequence.total_queries {
            cost_before.push(total);
            total = total.saturating_add(QUERY_COST + whole.mask.interval(sequence, query).len());
        }
    }
    let shard = |rank| {
        let costs = shares.cut(rank, total, 1);
        let rows =
            [costs.start, costs.end].map(|bound| cost_before.partition_point(|&cost| cost < bound));
        let mut shard = whole.clone();
        for (sequence, (_, queries, _)) in shard.sequences.iter_mut().zip(whole.placed()) {
            let [start, end] = rows.map(|row| row.saturating_sub(queries.first).min(queries.len));
            sequence.queries = (start..end).into();
        }
        shard
    };
    (0..shares.weights().len()).map(shard).collect()
}

/// The KV groups of a rank's head group, and the tokens of its span.
fn on_grid(whole: &Problem, partition: &Partition, rank: usize) -> Problem {
    let (kv_heads, group) = (partition.kv_heads(rank, whole.heads.kv), whole.heads.group());
    let mut shard = whole.clone();
    (shard.heads.kv, shard.heads.query) = (kv_heads.len(), kv_heads.len() * group);
    shard.first_head += kv_heads.start * group;
    for sequence in &mut shard.sequences {
        let positions = |tokens| partition.positions(partition.span(rank), tokens);
        // A query goes where its own key does, as in self-attention on sharded tokens.
        let past = sequence.past();
        sequence.queries = positions(past..past + sequence.total_queries).relative_to(past);
        sequence.keys = positions(0..sequence.total_keys);
    }
    shard
}
