use cudarc::driver::{CudaEvent, sys};
use headspan_tensor::Result;

use crate::Cuda;
use crate::driver::{failed, is_done};

/// A point in a stream's work, from [`Cuda::event`].
#[derive(Debug)]
pub struct Event(CudaEvent);

impl Event {
    /// Whether the work before it is done. It never waits, and any thread may ask.
    pub fn has_passed(&self) -> Result<bool> {
        self.0.context().bind_to_thread().map_err(failed("select the GPU"))?;
        // SAFETY: the event is alive. `CudaEvent::is_complete` would take an error for "not yet".
        is_done(unsafe { sys::cuEventQuery(self.0.cu_event()) })
    }
}

impl Cuda {
    /// Marks the end of the work queued so far.
    pub fn event(&self) -> Result<Event> {
        // An event inside a graph can never be queried.
        self.bind_unrecorded("record an event")?;
        self.stream().record_event(None).map(Event).map_err(failed("record an event"))
    }

    /// Makes later work on this stream wait for `event`. The host does not wait.
    pub fn follow(&self, event: &Event) -> Result<()> {
        self.bind_unrecorded("follow another stream")?;
        self.stream().wait(&event.0).map_err(failed("order two streams"))
    }
}
