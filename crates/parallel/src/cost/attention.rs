//! The cost of attention alone, from inputs on rank 0 to the whole result there.

use headspan_attention::{Algorithm, Heads, Mask, Sequence};
use headspan_tensor::DType;

use super::hardware::{Attend, Cost, Hardware};
use super::memory::Footprint;
use crate::{Partition, Strategy};

/// The queries at which a mask is looked at.
const SAMPLES: usize = 256;

/// Attention on a batch of equally long sequences.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct AttentionWork {
    /// The heads and their widths.
    pub heads: Heads,
    /// Sequences.
    pub batch: usize,
    /// Queries in each.
    pub queries: usize,
    /// Keys in each.
    pub keys: usize,
    /// The type of the keys and values.
    pub dtype: DType,
    /// Which keys each query sees. Block-sparse and dense masks are costed as if they hid nothing.
    pub mask: Mask,
}

impl AttentionWork {
    /// One unmasked sequence in f32.
    pub fn new(heads: Heads, queries: usize, keys: usize) -> Self {
        Self { heads, batch: 1, queries, keys, dtype: DType::F32, mask: Mask::none() }
    }
}

/// A problem on the ranks of a partition.
pub(super) struct Shards<'a> {
    work: &'a AttentionWork,
    partition: &'a Partition,
    hardware: &'a Hardware<'a>,
    /// The problem as one call.
    whole: Attend,
    /// The keys that evenly spaced queries see.
    seen: Vec<f64>,
    /// The bytes of all the queries, of all the keys and values, and of the result.
    q: f64,
    kv: f64,
    out: f64,
}

impl<'a> Shards<'a> {
    pub(super) fn new(
        work: &'a AttentionWork,
        algorithm: Algorithm,
        partition: &'a Partition,
        hardware: &'a Hardware<'a>,
    ) -> Self {
        let AttentionWork { heads, batch, queries, keys, dtype, .. } = *work;
        let (sequence, samples) = (Sequence::whole(0, queries, keys), queries.min(SAMPLES));
        let query = |sample| ((sample as f64 + 0.5) * queries as f64 / samples as f64) as usize;
        let seen: Vec<_> = (0..samples)
            .map(|sample| work.mask.interval(&sequence, query(sample)).len() as f64)
            .collect();

        let (batch, queries, keys) = (batch as f64, queries as f64, keys as f64);
        let (key_bytes, sum_bytes) = (dtype.size() as f64, dtype.size().max(4) as f64);
        let query_bytes = if dtype.is_float() { key_bytes } else { sum_bytes };
        let whole = Attend {
            algorithm,
            heads,
            groups: batch * heads.kv as f64,
            queries,
            seen: seen.iter().sum::<f64>() / samples.max(1) as f64,
            read: keys.min(seen.first().map_or(0.0, |first| first + queries)),
            key_bytes,
            sum_bytes,
            bf16_products: false,
        };
        let rows = batch * heads.query as f64 * queries;
        Self {
            q: rows * heads.key_dim as f64 * query_bytes,
            kv: whole.groups * keys * (heads.key_dim as f64 + heads.value_dim as f64) * key_bytes,
            out: rows * heads.value_dim as f64 * sum_bytes,
            work,
            partition,
            hardware,
            whole,
            seen,
        }
    }

    pub(super) fn cost(&self) -> Cost {
        let hardware = self.hardware;
        if hardware.placement.ranks == 1 {
            return hardware.attend(self.whole);
        }
        let split = match self.partition.strategy() {
            Strategy::Rows => self.by_rows(),
            _ => self.on_grid(),
        };
        // The root puts every rank's rows in their places.
        split + hardware.copy(self.out)
    }

    pub(super) fn footprint(&self) -> Footprint {
        let (ranks, whole) = (self.hardware.placement.ranks as f64, self.q + self.kv + self.out);
        let keys = match (self.partition.strategy(), self.partition.shape().spans) {
            (Strategy::Rows, _) => self.kv,
            (_, 1) => self.kv / ranks,
            // Its own, those in use and those arriving.
            _ => 3.0 * self.kv / ranks,
        };
        let own = if ranks > 1.0 { keys + (self.q + self.out) / ranks } else { 0.0 };
        Footprint { shared: 0.0, own, root: if ranks > 1.0 { 2.0 * whole } else { whole } }
    }

    /// The root computes while it sends, so the others finish last.
    fn by_rows(&self) -> Cost {
        let (hardware, whole) = (self.hardware, self.whole);
        let (ranks, batch) = (hardware.placement.ranks, self.work.batch as f64);
        let rows = (batch * whole.queries / ranks as f64).ceil();
        let sequences = (rows / whole.queries.max(1.0)).max(1.0);
        let groups = whole.groups * sequences / batch.max(1.0);
        let compute = hardware.attend(Attend { groups, queries: rows / sequences, ..whole });

        let each = (1.0 - self.root_rows()) / (ranks - 1) as f64;
        hardware.copy(self.q)
            + hardware.fan(self.q * each, ranks - 1)
            + hardware.world().broadcast(self.kv)
            + compute
            + hardware.fan(self.out * each, ranks - 1)
    }

    /// The part of the queries that `rows` leaves on the root: more than its share of the work if
    /// the first queries see few keys.
    fn root_rows(&self) -> f64 {
        let (ranks, batch) = (self.hardware.placement.ranks as f64, self.work.batch as f64);
        if batch >= ranks || self.seen.is_empty() {
            return ranks.recip();
        }
        let mut left = self.seen.iter().sum::<f64>() * batch / ranks;
        let taken = self.seen.iter().take_while(|&&seen| {
            let takes = left > 0.0;
            left -= seen;
            takes
        });
        taken.count() as f64 / self.seen.len() as f64 / batch.max(1.0)
    }

    fn on_grid(&self) -> Cost {
        let (hardware, whole, grid) = (self.hardware, self.whole, self.partition.shape());
        let (kv_heads, spans) = (self.work.heads.kv.max(1), grid.spans as f64);
        let head_share =
            |group| self.partition.kv_heads(group, kv_heads).len() as f64 / kv_heads as f64;
        let groups = whole.groups * head_share(0);

        let peers = grid.heads.min(kv_heads) * grid.spans - 1;
        let each = (1.0 - head_share(0) / spans) / peers.max(1) as f64;
        let send = hardware.fan((self.q + self.kv) * each, peers);
        let gather = hardware.fan(self.out * each, peers);
        if grid.spans == 1 {
            let busiest_peer = (1..grid.heads).map(head_share).fold(0.0, f64::max);
            let peer = hardware.attend(Attend { groups: whole.groups * busiest_peer, ..whole });
            return hardware.attend(Attend { groups, ..whole }).hiding(send + peer) + gather;
        }

        let ring = hardware.spans(grid);
        let [q, kv, out] = [self.q, self.kv, self.out].map(|bytes| bytes * head_share(0));
        let on_own_keys =
            Attend { groups, seen: whole.seen / spans, read: whole.read / spans, ..whole };
        let compute = if q + out < kv {
            ring.all_gather(q) + hardware.attend(on_own_keys) + ring.all_gather(out)
        } else {
            let turn = hardware.attend(Attend { queries: whole.queries / spans, ..on_own_keys });
            ring.ring(hardware, turn, kv / spans)
        };
        let (pack, merge) = (self.q + self.kv, out * (spans - 1.0) / spans);
        hardware.copy(pack + merge) + send + compute + gather
    }
}
