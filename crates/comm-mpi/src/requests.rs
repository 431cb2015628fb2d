//! Non-blocking calls: transfers, and the collectives that idle ranks wait in.

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::thread;
use std::time::{Duration, Instant};

use headspan_comm::transport::waiting;
use headspan_comm::{Error, Result};
use headspan_tensor::{DType, Element};
use mpi::ffi::{self, MPI_Request, MPI_Status};

use crate::MpiComm;
use crate::raw::{address, address_mut, datatype, pieces};

/// A rank that has waited this long for a short message is idle, and naps between polls instead of
/// burning its core.
const IDLE_AFTER: Duration = Duration::from_millis(100);
const NAP: Duration = Duration::from_micros(500);

/// The communicator is private, and messages match in order, so one tag serves.
const TAG: c_int = 0;

pub(crate) struct Request {
    handle: MPI_Request,
    /// The rank whose delay would hold this up, where there is only one.
    peer: Option<usize>,
    /// What a receive should bring.
    expected: Option<(DType, usize)>,
    /// Present once the request is complete.
    status: Option<MPI_Status>,
}

impl Request {
    fn test(&mut self) -> bool {
        if self.status.is_none() {
            let (mut done, mut status) = (0, MaybeUninit::zeroed());
            // SAFETY: the request is live until it has a status, which is plain integers.
            unsafe {
                ffi::MPI_Test(&mut self.handle, &mut done, status.as_mut_ptr());
                self.status = (done != 0).then(|| status.assume_init());
            }
        }
        self.status.is_some()
    }

    fn spin(&mut self) {
        while !self.test() {}
    }

    fn doze(&mut self) {
        let start = Instant::now();
        while !self.test() && start.elapsed() < IDLE_AFTER {}
        let _span = self.status.is_none().then(waiting);
        while !self.test() {
            thread::sleep(NAP);
        }
    }

    /// The number of elements that a receive brought, if that is not what it should.
    fn shortfall(&self) -> Option<c_int> {
        let ((dtype, expected), status) = self.expected.zip(self.status)?;
        let mut count = 0;
        // SAFETY: the status is that of a receive of this type.
        unsafe { ffi::MPI_Get_count(&status, datatype(dtype), &mut count) };
        (count as usize != expected).then_some(count)
    }
}

/// Requests in flight on buffers that live for `'a`. They must be [`finish`](Self::finish)ed; only
/// a panic gets round that, and it aborts the job before the buffers go.
pub(crate) struct Requests<'a> {
    comm: &'a MpiComm,
    list: Vec<Request>,
    /// Keeps `'a` from shrinking.
    buffers: PhantomData<&'a mut &'a ()>,
}

impl<'a> Requests<'a> {
    pub(crate) fn new(comm: &'a MpiComm) -> Self {
        Self { comm, list: comm.spare_requests.take(), buffers: PhantomData }
    }

    pub(crate) fn send<T: Element>(&mut self, data: &'a [T], to: usize) {
        let (kind, comm) = (datatype(T::DTYPE), self.comm.handle());
        for piece in pieces(data.len(), self.comm.session.piece) {
            let (count, data) = (piece.len() as c_int, address(&data[piece]));
            // SAFETY: the piece outlives the request.
            self.start(Some(to), None, |request| unsafe {
                ffi::MPI_Isend(data, count, kind, to as c_int, TAG, comm, request)
            });
        }
    }

    pub(crate) fn receive<T: Element>(&mut self, data: &'a mut [T], from: usize) {
        let (kind, comm) = (datatype(T::DTYPE), self.comm.handle());
        let (len, start) = (data.len(), data.as_mut_ptr());
        for piece in pieces(len, self.comm.session.piece) {
            let (count, data) = (piece.len(), start.wrapping_add(piece.start).cast());
            // SAFETY: the piece outlives the request, and nothing else can use it meanwhile.
            self.start(Some(from), Some((T::DTYPE, count)), |request| unsafe {
                ffi::MPI_Irecv(data, count as c_int, kind, from as c_int, TAG, comm, request)
            });
        }
    }

    pub(crate) fn broadcast<T: Element>(&mut self, data: &'a mut [T], root: usize) {
        self.broadcast_at::<T>(data.len(), address_mut(data), root);
    }

    pub(crate) fn send_to_all<T: Element>(&mut self, data: &'a [T]) {
        self.broadcast_at::<T>(data.len(), address(data), self.comm.member.rank());
    }

    fn broadcast_at<T: Element>(&mut self, len: usize, start: *mut c_void, root: usize) {
        let (kind, comm) = (datatype(T::DTYPE), self.comm.handle());
        for piece in pieces(len, self.comm.session.piece).filter(|each| !each.is_empty()) {
            let data = start.wrapping_byte_add(piece.start * size_of::<T>());
            // SAFETY: the piece outlives the request, and is borrowed mutably except on the root,
            // where MPI only reads it.
            self.start(None, None, |request| unsafe {
                ffi::MPI_Ibcast(data, piece.len() as c_int, kind, root as c_int, comm, request)
            });
        }
    }

    pub(crate) fn barrier(&mut self) {
        let comm = self.comm.handle();
        // SAFETY: a barrier has no buffer.
        self.start(None, None, |request| unsafe { ffi::MPI_Ibarrier(comm, request) });
    }

    fn start(
        &mut self,
        peer: Option<usize>,
        expected: Option<(DType, usize)>,
        call: impl FnOnce(*mut MPI_Request) -> c_int,
    ) {
        // SAFETY: the null handle is a constant.
        let mut handle = unsafe { ffi::RSMPI_REQUEST_NULL };
        call(&mut handle);
        self.list.push(Request { handle, peer, expected, status: None });
    }

    /// Lets MPI advance all the requests.
    pub(crate) fn poll(&mut self) {
        self.list.iter_mut().all(Request::test);
    }

    /// Completes the requests. Only short messages may `doze`, since a long one advances only
    /// while it is polled.
    pub(crate) fn finish(mut self, operation: &'static str, doze: bool) -> Result<()> {
        let comm = self.comm;
        for request in &mut self.list {
            let peer = request.peer.map(|peer| comm.job_ranks[peer]);
            let wait = if doze { Request::doze } else { Request::spin };
            comm.session.watchdog.watch(operation, peer, || wait(request));
        }
        // MPI itself ends the job over a message that is too long, but accepts a short one.
        let mismatch = self.list.iter().find_map(|request| {
            let (sent, (dtype, expected)) = request.shortfall().zip(request.expected)?;
            Some(Error::Mismatch {
                rank: comm.job_ranks[comm.member.rank()],
                call: format!("{operation} to receive {expected} {dtype}"),
                peer: comm.job_ranks[request.peer?],
                peer_call: format!("{operation} to send it {sent}"),
            })
        });
        self.list.clear();
        comm.spare_requests.set(std::mem::take(&mut self.list));
        mismatch.map_or(Ok(()), |error| Err(comm.session.failure.get_or_init(|| error).clone()))
    }
}

impl Drop for Requests<'_> {
    fn drop(&mut self) {
        if !self.list.is_empty() {
            self.comm.session.abort_on_panic();
        }
    }
}
