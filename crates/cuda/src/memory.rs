use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Index, IndexMut, Range};
use std::{fmt, ptr};

use cudarc::driver::sys::{self, CUdeviceptr, CUresult};
use headspan_tensor::{Element, Error, Result, Slice};

use crate::Cuda;
use crate::driver::check;
use crate::replay::note_freed_buffer;

/// Where a buffer of no elements claims to be: not null, and aligned like any allocation.
const NOWHERE: CUdeviceptr = 256;

/// A run of elements in GPU memory.
///
/// A reference to it holds the GPU address and the length, yet the type has no size, so no Rust
/// reference ever covers bytes that the host cannot read.
#[repr(C)]
pub struct CudaSlice<T> {
    /// Keeps it on the thread of its buffer, whose graphs alone learn when that is dropped.
    element: PhantomData<*mut T>,
    units: [()],
}

impl<T> CudaSlice<T> {
    /// The address of the first element, as a kernel or a library takes it.
    pub fn address(&self) -> u64 {
        ptr::from_ref(self).addr() as CUdeviceptr
    }

    /// `address` must not be null.
    fn at<'a>(address: CUdeviceptr, len: usize) -> &'a mut Self {
        let start = ptr::without_provenance_mut::<()>(address as usize);
        // SAFETY: the type has size 0 and alignment 1, so any address but null is valid for it.
        unsafe { &mut *(ptr::slice_from_raw_parts_mut(start, len) as *mut Self) }
    }

    fn part<'a>(&self, range: Range<usize>) -> &'a mut Self {
        let (start, len) = (range.start, self.units[range].len());
        Self::at(self.address() + (start * size_of::<T>()) as CUdeviceptr, len)
    }
}

impl<T> Index<Range<usize>> for CudaSlice<T> {
    type Output = Self;

    fn index(&self, range: Range<usize>) -> &Self {
        self.part(range)
    }
}

impl<T> IndexMut<Range<usize>> for CudaSlice<T> {
    fn index_mut(&mut self, range: Range<usize>) -> &mut Self {
        self.part(range)
    }
}

impl<T> Slice for CudaSlice<T> {
    fn len(&self) -> usize {
        self.units.len()
    }

    fn split_at_mut(&mut self, mid: usize) -> (&mut Self, &mut Self) {
        (self.part(0..mid), self.part(mid..self.len()))
    }
}

impl<T> fmt::Debug for CudaSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} elements at {:#x}", self.len(), self.address())
    }
}

/// An allocation in GPU memory, aligned to 256 bytes.
#[derive(Debug)]
pub struct CudaBuffer<T> {
    address: CUdeviceptr,
    len: usize,
    device: Cuda,
    /// Whether dropping it discards the thread's graphs.
    is_in_graphs: bool,
    element: PhantomData<T>,
}

impl<T: Element> CudaBuffer<T> {
    pub(crate) fn zeros(device: &Cuda, len: usize) -> Result<Self> {
        let at = |address| Self {
            address,
            len,
            device: device.clone(),
            is_in_graphs: true,
            element: PhantomData,
        };
        if len == 0 {
            return Ok(at(NOWHERE));
        }
        let stream = device.bind_unrecorded("allocate")?;
        let bytes = len.saturating_mul(size_of::<T>());
        let buffer = at(allocate(device, bytes)?);
        // SAFETY: these bytes have just been allocated.
        check("clear memory", unsafe { sys::cuMemsetD8Async(buffer.address, 0, bytes, stream) })?;
        Ok(buffer)
    }

    /// Keeps this thread's recorded graphs when the buffer is dropped. Dropping any other discards
    /// them all, since they may hold its address.
    ///
    /// # Safety
    ///
    /// No step that would use the buffer may be replayed after it is dropped. So each that uses
    /// it must give `Cuda::replay_only_while` a condition that fails while it would.
    #[must_use]
    #[doc(hidden)]
    pub unsafe fn outside_graphs(mut self) -> Self {
        self.is_in_graphs = false;
        self
    }
}

/// Not from a stream-ordered pool, whose memory NCCL's peers in this process could not reach.
fn allocate(device: &Cuda, bytes: usize) -> Result<CUdeviceptr> {
    let out_of_memory = || Error::OutOfMemory { needed: bytes, free: device.free_memory().ok() };
    if bytes > isize::MAX as usize {
        return Err(out_of_memory());
    }
    if device.is_idle()? {
        device.0.free_retired();
    }
    let mut address = 0;
    // SAFETY: the context is current.
    let mut attempt = || unsafe { sys::cuMemAlloc_v2(&mut address, bytes) };
    let mut status = attempt();
    if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
        device.0.free_retired();
        status = attempt();
    }
    match status {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(out_of_memory()),
        status => check("allocate memory", status).map(|()| address),
    }
}

impl<T> Deref for CudaBuffer<T> {
    type Target = CudaSlice<T>;

    fn deref(&self) -> &CudaSlice<T> {
        CudaSlice::at(self.address, self.len)
    }
}

impl<T> DerefMut for CudaBuffer<T> {
    fn deref_mut(&mut self) -> &mut CudaSlice<T> {
        CudaSlice::at(self.address, self.len)
    }
}

impl<T> Drop for CudaBuffer<T> {
    fn drop(&mut self) {
        if self.len > 0 {
            self.device.0.retired.borrow_mut().push(self.address);
            if self.is_in_graphs {
                note_freed_buffer();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use headspan_tensor::Slice;

    use super::CudaSlice;

    #[test]
    fn a_slice_is_an_address_and_a_length_and_covers_no_bytes() {
        let whole = CudaSlice::<f32>::at(0x7000, 100);
        assert_eq!((size_of_val(whole), align_of_val(whole)), (0, 1));
        let (front, back) = whole[10..50].split_at_mut(15);
        assert_eq!((front.address(), front.len()), (0x7000 + 40, 15));
        assert_eq!((back.address(), back.len()), (0x7000 + 100, 25));
    }

    #[test]
    #[should_panic(expected = "out of range")]
    fn a_range_past_the_end_panics() {
        let _ = &CudaSlice::<f32>::at(0x7000, 100)[90..101];
    }
}
