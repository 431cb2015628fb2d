use std::ffi::{CString, c_void};
use std::ptr::{self, null_mut};

use cudarc::driver::sys;
use headspan_tensor::{Error, Result};

use crate::driver::{self, check};
use crate::{Cuda, Program, nvrtc_version};

/// Enough for any kernel here, so that a launch allocates nothing.
const MOST_ARGUMENTS: usize = 32;

/// Plain bytes that a kernel can take by value: a number, an address or a `#[repr(C)]` struct.
pub trait Argument {}

impl<T: bytemuck::NoUninit> Argument for T {}

/// The shape of a launch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// Blocks along x, y and z. If one is zero, nothing runs.
    pub grid: [usize; 3],
    /// Threads in a block, all along x.
    pub threads: usize,
}

impl Launch {
    /// A `grid` of blocks, with `threads` in each.
    pub const fn new(grid: [usize; 3], threads: usize) -> Self {
        Self { grid, threads }
    }
}

/// A kernel that is loaded on a GPU.
#[derive(Debug, Clone)]
pub struct Kernel {
    function: sys::CUfunction,
    entry: &'static str,
    shared_bytes: u32,
    device: Cuda,
}

pub(crate) struct Module(sys::CUmodule);

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: its device is being dropped, so no `Kernel` is left and the stream is done.
        unsafe { sys::cuModuleUnload(self.0) };
    }
}

impl Cuda {
    /// The `extern "C"` kernel `entry` of `program`, which is compiled for this GPU unless the
    /// cache on disk has it, and is loaded once. Keep the result: the look-up hashes the source.
    pub fn kernel(&self, program: &Program, entry: &'static str) -> Result<Kernel> {
        self.bind_unrecorded("load a kernel")?;
        let mut modules = self.0.modules.borrow_mut();
        if !modules.contains_key(program) {
            modules.insert(program.clone(), self.load(program)?);
        }
        let (name, mut function) = (CString::new(entry).unwrap_or_default(), null_mut());
        // SAFETY: the module is loaded, and the name ends in a zero.
        check(&format!("find the kernel {entry}"), unsafe {
            sys::cuModuleGetFunction(&mut function, modules[program].0, name.as_ptr())
        })?;
        Ok(Kernel { function, entry, shared_bytes: 0, device: self.clone() })
    }

    fn load(&self, program: &Program) -> Result<Module> {
        let (image, mut module) = (program.cached(self.card().capability)?, null_mut());
        // SAFETY: the image is NVRTC's whole output; the cache checks its digest.
        let status = unsafe { sys::cuModuleLoadData(&mut module, image.as_ptr().cast()) };
        let (driver, (nvrtc, _)) = (driver::start()? / 1000, nvrtc_version()?);
        if status != sys::CUresult::CUDA_SUCCESS && nvrtc > driver {
            return Err(Error::Unavailable {
                reason: format!(
                    "a driver for CUDA {driver} cannot load what NVRTC {nvrtc} compiles: \
                 use NVRTC {driver}, or a newer driver"
                ),
            });
        }
        check("load a compiled kernel", status).map(|()| Module(module))
    }
}

impl Kernel {
    /// Gives every launch this much dynamic shared memory, past the usual 48 KiB if need be.
    pub fn with_shared_bytes(self, bytes: u32) -> Result<Self> {
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        self.device.bind()?;
        // SAFETY: the function lives as long as its device.
        check(&format!("give {} {bytes} bytes of shared memory", self.entry), unsafe {
            sys::cuFuncSetAttribute(self.function, limit, bytes.try_into().unwrap_or(i32::MAX))
        })?;
        Ok(Self { shared_bytes: bytes, ..self })
    }

    /// Queues the kernel on its device's stream.
    ///
    /// # Safety
    ///
    /// `arguments` must match the kernel's parameters in number, order and layout, and with them
    /// the kernel must stay inside the buffers that it is given.
    pub unsafe fn launch(&self, launch: Launch, arguments: &[&dyn Argument]) -> Result<()> {
        Error::check_room("the argument list of a kernel", MOST_ARGUMENTS, arguments.len())?;
        if launch.grid.contains(&0) {
            return Ok(());
        }
        tracing::trace!(kernel = self.entry, "launch");
        let mut pointers = [null_mut::<c_void>(); MOST_ARGUMENTS];
        for (pointer, &argument) in pointers.iter_mut().zip(arguments) {
            *pointer = ptr::from_ref(argument).cast_mut().cast();
        }
        // The driver refuses a size that has saturated.
        let narrow = |size: usize| u32::try_from(size).unwrap_or(u32::MAX);
        let ([x, y, z], threads) = (launch.grid.map(narrow), narrow(launch.threads));
        let (function, shared, stream) = (self.function, self.shared_bytes, self.device.bind()?);
        let list = pointers.as_mut_ptr();
        // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
        let status = unsafe {
            sys::cuLaunchKernel(function, x, y, z, threads, 1, 1, shared, stream, list, null_mut())
        };
        match status {
            sys::CUresult::CUDA_SUCCESS => Ok(()),
            _ => check(&format!("launch {} as {launch:?}", self.entry), status),
        }
    }
}
