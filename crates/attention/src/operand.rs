use std::fmt;

use headspan_tensor::{Cpu, DType, Device, Element, Slice, bf16, f16};

use crate::{Error, Result, Rows};

/// A type that queries, keys or values are stored in. `i8` is for keys and values, with [`Scales`].
pub trait Storage: Element {
    /// The type of the sums and of the result.
    type Accumulator: Accumulator;
}

/// A type that results come in: `f32` or `f64`.
pub trait Accumulator:
    Storage<Accumulator = Self> + std::ops::Add<Output = Self> + std::ops::Mul<Output = Self>
{
}

impl Accumulator for f32 {}
impl Accumulator for f64 {}

macro_rules! storage {
    ($($type:ty: $accumulator:ty),*) => {$(
        impl Storage for $type {
            type Accumulator = $accumulator;
        }
    )*};
}

storage!(f64: f64, f32: f32, f16: f32, bf16: f32, i8: f32);

/// Where the rows of an operand lie, in elements. Each row is contiguous.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    /// The distance between sequences, or `None` if they follow one another along the token axis.
    pub sequence: Option<usize>,
    /// The distance between heads.
    pub head: usize,
    /// The distance between tokens.
    pub token: usize,
}

impl Layout {
    /// `[tokens of all sequences, heads, dim]`, which suits ragged batches.
    pub const fn packed(heads: usize, dim: usize) -> Self {
        Self { sequence: None, head: dim, token: heads * dim }
    }

    /// `[batch, heads, tokens, dim]`. A sequence may use fewer than `tokens`.
    pub const fn batched(heads: usize, tokens: usize, dim: usize) -> Self {
        Self { sequence: Some(heads * tokens * dim), head: tokens * dim, token: dim }
    }

    /// Where a row starts. Saturates, so that a bounds check catches absurd strides.
    #[inline]
    pub fn offset(self, rows: Rows, head: usize, token: usize) -> usize {
        let (base, token) = match self.sequence {
            Some(stride) => (rows.sequence.saturating_mul(stride), token),
            None => (0, rows.first.saturating_add(token)),
        };
        base.saturating_add(head.saturating_mul(self.head))
            .saturating_add(token.saturating_mul(self.token))
    }

    fn extent(self, rows: Rows, heads: usize, dim: usize) -> usize {
        if rows.len == 0 || heads == 0 {
            return 0;
        }
        self.offset(rows, heads - 1, rows.len - 1).saturating_add(dim)
    }
}

/// Queries, keys or values on a device.
pub struct Operand<'a, D: Device, T: Storage> {
    /// The elements.
    pub values: &'a D::Slice<T>,
    /// Where each row lies.
    pub layout: Layout,
    /// For `i8`, and nothing else.
    pub scales: Option<Scales<'a, D>>,
}

/// The factors that turn `i8` keys or values into numbers.
pub struct Scales<'a, D: Device> {
    /// The factors.
    pub values: &'a D::Slice<f32>,
    /// Where each row's factors lie.
    pub layout: Layout,
    /// Factors per row: 1, or as many as cut it into blocks of a power of two from 16 up.
    pub per_row: usize,
}

impl<D: Device> Scales<'_, D> {
    /// Fails unless `per_row` factors are allowed on a row of `dim`.
    pub fn check_blocks(per_row: usize, dim: usize) -> Result<()> {
        let block = dim.checked_div(per_row).unwrap_or(0);
        if per_row == 1 || (block >= 16 && block.is_power_of_two() && block * per_row == dim) {
            return Ok(());
        }
        Err(Error::ScaleBlock { scales: per_row, dim })
    }
}

impl<D: Device> Clone for Scales<'_, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D: Device> Copy for Scales<'_, D> {}

impl<D: Device, T: Storage> Clone for Operand<'_, D, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D: Device, T: Storage> Copy for Operand<'_, D, T> {}

impl<'a, D: Device, T: Storage> Operand<'a, D, T> {
    /// An operand of a floating-point type.
    pub const fn new(values: &'a D::Slice<T>, layout: Layout) -> Self {
        Self { values, layout, scales: None }
    }

