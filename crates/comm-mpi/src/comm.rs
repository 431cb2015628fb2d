use std::cell::{Cell, RefCell};
use std::fmt;
use std::rc::Rc;

use headspan_comm::transport::Member;
use headspan_comm::{Comm, Counts, Error, Op, Result, Transfer};
use headspan_tensor::{Cpu, Element};
use mpi::Threading;
use mpi::collective::CommunicatorCollectives;
use mpi::ffi::{self, MPI_Comm};
use mpi::raw::AsRaw;
use mpi::topology::{Color, Communicator, Group, SimpleCommunicator};

use crate::MpiOptions;
use crate::collectives::Window;
use crate::heartbeat::{Heartbeat, Invitation};
use crate::requests::{Request, Requests};
use crate::session::Session;

/// The longest broadcast, in bytes, that an idle rank naps in: a command, and not its data.
const SHORT_MESSAGE: usize = 1 << 10;

/// A communicator over MPI, from [`Mpi::world`](crate::Mpi::world) or [`adopt`](Self::adopt).
pub struct MpiComm {
    pub(crate) member: Member,
    /// Each member's rank in the communicator that this one descends from, for messages.
    pub(crate) job_ranks: Vec<usize>,
    /// For each member, the lowest original rank on its node.
    nodes: Vec<usize>,
    pub(crate) window: RefCell<Window>,
    pub(crate) spare_requests: Cell<Vec<Request>>,
    /// Declared before the session, which may finalise MPI as it drops.
    inner: SimpleCommunicator,
    pub(crate) session: Rc<Session>,
}

impl MpiComm {
    /// Works on a duplicate of a communicator of a program that has started MPI itself, with at
    /// least `Threading::Funneled`. All its ranks call this, on the thread that started MPI unless
    /// it runs as `Multiple`, and drop the result before they finalise.
    pub fn adopt(communicator: &SimpleCommunicator, options: MpiOptions) -> Result<Self> {
        if !mpi::environment::is_initialized() || mpi::environment::is_finalized() {
            let reason = "MPI is not running".into();
            return Err(Error::Transport { operation: "adopting a communicator", reason });
        }
        let mut is_main = 0;
        // SAFETY: MPI is running, and any thread may ask this.
        unsafe { ffi::MPI_Is_thread_main(&raw mut is_main) };
        let level = mpi::environment::threading_support();
        if level < Threading::Funneled || (is_main == 0 && level < Threading::Multiple) {
            let reason = format!(
                "MPI was started as {level:?}: use Funneled on the thread that started it, or Multiple"
            );
            return Err(Error::Transport { operation: "adopting a communicator", reason });
        }
        let session = Session::new(options)?;
        session.watchdog.set_rank(communicator.rank() as usize);
        Self::duplicate(communicator, Rc::new(session))
    }

    pub(crate) fn duplicate(original: &SimpleCommunicator, session: Rc<Session>) -> Result<Self> {
        session.check()?;
        let (rank, size) = (original.rank(), original.size() as usize);
        let (inner, nodes) = session.watchdog.watch("making a communicator", None, || {
            let inner = original.duplicate();
            // SAFETY: the communicator is live. No return code is looked at, so errors must be
            // fatal, whatever the original had.
            unsafe { ffi::MPI_Comm_set_errhandler(inner.as_raw(), ffi::RSMPI_ERRORS_ARE_FATAL) };
            let node = inner.split_shared(rank);
            let first = node.group().translate_rank(0, &inner.group()).unwrap_or(rank) as usize;
            let mut nodes = vec![0; size];
            inner.all_gather_into(&first, &mut nodes[..]);
            (inner, nodes)
        });
        let member = Member::new(rank as usize, size);
        Ok(Self::new(member, (0..size).collect(), nodes, inner, session))
    }

    fn new(
        member: Member,
        job_ranks: Vec<usize>,
        nodes: Vec<usize>,
        inner: SimpleCommunicator,
        session: Rc<Session>,
    ) -> Self {
        let (window, spare_requests) = Default::default();
        Self { member, job_ranks, nodes, window, spare_requests, inner, session }
    }

    /// For each rank, a number that it has in common with exactly the ranks on its node.
    pub fn nodes(&self) -> &[usize] {
        &self.nodes
    }

