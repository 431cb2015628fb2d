//! Each collective as blocking MPI calls, one for each piece.
//!
//! For the gathers and scatters a piece is a *window* on the whole, and each rank's count is what
//! the window shows of its part. Every `unsafe` block here is one MPI call, whose addresses and
//! counts come from slices that were cut to those counts and that outlive it.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use bytemuck::cast_slice_mut;
use headspan_comm::Op;
use headspan_comm::transport::{Call, Parts, finish};
use headspan_tensor::Element;
use mpi::ffi;

use crate::MpiComm;
use crate::raw::{Reduction, address, address_mut, datatype, pieces};

/// What one window shows of the parts.
#[derive(Default)]
pub(crate) struct Window {
    /// The window's place in the whole.
    whole: Range<usize>,
    /// What it shows of this rank's part: as a place in that part, and as a place in the whole.
    own: Range<usize>,
    own_in_whole: Range<usize>,
    counts: Vec<c_int>,
    offsets: Vec<c_int>,
    /// Whether all counts are equal, for which MPI has faster calls.
    is_even: bool,
}

impl Window {
    fn show(&mut self, parts: Parts<'_>, whole: Range<usize>, rank: usize) {
        let visible = |index: usize| index.clamp(whole.start, whole.end);
        self.counts.clear();
        self.offsets.clear();
        for (owner, part) in parts.ranges().enumerate() {
            let shown = visible(part.start)..visible(part.end);
            self.counts.push(shown.len() as c_int);
            self.offsets.push((shown.start - whole.start) as c_int);
            if owner == rank {
                let start = shown.start.clamp(part.start, part.end) - part.start;
                (self.own, self.own_in_whole) = (start..start + shown.len(), shown);
            }
        }
        self.is_even = self.counts.iter().all(|&count| count == self.counts[0]);
        self.whole = whole;
    }
}

impl MpiComm {
    fn each_piece<P>(&self, call: &Call<P>, mut mpi_call: impl FnMut(Range<usize>)) {
        for piece in pieces(call.signature.len, self.session.piece).filter(|each| !each.is_empty())
        {
            self.session.watchdog.watch(call.name(), None, || mpi_call(piece));
        }
    }

    fn each_window(&self, call: &Call<Parts<'_>>, mut mpi_call: impl FnMut(&Window)) {
        let window = &mut *self.window.borrow_mut();
        self.each_piece(call, |piece| {
            window.show(call.parts, piece, self.member.rank());
            mpi_call(window);
        });
    }

    /// The address of these elements of an input that may be in place.
    fn source<T>(&self, input: Option<&[T]>, elements: &Range<usize>) -> *mut c_void {
        input.map_or(self.session.in_place, |input| address(&input[elements.clone()]))
    }

    pub(crate) fn broadcast_pieces<T: Element>(&self, call: &Call, data: &mut [T], root: usize) {
        let (kind, root) = (datatype(T::DTYPE), root as c_int);
        self.each_piece(call, |piece| {
            let (count, data) = (piece.len() as c_int, address_mut(&mut data[piece]));
            // SAFETY: see the module.
            unsafe { ffi::MPI_Bcast(data, count, kind, root, self.handle()) };
        });
    }

    pub(crate) fn all_gather_pieces<T: Element>(
        &self,
        call: &Call<Parts<'_>>,
        input: Option<&[T]>,
        output: &mut [T],
    ) {
        let (kind, comm) = (datatype(T::DTYPE), self.handle());
        self.each_window(call, |window| {
            let (from, count) = (self.source(input, &window.own), window.own.len() as c_int);
            let to = address_mut(&mut output[window.whole.clone()]);
            let (counts, offsets) = (window.counts.as_ptr(), window.offsets.as_ptr());
            // SAFETY: see the module.
            unsafe {
                match window.is_even {
                    true => ffi::MPI_Allgather(from, count, kind, to, count, kind, comm),
                    false => {
                        ffi::MPI_Allgatherv(from, count, kind, to, counts, offsets, kind, comm)
                    }
                }
            };
        });
    }

