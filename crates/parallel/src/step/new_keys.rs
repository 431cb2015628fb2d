//! Giving every span the new keys and values of a step whose tokens are dealt in turns.

use headspan_attention::{Positions, Problem, Sequence};
use headspan_comm::{Comm, Counts};
use headspan_tensor::{Block, Device, Slice};

use crate::{Grid, Result};

pub(super) struct NewKeys<D: Device> {
    device: D,
    /// The rows of each span in turn.
    by_span: D::Buffer<f32>,
    /// The rows of each chunk in turn, in the order of their positions.
    by_position: D::Buffer<f32>,
    counts: Vec<usize>,
}

impl<D: Device> NewKeys<D> {
    pub(super) fn new(device: &D) -> Result<Self> {
        let (by_span, by_position) = (device.zeros(0)?, device.zeros(0)?);
        Ok(Self { device: device.clone(), by_span, by_position, counts: Vec::new() })
    }

    /// `qkv` has this span's tokens of `problem`. Returns `[all tokens, keys | values]`.
    pub(super) fn gather(
        &mut self,
        grid: &Grid<impl Comm<D>>,
        problem: &Problem,
        qkv: &D::Slice<f32>,
    ) -> Result<&D::Slice<f32>> {
        let (device, spans, heads) = (&self.device, &grid.spans, problem.heads);
        let (queries, width) =
            (heads.query * heads.key_dim, heads.kv * (heads.key_dim + heads.value_dim));
        let taken = |span, sequence: &Sequence| {
            let tokens = sequence.past()..sequence.total_keys;
            grid.partition().positions(span, tokens).relative_to(sequence.past())
        };
        self.counts.clear();
        self.counts.extend((0..spans.size()).map(|span| {
            problem
                .sequences
                .iter()
                .map(|sequence| taken(span, sequence).len() * width)
                .sum::<usize>()
        }));
        let len = self.counts.iter().sum();
        let by_span = device.scratch::<f32>(&mut self.by_span, len)?;
        if self.counts[spans.rank()] > 0 {
            let start: usize = self.counts[..spans.rank()].iter().sum();
            let rows = problem.queries();
            let block = Block { rows, width, from_stride: queries + width, to_stride: width };
            device.copy::<f32>(&qkv[queries..qkv.len()], &mut by_span[start..len], block)?;
        }
        spans.all_gather::<f32>(None, by_span, Counts::PerRank(&self.counts))?;

        let by_position = device.scratch::<f32>(&mut self.by_position, len)?;
        let mut from = 0;
        for span in 0..spans.size() {
            let mut chunk_start = 0;
            for sequence in &problem.sequences {
                for (first, block) in blocks(taken(span, sequence), width) {
                    let to = (chunk_start + first) * width;
                    device.copy::<f32>(&by_span[from..len], &mut by_position[to..len], block)?;
                    from += block.rows * block.width;
                }
                chunk_start += sequence.total_queries;
            }
        }
        Ok(by_position)
    }
}

/// The few copies that spread dense rows of `width` out to `positions`, each with its first position.
fn blocks(positions: Positions, width: usize) -> impl Iterator<Item = (usize, Block)> {
    let [_, whole, gap, _] = positions.pattern();
    let mut runs = positions.runs().map(|(_, run)| run).peekable();
    std::iter::from_fn(move || {
        let (first, mut rows) = (runs.next()?, 1);
        while runs.next_if(|run| [first.len(), run.len()] == [whole; 2]).is_some() {
            rows += 1;
        }
        let (width, to_stride) = (first.len() * width, (first.len() + gap) * width);
        Some((first.start, Block { rows, width, from_stride: width, to_stride }))
    })
}
