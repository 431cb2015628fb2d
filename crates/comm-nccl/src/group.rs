//! NCCL's communication calls, on typed slices.

use std::ffi::{c_int, c_void};
use std::iter;
use std::ops::Range;

use headspan_comm::Op;
use headspan_tensor::{DType, Element, Slice};

use crate::gpu::Gpu;
use crate::library::{Api, Handle, IN_PROGRESS, SUCCESS, Status, Stream};

/// `ncclUint8`. Whatever is only moved travels as bytes, so it may have any type.
const BYTES: c_int = 1;

/// A run of device memory without its borrow, since NCCL's input and output overlap in place.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Region {
    start: *mut c_void,
    len: usize,
    dtype: DType,
}

impl Region {
    pub(crate) fn of<D: Gpu, T: Element>(slice: &D::Slice<T>) -> Self {
        Self { start: D::address::<T>(slice), len: slice.len(), dtype: T::DTYPE }
    }

    /// Panics if `range` is out of bounds, as indexing does.
    pub(crate) fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        let start = self.start.wrapping_byte_add(range.start * self.dtype.size());
        Self { start, len: range.len(), ..self }
    }

    fn bytes(self) -> usize {
        self.len * self.dtype.size()
    }
}

/// An `ncclDataType_t` with an `ncclRedOp_t`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Reduction(pub(crate) c_int, pub(crate) c_int);

impl Reduction {
    /// NCCL has no 16-bit integers.
    pub(crate) fn new(dtype: DType, op: Op) -> Option<Self> {
        let dtype = match dtype {
            DType::I8 => 0,
            DType::U8 => BYTES,
            DType::I32 => 2,
            DType::U32 => 3,
            DType::I64 => 4,
            DType::U64 => 5,
            DType::F16 => 6,
            DType::F32 => 7,
            DType::F64 => 8,
            DType::Bf16 => 9,
            DType::I16 | DType::U16 => return None,
        };
        let op = match op {
            Op::Sum => 0,
            Op::Product => 1,
            Op::Max => 2,
            Op::Min => 3,
            Op::Average => 4,
        };
        Some(Self(dtype, op))
    }
}

/// Calls that start together, and so cannot wait for each other.
///
/// Its callers have checked the lengths of the regions against each other, and the device keeps
/// their memory until the stream is done. A call with nothing to move is left out on all its ranks.
#[derive(Default)]
pub(crate) struct Group(Vec<Call>);

struct Call {
    /// The other end of a transfer. A collective has none.
    peer: Option<usize>,
    make: Box<Make>,
}

type Make = dyn FnOnce(&Api, Handle, Stream) -> Status;

/// Adds a call of NCCL to a group, unless `$input` is empty.
macro_rules! call {
    ($group:ident.$function:ident($input:ident $(, $argument:expr)*), $peer:expr) => {
        if $input.len > 0 {
            // SAFETY: see `Group`.
            let make = move |api: &Api, handle, stream| unsafe {
                (api.$function)($input.start, $($argument,)* handle, stream)
            };
            $group.0.push(Call { peer: $peer, make: Box::new(make) });
        }
    };
}

impl Group {
    pub(crate) fn of(calls: impl FnOnce(&mut Self)) -> Self {
        let mut group = Self::default();
        calls(&mut group);
        group
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn peers(&self) -> impl Iterator<Item = Option<usize>> {
        self.0.iter().map(|call| call.peer)
    }

    /// Makes the calls, up to the first that fails.
    pub(crate) fn run(self, api: &Api, handle: Handle, stream: Stream) -> Status {
        // SAFETY: this thread ends the group below, whatever the calls return.
        let started = unsafe { (api.group_start)() };
        let made = self.0.into_iter().map(|call| (call.make)(api, handle, stream));
        let failure = iter::once(started)
            .chain(made)
            .find(|&status| !matches!(status, SUCCESS | IN_PROGRESS));
        // SAFETY: as above.
        let ended = unsafe { (api.group_end)() };
        failure.unwrap_or(ended)
    }

    /// `input` is read only on the root.
    pub(crate) fn broadcast(&mut self, input: Region, output: Region, root: usize) {
        call!(self.broadcast(input, output.start, input.bytes(), BYTES, root as c_int), None);
    }

    pub(crate) fn all_gather(&mut self, part: Region, whole: Region) {
        call!(self.all_gather(part, whole.start, part.bytes(), BYTES), None);
    }

    /// `output` is written only on the root.
    pub(crate) fn reduce(&mut self, input: Region, output: Region, how: Reduction, root: usize) {
        call!(self.reduce(input, output.start, input.len, how.0, how.1, root as c_int), None);
    }

    pub(crate) fn all_reduce(&mut self, input: Region, output: Region, how: Reduction) {
        call!(self.all_reduce(input, output.start, input.len, how.0, how.1), None);
    }

    pub(crate) fn reduce_scatter(&mut self, whole: Region, part: Region, how: Reduction) {
        call!(self.reduce_scatter(whole, part.start, part.len, how.0, how.1), None);
    }

    pub(crate) fn send(&mut self, data: Region, to: usize) {
        call!(self.send(data, data.bytes(), BYTES, to as c_int), Some(to));
    }

    pub(crate) fn receive(&mut self, data: Region, from: usize) {
        call!(self.receive(data, data.bytes(), BYTES, from as c_int), Some(from));
    }
}
