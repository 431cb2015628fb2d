use std::ffi::c_void;
use std::ptr;

use headspan_cuda::cudarc::driver::{CudaEvent, DriverError, sys};
use headspan_cuda::{Cuda, CudaSlice, check};
use headspan_tensor::{Device, Element, Result};

/// What NCCL needs of a device. Only [`Cuda`] has it, but through it the tests run all the logic of
/// this crate on host memory.
pub trait Gpu: Device {
    /// A point in a stream's work.
    type Mark: Send + 'static;

    /// What tells this GPU from every other.
    fn uuid(&self) -> [u8; 16];

    /// Where a slice lies.
    fn address<T: Element>(slice: &Self::Slice<T>) -> *mut c_void;

    /// Makes this GPU the thread's current one, and returns the raw stream.
    fn select(&self) -> Result<*mut c_void>;

    /// Another stream on the same GPU.
    fn sibling(&self) -> Result<Self>;

    /// Marks the end of the work queued so far.
    fn mark(&self) -> Result<Self::Mark>;

    /// Whether the work before a mark is done. It never waits, and any thread may ask.
    fn has_passed(mark: &Self::Mark) -> Result<bool>;

    /// Makes later work on this stream wait for the work queued so far on `other`.
    fn follow(&self, other: &Self) -> Result<()>;
}

impl Gpu for Cuda {
    type Mark = CudaEvent;

    fn uuid(&self) -> [u8; 16] {
        self.card().uuid
    }

    fn address<T: Element>(slice: &CudaSlice<T>) -> *mut c_void {
        ptr::without_provenance_mut(slice.address() as usize)
    }

    fn select(&self) -> Result<*mut c_void> {
        Ok(self.bind()?.cast())
    }

    fn sibling(&self) -> Result<Self> {
        Self::new(self.card().ordinal)
    }

    fn mark(&self) -> Result<CudaEvent> {
        checked("record an event", self.stream().record_event(None))
    }

    fn has_passed(mark: &CudaEvent) -> Result<bool> {
        checked("select the GPU", mark.context().bind_to_thread())?;
        // SAFETY: the event is alive. `CudaEvent::is_complete` would take an error for "not yet".
        match unsafe { sys::cuEventQuery(mark.cu_event()) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("finish its work", status).map(|()| true),
        }
    }

    fn follow(&self, other: &Self) -> Result<()> {
        checked("order two streams", self.stream().wait(&other.mark()?))
    }
}

fn checked<T>(doing: &str, result: Result<T, DriverError>) -> Result<T> {
    result.map_err(|error| check(doing, error.0).expect_err("an error's status is not success"))
}
