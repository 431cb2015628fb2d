//! Transfers between pairs of ranks.
//!
//! A sender lends its data by putting a *letter* in the receiver's mailbox. The receiver copies the
//! data when it next polls and then signs for it, and the sender stays in its call until all of its
//! letters are signed for.

use std::cell::RefCell;
use std::sync::atomic::Ordering::SeqCst;

use headspan_comm::Result;
use headspan_comm::transport::Call;

use crate::end::ShmComm;
use crate::mailbox::Letter;
use crate::sync::lock;

impl ShmComm {
    /// Runs `start`, which sends and expects letters, then `work`, and completes the transfers.
    pub(crate) fn transfer<R>(
        &self,
        call: &Call,
        start: impl FnOnce(),
        work: impl FnOnce(&dyn Fn()) -> R,
    ) -> Result<R> {
        let operation = call.name();
        self.lending(operation, || {
            start();
            self.collect(operation)?;
            let polled = RefCell::new(Ok(()));
            let poll = || {
                let mut polled = polled.borrow_mut();
                if polled.is_ok() && self.has_mail() {
                    *polled = self.collect(operation);
                }
            };
            let result = call.outside(|| work(&poll));
            polled.into_inner()?;
            self.complete(operation).map(|()| result)
        })
    }

    /// Lends the letter's data to its peer, until the enclosing [`transfer`](Self::transfer) ends.
    pub(crate) fn send(&self, letter: Letter) {
        let receiver = &self.group.seats[letter.peer];
        self.desk.borrow_mut().sent[letter.peer] += 1;
        let mut letters = lock(&receiver.mailbox.0.letters);
        letters.push(Letter { peer: self.member.rank(), ..letter });
        receiver.mailbox.0.delivered.fetch_add(1, SeqCst);
        drop(letters);
        receiver.changed.0.raise();
    }

    /// Has the letter's data filled by its peer, before the enclosing transfer ends.
    pub(crate) fn expect(&self, letter: Letter) {
        self.desk.borrow_mut().awaited.push(letter);
    }

    fn has_mail(&self) -> bool {
        self.seat().mailbox.0.delivered.load(SeqCst) != self.desk.borrow().collected
    }

    /// Copies every letter that has come and is awaited.
    fn collect(&self, operation: &'static str) -> Result<()> {
        let (seat, desk) = (self.seat(), &mut *self.desk.borrow_mut());
        if seat.mailbox.0.delivered.load(SeqCst) != desk.collected {
            let mut letters = lock(&seat.mailbox.0.letters);
            desk.collected += letters.len() as u64;
            desk.arrived.append(&mut letters);
        }
        let mut index = 0;
        while let Some(&receive) = desk.awaited.get(index) {
            let matches = |letter: &Letter| {
                (letter.peer, letter.is_broadcast) == (receive.peer, receive.is_broadcast)
            };
            let Some(position) = desk.arrived.iter().position(matches) else {
                index += 1;
                continue;
            };
            desk.awaited.remove(index);
            let letter = desk.arrived.remove(position);
            if (letter.dtype, letter.data.len()) != (receive.dtype, receive.data.len()) {
                let (call, peer_call) = (receive.describe("receive"), letter.describe("send it"));
                return Err(self.mismatch(call, letter.peer, peer_call));
            }
            // SAFETY: the sender lends its data until it is signed for, and only reads it. The
            // destination is borrowed mutably by a transfer that has neither ended nor failed.
            let copy = || unsafe { receive.data.copy_from(letter.data) };
            seat.borrow(&self.group.job, operation, copy)?;
            let sender = &self.group.seats[letter.peer];
            sender.mailbox.0.signed[self.member.rank()].fetch_add(1, SeqCst);
            sender.changed.0.raise();
        }
        Ok(())
    }

    fn complete(&self, operation: &'static str) -> Result<()> {
        let (signal, signed) = (&self.seat().changed.0, &self.seat().mailbox.0.signed);
        loop {
            self.collect(operation)?;
            let Some(sender) = self.desk.borrow().awaited.first().map(|letter| letter.peer) else {
                break;
            };
            self.wait_for(operation, sender, signal, || self.has_mail())?;
        }
        for (receiver, &sent) in self.desk.borrow().sent.iter().enumerate() {
            self.wait_for(operation, receiver, signal, || signed[receiver].load(SeqCst) == sent)?;
        }
        Ok(())
    }
}
