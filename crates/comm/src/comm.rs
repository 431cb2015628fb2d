use std::fmt;

use headspan_tensor::{Cpu, Device, Element, Slice};

use crate::{Op, Result};

/// A group of ranks that exchange buffers of device `D`.
///
/// **Order.** Every rank makes the same collective calls in the same order, with the same element
/// type, counts, operation and root. A rank with nothing to contribute still joins. Calls are
/// ordered on the device's stream and may return before they are done: call [`wait`](Self::wait)
/// before reading a result back.
///
/// **Parts.** The gathers and scatters see a *whole* buffer as one *part* per rank, back to back in
/// rank order, with the lengths that [`Counts`] gives.
///
/// **In place.** An `input` of `None` says that the input is in `output`, which is then the whole
/// buffer on every rank, root or not. A rank's own part lies at its place in the whole.
///
/// **Failure.** Every wait has a deadline. A call that is refused for its arguments has sent
/// nothing and leaves the communicator usable. After any other error the contents of the output
/// are unspecified and further calls fail. A transport that cannot abandon a call, as MPI cannot,
/// can only end the job at the deadline, and makes its caller choose that.
///
/// **Implementing.** See [`transport`](crate::transport). [`Counts`], [`Op`] and [`Transfer`] are
/// exhaustive on purpose, since an implementation must handle every case.
///
/// **Tracing.** Each call opens a `DEBUG` span with the target `headspan::comm`, the method's name,
/// and its share of [`bytes_sent`](Self::bytes_sent) in the field `bytes`. Time that is known to be
/// spent waiting for a peer is inside a further span, `wait`.
pub trait Comm<D: Device = Cpu>: Sized {
    /// This rank's index, below [`size`](Self::size).
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// This rank's index among the communicator's ranks on its node.
    fn local_rank(&self) -> usize;

    /// The number of the communicator's ranks on this rank's node.
    fn local_size(&self) -> usize;

    /// The payload that this rank has contributed so far, on this communicator and all that are
    /// related to it by [`split`](Self::split).
    ///
    /// An element counts once for each *other* rank whose result depends on it, whatever route the
    /// transport takes. So with `n` ranks a broadcast counts `n − 1` times on the root and not at
    /// all elsewhere, and an all-gather or all-reduce counts a rank's input `n − 1` times.
    fn bytes_sent(&self) -> u64;

    /// Waits, under the deadline, for all earlier calls to finish on the device.
    fn wait(&self) -> Result<()>;

    /// Returns once every rank has called it.
    fn barrier(&self) -> Result<()>;

    /// Copies the root's `data` over that of every other rank.
    fn broadcast<T: Element>(&self, data: &mut D::Slice<T>, root: usize) -> Result<()>;

    /// Takes a part from each rank and gives every rank the whole.
    fn all_gather<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        counts: Counts<'_>,
    ) -> Result<()>;

    /// Takes a part from each rank and gives the root the whole. Elsewhere `output` is not
    /// written, and may be empty unless it holds the input.
    fn gather<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        counts: Counts<'_>,
        root: usize,
    ) -> Result<()>;

    /// Takes the whole from the root and gives each rank its part. Elsewhere `input` is not read:
    /// pass an empty slice, since `None` would make `output` the whole.
    fn scatter<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        counts: Counts<'_>,
        root: usize,
    ) -> Result<()>;

    /// Combines the ranks' inputs element by element, on the root. Elsewhere `output` is not
    /// written, and may be empty unless it holds the input.
    fn reduce<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        op: Op,
        root: usize,
    ) -> Result<()>;

    /// Combines the ranks' inputs element by element, on every rank.
    fn all_reduce<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        op: Op,
    ) -> Result<()>;

    /// Combines a whole from each rank element by element, and gives each rank its part. In place,
    /// the other parts of `output` are left unspecified.
    fn reduce_scatter<T: Element>(
        &self,
        input: Option<&D::Slice<T>>,
        output: &mut D::Slice<T>,
        counts: Counts<'_>,
        op: Op,
    ) -> Result<()>;

    /// Makes part `j` of rank `i`'s input part `i` of rank `j`'s output. The counts are this rank's
    /// own, and either all ranks give [`Counts::Equal`] for both or none does.
    fn all_to_all<T: Element>(
        &self,
        input: &D::Slice<T>,
        input_counts: Counts<'_>,
        output: &mut D::Slice<T>,
        output_counts: Counts<'_>,
    ) -> Result<()>;

    /// Sends to one rank while receiving from another. Only the ranks named take part.
    fn send_receive<T: Element>(
        &self,
        send: &D::Slice<T>,
        to: usize,
        receive: &mut D::Slice<T>,
        from: usize,
    ) -> Result<()>;

    /// Starts `transfers`, runs `work`, and then completes them under the deadline.
    ///
    /// `work` should call the function that it is given now and then (see [`Device::polling`]),
    /// since some transports advance only when polled. It must not call this communicator.
    fn overlap<T: Element, R>(
        &self,
        transfers: &mut [Transfer<'_, D, T>],
        work: impl FnOnce(&dyn Fn()) -> R,
    ) -> Result<R>;

    /// Makes a communicator of the ranks that give the same `colour`, ordered by `key` and then by
    /// their rank here.
    fn split(&self, colour: usize, key: usize) -> Result<Self>;
}

/// How a whole buffer divides into one part per rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Counts<'a> {
    /// All parts have one length, which follows from the buffers.
    Equal,
    /// The number of elements in each rank's part.
    PerRank(&'a [usize]),
}

/// One transfer of a [`Comm::overlap`].
///
/// Sends and receives between two ranks match in the order given, and must have equal lengths. A
/// send to oneself needs its receive in the same call. All ranks list the same broadcasts in the
/// same order.
pub enum Transfer<'a, D: Device, T: Element> {
    /// Sends to one rank.
    Send {
        /// What to send. The overlapped work may read it too.
        data: &'a D::Slice<T>,
        /// The receiver.
        to: usize,
    },
    /// Receives from one rank.
    Receive {
        /// Where the message goes.
        data: &'a mut D::Slice<T>,
        /// The sender.
        from: usize,
    },
    /// Either side of a broadcast.
    Broadcast {
        /// The source on the root, and the destination elsewhere.
        data: &'a mut D::Slice<T>,
        /// The sender.
        root: usize,
    },
    /// The root's side of a [`Broadcast`](Self::Broadcast), for data that the overlapped work reads.
    SendToAll {
        /// What to send.
        data: &'a D::Slice<T>,
    },
}

impl<D: Device, T: Element> Transfer<'_, D, T> {
    pub(crate) fn data(&self) -> &D::Slice<T> {
        match self {
            Self::Send { data, .. } | Self::SendToAll { data } => data,
            Self::Receive { data, .. } | Self::Broadcast { data, .. } => data,
        }
    }
}

impl<D: Device, T: Element> fmt::Debug for Transfer<'_, D, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (len, dtype) = (self.data().len(), T::DTYPE);
        match self {
            Self::Send { to, .. } => write!(f, "Send({len} {dtype} to {to})"),
            Self::Receive { from, .. } => write!(f, "Receive({len} {dtype} from {from})"),
            Self::Broadcast { root, .. } => write!(f, "Broadcast({len} {dtype} from {root})"),
            Self::SendToAll { .. } => write!(f, "SendToAll({len} {dtype})"),
        }
    }
}
