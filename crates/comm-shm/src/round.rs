//! The round, from which every collective is built.
//!
//! Each rank *posts* its call and the address of its contribution on its *board*, and waits for
//! all the others' posts. Then it copies what it needs from them.
//!
//! A small contribution is *staged*: copied into the board, so that its owner can leave at once. A
//! board has two slots, used in turn. That is enough, because a rank cannot post round `n + 2`
//! before all have posted `n + 1`, which they do after reading `n`.
//!
//! A large contribution is *lent* instead, and so is copied only once. Then a second, empty round
//! keeps its owner in the call until its peers are done.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use headspan_comm::transport::{Collective, Parts, Signature};
use headspan_comm::{Error, Result};
use headspan_tensor::DType;

use crate::ShmComm;

/// The most bytes that are staged. Past this, the extra copy costs more than the second round.
pub(crate) const STAGING: usize = 16 << 10;

/// A run of bytes that several ranks may read and write in different places at once, as no Rust
/// reference would allow.
#[derive(Clone, Copy)]
pub(crate) struct Bytes {
    start: *mut u8,
    len: usize,
}

// SAFETY: a `Bytes` is only an address; each use of it is `unsafe` and answers for the threads.
unsafe impl Send for Bytes {}

impl Bytes {
    pub(crate) const NONE: Self = Self { start: ptr::dangling_mut(), len: 0 };

    /// Bytes that will only be read.
    pub(crate) fn of<T: bytemuck::Pod>(values: &[T]) -> Self {
        Self { start: values.as_ptr().cast_mut().cast(), len: size_of_val(values) }
    }

    pub(crate) fn of_mut<T: bytemuck::Pod>(values: &mut [T]) -> Self {
        Self { len: size_of_val(values), start: values.as_mut_ptr().cast() }
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// These elements of `dtype`. Panics if they lie outside.
    #[inline]
    pub(crate) fn part(self, dtype: DType, elements: Range<usize>) -> Self {
        let (start, end) = (elements.start * dtype.size(), elements.end * dtype.size());
        assert!(start <= end && end <= self.len);
        Self { start: self.start.wrapping_add(start), len: end - start }
    }

    /// # Safety
    ///
    /// The bytes are alive, and nobody writes them while the result is in use.
    pub(crate) unsafe fn read<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// Panics unless the lengths are equal. Copying bytes onto themselves does nothing.
    ///
    /// # Safety
    ///
    /// `source` may be [`read`](Self::read). These bytes are alive and writable, nobody else uses
    /// them meanwhile, and they are either the same as `source` or apart from it.
    #[inline]
    pub(crate) unsafe fn copy_from(self, source: Self) {
        assert_eq!(self.len, source.len);
        if self.start != source.start {
            // SAFETY: the caller's promise.
            unsafe { ptr::copy_nonoverlapping(source.start, self.start, self.len) };
        }
    }
}

/// What a rank shows in one round.
#[derive(Clone, Copy)]
pub(crate) struct Post {
    signature: Signature,
    pub(crate) contribution: Bytes,
    /// Where peers may put results. Only a rank that lends its contribution offers this.
    pub(crate) output: Bytes,
}

impl Post {
    pub(crate) fn new(signature: Signature, contribution: Bytes) -> Self {
        Self { signature, contribution, output: Bytes::NONE }
    }

    pub(crate) fn is_lent(&self) -> bool {
        self.contribution.len > STAGING
    }
}

#[repr(C, align(128))]
struct Slot {
    /// The last round posted here.
    round: AtomicU64,
    post: UnsafeCell<Post>,
    /// Words, so that any element is aligned.
    staging: UnsafeCell<[u64; STAGING / 8]>,
}

pub(crate) struct Board {
    slots: Box<[Slot; 2]>,
    /// For each slot, where each peer's part lies in the contribution, if the call posts that.
    parts: [UnsafeCell<Box<[Range<usize>]>>; 2],
}

// SAFETY: a slot's cells are written by the owner before it stores `round`, and read by peers after
// they load it. The module's documentation says why the owner does not write them again too early.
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

/// The posts of a round that all ranks have reached.
pub(crate) struct Round<'a> {
    comm: &'a ShmComm,
    turn: usize,
}

