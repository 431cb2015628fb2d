//! A communicator between threads, in which every rank posts copies to every other.

use std::any::Any;
use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use bytemuck::{cast_slice, cast_slice_mut};
use headspan_comm::transport::{Member, Parts, accumulate, finish};
use headspan_comm::{Comm, Counts, Error, Op, Result, Transfer};
use headspan_tensor::{Cpu, Element};

const TIMEOUT: Duration = Duration::from_secs(300);

/// Runs `work` on each of `ranks` threads, and gives rank 0's result unless one fails.
pub fn run<R: Send>(
    ranks: usize,
    work: impl Fn(ToyComm) -> crate::Result<R> + Sync,
) -> crate::Result<R> {
    let (post, work) = (&Arc::default(), &work);
    thread::scope(|scope| {
        let start = |rank| {
            scope.spawn(move || work(ToyComm::new(post, Vec::new(), Member::new(rank, ranks))))
        };
        let threads: Vec<_> = (0..ranks).map(start).collect();
        let results = threads.into_iter().map(|thread| thread.join().expect("a rank panicked"));
        Ok(results.collect::<crate::Result<Vec<_>>>()?.swap_remove(0))
    })
}

pub struct ToyComm {
    post: Arc<Post>,
    /// The number and the colour of each split that led here, which tell communicators apart.
    lineage: Vec<[usize; 2]>,
    splits: Cell<usize>,
    member: Member,
}

#[derive(Default)]
struct Post {
    queues: Mutex<HashMap<Address, VecDeque<Box<dyn Any + Send>>>>,
    arrived: Condvar,
}

/// The communicator, the operation, the sender and the receiver.
type Address = (Vec<[usize; 2]>, &'static str, usize, usize);

impl ToyComm {
    fn new(post: &Arc<Post>, lineage: Vec<[usize; 2]>, member: Member) -> Self {
        Self { post: Arc::clone(post), lineage, splits: Cell::new(0), member }
    }

    fn send<T: Element>(&self, operation: &'static str, data: &[T], to: usize) {
        let address = (self.lineage.clone(), operation, self.rank(), to);
        let mut queues = self.post.queues.lock().unwrap();
        queues.entry(address).or_default().push_back(Box::new(data.to_vec()));
        self.post.arrived.notify_all();
    }

    fn send_to_others<T: Element>(&self, operation: &'static str, data: &[T]) {
        let others = (0..self.size()).filter(|&rank| rank != self.rank());
        others.for_each(|to| self.send(operation, data, to));
    }

    fn receive<T: Element>(
        &self,
        operation: &'static str,
        to: &mut [T],
        from: usize,
    ) -> Result<()> {
        let (rank, queues) = (self.rank(), self.post.queues.lock().unwrap());
        let address = (self.lineage.clone(), operation, from, rank);
        let (mut queues, _) = (self.post.arrived)
            .wait_timeout_while(queues, TIMEOUT, |all| {
                all.get(&address).is_none_or(VecDeque::is_empty)
            })
            .unwrap();
        let message = queues.get_mut(&address).and_then(VecDeque::pop_front);
        let message = message.ok_or(Error::Timeout {
            operation,
            rank,
            peer: Some(from),
            timeout: TIMEOUT,
        })?;
        let data = message.downcast_ref::<Vec<T>>().filter(|data| data.len() == to.len());
        let reason = || format!("rank {from} sent another type or length");
        to.copy_from_slice(data.ok_or_else(|| Error::Transport { operation, reason: reason() })?);
        Ok(())
    }

    /// Takes a message from each rank as its part of `whole`.
    fn collect<T: Element>(&self, name: &'static str, whole: &mut [T], parts: Parts) -> Result<()> {
        let mut parts = parts.ranges().enumerate();
        parts.try_for_each(|(from, part)| self.receive(name, &mut whole[part], from))
    }

    /// Sends each rank its part of `whole`.
    fn deal<T: Element>(&self, name: &'static str, whole: &[T], parts: Parts) {
        parts.ranges().enumerate().for_each(|(to, part)| self.send(name, &whole[part], to));
    }

    /// Takes a message from each rank, and combines them.
    fn combine<T: Element>(&self, name: &'static str, result: &mut [T], op: Op) -> Result<()> {
        self.receive(name, result, 0)?;
        let mut term = result.to_vec();
        for from in 1..self.size() {
            self.receive(name, &mut term, from)?;
            accumulate(op, T::DTYPE, cast_slice_mut(result), cast_slice(&term));
        }
        finish(op, T::DTYPE, cast_slice_mut(result), self.size());
        Ok(())
    }

    /// This rank's part of `output`, which is the whole in a call that is in place.
    fn own<'a, T>(&self, input: Option<&[T]>, output: &'a mut [T], parts: Parts) -> &'a mut [T] {
        if input.is_some() { output } else { &mut output[parts.range(self.rank())] }
    }
}

impl Comm for ToyComm {
    fn rank(&self) -> usize {
        self.member.rank()
    }

    fn size(&self) -> usize {
        self.member.size()
    }

    fn local_rank(&self) -> usize {
        self.rank()
    }

    fn local_size(&self) -> usize {
        self.size()
    }

    fn bytes_sent(&self) -> u64 {
        self.member.bytes_sent()
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }

    fn barrier(&self) -> Result<()> {
        let call = self.member.barrier();
        (0..self.size()).for_each(|to| self.send::<u8>(call.name(), &[], to));
        (0..self.size()).try_for_each(|from| self.receive::<u8>(call.name(), &mut [], from))
    }

