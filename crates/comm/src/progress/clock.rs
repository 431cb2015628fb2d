//! The CPU time of one thread, read from another.

use std::time::Duration;

#[derive(Debug, Clone, Copy)]
pub(super) struct ThreadClock {
    #[cfg(target_os = "linux")]
    id: libc::clockid_t,
}

#[cfg(target_os = "linux")]
impl ThreadClock {
    pub(super) fn of_this_thread() -> Option<Self> {
        let mut id = 0;
        // SAFETY: the calling thread is alive, and the call only writes `id`.
        let status = unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut id) };
        (status == 0).then_some(Self { id })
    }

    /// `None` once the thread has ended.
    pub(super) fn time(self) -> Option<Duration> {
        let mut time = libc::timespec::default();
        // SAFETY: the call only writes `time`, and refuses a clock that no longer exists.
        let status = unsafe { libc::clock_gettime(self.id, &mut time) };
        (status == 0).then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }
}

#[cfg(not(target_os = "linux"))]
impl ThreadClock {
    pub(super) fn of_this_thread() -> Option<Self> {
        None
    }

    pub(super) fn time(self) -> Option<Duration> {
        None
    }
}
