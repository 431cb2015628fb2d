//! What a call leaves behind: no allocations, and the documented spans.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use headspan_comm::{Comm, Counts, Op};
use headspan_comm_shm::run;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::PATIENT;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn calls_do_not_allocate() {
    for len in [30, 30_000] {
        let allocations = run(3, PATIENT, |comm| {
            let (input, mut output) = (vec![1.0_f32; len], vec![0.0; len]);
            let counts = [len / 2, 0, len / 2];
            let (to, from) = ((comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
            let mut calls = || {
                comm.all_gather(None, &mut output[..], Counts::PerRank(&counts))?;
                comm.all_reduce(Some(&input[..]), &mut output[..], Op::Sum)?;
                comm.all_to_all(&input[..], Counts::Equal, &mut output[..], Counts::Equal)?;
                comm.send_receive(&input[..], to, &mut output[..], from)
            };
            (0..2).try_for_each(|_| calls()).unwrap();
            let before = ALLOCATIONS.get();
            (0..20).try_for_each(|_| calls()).unwrap();
            ALLOCATIONS.get() - before
        });
        assert_eq!(allocations, [0; 3]);
    }
}

/// Notes each new span with its fields.
struct Spans(Arc<Mutex<Vec<String>>>);

impl Subscriber for Spans {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "headspan::comm"
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let mut text = span.metadata().name().to_owned();
        span.record(&mut |field: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            text += &format!(" {field}={value:?}");
        });
        self.0.lock().unwrap().push(text);
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &Event<'_>) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn spans_tell_the_bytes_and_the_waiting() {
    let spans = Arc::new(Mutex::new(Vec::new()));
    // With a single subscriber, `tracing` lets a thread without one switch a span off for all.
    let _second = tracing::Dispatch::new(Spans(Arc::default()));
    run(2, PATIENT, |comm| {
        let gather = || comm.all_gather(None, &mut [0.0_f32; 6][..], Counts::Equal).unwrap();
        if comm.rank() == 0 {
            tracing::subscriber::with_default(Spans(Arc::clone(&spans)), gather);
        } else {
            let waits = (0..1000).take_while(|_| spans.lock().unwrap().len() < 2);
            waits.for_each(|_| std::thread::sleep(Duration::from_millis(10)));
            gather();
        }
    });
    assert_eq!(*spans.lock().unwrap(), ["all_gather bytes=12", "wait"]);
}
