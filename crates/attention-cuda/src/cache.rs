use std::collections::HashMap;
use std::rc::Rc;

use headspan_attention::{CacheShape, Error, Layout, Problem, Result};
use headspan_cuda::{Cuda, CudaBuffer};
use headspan_tensor::{Block, DType, Device, Error as DeviceError};

use crate::CudaPlan;
use crate::arguments::{Operand, Slab, Source};

/// A sequence's room is a multiple of this many tokens. Each growth costs a copy, so it also adds
/// half of what there was.
const GRAIN: usize = 512;

/// A KV cache in GPU memory. A sequence's keys lie in one allocation, as TMA needs, and so do its
/// values. Both move when they grow.
#[derive(Debug)]
pub struct CudaCache {
    device: Cuda,
    shape: CacheShape,
    sequences: HashMap<usize, Held>,
}

#[derive(Debug)]
struct Held {
    keys: usize,
    capacity: usize,
    /// Keys and values, each as `[layers, capacity, KV heads, width]`.
    parts: [CudaBuffer<u8>; 2],
    /// Dropped with the parts, which is how plans learn that they are gone.
    life: Rc<()>,
}

impl CudaCache {
    pub(crate) fn new(device: Cuda, shape: CacheShape) -> Result<Self> {
        if !matches!(shape.dtype, DType::F32 | DType::F16 | DType::Bf16) {
            return Err(Error::Type { role: "a KV cache on CUDA", dtype: shape.dtype });
        }
        Ok(Self { device, shape, sequences: HashMap::new() })
    }

    /// What it holds for each token.
    pub const fn shape(&self) -> CacheShape {
        self.shape
    }

    /// The GPU memory that it takes.
    pub fn bytes(&self) -> usize {
        self.sequences.values().map(|held| held.capacity * self.shape.bytes_per_token()).sum()
    }

    pub(crate) fn reserve(&mut self, problem: &Problem) -> Result<()> {
        for sequence in &problem.sequences {
            let (id, keys) = (sequence.id, sequence.keys.len());
            let past = sequence.keys.count_below(sequence.past());
            Error::check_eq("the number of cached keys", self.held(id).min(past), past)?;
            match self.sequences.get_mut(&id) {
                Some(held) if held.capacity >= keys => held.keys = keys,
                held => {
                    let roomy = keys.max(held.map_or(0, |held| held.capacity + held.capacity / 2));
                    let grown = match self.moved(id, keys, roomy) {
                        Err(DeviceError::OutOfMemory { .. }) => self.moved(id, keys, keys),
                        grown => grown,
                    };
                    self.sequences.insert(id, grown?);
                }
            }
        }
        Ok(())
    }

    /// A copy of a sequence, with room for at least `room` tokens, that will hold `keys`.
    fn moved(&self, id: usize, keys: usize, room: usize) -> Result<Held, DeviceError> {
        let CacheShape { layers, heads, dtype } = self.shape;
        let (old, capacity) = (self.sequences.get(&id), room.next_multiple_of(GRAIN));
        let part = |index: usize, width: usize| {
            let token = heads.kv.saturating_mul(width).saturating_mul(dtype.size());
            let to_stride = capacity.saturating_mul(token);
            let mut part = self.device.zeros::<u8>(layers.saturating_mul(to_stride))?;
            if let Some(old) = old {
                let (width, from_stride) = (old.keys * token, old.capacity * token);
                let block = Block { rows: layers, width, from_stride, to_stride };
                self.device.copy::<u8>(&old.parts[index], &mut part, block)?;
            }
            // SAFETY: kernels get a slab only from `layer`, which stops a step's replays once the
            // plan names a freed one. A prefill takes its address too, but has it in the plan's key.
            Ok::<_, DeviceError>(unsafe { part.outside_graphs() })
        };
        let parts = [part(0, heads.key_dim)?, part(1, heads.value_dim)?];
        Ok(Held { keys, capacity, parts, life: Rc::new(()) })
    }

    pub(crate) fn truncate(&mut self, id: usize, keys: usize) {
        if keys == 0 {
            self.sequences.remove(&id);
        } else if let Some(held) = self.sequences.get_mut(&id) {
            held.keys = held.keys.min(keys);
        }
    }

    fn held(&self, id: usize) -> usize {
        self.sequences.get(&id).map_or(0, |held| held.keys)
    }

    /// Notes that the plan, which has just been bound, may be replayed under `key`.
    pub(crate) fn vouch(&self, plan: &CudaPlan, key: u64) {
        let held = plan.problem.sequences.iter().filter_map(|each| self.sequences.get(&each.id));
        let mut reservation = plan.reservation.borrow_mut();
        reservation.key = Some(key);
        reservation.slabs.clear();
        reservation.slabs.extend(held.map(|held| Rc::downgrade(&held.life)));
    }

    /// One layer as kernels on `device` take it. Fails unless it holds, or has room for, the plan's
    /// keys.
    pub(crate) fn layer(&self, device: &Cuda, layer: usize, plan: &CudaPlan) -> Result<Source> {
        let layers = layer.saturating_add(1);
        Error::check_eq("the cache's number of layers", self.shape.layers.min(layers), layers)?;
        let source = self.bind(plan)?;
        let (reservation, key) = (Rc::clone(&plan.reservation), plan.reservation.borrow().key);
        device.replay_only_while(move || key.is_some() && reservation.borrow().live_key() == key);
        Ok(Source { layer: layer as u64, ..source })
    }

    /// Tells the plan where its sequences lie, unless it knows, and returns the first layer.
    pub(crate) fn bind(&self, plan: &CudaPlan) -> Result<Source> {
        let (ours, theirs) = (self.shape.heads, plan.problem.heads);
        Error::check_eq("the cache's number of KV heads", ours.kv, theirs.kv)?;
        Error::check_eq("the cache's key width", ours.key_dim, theirs.key_dim)?;
        Error::check_eq("the cache's value width", ours.value_dim, theirs.value_dim)?;
        for sequence in &plan.problem.sequences {
            let keys = sequence.keys.len();
            Error::check_eq("the number of cached keys", self.held(sequence.id).min(keys), keys)?;
        }
        let slabs = plan.problem.sequences.iter().map(|sequence| {
            self.sequences.get(&sequence.id).map_or_else(Slab::default, |held| Slab {
                keys: held.parts[0].address(),
                values: held.parts[1].address(),
                capacity: held.capacity as u64,
            })
        });
        let mut table = plan.slabs.borrow_mut();
        if !slabs.clone().eq(table.entries.iter().copied()) {
            plan.reservation.borrow_mut().key = None;
            table.fill(&self.device, slabs)?;
        }
        let [k, v] = [ours.key_dim, ours.value_dim]
            .map(|width| Operand::new(0, Layout::packed(ours.kv, width)));
        Ok(Source { k, v, slabs: table.address, layer: 0 })
    }
}
