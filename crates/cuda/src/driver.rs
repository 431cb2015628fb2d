//! Finding the driver, and putting its refusals into words.

use std::sync::OnceLock;

use cudarc::driver::{DriverError, sys};
use headspan_tensor::{Error, Result};

/// CUDA 12.0, whose driver is the first with every call that Headspan makes.
const OLDEST_VERSION: i32 = 12_000;

/// Turns the status of a driver call into an error that says what was being done.
pub(crate) fn check(doing: &str, status: sys::CUresult) -> Result<()> {
    status.result().map_err(failed(doing))
}

/// The answer of a query about a stream or an event.
pub(crate) fn is_done(status: sys::CUresult) -> Result<bool> {
    match status {
        sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        status => check("finish its work", status).map(|()| true),
    }
}

pub(crate) fn failed(doing: &str) -> impl FnOnce(DriverError) -> Error {
    move |error| {
        let text = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
        Error::Failed {
            system: "CUDA",
            doing: doing.into(),
            reason: format!("{text} ({:?})", error.0),
        }
    }
}

/// Passes on a library's version, unless it is from before CUDA 12. `cudarc` loads older ones too,
/// and would panic at the first call that they lack.
pub(crate) fn recent_enough(library: &str, (major, minor): (i32, i32)) -> Result<(i32, i32)> {
    if major < OLDEST_VERSION / 1000 {
        let reason = format!("{library} {major}.{minor} was found, but 12.0 or later is needed");
        return Err(Error::Unavailable { reason });
    }
    Ok((major, minor))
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
        return Err(Error::Unavailable {
            reason: "CUDA needs an NVIDIA GPU and its driver, and libcuda.so.1 was not found"
                .into(),
        });
    }
    let mut version = 0;
    // SAFETY: the library is there, and every driver has this call.
    check("tell its version", unsafe { sys::cuDriverGetVersion(&mut version) })?;
    if version < OLDEST_VERSION {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(Error::Unavailable {
            reason: format!(
                "the NVIDIA driver supports CUDA {major}.{minor}, but 12.0 or later is needed"
            ),
        });
    }
    let started = cudarc::driver::result::init().map_err(failed("find a GPU"));
    started.map_err(|error| Error::Unavailable { reason: error.to_string() })?;
    Ok(version)
}

#[test]
fn a_library_from_before_cuda_12_is_refused_by_name() {
    let refusal = recent_enough("cuBLAS", (10, 2)).unwrap_err().to_string();
    assert_eq!(refusal, "cuBLAS 10.2 was found, but 12.0 or later is needed");
    assert_eq!(recent_enough("cuBLAS", (12, 0)), Ok((12, 0)));
}
