//! The KV cache of the kernels that run on the host.

mod rows;

use std::collections::HashMap;

use bytemuck::{cast_slice, cast_slice_mut};
use headspan_tensor::{Cpu, DType, Pages, SharedSlice};

use crate::{CacheShape, Error, Heads, Operand, Problem, Result, Storage};

/// The most freed pages that are kept for the next prompt, which then has no faults to take.
const SPARE_BYTES: usize = 256 << 20;
/// Fewer rows than this are appended faster than another thread could be told about them.
const PARALLEL_ROWS: usize = 8;

/// A KV cache in host memory, for any [`Attention<Cpu>`](crate::Attention) to use as its own.
///
/// A sequence grows by *pages* of [`PAGE`](Self::PAGE) tokens, so nothing is ever moved. A page is
/// one *slab* per layer and head: its keys, then its values, then the scales of each if it has any.
#[derive(Debug)]
pub struct HostCache {
    cpu: Cpu,
    shape: CacheShape,
    /// Where each part of a slab ends, in words.
    ends: [usize; 4],
    sequences: HashMap<usize, Held>,
    spare: Vec<Pages>,
}

#[derive(Debug, Default)]
struct Held {
    keys: usize,
    pages: Vec<Pages>,
}

/// One slab of a [`HostCache`]: [`HostCache::PAGE`] dense rows, of which the later may be stale.
#[derive(Debug, Clone, Copy)]
pub struct CachePage<'a, T> {
    /// The keys.
    pub keys: &'a [T],
    /// The values.
    pub values: &'a [T],
    /// The keys' scales; empty unless the cache is i8.
    pub key_scales: &'a [f32],
    /// The values' scales; empty unless the cache is i8.
    pub value_scales: &'a [f32],
}

impl HostCache {
    /// The tokens in a page.
    pub const PAGE: usize = 128;

    /// An empty cache, which converts rows on the threads of `cpu`.
    pub fn new(cpu: Cpu, shape: CacheShape) -> Result<Self> {
        if !matches!(shape.dtype, DType::F32 | DType::F16 | DType::Bf16 | DType::I8) {
            return Err(Error::Type { role: "a KV cache", dtype: shape.dtype });
        }
        let dims = [shape.heads.key_dim, shape.heads.value_dim];
        if dims.contains(&0) {
            return Err(Error::Zero("the width of a head"));
        }
        let [keys, values] =
            dims.map(|dim| Self::PAGE * dim * shape.dtype.size() / size_of::<u32>());
        let [key_scales, value_scales] = dims.map(|dim| Self::PAGE * shape.scales_per_row(dim));
        let mut end = 0;
        let ends = [keys, values, key_scales, value_scales].map(|words| {
            end += words;
            end
        });
        Ok(Self { cpu, shape, ends, sequences: HashMap::new(), spare: Vec::new() })
    }

    /// What it holds for each token.
    pub const fn shape(&self) -> CacheShape {
        self.shape
    }

    /// The bytes that its sequences' pages take once they are full.
    pub fn bytes(&self) -> usize {
        let pages: usize = self.sequences.values().map(|held| held.pages.len()).sum();
        pages * Self::PAGE * self.shape.bytes_per_token()
    }

    /// See [`Attention::reserve`](crate::Attention::reserve).
    pub fn reserve(&mut self, problem: &Problem) -> Result<()> {
        let words = (self.shape.layers * self.shape.heads.kv).saturating_mul(self.ends[3]);
        for sequence in &problem.sequences {
            let held = self.sequences.entry(sequence.id).or_default();
            let past = sequence.keys.count_below(sequence.past());
            Error::check_eq("the number of cached keys", held.keys.min(past), past)?;
            while held.pages.len() * Self::PAGE < sequence.keys.len() {
                held.pages.push(self.spare.pop().map_or_else(|| Pages::new(words), Ok)?);
            }
            held.keys = sequence.keys.len();
        }
        Ok(())
    }

    /// See [`Attention::truncate`](crate::Attention::truncate).
    pub fn truncate(&mut self, id: usize, keys: usize) {
        let Some(held) = self.sequences.get_mut(&id) else { return };
        held.keys = held.keys.min(keys);
        self.spare.extend(held.pages.drain(held.keys.div_ceil(Self::PAGE)..));
        self.spare.truncate(SPARE_BYTES / (Self::PAGE * self.shape.bytes_per_token()).max(1));
        if held.keys == 0 {
            self.sequences.remove(&id);
        }
    }

    /// Fails unless this layer holds, or has room reserved for, the problem's keys.
    pub fn check(&self, layer: usize, problem: &Problem) -> Result<()> {
        let (ours, theirs) = (self.shape.heads, problem.heads);
        let layers = layer.saturating_add(1);
        Error::check_eq("the cache's number of layers", self.shape.layers.min(layers), layers)?;
        Error::check_eq("the cache's number of KV heads", ours.kv, theirs.kv)?;
        Error::check_eq("the cache's key width", ours.key_dim, theirs.key_dim)?;
        Error::check_eq("the cache's value width", ours.value_dim, theirs.value_dim)?;
        problem.sequences.iter().try_for_each(|sequence| {
            let held = self.sequences.get(&sequence.id).map_or(0, |held| held.keys);
            let keys = sequence.keys.len();
            Error::check_eq("the number of cached keys", held.min(keys), keys)
        })
    }

