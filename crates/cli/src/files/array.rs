//! An array as a file holds it, before a type to compute in is chosen.

use std::fmt;
use std::io::Read;

use anyhow::{Context, Result, ensure};
use headspan_tensor::{Element, bf16, f16};

/// The element types that the formats share.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    F64,
    F32,
    F16,
    Bf16,
    Bool,
}

impl Kind {
    pub(crate) fn size(self) -> usize {
        match self {
            Self::F64 => 8,
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Bool => 1,
        }
    }

    /// The bytes that an array of this kind takes.
    fn bytes(self, shape: &[usize]) -> Result<usize> {
        // An axis of 0 must not hide the others, which callers multiply in any order.
        let bound = shape.iter().try_fold(self.size(), |bytes, &len| bytes.checked_mul(len.max(1)));
        let bound = bound.with_context(|| format!("the shape {shape:?} is too large"))?;
        Ok(if shape.contains(&0) { 0 } else { bound })
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Row-major, little-endian elements with their shape.
#[derive(Debug, PartialEq)]
pub(crate) struct Array {
    kind: Kind,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

const _: () = assert!(cfg!(target_endian = "little"), "the formats are read as they lie in memory");

impl Array {
    /// Reads the next `len` bytes. Nothing is allocated unless that is what the shape takes.
    pub(super) fn read(kind: Kind, shape: Vec<usize>, source: impl Read, len: u64) -> Result<Self> {
        let expected = kind.bytes(&shape)?;
        ensure!(
            len == expected as u64,
            "{kind} values of shape {shape:?} take {expected} bytes, but there are {len}"
        );
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(expected)?;
        let actual = source.take(len).read_to_end(&mut bytes)?;
        ensure!(actual == expected, "it ends after {actual} of its {expected} bytes");
        Ok(Self { kind, shape, bytes })
    }

    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements as `T`. True is 1.
    pub(crate) fn to_vec<T: Element>(&self) -> Vec<T> {
        match self.kind {
            Kind::F64 => self.convert::<f64, T>(),
            Kind::F32 => self.convert::<f32, T>(),
            Kind::F16 => self.convert::<f16, T>(),
            Kind::Bf16 => self.convert::<bf16, T>(),
            Kind::Bool => self.bytes.iter().map(|&byte| T::from_f64((byte != 0).into())).collect(),
        }
    }

    fn convert<Stored: Element, T: Element>(&self) -> Vec<T> {
        if Stored::DTYPE == T::DTYPE {
            return bytemuck::pod_collect_to_vec(&self.bytes);
        }
        let stored = self.bytes.chunks_exact(size_of::<Stored>());
        stored.map(|at| T::from_f64(bytemuck::pod_read_unaligned::<Stored>(at).to_f64())).collect()
    }

    /// Takes the elements to be big-endian, and turns them round.
    pub(super) fn swap_bytes(&mut self) {
        self.bytes.chunks_exact_mut(self.kind.size()).for_each(<[u8]>::reverse);
    }

    /// Takes the elements to be in column-major order, and sorts them into rows.
    pub(super) fn columns_to_rows(&mut self) {
        let size = self.kind.size();
        let mut rows = vec![0; self.bytes.len()];
        for (mut row_major, element) in rows.chunks_exact_mut(size).enumerate() {
            let mut column_major = 0;
            for &len in self.shape.iter().rev() {
                column_major = column_major * len + row_major % len;
                row_major /= len;
            }
            element.copy_from_slice(&self.bytes[column_major * size..][..size]);
        }
        self.bytes = rows;
    }
}
