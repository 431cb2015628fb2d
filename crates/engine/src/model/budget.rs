//! Whether the weights and the KV cache fit in memory.
//!
//! Linux grants almost any allocation, and kills the process only when the pages are written. So
//! the bytes are counted beforehand.

use headspan_attention::{CacheShape, Heads, HostCache};
use headspan_generate::Error as TextError;
use headspan_parallel::Partition;
use serde::{Deserialize, Serialize};

use super::{Error, Result};
use crate::launch::DeviceKind;

/// The cache's part of what the weights leave. The rest is for activations and the tokenizer.
const CACHE_FRACTION: f64 = 0.9;

/// On a GPU a sequence grows by at least this many tokens, and by half of what it has.
const GPU_PAGE: usize = 512;
const GPU_GROWTH: f64 = 1.5;

/// The memory that a rank's weights leave on its node or its GPU.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Room {
    /// The lowest of the ranks that have this memory.
    first_rank: usize,
    bytes: u64,
}

impl Room {
    /// Fails unless the weights of all ranks that have this memory fit in it.
    pub(super) fn after_weights(
        device: DeviceKind,
        first_rank: usize,
        needed: u64,
        available: u64,
    ) -> Result<Self> {
        let bytes = available.checked_sub(needed);
        let bytes = bytes.ok_or(Error::WeightMemory { device, needed, available })?;
        Ok(Self { first_rank, bytes })
    }
}

/// What a token costs on each rank, and what there is to spend.
#[derive(Debug)]
pub(super) struct CacheBudget {
    device: DeviceKind,
    pub(super) partition: Partition,
    /// By rank: the bytes that it holds of each of its team's tokens, on average.
    token_bytes: Vec<f64>,
    /// By rank.
    rooms: Vec<Room>,
}

impl CacheBudget {
    pub(super) fn new(
        device: DeviceKind,
        partition: Partition,
        shape: CacheShape,
        rooms: Vec<Room>,
    ) -> Self {
        let token_bytes = (0..rooms.len()).map(|rank| {
            let heads = Heads { kv: partition.kv_heads(rank, shape.heads.kv).len(), ..shape.heads };
            let layers = partition.layers(rank, shape.layers).len();
            CacheShape { layers, heads, ..shape }.bytes_per_token() as f64
                * partition.key_share(partition.span(rank))
        });
        Self { device, token_bytes: token_bytes.collect(), partition, rooms }
    }

    /// Leaves only a `part` of each room, and of the `most` bytes that a rank may have.
    pub(super) fn restrict(&mut self, most: Option<u64>, part: f64) -> Result<()> {
        let fullest = self.token_bytes.iter().copied().fold(0.0, f64::max);
        let page = (fullest * self.page_tokens() as f64 * self.slack() / part).ceil() as u64;
        if most.is_some_and(|most| most < page) {
            return Err(Error::NoCachePage { page });
        }
        let most_tokens = most.map_or(f64::INFINITY, |most| most as f64 / fullest);
        for rank in 0..self.rooms.len() {
            let asked = most_tokens * self.room_token_bytes(rank) / CACHE_FRACTION;
            let bytes = &mut self.rooms[rank].bytes;
            // One more byte, so that rounding cannot cost the last page.
            *bytes = ((asked.min(*bytes as f64) * part).ceil() as u64).saturating_add(1);
        }
        Ok(())
    }

    /// The tokens that fill about one page on each rank of a team.
    pub(super) const fn page_tokens(&self) -> usize {
        let page = if matches!(self.device, DeviceKind::Cpu) { HostCache::PAGE } else { GPU_PAGE };
        page * self.partition.shape().spans
    }

    /// The pages that every team can have at the same time.
    pub(super) fn pages(&self) -> usize {
        (self.tokens_in(self.tightest_rank()) / self.slack()) as usize / self.page_tokens()
    }

    /// Fails unless the scheduler could give one sequence this many tokens.
    pub(super) fn check_request(&self, tokens: usize) -> Result<()> {
        let fits = tokens <= self.pages() * self.page_tokens();
        fits.then_some(()).ok_or_else(|| self.refusal(tokens))
    }

    /// Puts the scheduler's refusal of a request in bytes.
    pub(super) fn explain(&self, error: Error) -> Error {
        match error {
            Error::Text(TextError::CacheTooSmall { tokens, .. }) => self.refusal(tokens),
            other => other,
        }
    }