    /// From now on, [progress](headspan_comm::progress) on any rank restarts the deadline of every
    /// wait, and a process that falls silent for a whole deadline ends the job. All ranks of the
    /// job call this together, once.
    ///
    /// It opens a UDP port in each process, on the loopback address if all are on one node. A rank
    /// whose heartbeats cannot reach rank 0 keeps the plain deadline.
    pub fn share_progress(&self) -> Result<()> {
        let (mut bytes, mut heartbeat) = ([0; Invitation::BYTES], None);
        if self.rank() == 0 && self.size() > 1 {
            let is_one_node = self.local_size() == self.size();
            if let Ok((root, invitation)) = Heartbeat::host(self.size(), is_one_node) {
                (heartbeat, bytes) = (Some(root), invitation.to_bytes());
            }
        }
        self.broadcast(&mut bytes[..], 0)?;
        if let Some(invitation) = Invitation::from_bytes(&bytes).filter(|_| self.rank() > 0) {
            heartbeat = Heartbeat::join(invitation, self.rank(), &self.nodes).ok();
        }
        heartbeat.into_iter().for_each(|heartbeat| self.session.watchdog.listen_to(heartbeat));
        Ok(())
    }

    pub(crate) fn handle(&self) -> MPI_Comm {
        self.inner.as_raw()
    }

    /// The member, unless an earlier call has failed.
    fn member(&self) -> Result<&Member> {
        self.session.check().map(|()| &self.member)
    }

    /// How many of the first `ranks` ranks are on this rank's node.
    fn neighbours(&self, ranks: usize) -> usize {
        self.nodes[..ranks].iter().filter(|&&node| node == self.nodes[self.rank()]).count()
    }
}

impl Drop for MpiComm {
    fn drop(&mut self) {
        self.session.abort_on_panic();
    }
}

impl fmt::Debug for MpiComm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MpiComm").field("member", &self.member).finish_non_exhaustive()
    }
}

impl Comm for MpiComm {
    fn rank(&self) -> usize {
        self.member.rank()
    }

    fn size(&self) -> usize {
        self.member.size()
    }

    fn local_rank(&self) -> usize {
        self.neighbours(self.rank())
    }

    fn local_size(&self) -> usize {
        self.neighbours(self.size())
    }

    fn bytes_sent(&self) -> u64 {
        self.member.bytes_sent()
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }

    fn barrier(&self) -> Result<()> {
        let call = self.member()?.barrier();
        let mut requests = Requests::new(self);
        requests.barrier();
        requests.finish(call.name(), true)
    }

    fn broadcast<T: Element>(&self, data: &mut [T], root: usize) -> Result<()> {
        let call = self.member()?.broadcast(T::DTYPE, data.len(), root)?;
        if size_of_val(data) > SHORT_MESSAGE {
            self.broadcast_pieces(&call, data, root);
            return Ok(());
        }
        let mut requests = Requests::new(self);
        requests.broadcast(data, root);
        requests.finish(call.name(), true)
    }

    fn all_gather<T: Element>(
        &self,
        input: Option<&[T]>,
        output: &mut [T],
        counts: Counts<'_>,
    ) -> Result<()> {
        let call = self.member()?.all_gather(T::DTYPE, input.map(<[T]>::len), output.len(), counts);
        call.map(|call| self.all_gather_pieces(&call, input, output))
    }

    fn gather<T: Element>(
        &self,
        input: Option<&[T]>,
        output: &mut [T],
        counts: Counts<'_>,
        root: usize,
    ) -> Result<()> {
        let call =
            self.member()?.gather(T::DTYPE, input.map(<[T]>::len), output.len(), counts, root);
        call.map(|call| self.gather_pieces(&call, input, output, root))
    }

    fn scatter<T: Element>(
        &self,
        input: Option<&[T]>,
        output: &mut [T],
        counts: Counts<'_>,
        root: usize,
    ) -> Result<()> {
        let call =
            self.member()?.scatter(T::DTYPE, input.map(<[T]>::len), output.len(), counts, root);
        call.map(|call| self.scatter_pieces(&call, input, output, root))
    }

    fn reduce<T: Element>(
        &self,
        input: Option<&[T]>,
        output: &mut [T],
        op: Op,
        root: usize,
    ) -> Result<()> {
        let call = self.member()?.reduce(T::DTYPE, input.map(<[T]>::len), output.len(), op, root);
        call.map(|call| self.reduce_pieces(&call, input, output, op, Some(root)))
    }

