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

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use headspan_comm::Result;
use headspan_comm::transport::Parts;

use crate::board::Post;
use crate::bytes::Bytes;
use crate::end::ShmComm;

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
            let staged = Bytes::at(slot.staging.get().cast(), post.contribution.len());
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
}
