use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use headspan_tensor::{DType, Device, Element, Slice};
use tracing::Span;
use tracing::span::EnteredSpan;

use super::parts::{Parts, check_len};
use crate::{Counts, Error, Op, Result, Transfer};

macro_rules! collectives {
    ($($variant:ident $name:literal,)*) => {
        /// A method of [`Comm`](crate::Comm) that communicates.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Collective {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl Collective {
            /// The method's name.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            fn span(self, bytes: u64) -> Span {
                match self {
                    $(Self::$variant => tracing::debug_span!(target: "headspan::comm", $name, bytes),)*
                }
            }
        }
    };
}

collectives! {
    Barrier "barrier",
    Broadcast "broadcast",
    AllGather "all_gather",
    Gather "gather",
    Scatter "scatter",
    Reduce "reduce",
    AllReduce "all_reduce",
    ReduceScatter "reduce_scatter",
    AllToAll "all_to_all",
    SendReceive "send_receive",
    Overlap "overlap",
    Split "split",
}

/// What all ranks of a collective call must agree on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Signature {
    /// The method.
    pub collective: Collective,
    /// The element type; bytes if there are no elements.
    pub dtype: DType,
    /// The reduction, if any.
    pub op: Option<Op>,
    /// The length of the whole, or zero where ranks may differ in it.
    pub len: usize,
    root: Option<u32>,
    counts_digest: u64,
}

impl Signature {
    /// The signature of a call with nothing more to agree on.
    pub const fn new(collective: Collective, dtype: DType, len: usize) -> Self {
        Self { collective, dtype, op: None, len, root: None, counts_digest: 0 }
    }

    fn of_parts(collective: Collective, dtype: DType, parts: &Parts<'_>) -> Self {
        Self { counts_digest: parts.digest(), ..Self::new(collective, dtype, parts.total()) }
    }

    fn with_op(self, op: Op) -> Self {
        Self { op: Some(op), ..self }
    }

    fn with_root(self, root: usize) -> Self {
        Self { root: Some(root as u32), ..self }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.collective.name())?;
        match self.collective {
            Collective::Barrier | Collective::Split => {}
            Collective::AllToAll => write!(f, " of {}", self.dtype)?,
            _ => write!(f, " of {} {}", self.len, self.dtype)?,
        }
        if let Some(op) = self.op {
            write!(f, " ({op})")?;
        }
        if self.counts_digest != 0 {
            write!(f, " in unequal parts (digest {:x})", self.counts_digest)?;
        }
        self.root.map_or(Ok(()), |root| write!(f, " with root {root}"))
    }
}

/// A call whose arguments are sound. Its span lasts as long as it does.
#[derive(Debug)]
#[must_use = "dropping a call closes its span"]
pub struct Call<P = ()> {
    /// What the peers' calls must equal.
    pub signature: Signature,
    /// Where each rank's part lies, for the calls that have parts.
    pub parts: P,
    span: EnteredSpan,
}

impl<P> Call<P> {
    /// The method's name, for errors.
    pub fn name(&self) -> &'static str {
        self.signature.collective.name()
    }

    /// Runs overlapped work outside the span, so that it does not count as communication.
    pub fn outside<R>(&self, work: impl FnOnce() -> R) -> R {
        struct Reenter<'a>(&'a Span);
        impl Drop for Reenter<'_> {
            fn drop(&mut self) {
                self.0.with_subscriber(|(id, subscriber)| subscriber.enter(id));
            }
        }
        self.span.with_subscriber(|(id, subscriber)| subscriber.exit(id));
        let _reenter = Reenter(&self.span);
        work()
    }
}

/// A rank's place in a communicator, and its count of bytes sent.
///
/// The checking methods take the arguments of their namesakes in [`Comm`](crate::Comm), with each
/// buffer replaced by its length.
#[derive(Debug)]
pub struct Member {
    rank: usize,
    size: usize,
    sent: Arc<AtomicU64>,
}

impl Member {
    /// Rank `rank` of `size`, which has sent nothing. Panics unless it is below `size`.
    pub fn new(rank: usize, size: usize) -> Self {
        assert!(rank < size, "there is no rank {rank} of {size}");
        Self { rank, size, sent: Arc::default() }
    }

