use std::fmt;

/// How a reduction combines elements.
///
/// Each step rounds to the element type, and integers wrap. Transports differ in the order of the
/// steps, and in whether a NaN wins a minimum or maximum.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Op {
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// The sum divided by the number of ranks, towards zero for integers.
    Average,
}

impl Op {
    /// Every operation, in the order of their declaration.
    pub const ALL: &[Self] = &[Self::Sum, Self::Product, Self::Min, Self::Max, Self::Average];
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Min => "minimum",
            Self::Max => "maximum",
            Self::Average => "average",
        })
    }
}
