//! Where ranks that are threads of one process meet before they launch a call.
//!
//! NCCL maps the GPUs of a process into each other. Allocating or freeing on one may then wait for
//! the work of all, and hold up the process's other launches meanwhile. If that work is a call that
//! only some of its ranks have launched, nothing moves again. So those ranks launch together: none
//! starts before all have come, and none goes on before all have launched.
//!
//! A barrier cannot do that, since a transfer involves only the ranks that it names. Instead each
//! rank counts its messages with each peer, and a *party* is all the ranks that a call waits for,
//! directly or through theirs.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use crate::library::UniqueId;
use crate::watchdog::lock;

/// The ranks of one communicator that live in this process.
type Members = BTreeMap<usize, Member>;

static MEETINGS: Mutex<Vec<(UniqueId, Weak<Mutex<Members>>)>> = Mutex::new(Vec::new());

struct Member {
    /// For each peer, the messages of all calls so far, with those of one that waits to start.
    announced: Vec<u64>,
    /// The same, of the calls that were let start.
    started: Vec<u64>,
    /// While it launches: the rank that formed its party.
    party: Option<usize>,
}

impl Member {
    fn waits_for(&self, peer: usize) -> bool {
        self.announced[peer] > self.started[peer]
    }
}

/// A rank's place among the ranks of its communicator and its process.
pub(crate) struct Seat {
    members: Arc<Mutex<Members>>,
    rank: usize,
}

impl Seat {
    /// Comes before NCCL's start, so that once that is over all members are known.
    pub(crate) fn take(id: UniqueId, rank: usize, size: usize) -> Self {
        let mut meetings = lock(&MEETINGS);
        meetings.retain(|(_, members)| members.strong_count() > 0);
        let known = meetings.iter().find(|(other, _)| *other == id);
        let members = known.and_then(|(_, members)| members.upgrade()).unwrap_or_else(|| {
            let members = Arc::default();
            meetings.push((id, Arc::downgrade(&members)));
            members
        });
        let member = Member { announced: vec![0; size], started: vec![0; size], party: None };
        lock(&members).insert(rank, member);
        Self { members, rank }
    }

    /// Tells the others of a call's messages. Each has one peer, or is a collective's.
    pub(crate) fn announce(&self, messages: impl Iterator<Item = Option<usize>>) {
        self.with_own(|own| {
            for peer in messages {
                let peers = peer.map_or(0..own.announced.len(), |peer| peer..peer + 1);
                own.announced[peers].iter_mut().for_each(|count| *count += 1);
            }
        });
    }

    /// Whether the announced call may start. If so, the calls of its whole party may.
    pub(crate) fn may_start(&self) -> bool {
        let mut members = lock(&self.members);
        if members[&self.rank].announced == members[&self.rank].started {
            return true;
        }
        let (mut party, mut is_closed, mut next) = (vec![self.rank], true, 0);
        while let Some(&rank) = party.get(next) {
            let member = &members[&rank];
            for (&peer, other) in members.iter().filter(|(peer, _)| member.waits_for(**peer)) {
                is_closed &= other.announced[rank] == member.announced[peer];
                if other.started[rank] >= member.announced[peer] {
                    continue;
                } else if !other.waits_for(rank) {
                    return false;
                } else if !party.contains(&peer) {
                    party.push(peer);
                }
            }
            next += 1;
        }
        for (_, member) in members.iter_mut().filter(|(rank, _)| party.contains(rank)) {
            member.started.clone_from(&member.announced);
            // Where one call matches several, a launch may need a peer to go on to its next.
            member.party = is_closed.then_some(self.rank);
        }
        true
    }

    /// Notes that this rank's launch is over. Gives the party to wait for, if there is one.
    pub(crate) fn launched(&self) -> Option<usize> {
        self.with_own(|own| own.party.take())?
    }

    /// Whether no rank of `party` is still launching.
    pub(crate) fn has_launched(&self, party: usize) -> bool {
        lock(&self.members).values().all(|member| member.party != Some(party))
    }

    fn with_own<R>(&self, work: impl FnOnce(&mut Member) -> R) -> Option<R> {
        lock(&self.members).get_mut(&self.rank).map(work)
    }
}

#[cfg(test)]
mod tests {
    use super::{Seat, UniqueId};

    /// Those `ranks` of a communicator of five.
    fn seats<const N: usize>(id: u8, ranks: [usize; N]) -> [Seat; N] {
        ranks.map(|rank| Seat::take(UniqueId([id; 128]), rank, 5))
    }

    #[test]
    fn a_ring_starts_only_when_its_farthest_rank_has_come() {
        let ring = seats(1, [0, 1, 2, 3, 4]);
        for (rank, seat) in ring.iter().enumerate() {
            assert!(ring[..rank].iter().all(|earlier| !earlier.may_start()));
            seat.announce([Some((rank + 1) % 5), Some((rank + 4) % 5)].into_iter());
        }
        assert!(ring.iter().all(Seat::may_start));
        let party = ring[0].launched().unwrap();
        for seat in &ring[1..] {
            assert!(!ring[0].has_launched(party));
            seat.launched();
        }
        assert!(ring[0].has_launched(party));
    }

    #[test]
    fn a_call_waits_neither_for_bystanders_nor_for_other_processes() {
        let [first, second, bystander] = seats(2, [0, 1, 2]);
        first.announce([Some(1), Some(4)].into_iter());
        second.announce([Some(0)].into_iter());
        assert!(first.may_start() && second.may_start());
        first.announce([None].into_iter());
        second.announce([None].into_iter());
        assert!(!first.may_start());
        bystander.announce([None].into_iter());
        assert!(first.may_start());
    }

    #[test]
    fn one_call_may_match_two() {
        let [once, twice] = seats(3, [0, 1]);
        once.announce([Some(1), Some(1)].into_iter());
        for _ in 0..2 {
            twice.announce([Some(0)].into_iter());
            assert!(twice.may_start() && once.may_start());
            assert!(twice.launched().is_none_or(|party| twice.has_launched(party)));
        }
    }
}
