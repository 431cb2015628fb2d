//! Each collective as a [round](crate::round), on buffers without their element type.
//!
//! The buffers come straight from the caller's slices, whose lengths the [`Call`] has checked.
//! Inside [`ShmComm::exchange`] all ranks have made the same call and their buffers are alive. What
//! remains for each `unsafe` block to say is why no two ranks use the same bytes, one to write.

use std::ops::Range;
use std::sync::Arc;

use headspan_comm::transport::{Call, Parts, Signature, accumulate, combine, finish};
use headspan_comm::{Op, Result};
use headspan_tensor::DType;

use crate::board::Post;
use crate::bytes::{BLOCK, Bytes};
use crate::end::ShmComm;
use crate::group::Group;
use crate::round::Round;
use crate::sync::lock;

/// Ranks divide a reduction at multiples of this many elements, so that they share few cache lines.
const SHARE_UNIT: usize = 64;

impl ShmComm {
    pub(crate) fn barrier_round(&self, call: &Call) -> Result<()> {
        self.exchange(Post::new(call.signature, Bytes::NONE), |_| Ok(()))
    }

    pub(crate) fn broadcast_bytes(&self, call: &Call, data: Bytes, root: usize) -> Result<()> {
        let sends = self.member.rank() == root;
        self.exchange(Post::new(call.signature, if sends { data } else { Bytes::NONE }), |round| {
            if !sends {
                // SAFETY: the root's data is only read, and this rank's is not posted.
                unsafe { data.copy_from(round.post(root).contribution) };
            }
            Ok(())
        })
    }

    /// A gather, which without a root is an all-gather.
    pub(crate) fn gather_bytes(
        &self,
        call: &Call<Parts<'_>>,
        input: Option<Bytes>,
        output: Bytes,
        root: Option<usize>,
    ) -> Result<()> {
        let (rank, dtype) = (self.member.rank(), call.signature.dtype);
        let own = input.unwrap_or_else(|| output.part(dtype, call.parts.range(rank)));
        let posted = if root == Some(rank) { Bytes::NONE } else { own };
        self.exchange(Post::new(call.signature, posted), |round| {
            if root.is_none_or(|root| root == rank) {
                for (from, part) in call.parts.ranges().enumerate() {
                    let source = if from == rank { own } else { round.post(from).contribution };
                    // SAFETY: contributions are only read. In place, the one part of the output
                    // that peers read is its own source, and so is left alone.
                    unsafe { output.part(dtype, part).copy_from(source) };
                }
            }
            Ok(())
        })
    }

    pub(crate) fn scatter_bytes(
        &self,
        call: &Call<Parts<'_>>,
        input: Option<Bytes>,
        output: Bytes,
        root: usize,
    ) -> Result<()> {
        let (rank, dtype) = (self.member.rank(), call.signature.dtype);
        let own = call.parts.range(rank);
        let whole = if rank == root { input.unwrap_or(output) } else { Bytes::NONE };
        let output = if input.is_some() { output } else { output.part(dtype, own.clone()) };
        self.exchange(Post::new(call.signature, whole), |round| {
            // SAFETY: each part of the whole is used by one rank.
            unsafe { output.copy_from(round.post(root).contribution.part(dtype, own)) };
            Ok(())
        })
    }

    /// A reduction, which without a root is an all-reduce.
    ///
    /// Each receiver reduces staged inputs for itself. Lent ones are divided: every rank reduces a
    /// share of the elements, and writes it to every receiver.
    pub(crate) fn reduce_bytes(
        &self,
        call: &Call,
        input: Option<Bytes>,
        output: Bytes,
        op: Op,
        root: Option<usize>,
    ) -> Result<()> {
        let (rank, size) = (self.member.rank(), self.member.size());
        let Signature { dtype, len, .. } = call.signature;
        let receivers = root.map_or(0..size, |root| root..root + 1);
        let mut post = Post::new(call.signature, input.unwrap_or(output));
        post.output = output;
        self.exchange(post, |round| {
            if post.is_lent() {
                let share = len.div_ceil(size).next_multiple_of(SHARE_UNIT);
                let share = (rank * share).min(len)..((rank + 1) * share).min(len);
                let outputs = receivers.map(|to| round.post(to).output.part(dtype, share.clone()));
                // SAFETY: this share of every buffer is this rank's alone.
                unsafe { self.reduce_elements(round, op, dtype, share.clone(), outputs) };
            } else if receivers.contains(&rank) {
                // SAFETY: the inputs are staged copies, and the output is not posted.
                unsafe { self.reduce_elements(round, op, dtype, 0..len, [output].into_iter()) };
            }
            Ok(())
        })
    }

