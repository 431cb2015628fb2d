use std::ffi::c_void;
use std::ptr;

use headspan_cuda::{Cuda, CudaSlice, Event};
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
    type Mark = Event;

    fn uuid(&self) -> [u8; 16] {
        self.card().uuid
    }

    fn address<T: Element>(slice: &CudaSlice<T>) -> *mut c_void {
        ptr::without_provenance_mut(slice.address() as usize)
    }

    fn select(&self) -> Result<*mut c_void> {
        self.raw_stream()
    }

    fn sibling(&self) -> Result<Self> {
        Self::new(self.card().ordinal)
    }

    fn mark(&self) -> Result<Event> {
        self.event()
    }

    fn has_passed(mark: &Event) -> Result<bool> {
        mark.has_passed()
    }

    fn follow(&self, other: &Self) -> Result<()> {
        Cuda::follow(self, &other.event()?)
    }
}
