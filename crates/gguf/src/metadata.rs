//! A file's typed keys and values.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::input::Input;
use crate::{Error, Fault};

/// A file's keys, such as `general.architecture`, with their values.
///
/// Each getter gives `None` for a key that is absent, and an error for one of another type. Writers
/// differ in the widths that they use, so any integer counts as an integer, and as a float.
pub struct Metadata {
    path: PathBuf,
    values: BTreeMap<String, Value>,
}

/// One element or an array, kept as the file has it, so that it takes no more memory than there.
struct Value {
    kind: Kind,
    is_array: bool,
    bytes: Vec<u8>,
    /// Where each string ends in `bytes`.
    ends: Vec<u32>,
}

/// An element's type, with a number's width in bytes.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Unsigned(usize),
    Signed(usize),
    Float(usize),
    Bool,
    String,
}

const ARRAY: u32 = 9;

impl Kind {
    fn from_id(id: u32) -> Option<Self> {
        Some(match id {
            0 => Self::Unsigned(1),
            1 => Self::Signed(1),
            2 => Self::Unsigned(2),
            3 => Self::Signed(2),
            4 => Self::Unsigned(4),
            5 => Self::Signed(4),
            6 => Self::Float(4),
            7 => Self::Bool,
            8 => Self::String,
            10 => Self::Unsigned(8),
            11 => Self::Signed(8),
            12 => Self::Float(8),
            _ => return None,
        })
    }

    /// The fewest bytes of an element in the file.
    fn width(self) -> usize {
        match self {
            Self::Unsigned(width) | Self::Signed(width) | Self::Float(width) => width,
            Self::Bool => 1,
            Self::String => size_of::<u64>(),
        }
    }

    fn integer(self, bytes: &[u8]) -> Option<i64> {
        let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        match self {
            Self::Unsigned(_) => bits.try_into().ok(),
            Self::Signed(width) => Some((bits as i64) << (64 - 8 * width) >> (64 - 8 * width)),
            Self::Float(_) | Self::Bool | Self::String => None,
        }
    }
}

impl Value {
    fn read(input: &mut Input<impl Read>, key: &str) -> Result<Self, Fault> {
        let id = input.u32()?;
        let is_array = id == ARRAY;
        let (id, count) = if is_array { (input.u32()?, input.u64()?) } else { (id, 1) };
        let kind = Kind::from_id(id).ok_or_else(|| match id {
            ARRAY => Fault::Damaged(format!("`{key}` is an array of arrays")),
            _ => Fault::Damaged(format!("`{key}` has the unknown type {id}")),
        })?;
        let least_bytes = count.saturating_mul(kind.width() as u64);
        input.expect(least_bytes)?;
        let (mut bytes, mut ends) = (Vec::new(), Vec::new());
        if kind == Kind::String {
            for _ in 0..count {
                let len = input.u64()?;
                input.append(len, &mut bytes)?;
                ends.push(bytes.len() as u32);
            }
        } else {
            input.append(least_bytes, &mut bytes)?;
        }
        Ok(Self { kind, is_array, bytes, ends })
    }

    fn scalar(&self) -> Option<(Kind, &[u8])> {
        (!self.is_array).then_some((self.kind, &self.bytes))
    }
}

impl Metadata {
    pub(crate) fn read(
        input: &mut Input<impl Read>,
        keys: u64,
        path: &Path,
    ) -> Result<Self, Fault> {
        let mut values = BTreeMap::new();
        for _ in 0..keys {
            let key = input.name()?;
            if values.contains_key(&key) {
                return Err(Fault::Damaged(format!("the key `{key}` is stored twice")));
            }
            let value = Value::read(input, &key)?;
            values.insert(key, value);
        }
        Ok(Self { path: path.into(), values })
    }

    /// The keys, in alphabetical order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// A string.
    pub fn string(&self, key: &str) -> Result<Option<&str>, Error> {
        self.get(key, "text in UTF-8", |value| match value.scalar()? {
            (Kind::String, bytes) => str::from_utf8(bytes).ok(),
            _ => None,
        })
    }

    /// An integer that fits `T`.
    pub fn integer<T: TryFrom<i64>>(&self, key: &str) -> Result<Option<T>, Error> {
        self.get(key, "one whole number, within its range", |value| {
            let (kind, bytes) = value.scalar()?;
            kind.integer(bytes)?.try_into().ok()
        })
    }

    /// A number.
    pub fn float(&self, key: &str) -> Result<Option<f64>, Error> {
        self.get(key, "one number", |value| match value.scalar()? {
            (Kind::Float(4), bytes) => Some(f32::from_le_bytes(bytes.try_into().ok()?).into()),
            (Kind::Float(_), bytes) => Some(f64::from_le_bytes(bytes.try_into().ok()?)),
            (kind, bytes) => Some(kind.integer(bytes)? as f64),
        })
    }

    /// A boolean.
    pub fn flag(&self, key: &str) -> Result<Option<bool>, Error> {
        self.get(key, "true or false", |value| match value.scalar()? {
            (Kind::Bool, &[byte]) => Some(byte != 0),
            _ => None,
        })
    }

    /// An array of strings.
    pub fn strings(&self, key: &str) -> Result<Option<Vec<&str>>, Error> {
        self.get(key, "a list of texts in UTF-8", |value| {
            let starts = [0].iter().chain(&value.ends);
            let text = |(&start, &end): (&u32, &u32)| {
                str::from_utf8(&value.bytes[start as usize..end as usize]).ok()
            };
            (value.is_array && value.kind == Kind::String)
                .then(|| starts.zip(&value.ends).map(text).collect())?
        })
    }

    /// An array of integers that each fit `T`.
    pub fn integers<T: TryFrom<i64>>(&self, key: &str) -> Result<Option<Vec<T>>, Error> {
        self.get(key, "a list of whole numbers, each within its range", |value| {
            let integer = |bytes| value.kind.integer(bytes)?.try_into().ok();
            value.is_array.then(|| value.bytes.chunks(value.kind.width()).map(integer).collect())?
        })
    }

    /// The error for a key that the caller cannot do without.
    pub fn missing(&self, key: &str) -> Error {
        self.wrong(key, "present")
    }

    fn get<'a, T>(
        &'a self,
        key: &str,
        expected: &'static str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let convert = |value| convert(value).ok_or_else(|| self.wrong(key, expected));
        self.values.get(key).map(convert).transpose()
    }

    fn wrong(&self, key: &str, expected: &'static str) -> Error {
        Error { path: self.path.clone(), fault: Fault::Key { key: key.into(), expected } }
    }
}

impl fmt::Debug for Metadata {
    /// Leaves out the values, which hold whole vocabularies.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.keys()).finish()
    }
}
