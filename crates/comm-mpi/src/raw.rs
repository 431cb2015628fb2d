//! Buffers, types and operations in the form that MPI's C interface takes. The safe interface of
//! the `mpi` crate has no calls in place and no 16-bit floats.

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::ops::Range;
use std::{mem, ptr, slice};

use headspan_comm::Op;
use headspan_comm::transport::accumulate;
use headspan_tensor::{DType, Element};
use mpi::collective::SystemOperation;
use mpi::datatype::Equivalence;
use mpi::ffi::{self, MPI_Datatype, MPI_Op};
use mpi::raw::AsRaw;

/// `MPI_IN_PLACE`, a macro that the bindings lack, for the two binary interfaces that fix it.
pub(crate) fn in_place(library: &str) -> Option<*mut c_void> {
    const MPICH_COMM_WORLD: u32 = 0x4400_0000;
    // SAFETY: the handle is a constant, and either an `int` or a pointer.
    let world: u32 = unsafe { mem::transmute_copy(&ffi::RSMPI_COMM_WORLD) };
    if size_of::<ffi::MPI_Comm>() == size_of::<u32>() && world == MPICH_COMM_WORLD {
        Some(ptr::without_provenance_mut(usize::MAX))
    } else {
        library.contains("Open MPI").then(|| ptr::without_provenance_mut(1))
    }
}

/// The MPI type of an element. The 16-bit floats travel as integers.
pub(crate) fn datatype(dtype: DType) -> MPI_Datatype {
    match dtype {
        DType::F64 => f64::equivalent_datatype(),
        DType::F32 => f32::equivalent_datatype(),
        DType::I8 => i8::equivalent_datatype(),
        DType::U8 => u8::equivalent_datatype(),
        DType::I16 => i16::equivalent_datatype(),
        DType::U16 | DType::F16 | DType::Bf16 => u16::equivalent_datatype(),
        DType::I32 => i32::equivalent_datatype(),
        DType::U32 => u32::equivalent_datatype(),
        DType::I64 => i64::equivalent_datatype(),
        DType::U64 => u64::equivalent_datatype(),
    }
    .as_raw()
}

/// The address of a slice that MPI reads. That of an empty one is null, since Rust's choice for
/// bytes, 1, is Open MPI's `MPI_IN_PLACE`.
pub(crate) fn address<T>(values: &[T]) -> *mut c_void {
    if values.is_empty() { ptr::null_mut() } else { values.as_ptr().cast_mut().cast() }
}

/// The address of a slice that MPI writes.
pub(crate) fn address_mut<T>(values: &mut [T]) -> *mut c_void {
    if values.is_empty() { ptr::null_mut() } else { values.as_mut_ptr().cast() }
}

/// The pieces of a message. An empty message is one empty piece, so that it still synchronises.
pub(crate) fn pieces(len: usize, piece: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len.max(1)).step_by(piece).map(move |start| start..len.min(start + piece))
}

/// An MPI operation on `T`.
pub(crate) struct Reduction<T> {
    pub(crate) handle: MPI_Op,
    is_ours: bool,
    element: PhantomData<T>,
}

impl<T: Element> Reduction<T> {
    /// An average is a sum here; the caller divides.
    pub(crate) fn new(op: Op) -> Self {
        let (builtin, ours): (_, Function) = match op {
            Op::Sum | Op::Average => (SystemOperation::sum(), step::<T, { Op::Sum as usize }>),
            Op::Product => (SystemOperation::product(), step::<T, { Op::Product as usize }>),
            Op::Min => (SystemOperation::min(), step::<T, { Op::Min as usize }>),
            Op::Max => (SystemOperation::max(), step::<T, { Op::Max as usize }>),
        };
        // MPI has no 16-bit floats, the vector loops of Open MPI 4.1 saturate narrow integers
        // instead of wrapping, and libraries have compared unsigned integers as signed ones.
        let is_ours = size_of::<T>() < 4 || matches!(T::DTYPE, DType::U32 | DType::U64);
        let mut handle = builtin.as_raw();
        if is_ours {
            // SAFETY: the function has the signature that MPI expects, and is commutative.
            unsafe { ffi::MPI_Op_create(Some(ours), 1, &mut handle) };
        }
        Self { handle, is_ours, element: PhantomData }
    }
}

impl<T> Drop for Reduction<T> {
    fn drop(&mut self) {
        if self.is_ours {
            // SAFETY: `new` created the operation, and the calls that used it were blocking.
            unsafe { ffi::MPI_Op_free(&mut self.handle) };
        }
    }
}

type Function = unsafe extern "C" fn(*mut c_void, *mut c_void, *mut c_int, *mut MPI_Datatype);

/// One step of the reduction `Op::ALL[OP]`, as an `MPI_User_function`.
unsafe extern "C" fn step<T: Element, const OP: usize>(
    input: *mut c_void,
    result: *mut c_void,
    len: *mut c_int,
    _: *mut MPI_Datatype,
) {
    // SAFETY: MPI passes two separate buffers of `len` elements of the call's type, which is `T`'s.
    unsafe {
        let bytes = *len as usize * size_of::<T>();
        if bytes > 0 {
            let result = slice::from_raw_parts_mut(result.cast(), bytes);
            accumulate(Op::ALL[OP], T::DTYPE, result, slice::from_raw_parts(input.cast(), bytes));
        }
    }
}
