//! The KV cache of the kernels that run on the host.

mod export;
mod pool;
mod rows;

use std::collections::HashMap;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use headspan_tensor::{Cpu, DType};

use self::pool::{Page, Pool};
use crate::{CacheShape, Error, Heads, Operand, Problem, Result, Sequence};

/// Fewer rows than this are appended faster than another thread could be told about them.
const PARALLEL_ROWS: usize = 8;

/// A KV cache in host memory, for any [`Attention<Cpu>`](crate::Attention) to use as its own.
///
/// A sequence grows by *pages* of [`PAGE`](Self::PAGE) tokens, so nothing is ever moved. A page is
/// one *slab* per layer and head: its keys, then its values, then the scales of each if it has any.
/// A [fork](Self::fork) shares pages, and whoever writes to a shared one first gets a copy.
#[derive(Debug)]
pub struct HostCache {
    cpu: Cpu,
    shape: CacheShape,
    /// Where each part of a slab ends, in words.
    ends: [usize; 4],
    sequences: HashMap<usize, Held>,
    pool: Pool,
}

#[derive(Debug, Default)]
struct Held {
    /// The keys that there is room for.
    keys: usize,
    /// For each layer, how many of them have been appended.
    stored: Vec<usize>,
    pages: Vec<Page>,
}

impl Held {
    fn forget_from(&mut self, key: usize) {
        self.stored.iter_mut().for_each(|stored| *stored = key.min(*stored));
    }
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
        let pool = Pool::new(shape.layers.saturating_mul(shape.heads.kv).saturating_mul(ends[3]));
        Ok(Self { cpu, shape, ends, sequences: HashMap::new(), pool })
    }

    /// What it holds for each token.
    pub const fn shape(&self) -> CacheShape {
        self.shape
    }

    /// The bytes that its sequences' pages take once they are full. A shared page counts once.
    pub fn bytes(&self) -> usize {
        self.pool.in_use() * Self::PAGE * self.shape.bytes_per_token()
    }

    /// See [`Attention::reserve`](crate::Attention::reserve).
    pub fn reserve(&mut self, problem: &Problem) -> Result<()> {
        for sequence in &problem.sequences {
            let (held, new) = (self.sequences.entry(sequence.id).or_default(), new_keys(sequence));
            Error::check_eq("the number of cached keys", held.keys.min(new.start), new.start)?;
            while held.pages.len() * Self::PAGE < new.end {
                held.pages.push(self.pool.take()?);
            }
            // Copying now keeps a lack of memory out of the step itself.
            for page in &mut held.pages[pages_of(&new)] {
                self.pool.writable(page)?;
            }
            held.keys = new.end;
            held.stored.resize(self.shape.layers, 0);
            held.forget_from(new.start);
        }
        Ok(())
    }

    /// See [`Attention::truncate`](crate::Attention::truncate).
    pub fn truncate(&mut self, id: usize, keys: usize) {
        let Some(held) = self.sequences.get_mut(&id) else { return };
        held.keys = held.keys.min(keys);
        held.forget_from(keys);
        held.pages.drain(held.keys.div_ceil(Self::PAGE)..).for_each(|page| self.pool.release(page));
        if held.keys == 0 {
            self.sequences.remove(&id);
        }
    }

    /// See [`Attention::fork`](crate::Attention::fork). It shares the keys that every layer holds.
    pub fn fork(&mut self, from: usize, to: usize, keys: usize) -> usize {
        let shared = self.sequences.get(&from).map_or_else(Held::default, |held| {
            let keys =
                held.stored.iter().fold(held.keys.min(keys), |keys, &stored| keys.min(stored));
            let pages = held.pages[..keys.div_ceil(Self::PAGE)].to_vec();
            Held { keys, stored: vec![keys; self.shape.layers], pages }
        });
        let keys = shared.keys;
        self.truncate(to, 0);
        if keys > 0 {
            self.sequences.insert(to, shared);
        }
        keys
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

    /// Fails unless the problem's keys have all been appended to this layer.
    pub fn check_stored(&self, layer: usize, problem: &Problem) -> Result<()> {
        self.check(layer, problem)?;
        problem.sequences.iter().try_for_each(|sequence| {
            let stored = self.sequences.get(&sequence.id).and_then(|held| held.stored.get(layer));
            let (stored, keys) = (stored.copied().unwrap_or(0), sequence.keys.len());
            Error::check_eq("the number of keys appended to this layer", stored.min(keys), keys)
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
        for (sequence, queries, _) in problem.placed() {
            let Some(held) = self.sequences.get_mut(&sequence.id) else { continue };
            let all_new = new_keys(sequence);
            for number in pages_of(&all_new) {
                let page = self.pool.writable(&mut held.pages[number])?;
                let new = all_new.start.max(number * Self::PAGE)
                    ..all_new.end.min((number + 1) * Self::PAGE);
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
            // Keys that follow a hole do not count.
            if let Some(stored) = held.stored.get_mut(layer).filter(|end| **end >= all_new.start) {
                *stored = all_new.end.max(*stored);
            }
        }
        Ok(())
    }
}

/// The indices of the keys that a step adds.
fn new_keys(sequence: &Sequence) -> Range<usize> {
    sequence.keys.count_below(sequence.past())..sequence.keys.len()
}

fn pages_of(keys: &Range<usize>) -> Range<usize> {
    if keys.is_empty() {
        return 0..0;
    }
    keys.start / HostCache::PAGE..keys.end.div_ceil(HostCache::PAGE)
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
