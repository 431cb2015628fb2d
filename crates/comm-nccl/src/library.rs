//! NCCL's C interface, as of version 2.19.
//!
//! `cudarc` has bindings too, but it does not look for `libnccl.so.2`, the only name that the
//! run-time packages install, and it reads the growing list of statuses into a closed enum.

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::{fmt, mem, ptr};

use libloading::Library;

use crate::StartError;

/// The version on GKE's TCPX nodes.
const OLDEST: Version = Version(21_900);

/// An `ncclResult_t`.
pub(crate) type Status = c_int;
pub(crate) const SUCCESS: Status = 0;
pub(crate) const IN_PROGRESS: Status = 7;

/// A `cudaStream_t`.
pub(crate) type Stream = *mut c_void;

/// An `ncclComm_t`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Handle(pub(crate) *mut c_void);

// SAFETY: NCCL lets a communicator pass between threads, and its session lets in one at a time.
unsafe impl Send for Handle {}

/// An `ncclUniqueId`: where rank 0 listens for the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C)]
pub(crate) struct UniqueId(pub(crate) [u8; 128]);

/// An `ncclConfig_t` in the layout of 2.18, which later versions know by its size and version.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    pub(crate) blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
    split_share: c_int,
}

impl Config {
    /// No call then waits for a peer, which is what lets a deadline end it.
    pub(crate) const fn non_blocking() -> Self {
        const UNSET: c_int = c_int::MIN;
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 21_801,
            blocking: 0,
            cga_cluster_size: UNSET,
            min_ctas: UNSET,
            max_ctas: UNSET,
            net_name: ptr::null(),
            split_share: UNSET,
        }
    }
}

/// A version of NCCL, which prints as `2.19.3`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub(crate) c_int);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Until 2.9 the minor version had one digit.
        let major = if self.0 < 10_000 { 1_000 } else { 10_000 };
        write!(f, "{}.{}.{}", self.0 / major, self.0 % major / 100, self.0 % 100)
    }
}

macro_rules! functions {
    ($($field:ident = $symbol:ident($($argument:ty),*) -> $result:ty;)*) => {
        /// The functions that this crate calls.
        #[derive(Debug)]
        pub(crate) struct Api {
            $(pub(crate) $field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Api {
            fn resolve(library: &Library) -> Result<Self, String> {
                Ok(Self {$(
                    // SAFETY: the field's type is the function's prototype in `nccl.h`.
                    $field: *unsafe { library.get(stringify!($symbol)) }.map_err(|_| {
                        format!("NCCL lacks {}: {OLDEST} or later is needed", stringify!($symbol))
                    })?,
                )*})
            }
        }
    };
}

type From = *const c_void;
type To = *mut c_void;

functions! {
    version = ncclGetVersion(*mut c_int) -> Status;
    status_text = ncclGetErrorString(Status) -> *const c_char;
    last_error = ncclGetLastError(Handle) -> *const c_char;
    unique_id = ncclGetUniqueId(*mut UniqueId) -> Status;
    init = ncclCommInitRankConfig(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> Status;
    state = ncclCommGetAsyncError(Handle, *mut Status) -> Status;
    count = ncclCommCount(Handle, *mut c_int) -> Status;
    finalize = ncclCommFinalize(Handle) -> Status;
    destroy = ncclCommDestroy(Handle) -> Status;
    abort = ncclCommAbort(Handle) -> Status;
    group_start = ncclGroupStart() -> Status;
    group_end = ncclGroupEnd() -> Status;
    broadcast = ncclBroadcast(From, To, usize, c_int, c_int, Handle, Stream) -> Status;
    all_gather = ncclAllGather(From, To, usize, c_int, Handle, Stream) -> Status;
    reduce = ncclReduce(From, To, usize, c_int, c_int, c_int, Handle, Stream) -> Status;
    all_reduce = ncclAllReduce(From, To, usize, c_int, c_int, Handle, Stream) -> Status;
    reduce_scatter = ncclReduceScatter(From, To, usize, c_int, c_int, Handle, Stream) -> Status;
    send = ncclSend(From, usize, c_int, c_int, Handle, Stream) -> Status;
    receive = ncclRecv(To, usize, c_int, c_int, Handle, Stream) -> Status;
}

/// The version of the NCCL that this process finds, or why it finds none. It needs no GPU.
pub fn version() -> Result<Version, StartError> {
    Api::get().map(Api::version).map_err(|reason| StartError::NoLibrary { rank: None, reason })
}

impl Api {
    pub(crate) fn get() -> Result<&'static Self, String> {
        static LOADED: OnceLock<Result<Api, String>> = OnceLock::new();
        LOADED
            .get_or_init(|| Self::load(&["libnccl.so.2", "libnccl.so"]))
            .as_ref()
            .map_err(String::clone)
    }

    /// Loads the first of `files` that the system can, for the rest of the process's life.
    pub(crate) fn load(files: &[impl AsRef<OsStr>]) -> Result<Self, String> {
        // SAFETY: loading NVIDIA's library runs only its own initialisers.
        let found = files.iter().find_map(|file| unsafe { Library::new(file.as_ref()) }.ok());
        let library = found.ok_or(format!(
            "libnccl.so.2 was not found: install NCCL {OLDEST} or later, such as PyPI's \
             nvidia-nccl-cu12 or nvidia-nccl-cu13, and put its folder in LD_LIBRARY_PATH"
        ))?;
        let api = Self::resolve(&library)?;
        mem::forget(library);
        match api.version() {
            found if found < OLDEST => {
                Err(format!("NCCL {found} was found, but {OLDEST} or later is needed"))
            }
            _ => Ok(api),
        }
    }

    pub(crate) fn version(&self) -> Version {
        let mut code = 0;
        // SAFETY: it writes one integer, and fails only for a null pointer.
        unsafe { (self.version)(&mut code) };
        Version(code)
    }

    /// A status in words, with NCCL's last warning, which often names the cause.
    pub(crate) fn describe(&self, status: Status) -> String {
        // SAFETY: both return static strings that end in a zero, and the second ignores its argument.
        let [kind, warning] = unsafe {
            [(self.status_text)(status), (self.last_error)(Handle(ptr::null_mut()))]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        match warning.trim() {
            "" => kind.into_owned(),
            warning => format!("{kind}: {warning}"),
        }
    }
}
