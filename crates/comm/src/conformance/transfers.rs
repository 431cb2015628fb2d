//! The checks of transfers between pairs of ranks.

use headspan_tensor::{Device, Element};

use super::{Checked, Suite};
use crate::{Comm, Transfer};

impl<D: Device, C: Comm<D>> Suite<'_, D, C> {
    /// The ranks `distance` places ahead and behind on a ring.
    fn neighbours(&self, distance: usize) -> (usize, usize) {
        let (rank, size) = (self.comm.rank(), self.comm.size());
        ((rank + distance) % size, (rank + size - distance % size) % size)
    }

    /// A shift round the ring, of messages whose length depends on the sender.
    pub(super) fn send_receive<T: Element>(&self, len: usize, distance: usize) -> Checked {
        let (comm, rank, pattern) = (self.comm, self.comm.rank(), self.pattern(None, 9));
        let case = format!("send_receive of {len} at distance {distance}");
        let (to, from) = self.neighbours(distance);
        let input = self.input::<T>(pattern, 0..len + rank)?;
        let mut output = self.poisoned::<T>(len + from)?;
        let sent = if to == rank { 0 } else { len + rank };
        self.call::<T>(&case, sent, || comm.send_receive::<T>(&input, to, &mut output, from))?;
        self.verify::<T>(&case, &output, |index, value| value == pattern.input(from, index))
    }

    /// Two messages round the ring, one to oneself and two broadcasts, around work that reads what
    /// is being sent.
    pub(super) fn overlap<T: Element>(&self, len: usize) -> Checked {
        let (comm, rank, pattern) = (self.comm, self.comm.rank(), self.pattern(None, 10));
        let case = format!("overlap of {len}");
        let ((to, from), last) = (self.neighbours(1), comm.size() - 1);
        let input = self.input::<T>(pattern, 0..2 * len + 1)?;
        let mut own = self.poisoned::<T>(len)?;
        let (mut first, mut second) = (self.poisoned::<T>(len)?, self.poisoned::<T>(len + 1)?);
        let mut from_first = self.input::<T>(pattern, 0..len)?;
        let mut from_last = self.input::<T>(pattern, 0..len)?;
        let mut transfers = [
            Transfer::Send { data: &input[0..len], to: rank },
            Transfer::Receive { data: &mut *own, from: rank },
            Transfer::Receive { data: &mut *first, from },
            Transfer::Broadcast { data: &mut *from_last, root: last },
            Transfer::Send { data: &input[0..len], to },
            match rank {
                0 => Transfer::SendToAll { data: &input[0..len] },
                _ => Transfer::Broadcast { data: &mut *from_first, root: 0 },
            },
            Transfer::Send { data: &input[len..2 * len + 1], to },
            Transfer::Receive { data: &mut *second, from },
        ];
        let roots = usize::from(rank == 0) + usize::from(rank == last);
        let sent = roots * last * len + if to == rank { 0 } else { 2 * len + 1 };
        let mut copy = self.poisoned::<T>(len)?;
        self.call::<T>(&case, sent, || {
            let copied = comm.overlap::<T, _>(&mut transfers, |poll| {
                // Polling is optional.
                (0..rank % 3).for_each(|_| poll());
                self.device.copy::<T>(&input, &mut copy, headspan_tensor::Block::run(len))
            })?;
            Ok(copied?)
        })?;
        let results = [
            (&own, rank, 0),
            (&copy, rank, 0),
            (&first, from, 0),
            (&second, from, len),
            (&from_first, 0, 0),
            (&from_last, last, 0),
        ];
        results.into_iter().try_for_each(|(buffer, sender, start)| {
            self.verify::<T>(&case, buffer, |index, value| {
                value == pattern.input(sender, start + index)
            })
        })
    }
}