impl Round<'_> {
    #[inline]
    pub(crate) fn post(&self, rank: usize) -> &Post {
        // SAFETY: the rank has posted, and cannot reuse the slot before this rank posts again.
        unsafe { &*self.comm.group.seats[rank].board.slots[self.turn].post.get() }
    }

    /// The elements of the contribution of `rank` that are meant for this rank, as
    /// [`post_parts`](ShmComm::post_parts) gave them.
    pub(crate) fn own_part_of(&self, rank: usize) -> Range<usize> {
        // SAFETY: as for `post`.
        let parts = unsafe { &*self.comm.group.seats[rank].board.parts[self.turn].get() };
        parts[self.comm.member.rank()].clone()
    }
}

impl ShmComm {
    /// Runs a collective: posts, and calls `copy` while all ranks' buffers are alive.
    #[inline]
    pub(crate) fn exchange(
        &self,
        post: Post,
        copy: impl FnOnce(&Round<'_>) -> Result<()>,
    ) -> Result<()> {
        let operation = post.signature.collective.name();
        self.lending(operation, || {
            let round = self.meet(post)?;
            if !(0..self.member.size()).any(|rank| round.post(rank).is_lent()) {
                return copy(&round);
            }
            let mut copied = Ok(());
            self.seat().borrow(&self.group.job, operation, || copied = copy(&round))?;
            copied?;
            self.meet(Post::new(post.signature, Bytes::NONE)).map(drop)
        })
    }

    /// Says where each peer's part lies in the contribution of the next round.
    pub(crate) fn post_parts(&self, operation: &'static str, parts: Parts<'_>) -> Result<()> {
        self.check_ready(operation)?;
        let turn = (self.rounds.get() + 1) as usize % 2;
        // SAFETY: all peers posted the last round, so they are done with this turn's cells.
        let posted = unsafe { &mut *self.seat().board.parts[turn].get() };
        posted.iter_mut().zip(parts.ranges()).for_each(|(posted, part)| *posted = part);
        Ok(())
    }

    fn meet(&self, mut post: Post) -> Result<Round<'_>> {
        let number = self.rounds.get() + 1;
        self.rounds.set(number);
        let round = Round { comm: self, turn: number as usize % 2 };

        let slot = &self.seat().board.slots[round.turn];
        if !post.is_lent() {
            let staged = Bytes { start: slot.staging.get().cast(), len: post.contribution.len };
            // SAFETY: the caller holds the contribution. All peers posted the last round, so they
            // are done with this slot.
            unsafe { staged.copy_from(post.contribution) };
            post = Post::new(post.signature, staged);
        }
        // SAFETY: as above.
        unsafe { *slot.post.get() = post };
        slot.round.store(number, SeqCst);
        self.seat().changed.0.raise();

        for (rank, peer) in self.group.seats.iter().enumerate() {
            if rank == self.member.rank() {
                continue;
            }
            let posted = || peer.board.slots[round.turn].round.load(SeqCst) == number;
            self.wait_for(post.signature.collective.name(), rank, &peer.changed.0, posted)?;
            if round.post(rank).signature != post.signature {
                return Err(self.mismatch(post.signature, rank, round.post(rank).signature));
            }
        }
        Ok(round)
    }

    pub(crate) fn mismatch(
        &self,
        call: impl ToString,
        peer: usize,
        peer_call: impl ToString,
    ) -> Error {
        Error::Mismatch {
            rank: self.seat().job_rank,
            call: call.to_string(),
            peer: self.group.seats[peer].job_rank,
            peer_call: peer_call.to_string(),
        }
    }
}
