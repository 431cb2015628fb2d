//! Heartbeats between the ranks' watchdogs.
//!
//! They cannot travel through MPI: a rank that waits is inside a blocking call, and only its own
//! thread may call MPI at all. So they are UDP datagrams. At each tick every rank tells rank 0 what
//! it is doing, and rank 0 answers with how long the job has been stalled.
//!
//! A job is *stalled* while no rank works, or while one rank neither works nor waits. Where no
//! datagram gets through, every rank takes the job for stalled, which leaves the plain deadline.

mod wire;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::iter::Cycle;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::time::{Duration, Instant};

use headspan_comm::transport::Activity;

pub(crate) use self::wire::Invitation;
use self::wire::{Key, Message};

/// A longer gap between two beats means that this process was suspended, which does not count.
const LONGEST_GAP: Duration = Duration::from_millis(300);
/// A rank greets each of rank 0's addresses in turn, this many times at most, until one answers.
const GREETINGS: usize = 50;
/// In a larger job the ranks take turns, since a socket holds only a few hundred datagrams.
const REPORTS_PER_TICK: usize = 100;
/// A datagram may be lost, and a rank that left without a word would count as silent.
const FAREWELLS: usize = 3;

pub(crate) struct Heartbeat {
    socket: UdpSocket,
    key: Key,
    role: Role,
    /// The time for which this process has run since the start, and when that was read.
    clock: Duration,
    read_at: Instant,
    /// On that clock, since when the job has been stalled.
    stalled_since: Duration,
    suspect: Option<usize>,
}

enum Role {
    /// Rank 0, with what it knows of each rank that reports, and when one last worked.
    Root {
        peers: Vec<Option<Peer>>,
        worked: Duration,
    },
    Member(Member),
}

/// Silence counts only from a side that knows the other's address, and so could take leave.
struct Member {
    rank: usize,
    /// The addresses still to greet.
    candidates: Vec<SocketAddr>,
    /// The one that answered.
    contact: Option<SocketAddr>,
    /// Rank 0, once it sends verdicts.
    root: Option<Peer>,
    /// The rank speaks at the beats for which this gives zero.
    turns: Cycle<Range<usize>>,
}

#[derive(Clone, Copy)]
struct Peer {
    address: SocketAddr,
    /// When its last datagram came.
    heard: Duration,
    /// When it last worked or waited.
    active: Duration,
}

/// What a rank knows of the job after a beat.
#[derive(Clone, Copy)]
pub(crate) struct News {
    /// For how long the job has been stalled.
    pub(crate) stalled: Duration,
    /// The rank that is to blame, if one stands out.
    pub(crate) suspect: Option<usize>,
    /// The rank that has been silent for longest, and for how long.
    pub(crate) silent: Option<(usize, Duration)>,
}

impl Heartbeat {
    /// Rank 0's end, and what the others need to find it.
    pub(crate) fn host(ranks: usize, is_one_node: bool) -> io::Result<(Self, Invitation)> {
        let key = [0, 1].map(|half| RandomState::new().hash_one(half));
        let role = Role::Root { peers: vec![None; ranks], worked: Duration::ZERO };
        let root = Self::new(key, role, is_one_node)?;
        let addresses = if is_one_node { Vec::new() } else { own_addresses() };
        let port = root.socket.local_addr()?.port();
        Ok((root, Invitation { key, port, addresses }))
    }

    /// The end of another rank. `nodes` has each rank's node.
    pub(crate) fn join(invitation: Invitation, rank: usize, nodes: &[usize]) -> io::Result<Self> {
        let Invitation { key, port, mut addresses } = invitation;
        let is_beside_root = nodes[rank] == nodes[0];
        if is_beside_root {
            addresses = vec![Ipv4Addr::LOCALHOST];
        }
        let candidates = addresses.repeat(GREETINGS).into_iter().rev();
        let candidates = candidates.map(|address| SocketAddr::from((address, port))).collect();
        let mut turns = (0..nodes.len().div_ceil(REPORTS_PER_TICK)).cycle();
        turns.nth(rank);
        let member = Member { rank, candidates, contact: None, root: None, turns };
        Self::new(key, Role::Member(member), is_beside_root)
    }

