use std::ops::RangeInclusive;

use headspan_tensor::{DType, Device, Slice};

use crate::{Error, Extension, Mask, Operand, Output, Positions, Result, Storage};

/// A cap and its inverse must both be ordinary numbers in f32.
const SOFTCAPS: RangeInclusive<f64> = 1e-30..=1e30;

/// The heads of a problem, and their widths.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Heads {
    /// Query heads. Consecutive ones share a KV head.
    pub query: usize,
    /// KV heads.
    pub kv: usize,
    /// The width of queries and keys.
    pub key_dim: usize,
    /// The width of values and results.
    pub value_dim: usize,
}

impl Heads {
    /// Heads whose keys and values are equally wide.
    pub const fn new(query: usize, kv: usize, dim: usize) -> Self {
        Self { query, kv, key_dim: dim, value_dim: dim }
    }

    /// Query heads per KV head.
    pub fn group(self) -> usize {
        self.query.checked_div(self.kv).unwrap_or(0)
    }
}

/// One sequence of a batch: its whole shape, and the part of it that is here.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sequence {
    /// Its handle in a cache, and its batch index in a dense mask.
    pub id: usize,
    /// Its queries on all shards together.
    pub total_queries: usize,
    /// Its keys on all shards together.
    pub total_keys: usize,
    /// Which of the queries are here.
    pub queries: Positions,
    /// Which of the keys are here.
    pub keys: Positions,
}

impl Sequence {
    /// A sequence with all its queries and keys.
    pub fn whole(id: usize, queries: usize, keys: usize) -> Self {
        Self {
            id,
            total_queries: queries,
            total_keys: keys,
            queries: (0..queries).into(),
            keys: (0..keys).into(),
        }
    }

    /// The keys that came before the first query's own: what a cache held before this step.
    pub const fn past(&self) -> usize {
        self.total_keys.saturating_sub(self.total_queries)
    }
}

/// Where a sequence's queries, or its keys, lie among those of its batch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Rows {
    /// The sequence's index in the problem.
    pub sequence: usize,
    /// The tokens of all earlier sequences.
    pub first: usize,
    /// Its own tokens.
    pub len: usize,
}

/// What to compute: everything but the numbers.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Problem {
    /// The heads that are here.
    pub heads: Heads,
    /// The global index of the first query head that is here, for dense masks.
    pub first_head: usize,
    /// What each score is multiplied by.
    pub scale: f64,
    /// Turns each scaled score into `softcap · tanh(score / softcap)`, before the mask is added.
    pub softcap: Option<f64>,
    /// Which keys each query sees.
    pub mask: Mask,
    /// The batch.
    pub sequences: Vec<Sequence>,
}

impl Problem {
    /// An unmasked batch of whole sequences, each given as `(queries, keys)`, with scale `1/√dk`.
    pub fn new(heads: Heads, lengths: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let whole = |(id, (queries, keys))| Sequence::whole(id, queries, keys);
        Self {
            heads,
            first_head: 0,
            scale: 1.0 / (heads.key_dim as f64).sqrt(),
            softcap: None,
            mask: Mask::none(),
            sequences: lengths.into_iter().enumerate().map(whole).collect(),
        }
    }

    /// Replaces the mask.
    pub fn with_mask(self, mask: Mask) -> Self {
        Self { mask, ..self }
    }

    /// Replaces the scale.
    pub fn with_scale(self, scale: f64) -> Self {
        Self { scale, ..self }
    }

    /// Sets [`softcap`](Self::softcap).
    pub fn with_softcap(self, softcap: f64) -> Self {
        Self { softcap: Some(softcap), ..self }
    }

    /// Becomes a copy of `other`, without allocating if there is room.
    pub fn assign(&mut self, other: &Self) {
        let mut sequences = std::mem::take(&mut self.sequences);
        sequences.clone_from(&other.sequences);
        *self = Self { mask: other.mask.clone(), sequences, ..*other };
    }

    /// The query tokens that are here, over all sequences.
    pub fn queries(&self) -> usize {
        self.sequences.iter().fold(0, |sum, sequence| sum.saturating_add(sequence.queries.len()))
    }

    /// The key tokens that are here, over all sequences.
    pub fn keys(&self) -> usize {
        self.sequences.iter().fold(0, |sum, sequence| sum.saturating_add(sequence.keys.len()))
    }

