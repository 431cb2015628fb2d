//! The output layer: what the inputs want back, brought to rank 0 a slice of tokens at a time.
//!
//! Each rank computes its share of the slice's logits and packs what is wanted of them, token after
//! token. Rank 0 gathers those *parts* and puts each token's output together.

mod assemble;
mod round;

use std::ops::Range;

use headspan_attention::Attention;
use headspan_comm::{Comm, Counts};
use headspan_feed::{Output, Want};
use headspan_ops::Ops;
use headspan_parallel::Step;
use headspan_tensor::{Block, Device, Element, Slice};

use self::assemble::{Assembler, Gathered};
pub(crate) use self::round::Round;
use self::round::Row;
use crate::forward::scale;
use crate::{Config, Error, Result};

/// The tokens whose logits exist at once: 19 MB for Qwen3's vocabulary.
const SLICE: usize = 32;

/// What a rank has after the layers of a round.
pub(crate) struct Finished<'a, D: Device, O: Ops<D>, A: Attention<D>, C> {
    pub(crate) step: &'a Step<D, A, C>,
    /// Its final hidden states, if its team took a step.
    pub(crate) states: &'a D::Slice<f32>,
    /// Its rows of the output layer, if the model has one.
    pub(crate) head: Option<&'a O::Weight>,
}

/// The readout's buffers, kept from step to step.
pub(crate) struct Reader<D: Device> {
    device: D,
    /// The round's tokens that are read out, by team.
    rows: Vec<Row>,
    zeros: D::Buffer<f32>,
    states: D::Buffer<f32>,
    logits: D::Buffer<f32>,
    values: Parts<D, f32>,
    /// Where each of the top logits was among its rank's.
    columns: Parts<D, u32>,
    assembler: Assembler,
}

/// This rank's part of a slice, and on rank 0 all ranks' parts.
struct Parts<D: Device, T: Element> {
    own: D::Buffer<T>,
    all: D::Buffer<T>,
    /// The length of each rank's.
    counts: Vec<usize>,
}

