//! Rank 0 puts each token's output together from the ranks' parts.

use std::slice;

use headspan_feed::{Candidate, Output, Values, Want};
use headspan_ops::top_k_order;
use headspan_tensor::{Device, Slice};

use super::round::{PartLen, Round, Row};
use crate::Result;

/// The parts of all ranks, in rank order.
pub(super) struct Gathered<'a, D: Device> {
    pub(super) device: &'a D,
    pub(super) values: &'a D::Slice<f32>,
    pub(super) columns: &'a D::Slice<u32>,
}

#[derive(Default)]
pub(super) struct Assembler {
    /// The parts, on the host.
    values: Vec<f32>,
    columns: Vec<u32>,
    /// How far each rank's part has been read.
    cursors: Vec<PartLen>,
    /// One token's output.
    joined: Vec<f32>,
    top: Vec<Candidate>,
}

impl Assembler {
    /// `rows_of` gives the rows for which a rank has sent its part.
    pub(super) fn deliver<'r, D: Device>(
        &mut self,
        round: &Round,
        gathered: &Gathered<D>,
        rows_of: &dyn Fn(usize) -> &'r [Row],
        deliver: &mut dyn FnMut(Output),
    ) -> Result<()> {
        let Gathered { device, values, columns } = *gathered;
        self.values.resize(values.len(), 0.0);
        self.columns.resize(columns.len(), 0);
        device.download::<f32>(values, &mut self.values)?;
        device.download::<u32>(columns, &mut self.columns)?;

        let (partition, mut start) = (round.partition, PartLen::default());
        let ranks = 0..partition.shares().weights().len();
        self.cursors.clear();
        for rank in ranks.clone() {
            self.cursors.push(start);
            let len = round.part_len(rank, rows_of(rank));
            start.values += len.values;
            start.columns += len.columns;
        }
        for team in ranks.clone().filter(|&rank| partition.team(rank) == rank) {
            for row in rows_of(team) {
                let members = ranks
                    .clone()
                    .filter(|&rank| partition.team(rank) == team && partition.is_last_stage(rank));
                if let Some(values) = self.join(round, row, members) {
                    deliver(Output::new(row.input, row.token, values));
                }
            }
        }
        Ok(())
    }

    /// Takes the next row from the part of each of a team's `members`.
    fn join(
        &mut self,
        round: &Round,
        row: &Row,
        members: impl Iterator<Item = usize>,
    ) -> Option<Values<'_>> {
        let want = round.want(row);
        let parts = members.map(|rank| {
            let (at, len) = (&mut self.cursors[rank], round.part_len(rank, slice::from_ref(row)));
            let values = &self.values[at.values..][..len.values];
            let columns = &self.columns[at.columns..][..len.columns];
            at.values += len.values;
            at.columns += len.columns;
            (round.ids(rank, want), values, columns)
        });
        Some(match want {
            Want::Nothing => return None,
            Want::Top { k, .. } => {
                self.top.clear();
                for (ids, logits, columns) in parts {
                    let id = |column| ids.start as u32 + column;
                    let best = columns.iter().zip(logits);
                    self.top.extend(best.map(|(&at, &logit)| Candidate { id: id(at), logit }));
                }
                self.top.sort_unstable_by(|a, b| top_k_order(&(a.id, a.logit), &(b.id, b.logit)));
                self.top.truncate(*k);
                Values::Top(self.top.as_slice().into())
            }
            Want::Logits { .. } => {
                self.joined.resize(round.config.vocabulary, 0.0);
                parts.for_each(|(ids, logits, _)| self.joined[ids].copy_from_slice(logits));
                Values::Logits(self.joined.as_slice().into())
            }
            Want::Chosen { ids: chosen, .. } => {
                self.joined.resize(chosen.len(), 0.0);
                for (ids, logits, _) in parts {
                    let places = self.joined.iter_mut().zip(chosen);
                    let held = places.filter(|&(_, &id)| ids.contains(&(id as usize)));
                    held.zip(logits).for_each(|((place, _), &logit)| *place = logit);
                }
                Values::Chosen(self.joined.as_slice().into())
            }
            Want::Hidden { .. } => {
                self.joined.clear();
                parts.for_each(|(_, state, _)| self.joined.extend(state));
                Values::Hidden(self.joined.as_slice().into())
            }
        })
    }
}
