//! Operands as they travel between ranks: dense `[heads, tokens of all sequences, dim]`.
//!
//! For one sequence that is PyTorch's layout, so whole heads and whole operands usually leave
//! straight from the caller's buffer.

use headspan_attention::{Layout, Operand, Positions, Problem, Rows, Scales, Storage};
use headspan_comm::{Comm, Transfer};
use headspan_tensor::{Block, DType, Device, Element, Slice};

use crate::Result;

/// Which of the three operands.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Q,
    K,
    V,
}

impl Role {
    fn heads(self, problem: &Problem) -> usize {
        if self == Self::Q { problem.heads.query } else { problem.heads.kv }
    }

    fn dim(self, problem: &Problem) -> usize {
        if self == Self::V { problem.heads.value_dim } else { problem.heads.key_dim }
    }

    fn tokens(self, problem: &Problem) -> impl Iterator<Item = (Positions, Rows)> {
        problem.placed().map(move |(sequence, queries, keys)| match self {
            Self::Q => (sequence.queries, queries),
            Self::K | Self::V => (sequence.keys, keys),
        })
    }

    /// The operand's shape on the wire.
    pub(crate) fn shape(self, shard: &Problem) -> Shape {
        let tokens = if self == Self::Q { shard.queries() } else { shard.keys() };
        Shape { heads: self.heads(shard), tokens, dim: self.dim(shard), is_token_major: false }
    }

    /// Where each part of `shard` lies in `source`, which contains it.
    pub(crate) fn runs(self, source: &Problem, shard: &Problem) -> impl Iterator<Item = Run> {
        let per_head = if self == Self::Q { 1 } else { source.heads.group().max(1) };
        let first_head = (shard.first_head - source.first_head) / per_head;
        let heads = self.heads(shard);
        let sequences = self.tokens(source).zip(self.tokens(shard));
        sequences.flat_map(move |((all, all_rows), (own, rows))| {
            own.runs().flat_map(move |(token, positions)| {
                let among_all = all.count_below(positions.start);
                (0..heads).map(move |head| Run {
                    source: Place { rows: all_rows, head: first_head + head, token: among_all },
                    shard: Place { rows, head, token },
                    tokens: positions.len(),
                })
            })
        })
    }
}

/// The shapes of a shard's keys and of its values.
pub(crate) fn key_shapes(shard: &Problem) -> [Shape; 2] {
    [Role::K, Role::V].map(|role| role.shape(shard))
}

/// Neighbouring tokens of one head.
pub(crate) struct Run {
    pub(crate) source: Place,
    pub(crate) shard: Place,
    pub(crate) tokens: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) rows: Rows,
    pub(crate) head: usize,
    pub(crate) token: usize,
}

