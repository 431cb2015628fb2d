//! Chat templates, rendered as `transformers` renders them.

use std::ffi::CString;
use std::path::Path;
use std::{mem, ptr};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{AutoEscape, Environment, ErrorKind};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{Error, files};

/// The instructions that a template may run: a hundred times what published ones need.
const FUEL: u64 = 1_000_000;
const FUEL_PER_MESSAGE: u64 = 10_000;
const FUEL_PER_BYTE: u64 = 10;

/// Who speaks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// Standing instructions.
    System,
    /// The person.
    User,
    /// The model.
    Assistant,
}

/// One turn of a conversation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// What they say.
    pub content: String,
}

impl Message {
    /// A message from `role`.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into() }
    }
}

/// A model's own way to write a conversation as one text.
#[derive(Debug, Clone)]
pub struct ChatTemplate {
    source: String,
    special_tokens: Map<String, Value>,
}

impl ChatTemplate {
    /// Reads the folder's `chat_template.jinja`, or else the template in `tokenizer_config.json`.
    pub fn read(folder: impl AsRef<Path>) -> Result<Option<Self>, Error> {
        let folder = folder.as_ref();
        let source = match files::read_text(&folder.join("chat_template.jinja"))? {
            None => configured(&folder.join("tokenizer_config.json"))?,
            own_file => own_file,
        };
        let Some(source) = source else { return Ok(None) };
        // Jinja reads every kind of line end as a line feed.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        Ok(Some(Self { source, special_tokens: files::special_tokens(folder)? }))
    }

    /// The text after which the assistant's next message comes. `thinking` turns a reasoning
    /// model's reasoning on or off, and `None` leaves it to the template.
    pub fn render(&self, messages: &[Message], thinking: Option<bool>) -> Result<String, Error> {
        let mut variables = self.special_tokens.clone();
        variables.extend([
            ("messages".into(), json!(messages)),
            ("add_generation_prompt".into(), true.into()),
            ("tools".into(), Value::Null),
            ("documents".into(), Value::Null),
        ]);
        variables.extend(thinking.map(|on| ("enable_thinking".into(), on.into())));
        let fuel = |m: &Message| FUEL_PER_MESSAGE + FUEL_PER_BYTE * m.content.len() as u64;
        environment(FUEL + messages.iter().map(fuel).sum::<u64>())
            .and_then(|jinja| jinja.render_named_str("template", &self.source, Serde(&variables)))
            .map_err(|error| match error.kind() {
                ErrorKind::OutOfFuel => Error::Template("it runs for too long".into()),
                _ => Error::Template(error.to_string()),
            })
    }
}

fn configured(path: &Path) -> Result<Option<String>, Error> {
    let config: Value = files::read_json(path)?.unwrap_or_default();
    let template = match &config["chat_template"] {
        Value::Null => return Ok(None),
        Value::Array(named) => {
            named.iter().find(|t| t["name"] == "default").and_then(|t| t["template"].as_str())
        }
        template => template.as_str(),
    };
    let wrong = "`chat_template` is neither a template nor a list with one named `default`";
    Ok(Some(template.ok_or_else(|| Error::file(path, wrong))?.into()))
}

fn environment(fuel: u64) -> Result<Environment<'static>, minijinja::Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_auto_escape_callback(|_| AutoEscape::None);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.set_fuel(Some(fuel));
    jinja.add_function("raise_exception", |message: String| -> Result<(), minijinja::Error> {
        Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    jinja.add_function("strftime_now", strftime_now);
    jinja.add_filter("tojson", to_json);
    Ok(jinja)
}

/// Jinja's own filter escapes `<`, `>`, `&` and `'`, and that of `transformers` does not.
fn to_json(value: &minijinja::Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let json = minijinja::filters::tojson(value, None, options)?.to_string();
    let escapes = [("\\u003c", "<"), ("\\u003e", ">"), ("\\u0026", "&"), ("\\u0027", "'")];
    let unescape = |part: &str| escapes.iter().fold(part.to_owned(), |p, e| p.replace(e.0, e.1));
    Ok(json.split("\\\\").map(unescape).collect::<Vec<_>>().join("\\\\"))
}

/// The local time, which Llama 3 puts in its system message.
fn strftime_now(format: String) -> String {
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
