use std::fmt;

use headspan_tensor::{DType, Device, Element, Error as DeviceError, Slice, quantise};

use crate::{CacheShape, Error, Heads, Layout, Operand, Result, Scales, Storage};

/// Room for one layer's keys and values in a cache's own type `T`, which
/// [`export_stored`](crate::Attention::export_stored) fills.
///
/// Each of the two buffers has the keys' part and then the values', both [packed](Layout::packed).
#[non_exhaustive]
pub struct ExportedLayer<'a, D: Device, T: Storage> {
    /// The shape of the cache.
    pub shape: CacheShape,
    /// The keys, and the values.
    pub rows: [&'a mut D::Slice<T>; 2],
    /// The scales of each: empty unless `T` is `i8`.
    pub scales: [&'a mut D::Slice<f32>; 2],
}

impl CacheShape {
    /// The elements that so many keys and their values take in an [`ExportedLayer`].
    pub fn exported_len(self, keys: usize) -> usize {
        keys.saturating_mul(self.heads.kv * (self.heads.key_dim + self.heads.value_dim))
    }

    /// The scales that go with them.
    pub fn exported_scales(self, keys: usize) -> usize {
        let Heads { kv, key_dim, value_dim, .. } = self.heads;
        keys.saturating_mul(kv * (self.scales_per_row(key_dim) + self.scales_per_row(value_dim)))
    }

    /// The keys and the values in the buffers of an [`ExportedLayer`], for
    /// [`attend_partial`](crate::Attention::attend_partial).
    pub fn exported<'a, D: Device, T: Storage>(
        self,
        rows: &'a D::Slice<T>,
        scales: &'a D::Slice<f32>,
    ) -> Result<[Operand<'a, D, T>; 2]> {
        let (key_rows, key_scales) = self.key_part(T::DTYPE, rows.len(), scales.len())?;
        let Heads { kv, key_dim, value_dim, .. } = self.heads;
        let operand = |values, scales, dim| {
            let per_row = self.scales_per_row(dim);
            let scales = Scales { values: scales, layout: Layout::packed(kv, per_row), per_row };
            let scales = (per_row > 0).then_some(scales);
            Operand { values, layout: Layout::packed(kv, dim), scales }
        };
        Ok([
            operand(&rows[0..key_rows], &scales[0..key_scales], key_dim),
            operand(&rows[key_rows..rows.len()], &scales[key_scales..scales.len()], value_dim),
        ])
    }

    /// Checks the lengths of an exported layer's buffers, and returns the keys' part of each.
    fn key_part(self, dtype: DType, rows: usize, scales: usize) -> Result<(usize, usize)> {
        if dtype != self.dtype {
            return Err(Error::Type { role: "this cache's stored rows", dtype });
        }
        let keys = rows.checked_div(self.exported_len(1)).unwrap_or(0);
        DeviceError::check_len("the exported rows", rows, self.exported_len(keys))?;
        DeviceError::check_len("the exported scales", scales, self.exported_scales(keys))?;
        let Heads { kv, key_dim, .. } = self.heads;
        Ok((keys * kv * key_dim, keys * kv * self.scales_per_row(key_dim)))
    }
}

impl<'a, D: Device, T: Storage> ExportedLayer<'a, D, T> {
    /// Fails unless `T` is the cache's type, and the buffers hold [`CacheShape::exported_len`] and
    /// [`CacheShape::exported_scales`] for one number of keys.
    pub fn within(
        shape: CacheShape,
        rows: &'a mut D::Slice<T>,
        scales: &'a mut D::Slice<f32>,
    ) -> Result<Self> {
        let (key_rows, key_scales) = shape.key_part(T::DTYPE, rows.len(), scales.len())?;
        let (rows, scales) = (rows.split_at_mut(key_rows), scales.split_at_mut(key_scales));
        Ok(Self { shape, rows: rows.into(), scales: scales.into() })
    }

    /// Fills an i8 layer from f32 keys and values, by way of the host.
    pub(crate) fn quantise(self, device: &D, wide: [&D::Slice<f32>; 2]) -> Result<()> {
        for ((wide, rows), scales) in wide.into_iter().zip(self.rows).zip(self.scales) {
            let wide = device.to_vec::<f32>(wide)?;
            let block = wide.len().checked_div(scales.len()).unwrap_or(1).max(1);
            let factors: Vec<_> = wide.chunks(block).map(quantise::scale).collect();
            let mut bytes = vec![0; wide.len()];
            for ((from, to), &scale) in
                wide.chunks(block).zip(bytes.chunks_mut(block)).zip(&factors)
            {
                quantise::round(from, scale, to);
            }
            device.upload::<T>(bytemuck::cast_slice(&bytes), rows)?;
            device.upload::<f32>(&factors, scales)?;
        }
        Ok(())
    }
}

impl<D: Device, T: Storage> fmt::Debug for ExportedLayer<'_, D, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ExportedLayer({} of {})", self.rows[0].len(), <T as Element>::DTYPE)
    }
}
