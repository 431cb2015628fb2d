//! The output layer: logits for the tokens that need them, a slice at a time, brought to rank 0.

use std::ops::Range;

use headspan_attention::Attention;
use headspan_comm::{Comm, Counts};
use headspan_ops::{Ops, top_k_order};
use headspan_parallel::{Partition, Step};
use headspan_tensor::{Block, Device, Element, Slice};

use crate::schedule::{Piece, Schedule};
use crate::{Config, Result};

/// The tokens whose logits exist at once: 19 MB for Qwen3's vocabulary.
const SLICE: usize = 32;

/// What to bring back from a feed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Readout {
    /// Nothing: only the cache is filled.
    Nothing,
    /// The logits after its last token.
    Last,
    /// The logits after each of its tokens.
    All,
    /// The largest logits after its last token. Each rank picks among its own, so little travels.
    Top {
        /// How many.
        k: usize,
        /// Only ids below this count.
        below: usize,
    },
}

/// What the model expects after one token.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Prediction<'a> {
    /// One logit for each id.
    Logits(&'a [f32]),
    /// Ids with their logits, largest first. NaN counts as largest, and of equals the lower id wins.
    Top(&'a [(u32, f32)]),
}

impl Readout {
    /// The tokens of a step that are read out, each as its piece's index and its own in the feed.
    fn wanted(self, pieces: &[Piece]) -> impl Iterator<Item = (usize, usize)> {
        pieces.iter().enumerate().flat_map(move |(index, piece)| {
            let tokens = match self {
                Self::All => piece.tokens.clone(),
                Self::Last | Self::Top { .. } if piece.ends_feed => {
                    piece.tokens.end - 1..piece.tokens.end
                }
                _ => 0..0,
            };
            tokens.map(move |token| (index, token))
        })
    }
}

/// One round's readout, as every rank sees it.
pub(crate) struct Round<'a> {
    pub(crate) config: &'a Config,
    pub(crate) partition: &'a Partition,
    pub(crate) schedule: &'a Schedule,
    pub(crate) index: usize,
    pub(crate) readout: Readout,
}

impl Round<'_> {
    fn pieces(&self, rank: usize) -> &[Piece] {
        self.schedule.step(self.index, self.partition.team(rank))
    }

    fn wanted(&self, rank: usize, slice: usize) -> impl Iterator<Item = (usize, usize)> {
        self.readout.wanted(self.pieces(rank)).skip(slice * SLICE).take(SLICE)
    }

    /// The ids whose logits a rank computes.
    fn ids(&self, rank: usize) -> Range<usize> {
        let ids = self
            .partition
            .shared_rows(rank, self.partition.held_rows(rank, self.config.vocabulary));
        match self.readout {
            Readout::Top { below, .. } => ids.start..below.clamp(ids.start, ids.end),
            _ => ids,
        }
    }

    /// The values that a rank sends for each token.
    fn width(&self, rank: usize) -> usize {
        match self.readout {
            Readout::Top { k, .. } => k.min(self.ids(rank).len()),
            _ => self.ids(rank).len(),
        }
    }
}

/// The readout's buffers, kept from step to step.
pub(crate) struct Reader<D: Device> {
    device: D,
    zeros: D::Buffer<f32>,
    states: D::Buffer<f32>,
    logits: D::Buffer<f32>,
    top_logits: D::Buffer<f32>,
    top_columns: D::Buffer<u32>,
    gathered_logits: D::Buffer<f32>,
    gathered_columns: D::Buffer<u32>,
    counts: Vec<usize>,
    host: Host,
}

/// Where rank 0 puts one token's prediction together.
#[derive(Default)]
struct Host {
    logits: Vec<f32>,
    columns: Vec<u32>,
    top: Vec<(u32, f32)>,
}

