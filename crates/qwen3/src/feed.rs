//! [`Model::run`] for a batch whose feeds all want the same.

use headspan_attention::Attention;
use headspan_comm::Comm;
use headspan_feed::{Feed, Input, Output, Values, Want};
use headspan_ops::Ops;
use headspan_tensor::Device;

use crate::{Model, Result};

/// What to bring back from each feed of a batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Readout {
    /// Nothing: only the cache is filled.
    Nothing,
    /// The logits after its last token.
    Last,
    /// The logits after each of its tokens.
    All,
    /// The largest logits after its last token. Each rank picks among its own, so little travels.
    Top {
        /// How many.
        k: usize,
        /// Only ids below this count.
        below: usize,
    },
}

/// What the model expects after one token.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Prediction<'a> {
    /// One logit for each id.
    Logits(&'a [f32]),
    /// Ids with their logits, largest first. NaN counts as largest, and of equals the lower id wins.
    Top(&'a [(u32, f32)]),
}

impl From<Readout> for Want {
    fn from(readout: Readout) -> Self {
        match readout {
            Readout::Nothing => Self::Nothing,
            Readout::Last => Self::Logits { last: 1 },
            Readout::All => Self::Logits { last: usize::MAX },
            Readout::Top { k, below } => Self::Top { last: 1, k, below },
        }
    }
}

impl<D: Device, O: Ops<D>, A: Attention<D>, C: Comm<D>> Model<D, O, A, C> {
    /// [Runs](Self::run) the feeds as one batch. On rank 0, `deliver` gets each prediction with its
    /// feed's index and its token's index in that feed.
    pub fn feed(
        &mut self,
        feeds: &[Feed],
        readout: Readout,
        mut deliver: impl FnMut(usize, usize, Prediction),
    ) -> Result<()> {
        let inputs: Vec<_> = feeds
            .iter()
            .map(|feed| Input::new(feed.sequence, feed.tokens, readout.into()))
            .collect();
        self.run(&inputs, |Output { input, token, values, .. }| match values {
            Values::Logits(logits) => deliver(input, token, Prediction::Logits(&logits)),
            Values::Top(top) => {
                let pairs: Vec<_> = top.iter().map(|best| (best.id, best.logit)).collect();
                deliver(input, token, Prediction::Top(&pairs));
            }
            Values::Chosen(_) | Values::Hidden(_) => unreachable!("no readout wants these"),
        })
    }
}
