//! Split attention on arrays, ranks that disagree, and a kernel that knows no extension.

use std::time::Duration;

use headspan_attention::*;
use headspan_attention_cpu::CpuAttention;
use headspan_comm::Comm;
use headspan_parallel::{Error, Split, SplitAttention, Strategy};
use headspan_tensor::Cpu;
use headspan_tensor::ndarray::{Array4, ArrayD};

const STRATEGIES: [Strategy; 4] =
    [Strategy::Rows, Strategy::Headwise, Strategy::Sequence, Strategy::Hybrid];

fn arrays(queries: usize) -> [Array4<f64>; 3] {
    [(2, 4, queries, 6), (2, 2, 300, 6), (2, 2, 300, 3)].map(|shape| {
        Array4::from_shape_fn(shape, |(a, b, c, d)| {
            ((a + 3 * b + c * c + 7 * d * shape.3) as f64).sin()
        })
    })
}

/// What each of four ranks gets, when each has its own options.
fn on_ranks<A: Attention>(
    kernel: fn() -> A,
    strategy: Strategy,
    [q, k, v]: &[Array4<f64>; 3],
    options: impl Fn(usize) -> Options + Sync,
) -> Vec<Result<Option<ArrayD<f64>>, Error>> {
    headspan_comm_shm::run(4, Duration::from_secs(60), |comm| {
        let (tensors, split) = (Tensors::from_arrays(q, k, v)?, Split::new(strategy));
        let on_root = (comm.rank() == 0).then_some(&tensors);
        let result =
            SplitAttention::compute(kernel(), &comm, &split, on_root, &options(comm.rank()))?;
        Ok(result.map(|result| result.into_array()))
    })
}

fn single_threaded() -> CpuAttention {
    CpuAttention::new(Cpu::single_threaded())
}

fn assert_equals_one_rank<A: Attention>(kernel: fn() -> A, options: &Options) {
    // Few queries travel to the keys, and many stay while the keys travel.
    for arrays in [arrays(3), arrays(170)] {
        let [q, k, v] = &arrays;
        let mut reference = single_threaded().with_algorithm(Algorithm::Serial);
        let expected = reference.compute(q, k, v, options).unwrap().into_dyn();
        for strategy in STRATEGIES {
            let mut results = on_ranks(kernel, strategy, &arrays, |_| options.clone());
            let errors = results.remove(0).unwrap().unwrap() - &expected;
            assert!(errors.iter().all(|error| error.abs() < 1e-12), "{strategy}: {options:?}");
            assert!(results.into_iter().all(|result| result.unwrap().is_none()));
        }
    }
}

fn extended_masks() -> [Mask; 2] {
    [
        Mask::around(90, 40).with_top_left().with_alibi([0.04, 0.03, 0.02, 0.01]),
        Mask::causal().with_key_lengths([299, 131]),
    ]
}

#[test]
fn every_extension_works_under_every_strategy() {
    for mask in extended_masks() {
        assert_equals_one_rank(single_threaded, &Options::new(mask).with_softcap(0.8));
    }
    let ragged = Options::new(Mask::causal()).with_lengths([(2, 300), (3, 77)]);
    assert_equals_one_rank(single_threaded, &ragged);
}

#[test]
fn ranks_that_disagree_all_name_what_differs() {
    let dense = |bias| DenseMask::new([1; 4], DenseValues::F32(vec![bias])).unwrap();
    let biased = |bias| Options::new(Mask::none().with_dense(dense(bias)));
    let plain = Options::default;
    for (root, others, what) in [
        (Options::new(Mask::causal()), plain(), "whether the mask is causal"),
        (plain(), plain().with_scale(0.1), "the scale"),
        (plain().with_softcap(3.0), plain(), "the soft cap"),
        (biased(1.0), biased(2.0), "the dense mask"),
    ] {
        let options = |rank| if rank == 0 { root.clone() } else { others.clone() };
        for outcome in on_ranks(single_threaded, Strategy::Sequence, &arrays(3), options) {
            assert_eq!(
                outcome.unwrap_err().to_string(),
                format!("ranks 0 and 1 disagree on {what}")
            );
        }
    }
}

