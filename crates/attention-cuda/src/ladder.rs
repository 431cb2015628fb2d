//! Which kernel takes which sequences, and how their keys are split. Nothing here touches a GPU.

use std::fmt;
use std::ops::Range;

use headspan_attention::{Heads, Problem};
use headspan_cuda::Capability;
use headspan_tensor::DType;

use crate::arguments::Sight;

/// The queries of a block of either prefill kernel.
pub(crate) const QUERY_TILE: usize = 128;
/// The query heads that decode serves in one pass over a KV head.
const DECODE_HEADS: usize = 8;
/// A shorter split of a prefill would spend more on its partial result than on its keys.
const LEAST_SPLIT_KEYS: usize = 512;
/// The limit of a grid's second and third dimension.
const MOST_BLOCKS: usize = 65_535;

/// A kernel of the ladder.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rung {
    /// Any floating-point type, width and mask, on any card.
    Plain,
    /// Flash attention on tensor cores, from compute capability 8.0.
    Flash,
    /// Flash attention on `wgmma` and TMA, at compute capability 9.0.
    Hopper,
    /// Split-KV decode of one query, from compute capability 8.0.
    Decode,
}

impl Rung {
    /// Every rung.
    pub const ALL: &[Self] = &[Self::Plain, Self::Flash, Self::Hopper, Self::Decode];

    /// What users call it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::Flash => "flash",
            Self::Hopper => "hopper",
            Self::Decode => "decode",
        }
    }

    /// Whether cards of this generation have it.
    pub fn runs_on(self, capability: Capability) -> bool {
        match self {
            Self::Plain => true,
            Self::Flash | Self::Decode => capability >= Capability::AMPERE,
            Self::Hopper => capability == Capability::HOPPER,
        }
    }
}

impl fmt::Display for Rung {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What the choice needs to know of one sequence.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) queries: usize,
    /// Whether any query sees a key. If not, there are only zeros to write.
    pub(crate) sees_keys: bool,
    pub(crate) sight: Option<Sight>,
}

/// Consecutive sequences that one launch takes.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Run {
    pub(crate) rung: Rung,
    pub(crate) sequences: Range<usize>,
    pub(crate) queries: Range<usize>,
    pub(crate) splits: usize,
    /// For the prefill kernels, which take one sequence and get its lengths as arguments.
    pub(crate) sight: Option<Sight>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Ladder {
    pub(crate) capability: Capability,
    pub(crate) multiprocessors: usize,
    pub(crate) forced: Option<Rung>,
}

/// What the fast kernels need and this problem, on these types, lacks. They round f32 queries.
pub(crate) fn unmet_need(problem: &Problem, query: DType, key: DType) -> Option<&'static str> {
    let (mask, heads) = (&problem.mask, problem.heads);
    let has_sinks = mask.sinks > 0 && mask.window.is_some();
    let needs = [
        (matches!(key, DType::F16 | DType::Bf16), "keys and values in f16 or bf16"),
        (query == key || query == DType::F32, "queries in f32 or in the type of the keys"),
        (
            matches!((heads.key_dim, heads.value_dim), (64, 64) | (128, 128)),
            "keys and values that are both 64 or both 128 wide",
        ),
        (heads.query <= MOST_BLOCKS, "at most 65535 heads"),
        (problem.scale > 0.0 && (problem.scale as f32).is_normal(), "a positive scale"),
        (
            !has_sinks && mask.blocks.is_none() && mask.dense.is_none(),
            "no mask but causality, a window or key lengths",
        ),
        (problem.softcap.is_none() && mask.alibi.is_none(), "no soft-capping and no ALiBi"),
    ];
    needs.into_iter().find_map(|(is_met, need)| (!is_met).then_some(need))
}

/// The blocks that decode starts for each sequence and split.
pub(crate) fn decode_passes(heads: Heads) -> usize {
    heads.kv * heads.group().div_ceil(DECODE_HEADS)
}