    /// Adds the scales of an `i8` operand.
    pub const fn with_scales(self, scales: Scales<'a, D>) -> Self {
        Self { scales: Some(scales), ..self }
    }

    pub(crate) fn check(
        &self,
        name: &'static str,
        sequences: impl Iterator<Item = Rows>,
        heads: usize,
        dim: usize,
    ) -> Result<()> {
        use headspan_tensor::Error as Device;
        if self.scales.is_some() != (T::DTYPE == DType::I8) {
            return Err(Error::Scales);
        }
        for rows in sequences {
            Device::check_room(name, self.values.len(), self.layout.extent(rows, heads, dim))?;
            if let Some(Scales { values, layout, per_row }) = self.scales {
                Scales::<D>::check_blocks(per_row, dim)?;
                Device::check_room(
                    "a buffer of scales",
                    values.len(),
                    layout.extent(rows, heads, per_row),
                )?;
            }
        }
        Ok(())
    }
}

impl<T: Storage> Operand<'_, Cpu, T> {
    /// Reads one row as the numbers that it stands for.
    pub(crate) fn read(&self, rows: Rows, head: usize, token: usize, to: &mut [f64]) {
        let (from, dim) = (&self.values[self.layout.offset(rows, head, token)..], to.len());
        to.iter_mut().zip(from).for_each(|(to, from)| *to = from.to_f64());
        if let Some(Scales { values, layout, per_row }) = self.scales {
            let scales = &values[layout.offset(rows, head, token)..];
            for (block, &scale) in to.chunks_mut(dim / per_row).zip(scales) {
                block.iter_mut().for_each(|value| *value *= f64::from(scale));
            }
        }
    }
}

/// The order of a result's rows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Order {
    /// `[tokens of all sequences, heads]`
    #[default]
    TokenMajor,
    /// Each sequence in turn as `[heads, tokens]`: for equal lengths, `[batch, heads, tokens]`.
    HeadMajor,
}

impl Order {
    /// The index of a result's row, among `heads` query heads.
    #[inline]
    pub const fn row(self, queries: Rows, heads: usize, head: usize, token: usize) -> usize {
        queries.first * heads
            + match self {
                Self::TokenMajor => token * heads + head,
                Self::HeadMajor => head * queries.len + token,
            }
    }
}

/// Where a result goes. With its log-sum-exp it is a *partial result*, which can be merged with
/// that of the same queries on other keys.
pub struct Output<'a, D: Device, A: Accumulator> {
    /// Dense rows of `value_dim`.
    pub values: &'a mut D::Slice<A>,
    /// For each row, the natural logarithm of its softmax's denominator.
    pub log_sum_exp: Option<&'a mut D::Slice<A>>,
    /// The order of the rows in both.
    pub order: Order,
}

impl<'a, D: Device, A: Accumulator> Output<'a, D, A> {
    /// A token-major result.
    pub const fn new(values: &'a mut D::Slice<A>) -> Self {
        Self { values, log_sum_exp: None, order: Order::TokenMajor }
    }

    /// A token-major partial result.
    pub const fn partial(values: &'a mut D::Slice<A>, log_sum_exp: &'a mut D::Slice<A>) -> Self {
        Self { values, log_sum_exp: Some(log_sum_exp), order: Order::TokenMajor }
    }

    /// Replaces the order.
    pub fn in_order(self, order: Order) -> Self {
        Self { order, ..self }
    }
}

impl<D: Device, T: Storage> fmt::Debug for Operand<'_, D, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Operand({} of {}, {:?})", self.values.len(), T::DTYPE, self.layout)
    }
}

impl<D: Device> fmt::Debug for Scales<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Scales({} a row, {:?})", self.per_row, self.layout)
    }
}

impl<D: Device, A: Accumulator> fmt::Debug for Output<'_, D, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Output({} of {}, {:?})", self.values.len(), A::DTYPE, self.order)
    }
}
