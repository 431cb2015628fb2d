//! The subscriber of one rank's thread, and what it records.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Dispatch, Event, Metadata, Subscriber, dispatcher};

use super::Times;

/// The most spans that a rank keeps, 64 MB of trace. The totals go on without them.
const MOST_SPANS: usize = 1 << 19;

/// Records Headspan's spans, and passes events on to the subscriber that was there before.
///
/// A span's id names its place in the source. That is enough, since a rank enters each span as
/// soon as it has made it, and leaves the innermost first.
pub(super) struct Recorder {
    logger: Dispatch,
    epoch: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    sites: Vec<&'static Metadata<'static>>,
    /// The field of the span that has been made and not yet entered.
    field: Option<(&'static str, u64)>,
    open: Vec<Span>,
    /// When a span was last entered or left.
    last: f64,
    recording: Recording,
}

#[derive(Default)]
pub(super) struct Recording {
    pub(super) phases: Vec<(&'static str, Times)>,
    /// In the order in which they ended.
    pub(super) spans: Vec<Span>,
}

/// One stay in a span. A call that overlaps with work has two. Times are seconds from the epoch.
pub(super) struct Span {
    pub(super) name: &'static str,
    pub(super) activity: Activity,
    pub(super) start: f64,
    pub(super) end: f64,
    /// Its number, on its first stay: a layer's index, or a call's bytes.
    pub(super) field: Option<(&'static str, u64)>,
    /// The time that was in no span inside it.
    own: f64,
    /// What its time counts towards. A call outside all steps, as between commands, has nothing.
    phase: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Activity {
    Compute,
    Communication,
    Waiting,
}

impl Recorder {
    pub(super) fn new(epoch: Instant) -> Self {
        Self { logger: dispatcher::get_default(Dispatch::clone), epoch, state: Mutex::default() }
    }

    /// All that has been recorded, outside any span.
    pub(super) fn take(&self) -> Recording {
        let mut state = self.state();
        state.open.iter_mut().for_each(|span| span.phase = None);
        mem::take(&mut state.recording)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Subscriber for Recorder {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, site: &Metadata<'_>) -> bool {
        if site.is_span() {
            site.target().starts_with("headspan")
        } else {
            self.logger.enabled(site)
        }
    }

    fn event(&self, event: &Event<'_>) {
        self.logger.event(event);
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let (mut state, mut number) = (self.state(), Number(None));
        span.record(&mut number);
        state.field = number.0;
        let known =
            state.sites.iter().position(|site| site.callsite() == span.metadata().callsite());
        let index = known.unwrap_or_else(|| {
            state.sites.push(span.metadata());
            state.sites.len() - 1
        });
        Id::from_u64(index as u64 + 1)
    }

    fn enter(&self, id: &Id) {
        let mut state = self.state();
        let site = state.sites[id.into_u64() as usize - 1];
        let activity = match (site.target(), site.name()) {
            ("headspan::comm", "wait") => Activity::Waiting,
            ("headspan::comm", _) => Activity::Communication,
            _ => Activity::Compute,
        };
        state.enter(site.name(), activity, self.epoch.elapsed().as_secs_f64());
    }

    fn exit(&self, _: &Id) {
        self.state().exit(self.epoch.elapsed().as_secs_f64());
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}
}

struct Number(Option<(&'static str, u64)>);

impl Visit for Number {
    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0 = Some((field.name(), value));
    }

    fn record_debug(&mut self, _: &Field, _: &dyn fmt::Debug) {}
}

impl State {
    fn enter(&mut self, name: &'static str, activity: Activity, now: f64) {
        self.advance(now);
        let phase = match activity {
            Activity::Compute => Some(self.recording.phase(name)),
            _ => self.open.last().and_then(|outer| outer.phase),
        };
        let field = self.field.take();
        self.open.push(Span { name, activity, start: now, end: now, field, own: 0.0, phase });
    }

    fn exit(&mut self, now: f64) {
        self.advance(now);
        if let Some(span) = self.open.pop() {
            self.recording.add(Span { end: now, ..span });
        }
    }

    fn advance(&mut self, now: f64) {
        let elapsed = now - mem::replace(&mut self.last, now);
        if let Some(innermost) = self.open.last_mut() {
            innermost.own += elapsed;
        }
    }
}

impl Span {
    fn is_counted_call(&self) -> bool {
        self.activity == Activity::Communication && self.phase.is_some()
    }
}

impl Recording {
    fn phase(&mut self, name: &'static str) -> usize {
        self.phases.iter().position(|&(known, _)| known == name).unwrap_or_else(|| {
            self.phases.push((name, Times::default()));
            self.phases.len() - 1
        })
    }

    fn add(&mut self, span: Span) {
        if let Some((_, times)) = span.phase.map(|phase| &mut self.phases[phase]) {
            match span.activity {
                Activity::Compute => times.compute += span.own,
                Activity::Waiting => times.waiting += span.own,
                Activity::Communication => {
                    times.communication += span.own;
                    times.bytes_sent += span.field.map_or(0, |(_, bytes)| bytes);
                }
            }
        }
        if !self.is_cut_short() {
            self.spans.push(span);
        }
    }

    pub(super) fn is_cut_short(&self) -> bool {
        self.spans.len() == MOST_SPANS
    }

    /// Puts the spans on a clock that runs `factor` times as fast.
    pub(super) fn stretch(&mut self, factor: f64) {
        for span in &mut self.spans {
            (span.start, span.end) = (span.start * factor, span.end * factor);
        }
    }

    /// When each call in a step began, and a fingerprint of which calls those were.
    pub(super) fn calls(&self) -> (Vec<f64>, u64) {
        let calls = self.spans.iter().filter(|span| span.is_counted_call() && span.field.is_some());
        let mut hasher = DefaultHasher::new();
        calls.clone().for_each(|call| call.name.hash(&mut hasher));
        (calls.map(|call| call.start).collect(), hasher.finish())
    }

    /// Counts as waiting the time of each of the [`calls`](Self::calls) before its last arrival.
    pub(super) fn wait_until(&mut self, arrivals: &[f64]) {
        let (mut arrivals, mut last_arrival) = (arrivals.iter(), 0.0);
        for span in self.spans.iter().filter(|span| span.is_counted_call()) {
            if span.field.is_some() {
                last_arrival = arrivals.next().copied().unwrap_or(0.0);
            }
            // The part of the call that was marked as a wait is counted already.
            let marked = (span.end - span.start - span.own).max(0.0);
            let early = (last_arrival - span.start - marked).clamp(0.0, span.own);
            if let Some((_, times)) = span.phase.map(|phase| &mut self.phases[phase]) {
                times.communication = (times.communication - early).max(0.0);
                times.waiting += early;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A barrier outside any step, and then a step with one call that lasts from 4 to 9.
    fn one_step() -> Recording {
        let mut state = State::default();
        for (time, entered) in [
            (0.0, Some(("barrier", Activity::Communication, Some(5)))),
            (1.0, None),
            (1.0, Some(("step", Activity::Compute, None))),
            (2.0, Some(("mlp", Activity::Compute, None))),
            (4.0, Some(("all_gather", Activity::Communication, Some(64)))),
            (5.0, Some(("wait", Activity::Waiting, None))),
            (6.0, None),
            (9.0, None),
            (10.0, None),
            (12.0, None),
        ] {
            match entered {
                Some((name, activity, bytes)) => {
                    state.field = bytes.map(|bytes| ("bytes", bytes));
                    state.enter(name, activity, time);
                }
                None => state.exit(time),
            }
        }
        state.recording
    }

    #[test]
    fn each_moment_of_a_step_counts_once() {
        let step = Times { compute: 3.0, ..Times::default() };
        let mlp = Times { compute: 3.0, communication: 4.0, waiting: 1.0, bytes_sent: 64 };
        assert_eq!(one_step().phases, [("step", step), ("mlp", mlp)]);
    }

    #[test]
    fn a_call_waits_until_the_last_rank_makes_it() {
        assert_eq!(one_step().calls().0, [4.0]);
        for (last_arrival, waiting) in [(4.0, 1.0), (7.0, 3.0), (20.0, 5.0)] {
            let mut recording = one_step();
            recording.wait_until(&[last_arrival]);
            let mlp = recording.phases[1].1;
            assert_eq!((mlp.waiting, mlp.communication), (waiting, 5.0 - waiting));
        }
    }
}