impl Ladder {
    /// Why the forced rung cannot take a batch, given what its problem and operands lack.
    pub(crate) fn refusal(self, shapes: &[Shape], unmet_need: Option<&str>) -> Option<String> {
        let forced = self.forced?;
        let is_left_out =
            |&shape: &Shape| shape.sees_keys && self.rung(shape, unmet_need.is_none()) != forced;
        let need = unmet_need.unwrap_or(match forced {
            Rung::Decode => "one query in each sequence",
            _ => {
                "under 8 million queries a sequence, and no unseen key between those that they see"
            }
        });
        shapes.iter().any(is_left_out).then(|| format!("the {forced} kernel needs {need}"))
    }

    /// The launches of a batch. `fast` is whether the problem and operands suit the fast kernels.
    pub(crate) fn runs(
        self,
        heads: Heads,
        shapes: &[Shape],
        fast: bool,
    ) -> impl Iterator<Item = Run> {
        let (mut next, mut first_query) = (0, 0);
        std::iter::from_fn(move || {
            let first = next + shapes[next..].iter().position(|shape| shape.queries > 0)?;
            let rung = self.rung(shapes[first], fast);
            let (most, sight) = match rung {
                Rung::Plain | Rung::Decode => (MOST_BLOCKS, None),
                Rung::Flash | Rung::Hopper => (1, shapes[first].sight),
            };
            let alike = |shape: &&Shape| shape.queries > 0 && self.rung(**shape, fast) == rung;
            let taken = shapes[first..].iter().take(most).take_while(alike);
            let (count, queries) =
                taken.fold((0, 0), |(count, queries), shape| (count + 1, queries + shape.queries));
            let run = Run {
                rung,
                sequences: first..first + count,
                queries: first_query..first_query + queries,
                splits: self.splits(rung, heads, queries, sight),
                sight,
            };
            (next, first_query) = (run.sequences.end, run.queries.end);
            Some(run)
        })
    }

    /// The first that can take the sequence. Decode's choice must not depend on its keys.
    fn rung(self, shape: Shape, fast: bool) -> Rung {
        let prefills = shape.sight.is_some() && shape.queries.div_ceil(QUERY_TILE) <= MOST_BLOCKS;
        [(Rung::Decode, shape.queries == 1), (Rung::Hopper, prefills), (Rung::Flash, prefills)]
            .into_iter()
            .filter(|&(rung, takes)| fast && takes && rung.runs_on(self.capability))
            .map(|(rung, _)| rung)
            .find(|&rung| self.forced.is_none_or(|forced| forced == rung))
            .unwrap_or(Rung::Plain)
    }

    /// As many as fill the card with one wave of blocks.
    fn splits(self, rung: Rung, heads: Heads, queries: usize, sight: Option<Sight>) -> usize {
        let tiles = heads.query * queries.div_ceil(QUERY_TILE);
        let (blocks, per_multiprocessor) = match rung {
            Rung::Plain => return 1,
            Rung::Decode => (decode_passes(heads) * queries, 1),
            Rung::Hopper => (tiles, 1),
            Rung::Flash => (tiles, 2),
        };
        let most = sight.map_or(usize::MAX, |sight| sight.keys as usize / LEAST_SPLIT_KEYS);
        (self.multiprocessors * per_multiprocessor / blocks.max(1)).min(most).max(1)
    }
}

#[cfg(test)]
mod tests {
    use headspan_attention::{Heads, Mask, Problem};
    use headspan_tensor::DType::{Bf16, F16, F32};

    use super::Rung::{Decode, Flash, Hopper, Plain};
    use super::*;

    const H100: Ladder =
        Ladder { capability: Capability::HOPPER, multiprocessors: 132, forced: None };

    fn shapes(lengths: &[(usize, i32)]) -> Vec<Shape> {
        let shape = |&(queries, keys): &(usize, i32)| {
            let sight = (keys > 0).then_some(Sight { keys, ..Sight::default() });
            Shape { queries, sees_keys: queries > 0 && keys > 0, sight }
        };
        lengths.iter().map(shape).collect()
    }

    fn launches(ladder: Ladder, lengths: &[(usize, i32)]) -> Vec<(Rung, Range<usize>, usize)> {
        let shapes = shapes(lengths);
        let runs = ladder.runs(Heads::new(32, 8, 128), &shapes, true);
        runs.map(|run| (run.rung, run.queries, run.splits)).collect()
    }

