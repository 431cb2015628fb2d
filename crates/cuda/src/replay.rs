//! Steps as CUDA graphs.
//!
//! The first step with a key runs as it is, so that it compiles its kernels and sizes its scratch.
//! The second is recorded and launched, and later ones only launch the recording.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ptr::null_mut;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use cudarc::driver::sys;
use headspan_tensor::{Error, Result};

use crate::Cuda;
use crate::driver::check;

/// Keys remembered. A server's batch grows and shrinks, and has one key for each size.
const MOST_KEYS: usize = 128;

thread_local! {
    /// Counts the buffers dropped. A graph of any stream on this thread may hold the address of one.
    static FREED: Cell<u64> = const { Cell::new(0) };
    /// Whether this thread holds `RECORDERS`.
    static IS_RECORDER: Cell<bool> = const { Cell::new(false) };
}

/// Shared by the threads that are recording a graph.
static RECORDERS: RwLock<()> = RwLock::new(());

/// Runs `work`, which waits for a whole GPU and so would ruin any thread's recording on it, between
/// recordings. If this thread is in the middle of one, `work` is left undone.
pub(crate) fn between_recordings(work: impl FnOnce()) {
    if !IS_RECORDER.get() {
        let _alone = RECORDERS.write().unwrap_or_else(PoisonError::into_inner);
        work();
    }
}

/// A thread's hold on `RECORDERS`. A recording inside another has none of its own.
struct Recorder(Option<RwLockReadGuard<'static, ()>>);

impl Recorder {
    fn new() -> Self {
        let hold = || RECORDERS.read().unwrap_or_else(PoisonError::into_inner);
        Self((!IS_RECORDER.replace(true)).then(hold))
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        IS_RECORDER.set(self.0.is_none());
    }
}

pub(crate) fn note_freed_buffer() {
    FREED.set(FREED.get() + 1);
}

/// Says whether a graph may still be launched.
type Condition = Box<dyn Fn() -> bool>;

#[derive(Default)]
pub(crate) struct Replays {
    /// The most recently used last. A key without a graph has run once.
    known: RefCell<VecDeque<(u64, Option<Graph>)>>,
    /// What `FREED` was when they were last known to be valid.
    freed: Cell<u64>,
    recording: Cell<bool>,
    /// Those of the graph that is being recorded.
    conditions: RefCell<Vec<Condition>>,
    disabled: Cell<bool>,
}

impl Replays {
    fn current(&self) -> std::cell::RefMut<'_, VecDeque<(u64, Option<Graph>)>> {
        let mut known = self.known.borrow_mut();
        if self.freed.replace(FREED.get()) != FREED.get() {
            known.clear();
        }
        known
    }

    fn take(&self, key: u64) -> Option<Option<Graph>> {
        let mut known = self.current();
        let index = known.iter().rposition(|entry| entry.0 == key)?;
        known.remove(index).map(|entry| entry.1)
    }

    fn put(&self, key: u64, graph: Option<Graph>) {
        let graph = graph.filter(|_| self.freed.get() == FREED.get());
        let mut known = self.current();
        if known.len() == MOST_KEYS {
            known.pop_front();
        }
        known.push_back((key, graph));
    }
}

impl Cuda {
    /// Whether steps with a key are replayed, as they are at first. Turning it off destroys the
    /// graphs, and lets a profiler or a debugger see each launch.
    pub fn set_replay(&self, enabled: bool) {
        self.0.replays.disabled.set(!enabled);
        if !enabled {
            self.0.replays.known.take();
        }
    }

    /// If a step is being recorded, asks `holds` before each replay of it. Once that says no, this
    /// graph alone is discarded, and the step's work runs as it did the first time.
    #[doc(hidden)]
    pub fn replay_only_while(&self, holds: impl Fn() -> bool + 'static) {
        if self.is_recording() {
            self.0.replays.conditions.borrow_mut().push(Box::new(holds));
        }
    }

    /// Whether work is now being recorded into a graph instead of run.
    pub(crate) fn is_recording(&self) -> bool {
        self.0.replays.recording.get()
    }

    pub(crate) fn replay<E: From<Error>>(
        &self,
        key: u64,
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let replays = &self.0.replays;
        if replays.disabled.get() || self.is_recording() {
            return work();
        }
        let stream = self.bind()?;
        let graph = match replays.take(key) {
            Some(Some(graph)) if graph.conditions.iter().all(|holds| holds()) => graph,
            None | Some(Some(_)) => return work().map(|()| replays.put(key, None)),
            Some(None) => {
                let recording = Recording::begin(replays, stream)?;
                work()?;
                recording.finish()?
            }
        };
        tracing::trace!(graph = key, "launch");
        // SAFETY: no buffer that the graph may point to has been freed since it was recorded.
        // Freeing one discards all graphs, or else fails a condition of those that use it.
        check("launch a graph", unsafe { sys::cuGraphLaunch(graph.executable, stream) })?;
        replays.put(key, Some(graph));
        Ok(())
    }
}

struct Graph {
    executable: sys::CUgraphExec,
    conditions: Vec<Condition>,
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this is the only handle, and the driver lets a launch in flight finish.
        unsafe { sys::cuGraphExecDestroy(self.executable) };
    }
}

/// A capture in progress, which an error or a panic also ends.
struct Recording<'a> {
    replays: &'a Replays,
    stream: sys::CUstream,
    _recorder: Recorder,
}

impl<'a> Recording<'a> {
    fn begin(replays: &'a Replays, stream: sys::CUstream) -> Result<Self> {
        // Other ranks of this process must stay free to allocate.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let _recorder = Recorder::new();
        // SAFETY: the stream is alive, and is not the default one.
        check("start a graph", unsafe { sys::cuStreamBeginCapture_v2(stream, mode) })?;
        replays.recording.set(true);
        replays.conditions.borrow_mut().clear();
        Ok(Self { replays, stream, _recorder })
    }

    fn finish(self) -> Result<Graph> {
        let (graph, mut executable) = (self.end()?, null_mut());
        // SAFETY: the graph is ours, and its executable form does not depend on it.
        let status = unsafe {
            let status = sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0);
            sys::cuGraphDestroy(graph);
            status
        };
        let conditions = self.replays.conditions.take();
        check("prepare a graph", status).map(|()| Graph { executable, conditions })
    }

    fn end(&self) -> Result<sys::CUgraph> {
        self.replays.recording.set(false);
        let mut graph = null_mut();
        // SAFETY: this thread began the capture.
        check("record a graph", unsafe { sys::cuStreamEndCapture(self.stream, &mut graph) })?;
        Ok(graph)
    }
}

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        if self.replays.recording.get()
            && let Ok(graph) = self.end()
        {
            // SAFETY: this is the only handle.
            unsafe { sys::cuGraphDestroy(graph) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{MOST_KEYS, Replays, note_freed_buffer};

    #[test]
    fn the_least_recent_key_goes_first_and_a_freed_buffer_takes_all() {
        let replays = Replays::default();
        (0..MOST_KEYS as u64).for_each(|key| replays.put(key, None));
        assert!(replays.take(0).is_some());
        replays.put(0, None);
        replays.put(1000, None);
        assert!(replays.take(1).is_none() && replays.take(0).is_some());

        note_freed_buffer();
        replays.put(7, None);
        assert!(replays.take(1000).is_none() && replays.take(7).is_some());
    }
}
