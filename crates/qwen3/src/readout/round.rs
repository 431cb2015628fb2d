//! Which tokens of a round are read out, and what each rank sends for them. Every rank works this
//! out for all ranks, so no sizes need to travel.

use std::ops::Range;

use headspan_feed::{Input, Want};
use headspan_parallel::Partition;

use crate::Config;
use crate::schedule::Piece;

/// One round of a batch.
pub(crate) struct Round<'a> {
    pub(crate) config: &'a Config,
    pub(crate) partition: &'a Partition,
    pub(crate) inputs: &'a [Input<'a>],
    /// The steps of all teams, by team.
    pub(crate) pieces: &'a [Piece],
}

/// A token that is read out.
pub(super) struct Row {
    team: usize,
    /// Its input's index, and its own in that input.
    pub(super) input: usize,
    pub(super) token: usize,
    /// Its chunk's index in its team's step, and its own in that chunk.
    pub(super) chunk: usize,
    pub(super) offset: usize,
}

/// How much a rank sends.
#[derive(Clone, Copy, Default)]
pub(super) struct PartLen {
    pub(super) values: usize,
    pub(super) columns: usize,
}

impl Round<'_> {
    pub(super) fn list_rows(&self, rows: &mut Vec<Row>) {
        rows.clear();
        for step in self.pieces.chunk_by(|a, b| a.team == b.team) {
            for (chunk, &Piece { team, input, ref tokens, .. }) in step.iter().enumerate() {
                let wanted = self.inputs[input].wanted_tokens().start.max(tokens.start)..tokens.end;
                let row = |token| Row { team, input, token, chunk, offset: token - tokens.start };
                rows.extend(wanted.map(row));
            }
        }
    }

    /// Those of `rows` that belong to a rank's team.
    pub(super) fn rows_of<'r>(&self, rows: &'r [Row], rank: usize) -> &'r [Row] {
        let (team, before) =
            (self.partition.team(rank), |team| rows.partition_point(|row| row.team < team));
        &rows[before(team)..before(team + 1)]
    }

    pub(super) fn want(&self, row: &Row) -> &Want {
        &self.inputs[row.input].want
    }

    /// The ids whose logits a rank computes for `want`. They start alike for any.
    pub(super) fn ids(&self, rank: usize, want: &Want) -> Range<usize> {
        let held = self.partition.held_rows(rank, self.config.vocabulary);
        let ids = self.partition.shared_rows(rank, held);
        match *want {
            Want::Top { below, .. } => ids.start..below.clamp(ids.start, ids.end),
            Want::Logits { .. } | Want::Chosen { .. } => ids,
            Want::Nothing | Want::Hidden { .. } => ids.start..ids.start,
        }
    }

    /// What a rank sends for some of its team's rows.
    pub(super) fn part_len(&self, rank: usize, rows: &[Row]) -> PartLen {
        let mut len = PartLen::default();
        let rows = if self.partition.is_last_stage(rank) { rows } else { &[] };
        let is_first = self.partition.head_group(rank) + self.partition.span(rank) == 0;
        for want in rows.iter().map(|row| self.want(row)) {
            let ids = self.ids(rank, want);
            len.values += match want {
                Want::Nothing => 0,
                Want::Top { k, .. } => {
                    len.columns += ids.len().min(*k);
                    ids.len().min(*k)
                }
                Want::Logits { .. } => ids.len(),
                Want::Chosen { ids: chosen, .. } => {
                    chosen.iter().filter(|&&id| ids.contains(&(id as usize))).count()
                }
                // Every head group and span has the states, and the first sends them.
                Want::Hidden { .. } if is_first => self.config.hidden,
                Want::Hidden { .. } => 0,
            };
        }
        len
    }
}
