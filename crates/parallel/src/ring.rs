//! Passing keys and values round a ring of ranks, so that every rank's queries meet them all.
//!
//! In each turn a rank computes on the keys that it has, while it sends them on to the next rank and
//! receives those of the one before.

use headspan_attention::{Operand, Storage};
use headspan_comm::Comm;
use headspan_tensor::Device;

use crate::Result;
use crate::wire::{Mail, Parcel, Peer, Shape, scales_per_row};

pub(crate) struct Ring<D: Device, T: Storage> {
    device: D,
    /// The keys and values being computed on, and those arriving meanwhile.
    visiting: [[Parcel<D, T>; 2]; 2],
}

impl<D: Device, T: Storage> Ring<D, T> {
    pub(crate) fn new(device: &D) -> Result<Self> {
        let visiting = [Parcel::pair(device)?, Parcel::pair(device)?];
        Ok(Self { device: device.clone(), visiting })
    }

    /// Calls `visit` with each rank and its keys and values, starting with this rank's `own`.
    /// Those are dense, in the shapes that `shapes_of` gives for a rank.
    pub(crate) fn pass(
        &mut self,
        comm: &impl Comm<D>,
        own: [Operand<'_, D, T>; 2],
        shapes_of: impl Fn(usize) -> [Shape; 2],
        mut visit: impl FnMut(usize, [Operand<'_, D, T>; 2]) -> Result<()>,
    ) -> Result<()> {
        let (rank, size) = (comm.rank(), comm.size());
        let owner = |turn| (rank + size - turn) % size;
        let per_row = own.each_ref().map(scales_per_row);
        for turn in 0..size {
            let [present, arriving] = &mut self.visiting;
            let keys = if turn == 0 { own } else { present.each_ref().map(Parcel::received) };
            let mut mail = Mail::new();
            if turn + 1 < size {
                let (next, previous) = (Peer::Rank((rank + 1) % size), Peer::Rank(owner(1)));
                mail.send_pair(keys, next);
                let shapes = shapes_of(owner(turn + 1));
                mail.receive_pair(&self.device, arriving, shapes, per_row, previous)?;
            }
            mail.during(&self.device, comm, || visit(owner(turn), keys))?;
            self.visiting.swap(0, 1);
        }
        Ok(())
    }
}
