//! What passes between the caller, rank 0 and the other ranks.
//!
//! The caller sends a [`Command`] to rank 0, which broadcasts it. Every rank carries it out, and
//! rank 0 answers. Only the caller samples, so ranks cannot disagree on a token.

use std::sync::Arc;

use headspan_comm::Comm;
use headspan_qwen3::{Checkpoint, Input, Output};
use serde::{Deserialize, Serialize};

use super::budget::CacheBudget;
use super::{Error, Setup};

/// The first broadcast of a command. It holds the length, and a few sequences' step of decoding.
const PACKET_BYTES: usize = 1024;
const LENGTH_BYTES: usize = size_of::<u64>();

/// From a process's caller to its first rank.
pub(super) enum Order {
    /// The first order: the model's files are ready, or why they never will be.
    Load(Result<Arc<Checkpoint>, Box<Error>>),
    Obey(Command),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum Command {
    Run(Vec<Input<'static>>),
    Truncate {
        sequence: usize,
        len: usize,
    },
    Fork {
        from: usize,
        to: usize,
        len: usize,
    },
    PeakMemory,
    RestartProfile,
    /// Tells the waiting ranks that rank 0 is idle, and not stalled.
    Tick,
    Stop,
}

/// From rank 0 to its caller. Each order gets one, after any number of `Outputs`.
pub(super) enum Answer {
    Loaded(Box<Loaded>),
    Outputs(Vec<Output<'static>>),
    /// The last of a step's outputs.
    Ran(Vec<Output<'static>>),
    /// The inputs were wrong. Nothing ran, and the ranks go on.
    Refused(headspan_qwen3::Error),
    /// The tokens that the new sequence has.
    Forked(usize),
    PeakMemory(u64),
    Done,
}

/// What the caller must know of a model that has loaded.
pub(super) struct Loaded {
    pub(super) setup: Setup,
    pub(super) budget: CacheBudget,
    /// The width of the hidden states.
    pub(super) hidden: usize,
    /// The prompt tokens that keep a team busy for one step.
    pub(super) step_tokens: usize,
}

/// Gives every rank the `command` of rank 0, which alone has one.
pub(super) fn broadcast(
    comm: &impl Comm,
    command: Option<Command>,
) -> headspan_comm::Result<Command> {
    let garbled = |error: serde_json::Error| headspan_comm::Error::Transport {
        operation: "broadcasting a command",
        reason: error.to_string(),
    };
    let mut bytes = vec![0; LENGTH_BYTES];
    if let Some(command) = &command {
        serde_json::to_writer(&mut bytes, command).map_err(garbled)?;
        let len = bytes.len() as u64;
        bytes[..LENGTH_BYTES].copy_from_slice(&len.to_le_bytes());
    }
    bytes.resize(bytes.len().max(PACKET_BYTES), 0);
    comm.broadcast(&mut bytes[..PACKET_BYTES], 0)?;
    let len = u64::from_le_bytes(bytemuck::pod_read_unaligned(&bytes[..LENGTH_BYTES])) as usize;
    bytes.resize(len.max(LENGTH_BYTES), 0);
    if len > PACKET_BYTES {
        comm.broadcast(&mut bytes[PACKET_BYTES..], 0)?;
    }
    command.map_or_else(|| serde_json::from_slice(&bytes[LENGTH_BYTES..]).map_err(garbled), Ok)
}
