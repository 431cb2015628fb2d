//! What every implementation of [`Comm`](crate::Comm) shares. Its users need none of this.
//!
//! A transport keeps a [`Member`] and begins each method with the member's method of the same
//! name. That checks the arguments, counts the traffic and opens the span, and returns a [`Call`]
//! that says where each rank's part lies.

mod arithmetic;
mod deadline;
mod member;
mod parts;

use headspan_tensor::{Block, Device, Element, Slice};
use tracing::span::EnteredSpan;

pub use self::arithmetic::{accumulate, combine, finish};
pub use self::deadline::Deadline;
pub use self::member::{Call, Collective, Member, Signature};
pub use self::parts::Parts;
pub use crate::progress::pulse::{Activity, Pulse};
use crate::{Result, Transfer};

/// Marks the time until the result is dropped as spent waiting for a peer.
pub fn waiting() -> EnteredSpan {
    tracing::debug_span!(target: "headspan::comm", "wait").entered()
}

/// Carries out the sends of `rank` to itself, which [`Member::overlap`] has paired with receives.
pub fn copy_to_self<D: Device, T: Element>(
    device: &D,
    rank: usize,
    transfers: &mut [Transfer<'_, D, T>],
) -> Result<()> {
    let mut searched = 0;
    for index in 0..transfers.len() {
        let source = match transfers[index] {
            Transfer::Send { data, to } if to == rank => data,
            _ => continue,
        };
        for transfer in &mut transfers[searched..] {
            searched += 1;
            if let Transfer::Receive { data, from } = transfer
                && *from == rank
            {
                device.copy::<T>(source, data, Block::run(source.len()))?;
                break;
            }
        }
    }
    Ok(())
}