    /// The same rank's place in a communicator split from this one.
    pub fn child(&self, rank: usize, size: usize) -> Self {
        Self { sent: Arc::clone(&self.sent), ..Self::new(rank, size) }
    }

    /// This rank's index.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// See [`Comm::bytes_sent`](crate::Comm::bytes_sent).
    pub fn bytes_sent(&self) -> u64 {
        self.sent.load(Relaxed)
    }

    /// Begins a barrier.
    pub fn barrier(&self) -> Call {
        self.begin(Signature::new(Collective::Barrier, DType::U8, 0), (), 0)
    }

    /// Begins a split.
    pub fn split(&self) -> Call {
        self.begin(Signature::new(Collective::Split, DType::U8, 0), (), 0)
    }

    /// Checks and begins a broadcast.
    pub fn broadcast(&self, dtype: DType, len: usize, root: usize) -> Result<Call> {
        let collective = Collective::Broadcast;
        self.check_rank(collective, root)?;
        let sent = if self.rank == root { len * (self.size - 1) } else { 0 };
        Ok(self.begin(Signature::new(collective, dtype, len).with_root(root), (), sent))
    }

    /// Checks and begins an all-gather.
    pub fn all_gather<'a>(
        &self,
        dtype: DType,
        input: Option<usize>,
        output: usize,
        counts: Counts<'a>,
    ) -> Result<Call<Parts<'a>>> {
        let collective = Collective::AllGather;
        let parts = self.parts(collective, input, output, counts, true)?;
        let sent = parts.count(self.rank) * (self.size - 1);
        Ok(self.begin(Signature::of_parts(collective, dtype, &parts), parts, sent))
    }

    /// Checks and begins a gather.
    pub fn gather<'a>(
        &self,
        dtype: DType,
        input: Option<usize>,
        output: usize,
        counts: Counts<'a>,
        root: usize,
    ) -> Result<Call<Parts<'a>>> {
        let collective = Collective::Gather;
        self.check_rank(collective, root)?;
        let parts = self.parts(collective, input, output, counts, self.rank == root)?;
        let sent = if self.rank == root { 0 } else { parts.count(self.rank) };
        Ok(self.begin(Signature::of_parts(collective, dtype, &parts).with_root(root), parts, sent))
    }

    /// Checks and begins a scatter.
    pub fn scatter<'a>(
        &self,
        dtype: DType,
        input: Option<usize>,
        output: usize,
        counts: Counts<'a>,
        root: usize,
    ) -> Result<Call<Parts<'a>>> {
        let collective = Collective::Scatter;
        self.check_rank(collective, root)?;
        let parts = self.parts(collective, input, output, counts, self.rank == root)?;
        let sent = if self.rank == root { parts.total() - parts.count(root) } else { 0 };
        Ok(self.begin(Signature::of_parts(collective, dtype, &parts).with_root(root), parts, sent))
    }

    /// Checks and begins a reduction.
    pub fn reduce(
        &self,
        dtype: DType,
        input: Option<usize>,
        output: usize,
        op: Op,
        root: usize,
    ) -> Result<Call> {
        let collective = Collective::Reduce;
        self.check_rank(collective, root)?;
        let len = input.unwrap_or(output);
        if self.rank == root {
            check_len(collective.name(), "the output", output, len)?;
        }
        let signature = Signature::new(collective, dtype, len).with_op(op).with_root(root);
        Ok(self.begin(signature, (), if self.rank == root { 0 } else { len }))
    }

    /// Checks and begins an all-reduce.
    pub fn all_reduce(
        &self,
        dtype: DType,
        input: Option<usize>,
        output: usize,
        op: Op,
    ) -> Result<Call> {
        let collective = Collective::AllReduce;
        check_len(collective.name(), "the output", output, input.unwrap_or(output))?;
        let signature = Signature::new(collective, dtype, output).with_op(op);
        Ok(self.begin(signature, (), output * (self.size - 1)))
    }

    /// Checks and begins a reduce-scatter.
    pub fn reduce_scatter<'a>(
        &self,
        dtype: DType,
        input: Option<usize>,
        output: usize,
        counts: Counts<'a>,
        op: Op,
    ) -> Result<Call<Parts<'a>>> {
        let collective = Collective::ReduceScatter;
        let parts = self.parts(collective, input, output, counts, true)?;
        let sent = parts.total() - parts.count(self.rank);
        Ok(self.begin(Signature::of_parts(collective, dtype, &parts).with_op(op), parts, sent))
    }

    /// Checks and begins an all-to-all. The parts are those of the input and of the output.
    pub fn all_to_all<'a>(
        &self,
        dtype: DType,
        input: usize,
        input_counts: Counts<'a>,
        output: usize,
        output_counts: Counts<'a>,
    ) -> Result<Call<(Parts<'a>, Parts<'a>)>> {
        let collective = Collective::AllToAll;
        let name = collective.name();
        let from = Parts::of_whole(name, "the input", input, input_counts, self.size)?;
        let to = Parts::of_whole(name, "the output", output, output_counts, self.size)?;
        let kept = from.count(self.rank);
        check_len(name, "the rank's own part of the output", to.count(self.rank), kept)?;
        Ok(self.begin(Signature::new(collective, dtype, 0), (from, to), input - kept))
    }

    /// Checks and begins a send-receive.
    pub fn send_receive(
        &self,
        dtype: DType,
        send: usize,
        to: usize,
        receive: usize,
        from: usize,
    ) -> Result<Call> {
        let collective = Collective::SendReceive;
        self.check_rank(collective, to)?;
        self.check_rank(collective, from)?;
        if (to == self.rank).then_some(send) != (from == self.rank).then_some(receive) {
            return Err(Error::Unpaired { operation: collective.name() });
        }
        let sent = if to == self.rank { 0 } else { send };
        Ok(self.begin(Signature::new(collective, dtype, 0), (), sent))
    }

    /// Checks and begins an overlap.
    pub fn overlap<D: Device, T: Element>(&self, transfers: &[Transfer<'_, D, T>]) -> Result<Call> {
        let (collective, rank) = (Collective::Overlap, self.rank);
        let mut sent = 0;
        for transfer in transfers {
            let (peer, len, copies) = match transfer {
                Transfer::Send { data, to } => (*to, data.len(), usize::from(*to != rank)),
                Transfer::Receive { from, .. } => (*from, 0, 0),
                Transfer::Broadcast { root, .. } if *root != rank => (*root, 0, 0),
                Transfer::Broadcast { data, .. } => (rank, data.len(), self.size - 1),
                Transfer::SendToAll { data } => (rank, data.len(), self.size - 1),
            };
            self.check_rank(collective, peer)?;
            sent += len * copies;
        }
        let own_sends = transfers.iter().filter_map(|transfer| match transfer {
            Transfer::Send { data, to } if *to == rank => Some(data.len()),
            _ => None,
        });
        let own_receives = transfers.iter().filter_map(|transfer| match transfer {
            Transfer::Receive { data, from } if *from == rank => Some(data.len()),
            _ => None,
        });
        if !own_sends.eq(own_receives) {
            return Err(Error::Unpaired { operation: collective.name() });
        }
        Ok(self.begin(Signature::new(collective, T::DTYPE, 0), (), sent))
    }

    fn begin<P>(&self, signature: Signature, parts: P, elements_sent: usize) -> Call<P> {
        let bytes = (elements_sent * signature.dtype.size()) as u64;
        self.sent.fetch_add(bytes, Relaxed);
        Call { signature, parts, span: signature.collective.span(bytes).entered() }
    }

    fn check_rank(&self, collective: Collective, rank: usize) -> Result<()> {
        if rank < self.size {
            return Ok(());
        }
        Err(Error::NoSuchRank { operation: collective.name(), rank, size: self.size })
    }

    /// The parts of a call between this rank's part and a whole, which matters only if it is used.
    fn parts<'a>(
        &self,
        collective: Collective,
        input: Option<usize>,
        output: usize,
        counts: Counts<'a>,
        uses_whole: bool,
    ) -> Result<Parts<'a>> {
        let name = collective.name();
        let Some(input) = input else {
            return Parts::of_whole(name, "the output", output, counts, self.size);
        };
        let (input, output) = (("the input", input), ("the output", output));
        let ((part, part_len), (whole, whole_len)) = match collective {
            Collective::AllGather | Collective::Gather => (input, output),
            _ => (output, input),
        };
        let parts = Parts::new(name, part_len, counts, self.size)?;
        check_len(name, part, part_len, parts.count(self.rank))?;
        if uses_whole {
            check_len(name, whole, whole_len, parts.total())?;
        }
        Ok(parts)
    }
}
