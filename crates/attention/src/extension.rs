//! The options that a kernel has to declare before it is given them.

use std::borrow::Cow;
use std::fmt;

use headspan_tensor::{Cpu, Device};

use crate::{DenseMask, DenseValues, Mask, Problem, Result};

/// An option of a [`Problem`] that a kernel might not know of, and must never ignore.
///
/// A kernel lists those that it computes in [`Attention::extensions`](crate::Attention::extensions),
/// and checks its problems with [`Problem::validate_with`]. For any other,
/// [`Attention::plan`](crate::Attention::plan) gives it an equal dense mask instead. No mask can
/// stand for soft-capping, so that is refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Extension {
    /// [`Problem::softcap`]
    Softcap,
    /// [`Mask::alibi`]
    Alibi,
    /// [`Mask::lookahead`]
    Lookahead,
    /// [`Mask::top_left`]
    TopLeft,
    /// [`Mask::key_lengths`]
    KeyLengths,
}

impl Extension {
    /// Every extension. The list may grow, so a kernel of your own should name those that it has.
    pub const ALL: &[Self] =
        &[Self::Softcap, Self::Alibi, Self::Lookahead, Self::TopLeft, Self::KeyLengths];

    fn is_used_by(self, problem: &Problem) -> bool {
        match self {
            Self::Softcap => problem.softcap.is_some(),
            Self::Alibi => problem.mask.alibi.is_some(),
            Self::Lookahead => problem.mask.lookahead > 0,
            Self::TopLeft => problem.mask.top_left,
            Self::KeyLengths => problem.mask.key_lengths.is_some(),
        }
    }
}

impl fmt::Display for Extension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Softcap => "soft-capping",
            Self::Alibi => "ALiBi",
            Self::Lookahead => "a two-sided window",
            Self::TopLeft => "top-left alignment",
            Self::KeyLengths => "key lengths",
        })
    }
}

impl Problem {
    /// The first extension that it uses and that is not among the `known`.
    pub(crate) fn unknown_extension(&self, known: &[Extension]) -> Option<Extension> {
        Extension::ALL.iter().copied().find(|each| each.is_used_by(self) && !known.contains(each))
    }

    /// The same problem for a kernel that has only the `known` extensions. If it needs others, its
    /// mask becomes a dense one, which takes 8 bytes a score.
    ///
    /// # Errors
    /// If the problem contradicts itself, needs soft-capping that the kernel lacks, or the dense
    /// mask does not fit in memory.
    pub fn lowered(&self, known: &[Extension]) -> Result<Cow<'_, Self>> {
        if self.unknown_extension(known).is_none() {
            return Ok(Cow::Borrowed(self));
        }
        self.validate_with(Extension::ALL)?;
        let unmasked = self.clone().with_mask(Mask::none());
        unmasked.validate_with(known)?;
        Ok(Cow::Owned(unmasked.with_mask(Mask::none().with_dense(self.biases()?))))
    }

    /// The whole mask, at the global indices of all shards of the sequences.
    fn biases(&self) -> Result<DenseMask> {
        let Self { mask, sequences, .. } = self;
        let by_head =
            mask.alibi.is_some() || mask.dense.as_ref().is_some_and(|dense| dense.shape()[1] > 1);
        let heads = if by_head { self.first_head + self.heads.query } else { 1 };
        let [batch, queries, keys] =
            sequences.iter().fold([0; 3], |[batch, queries, keys], each| {
                let ids = each.id.saturating_add(1);
                [batch.max(ids), queries.max(each.total_queries), keys.max(each.total_keys)]
            });
        let shape = [batch, heads, queries, keys];
        let len = shape.into_iter().fold(1, usize::saturating_mul);
        let mut biases = Cpu::single_threaded().zeros(len)?;
        for sequence in sequences {
            let scores = [heads, sequence.total_queries, sequence.total_keys];
            for (head, query, key) in ndarray::indices(scores) {
                biases[((sequence.id * heads + head) * queries + query) * keys + key] =
                    mask.bias(sequence, head, query, key).unwrap_or(f64::NEG_INFINITY);
            }
        }
        DenseMask::new(shape, DenseValues::F64(biases))
    }
}