#[test]
fn a_mistake_on_one_rank_fails_all_at_once() {
    let options = |rank| Options::default().with_scale(if rank == 2 { f64::NAN } else { 1.0 });
    let outcomes = on_ranks(single_threaded, Strategy::Rows, &arrays(3), options);
    assert!(matches!(outcomes[2], Err(Error::Attention(headspan_attention::Error::Scale(_)))));
    assert!(
        [0, 1, 3]
            .iter()
            .all(|&rank| matches!(outcomes[rank], Err(Error::Disagree { rank: 2, .. })))
    );

    let outcomes = headspan_comm_shm::run(2, Duration::from_secs(60), |comm| {
        let (nothing, split) = (None::<&Tensors<Cpu, f32, f32>>, Split::default());
        SplitAttention::compute(single_threaded(), &comm, &split, nothing, &Options::default())
    });
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(Error::NotOnRoot { rank: 0 }))));
}

/// A kernel that checks nothing, and reads only the fields that a problem had before extensions.
#[derive(Default)]
struct Unaware(Serial);

impl Attention for Unaware {
    type Plan = Problem;
    type Cache = ();

    fn device(&self) -> &Cpu {
        self.0.device()
    }

    fn replan(&mut self, problem: &Problem, plan: &mut Problem) -> Result<()> {
        *plan = Problem::new(problem.heads, []).with_scale(problem.scale);
        (plan.first_head, plan.sequences) = (problem.first_head, problem.sequences.clone());
        (plan.mask.causal, plan.mask.window) = (problem.mask.causal, problem.mask.window);
        plan.mask.dense = problem.mask.dense.clone();
        Ok(())
    }

    fn attend<Q: Storage, K: Storage<Accumulator = Q::Accumulator>>(
        &mut self,
        plan: &Problem,
        q: Operand<Cpu, Q>,
        k: Operand<Cpu, K>,
        v: Operand<Cpu, K>,
        out: Output<Cpu, Q::Accumulator>,
    ) -> Result<()> {
        self.0.attend(plan, q, k, v, out)
    }

    fn merge<A: Accumulator>(&mut self, a: &mut [A], b: &mut [A], c: &[A], d: &[A]) -> Result<()> {
        merge(a, b, c, d)
    }

    fn cache(&mut self, _: CacheShape) -> Result<()> {
        unimplemented!()
    }

    fn reserve(&mut self, (): &mut (), _: &Problem) -> Result<u64> {
        unimplemented!()
    }

    fn append(
        &mut self,
        (): &mut (),
        _: usize,
        _: &Problem,
        _: Operand<Cpu, f32>,
        _: Operand<Cpu, f32>,
    ) -> Result<()> {
        unimplemented!()
    }

    fn attend_cached(
        &mut self,
        (): &(),
        _: usize,
        _: &Problem,
        _: Operand<Cpu, f32>,
        _: Output<Cpu, f32>,
    ) -> Result<()> {
        unimplemented!()
    }

    fn export<T: Storage>(
        &mut self,
        (): &(),
        _: usize,
        _: &Problem,
        _: &mut [T],
        _: &mut [T],
    ) -> Result<()> {
        unimplemented!()
    }

    fn truncate(&mut self, (): &mut (), _: usize, _: usize) {}
}

#[test]
fn a_kernel_without_extensions_is_right_or_refused() {
    for mask in extended_masks() {
        assert_equals_one_rank(Unaware::default, &Options::new(mask));
    }
    let capped = |_| Options::default().with_softcap(1.0);
    for outcome in on_ranks(Unaware::default, Strategy::Sequence, &arrays(3), capped) {
        assert_eq!(outcome.unwrap_err().to_string(), "this kernel does not support soft-capping");
    }
}
