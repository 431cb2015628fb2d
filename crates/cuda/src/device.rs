use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::fmt;
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, sys};
use headspan_tensor::{Block, Device, Element, Error, Result, Slice};

use crate::driver::{check, failed, is_done};
use crate::kernel::Module;
use crate::replay::Replays;
use crate::{Card, CudaBuffer, CudaSlice, Program};

/// The longest distance between rows that a two-dimensional copy takes, on every card.
const LONGEST_PITCH: usize = i32::MAX as usize;

/// One stream of work on a GPU. Clones share the stream, and stay on the thread that made it.
#[derive(Clone)]
pub struct Cuda(pub(crate) Rc<State>);

pub(crate) struct State {
    card: Card,
    pub(crate) replays: Replays,
    pub(crate) modules: RefCell<HashMap<Program, Module>>,
    /// Memory of dropped buffers. Freeing waits for the GPU with no deadline, perhaps behind a
    /// collective whose peer is dead, so it is put off until the stream is idle.
    pub(crate) retired: RefCell<Vec<sys::CUdeviceptr>>,
    stream: Arc<CudaStream>,
}

impl Cuda {
    /// The number of GPUs that this process sees. Having none is an error that says why.
    pub fn count() -> Result<usize> {
        crate::card::count()
    }

    /// Opens a new stream on the GPU with this number.
    pub fn new(ordinal: usize) -> Result<Self> {
        let card = Card::new(ordinal)?;
        card.check_age()?;
        let context = CudaContext::new(ordinal).map_err(failed("open the GPU"))?;
        // SAFETY: tracking orders `cudarc`'s own buffers across streams, and none is used here.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream().map_err(failed("create a stream"))?;
        let (replays, modules, retired) = Default::default();
        Ok(Self(Rc::new(State { card, replays, modules, retired, stream })))
    }

    /// What the GPU is.
    pub fn card(&self) -> &Card {
        &self.0.card
    }

    /// The bytes of GPU memory that are free.
    pub fn free_memory(&self) -> Result<usize> {
        Ok(self.context().mem_get_info().map_err(failed("measure free memory"))?.0)
    }

    /// The bytes of GPU memory that are taken, by any process.
    pub fn used_memory(&self) -> Result<usize> {
        let (free, total) = self.context().mem_get_info().map_err(failed("measure its memory"))?;
        Ok(total - free)
    }

    /// Makes this GPU's primary context the thread's current one, and returns the `CUstream`: what
    /// another library needs to queue work here.
    pub fn raw_stream(&self) -> Result<*mut c_void> {
        Ok(self.bind()?.cast())
    }

    pub(crate) fn context(&self) -> &Arc<CudaContext> {
        self.0.stream.context()
    }

    pub(crate) fn stream(&self) -> &Arc<CudaStream> {
        &self.0.stream
    }

    /// Makes this GPU the thread's current one, as a raw call needs, and returns the raw stream.
    pub(crate) fn bind(&self) -> Result<sys::CUstream> {
        self.context().bind_to_thread().map_err(failed("select the GPU"))?;
        Ok(self.0.stream.cu_stream())
    }

    /// Whether all queued work is done. It never waits.
    pub(crate) fn is_idle(&self) -> Result<bool> {
        let stream = self.bind_unrecorded("ask whether the stream is idle")?;
        // SAFETY: the stream lives as long as `self`.
        is_done(unsafe { sys::cuStreamQuery(stream) })
    }

    /// [`bind`](Self::bind), for what a graph cannot hold.
    pub(crate) fn bind_unrecorded(&self, doing: &str) -> Result<sys::CUstream> {
        if self.is_recording() {
            return Err(Error::Unsupported {
                reason: format!("a step that is recorded for replay cannot {doing}"),
            });
        }
        self.bind()
    }
}

impl State {
    /// The context must be current.
    pub(crate) fn free_retired(&self) {
        for address in self.retired.take() {
            // SAFETY: its buffer is gone, and the call waits for work that still uses it. It fails
            // only in a broken context, which the next call reports.
            unsafe { sys::cuMemFree_v2(address) };
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // Graphs and modules are dropped next, and need the context too.
        if self.stream.context().bind_to_thread().is_ok() && self.stream.synchronize().is_ok() {
            self.free_retired();
        }
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cuda").field(self.card()).finish()
    }
}

/// Whether `values` are page-locked or managed, so that the GPU reads them where they lie.
fn is_known_to_driver<T>(values: &[T]) -> bool {
    let (mut asked, mut kind) = (sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 0_u32);
    let (mut answer, address) = ((&raw mut kind).cast(), values.as_ptr().addr() as u64);
    // SAFETY: it writes at most one integer. For ordinary memory that stays zero, whether the call
    // succeeds or fails, and the manual says both.
    unsafe { sys::cuPointerGetAttributes(1, &mut asked, &mut answer, address) };
    kind != 0
}

impl Device for Cuda {
    type Slice<T: Element> = CudaSlice<T>;
    type Buffer<T: Element> = CudaBuffer<T>;