    #[test]
    fn each_card_takes_its_highest_rung() {
        for (major, minor, prefill, decode) in [
            (7, 5, Plain, Plain),
            (8, 9, Flash, Decode),
            (9, 0, Hopper, Decode),
            (10, 0, Flash, Decode),
        ] {
            let ladder = Ladder { capability: Capability { major, minor }, ..H100 };
            assert_eq!(launches(ladder, &[(4096, 4096)]), [(prefill, 0..4096, 1)]);
            assert_eq!(launches(ladder, &[(1, 4096)])[0].0, decode);
        }
    }

    #[test]
    fn few_queries_on_many_keys_fill_the_card() {
        assert_eq!(launches(H100, &[(128, 32_768)]), [(Hopper, 0..128, 4)]);
        assert_eq!(launches(H100, &[(128, 1100)]), [(Hopper, 0..128, 2)]);
        assert_eq!(launches(H100, &[(128, 128)]), [(Hopper, 0..128, 1)]);
        let flash = Ladder { forced: Some(Flash), ..H100 };
        assert_eq!(launches(flash, &[(128, 32_768)]), [(Flash, 0..128, 8)]);
        for keys in [0, 5, 131_072] {
            assert_eq!(launches(H100, &[(1, keys)]), [(Decode, 0..1, 16)]);
        }
    }

    #[test]
    fn a_ragged_batch_is_cut_into_runs() {
        let batch =
            [(0, 9), (1, 9), (1, 0), (0, 9), (1, 9), (5, 9), (5, 9), (3, 0), (2, 0), (0, 0)];
        assert_eq!(
            launches(H100, &batch),
            [
                (Decode, 0..2, 8),
                (Decode, 2..3, 16),
                (Hopper, 3..8, 1),
                (Hopper, 8..13, 1),
                (Plain, 13..18, 1)
            ]
        );
    }

    #[test]
    fn a_forced_rung_leaves_only_zeros_to_the_plain_one() {
        let decode = Ladder { forced: Some(Decode), ..H100 };
        let refusal = |lengths, need| decode.refusal(&shapes(lengths), need);
        assert_eq!(refusal(&[(1, 9), (0, 9), (3, 0)], None), None);
        assert_eq!(launches(decode, &[(1, 9), (3, 0)]), [(Decode, 0..1, 16), (Plain, 1..4, 1)]);
        let mixed = refusal(&[(1, 9), (5, 9)], None);
        assert_eq!(mixed.unwrap(), "the decode kernel needs one query in each sequence");
        assert_eq!(refusal(&[(1, 9)], Some("more")).unwrap(), "the decode kernel needs more");
        for forced in [None, Some(Plain)] {
            assert_eq!(Ladder { forced, ..H100 }.refusal(&shapes(&[(5, 9)]), Some("more")), None);
        }
    }

    #[test]
    fn what_the_fast_kernels_lack_goes_to_the_plain_one() {
        let problem = || Problem::new(Heads::new(4, 2, 64), [(9, 9)]);
        let suits = |problem: Problem| unmet_need(&problem, Bf16, Bf16).is_none();
        assert!(suits(problem()) && suits(problem().with_mask(Mask::window(3))));
        assert_eq!(unmet_need(&problem(), F32, F16), None);
        assert!(unmet_need(&problem(), Bf16, F16).unwrap().starts_with("queries"));
        assert!(unmet_need(&problem(), F32, F32).unwrap().starts_with("keys"));
        assert!(!suits(problem().with_mask(Mask::window(3).with_sinks(1))));
        assert!(suits(
            problem().with_mask(Mask::around(2, 3).with_top_left().with_key_lengths([4]))
        ));
        assert!(!suits(problem().with_softcap(30.0)));
        assert!(!suits(problem().with_mask(Mask::none().with_alibi([0.5; 4]))));
        assert!(!suits(problem().with_scale(-1.0)) && !suits(problem().with_scale(0.0)));
        assert!(!suits(Problem::new(Heads::new(4, 2, 96), [(9, 9)])));
    }
}