    fn new(key: Key, role: Role, is_local: bool) -> io::Result<Self> {
        let address = if is_local { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
        let socket = UdpSocket::bind((address, 0))?;
        socket.set_nonblocking(true)?;
        let (clock, read_at) = (Duration::ZERO, Instant::now());
        Ok(Self { socket, key, role, clock, read_at, stalled_since: clock, suspect: None })
    }

    /// Takes in what has arrived, and sends what this rank has to say.
    pub(crate) fn beat(&mut self, own: Activity) -> News {
        let now = Instant::now();
        self.clock += (now - self.read_at).min(LONGEST_GAP);
        self.read_at = now;
        let mut bytes = [0; Message::BYTES];
        // The limit keeps a flood of strange datagrams from holding the watchdog here.
        for _ in 0..1 << 16 {
            let Ok((len, from)) = self.socket.recv_from(&mut bytes) else { break };
            if let Some(message) = Message::from_bytes(&bytes[..len], self.key) {
                self.hear(message, from);
            }
        }
        match &mut self.role {
            Role::Member(member) => {
                if let Some((message, address)) = member.speak(own) {
                    self.send(message, address);
                }
            }
            Role::Root { .. } => {
                let verdict = self.judge(own);
                self.others().for_each(|(_, peer)| self.send(verdict, peer.address));
            }
        }
        let silent = self.others().map(|(rank, peer)| (rank, self.clock - peer.heard));
        let silent = silent.max_by_key(|(_, silence)| *silence);
        News { stalled: self.clock - self.stalled_since, suspect: self.suspect, silent }
    }

    fn hear(&mut self, message: Message, address: SocketAddr) {
        let now = self.clock;
        let fresh = Peer { address, heard: now, active: now };
        match (&mut self.role, message) {
            (Role::Root { peers, worked }, Message::Report { rank, activity }) => {
                let Some(peer) = peers.get_mut(rank) else { return };
                let idle_since =
                    peer.filter(|_| activity == Activity::Idle).map(|peer| peer.active);
                *peer = Some(Peer { active: idle_since.unwrap_or(now), ..fresh });
                if activity == Activity::Working {
                    *worked = now;
                }
            }
            (Role::Root { peers, .. }, Message::Farewell { rank }) => {
                peers.iter_mut().skip(rank).take(1).for_each(|peer| *peer = None);
            }
            (Role::Root { .. }, Message::Hello) => self.send(Message::Welcome, address),
            (Role::Member(member), Message::Welcome) if !member.candidates.is_empty() => {
                (member.contact, member.candidates) = (Some(address), Vec::new());
            }
            (Role::Member(member), Message::Verdict { stalled, suspect }) => {
                member.root = Some(fresh);
                (self.stalled_since, self.suspect) = (now.saturating_sub(stalled), suspect);
            }
            (Role::Member(member), Message::Farewell { .. }) => {
                (member.contact, member.root) = (None, None);
            }
            _ => {}
        }
    }

    /// Rank 0 sums up the job, its own activity included.
    fn judge(&mut self, own: Activity) -> Message {
        let nowhere = (Ipv4Addr::UNSPECIFIED, 0).into();
        self.hear(Message::Report { rank: 0, activity: own }, nowhere);
        if let Role::Root { peers, worked } = &self.role {
            let known =
                peers.iter().enumerate().filter_map(|(rank, peer)| Some(((*peer)?.active, rank)));
            let (active, idlest) = known.min().unwrap_or((self.clock, 0));
            self.stalled_since = active.min(*worked);
            self.suspect = Some(idlest).filter(|_| self.clock - active > 2 * LONGEST_GAP);
        }
        Message::Verdict { stalled: self.clock - self.stalled_since, suspect: self.suspect }
    }

    /// The ranks that this one exchanges heartbeats with.
    fn others(&self) -> impl Iterator<Item = (usize, Peer)> {
        let (peers, first) = match &self.role {
            Role::Root { peers, .. } => (&peers[..], 1),
            Role::Member(member) => (std::slice::from_ref(&member.root), 0),
        };
        peers.iter().enumerate().skip(first).filter_map(|(rank, peer)| Some((rank, (*peer)?)))
    }

    fn send(&self, message: Message, to: SocketAddr) {
        // A heartbeat that cannot be sent is one that was lost.
        let _ = self.socket.send_to(&message.to_bytes(self.key), to);
    }
}

impl Member {
    /// What to send at this beat, and where.
    fn speak(&mut self, activity: Activity) -> Option<(Message, SocketAddr)> {
        self.turns.next().filter(|&turn| turn == 0)?;
        match self.contact {
            Some(contact) => Some((Message::Report { rank: self.rank, activity }, contact)),
            None => Some((Message::Hello, self.candidates.pop()?)),
        }
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        let (rank, addresses): (_, Vec<_>) = match &self.role {
            Role::Member(member) => (member.rank, member.contact.into_iter().collect()),
            Role::Root { .. } => (0, self.others().map(|(_, peer)| peer.address).collect()),
        };
        for address in addresses.repeat(FAREWELLS) {
            self.send(Message::Farewell { rank }, address);
        }
    }
}

/// This node's addresses that other nodes may reach.
fn own_addresses() -> Vec<Ipv4Addr> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let address = |interface: &if_addrs::Interface| match interface.ip() {
        IpAddr::V4(address) if !address.is_loopback() => Some(address),
        _ => None,
    };
    interfaces.iter().filter_map(address).collect()
}

#[cfg(test)]
mod tests {
    use std::thread;

    use Activity::{Idle, Waiting, Working};

    use super::*;

    /// Beats for half a second, in which the ranks do this, and gives each one's last news.
    fn run(ranks: &mut [Heartbeat], activities: &[Activity]) -> Vec<News> {
        let mut round = |_| {
            thread::sleep(Duration::from_millis(25));
            ranks.iter_mut().zip(activities).map(|(rank, &own)| rank.beat(own)).collect()
        };
        (0..20).fold(Vec::new(), |_, beat| round(beat))
    }

    #[test]
    fn a_job_stalls_when_nobody_works_or_one_rank_does_nothing() {
        let (root, invitation) = Heartbeat::host(3, true).unwrap();
        let join = |rank| {
            let copy = Invitation::from_bytes(&invitation.to_bytes()).unwrap();
            Heartbeat::join(copy, rank, &[0; 3]).unwrap()
        };
        let mut ranks = vec![root, join(1), join(2)];
        let long = Duration::from_millis(400);
        let stalls = |news: Vec<News>| news[1].stalled > long;
        assert!(!stalls(run(&mut ranks, &[Waiting, Waiting, Working])));
        assert!(stalls(run(&mut ranks, &[Waiting; 3])));
        assert!(stalls(run(&mut ranks, &[Working, Waiting, Idle])));
        let news = run(&mut ranks[..2], &[Working, Waiting]);
        assert_eq!(news[1].suspect, Some(2));
        assert!(news[0].silent.is_some_and(|(rank, silence)| rank == 2 && silence > long));
        // A rank that has left is not missed.
        ranks.pop();
        assert!(!stalls(run(&mut ranks, &[Working, Waiting])));
        ranks.remove(0);
        assert!(run(&mut ranks, &[Working])[0].silent.is_none());
    }
}
