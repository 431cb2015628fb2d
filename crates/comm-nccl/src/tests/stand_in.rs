//! A stand-in for NCCL between threads, and a "GPU" whose memory is the host's.
//!
//! It follows NCCL's documented rules for a non-blocking communicator, and answers a call that
//! breaks one with `ncclInvalidUsage`. Data moves only while the communicator's state is polled.
//!
//! It also has three hazards of the real thing, each where it is named: an [unfinished
//! job](UNFINISHED), the [driver's lock](Controls::holds_driver), and [peer access](Peers).

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{ptr, slice, thread};

use headspan_comm::Op;
use headspan_comm::transport::{accumulate, finish};
use headspan_tensor::{Block, Cpu, DType, Device, Element, Error, Result};

use crate::gpu::Gpu;
use crate::library::{Api, Config, Handle, IN_PROGRESS, SUCCESS, Status, Stream, UniqueId};

const INVALID_USAGE: Status = 5;
pub(super) const REMOTE_ERROR: Status = 6;

/// What a test can set and see of one rank's device.
#[derive(Default)]
pub(super) struct Controls {
    /// The stream makes no progress until a communicator is aborted.
    pub(super) is_jammed: AtomicBool,
    /// What its communicators report as their asynchronous error.
    pub(super) error: AtomicI32,
    /// `init`, `finalize`, `destroy` and `abort`, as they were called.
    pub(super) events: Mutex<Vec<&'static str>>,
    /// The rank waits for its stream inside the driver, which answers no other thread meanwhile.
    holds_driver: AtomicBool,
    /// The GPUs that it is mapped into.
    pub(super) peers: OnceLock<Arc<Peers>>,
}

/// The groups that each of two GPUs of one process has launched. An allocation waits for both GPUs
/// and holds up their launches, so it never ends while the counts differ.
#[derive(Default)]
pub(super) struct Peers(Mutex<[usize; 2]>);

