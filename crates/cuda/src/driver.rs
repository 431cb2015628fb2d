//! Finding the driver, and putting its refusals into words.

use std::sync::OnceLock;

use cudarc::driver::{DriverError, sys};
use headspan_tensor::{Error, Result};

/// CUDA 12.0, whose driver is the first with every call that Headspan makes.
const OLDEST_VERSION: i32 = 12_000;

/// Turns the status of a driver call into an error that says what was being done.
pub fn check(doing: &str, status: sys::CUresult) -> Result<()> {
    status.result().map_err(failed(doing))
}

pub(crate) fn failed(doing: &str) -> impl FnOnce(DriverError) -> Error {
    move |error| {
        let text = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
        Error::Device(format!("CUDA could not {doing}: {text} ({:?})", error.0))
    }
}

/// Starts the driver, and returns the CUDA version that it supports, as 1000 major + 10 minor.
/// `cudarc` panics on a missing library or symbol, so this comes before any other call.
pub(crate) fn start() -> Result<i32> {
    static STARTED: OnceLock<Result<i32>> = OnceLock::new();
    STARTED.get_or_init(load).clone()
}

fn load() -> Result<i32> {
    // SAFETY: loading NVIDIA's library runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::Device(
            "CUDA needs an NVIDIA GPU and its driver, and libcuda.so.1 was not found".into(),
        ));
    }
    let mut version = 0;
    // SAFETY: the library is there, and every driver has this call.
    check("tell its version", unsafe { sys::cuDriverGetVersion(&mut version) })?;
    if version < OLDEST_VERSION {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(Error::Device(format!(
            "the NVIDIA driver supports CUDA {major}.{minor}, but 12.0 or later is needed"
        )));
    }
    cudarc::driver::result::init().map_err(failed("find a GPU"))?;
    Ok(version)
}
