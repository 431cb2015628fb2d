//! Writes GGUF files for the tests of the crates that load them.

#![allow(dead_code)] // Each of those uses a part.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::Value;

const ALIGNMENT: usize = 32;

#[derive(Clone, Default)]
pub(crate) struct Writer {
    /// Numbers become i32 or f32.
    pub(crate) keys: BTreeMap<String, Value>,
    pub(crate) tensors: BTreeMap<String, Tensor>,
}

#[derive(Clone)]
pub(crate) struct Tensor {
    /// Outermost first.
    pub(crate) shape: Vec<usize>,
    pub(crate) type_id: u32,
    pub(crate) bytes: Vec<u8>,
}

impl Tensor {
    pub(crate) fn vector(values: &[f32]) -> Self {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Self { shape: vec![values.len()], type_id: 0, bytes }
    }
}

impl Writer {
    /// Sets the keys of a JSON object. `null` removes one.
    pub(crate) fn with(mut self, keys: Value) -> Self {
        self.keys.extend(keys.as_object().unwrap().clone());
        self.keys.retain(|_, value| !value.is_null());
        self
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        let (mut header, mut data) = (b"GGUF\x03\0\0\0".to_vec(), Vec::new());
        header.extend([self.tensors.len(), self.keys.len()].into_iter().flat_map(count));
        for (key, value) in &self.keys {
            let (kind, bytes) = encode(value);
            header.extend([string(key), kind.to_le_bytes().into(), bytes].concat());
        }
        for (name, Tensor { shape, type_id, bytes }) in &self.tensors {
            data.resize(data.len().next_multiple_of(ALIGNMENT), 0);
            header.extend(string(name));
            header.extend((shape.len() as u32).to_le_bytes());
            header.extend(shape.iter().rev().copied().flat_map(count));
            header.extend(type_id.to_le_bytes().into_iter().chain(count(data.len())));
            data.extend(bytes);
        }
        header.resize(header.len().next_multiple_of(ALIGNMENT), 0);
        [header, data].concat()
    }

    pub(crate) fn save(&self, path: &Path) {
        fs::write(path, self.bytes()).unwrap();
    }

    /// The keys in one part, and the tensors in two more.
    pub(crate) fn split(&self) -> [Self; 3] {
        let mut parts =
            [Self { keys: self.keys.clone(), ..Self::default() }, Self::default(), Self::default()];
        for (index, (name, tensor)) in self.tensors.iter().enumerate() {
            parts[1 + index % 2].tensors.insert(name.clone(), tensor.clone());
        }
        for (index, part) in parts.iter_mut().enumerate() {
            let keys = [
                ("split.no", index),
                ("split.count", 3),
                ("split.tensors.count", self.tensors.len()),
            ];
            part.keys.extend(keys.map(|(key, value)| (key.into(), value.into())));
        }
        parts
    }
}

fn count(count: usize) -> [u8; 8] {
    (count as u64).to_le_bytes()
}

fn string(text: &str) -> Vec<u8> {
    [&count(text.len()), text.as_bytes()].concat()
}

fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(text) => (8, string(text)),
        Value::Array(items) => {
            let kind = items.first().map_or(8, |item| encode(item).0);
            let bytes = kind.to_le_bytes().into_iter().chain(count(items.len()));
            (9, bytes.chain(items.iter().flat_map(|item| encode(item).1)).collect())
        }
        number => match number.as_i64() {
            Some(whole) => (5, (whole as i32).to_le_bytes().into()),
            None => (6, (number.as_f64().unwrap() as f32).to_le_bytes().into()),
        },
    }
}
