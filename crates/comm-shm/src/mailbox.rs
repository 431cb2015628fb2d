//! Where the letters of [transfers](crate::mail) lie.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;

use headspan_tensor::DType;

use crate::bytes::Bytes;

/// One side of a transfer. As in MPI, a broadcast never matches a plain send or receive.
#[derive(Clone, Copy)]
pub(crate) struct Letter {
    pub(crate) peer: usize,
    pub(crate) is_broadcast: bool,
    pub(crate) dtype: DType,
    pub(crate) data: Bytes,
}

impl Letter {
    pub(crate) fn describe(&self, verb: &str) -> String {
        format!("to {verb} {} {}", self.data.len() / self.dtype.size(), self.dtype)
    }
}

pub(crate) struct Mailbox {
    pub(crate) letters: Mutex<Vec<Letter>>,
    /// Counts the letters put in, so that a poll need not lock.
    pub(crate) delivered: AtomicU64,
    /// For each peer, how many of the owner's letters it has signed for.
    pub(crate) signed: Box<[AtomicU64]>,
}

impl Mailbox {
    pub(crate) fn new(size: usize) -> Self {
        let signed = (0..size).map(|_| AtomicU64::new(0)).collect();
        Self { letters: Mutex::default(), delivered: AtomicU64::new(0), signed }
    }
}

/// A rank's own record of its transfers.
pub(crate) struct Desk {
    /// For each peer, how many letters it was sent.
    pub(crate) sent: Box<[u64]>,
    /// How many letters have been taken from the mailbox.
    pub(crate) collected: u64,
    /// Letters taken from the mailbox that no receive has matched yet.
    pub(crate) arrived: Vec<Letter>,
    /// Receives that no letter has matched yet.
    pub(crate) awaited: Vec<Letter>,
}

impl Desk {
    pub(crate) fn new(size: usize) -> Self {
        Self { sent: vec![0; size].into(), collected: 0, arrived: Vec::new(), awaited: Vec::new() }
    }
}
