//! A step on a model that has only [`Model::feed`].

use headspan_feed::{Candidate, Feed, Input, Output, Values, Want};

use super::{Model, Wanted};
use crate::Error;

/// Feeds the inputs together, each up to its next wanted token, until all of them are fed.
pub(super) fn run<M: Model + ?Sized>(
    model: &mut M,
    inputs: &[Input<'_>],
    deliver: &mut dyn FnMut(Output<'_>),
) -> Result<(), M::Error> {
    let vocabulary = model.limits().vocabulary;
    let wanted = wanted_by_all(inputs, vocabulary)?;
    let mut fed = vec![0; inputs.len()];
    loop {
        let (mut feeds, mut indices) = (Vec::new(), Vec::new());
        for (index, (input, fed)) in inputs.iter().zip(&mut fed).enumerate() {
            let end = (input.wanted_tokens().start.max(*fed) + 1).min(input.tokens.len());
            if *fed < end {
                feeds.push(Feed { sequence: input.sequence, tokens: &input.tokens[*fed..end] });
                indices.push(index);
                *fed = end;
            }
        }
        if feeds.is_empty() {
            return Ok(());
        }
        let mut lists = model.feed(&feeds, wanted)?.into_iter();
        for index in indices {
            let (candidates, token) = (lists.next().unwrap_or_default(), fed[index] - 1);
            if inputs[index].wanted_tokens().contains(&token) {
                let values = values(&inputs[index].want, candidates, vocabulary)?;
                deliver(Output::new(index, token, values));
            }
        }
    }
}

/// The fewest candidates that serve every input.
fn wanted_by_all(inputs: &[Input<'_>], vocabulary: usize) -> Result<Wanted, Error> {
    let (all, mut joint) = (Wanted::new(vocabulary, None), None::<Wanted>);
    for input in inputs {
        let own = match input.want {
            Want::Nothing => continue,
            Want::Top { k, below, .. } => Wanted::new(below.min(vocabulary), Some(k)),
            Want::Logits { .. } | Want::Chosen { .. } => all,
            Want::Hidden { .. } => return Err(Error::NoHiddenStates),
        };
        joint = Some(match joint.unwrap_or(own) {
            Wanted { below, top } if below == own.below => {
                Wanted::new(below, top.zip(own.top).map(|(a, b)| a.max(b)))
            }
            _ => all,
        });
    }
    Ok(joint.unwrap_or(Wanted::new(vocabulary, Some(1))))
}

fn values(
    want: &Want,
    mut candidates: Vec<Candidate>,
    vocabulary: usize,
) -> Result<Values<'static>, Error> {
    if let Want::Top { k, below, .. } = *want {
        candidates.retain(|candidate| (candidate.id as usize) < below.min(vocabulary));
        candidates.sort_by(|a, b| {
            let nan_first = || b.logit.is_nan().cmp(&a.logit.is_nan());
            b.logit.partial_cmp(&a.logit).unwrap_or_else(nan_first).then(a.id.cmp(&b.id))
        });
        candidates.truncate(k);
        return Ok(Values::Top(candidates.into()));
    }
    // A token that is no candidate is impossible.
    let mut logits = vec![f32::NEG_INFINITY; vocabulary];
    for Candidate { id, logit } in candidates {
        if let Some(place) = logits.get_mut(id as usize) {
            *place = logit;
        }
    }
    let Want::Chosen { ids, .. } = want else { return Ok(Values::Logits(logits.into())) };
    let logit = |&token: &u32| {
        logits.get(token as usize).copied().ok_or(Error::Token { token, vocabulary })
    };
    ids.iter().map(logit).collect::<Result<_, _>>().map(Values::Chosen)
}