impl Place {
    fn offset(self, layout: Layout) -> usize {
        layout.offset(self.rows, self.head, self.token)
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Shape {
    heads: usize,
    tokens: usize,
    dim: usize,
    is_token_major: bool,
}

impl Shape {
    /// `[tokens, heads, dim]`, as a KV cache exports its rows.
    pub(crate) const fn packed(heads: usize, tokens: usize, dim: usize) -> Self {
        Self { heads, tokens, dim, is_token_major: true }
    }

    pub(crate) fn len(self) -> usize {
        self.heads.saturating_mul(self.tokens).saturating_mul(self.dim)
    }

    pub(crate) fn layout(self) -> Layout {
        match self.is_token_major {
            true => Layout::packed(self.heads, self.dim),
            false => Layout { sequence: None, head: self.tokens * self.dim, token: self.dim },
        }
    }

    fn of_scales(self, per_row: usize) -> Self {
        Self { dim: per_row, ..self }
    }
}

/// The scales on each row of an operand: 0 unless it is int8.
pub(crate) fn scales_per_row<D: Device, T: Storage>(operand: &Operand<D, T>) -> usize {
    operand.scales.map_or(0, |scales| scales.per_row)
}

/// Room for one operand on the wire, kept from call to call.
pub(crate) struct Parcel<D: Device, T: Storage> {
    values: D::Buffer<T>,
    scales: D::Buffer<f32>,
    /// What [`Mail::receive`] last made room for.
    shape: Shape,
    per_row: usize,
}

impl<D: Device, T: Storage> Parcel<D, T> {
    pub(crate) fn new(device: &D) -> Result<Self> {
        let (values, scales) = (device.zeros(0)?, device.zeros(0)?);
        Ok(Self { values, scales, shape: Shape::default(), per_row: 0 })
    }

    /// One for keys and one for values.
    pub(crate) fn pair(device: &D) -> Result<[Self; 2]> {
        Ok([Self::new(device)?, Self::new(device)?])
    }

    pub(crate) fn pack_pair<'a>(
        [for_k, for_v]: &'a mut [Self; 2],
        device: &D,
        [k, v]: [Operand<'a, D, T>; 2],
        problems: [&Problem; 2],
    ) -> Result<[Operand<'a, D, T>; 2]> {
        Ok([for_k.pack(device, k, Role::K, problems)?, for_v.pack(device, v, Role::V, problems)?])
    }

    /// The part of `from`, an operand of `source`, that belongs to `shard`.
    pub(crate) fn pack<'a>(
        &'a mut self,
        device: &D,
        from: Operand<'a, D, T>,
        role: Role,
        [source, shard]: [&Problem; 2],
    ) -> Result<Operand<'a, D, T>> {
        let (shape, runs) = (role.shape(shard), || role.runs(source, shard));
        let values =
            pack::<D, T, _>(device, from.values, from.layout, runs, shape, &mut self.values);
        let operand = Operand::new(values?, shape.layout());
        let Some(Scales { values, layout, per_row }) = from.scales else { return Ok(operand) };
        let shape = shape.of_scales(per_row);
        let values = pack::<D, f32, _>(device, values, layout, runs, shape, &mut self.scales)?;
        Ok(operand.with_scales(Scales { values, layout: shape.layout(), per_row }))
    }

    /// What was last received.
    pub(crate) fn received(&self) -> Operand<'_, D, T> {
        let operand = Operand::new(&self.values[0..self.shape.len()], self.shape.layout());
        if T::DTYPE != DType::I8 {
            return operand;
        }
        let (shape, per_row) = (self.shape.of_scales(self.per_row), self.per_row);
        let values = &self.scales[0..shape.len()];
        operand.with_scales(Scales { values, layout: shape.layout(), per_row })
    }
}

/// Borrows from `from` if the runs already lie there as on the wire, and else copies to `buffer`.
fn pack<'a, D: Device, T: Element, Runs: Iterator<Item = Run>>(
    device: &D,
    from: &'a D::Slice<T>,
    layout: Layout,
    runs: impl Fn() -> Runs,
    shape: Shape,
    buffer: &'a mut D::Buffer<T>,
) -> Result<&'a D::Slice<T>> {
    let wire = shape.layout();
    let start = runs().next().map_or(0, |run| run.source.offset(layout));
    let is_in_place = |run: Run| {
        (run.tokens == 1 || layout.token == wire.token)
            && run.source.offset(layout) == start + run.shard.offset(wire)
    };
    if runs().all(is_in_place) {
        return Ok(&from[start..start + shape.len()]);
    }
    let to = device.scratch::<T>(buffer, shape.len())?;
    for Run { source, shard, tokens } in runs() {
        let (from_stride, to_stride) = (layout.token, wire.token);
        let block = Block { rows: tokens, width: shape.dim, from_stride, to_stride };
        copy::<D, T>(device, (from, source.offset(layout)), (to, shard.offset(wire)), block)?;
    }
    Ok(to)
}

/// Copies a block from an offset in one slice to an offset in another.
pub(crate) fn copy<D: Device, T: Element>(
    device: &D,
    (from, from_start): (&D::Slice<T>, usize),
    (to, to_start): (&mut D::Slice<T>, usize),
    block: Block,
) -> Result<()> {
    let (from_end, to_end) = (from.len(), to.len());
    Ok(device.copy::<T>(&from[from_start..from_end], &mut to[to_start..to_end], block)?)
}