/// Fails where the real thing would hang.
fn wait_while(is_set: &AtomicBool) -> Result<()> {
    let start = Instant::now();
    while is_set.load(SeqCst) {
        if start.elapsed() > Duration::from_secs(30) {
            return Err(deadlock());
        }
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

fn deadlock() -> Error {
    Error::Unavailable { reason: "this would never end".into() }
}

#[derive(Clone)]
pub(super) struct FakeGpu {
    pub(super) uuid: u8,
    pub(super) controls: Arc<Controls>,
}

impl Device for FakeGpu {
    type Slice<T: Element> = [T];
    type Buffer<T: Element> = Vec<T>;

    fn zeros<T: Element>(&self, len: usize) -> Result<Vec<T>> {
        match self.controls.peers.get().map(|peers| *peers.0.lock().unwrap()) {
            Some([first, second]) if first != second => Err(deadlock()),
            _ => Ok(vec![T::default(); len]),
        }
    }

    fn upload<T: Element>(&self, from: &[T], to: &mut [T]) -> Result<()> {
        self.synchronize().and(Cpu::single_threaded().upload(from, to))
    }

    fn download<T: Element>(&self, from: &[T], to: &mut [T]) -> Result<()> {
        self.upload(from, to)
    }

    fn copy<T: Element>(&self, from: &[T], to: &mut [T], block: Block) -> Result<()> {
        Cpu::single_threaded().copy(from, to, block)
    }

    fn synchronize(&self) -> Result<()> {
        self.controls.holds_driver.store(true, SeqCst);
        let outcome = wait_while(&self.controls.is_jammed);
        self.controls.holds_driver.store(false, SeqCst);
        outcome
    }

    fn step<E>(&self, _: Option<u64>, work: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
        work()
    }

    fn polling<R>(&self, _: &dyn Fn(), work: impl FnOnce() -> R) -> R {
        work()
    }
}

impl Gpu for FakeGpu {
    type Mark = Arc<Controls>;

    fn uuid(&self) -> [u8; 16] {
        [self.uuid; 16]
    }

    fn address<T: Element>(slice: &[T]) -> *mut c_void {
        slice.as_ptr().cast_mut().cast()
    }

    fn select(&self) -> Result<*mut c_void> {
        SELECTED.set(Some(Arc::clone(&self.controls)));
        Ok(ptr::null_mut())
    }

    fn sibling(&self) -> Result<Self> {
        Ok(self.clone())
    }

    fn mark(&self) -> Result<Self::Mark> {
        Ok(Arc::clone(&self.controls))
    }

    fn has_passed(mark: &Self::Mark) -> Result<bool> {
        wait_while(&mark.holds_driver)?;
        Ok(!mark.is_jammed.load(SeqCst))
    }

    fn follow(&self, _: &Self) -> Result<()> {
        Ok(())
    }
}

/// A communicator, a sender, a receiver, and whether the message is a collective's.
type Route = (UniqueId, usize, usize, bool);

static MAIL: LazyLock<Mutex<HashMap<Route, VecDeque<Vec<u8>>>>> = LazyLock::new(Mutex::default);

thread_local! {
    static SELECTED: RefCell<Option<Arc<Controls>>> = const { RefCell::new(None) };
}

/// Messages to wait for, which are combined if there are several.
struct Expected {
    from: Vec<usize>,
    is_collective: bool,
    to: *mut u8,
    bytes: usize,
    reduction: Option<(DType, Op)>,
}

struct Rank {
    id: UniqueId,
    rank: usize,
    size: usize,
    expected: VecDeque<Expected>,
    /// A call has returned `ncclInProgress`, and no poll has seen it end.
    is_busy: bool,
    controls: Arc<Controls>,
}

/// The stand-in never frees a rank, so that a late call finds it and is refused.
fn with_rank(handle: Handle, work: impl FnOnce(&mut Rank) -> Status) -> Status {
    // SAFETY: `init` made the handle.
    let mut rank = unsafe { &*handle.0.cast::<Mutex<Option<Rank>>>() }.lock().unwrap();
    rank.as_mut().map_or(INVALID_USAGE, work)
}

impl Rank {
    fn post(&self, to: usize, is_collective: bool, from: *const c_void, bytes: usize) {
        // SAFETY: the caller of NCCL vouches for its buffers.
        let message = unsafe { slice::from_raw_parts(from.cast::<u8>(), bytes) }.to_vec();
        let route = (self.id, self.rank, to, is_collective);
        MAIL.lock().unwrap().entry(route).or_default().push_back(message);
    }

    fn expect(
        &mut self,
        from: Vec<usize>,
        to: *mut c_void,
        bytes: usize,
        how: Option<(DType, Op)>,
    ) {
        let to = to.cast();
        self.expected.push_back(Expected { from, is_collective: true, to, bytes, reduction: how });
    }

    fn progress(&mut self) -> Status {
        let mut mail = MAIL.lock().unwrap();
        while let Some(Expected { from, is_collective, to, bytes, reduction }) =
            self.expected.front()
        {
            let routes = from.iter().map(|&from| (self.id, from, self.rank, *is_collective));
            if routes.clone().any(|route| mail.get(&route).is_none_or(VecDeque::is_empty)) {
                return IN_PROGRESS;
            }
            // SAFETY: the caller of NCCL vouches for its buffers.
            let output = unsafe { slice::from_raw_parts_mut(*to, *bytes) };
            for (index, route) in routes.enumerate() {
                let message = mail.get_mut(&route).unwrap().pop_front().unwrap();
                match reduction {
                    _ if message.len() != *bytes => return INVALID_USAGE,
                    Some((dtype, op)) if index > 0 => accumulate(*op, *dtype, output, &message),
                    _ => output.copy_from_slice(&message),
                }
            }
            reduction.inspect(|&(dtype, op)| finish(op, dtype, output, self.size));
            self.expected.pop_front();
        }
        self.is_busy = false;
        self.controls.error.load(SeqCst)
    }

    /// Reduces `count` elements on each of `roots`, whose input is `stride` apart.
    fn reduce(
        &mut self,
        (from, to): (*const c_void, *mut c_void),
        (count, stride): (usize, usize),
        (dtype, op): (c_int, c_int),
        roots: std::ops::Range<usize>,
    ) {
        let op = [Op::Sum, Op::Product, Op::Max, Op::Min, Op::Average][op as usize];
        let (dtype, bytes) = (TYPES[dtype as usize], size(count, dtype));
        for root in roots.clone() {
            self.post(root, true, from.wrapping_byte_add(root * stride * dtype.size()), bytes);
        }
        if roots.contains(&self.rank) {
            self.expect((0..self.size).collect(), to, bytes, Some((dtype, op)));
        }
    }
}

const TYPES: [DType; 10] = {
    use DType::*;
    [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16]
};

fn size(count: usize, dtype: c_int) -> usize {
    count * TYPES[dtype as usize].size()
}

thread_local! {
    /// The communicators of the open group, if there is one.
    static GROUP: RefCell<Option<Vec<Handle>>> = const { RefCell::new(None) };
    /// The communicator of this thread's last job in the background, until a call on it other than
    /// a poll. Before NCCL 2.26.2, a call on any other communicator crashes meanwhile.
    static UNFINISHED: Cell<Option<Handle>> = const { Cell::new(None) };
}

/// Whether a call on `handle` is safe from the last job, which it then finishes.
fn finishes_job(handle: Handle) -> bool {
    UNFINISHED.take().is_none_or(|last| last == handle)
}

extern "C" fn count(handle: Handle, count: *mut c_int) -> Status {
    with_rank(handle, |rank| {
        // SAFETY: the caller gives room for it.
        unsafe { count.write(rank.size as c_int) };
        if !rank.is_busy && finishes_job(handle) { SUCCESS } else { INVALID_USAGE }
    })
}

fn enqueue(handle: Handle, work: impl FnOnce(&mut Rank)) -> Status {
    with_rank(handle, |rank| {
        if rank.is_busy
            || !finishes_job(handle)
            || GROUP.with_borrow_mut(|group| group.as_mut().map(|all| all.push(handle))).is_none()
        {
            return INVALID_USAGE;
        }
        work(rank);
        SUCCESS
    })
}

fn end(handle: Handle, event: &'static str) -> Status {
    // SAFETY: `init` made the handle.
    let rank = unsafe { &*handle.0.cast::<Mutex<Option<Rank>>>() }.lock().unwrap().take();
    let controls = rank.expect("a communicator is ended once").controls;
    controls.events.lock().unwrap().push(event);
    controls.is_jammed.store(false, SeqCst);
    SUCCESS
}

pub(super) extern "C" fn version<const CODE: c_int>(code: *mut c_int) -> Status {
    // SAFETY: the caller gives room for it.
    unsafe { code.write(CODE) };
    SUCCESS
}

extern "C" fn status_text(status: Status) -> *const c_char {
    if status == REMOTE_ERROR { c"remote process exited" } else { c"invalid usage" }.as_ptr()
}

extern "C" fn last_error(_: Handle) -> *const c_char {
    c"".as_ptr()
}

extern "C" fn unique_id(id: *mut UniqueId) -> Status {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let mut bytes = [0; 128];
    bytes[120..].copy_from_slice(&NEXT.fetch_add(1, SeqCst).to_be_bytes());
    // SAFETY: the caller gives room for it.
    unsafe { id.write(UniqueId(bytes)) };
    SUCCESS
}

extern "C" fn init(
    handle: *mut Handle,
    size: c_int,
    id: UniqueId,
    rank: c_int,
    config: *mut Config,
) -> Status {
    // SAFETY: the caller gives a configuration.
    let (Some(controls), 0) = (SELECTED.take(), unsafe { (*config).blocking }) else {
        return INVALID_USAGE;
    };
    if UNFINISHED.take().is_some() {
        return INVALID_USAGE;
    }
    controls.events.lock().unwrap().push("init");
    let (rank, size, expected) = (rank as usize, size as usize, VecDeque::new());
    let mut rank = Rank { id, rank, size, expected, is_busy: true, controls };
    // The ranks meet, as in an all-reduce of nothing.
    let nowhere = ptr::dangling_mut::<u64>().cast::<c_void>();
    rank.reduce((nowhere, nowhere), (0, 0), (0, 0), 0..size);
    // SAFETY: the caller gives room for it.
    unsafe { handle.write(Handle(Box::into_raw(Box::new(Mutex::new(Some(rank)))).cast())) };
    IN_PROGRESS
}

extern "C" fn state(handle: Handle, state: *mut Status) -> Status {
    with_rank(handle, |rank| {
        // SAFETY: the caller gives room for it.
        unsafe { state.write(rank.progress()) };
        SUCCESS
    })
}

extern "C" fn finalize(handle: Handle) -> Status {
    with_rank(handle, |rank| {
        rank.controls.events.lock().unwrap().push("finalize");
        rank.is_busy = true;
        IN_PROGRESS
    })
}

extern "C" fn destroy(handle: Handle) -> Status {
    let is_early = with_rank(handle, |rank| rank.is_busy.into()) != 0;
    end(handle, if is_early { "early destroy" } else { "destroy" })
}

extern "C" fn abort(handle: Handle) -> Status {
    end(handle, "abort")
}

extern "C" fn group_start() -> Status {
    GROUP.set(Some(Vec::new()));
    SUCCESS
}

/// An empty group meets an unfinished job too, so it is refused.
extern "C" fn group_end() -> Status {
    let Some(&handle) = GROUP.take().unwrap_or_default().first() else { return INVALID_USAGE };
    UNFINISHED.set(Some(handle));
    with_rank(handle, |rank| {
        if let Some(peers) = rank.controls.peers.get() {
            // One launch is slower than the other.
            thread::sleep(Duration::from_millis(100 * rank.rank as u64));
            peers.0.lock().unwrap()[rank.rank] += 1;
        }
        rank.is_busy = true;
        IN_PROGRESS
    })
}

type From = *const c_void;
type To = *mut c_void;

extern "C" fn broadcast(
    from: From,
    to: To,
    count: usize,
    dtype: c_int,
    root: c_int,
    handle: Handle,
    _: Stream,
) -> Status {
    let (root, bytes) = (root as usize, size(count, dtype));
    enqueue(handle, |rank| {
        let is_in_place = rank.rank == root && ptr::eq(from, to);
        for peer in
            (0..rank.size).filter(|&peer| rank.rank == root && (peer != root || !is_in_place))
        {
            rank.post(peer, true, from, bytes);
        }
        if !is_in_place {
            rank.expect(vec![root], to, bytes, None);
        }
    })
}

extern "C" fn all_gather(
    from: From,
    to: To,
    count: usize,
    dtype: c_int,
    handle: Handle,
    _: Stream,
) -> Status {
    let bytes = size(count, dtype);
    enqueue(handle, |rank| {
        for peer in 0..rank.size {
            rank.post(peer, true, from, bytes);
            rank.expect(vec![peer], to.wrapping_byte_add(peer * bytes), bytes, None);
        }
    })
}

extern "C" fn reduce(
    from: From,
    to: To,
    count: usize,
    dtype: c_int,
    op: c_int,
    root: c_int,
    handle: Handle,
    _: Stream,
) -> Status {
    let roots = root as usize..root as usize + 1;
    enqueue(handle, |rank| rank.reduce((from, to), (count, 0), (dtype, op), roots))
}

/// An all-reduce, or a reduce-scatter.
extern "C" fn reduce_everywhere<const SCATTERS: usize>(
    from: From,
    to: To,
    count: usize,
    dtype: c_int,
    op: c_int,
    handle: Handle,
    _: Stream,
) -> Status {
    enqueue(handle, |rank| {
        rank.reduce((from, to), (count, SCATTERS * count), (dtype, op), 0..rank.size)
    })
}

extern "C" fn send(
    from: From,
    count: usize,
    dtype: c_int,
    peer: c_int,
    handle: Handle,
    _: Stream,
) -> Status {
    enqueue(handle, |rank| rank.post(peer as usize, false, from, size(count, dtype)))
}

extern "C" fn receive(
    to: To,
    count: usize,
    dtype: c_int,
    peer: c_int,
    handle: Handle,
    _: Stream,
) -> Status {
    let (from, to, bytes) = (vec![peer as usize], to.cast(), size(count, dtype));
    let expected = Expected { from, is_collective: false, to, bytes, reduction: None };
    enqueue(handle, |rank| rank.expected.push_back(expected))
}

pub(super) const NCCL: Api = Api {
    version: version::<21_903>,
    status_text,
    last_error,
    unique_id,
    init,
    state,
    count,
    finalize,
    destroy,
    abort,
    group_start,
    group_end,
    broadcast,
    all_gather,
    reduce,
    all_reduce: reduce_everywhere::<0>,
    reduce_scatter: reduce_everywhere::<1>,
    send,
    receive,
};