impl<D: Device> Reader<D> {
    pub(crate) fn new(device: &D, config: &Config) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            rows: Vec::new(),
            zeros: device.zeros(config.hidden)?,
            states: device.zeros(0)?,
            logits: device.zeros(0)?,
            values: Parts::new(device)?,
            columns: Parts::new(device)?,
            assembler: Assembler::default(),
        })
    }

    /// All ranks call this together, and rank 0 delivers.
    pub(crate) fn read<O: Ops<D>, A: Attention<D>, C: Comm<D>>(
        &mut self,
        round: &Round,
        ops: &mut O,
        finished: &Finished<D, O, A, C>,
        deliver: &mut dyn FnMut(Output),
    ) -> Result<()> {
        let (world, rank) = (finished.step.grid().world(), finished.step.grid().rank());
        let mut rows = std::mem::take(&mut self.rows);
        round.list_rows(&mut rows);
        for slice in 0.. {
            let rows_of = |rank| {
                let team = round.rows_of(&rows, rank);
                team.chunks(SLICE).nth(slice).unwrap_or_default()
            };
            if (0..world.size()).all(|rank| rows_of(rank).is_empty()) {
                break;
            }
            let _span = tracing::debug_span!("logits").entered();
            self.values.count(world.size(), |rank| round.part_len(rank, rows_of(rank)).values);
            self.columns.count(world.size(), |rank| round.part_len(rank, rows_of(rank)).columns);

            if round.partition.is_last_stage(rank) {
                self.pick_states(round, finished, rows_of(rank))?;
                let ids = self.compute_logits(round, ops, finished, rows_of(rank))?;
                self.pack(round, ops, rank, rows_of(rank), ids)?;
            }

            let columns = self.columns.gather(&self.device, world)?;
            let values = self.values.gather(&self.device, world)?;
            if rank == 0 {
                world.wait()?;
                let gathered = Gathered::<D> { device: &self.device, values, columns };
                self.assembler.deliver(round, &gathered, &rows_of, deliver)?;
            }
        }
        self.rows = rows;
        Ok(())
    }

    /// Gives every rank of the team the final hidden states of `rows`.
    fn pick_states<O: Ops<D>, A: Attention<D>, C: Comm<D>>(
        &mut self,
        round: &Round,
        Finished { step, states, .. }: &Finished<D, O, A, C>,
        rows: &[Row],
    ) -> Result<()> {
        let hidden = round.config.hidden;
        let picked = self.device.scratch::<f32>(&mut self.states, rows.len() * hidden)?;
        for (index, row) in rows.iter().enumerate() {
            let held = step.token_row(row.chunk, row.offset);
            let from = held.map_or(&*self.zeros, |held| &states[line(held, hidden)]);
            self.device.copy::<f32>(from, &mut picked[line(index, hidden)], Block::run(hidden))?;
        }
        Ok(step.share_tokens(picked)?)
    }

    /// One product serves all `rows`. Returns the ids that it covers.
    fn compute_logits<O: Ops<D>, A: Attention<D>, C: Comm<D>>(
        &mut self,
        round: &Round,
        ops: &mut O,
        Finished { step, head, .. }: &Finished<D, O, A, C>,
        rows: &[Row],
    ) -> Result<Range<usize>> {
        let (rank, Config { hidden, vocabulary, .. }) = (step.grid().rank(), round.config);
        let wanted = rows.iter().map(|row| round.ids(rank, round.want(row)));
        let ids = wanted.max_by_key(Range::len).unwrap_or_default();
        if !ids.is_empty() {
            let first = round.partition.held_rows(rank, *vocabulary).start;
            let logits = self.device.scratch::<f32>(&mut self.logits, rows.len() * ids.len())?;
            let (head, states) =
                (head.ok_or(Error::NoOutputLayer)?, &self.states[0..rows.len() * hidden]);
            ops.linear(head, ids.start - first..ids.end - first, states, logits)?;
            scale::<D>(ops, logits, round.config.multipliers.logits)?;
        }
        Ok(ids)
    }

    /// Writes this rank's part, from its logits for `ids`.
    fn pack<O: Ops<D>>(
        &mut self,
        round: &Round,
        ops: &mut O,
        rank: usize,
        rows: &[Row],
        ids: Range<usize>,
    ) -> Result<()> {
        let (device, hidden) = (&self.device, round.config.hidden);
        let mut values = device.scratch::<f32>(&mut self.values.own, self.values.counts[rank])?;
        let mut columns =
            device.scratch::<u32>(&mut self.columns.own, self.columns.counts[rank])?;
        // Neighbours that want the same of whole rows of logits take one call together.
        let alike = |a: &Row, b: &Row| {
            round.want(a) == round.want(b) && round.ids(rank, round.want(a)) == ids
        };
        let mut first = 0;
        for run in rows.chunk_by(alike) {
            let (want, len) = (round.want(&run[0]), round.part_len(rank, run));
            let (own_values, own_columns);
            (own_values, values) = values.split_at_mut(len.values);
            (own_columns, columns) = columns.split_at_mut(len.columns);
            let (row, width) = (first, round.ids(rank, want).len());
            first += run.len();
            if len.values == 0 {
                continue;
            }
            let logits = || &self.logits[row * ids.len()..row * ids.len() + run.len() * width];
            match want {
                Want::Nothing => {}
                Want::Top { .. } => ops.top_k(logits(), width, own_values, own_columns)?,
                Want::Logits { .. } => {
                    device.copy::<f32>(logits(), own_values, Block::run(len.values))?;
                }
                Want::Chosen { ids: chosen, .. } => {
                    let to_stride = len.values / run.len();
                    let column = Block { rows: run.len(), width: 1, from_stride: width, to_stride };
                    let held = chosen.iter().map(|&id| id as usize).filter(|id| ids.contains(id));
                    for (place, id) in held.enumerate() {
                        let from = &logits()[id - ids.start..run.len() * width];
                        device.copy::<f32>(from, &mut own_values[place..len.values], column)?;
                    }
                }
                Want::Hidden { .. } => {
                    let states = &self.states[row * hidden..first * hidden];
                    device.copy::<f32>(states, own_values, Block::run(len.values))?;
                }
            }
        }
        Ok(())
    }
}

impl<D: Device, T: Element> Parts<D, T> {
    fn new(device: &D) -> Result<Self> {
        Ok(Self { own: device.zeros(0)?, all: device.zeros(0)?, counts: Vec::new() })
    }

    fn count(&mut self, ranks: usize, len_of: impl Fn(usize) -> usize) {
        self.counts.clear();
        self.counts.extend((0..ranks).map(len_of));
    }

    /// On rank 0, every rank's part in turn.
    fn gather(&mut self, device: &D, world: &impl Comm<D>) -> Result<&D::Slice<T>> {
        let (own, total) = (&self.own[0..self.counts[world.rank()]], self.counts.iter().sum());
        if world.size() == 1 || total == 0 {
            return Ok(own);
        }
        let all = device.scratch::<T>(&mut self.all, if world.rank() == 0 { total } else { 0 })?;
        world.gather::<T>(Some(own), all, Counts::PerRank(&self.counts), 0)?;
        Ok(all)
    }
}

/// Where one row of a dense matrix lies.
const fn line(row: usize, width: usize) -> Range<usize> {
    row * width..(row + 1) * width
}