/// The other end of a transfer.
#[derive(Clone, Copy)]
pub(crate) enum Peer {
    Rank(usize),
    /// Every rank, for the root of a broadcast; that root, for the others.
    Broadcast {
        root: usize,
    },
}

/// Transfers of operands that start together.
pub(crate) struct Mail<'a, D: Device, T: Storage> {
    values: Vec<Transfer<'a, D, T>>,
    scales: Vec<Transfer<'a, D, f32>>,
}

impl<'a, D: Device, T: Storage> Mail<'a, D, T> {
    pub(crate) fn new() -> Self {
        Self { values: Vec::new(), scales: Vec::new() }
    }

    /// Adds an operand that is packed for the wire.
    pub(crate) fn send(&mut self, operand: Operand<'a, D, T>, to: Peer) {
        self.values.push(to.send(operand.values));
        self.scales.extend(operand.scales.map(|scales| to.send(scales.values)));
    }

    pub(crate) fn send_pair(&mut self, operands: [Operand<'a, D, T>; 2], to: Peer) {
        operands.into_iter().for_each(|operand| self.send(operand, to));
    }

    pub(crate) fn receive_pair(
        &mut self,
        device: &D,
        [k, v]: &'a mut [Parcel<D, T>; 2],
        shapes: [Shape; 2],
        per_row: [usize; 2],
        from: Peer,
    ) -> Result<()> {
        self.receive(device, k, shapes[0], per_row[0], from)?;
        self.receive(device, v, shapes[1], per_row[1], from)
    }

    pub(crate) fn receive(
        &mut self,
        device: &D,
        parcel: &'a mut Parcel<D, T>,
        shape: Shape,
        per_row: usize,
        from: Peer,
    ) -> Result<()> {
        (parcel.shape, parcel.per_row) = (shape, per_row);
        self.values.push(from.receive(device.scratch::<T>(&mut parcel.values, shape.len())?));
        if T::DTYPE == DType::I8 {
            let len = shape.of_scales(per_row).len();
            self.scales.push(from.receive(device.scratch::<f32>(&mut parcel.scales, len)?));
        }
        Ok(())
    }

    /// Runs `work` on the device while the operands travel.
    pub(crate) fn during(
        self,
        device: &D,
        comm: &impl Comm<D>,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.overlap(comm, |poll| device.polling(poll, work))
    }

    /// Like [`during`](Self::during), with `other` under way on a second communicator.
    pub(crate) fn during_both<U: Storage>(
        self,
        other: Mail<'_, D, U>,
        device: &D,
        comms: [&impl Comm<D>; 2],
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.overlap(comms[0], |poll| {
            other.overlap(comms[1], |poll_other| {
                let poll_both = || {
                    poll();
                    poll_other();
                };
                device.polling(&poll_both, work)
            })
        })
    }

    /// The scales are few, and go first.
    fn overlap(
        mut self,
        comm: &impl Comm<D>,
        work: impl FnOnce(&dyn Fn()) -> Result<()>,
    ) -> Result<()> {
        if T::DTYPE == DType::I8 {
            comm.overlap(&mut self.scales, |_| ())?;
        }
        comm.overlap(&mut self.values, work)?
    }
}

impl Peer {
    fn send<D: Device, T: Element>(self, data: &D::Slice<T>) -> Transfer<'_, D, T> {
        match self {
            Self::Rank(to) => Transfer::Send { data, to },
            Self::Broadcast { .. } => Transfer::SendToAll { data },
        }
    }

    fn receive<D: Device, T: Element>(self, data: &mut D::Slice<T>) -> Transfer<'_, D, T> {
        match self {
            Self::Rank(from) => Transfer::Receive { data, from },
            Self::Broadcast { root } => Transfer::Broadcast { data, root },
        }
    }
}
