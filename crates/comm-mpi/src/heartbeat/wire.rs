//! The bytes of heartbeats. All ranks run one build, so words keep the machine's byte order.

use std::net::Ipv4Addr;
use std::time::Duration;

use bytemuck::{cast, pod_read_unaligned};
use headspan_comm::transport::Activity;

/// Drawn for each job, and shared through MPI. A datagram without it is ignored.
pub(super) type Key = [u64; 2];

/// The most addresses of rank 0's node that the others try.
const MAX_ADDRESSES: usize = 29;
const ACTIVITIES: [Activity; 3] = [Activity::Working, Activity::Waiting, Activity::Idle];
const VERDICT: u64 = 3;
const FAREWELL: u64 = 4;
const HELLO: u64 = 5;
const WELCOME: u64 = 6;

/// Where rank 0 listens.
pub(crate) struct Invitation {
    pub(super) key: Key,
    pub(super) port: u16,
    pub(super) addresses: Vec<Ipv4Addr>,
}

impl Invitation {
    pub(crate) const BYTES: usize = 8 * (3 + MAX_ADDRESSES);

    pub(crate) fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut words = [0; Self::BYTES / 8];
        let addresses = self.addresses.iter().map(|address| address.to_bits().into());
        let values = self.key.into_iter().chain([self.port.into()]).chain(addresses);
        words.iter_mut().zip(values).for_each(|(word, value)| *word = value);
        cast(words)
    }

    /// `None` for zeros, which say that rank 0 does not listen.
    pub(crate) fn from_bytes(bytes: &[u8; Self::BYTES]) -> Option<Self> {
        let [high, low, port, addresses @ ..] = cast::<_, [u64; Self::BYTES / 8]>(*bytes);
        let addresses = addresses.into_iter().take_while(|&word| word != 0);
        let addresses = addresses.map(|word| Ipv4Addr::from_bits(word as u32)).collect();
        (port != 0).then_some(Self { key: [high, low], port: port as u16, addresses })
    }
}

#[derive(Clone, Copy)]
pub(super) enum Message {
    /// Looks for rank 0, and commits the sender to nothing.
    Hello,
    /// The answer to that.
    Welcome,
    /// To rank 0.
    Report { rank: usize, activity: Activity },
    /// From rank 0.
    Verdict { stalled: Duration, suspect: Option<usize> },
    /// The sender is done, so its silence will mean nothing.
    Farewell { rank: usize },
}

impl Message {
    /// The key, the kind, a rank and a time, and room to spare.
    pub(super) const BYTES: usize = 64;

    pub(super) fn to_bytes(self, [high, low]: Key) -> [u8; Self::BYTES] {
        let (kind, rank, time) = match self {
            Self::Report { rank, activity } => {
                (ACTIVITIES.iter().take_while(|&&other| other != activity).count() as u64, rank, 0)
            }
            Self::Verdict { stalled, suspect } => {
                (VERDICT, suspect.unwrap_or(usize::MAX), stalled.as_millis() as u64)
            }
            Self::Hello => (HELLO, 0, 0),
            Self::Welcome => (WELCOME, 0, 0),
            Self::Farewell { rank } => (FAREWELL, rank, 0),
        };
        cast([high, low, kind, rank as u64, time, 0, 0, 0])
    }

    pub(super) fn from_bytes(bytes: &[u8], key: Key) -> Option<Self> {
        let words = (bytes.len() == Self::BYTES).then(|| pod_read_unaligned::<[u64; 8]>(bytes));
        let [_, _, kind, rank, time, ..] = words.filter(|words| words[..2] == key)?;
        let rank = rank as usize;
        Some(match kind {
            VERDICT => {
                let suspect = Some(rank).filter(|&rank| rank != usize::MAX);
                Self::Verdict { stalled: Duration::from_millis(time), suspect }
            }
            HELLO => Self::Hello,
            WELCOME => Self::Welcome,
            FAREWELL => Self::Farewell { rank },
            _ => Self::Report { rank, activity: *ACTIVITIES.get(kind as usize)? },
        })
    }
}
