use std::cell::RefCell;
use std::rc::{Rc, Weak};

use bytemuck::NoUninit;
use headspan_attention::{DenseValues, Error, Extension, Heads, Problem, Result};
use headspan_cuda::{Cuda, CudaBuffer};
use headspan_tensor::{Device, Error as DeviceError};

use crate::arguments::{self, Address, Query, Refinements, Slab, bytes_of};
use crate::ladder::Shape;
use crate::sight;

/// Kernels count tokens, and the elements of one token, in 32 bits, and add a few such numbers.
const MOST: usize = 1 << 29;

/// A checked problem, with its lengths, positions and masks in GPU memory.
#[derive(Debug, Default)]
pub struct CudaPlan {
    pub(crate) problem: Problem,
    pub(crate) shapes: Vec<Shape>,
    pub(crate) refinements: Refinements,
    /// The cache's slab for each sequence, which is known only once a cache has room for them.
    pub(crate) slabs: RefCell<Table<Slab>>,
    /// Shared with the graphs that were recorded with this plan.
    pub(crate) reservation: Rc<RefCell<Reservation>>,
    queries: Table<Query>,
    sequences: Table<arguments::Sequence>,
    blocks: Mirror,
    dense: Mirror,
    slopes: Mirror,
}

/// What the last `reserve` found. A graph skips the cache's checks, so it is replayed only while
/// this has the key that it was recorded under.
#[derive(Debug, Default)]
pub(crate) struct Reservation {
    /// `None` once the plan's tables have changed.
    pub(crate) key: Option<u64>,
    /// One for each slab in the table, which dies when that slab is freed.
    pub(crate) slabs: Vec<Weak<()>>,
}

impl Reservation {
    /// The key, unless a slab has been freed since.
    pub(crate) fn live_key(&self) -> Option<u64> {
        self.key.filter(|_| self.slabs.iter().all(|slab| slab.strong_count() > 0))
    }
}

/// Bytes on the GPU, whose address changes only when they outgrow it.
#[derive(Debug, Default)]
struct Mirror(Option<CudaBuffer<u8>>);

impl Mirror {
    fn upload(&mut self, device: &Cuda, bytes: &[u8]) -> Result<Address> {
        let buffer = match &mut self.0 {
            Some(buffer) => buffer,
            none => none.insert(device.zeros(0)?),
        };
        device.upload::<u8>(bytes, device.scratch::<u8>(buffer, bytes.len())?)?;
        Ok(buffer.address())
    }
}

/// Entries on the host and on the GPU.
#[derive(Debug, Default)]
pub(crate) struct Table<T> {
    pub(crate) entries: Vec<T>,
    pub(crate) address: Address,
    mirror: Mirror,
}

impl<T: NoUninit> Table<T> {
    /// Leaves the table empty if it fails.
    pub(crate) fn fill(&mut self, device: &Cuda, entries: impl Iterator<Item = T>) -> Result<()> {
        self.entries.clear();
        self.entries.extend(entries);
        let address = self.mirror.upload(device, bytes_of(&self.entries));
        self.address = address.inspect_err(|_| self.entries.clear())?;
        Ok(())
    }
}

fn check_sizes(problem: &Problem) -> Result<()> {
    let Heads { query, key_dim, value_dim, .. } = problem.heads;
    let longest = problem.sequences.iter().map(|each| each.total_queries.max(each.total_keys));
    let sizes = [
        ("tokens in a sequence", longest.max().unwrap_or(0)),
        ("heads before a shard's first", problem.first_head),
        ("sequences", problem.sequences.len()),
        ("rows of results", problem.rows().max(problem.queries())),
        ("values in a token", query.max(1).saturating_mul(key_dim.max(value_dim))),
    ];
    sizes.into_iter().find(|&(_, size)| size > MOST).map_or(Ok(()), |(what, size)| {
        let reason = format!("CUDA attention takes up to {MOST} {what}, and got {size}");
        Err(Error::Device(DeviceError::Unsupported { reason }))
    })
}

impl CudaPlan {
    pub(crate) fn assign(&mut self, device: &Cuda, problem: &Problem) -> Result<()> {
        problem.validate_with(Extension::ALL)?;
        check_sizes(problem)?;
        // Should an upload fail, what is left is a plan of no work.
        self.problem.sequences.clear();
        self.shapes.clear();
        self.reservation.borrow_mut().key = None;

        let indexed = problem.sequences.iter().enumerate();
        let queries = indexed.flat_map(|(index, each)| sight::queries(&problem.mask, index, each));
        self.queries.fill(device, queries)?;
        let sequences = problem.placed().map(|(sequence, queries, keys)| arguments::Sequence {
            id: sequence.id as u64,
            first_query: queries.first as u64,
            queries: queries.len as u64,
            first_key: keys.first as u64,
            keys: keys.len as u64,
            positions: sequence.keys.pattern().map(|number| number as u64),
            diagonal: problem.mask.diagonal(sequence, 0) as i64,
        });
        self.sequences.fill(device, sequences)?;
        self.refinements = self.upload_refinements(device, problem)?;

        self.shapes.extend(problem.placed().map(|(_, queries, _)| {
            let table = self.queries.address + (queries.first * size_of::<Query>()) as Address;
            let entries = &self.queries.entries[queries.first..][..queries.len];
            let sees_keys = entries.iter().any(|query| query.sinks > 0 || query.start < query.end);
            Shape { queries: queries.len, sees_keys, sight: sight::of_prefill(entries, table) }
        }));
        self.problem.assign(problem);
        Ok(())
    }

    fn upload_refinements(&mut self, device: &Cuda, problem: &Problem) -> Result<Refinements> {
        let mut mask = Refinements { first_head: problem.first_head as u64, ..Default::default() };
        if let Some(blocks) = &problem.mask.blocks {
            mask.blocks = self.blocks.upload(device, blocks.flags())?;
            mask.block = blocks.block().min(MOST) as u64;
            mask.block_columns = blocks.shape()[1] as u64;
        }
        if let Some(dense) = &problem.mask.dense {
            let (bytes, size) = match dense.values() {
                DenseValues::Boolean(flags) => (bytes_of(flags), 1),
                DenseValues::F32(biases) => (bytes_of(biases), 4),
                DenseValues::F64(biases) => (bytes_of(biases), 8),
            };
            (mask.dense, mask.dense_bytes) = (self.dense.upload(device, bytes)?, size);
            mask.strides = dense.strides().map(|stride| stride as u64);
        }
        if let Some(slopes) = &problem.mask.alibi {
            mask.slopes = self.slopes.upload(device, bytes_of(slopes))?;
        }
        mask.softcap_bits = problem.softcap.unwrap_or(0.0).to_bits();
        Ok(mask)
    }

    /// The plan as kernels take it.
    pub(crate) fn argument(&self) -> arguments::Plan {
        let Heads { query, kv, key_dim, value_dim } = self.problem.heads;
        let [query, kv, key_dim, value_dim] = [query, kv, key_dim, value_dim].map(|n| n as i32);
        let heads = arguments::Heads { query, kv, key_dim, value_dim };
        arguments::Plan { queries: self.queries.address, sequences: self.sequences.address, heads }
    }

    /// Where a sequence's keys lie among those of the batch.
    pub(crate) fn first_key(&self, sequence: usize) -> usize {
        self.sequences.entries[sequence].first_key as usize
    }
}
