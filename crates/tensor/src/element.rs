use std::fmt;

use half::{bf16, f16};

/// A number that a buffer can hold. The set is closed: see [`DType`].
pub trait Element:
    bytemuck::Pod + Default + PartialOrd + fmt::Debug + Send + Sync + sealed::Sealed
{
    /// This type as a value, for code that chooses a kernel at run time.
    const DTYPE: DType;

    /// The nearest value of a float type. Integers truncate and saturate.
    fn from_f64(value: f64) -> Self;

    /// Exact, but for 64-bit integers past 2⁵³.
    fn to_f64(self) -> f64;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($variant:ident: $type:ident, $from:expr, $to:expr;)*) => {
        /// The type of an [`Element`], as a value.
        ///
        /// It is exhaustive on purpose: every transport must reduce every type, so a new one has to
        /// stop the compiler wherever it is not handled.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($type), "`")] $variant,)*
        }

        impl DType {
            /// Bytes per element.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>(),)*
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => stringify!($type),)*
                })
            }
        }

        $(
            impl sealed::Sealed for $type {}

            impl Element for $type {
                const DTYPE: DType = DType::$variant;

                #[inline]
                fn from_f64(value: f64) -> Self {
                    $from(value)
                }

                #[inline]
                fn to_f64(self) -> f64 {
                    $to(self)
                }
            }
        )*
    };
}

elements! {
    F64: f64, f64::from, f64::from;
    F32: f32, |x| x as f32, f64::from;
    F16: f16, f16::from_f64, f64::from;
    Bf16: bf16, bf16::from_f64, f64::from;
    I8: i8, |x| x as i8, f64::from;
    U8: u8, |x| x as u8, f64::from;
    I16: i16, |x| x as i16, f64::from;
    U16: u16, |x| x as u16, f64::from;
    I32: i32, |x| x as i32, f64::from;
    U32: u32, |x| x as u32, f64::from;
    I64: i64, |x| x as i64, |x| x as f64;
    U64: u64, |x| x as u64, |x| x as f64;
}

impl DType {
    /// Whether this is one of the four floating-point types.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::Bf16)
    }
}

/// Evaluates an expression with a name for the [`Element`] that a [`DType`] stands for.
///
/// ```
/// use headspan_tensor::{DType, with_element};
///
/// assert_eq!(with_element!(DType::Bf16, |T| size_of::<T>()), 2);
/// ```
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, |$name:ident| $body:expr) => {
        $crate::with_element!(@each $dtype, $name, $body,
            F64 f64, F32 f32, F16 $crate::f16, Bf16 $crate::bf16,
            I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64)
    };
    (@each $dtype:expr, $name:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $name = $type;
                $body
            })*
        }
    };
}
