//! Tidying up before a signal ends the program.

use std::ffi::{CString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Once, OnceLock};
use std::{io, ptr};

pub(crate) enum Fate {
    Live,
    Die,
}

static INTERCEPTOR: OnceLock<fn(c_int) -> Fate> = OnceLock::new();

/// Has `decide` called first, inside the handler, so it may make only async-signal-safe calls.
/// A program has one such function.
pub(crate) fn intercept(decide: fn(c_int) -> Fate) {
    INTERCEPTOR.get_or_init(|| decide);
    HANDLERS.call_once(install_handlers);
}

static HANDLERS: Once = Once::new();

/// The drafts that a signal removes. No command has nearly this many open.
static DRAFTS: [AtomicPtr<c_char>; 8] = [const { AtomicPtr::new(ptr::null_mut()) }; 8];

/// A place in [`DRAFTS`].
pub(crate) struct RemoveOnSignal(Option<&'static AtomicPtr<c_char>>);

impl RemoveOnSignal {
    pub(crate) fn new(path: &Path) -> io::Result<Self> {
        HANDLERS.call_once(install_handlers);
        // Never freed, since a handler on another thread may be reading it.
        let path = CString::new(path.as_os_str().as_bytes())?.into_raw();
        Ok(Self(DRAFTS.iter().find(|slot| {
            slot.compare_exchange(ptr::null_mut(), path, Ordering::SeqCst, Ordering::SeqCst).is_ok()
        })))
    }
}

impl Drop for RemoveOnSignal {
    fn drop(&mut self) {
        if let Some(slot) = self.0 {
            slot.store(ptr::null_mut(), Ordering::SeqCst);
        }
    }
}

fn install_handlers() {
    let handler: extern "C" fn(c_int) = on_signal;
    for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGHUP, libc::SIGXFSZ] {
        // SAFETY: the handler makes only async-signal-safe calls.
        unsafe {
            // A signal that the parent chose to ignore, as `nohup` does, stays ignored.
            if libc::signal(signal, handler as libc::sighandler_t) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
}

/// For a process that is about to end without running destructors.
pub(crate) fn remove_drafts() {
    for path in DRAFTS.iter().map(|slot| slot.load(Ordering::SeqCst)).filter(|p| !p.is_null()) {
        // SAFETY: a slot holds a C string that is never freed.
        unsafe { libc::unlink(path) };
    }
}

/// Rust aborts when an allocation fails, as it does under `ulimit -v`. The large ones are counted
/// beforehand, and this makes an ordinary failure of any other.
pub(crate) fn explain_failed_allocations() {
    let handler: extern "C" fn(c_int) = on_abort;
    // SAFETY: the handler makes only async-signal-safe calls.
    unsafe { libc::signal(libc::SIGABRT, handler as libc::sighandler_t) };
}

extern "C" fn on_abort(signal: c_int) {
    const MESSAGE: &str = "error: out of memory: raise the limit, such as `ulimit -v`\n";
    // The thread that aborts still has the error of its last call.
    if io::Error::last_os_error().raw_os_error() != Some(libc::ENOMEM) {
        return on_signal(signal);
    }
    INTERCEPTOR.get().map(|decide| decide(signal));
    remove_drafts();
    // SAFETY: both are async-signal-safe, and the message has this length.
    unsafe {
        libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
        libc::_exit(1);
    }
}

extern "C" fn on_signal(signal: c_int) {
    if let Some(Fate::Live) = INTERCEPTOR.get().map(|decide| decide(signal)) {
        return;
    }
    remove_drafts();
    // SAFETY: both are async-signal-safe. The process dies of the signal, as its parent expects.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