    fn all_reduce<T: Element>(&self, input: Option<&[T]>, output: &mut [T], op: Op) -> Result<()> {
        let call = self.member()?.all_reduce(T::DTYPE, input.map(<[T]>::len), output.len(), op);
        call.map(|call| self.reduce_pieces(&call, input, output, op, None))
    }

    fn reduce_scatter<T: Element>(
        &self,
        input: Option<&[T]>,
        output: &mut [T],
        counts: Counts<'_>,
        op: Op,
    ) -> Result<()> {
        let call = self.member()?.reduce_scatter(
            T::DTYPE,
            input.map(<[T]>::len),
            output.len(),
            counts,
            op,
        );
        call.map(|call| self.reduce_scatter_pieces(&call, input, output, op))
    }

    fn all_to_all<T: Element>(
        &self,
        input: &[T],
        input_counts: Counts<'_>,
        output: &mut [T],
        output_counts: Counts<'_>,
    ) -> Result<()> {
        let call = self.member()?.all_to_all(
            T::DTYPE,
            input.len(),
            input_counts,
            output.len(),
            output_counts,
        )?;
        if [input_counts, output_counts] == [Counts::Equal; 2] && input.len() <= self.session.piece
        {
            self.all_to_all_whole(call.name(), input, output);
            return Ok(());
        }
        // No rank knows the largest count, so only pairs can agree on their pieces.
        let (sent, received) = call.parts;
        let mut requests = Requests::new(self);
        let mut rest = output;
        for (from, part) in received.ranges().enumerate() {
            let data;
            (data, rest) = rest.split_at_mut(part.len());
            requests.receive(data, from);
        }
        sent.ranges().enumerate().for_each(|(to, part)| requests.send(&input[part], to));
        requests.finish(call.name(), false)
    }

    fn send_receive<T: Element>(
        &self,
        send: &[T],
        to: usize,
        receive: &mut [T],
        from: usize,
    ) -> Result<()> {
        let call = self.member()?.send_receive(T::DTYPE, send.len(), to, receive.len(), from)?;
        let mut requests = Requests::new(self);
        requests.receive(receive, from);
        requests.send(send, to);
        requests.finish(call.name(), false)
    }

    fn overlap<T: Element, R>(
        &self,
        transfers: &mut [Transfer<'_, Cpu, T>],
        work: impl FnOnce(&dyn Fn()) -> R,
    ) -> Result<R> {
        let call = self.member()?.overlap(transfers)?;
        let mut requests = Requests::new(self);
        for transfer in transfers {
            match transfer {
                Transfer::Send { data, to } => requests.send(data, *to),
                Transfer::Receive { data, from } => requests.receive(data, *from),
                Transfer::Broadcast { data, root } => requests.broadcast(data, *root),
                Transfer::SendToAll { data } => requests.send_to_all(data),
            }
        }
        let requests = RefCell::new(requests);
        let result = call.outside(|| work(&|| requests.borrow_mut().poll()));
        requests.into_inner().finish(call.name(), false).map(|()| result)
    }

    fn split(&self, colour: usize, key: usize) -> Result<Self> {
        let call = self.member()?.split();
        let (members, inner) = self.session.watchdog.watch(call.name(), None, || {
            // MPI's colours and keys have only 31 bits, so it is given ranks in their place.
            let mut choices = vec![[0; 2]; self.size()];
            self.inner.all_gather_into(&[colour, key][..], choices.as_flattened_mut());
            let mut members: Vec<usize> =
                (0..self.size()).filter(|&rank| choices[rank][0] == colour).collect();
            members.sort_by_key(|&rank| choices[rank][1]);
            let place = members.iter().take_while(|&&rank| rank != self.rank()).count();
            let colour = Color::with_value(members[0] as i32);
            (members, self.inner.split_by_color_with_key(colour, place as i32))
        });
        let inner = inner.expect("a rank with a colour gets a communicator");
        let of_members = |all: &[usize]| members.iter().map(|&rank| all[rank]).collect();
        let member = self.member.child(inner.rank() as usize, members.len());
        let (job_ranks, nodes) = (of_members(&self.job_ranks), of_members(&self.nodes));
        Ok(Self::new(member, job_ranks, nodes, inner, Rc::clone(&self.session)))
    }
}