    fn refusal(&self, tokens: usize) -> Error {
        let token_bytes = self.room_token_bytes(self.tightest_rank()) * self.slack();
        let [needed, available] = [tokens, self.pages() * self.page_tokens()]
            .map(|tokens| (tokens as f64 * token_bytes) as u64);
        Error::CacheMemory { device: self.device, tokens, needed, available }
    }

    /// What one more token in every team takes of a rank's room.
    fn room_token_bytes(&self, rank: usize) -> f64 {
        let ranks = self.rooms.iter().zip(&self.token_bytes);
        let sharing = ranks.filter(|(room, _)| room.first_rank == self.rooms[rank].first_rank);
        sharing.map(|(_, bytes)| bytes).sum()
    }

    /// The most memory that a growing sequence takes, over what its pages would.
    fn slack(&self) -> f64 {
        if self.device == DeviceKind::Cpu { 1.0 } else { GPU_GROWTH }
    }

    fn tokens_in(&self, rank: usize) -> f64 {
        self.rooms[rank].bytes as f64 * CACHE_FRACTION / self.room_token_bytes(rank)
    }

    fn tightest_rank(&self) -> usize {
        let by_tokens = |&a: &usize, &b: &usize| self.tokens_in(a).total_cmp(&self.tokens_in(b));
        (0..self.rooms.len()).min_by(by_tokens).unwrap_or(0)
    }

    /// Fails unless sequences of these lengths, from the first on, fit together.
    pub(super) fn check(&self, lengths: impl IntoIterator<Item = usize>) -> Result<()> {
        let mut team_tokens = vec![0_usize; self.rooms.len()];
        for (sequence, len) in lengths.into_iter().enumerate() {
            let tokens = &mut team_tokens[self.partition.team_of_sequence(sequence)];
            *tokens = tokens.saturating_add(len);
        }
        let mut needs = vec![0.0; self.rooms.len()];
        for (rank, (room, bytes)) in self.rooms.iter().zip(&self.token_bytes).enumerate() {
            needs[room.first_rank] += team_tokens[self.partition.team(rank)] as f64 * bytes;
        }
        let allowed = self.rooms.iter().map(|room| room.bytes as f64 * CACHE_FRACTION);
        match needs.into_iter().zip(allowed).find(|(needed, available)| needed > available) {
            None => Ok(()),
            Some((needed, available)) => Err(Error::CacheMemory {
                device: self.device,
                tokens: team_tokens.into_iter().fold(0, usize::saturating_add),
                needed: needed as u64,
                available: available as u64,
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use headspan_parallel::{Split, Strategy, Work};
    use headspan_tensor::DType;

    use super::*;

    /// The bytes that are refused, on two nodes of two ranks with room for 900 tokens each.
    fn refused(split: &Split, lengths: &[usize]) -> Option<u64> {
        let shape = CacheShape { layers: 2, heads: Heads::new(8, 4, 16), dtype: DType::F32 };
        assert_eq!(shape.bytes_per_token(), 1024);
        let partition = Partition::new(split, 4, 2, Work::Model).unwrap();
        let rooms = [0, 0, 2, 2].map(|first_rank| Room { first_rank, bytes: 1000 * 1024 });
        let budget = CacheBudget::new(DeviceKind::Cpu, partition, shape, rooms.into());
        match budget.check(lengths.iter().copied()) {
            Err(Error::CacheMemory { needed, .. }) => Some(needed),
            outcome => outcome.map(|()| None).unwrap(),
        }
    }

    #[test]
    fn each_node_is_charged_for_what_its_ranks_hold() {
        for strategy in [Strategy::Headwise, Strategy::Sequence, Strategy::Hybrid] {
            let split = Split::new(strategy);
            assert_eq!(refused(&split, &[1000, 798]), None, "{strategy}");
            assert_eq!(refused(&split, &[1000, 802]), Some(901 * 1024), "{strategy}");
        }
        let data = Split::new(Strategy::Data);
        assert_eq!(refused(&data, &[899, 0, 450, 449]), None);
        assert_eq!(refused(&data, &[1, 0, 450, 451]), Some(901 * 1024));
        let uneven = Split::new(Strategy::Sequence).with_shares("1,1,3,3".parse().unwrap());
        assert_eq!(refused(&uneven, &[1204]), Some(903 * 1024));
    }
}
