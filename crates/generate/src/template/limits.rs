//! What a template may spend. It is a program, and it comes with a download.
//!
//! MiniJinja's fuel pays for instructions and for data, but for some data only once it is made.
//! The `charge` functions make that a payment in advance, and a deadline stands behind both.

use std::time::Duration;

use minijinja::value::ValueKind;
use minijinja::{ErrorKind, State, Value};
use serde_json::Value as Json;

/// Qwen3's template has 4 kB.
pub(super) const SOURCE_BYTES: usize = 128 << 10;

/// A hundred times what published templates need.
const FUEL: u64 = 1_000_000;
const FUEL_PER_ITEM: u64 = 10_000;
const FUEL_PER_NESTED_ITEM: u64 = 300;
const FUEL_PER_BYTE: u64 = 10;

/// MiniJinja's own rate.
const BYTES_PER_FUEL: usize = 64;

/// How deep a value may be nested when it is written out. serde_json reads nothing deeper.
const MAX_DEPTH: usize = 128;

pub(super) const TIME: Duration = Duration::from_secs(5);

/// The allowance for a template that is given these variables, such as its messages and tools.
pub(super) fn fuel<'a>(variables: impl Iterator<Item = &'a Json>) -> u64 {
    let items = |variable: &Json| variable.as_array().map_or(0, Vec::len) as u64;
    FUEL + variables.map(|value| FUEL_PER_ITEM * items(value) + data_fuel(value)).sum::<u64>()
}

fn data_fuel(value: &Json) -> u64 {
    let text = |text: &str| FUEL_PER_BYTE * text.len() as u64;
    let item = |item| FUEL_PER_NESTED_ITEM + data_fuel(item);
    match value {
        Json::String(string) => text(string),
        Json::Array(items) => items.iter().map(item).sum(),
        Json::Object(fields) => fields.iter().map(|(key, field)| text(key) + item(field)).sum(),
        Json::Null | Json::Bool(_) | Json::Number(_) => 0,
    }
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
