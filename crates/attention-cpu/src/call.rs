use std::ops::Range;

use headspan_attention::{Order, Problem, Rows, Sequence};
use headspan_simd::{Real, Target, Widen};
use headspan_tensor::{Cpu, SharedSlice};

use crate::TILE;
use crate::partial::Row;
use crate::sight::Dense;
use crate::source::{Number, Source, Stored, Tile};

/// Queries of any type that widens to `R`.
pub(crate) trait Queries<R>: Sync {
    /// Widens some tokens of a head, times the call's scale, into rows `stride` apart.
    fn load(&self, call: &Call<R>, place: (Rows, usize, Range<usize>), to: &mut [R], stride: usize);
}

impl<Q: Widen> Queries<Q::Real> for &dyn Source<Q> {
    fn load(
        &self,
        call: &Call<Q::Real>,
        (rows, head, tokens): (Rows, usize, Range<usize>),
        to: &mut [Q::Real],
        stride: usize,
    ) {
        self.tile(rows, head, tokens).widen(
            call.target,
            Real::from_f64(call.problem.scale),
            to,
            stride,
        );
    }
}

/// One KV head of one sequence. Its *rows* are its queries, token by token and, within a token,
/// the query heads of the group.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Group {
    pub(crate) queries: Rows,
    pub(crate) keys: Rows,
    pub(crate) kv_head: usize,
}

impl Group {
    /// The keys of a tile that exist.
    pub(crate) fn tile_keys(self, tile: usize) -> Range<usize> {
        tile * TILE..self.keys.len.min((tile + 1) * TILE)
    }
}

/// What does not depend on the type of the keys: the problem, its queries and its output.
pub(crate) struct Call<'a, R> {
    pub(crate) cpu: &'a Cpu,
    pub(crate) target: Target,
    pub(crate) lanes: usize,
    /// Whether products round their factors to bf16, and add them in pairs. `R` is f32 then.
    pub(crate) paired: bool,
    pub(crate) problem: &'a Problem,
    /// The problem's dense mask, or one that the caller has lent instead.
    pub(crate) dense: Option<Dense<'a>>,
    pub(crate) queries: &'a dyn Queries<R>,
    pub(crate) order: Order,
    pub(crate) values: SharedSlice<'a, R>,
    pub(crate) masses: Masses<SharedSlice<'a, R>>,
}

/// What an output keeps of each row's softmax, beside its values.
pub(crate) enum Masses<S> {
    None,
    LogSumExp(S),
    /// The output is a partial result.
    Partial {
        max: S,
        sum: S,
    },
}

impl<S> Masses<S> {
    pub(crate) fn map<T>(self, convert: impl Fn(S) -> T) -> Masses<T> {
        match self {
            Self::None => Masses::None,
            Self::LogSumExp(logs) => Masses::LogSumExp(convert(logs)),
            Self::Partial { max, sum } => Masses::Partial { max: convert(max), sum: convert(sum) },
        }
    }
}

impl<R: Number> Call<'_, R> {
    /// The groups of the sequences that `wanted` picks.
    pub(crate) fn groups(&self, wanted: impl Fn(&Sequence) -> bool) -> impl Iterator<Item = Group> {
        let sequences = self.problem.placed().filter(move |(sequence, ..)| wanted(sequence));
        sequences.flat_map(|(_, queries, keys)| {
            (0..self.problem.heads.kv).map(move |kv_head| Group { queries, keys, kv_head })
        })
    }

    pub(crate) fn rows(&self, group: Group) -> usize {
        group.queries.len * self.problem.heads.group()
    }

    pub(crate) fn sequence(&self, group: Group) -> &Sequence {
        &self.problem.sequences[group.queries.sequence]
    }

    /// The query head and the token of a row.
    pub(crate) fn locate(&self, group: Group, row: usize) -> (usize, usize) {
        let size = self.problem.heads.group();
        (group.kv_head * size + row % size, row / size)
    }

    /// `dim`, rounded up to whole vectors.
    pub(crate) fn padded(&self, dim: usize) -> usize {
        dim.next_multiple_of(self.lanes)
    }

    /// Loads the queries of `rows` as `[rows, padded key_dim]`, with the scale folded in. It goes
    /// head by head, so that the cache misses of a head's tokens overlap.
    pub(crate) fn load_queries(&self, group: Group, rows: Range<usize>, to: &mut [R]) {
        let (size, dim) = (self.problem.heads.group(), self.padded(self.problem.heads.key_dim));
        for (index, row) in rows.clone().take(size).enumerate() {
            let (head, token) = self.locate(group, row);
            let tokens = token..token + (rows.end - row).div_ceil(size);
            self.queries.load(
                self,
                (group.queries, head, tokens),
                &mut to[index * dim..],
                size * dim,
            );
        }
    }

    /// Writes a row that has seen all its keys.
    ///
    /// # Safety
    /// No other thread may be writing the same row.
    pub(crate) unsafe fn write(&self, group: Group, row: usize, result: Row<R>) {
        let (head, token) = self.locate(group, row);
        let (heads, dim) = (self.problem.heads.query, self.problem.heads.value_dim);
        let index = self.order.row(group.queries, heads, head, token);
        // SAFETY: different rows have different indices, and the caller has this row to itself.
        let to = unsafe { self.values.part(index * dim..(index + 1) * dim) };
        // SAFETY: as above.
        let set = |part: &SharedSlice<R>, value| unsafe { part.part(index..index + 1)[0] = value };
        match &self.masses {
            Masses::None => result.finish(to),
            Masses::LogSumExp(logs) => {
                result.finish(to);
                set(logs, result.log_sum_exp());
            }
            Masses::Partial { max, sum } => {
                result.scale(Real::from_f64(1.0), to);
                // Which of 0 and −0 is the maximum depends on the path.
                set(max, result.max + R::ZERO);
                set(sum, result.sum);
            }
        }
    }
}

/// The keys and the values of a call.
pub(crate) struct KeyValues<'a, E> {
    pub(crate) keys: &'a dyn Source<E>,
    pub(crate) values: &'a dyn Source<E>,
}

impl<E: Stored> KeyValues<'_, E> {
    pub(crate) fn key_tile(&self, group: Group, tile: usize) -> Tile<'_, E> {
        self.keys.tile(group.keys, group.kv_head, group.tile_keys(tile))
    }

    pub(crate) fn value_tile(&self, group: Group, tile: usize) -> Tile<'_, E> {
        self.values.tile(group.keys, group.kv_head, group.tile_keys(tile))
    }
}
