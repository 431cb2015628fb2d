//! What passes between the caller, rank 0 and the other ranks.
//!
//! The caller sends a [`Command`] to rank 0, which broadcasts it. Every rank carries it out, and
//! rank 0 answers. Only the caller samples, so ranks cannot disagree on a token.

use std::sync::Arc;

use headspan_comm::Comm;
use headspan_generate::Candidate;
use headspan_qwen3::Checkpoint;
use serde::{Deserialize, Serialize};

use super::budget::CacheBudget;
use super::{Error, Setup};

/// The first broadcast of a command. It holds the length, and all of a decoding step.
const PACKET_BYTES: usize = 256;
const LENGTH_BYTES: usize = size_of::<u64>();

/// From a process's caller to its first rank.
pub(super) enum Order {
    /// The first order: the model's files are ready, or why they never will be.
    Load(Result<Arc<Checkpoint>, Box<Error>>),
    Run(Command),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum Command {
    /// Appends tokens to sequences.
    Feed(Vec<(usize, Vec<u32>)>, Readout),
    Truncate {
        sequence: usize,
        len: usize,
    },
    PeakMemory,
    RestartProfile,
    /// Tells the waiting ranks that rank 0 is idle, and not stalled.
    Tick,
    Stop,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Readout {
    /// For each feed, the candidates for its next token among the ids below a limit.
    Next { below: usize, top: Option<usize> },
    /// The logits after every token.
    Every,
}

/// From rank 0 to its caller. Each order gets one, after any number of `Rows`.
pub(super) enum Answer {
    Loaded(Box<(Setup, CacheBudget)>),
    Rows(Vec<f32>),
    Candidates(Vec<Vec<Candidate>>),
    PeakMemory(u64),
    Done,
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
