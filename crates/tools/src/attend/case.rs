//! An attention problem with its numbers, in host memory.

use headspan_attention::{Heads, Layout, Mask, Operand, Problem, Scales, Storage};
use headspan_parallel::cost::{AttentionWork, Workload};
use headspan_tensor::{Cpu, DType, Device, Element, Error as DeviceError, bf16, f16, quantise};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::{AttendError, Result};
use headspan_launch::check_memory;

/// Limits far above any real use. An array with no tokens takes no bytes however large its other
/// axes, and these keep such a file from asking for endless work.
const MOST_SEQUENCES: usize = 1 << 20;
const MOST_HEADS: usize = 1 << 16;
const MOST_WIDTH: usize = 1 << 16;

/// The sizes of a batch of equally long sequences.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    /// Sequences.
    pub batch: usize,
    /// Query heads.
    pub heads: usize,
    /// KV heads.
    pub kv_heads: usize,
    /// Queries in each sequence.
    pub queries: usize,
    /// Keys in each sequence.
    pub keys: usize,
    /// The width of queries and keys.
    pub key_dim: usize,
    /// The width of values and results.
    pub value_dim: usize,
}

impl Default for Shape {
    /// One head of width 64, with no tokens.
    fn default() -> Self {
        Self { batch: 1, heads: 1, kv_heads: 1, queries: 0, keys: 0, key_dim: 64, value_dim: 64 }
    }
}

impl Shape {
    /// Fails if a size is out of range, or the heads do not divide.
    pub fn check(self) -> Result<()> {
        for (what, actual, most) in [
            ("the batch size", self.batch, MOST_SEQUENCES),
            ("the number of query heads", self.heads, MOST_HEADS),
            ("the number of KV heads", self.kv_heads, MOST_HEADS),
            ("the width of queries and keys", self.key_dim, MOST_WIDTH),
            ("the width of values", self.value_dim, MOST_WIDTH),
        ] {
            if !(1..=most).contains(&actual) {
                return Err(AttendError::Range { what, actual, most });
            }
        }
        Ok(Problem::new(self.of_heads(), []).validate()?)
    }

    /// Attention of this shape, for the cost model.
    pub fn workload(self, precision: Precision, mask: Mask) -> Workload {
        let dtype = match precision {
            Precision::F64 => DType::F64,
            Precision::F32 => DType::F32,
            Precision::F16 => DType::F16,
            Precision::Bf16 => DType::Bf16,
            Precision::Int8 => DType::I8,
        };
        let mut work = AttentionWork::new(self.of_heads(), self.queries, self.keys);
        (work.batch, work.dtype, work.mask) = (self.batch, dtype, mask);
        Workload::attention(work)
    }

    fn of_heads(self) -> Heads {
        let Self { heads: query, kv_heads: kv, key_dim, value_dim, .. } = self;
        Heads { query, kv, key_dim, value_dim }
    }

    /// The heads, tokens and width of Q, K and V.
    fn axes(self) -> [[usize; 3]; 3] {
        let Self { heads, kv_heads, queries, keys, key_dim, value_dim, .. } = self;
        [[heads, queries, key_dim], [kv_heads, keys, key_dim], [kv_heads, keys, value_dim]]
    }

    fn lengths(self) -> [usize; 3] {
        self.axes().map(|axes| axes.into_iter().fold(self.batch, usize::saturating_mul))
    }
}

/// The types that a case is stored in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// `f64`
    F64,
    /// `f32`
    F32,
    /// `f16`
    F16,
    /// `bf16`
    Bf16,
    /// `f32` queries, on int8 keys and values with a scale for each row.
    Int8,
}

impl Precision {
    pub(super) const ALL: [Self; 5] = [Self::F64, Self::F32, Self::F16, Self::Bf16, Self::Int8];
}

