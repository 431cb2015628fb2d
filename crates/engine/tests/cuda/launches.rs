//! Which kernels a thread launches, as `headspan-cuda` tells them to `tracing`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Once;

use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

/// How often each kernel was launched or recorded. `graph` counts the launches of graphs.
pub(crate) type Launches = BTreeMap<String, usize>;

thread_local!(static SEEN: RefCell<Launches> = RefCell::default());

pub(crate) fn during<R>(work: impl FnOnce() -> R) -> (R, Launches) {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| tracing::subscriber::set_global_default(Counter).unwrap());
    SEEN.take();
    (work(), SEEN.take())
}

struct Counter;

impl Visit for Counter {
    fn record_str(&mut self, _: &Field, kernel: &str) {
        SEEN.with_borrow_mut(|seen| *seen.entry(kernel.into()).or_default() += 1);
    }

    fn record_u64(&mut self, field: &Field, _: u64) {
        self.record_str(field, field.name());
    }

    fn record_debug(&mut self, _: &Field, _: &dyn Debug) {}
}

impl Subscriber for Counter {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && metadata.target().starts_with("headspan_cuda")
    }

    fn event(&self, event: &Event) {
        event.record(&mut Self);
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
