//! Reading a JSON object field by field, so that every error names its field.

use std::fmt::Display;
use std::ops::RangeInclusive;

use headspan_engine::text::Prompt;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{ApiError, Result};
use crate::limits;

/// The fields that are still to be read. A null is as good as absent, and the unread are ignored.
pub(crate) struct Fields {
    /// What leads to this object, such as `messages[0].`.
    path: String,
    unread: Map<String, Value>,
}

impl Fields {
    pub(crate) fn new(unread: Map<String, Value>) -> Self {
        Self { path: String::new(), unread }
    }

    pub(super) fn path_of(&self, name: &str) -> String {
        format!("{}{name}", self.path)
    }

    pub(super) fn wrong(&self, name: &str, fault: impl Display) -> ApiError {
        ApiError::field(&self.path_of(name), fault)
    }

    pub(crate) fn remove(&mut self, name: &str) -> Option<Value> {
        self.unread.swap_remove(name).filter(|value| !value.is_null())
    }

    pub(super) fn peek(&self, name: &str) -> &Value {
        self.unread.get(name).unwrap_or(&Value::Null)
    }

    pub(crate) fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.remove(name).map(whole_number).map(serde_json::from_value).transpose();
        value.map_err(|error| self.wrong(name, format!("is wrong: {error}")))
    }

    pub(super) fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| self.wrong(name, "is required"))
    }

    pub(super) fn flag(&mut self, name: &str) -> Result<bool> {
        self.take(name).map(Option::unwrap_or_default)
    }

    pub(super) fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.take::<T>(name)? {
            Some(value) if !range.contains(&value) => {
                let (least, most) = range.into_inner();
                Err(self.wrong(name, format!("must be from {least} to {most}, not {value}")))
            }
            value => Ok(value),
        }
    }

    pub(super) fn object(&mut self, name: &str) -> Result<Option<Self>> {
        self.remove(name).map(|value| self.nested(name, value)).transpose()
    }

    pub(super) fn require_object(&mut self, name: &str) -> Result<Self> {
        self.object(name)?.ok_or_else(|| self.wrong(name, "is required"))
    }

    /// Reads each of a list of objects, which may be absent.
    pub(super) fn each<T>(
        &mut self,
        name: &str,
        mut read: impl FnMut(Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let items = match self.remove(name) {
            None => Vec::new(),
            Some(Value::Array(items)) => items,
            Some(_) => return Err(self.wrong(name, "must be a list")),
        };
        let read = |(index, item)| read(self.nested(&format!("{name}[{index}]"), item)?);
        items.into_iter().enumerate().map(read).collect()
    }

    fn nested(&self, name: &str, value: Value) -> Result<Self> {
        match value {
            Value::Object(unread) => Ok(Self { path: self.path_of(name) + ".", unread }),
            _ => Err(self.wrong(name, "must be an object")),
        }
    }

    /// A text, token ids, or a list of up to `most` of either.
    pub(super) fn prompts(&mut self, name: &str, most: usize) -> Result<Vec<Prompt>> {
        let items = match self.remove(name).ok_or_else(|| self.wrong(name, "is required"))? {
            Value::Array(items) if items.first().is_some_and(|item| !item.is_number()) => items,
            single => vec![single],
        };
        limits::check(name, items.len(), most, "items")?;
        let prompt = |item| match item {
            Value::String(text) => Ok(Prompt::Raw(text)),
            ids => serde_json::from_value(ids).map(Prompt::Tokens),
        };
        let prompts = items.into_iter().map(prompt).collect::<Result<_, _>>();
        prompts.map_err(|_| self.wrong(name, "must be a text, token ids, or a list of either"))
    }

    /// Refuses fields that we lack, unless they are empty or have the JSON that changes nothing.
    pub(super) fn refuse(&mut self, lacking: &[(&str, &str)]) -> Result<()> {
        for &(name, neutral) in lacking {
            let Some(value) = self.remove(name) else { continue };
            let neutral: Value = serde_json::from_str(neutral).unwrap_or_default();
            let is_empty = value == "" || value.as_array().is_some_and(Vec::is_empty);
            let same_number = value.is_number() && value.as_f64() == neutral.as_f64();
            if !(is_empty || same_number || value == neutral) {
                return Err(ApiError::unsupported(&self.path_of(name), "is not supported"));
            }
        }
        Ok(())
    }
}

/// Makes an integer of a number such as `3.0`, which is how pandas writes a column that has gaps.
fn whole_number(value: Value) -> Value {
    const EXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
    let whole = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < EXACT);
    whole.map_or(value, |number| (number as i64).into())
}
