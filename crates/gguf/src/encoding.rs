//! The table of tensor types.

use std::fmt;

use half::{bf16, f16};

use crate::block::{self, Block, Scheme};

/// How a tensor's values are stored. A row is a whole number of blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(non_camel_case_types)] // These are the names that people know.
pub enum Encoding {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an f32.
    BF16,
    /// 8 bits, with a scale per 32.
    Q8_0,
    /// 4 bits, with a scale per 32.
    Q4_0,
    /// 4 bits, with a scale and a minimum per 32.
    Q4_1,
    /// 5 bits, with a scale per 32.
    Q5_0,
    /// 5 bits, with a scale and a minimum per 32.
    Q5_1,
    /// 2 bits in blocks of 256, with a 4-bit scale and minimum per 16.
    Q2_K,
    /// 3 bits in blocks of 256, with a 6-bit scale per 16.
    Q3_K,
    /// 4 bits in blocks of 256, with a 6-bit scale and minimum per 32.
    Q4_K,
    /// 5 bits in blocks of 256, with a 6-bit scale and minimum per 32.
    Q5_K,
    /// 6 bits in blocks of 256, with an 8-bit scale per 16.
    Q6_K,
    /// 16 unevenly spaced levels, with a scale per 32.
    IQ4_NL,
    /// The same levels in blocks of 256, with a 6-bit scale per 32.
    IQ4_XS,
}

/// The bytes given to [`Encoding::decode`] are not those of the values asked for.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{bytes} bytes are not {values} values in {encoding}")]
#[non_exhaustive]
pub struct DecodeError {
    /// The type.
    pub encoding: Encoding,
    /// The bytes given.
    pub bytes: usize,
    /// The values asked for.
    pub values: usize,
}

struct Entry {
    id: u32,
    name: &'static str,
    block_bytes: usize,
    content: Content,
}

enum Content {
    Float(fn(&[u8]) -> f32),
    Quantised(&'static Scheme),
}

impl Encoding {
    /// Every type that this crate decodes.
    pub const ALL: &[Self] = &[
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q2_K,
        Self::Q3_K,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
        Self::IQ4_NL,
        Self::IQ4_XS,
    ];

    const fn entry(self) -> Entry {
        use Content::{Float, Quantised};
        let (id, name, block_bytes, content) = match self {
            Self::F32 => (0, "F32", 4, Float(|b| f32::from_le_bytes([b[0], b[1], b[2], b[3]]))),
            Self::F16 => (1, "F16", 2, Float(|b| f16::from_le_bytes([b[0], b[1]]).to_f32())),
            Self::BF16 => (30, "BF16", 2, Float(|b| bf16::from_le_bytes([b[0], b[1]]).to_f32())),
            Self::Q8_0 => (8, "Q8_0", 34, Quantised(&block::Q8_0)),
            Self::Q4_0 => (2, "Q4_0", 18, Quantised(&block::Q4_0)),
            Self::Q4_1 => (3, "Q4_1", 20, Quantised(&block::Q4_1)),
            Self::Q5_0 => (6, "Q5_0", 22, Quantised(&block::Q5_0)),
            Self::Q5_1 => (7, "Q5_1", 24, Quantised(&block::Q5_1)),
            Self::Q2_K => (10, "Q2_K", 84, Quantised(&block::Q2_K)),
            Self::Q3_K => (11, "Q3_K", 110, Quantised(&block::Q3_K)),
            Self::Q4_K => (12, "Q4_K", 144, Quantised(&block::Q4_K)),
            Self::Q5_K => (13, "Q5_K", 176, Quantised(&block::Q5_K)),
            Self::Q6_K => (14, "Q6_K", 210, Quantised(&block::Q6_K)),
            Self::IQ4_NL => (20, "IQ4_NL", 18, Quantised(&block::IQ4_NL)),
            Self::IQ4_XS => (23, "IQ4_XS", 136, Quantised(&block::IQ4_XS)),
        };
        Entry { id, name, block_bytes, content }
    }

    /// The type with this number in a file, if it is one of [`ALL`](Self::ALL).
    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|encoding| encoding.id() == id)
    }

    /// Its number in a file.
    pub const fn id(self) -> u32 {
        self.entry().id
    }

    /// Its usual name, such as `Q4_K`.
    pub const fn name(self) -> &'static str {
        self.entry().name
    }

    /// Whether it holds scaled integers in blocks, and not floating-point numbers.
    pub const fn is_quantised(self) -> bool {
        self.scheme().is_some()
    }

    /// The values in a block: 1, 32 or 256.
    pub const fn block_len(self) -> usize {
        match self.scheme() {
            Some(scheme) => scheme.len,
            None => 1,
        }
    }

    /// The bytes in a block.
    pub const fn block_bytes(self) -> usize {
        self.entry().block_bytes
    }

    /// The bytes of so many values. `None` if they are not whole blocks, or the count overflows.
    pub const fn row_bytes(self, columns: usize) -> Option<usize> {
        if !columns.is_multiple_of(self.block_len()) {
            return None;
        }
        (columns / self.block_len()).checked_mul(self.block_bytes())
    }

    #[doc(hidden)]
    pub const fn scheme(self) -> Option<&'static Scheme> {
        match self.entry().content {
            Content::Float(_) => None,
            Content::Quantised(scheme) => Some(scheme),
        }
    }

    /// Decodes whole blocks, which may span several rows. Any bytes are valid blocks.
    ///
    /// # Errors
    /// If `bytes` is not [`row_bytes`](Self::row_bytes) of `values`' length.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) -> Result<(), DecodeError> {
        if self.row_bytes(values.len()) != Some(bytes.len()) {
            return Err(DecodeError { encoding: self, bytes: bytes.len(), values: values.len() });
        }
        let blocks = bytes.chunks_exact(self.block_bytes());
        match self.entry().content {
            Content::Float(read) => blocks.zip(values).for_each(|(from, to)| *to = read(from)),
            Content::Quantised(scheme) => {
                let mut block = Block::default();
                for (from, to) in blocks.zip(values.chunks_exact_mut(scheme.len)) {
                    (scheme.read)(from, &mut block);
                    scheme.decode(&block, to);
                }
            }
        }
        Ok(())
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
