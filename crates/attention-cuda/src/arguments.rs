//! The structs that kernels take, laid out like their namesakes in `kernels/`, which explain them.

use bytemuck::{NoUninit, Pod, Zeroable};
use headspan_attention::{Layout, Storage};
use headspan_cuda::Cuda;

/// An address in GPU memory, or 0 for none.
pub(crate) type Address = u64;

macro_rules! arguments {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
        #[repr(C)]
        pub(crate) struct $name {
            $(pub(crate) $field: $type,)*
        }
    )*};
}

arguments! {
    Heads { query: i32, kv: i32, key_dim: i32, value_dim: i32 }
    Query { sequence: i32, token: i32, position: i32, sinks: i32, start: i32, end: i32, slot: i32 }
    Sequence {
        id: u64, first_query: u64, queries: u64, first_key: u64, keys: u64, positions: [u64; 4],
        diagonal: i64,
    }
    Plan { queries: Address, sequences: Address, heads: Heads }
    Operand { values: Address, sequence: u64, earlier: u64, head: u64, token: u64 }
    Slab { keys: Address, values: Address, capacity: u64 }
    Source { k: Operand, v: Operand, slabs: Address, layer: u64 }
    Results { values: Address, log_sum_exp: Address, token: u64, head: u64, split: u64 }
    Refinements {
        blocks: Address, block: u64, block_columns: u64,
        dense: Address, dense_bytes: u64, strides: [u64; 4], first_head: u64,
        slopes: Address, softcap_bits: u64,
    }
    Rows { start: Address, head: u64, token: i32, tokens: i32 }
    Sight {
        table: Address, origin: i32, start_offset: i32, end_offset: i32, queries: i32, keys: i32,
        padding: i32,
    }
}

pub(crate) fn bytes_of<T: NoUninit>(values: &[T]) -> &[u8] {
    bytemuck::cast_slice(values)
}

impl Operand {
    pub(crate) fn new(values: Address, layout: Layout) -> Self {
        let (head, token) = (layout.head as u64, layout.token as u64);
        let (sequence, earlier) = layout.sequence.map_or((0, token), |stride| (stride as u64, 0));
        Self { values, sequence, earlier, head, token }
    }

    pub(crate) fn of<T: Storage>(operand: &headspan_attention::Operand<Cuda, T>) -> Self {
        Self::new(operand.values.address(), operand.layout)
    }

    /// Where the 16-bit rows of the sequence with this index start, after `earlier` tokens of others.
    pub(crate) fn start(self, index: usize, earlier: usize) -> Address {
        self.values + 2 * (index as u64 * self.sequence + earlier as u64 * self.earlier)
    }

    /// Whether the fast kernels can read 16-bit rows from it, which they do 16 bytes at a time.
    pub(crate) fn is_aligned(self) -> bool {
        let fits = |stride: u64, most: u64| stride.is_multiple_of(8) && (1..most).contains(&stride);
        self.values.is_multiple_of(16)
            && self.sequence.is_multiple_of(8)
            && fits(self.head, 1 << 39)
            && fits(self.token, 1 << 31)
    }
}