/// Q, K and V, each row-major `[batch, heads, tokens, width]`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Data {
    /// In `f64`.
    F64([Vec<f64>; 3]),
    /// In `f32`.
    F32([Vec<f32>; 3]),
    /// In `f16`.
    F16([Vec<f16>; 3]),
    /// In `bf16`.
    Bf16([Vec<bf16>; 3]),
    /// Q; K and V; and a scale for each of their rows.
    Int8(Vec<f32>, [Vec<i8>; 2], [Vec<f32>; 2]),
}

impl Data {
    /// Uniform values of variance 1, so that scores have a variance of 1 under the default scale.
    pub(super) fn random(shape: Shape, precision: Precision, seed: u64) -> Result<Self> {
        fn draw<T: Element>(shape: Shape, seed: u64) -> Result<[Vec<T>; 3]> {
            let len = shape.lengths().into_iter().fold(0, usize::saturating_add);
            check_memory(len.saturating_mul(size_of::<T>()))?;
            let mut rng = SmallRng::seed_from_u64(seed);
            let [q, k, v] = shape.lengths().map(|len| Cpu::single_threaded().zeros(len));
            let mut operands = [q?, k?, v?];
            for values in &mut operands {
                values.fill_with(|| T::from_f64((rng.random::<f64>() - 0.5) * 12_f64.sqrt()));
            }
            Ok(operands)
        }
        Ok(match precision {
            Precision::F64 => Self::F64(draw(shape, seed)?),
            Precision::F32 => Self::F32(draw(shape, seed)?),
            Precision::F16 => Self::F16(draw(shape, seed)?),
            Precision::Bf16 => Self::Bf16(draw(shape, seed)?),
            Precision::Int8 => {
                let [q, k, v] = draw(shape, seed)?;
                let ((k, k_scales), (v, v_scales)) =
                    (to_int8(&k, shape.key_dim), to_int8(&v, shape.value_dim));
                Self::Int8(q, [k, v], [k_scales, v_scales])
            }
        })
    }

    pub(super) fn precision(&self) -> Precision {
        match self {
            Self::F64(_) => Precision::F64,
            Self::F32(_) => Precision::F32,
            Self::F16(_) => Precision::F16,
            Self::Bf16(_) => Precision::Bf16,
            Self::Int8(..) => Precision::Int8,
        }
    }
}

fn to_int8(values: &[f32], width: usize) -> (Vec<i8>, Vec<f32>) {
    let scales: Vec<_> = values.chunks(width).map(quantise::scale).collect();
    let mut bytes = vec![0; values.len()];
    for ((row, bytes), &scale) in values.chunks(width).zip(bytes.chunks_mut(width)).zip(&scales) {
        quantise::round(row, scale, bytes);
    }
    (bytes, scales)
}

/// An attention problem with its numbers.
#[derive(Debug, Clone)]
pub struct Case {
    pub(super) shape: Shape,
    pub(super) mask: Mask,
    pub(super) scale: Option<f64>,
    pub(super) softcap: Option<f64>,
    pub(super) data: Data,
}

/// Evaluates an expression on the [`Typed`] view of a case.
macro_rules! with_types {
    ($case:expr, |$typed:ident| $body:expr) => {
        with_types!($case, $typed, $body, F64, F32, F16, Bf16)
    };
    ($case:expr, $typed:ident, $body:expr, $($float:ident),*) => {
        match &$case.data {
            $(Data::$float([q, k, v]) => {
                let $typed = Typed::on_host($case.shape, q, [k, v], [&[]; 2]);
                $body
            })*
            Data::Int8(q, [k, v], [k_scales, v_scales]) => {
                let $typed = Typed::on_host($case.shape, q, [k, v], [k_scales, v_scales]);
                $body
            }
        }
    };
}
pub(super) use with_types;

