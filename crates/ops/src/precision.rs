use std::fmt;
use std::str::FromStr;

use headspan_gguf::Encoding;
use headspan_simd::panel::Kernel;
use headspan_simd::{Isa, Target};
use headspan_tensor::DType;

use crate::Error;

/// How weights are held in memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WeightFormat {
    /// In the checkpoint's own type.
    #[default]
    Native,
    /// In 8-bit blocks of 32 with a bf16 scale each, quantised while loading. A linear layer then
    /// quantises its input too, per token, in the same blocks. Weights that come in blocks are
    /// never quantised again.
    Q8,
}

/// The type that a linear layer with native weights rounds its input to. Sums are always f32.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activations {
    /// [`Q8`](Self::Q8) for block weights. For others, [`Native`](Self::Native) where the hardware
    /// makes that faster, and otherwise f32.
    #[default]
    Auto,
    /// No rounding.
    F32,
    /// bf16, whatever the weights are.
    Bf16,
    /// bf16 for bf16 weights, bytes for block weights, and f32 for others.
    Native,
    /// Bytes with a scale per 32 for block weights, and f32 for others.
    Q8,
}

impl Activations {
    /// What [`Auto`](Self::Auto) means on this CPU with `isa`, for floating-point weights.
    /// One rank decides this for all.
    pub fn resolve(self, isa: Isa) -> Self {
        match self {
            Self::Auto if Target::new(isa).is_ok_and(Kernel::bf16_dot_pays) => Self::Native,
            Self::Auto => Self::F32,
            decided => decided,
        }
    }

    /// Like [`resolve`](Self::resolve), for a model whose weights are mostly in `encoding`.
    pub fn resolve_for(self, isa: Isa, encoding: Encoding) -> Self {
        if self == Self::Auto && encoding.is_quantised() { Self::Q8 } else { self.resolve(isa) }
    }

    /// Whether this, once [resolved](Self::resolve), means bf16 beside weights of a type.
    pub fn rounds(self, weights: DType) -> bool {
        self == Self::Bf16 || (self == Self::Native && weights == DType::Bf16)
    }
}

macro_rules! names {
    ($type:ty, $known:literal, $($variant:ident: $name:literal),*) => {
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $name,)*
                })
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(name: &str) -> Result<Self, Error> {
                match name {
                    $($name => Ok(Self::$variant),)*
                    _ => Err(Error::UnknownName { name: name.to_owned(), known: $known }),
                }
            }
        }
    };
}

names!(WeightFormat, "native and q8", Native: "native", Q8: "q8");
names!(Activations, "auto, f32, bf16, native and q8", Auto: "auto", F32: "f32", Bf16: "bf16", Native: "native", Q8: "q8");
