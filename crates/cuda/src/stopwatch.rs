use std::time::Duration;

use cudarc::driver::{CudaEvent, sys};
use headspan_tensor::{Device, Error, Result, Slice};

use crate::driver::{check, failed};
use crate::{Cuda, CudaBuffer};

/// The least that is overwritten before a timing. It also keeps the GPU busy while the host queues
/// the work, so that the time holds no launch delay.
const LEAST_FLUSH_BYTES: usize = 256 << 20;

/// Times work on the GPU's own clock, from a cleared L2 cache.
#[derive(Debug)]
pub struct Stopwatch {
    events: [CudaEvent; 2],
    flush: CudaBuffer<u8>,
    device: Cuda,
}

impl Stopwatch {
    /// A stopwatch for the stream of `device`.
    pub fn new(device: &Cuda) -> Result<Self> {
        // `cudarc`'s own default turns timing off.
        let timed = Some(sys::CUevent_flags::CU_EVENT_DEFAULT);
        let event = || device.context().new_event(timed).map_err(failed("create an event"));
        let flush = device.zeros(LEAST_FLUSH_BYTES.max(2 * device.card().l2_bytes))?;
        Ok(Self { events: [event()?, event()?], flush, device: device.clone() })
    }

    /// Clears the cache, lets `work` queue its kernels, and waits for them.
    pub fn time<E: From<Error>>(
        &mut self,
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<Duration, E> {
        let (Self { events: [start, end], flush, device }, mut milliseconds) = (self, 0.0);
        let stream = device.bind_unrecorded("be timed from within")?;
        // SAFETY: the buffer has this many bytes.
        let status = unsafe { sys::cuMemsetD8Async(flush.address(), 0, flush.len(), stream) };
        check("clear the L2 cache", status)?;
        start.record(device.stream()).map_err(failed("record an event"))?;
        work()?;
        end.record(device.stream()).map_err(failed("record an event"))?;
        device.synchronize()?;

        // `cudarc` calls the second version, which drivers before CUDA 12.8 lack.
        type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> sys::CUresult;
        // SAFETY: the driver is loaded, this is the call's signature, and both events are done.
        let status = unsafe {
            let elapsed = sys::culib().get::<Elapsed>(b"cuEventElapsedTime\0".as_slice());
            let elapsed =
                elapsed.map_err(|error| Error::Unavailable { reason: error.to_string() })?;
            elapsed(&mut milliseconds, start.cu_event(), end.cu_event())
        };
        check("read its clock", status)?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}