    /// The rows of the result: one per query token and head.
    pub fn rows(&self) -> usize {
        self.queries().saturating_mul(self.heads.query)
    }

    /// Each sequence with the place of its queries and of its keys.
    pub fn placed(&self) -> impl Iterator<Item = (&Sequence, Rows, Rows)> {
        let (mut queries, mut keys) = (Rows::default(), Rows::default());
        self.sequences.iter().enumerate().map(move |(index, sequence)| {
            let after = |last: Rows, len| Rows {
                sequence: index,
                first: last.first.saturating_add(last.len),
                len,
            };
            (queries, keys) =
                (after(queries, sequence.queries.len()), after(keys, sequence.keys.len()));
            (sequence, queries, keys)
        })
    }

    /// Fails if the problem contradicts itself, or uses any [`Extension`]. This is the check of a
    /// kernel that has none; for others there is [`validate_with`](Self::validate_with).
    pub fn validate(&self) -> Result<()> {
        self.validate_with(&[])
    }

    /// Fails if the problem contradicts itself, or uses an extension that is not `known`.
    pub fn validate_with(&self, known: &[Extension]) -> Result<()> {
        if let Some(extension) = self.unknown_extension(known) {
            return Err(Error::Unsupported(extension.to_string()));
        }
        let Heads { query, kv, key_dim, value_dim } = self.heads;
        // A shard may have no heads at all.
        if self.heads.group() * kv != query || (query == 0 && kv > 0) {
            return Err(Error::Group { query, kv });
        }
        if key_dim == 0 || value_dim == 0 {
            return Err(Error::Zero("the width of a head"));
        }
        if !self.scale.is_finite() {
            return Err(Error::Scale(self.scale));
        }
        if let Some(softcap) = self.softcap.filter(|softcap| !SOFTCAPS.contains(softcap)) {
            return Err(Error::Softcap(softcap));
        }
        for sequence in &self.sequences {
            for (what, here, total) in [
                (
                    "the number of a shard's queries inside its sequence",
                    sequence.queries,
                    sequence.total_queries,
                ),
                (
                    "the number of a shard's keys inside its sequence",
                    sequence.keys,
                    sequence.total_keys,
                ),
            ] {
                Error::check_eq(what, here.count_below(total), here.len())?;
            }
            self.mask.validate(sequence, self.first_head.saturating_add(query))?;
        }
        Ok(())
    }

    /// Fails unless `q` covers the queries and `out` is as large as the result.
    pub fn check_queries<D: Device, Q: Storage>(
        &self,
        q: &Operand<D, Q>,
        out: &Output<D, Q::Accumulator>,
    ) -> Result<()> {
        use headspan_tensor::Error as Device;
        if Q::DTYPE == DType::I8 {
            return Err(Error::Type { role: "queries", dtype: Q::DTYPE });
        }
        let Heads { query, key_dim, value_dim, .. } = self.heads;
        q.check("q", self.placed().map(|(_, queries, _)| queries), query, key_dim)?;
        Device::check_len("the output", out.values.len(), self.rows().saturating_mul(value_dim))?;
        if let Some(log_sum_exp) = &out.log_sum_exp {
            Device::check_len("the log-sum-exp", log_sum_exp.len(), self.rows())?;
        }
        Ok(())
    }

    /// Fails unless `k` and `v` cover the keys.
    pub fn check_keys<D: Device, K: Storage>(
        &self,
        k: &Operand<D, K>,
        v: &Operand<D, K>,
    ) -> Result<()> {
        k.check("k", self.placed().map(|(_, _, keys)| keys), self.heads.kv, self.heads.key_dim)?;
        v.check("v", self.placed().map(|(_, _, keys)| keys), self.heads.kv, self.heads.value_dim)
    }

    /// Fails unless `k` and `v` have a row for each query, as appending to a cache needs.
    pub fn check_appended<D: Device>(
        &self,
        k: &Operand<D, f32>,
        v: &Operand<D, f32>,
    ) -> Result<()> {
        k.check("k", self.placed().map(|(_, new, _)| new), self.heads.kv, self.heads.key_dim)?;
        v.check("v", self.placed().map(|(_, new, _)| new), self.heads.kv, self.heads.value_dim)
    }
}
