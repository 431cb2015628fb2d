//! Where the Jinja of `transformers` differs from MiniJinja.

use std::ffi::CString;
use std::{mem, ptr};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;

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
        minijinja::escape_formatter(out, state, value)
    });
    jinja.set_unknown_method_callback(python_method);
    jinja.add_function("raise_exception", |message: &str| -> Result<(), Error> {
        Err(Error::new(ErrorKind::InvalidOperation, message.to_owned()))
    });
    jinja.add_function("strftime_now", strftime_now);
    jinja.add_filter("tojson", to_json);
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

/// Jinja's own filter escapes `<`, `>`, `&` and `'`, and that of `transformers` does not.
fn to_json(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    // Templates say this to get what `transformers` does anyway.
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(Error::new(ErrorKind::InvalidOperation, "`ensure_ascii` is not supported"));
    }
    let indent = options.get::<Option<Value>>("indent")?.and_then(|indent| indent.as_usize());
    charge(state, value, indent.unwrap_or(0).max(1))?;
    let json = minijinja::filters::tojson(value, None, options)?.to_string();
    let escapes = [("\\u003c", "<"), ("\\u003e", ">"), ("\\u0026", "&"), ("\\u0027", "'")];
    let unescape = |part: &str| escapes.iter().fold(part.to_owned(), |p, e| p.replace(e.0, e.1));
    Ok(json.split("\\\\").map(unescape).collect::<Vec<_>>().join("\\\\"))
}

/// The local time, which Llama 3 puts in its system message.
fn strftime_now(format: &str) -> String {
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