    pub(crate) fn reduce_scatter_bytes(
        &self,
        call: &Call<Parts<'_>>,
        input: Option<Bytes>,
        output: Bytes,
        op: Op,
    ) -> Result<()> {
        let (own, dtype) = (call.parts.range(self.member.rank()), call.signature.dtype);
        let result = if input.is_some() { output } else { output.part(dtype, own.clone()) };
        self.post_parts(call.name(), call.parts)?;
        self.exchange(Post::new(call.signature, input.unwrap_or(output)), |round| {
            // Signatures hold only a digest of the counts, and here a wrong one would be a race.
            let differs = |&peer: &usize| round.own_part_of(peer) != own;
            if let Some(peer) = (0..self.member.size()).find(differs) {
                let part = |elements| format!("reduce_scatter with this part at {elements:?}");
                return Err(self.mismatch(part(own), peer, part(round.own_part_of(peer))));
            }
            // SAFETY: all ranks agree that this part of their wholes is this rank's alone.
            unsafe { self.reduce_elements(round, op, dtype, own, [result].into_iter()) };
            Ok(())
        })
    }

    pub(crate) fn all_to_all_bytes(
        &self,
        call: &Call<(Parts<'_>, Parts<'_>)>,
        input: Bytes,
        output: Bytes,
    ) -> Result<()> {
        let ((sent, received), dtype) = (call.parts, call.signature.dtype);
        self.post_parts(call.name(), sent)?;
        self.exchange(Post::new(call.signature, input), |round| {
            for (from, part) in received.ranges().enumerate() {
                let offered = round.own_part_of(from);
                if offered.len() != part.len() {
                    let expects = format!("all_to_all to receive {} elements", part.len());
                    let sends = format!("all_to_all to send it {}", offered.len());
                    return Err(self.mismatch(expects, from, sends));
                }
                let source = round.post(from).contribution.part(dtype, offered);
                // SAFETY: inputs are only read, and the output is not posted.
                unsafe { output.part(dtype, part).copy_from(source) };
            }
            Ok(())
        })
    }

    /// Returns this rank's group after a split, and its place in it.
    pub(crate) fn split_group(
        &self,
        call: &Call,
        colour: usize,
        key: usize,
    ) -> Result<(Arc<Group>, usize)> {
        let (rank, seats) = (self.member.rank(), &self.group.seats);
        let mut members = Vec::new();
        let choice = [colour, key];
        self.exchange(Post::new(call.signature, Bytes::of(&choice)), |round| {
            for peer in 0..seats.len() {
                // SAFETY: contributions are only read.
                let choice = unsafe { round.post(peer).contribution.read() };
                let [peer_colour, key]: [usize; 2] = bytemuck::pod_read_unaligned(choice);
                if peer_colour == colour {
                    members.push((key, peer));
                }
            }
            Ok(())
        })?;
        members.sort_unstable();
        let place = members.partition_point(|&member| member < (key, rank));
        if place == 0 {
            let job_ranks = members.iter().map(|&(_, peer)| seats[peer].job_rank);
            let group = Group::new(Arc::clone(&self.group.job), job_ranks);
            for &(_, peer) in &members {
                *lock(&seats[peer].offspring) = Some(Arc::clone(&group));
            }
        }
        self.barrier_round(call)?;
        let group = lock(&self.seat().offspring).take();
        Ok((group.expect("the first member made the group before the barrier"), place))
    }

    /// Reduces these `elements` of all contributions in rank order, into each of `outputs`.
    ///
    /// # Safety
    ///
    /// No other rank writes those elements or uses the outputs. An output may be the same bytes as
    /// the elements of a contribution.
    unsafe fn reduce_elements(
        &self,
        round: &Round<'_>,
        op: Op,
        dtype: DType,
        elements: Range<usize>,
        outputs: impl Iterator<Item = Bytes> + Clone,
    ) {
        let (size, step) = (self.member.size(), BLOCK / dtype.size());
        let mut scratch = self.block.borrow_mut();
        for start in elements.clone().step_by(step) {
            let block = start..elements.end.min(start + step);
            // SAFETY: a block is read in full before it is written.
            let input =
                |rank| unsafe { round.post(rank).contribution.part(dtype, block.clone()).read() };
            let result = &mut scratch.0[..block.len() * dtype.size()];
            match size {
                1 => result.copy_from_slice(input(0)),
                _ => combine(op, dtype, result, input(0), input(1)),
            }
            (2..size).for_each(|rank| accumulate(op, dtype, result, input(rank)));
            finish(op, dtype, result, size);
            let place = block.start - elements.start..block.end - elements.start;
            for output in outputs.clone() {
                // SAFETY: the caller's promise.
                unsafe { output.part(dtype, place.clone()).copy_from(Bytes::of(result)) };
            }
        }
    }
}