    /// One slab, as the cache's type or as bytes.
    ///
    /// # Panics
    /// Outside the keys of a problem that has passed [`check`](Self::check).
    pub fn page<T: bytemuck::Pod>(
        &self,
        id: usize,
        layer: usize,
        head: usize,
        page: usize,
    ) -> CachePage<'_, T> {
        let page = &self.sequences[&id].pages[page];
        let [keys, values, key_scales, words] = self.ends;
        let slab = &page[(layer * self.shape.heads.kv + head) * words..][..words];
        CachePage {
            keys: cast_slice(&slab[..keys]),
            values: cast_slice(&slab[keys..values]),
            key_scales: cast_slice(&slab[values..key_scales]),
            value_scales: cast_slice(&slab[key_scales..]),
        }
    }

    /// See [`Attention::append`](crate::Attention::append).
    pub fn append(
        &mut self,
        layer: usize,
        problem: &Problem,
        k: Operand<Cpu, f32>,
        v: Operand<Cpu, f32>,
    ) -> Result<()> {
        self.check(layer, problem)?;
        problem.check_appended(&k, &v)?;
        let (shape, ends, alone) = (self.shape, self.ends, Cpu::single_threaded());
        let Heads { kv, key_dim, value_dim, .. } = shape.heads;
        for (sequence, queries, keys) in problem.placed() {
            let Some(held) = self.sequences.get_mut(&sequence.id) else { continue };
            let first_new = sequence.keys.count_below(sequence.past());
            for (number, page) in held.pages.iter_mut().enumerate().skip(first_new / Self::PAGE) {
                let new =
                    first_new.max(number * Self::PAGE)..keys.len.min((number + 1) * Self::PAGE);
                let start = layer * kv * ends[3];
                let cpu = if new.len() < PARALLEL_ROWS { &alone } else { &self.cpu };
                cpu.for_each_chunk(&mut page[start..][..kv * ends[3]], ends[3], |head, slab| {
                    let (stored, scales) = slab.split_at_mut(ends[1]);
                    let (stored_k, stored_v) = stored.split_at_mut(ends[0]);
                    let (scales_k, scales_v) = scales.split_at_mut(ends[2] - ends[1]);
                    for (from, dim, stored, scales) in
                        [(k, key_dim, stored_k, scales_k), (v, value_dim, stored_v, scales_v)]
                    {
                        for key in new.clone() {
                            let query = sequence.keys.at(key) - sequence.past();
                            let Some(token) = sequence.queries.index_of(query) else { continue };
                            let from =
                                &from.values[from.layout.offset(queries, head, token)..][..dim];
                            let stored = row_mut(cast_slice_mut(stored), key);
                            rows::narrow(
                                shape.dtype,
                                from,
                                stored,
                                row_mut(cast_slice_mut(scales), key),
                            );
                        }
                    }
                });
            }
        }
        Ok(())
    }

    /// See [`Attention::export`](crate::Attention::export).
    pub fn export<T: Storage<Accumulator = f32>>(
        &self,
        layer: usize,
        problem: &Problem,
        k: &mut [T],
        v: &mut [T],
    ) -> Result<()> {
        use headspan_tensor::Error as Device;
        self.check(layer, problem)?;
        if !T::DTYPE.is_float() {
            return Err(Error::Type { role: "exported keys and values", dtype: T::DTYPE });
        }
        let Heads { kv, key_dim, value_dim, .. } = self.shape.heads;
        Device::check_len("the exported keys", k.len(), problem.keys() * kv * key_dim)?;
        Device::check_len("the exported values", v.len(), problem.keys() * kv * value_dim)?;
        self.export_bytes(layer, problem, T::DTYPE, cast_slice_mut(k), cast_slice_mut(v));
        Ok(())
    }

    fn export_bytes(
        &self,
        layer: usize,
        problem: &Problem,
        dtype: DType,
        k: &mut [u8],
        v: &mut [u8],
    ) {
        let Heads { kv, key_dim, value_dim, .. } = self.shape.heads;
        let (k, v) = (SharedSlice::new(k), SharedSlice::new(v));
        for (sequence, _, keys) in problem.placed() {
            self.cpu.for_each(keys.len.div_ceil(Self::PAGE) * kv, |task| {
                let (number, head) = (task / kv, task % kv);
                let page = self.page::<u8>(sequence.id, layer, head, number);
                for (to, dim, stored, scales) in [
                    (&k, key_dim, page.keys, page.key_scales),
                    (&v, value_dim, page.values, page.value_scales),
                ] {
                    for key in number * Self::PAGE..keys.len.min((number + 1) * Self::PAGE) {
                        let start = ((keys.first + key) * kv + head) * dim * dtype.size();
                        // SAFETY: this row is of one key and head, which no other task has.
                        let to = unsafe { to.part(start..start + dim * dtype.size()) };
                        rows::convert(
                            self.shape.dtype,
                            row(stored, key),
                            row(scales, key),
                            dtype,
                            to,
                        );
                    }
                }
            });
        }
    }
}

/// The row of a slab's part that holds this key.
fn row<T>(part: &[T], key: usize) -> &[T] {
    let len = part.len() / HostCache::PAGE;
    &part[key % HostCache::PAGE * len..][..len]
}

fn row_mut<T>(part: &mut [T], key: usize) -> &mut [T] {
    let len = part.len() / HostCache::PAGE;
    &mut part[key % HostCache::PAGE * len..][..len]
}
