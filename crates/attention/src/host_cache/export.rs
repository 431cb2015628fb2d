//! Copying a layer out of the cache, to be sent to another rank.

use bytemuck::cast_slice_mut;
use headspan_tensor::{Cpu, DType, Error as Device, SharedSlice};

use super::{HostCache, row, rows};
use crate::{Error, ExportedLayer, Heads, Problem, Result, Storage};

/// Where the keys go, or the values.
struct Destination<'a> {
    dtype: DType,
    dim: usize,
    rows: SharedSlice<'a, u8>,
    /// 0 unless the rows stay i8.
    scales_per_row: usize,
    scales: SharedSlice<'a, f32>,
}

impl HostCache {
    /// See [`Attention::export`](crate::Attention::export).
    pub fn export<T: Storage<Accumulator = f32>>(
        &self,
        layer: usize,
        problem: &Problem,
        k: &mut [T],
        v: &mut [T],
    ) -> Result<()> {
        if !T::DTYPE.is_float() {
            return Err(Error::Type { role: "exported keys and values", dtype: T::DTYPE });
        }
        let rows = [cast_slice_mut(k), cast_slice_mut(v)];
        self.export_bytes(layer, problem, T::DTYPE, rows, [&mut [], &mut []])
    }

    /// See [`Attention::export_stored`](crate::Attention::export_stored).
    pub fn export_stored<T: Storage<Accumulator = f32>>(
        &self,
        layer: usize,
        problem: &Problem,
        to: ExportedLayer<Cpu, T>,
    ) -> Result<()> {
        if T::DTYPE != self.shape.dtype {
            return Err(Error::Type { role: "this cache's stored rows", dtype: T::DTYPE });
        }
        self.export_bytes(layer, problem, T::DTYPE, to.rows.map(cast_slice_mut), to.scales)
    }

    fn export_bytes(
        &self,
        layer: usize,
        problem: &Problem,
        dtype: DType,
        [k, v]: [&mut [u8]; 2],
        [key_scales, value_scales]: [&mut [f32]; 2],
    ) -> Result<()> {
        self.check_stored(layer, problem)?;
        let Heads { kv, key_dim, value_dim, .. } = self.shape.heads;
        let count = problem.keys() * kv;
        let [k, v] = [
            ("the exported keys", key_dim, k, key_scales),
            ("the exported values", value_dim, v, value_scales),
        ]
        .map(|(name, dim, rows, scales)| {
            let scales_per_row = if dtype.is_float() { 0 } else { self.shape.scales_per_row(dim) };
            Device::check_len(name, rows.len() / dtype.size(), count * dim)?;
            Device::check_len("the exported scales", scales.len(), count * scales_per_row)?;
            let (rows, scales) = (SharedSlice::new(rows), SharedSlice::new(scales));
            Ok::<_, Error>(Destination { dtype, dim, rows, scales_per_row, scales })
        });
        let (k, v) = (k?, v?);
        for (sequence, _, keys) in problem.placed() {
            self.cpu.for_each(keys.len.div_ceil(Self::PAGE) * kv, |task| {
                let (number, head) = (task / kv, task % kv);
                let page = self.page::<u8>(sequence.id, layer, head, number);
                for (to, stored, scales) in
                    [(&k, page.keys, page.key_scales), (&v, page.values, page.value_scales)]
                {
                    for key in number * Self::PAGE..keys.len.min((number + 1) * Self::PAGE) {
                        let index = (keys.first + key) * kv + head;
                        // SAFETY: this row is of one key and head, which no other task has.
                        unsafe {
                            to.write(index, self.shape.dtype, row(stored, key), row(scales, key))
                        };
                    }
                }
            });
        }
        Ok(())
    }
}

impl Destination<'_> {
    /// # Safety
    /// No other thread may be writing the row with this index.
    unsafe fn write(&self, index: usize, dtype: DType, stored: &[u8], scales: &[f32]) {
        let (bytes, per_row) = (self.dim * self.dtype.size(), self.scales_per_row);
        // SAFETY: the caller has this row, and so its scales, to itself.
        let (to, to_scales) = unsafe {
            (
                self.rows.part(index * bytes..(index + 1) * bytes),
                self.scales.part(index * per_row..(index + 1) * per_row),
            )
        };
        rows::convert(dtype, stored, scales, self.dtype, to);
        to_scales.copy_from_slice(&scales[..per_row]);
    }
}
