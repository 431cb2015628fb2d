//! Where a rank posts its part of a [round](crate::round).

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::atomic::AtomicU64;

use headspan_comm::transport::{Collective, Signature};
use headspan_tensor::DType;

use crate::bytes::Bytes;

/// The most bytes that are staged. Past this, the extra copy costs more than the second round.
pub(crate) const STAGING: usize = 16 << 10;

/// What a rank shows in one round.
#[derive(Clone, Copy)]
pub(crate) struct Post {
    pub(crate) signature: Signature,
    pub(crate) contribution: Bytes,
    /// Where peers may put results. Only a rank that lends its contribution offers this.
    pub(crate) output: Bytes,
}

impl Post {
    pub(crate) fn new(signature: Signature, contribution: Bytes) -> Self {
        Self { signature, contribution, output: Bytes::NONE }
    }

    pub(crate) fn is_lent(&self) -> bool {
        self.contribution.len() > STAGING
    }
}

#[repr(C, align(128))]
pub(crate) struct Slot {
    /// The last round posted here.
    pub(crate) round: AtomicU64,
    pub(crate) post: UnsafeCell<Post>,
    /// Words, so that any element is aligned.
    pub(crate) staging: UnsafeCell<[u64; STAGING / 8]>,
}

pub(crate) struct Board {
    pub(crate) slots: Box<[Slot; 2]>,
    /// For each slot, where each peer's part lies in the contribution, if the call posts that.
    pub(crate) parts: [UnsafeCell<Box<[Range<usize>]>>; 2],
}

// SAFETY: a slot's cells are written by the owner before it stores `round`, and read by peers after
// they load it. The module `round` says why the owner does not write them again too early.
unsafe impl Sync for Board {}

impl Board {
    pub(crate) fn new(size: usize) -> Self {
        let nothing = Post::new(Signature::new(Collective::Barrier, DType::U8, 0), Bytes::NONE);
        let slot = || Slot {
            round: AtomicU64::new(0),
            post: UnsafeCell::new(nothing),
            staging: UnsafeCell::new([0; _]),
        };
        let parts = || UnsafeCell::new(vec![0..0; size].into());
        Self { slots: Box::new([slot(), slot()]), parts: [parts(), parts()] }
    }
}