    fn broadcast<T: Element>(&self, data: &mut [T], root: usize) -> Result<()> {
        let call = self.member.broadcast(T::DTYPE, data.len(), root)?;
        if self.rank() != root {
            return self.receive(call.name(), data, root);
        }
        self.send_to_others(call.name(), data);
        Ok(())
    }

    fn all_gather<T: Element>(
        &self,
        input: Option<&[T]>,
        output: &mut [T],
        counts: Counts<'_>,
    ) -> Result<()> {
        let call = self.member.all_gather(T::DTYPE, input.map(<[T]>::len), output.len(), counts)?;
        let own = input.unwrap_or_else(|| &output[call.parts.range(self.rank())]);
        (0..self.size()).for_each(|to| self.send(call.name(), own, to));
        self.collect(call.name(), output, call.parts)
    }

    fn gather<T: Element>(
        &self,
        input: Option<&[T]>,
        output: &mut [T],
        counts: Counts<'_>,
        root: usize,
    ) -> Result<()> {
        let call =
            self.member.gather(T::DTYPE, input.map(<[T]>::len), output.len(), counts, root)?;
        let own = input.unwrap_or_else(|| &output[call.parts.range(self.rank())]);
        self.send(call.name(), own, root);
        if self.rank() == root { self.collect(call.name(), output, call.parts) } else { Ok(()) }
    }

    fn scatter<T: Element>(
        &self,
        input: Option<&[T]>,
        output: &mut [T],
        counts: Counts<'_>,
        root: usize,
    ) -> Result<()> {
        let call =
            self.member.scatter(T::DTYPE, input.map(<[T]>::len), output.len(), counts, root)?;
        if self.rank() == root {
            self.deal(call.name(), input.unwrap_or(output), call.parts);
        }
        self.receive(call.name(), self.own(input, output, call.parts), root)
    }

    fn reduce<T: Element>(
        &self,
        input: Option<&[T]>,
        output: &mut [T],
        op: Op,
        root: usize,
    ) -> Result<()> {
        let call = self.member.reduce(T::DTYPE, input.map(<[T]>::len), output.len(), op, root)?;
        self.send(call.name(), input.unwrap_or(output), root);
        if self.rank() == root { self.combine(call.name(), output, op) } else { Ok(()) }
    }

    fn all_reduce<T: Element>(&self, input: Option<&[T]>, output: &mut [T], op: Op) -> Result<()> {
        let call = self.member.all_reduce(T::DTYPE, input.map(<[T]>::len), output.len(), op)?;
        (0..self.size()).for_each(|to| self.send(call.name(), input.unwrap_or(output), to));
        self.combine(call.name(), output, op)
    }

    fn reduce_scatter<T: Element>(
        &self,
        input: Option<&[T]>,
        output: &mut [T],
        counts: Counts<'_>,
        op: Op,
    ) -> Result<()> {
        let call = self.member.reduce_scatter(
            T::DTYPE,
            input.map(<[T]>::len),
            output.len(),
            counts,
            op,
        )?;
        self.deal(call.name(), input.unwrap_or(output), call.parts);
        self.combine(call.name(), self.own(input, output, call.parts), op)
    }

    fn all_to_all<T: Element>(
        &self,
        input: &[T],
        from: Counts<'_>,
        output: &mut [T],
        to: Counts<'_>,
    ) -> Result<()> {
        let call = self.member.all_to_all(T::DTYPE, input.len(), from, output.len(), to)?;
        self.deal(call.name(), input, call.parts.0);
        self.collect(call.name(), output, call.parts.1)
    }

    fn send_receive<T: Element>(
        &self,
        send: &[T],
        to: usize,
        receive: &mut [T],
        from: usize,
    ) -> Result<()> {
        let _call = self.member.send_receive(T::DTYPE, send.len(), to, receive.len(), from)?;
        self.send("send", send, to);
        self.receive("send", receive, from)
    }

    fn overlap<T: Element, R>(
        &self,
        transfers: &mut [Transfer<'_, Cpu, T>],
        work: impl FnOnce(&dyn Fn()) -> R,
    ) -> Result<R> {
        let call = self.member.overlap(transfers)?;
        for transfer in &*transfers {
            match transfer {
                Transfer::Send { data, to } => self.send("send", data, *to),
                Transfer::SendToAll { data } => self.send_to_others("broadcast", data),
                Transfer::Broadcast { data, root } if *root == self.rank() => {
                    self.send_to_others("broadcast", data);
                }
                _ => {}
            }
        }
        let result = call.outside(|| work(&|| ()));
        for transfer in transfers {
            match transfer {
                Transfer::Receive { data, from } => self.receive("send", data, *from)?,
                Transfer::Broadcast { data, root } if *root != self.rank() => {
                    self.receive("broadcast", data, *root)?;
                }
                _ => {}
            }
        }
        Ok(result)
    }

    fn split(&self, colour: usize, key: usize) -> Result<Self> {
        let (call, own) = (self.member.split(), [colour, key, self.rank()].map(|x| x as u64));
        (0..self.size()).for_each(|to| self.send(call.name(), &own, to));
        let mut all = vec![own; self.size()];
        for (from, theirs) in all.iter_mut().enumerate() {
            self.receive(call.name(), theirs, from)?;
        }
        all.retain(|theirs| theirs[0] == own[0]);
        let rank = all.iter().filter(|&&theirs| theirs < own).count();
        let step = [self.splits.replace(self.splits.get() + 1), colour];
        let lineage = [&self.lineage[..], &[step]].concat();
        Ok(Self::new(&self.post, lineage, self.member.child(rank, all.len())))
    }
}