    fn zeros<T: Element>(&self, len: usize) -> Result<CudaBuffer<T>> {
        CudaBuffer::zeros(self, len)
    }

    fn upload<T: Element>(&self, from: &[T], to: &mut CudaSlice<T>) -> Result<()> {
        Error::check_len("the destination of a copy", to.len(), from.len())?;
        if from.is_empty() {
            return Ok(());
        }
        let stream = self.bind_unrecorded("copy from the host")?;
        let is_read_later = is_known_to_driver(from);
        // SAFETY: the lengths are equal. The driver stages ordinary memory before it returns, and
        // any other stays borrowed until the stream is done.
        check("copy to the GPU", unsafe {
            sys::cuMemcpyHtoDAsync_v2(to.address(), from.as_ptr().cast(), size_of_val(from), stream)
        })?;
        if is_read_later { self.synchronize() } else { Ok(()) }
    }

    fn download<T: Element>(&self, from: &CudaSlice<T>, to: &mut [T]) -> Result<()> {
        Error::check_len("the destination of a copy", to.len(), from.len())?;
        let (stream, bytes) = (self.bind_unrecorded("copy to the host")?, size_of_val(to));
        if bytes > 0 {
            // SAFETY: the lengths are equal, and `to` stays borrowed until the stream is done.
            check("copy from the GPU", unsafe {
                sys::cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from.address(), bytes, stream)
            })?;
        }
        self.synchronize()
    }

    fn copy<T: Element>(
        &self,
        from: &CudaSlice<T>,
        to: &mut CudaSlice<T>,
        block: Block,
    ) -> Result<()> {
        block.check(from.len(), to.len())?;
        if block.is_empty() {
            return Ok(());
        }
        let (stream, from, to) = (self.bind()?, from.address(), to.address());
        let [width, from_pitch, to_pitch] = [block.width, block.from_stride, block.to_stride]
            .map(|len| len.saturating_mul(size_of::<T>()));
        let run = |row: usize, bytes| {
            let (from, to) = (from + (row * from_pitch) as u64, to + (row * to_pitch) as u64);
            // SAFETY: the block lies inside both slices.
            check("copy on the GPU", unsafe { sys::cuMemcpyDtoDAsync_v2(to, from, bytes, stream) })
        };
        let row_by_row = || (0..block.rows).try_for_each(|row| run(row, width));
        let pitches = width..=LONGEST_PITCH;
        if block.rows == 1 || (from_pitch == width && to_pitch == width) {
            return run(0, block.rows * width);
        } else if !pitches.contains(&from_pitch) || !pitches.contains(&to_pitch) {
            return row_by_row();
        }
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            srcHost: null(),
            srcDevice: from,
            srcArray: null_mut(),
            srcPitch: from_pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: null_mut(),
            dstDevice: to,
            dstArray: null_mut(),
            dstPitch: to_pitch,
            WidthInBytes: width,
            Height: block.rows,
        };
        // SAFETY: the block lies inside both slices.
        match unsafe { sys::cuMemcpy2DAsync_v2(&copy, stream) } {
            // The manual lets the driver refuse a pitch that it did not choose itself.
            sys::CUresult::CUDA_ERROR_INVALID_VALUE => row_by_row(),
            status => check("copy rows on the GPU", status),
        }
    }

    fn synchronize(&self) -> Result<()> {
        self.bind_unrecorded("wait for the stream")?;
        self.stream().synchronize().map_err(failed("finish its work"))?;
        self.0.free_retired();
        Ok(())
    }

    fn step<E: From<Error>>(
        &self,
        replay: Option<u64>,
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        match replay {
            Some(key) => self.replay(key, work),
            None => work(),
        }
    }

    fn polling<R>(&self, _poll: &dyn Fn(), work: impl FnOnce() -> R) -> R {
        // Kernels are only queued, so this thread is soon free to poll by itself.
        work()
    }
}