impl<D: Device> Reader<D> {
    pub(crate) fn new(device: &D, config: &Config) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            zeros: device.zeros(config.hidden)?,
            states: device.zeros(0)?,
            logits: device.zeros(0)?,
            top_logits: device.zeros(0)?,
            top_columns: device.zeros(0)?,
            gathered_logits: device.zeros(0)?,
            gathered_columns: device.zeros(0)?,
            counts: Vec::new(),
            host: Host::default(),
        })
    }

    /// `states` are this rank's final hidden states, if its team took a step in this round.
    pub(crate) fn read<O: Ops<D>, A: Attention<D>, C: Comm<D>>(
        &mut self,
        round: &Round,
        step: &Step<D, A, C>,
        (ops, output): (&mut O, &O::Weight),
        states: &D::Slice<f32>,
        deliver: &mut dyn FnMut(usize, usize, Prediction),
    ) -> Result<()> {
        let (world, rank, hidden) = (step.grid().world(), step.grid().rank(), round.config.hidden);
        let (ids, width) = (round.ids(rank), round.width(rank));
        let first_held = round.partition.held_rows(rank, round.config.vocabulary).start;
        let device = &self.device;
        for slice in 0.. {
            if (0..world.size()).all(|rank| round.wanted(rank, slice).next().is_none()) {
                break;
            }
            let _span = tracing::debug_span!("logits").entered();
            let tokens = round.wanted(rank, slice).count();
            let picked = device.scratch::<f32>(&mut self.states, tokens * hidden)?;
            for (row, (piece, token)) in round.wanted(rank, slice).enumerate() {
                let held = step.token_row(piece, token - round.pieces(rank)[piece].tokens.start);
                let from =
                    held.map_or(&*self.zeros, |row| &states[row * hidden..(row + 1) * hidden]);
                device.copy::<f32>(
                    from,
                    &mut picked[row * hidden..(row + 1) * hidden],
                    Block::run(hidden),
                )?;
            }
            step.share_tokens(picked)?;
            let mut logits = device.scratch::<f32>(&mut self.logits, tokens * ids.len())?;
            ops.linear(output, ids.start - first_held..ids.end - first_held, picked, logits)?;

            self.counts.clear();
            self.counts.extend(
                (0..world.size()).map(|rank| round.wanted(rank, slice).count() * round.width(rank)),
            );
            let mut columns = None;
            if let Readout::Top { .. } = round.readout {
                let top_logits = device.scratch::<f32>(&mut self.top_logits, tokens * width)?;
                let top_columns = device.scratch::<u32>(&mut self.top_columns, tokens * width)?;
                ops.top_k(logits, ids.len(), top_logits, top_columns)?;
                logits = top_logits;
                columns = Some(gather::<D, u32>(
                    device,
                    world,
                    top_columns,
                    &mut self.gathered_columns,
                    &self.counts,
                )?);
            }
            let logits =
                gather::<D, f32>(device, world, logits, &mut self.gathered_logits, &self.counts)?;
            if rank == 0 {
                world.wait()?;
                self.host.deliver(
                    device,
                    (round, slice),
                    &self.counts,
                    (logits, columns),
                    deliver,
                )?;
            }
        }
        Ok(())
    }
}

/// On rank 0, every rank's `part` in turn.
fn gather<'a, D: Device, T: Element>(
    device: &D,
    world: &impl Comm<D>,
    part: &'a D::Slice<T>,
    whole: &'a mut D::Buffer<T>,
    counts: &[usize],
) -> Result<&'a D::Slice<T>> {
    if world.size() == 1 {
        return Ok(part);
    }
    let whole =
        device.scratch::<T>(whole, if world.rank() == 0 { counts.iter().sum() } else { 0 })?;
    world.gather::<T>(Some(part), whole, Counts::PerRank(counts), 0)?;
    Ok(whole)
}

impl Host {
    fn deliver<D: Device>(
        &mut self,
        device: &D,
        (round, slice): (&Round, usize),
        counts: &[usize],
        (logits, columns): (&D::Slice<f32>, Option<&D::Slice<u32>>),
        deliver: &mut dyn FnMut(usize, usize, Prediction),
    ) -> Result<()> {
        let (ranks, partition) = (0..counts.len(), round.partition);
        if let Some(columns) = columns {
            // Candidates are few, so they all come down at once.
            self.logits.resize(logits.len(), 0.0);
            self.columns.resize(columns.len(), 0);
            device.download::<f32>(logits, &mut self.logits)?;
            device.download::<u32>(columns, &mut self.columns)?;
        } else {
            self.logits.resize(round.config.vocabulary, 0.0);
        }
        for team in ranks.clone().filter(|&rank| partition.team(rank) == rank) {
            for (row, (piece, token)) in round.wanted(team, slice).enumerate() {
                // Each member's ids, and where its part of this row was gathered to.
                let members = ranks.clone().scan(0, |start, rank| {
                    let at = *start + row * round.width(rank);
                    *start += counts[rank];
                    Some((rank, round.ids(rank), at..at + round.width(rank)))
                });
                let members = members.filter(|&(rank, ..)| partition.team(rank) == team);
                let prediction = if let Readout::Top { k, .. } = round.readout {
                    self.top.clear();
                    for (_, ids, place) in members {
                        self.top.extend(
                            place.map(|at| (ids.start as u32 + self.columns[at], self.logits[at])),
                        );
                    }
                    self.top.sort_unstable_by(top_k_order);
                    Prediction::Top(&self.top[..k.min(self.top.len())])
                } else {
                    for (_, ids, place) in members {
                        device.download::<f32>(&logits[place], &mut self.logits[ids])?;
                    }
                    Prediction::Logits(&self.logits)
                };
                deliver(round.pieces(team)[piece].feed, token, prediction);
            }
        }
        Ok(())
    }
}
