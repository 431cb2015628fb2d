//! Cuts inputs into chunks and packs those into steps.
//!
//! Every rank works out the whole schedule, other teams' steps included, so that nobody needs to
//! be told who has results in which round.

use std::ops::Range;

use headspan_feed::Input;
use headspan_parallel::Partition;

/// One chunk of one input.
pub(crate) struct Piece {
    /// Every team takes one step in a round.
    pub(crate) round: usize,
    pub(crate) team: usize,
    pub(crate) input: usize,
    /// Indices into the input's tokens.
    pub(crate) tokens: Range<usize>,
}

#[derive(Default)]
pub(crate) struct Schedule {
    /// By round, then team, then input.
    pieces: Vec<Piece>,
    /// Each team's last round, and the tokens in it.
    loads: Vec<(usize, usize)>,
}

impl Schedule {
    /// No step gets more than `limit` tokens.
    pub(crate) fn plan(&mut self, partition: &Partition, inputs: &[Input], limit: usize) {
        let total = inputs.iter().map(|input| input.tokens.len()).sum();
        let limit = limit.min(partition.stage_tokens(total));
        self.pieces.clear();
        self.loads.clear();
        self.loads.resize(partition.shares().weights().len(), (0, 0));
        for (input, Input { sequence, tokens: all, .. }) in inputs.iter().enumerate() {
            let team = partition.team_of_sequence(*sequence);
            let (round, load) = &mut self.loads[team];
            for start in (0..all.len()).step_by(limit) {
                let tokens = start..all.len().min(start.saturating_add(limit));
                if *load + tokens.len() > limit {
                    (*round, *load) = (*round + 1, 0);
                }
                *load += tokens.len();
                self.pieces.push(Piece { round: *round, team, input, tokens });
            }
        }
        self.pieces.sort_unstable_by_key(|piece| (piece.round, piece.team, piece.input));
    }

    pub(crate) fn rounds(&self) -> usize {
        self.pieces.last().map_or(0, |piece| piece.round + 1)
    }

    /// The steps of all teams in one round.
    pub(crate) fn round(&self, round: usize) -> &[Piece] {
        let before = |round| self.pieces.partition_point(|piece| piece.round < round);
        &self.pieces[before(round)..before(round + 1)]
    }

    /// The tokens of one round, which may be past the last.
    pub(crate) fn tokens(&self, round: usize) -> usize {
        self.round(round).iter().map(|piece| piece.tokens.len()).sum()
    }

    /// One team's step in one round, which may be empty.
    pub(crate) fn step(&self, round: usize, team: usize) -> &[Piece] {
        let before =
            |team| self.pieces.partition_point(|piece| (piece.round, piece.team) < (round, team));
        &self.pieces[before(team)..before(team + 1)]
    }
}