    pub(crate) fn gather_pieces<T: Element>(
        &self,
        call: &Call<Parts<'_>>,
        input: Option<&[T]>,
        output: &mut [T],
        root: usize,
    ) {
        let (kind, comm, is_root) = (datatype(T::DTYPE), self.handle(), self.member.rank() == root);
        self.each_window(call, |window| {
            // Only the root may be in place in MPI's sense.
            let from = match input {
                None if !is_root => address(&output[window.own_in_whole.clone()]),
                _ => self.source(input, &window.own),
            };
            let to = address_mut(if is_root { &mut output[window.whole.clone()] } else { &mut [] });
            let (count, root) = (window.own.len() as c_int, root as c_int);
            let (counts, offsets) = (window.counts.as_ptr(), window.offsets.as_ptr());
            // SAFETY: see the module. Only the root's output is used.
            unsafe {
                match window.is_even {
                    true => ffi::MPI_Gather(from, count, kind, to, count, kind, root, comm),
                    false => {
                        ffi::MPI_Gatherv(from, count, kind, to, counts, offsets, kind, root, comm)
                    }
                }
            };
        });
    }

    pub(crate) fn scatter_pieces<T: Element>(
        &self,
        call: &Call<Parts<'_>>,
        input: Option<&[T]>,
        output: &mut [T],
        root: usize,
    ) {
        let (kind, comm, is_root) = (datatype(T::DTYPE), self.handle(), self.member.rank() == root);
        self.each_window(call, |window| {
            let from =
                address(if is_root { &input.unwrap_or(output)[window.whole.clone()] } else { &[] });
            let to = match input {
                Some(_) => address_mut(&mut output[window.own.clone()]),
                None if is_root => self.session.in_place,
                None => address_mut(&mut output[window.own_in_whole.clone()]),
            };
            let (count, root) = (window.own.len() as c_int, root as c_int);
            let (counts, offsets) = (window.counts.as_ptr(), window.offsets.as_ptr());
            // SAFETY: see the module. Only the root's input is used.
            unsafe {
                match window.is_even {
                    true => ffi::MPI_Scatter(from, count, kind, to, count, kind, root, comm),
                    false => {
                        ffi::MPI_Scatterv(from, counts, offsets, kind, to, count, kind, root, comm)
                    }
                }
            };
        });
    }

    /// A reduction, which without a root is an all-reduce.
    pub(crate) fn reduce_pieces<T: Element>(
        &self,
        call: &Call,
        input: Option<&[T]>,
        output: &mut [T],
        op: Op,
        root: Option<usize>,
    ) {
        let (kind, comm, reduction) = (datatype(T::DTYPE), self.handle(), Reduction::<T>::new(op));
        let receives = root.is_none_or(|root| root == self.member.rank());
        self.each_piece(call, |piece| {
            let from = match input {
                None if !receives => address(&output[piece.clone()]),
                _ => self.source(input, &piece),
            };
            let count = piece.len() as c_int;
            let result = if receives { &mut output[piece] } else { &mut [] };
            let (to, how) = (address_mut(result), reduction.handle);
            // SAFETY: see the module. Only a receiver's output is used.
            unsafe {
                match root {
                    Some(root) => ffi::MPI_Reduce(from, to, count, kind, how, root as c_int, comm),
                    None => ffi::MPI_Allreduce(from, to, count, kind, how, comm),
                }
            };
            finish(op, T::DTYPE, cast_slice_mut(result), self.member.size());
        });
    }

    pub(crate) fn reduce_scatter_pieces<T: Element>(
        &self,
        call: &Call<Parts<'_>>,
        input: Option<&[T]>,
        output: &mut [T],
        op: Op,
    ) {
        let (kind, comm, reduction) = (datatype(T::DTYPE), self.handle(), Reduction::<T>::new(op));
        self.each_window(call, |window| {
            let (from, count) = (self.source(input, &window.whole), window.own.len());
            let target = if input.is_some() { &window.own } else { &window.whole };
            let (to, how) = (address_mut(&mut output[target.clone()]), reduction.handle);
            // SAFETY: see the module.
            unsafe { ffi::MPI_Reduce_scatter(from, to, window.counts.as_ptr(), kind, how, comm) };
            let result = target.start..target.start + count;
            finish(op, T::DTYPE, cast_slice_mut(&mut output[result.clone()]), self.member.size());
            if input.is_none() {
                // In place, MPI leaves every rank's part at the start.
                output.copy_within(result, window.own_in_whole.start);
            }
        });
    }

    /// An all-to-all with equal counts that fits in one piece.
    pub(crate) fn all_to_all_whole<T: Element>(
        &self,
        name: &'static str,
        input: &[T],
        output: &mut [T],
    ) {
        assert_eq!(input.len(), output.len());
        let (kind, count) = (datatype(T::DTYPE), (input.len() / self.member.size()) as c_int);
        let (from, to) = (address(input), address_mut(output));
        if count > 0 {
            // SAFETY: see the module.
            let call =
                || unsafe { ffi::MPI_Alltoall(from, count, kind, to, count, kind, self.handle()) };
            self.session.watchdog.watch(name, None, call);
        }
    }
}
