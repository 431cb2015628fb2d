//! Where the Jinja of `transformers` differs from MiniJinja.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;

use super::json::{python_float, to_json};
use super::limits::{charge, charge_format};

/// Jinja reads every kind of line end as a line feed. `generation` blocks mark text for training,
/// and in a prompt are only scopes.
pub(super) fn translate(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let translate_tag = |piece: &str| {
        let tag = piece.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+']).trim() {
            "generation" | "endgeneration" => piece.replacen("generation", "with", 1),
            _ => piece.to_owned(),
        }
    };
    source.split_inclusive("{%").map(translate_tag).collect()
}

pub(super) fn environment(fuel: u64) -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_auto_escape_callback(|_| AutoEscape::None);
    jinja.set_fuel(Some(fuel));
    jinja.set_formatter(|out, state, value| {
        charge(state, value, 1)?;
        let float = python_float(value).map(Value::from);
        minijinja::escape_formatter(out, state, float.as_ref().unwrap_or(value))
    });
    jinja.set_unknown_method_callback(python_method);
    jinja.add_function("raise_exception", |message: &str| -> Result<(), Error> {
        Err(Error::new(ErrorKind::InvalidOperation, message.to_owned()))
    });
    #[cfg(unix)]
    jinja.add_function("strftime_now", strftime_now);
    jinja.add_filter("tojson", to_json);
    jinja.add_filter("string", to_string);
    jinja.add_test("iterable", is_iterable);
    jinja.add_test("sequence", is_sequence);
    Ok(jinja)
}

fn python_method(
    state: &mut State,
    of: &Value,
    name: &str,
    args: &[Value],
) -> Result<Value, Error> {
    match (of.as_str(), name) {
        (Some(format), "format") => charge_format(state, format, args)?,
        _ => args.iter().chain([of]).try_for_each(|value| charge(state, value, 1))?,
    }
    pycompat::unknown_method_callback(state, of, name, args)
}

/// In Python `None` cannot be iterated, and strings and dictionaries are sequences.
fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

fn is_sequence(value: &Value) -> bool {
    let kind = value.kind();
    matches!(kind, ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
        // MiniJinja's slices and sums of lists are lazy.
        || (kind == ValueKind::Iterable && value.len().is_some())
}

fn to_string(state: &State, value: &Value) -> Result<String, Error> {
    charge(state, value, 1)?;
    Ok(python_float(value).unwrap_or_else(|| value.to_string()))
}

/// The local time, which Llama 3 puts in its system message.
#[cfg(unix)]
fn strftime_now(format: &str) -> String {
    use std::ffi::CString;
    use std::{mem, ptr};

    let format = CString::new(format).unwrap_or_default();
    let mut text = [0u8; 256];
    // SAFETY: zeros are a valid `tm`, and each pointer is to a live value of the stated size.
    let len = unsafe {
        let mut now: libc::tm = mem::zeroed();
        libc::localtime_r(&libc::time(ptr::null_mut()), &mut now);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &now)
    };
    String::from_utf8_lossy(&text[..len]).into_owned()
}
