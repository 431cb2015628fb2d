//! What a template may spend. It is a program, and it comes with a download.
//!
//! MiniJinja's fuel pays for instructions and for data, but for some data only once it is made.
//! The `charge` functions make that a payment in advance, and a deadline stands behind both.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use minijinja::value::ValueKind;
use minijinja::{ErrorKind, State, Value};

use crate::{Error, Message};

/// Qwen3's template has 4 kB.
pub(super) const SOURCE_BYTES: usize = 128 << 10;

/// A hundred times what published templates need.
const FUEL: u64 = 1_000_000;
const FUEL_PER_MESSAGE: u64 = 10_000;
const FUEL_PER_BYTE: u64 = 10;

/// MiniJinja's own rate.
const BYTES_PER_FUEL: usize = 64;

/// How deep a value may be nested when it is written out. Conversations are 2 deep.
const MAX_DEPTH: usize = 32;

/// The parser recurses along a chain of operators, and so does dropping a nested list. This has
/// room for the longest that the source and the fuel allow, and only what is used is resident.
const STACK_BYTES: usize = 512 << 20;

pub(super) const TIME: Duration = Duration::from_secs(5);

/// The time is waited for in this many parts, so that a process that was suspended loses only one.
const WAITS: u32 = 50;

const TOO_COSTLY: &str = "it runs for too long, or makes too much text";

pub(super) fn fuel(messages: &[Message]) -> u64 {
    let fuel = |message: &Message| FUEL_PER_MESSAGE + FUEL_PER_BYTE * message.content.len() as u64;
    FUEL + messages.iter().map(fuel).sum::<u64>()
}

/// Renders on a thread of its own, which is abandoned if it takes more than `time`.
pub(super) fn confine(
    time: Duration,
    render: impl FnOnce() -> Result<String, minijinja::Error> + Send + 'static,
) -> Result<String, Error> {
    let (sender, receiver) = mpsc::channel();
    let thread = thread::Builder::new().name("chat template".into()).stack_size(STACK_BYTES);
    let started = thread.spawn(move || drop(sender.send(render())));
    started.map_err(|error| Error::template(format!("its thread cannot start: {error}")))?;
    for _ in 0..WAITS {
        match receiver.recv_timeout(time / WAITS) {
            Ok(Err(error)) if error.kind() == ErrorKind::OutOfFuel => break,
            Ok(rendered) => return rendered.map_err(Error::template),
            Err(RecvTimeoutError::Disconnected) => return Err(Error::template("it crashed")),
            Err(RecvTimeoutError::Timeout) => {}
        }
    }
    Err(Error::template(TOO_COSTLY))
}

/// Pays `times` over for all that a value holds. A list can hold another many times, or itself.
pub(super) fn charge(state: &State, value: &Value, times: usize) -> Result<(), minijinja::Error> {
    let mut pending = vec![(value.clone(), 0)];
    state.consume_fuel(times as u64)?;
    while let Some((value, depth)) = pending.pop() {
        if depth > MAX_DEPTH {
            let reason = "a value is nested too deeply";
            return Err(minijinja::Error::new(ErrorKind::InvalidOperation, reason));
        }
        let bytes = value.as_str().map_or(0, str::len);
        state.consume_fuel((bytes / BYTES_PER_FUEL).saturating_mul(times) as u64)?;
        if let ValueKind::Seq | ValueKind::Iterable | ValueKind::Map = value.kind() {
            for item in value.try_iter()? {
                state.consume_fuel(times as u64)?;
                let of_key = (value.kind() == ValueKind::Map).then(|| value.get_item(&item));
                let held = of_key.transpose()?.into_iter().chain([item]);
                pending.extend(held.map(|held| (held, depth + 1)));
            }
        }
    }
    Ok(())
}

/// Pays for `str.format`, each of whose fields may copy an argument and pad it to any width.
pub(super) fn charge_format(
    state: &State,
    format: &str,
    args: &[Value],
) -> Result<(), minijinja::Error> {
    let fields = format.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    let numbers = fields.clone().flat_map(|field| field.split(|c: char| !c.is_ascii_digit()));
    for width in numbers.filter_map(|number| number.parse::<usize>().ok()) {
        state.consume_fuel((width / BYTES_PER_FUEL) as u64)?;
    }
    let copies = fields.count().max(1);
    args.iter().try_for_each(|value| charge(state, value, copies))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_render_that_stalls_or_crashes_is_an_error() {
        let (_never, stalled) = mpsc::channel::<String>();
        let late =
            confine(Duration::from_millis(1), move || Ok(stalled.recv().unwrap_or_default()));
        assert!(late.unwrap_err().to_string().contains(TOO_COSTLY));
        let crashed = confine(Duration::from_secs(600), || panic!("as a bug would"));
        assert!(crashed.unwrap_err().to_string().contains("it crashed"));
    }
}
