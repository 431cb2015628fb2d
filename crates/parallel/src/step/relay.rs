//! Handing the residual stream from each stage of a pipeline to the next.

use headspan_comm::{Comm, Transfer};
use headspan_tensor::{Device, Slice};

use crate::{Grid, Result};

impl<C> Grid<C> {
    /// Sends `output` to the next stage, and receives `input` from the one before. Either is empty
    /// if there is nothing to hand on, as at the ends, and its neighbour must know that too.
    pub fn relay<D: Device>(&self, output: &D::Slice<f32>, input: &mut D::Slice<f32>) -> Result<()>
    where
        C: Comm<D>,
    {
        let (rank, sends, receives) = (self.rank(), !output.is_empty(), !input.is_empty());
        let mut transfers = [
            Transfer::Send { data: output, to: rank + 1 },
            Transfer::Receive { data: input, from: rank.saturating_sub(1) },
        ];
        let transfers = &mut transfers[usize::from(!sends)..1 + usize::from(receives)];
        Ok(self.world().overlap::<f32, _>(transfers, |_| ())?)
    }
}