impl Case {
    /// An unmasked case with the scale `1/√dk`. Fails unless `data` has that shape.
    pub fn new(shape: Shape, data: Data) -> Result<Self> {
        shape.check()?;
        let case = Self { shape, mask: Mask::none(), scale: None, softcap: None, data };
        let actual = with_types!(case, |typed| [typed.q.len(), typed.k.len(), typed.v.len()]);
        for ((name, actual), expected) in
            ["q", "k", "v"].into_iter().zip(actual).zip(shape.lengths())
        {
            DeviceError::check_len(name, actual, expected)?;
        }
        Ok(case)
    }

    /// A case of random values with a variance of 1, the same for the same `seed`.
    pub fn random(shape: Shape, precision: Precision, seed: u64) -> Result<Self> {
        shape.check()?;
        Self::new(shape, Data::random(shape, precision, seed)?)
    }

    /// Replaces the mask.
    pub fn with_mask(self, mask: Mask) -> Self {
        Self { mask, ..self }
    }

    /// Replaces the scale; `None` is `1/√dk`.
    pub fn with_scale(self, scale: Option<f64>) -> Self {
        Self { scale, ..self }
    }

    /// Replaces the [soft cap](Problem::softcap).
    pub fn with_softcap(self, softcap: Option<f64>) -> Self {
        Self { softcap, ..self }
    }

    /// Its sizes.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// Its numbers.
    pub fn data(&self) -> &Data {
        &self.data
    }

    /// The multiplications and additions of both products, over the keys that causality, the
    /// window and the sinks leave visible.
    pub fn operations(&self) -> f64 {
        let Shape { batch, heads, queries, key_dim, value_dim, .. } = self.shape;
        let sequence = &self.problem().sequences[0];
        let scores: usize =
            (0..queries).map(|query| self.mask.interval(sequence, query).len()).sum();
        2.0 * (batch * heads * (key_dim + value_dim)) as f64 * scores as f64
    }

    pub(super) fn workload(&self) -> Workload {
        self.shape.workload(self.data.precision(), self.mask.clone())
    }

    pub(super) fn problem(&self) -> Problem {
        let Shape { batch, queries, keys, .. } = self.shape;
        let mut problem = Problem::new(self.shape.of_heads(), vec![(queries, keys); batch]);
        (problem.scale, problem.softcap) = (self.scale.unwrap_or(problem.scale), self.softcap);
        problem.with_mask(self.mask.clone())
    }
}

/// A case's numbers on a device, with their types known.
pub(super) struct Typed<'a, D: Device, Q: Storage, K: Storage> {
    pub(super) shape: Shape,
    pub(super) q: &'a D::Slice<Q>,
    pub(super) k: &'a D::Slice<K>,
    pub(super) v: &'a D::Slice<K>,
    /// Empty unless `K` is int8.
    pub(super) scales: [&'a D::Slice<f32>; 2],
}

impl<'a, Q: Storage, K: Storage> Typed<'a, Cpu, Q, K> {
    pub(super) fn on_host(
        shape: Shape,
        q: &'a [Q],
        [k, v]: [&'a [K]; 2],
        scales: [&'a [f32]; 2],
    ) -> Self {
        Self { shape, q, k, v, scales }
    }
}

impl<'a, D: Device, Q: Storage, K: Storage> Typed<'a, D, Q, K> {
    pub(super) fn operands(&self) -> (Operand<'a, D, Q>, Operand<'a, D, K>, Operand<'a, D, K>) {
        let [q, k, v] =
            self.shape.axes().map(|[heads, tokens, dim]| Layout::batched(heads, tokens, dim));
        let layout = Layout::batched(self.shape.kv_heads, self.shape.keys, 1);
        let [k_scales, v_scales] = self
            .scales
            .map(|values| (K::DTYPE == DType::I8).then_some(Scales { values, layout, per_row: 1 }));
        (
            Operand::new(self.q, q),
            Operand { values: self.k, layout: k, scales: k_scales },
            Operand { values: self.v, layout: v, scales: v_scales },
        )
    }
}
