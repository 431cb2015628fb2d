use std::fmt::Debug;

use headspan_attention::{Attention, Layout, Operand, Order, Output, Problem, Serial, Storage};
use headspan_attention_cuda::{CudaAttention, Rung};
use headspan_cuda::Cuda;
use headspan_tensor::{DType, Device, Element, Slice};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

pub(crate) fn gpu() -> Cuda {
    Cuda::new(0).unwrap()
}

/// Whether to try this rung. `test-gpu` names one at a time, so that none hides another.
fn is_chosen(rung: Rung) -> bool {
    std::env::var("HEADSPAN_TEST_KERNEL").ok().is_none_or(|name| name == rung.name())
}

/// Tells `test-gpu` that the test does not apply, unless one of `rungs` is chosen.
pub(crate) fn skip_unless_chosen(rungs: impl IntoIterator<Item = Rung>) {
    if !rungs.into_iter().any(is_chosen) {
        std::process::exit(77);
    }
}

/// A kernel held to each rung that the card has. Decode comes first anyway, so its kernel is left
/// free, and takes the batches that mix rungs.
pub(crate) fn rungs() -> impl Iterator<Item = (Rung, CudaAttention)> {
    let gpu = gpu();
    let capability = gpu.card().capability;
    let held = move |rung| match (rung, CudaAttention::new(gpu.clone()).unwrap()) {
        (Rung::Decode, free) => (rung, free),
        (_, free) => (rung, free.with_rung(rung).unwrap()),
    };
    let present = Rung::ALL.iter().copied().filter(move |rung| rung.runs_on(capability));
    skip_unless_chosen(present.clone());
    present.filter(|&rung| is_chosen(rung)).map(held)
}

/// Values of unit variance.
pub(crate) fn random<T: Element>(len: usize, seed: u64) -> Vec<T> {
    let mut rng = SmallRng::seed_from_u64(seed);
    (0..len).map(|_| T::from_f64(rng.random_range(-1.73..1.73))).collect()
}

/// NaN fails, and an infinity must be matched exactly.
#[track_caller]
pub(crate) fn assert_close(actual: &[f64], expected: &[f64], tolerance: f64, context: &dyn Debug) {
    assert_eq!(actual.len(), expected.len());
    let close = |(a, e): (&f64, &f64)| a == e || (a - e).abs() <= tolerance;
    if let Some(index) = actual.iter().zip(expected).position(|pair| !close(pair)) {
        panic!("{context:?}: element {index} is {}, not {}", actual[index], expected[index]);
    }
}

pub(crate) fn widened<T: Element>(values: &[T]) -> Vec<f64> {
    values.iter().map(|value| value.to_f64()).collect()
}

/// The bound on a result's error. Tensor cores take weights rounded to the type of the values, each
/// within half a unit in its last place, and no value here is above 1.73.
pub(crate) fn tolerance(stored: DType, rungs: &[Rung]) -> f64 {
    let rounds = rungs.iter().any(|&rung| rung != Rung::Plain);
    match stored {
        DType::F64 => 1e-12,
        DType::Bf16 if rounds => 1.73 / 256.0,
        DType::F16 if rounds => 1.73 / 2048.0,
        _ => 1e-5,
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Answer {
    pub(crate) values: Vec<f64>,
    pub(crate) log_sum_exp: Vec<f64>,
}

/// Q, K and V, with NaN wherever the problem has no use for a value.
pub(crate) struct Inputs<Q, K> {
    problem: Problem,
    order: Order,
    layouts: [Layout; 3],
    pub(crate) q: Vec<Q>,
    pub(crate) k: Vec<K>,
    pub(crate) v: Vec<K>,
}

impl<Q: Storage, K: Storage<Accumulator = Q::Accumulator>> Inputs<Q, K> {
    /// Head-major inputs are padded to equal lengths. Queries hold numbers that `K` holds too.
    pub(crate) fn new(problem: &Problem, order: Order, seed: u64) -> Self {
        let (heads, placed) = (problem.heads, problem.placed().collect::<Vec<_>>());
        let shapes =
            [(heads.query, heads.key_dim), (heads.kv, heads.key_dim), (heads.kv, heads.value_dim)];
        let [q, k, v] = [0, 1, 2].map(|index| {
            let (count, width) = shapes[index];
            let rows = |sequence: usize| [placed[sequence].1, placed[sequence].2][index.min(1)];
            let room = (0..placed.len()).map(|sequence| rows(sequence).len).max().unwrap_or(0) + 3;
            let layout = match order {
                Order::TokenMajor => Layout::packed(count, width),
                Order::HeadMajor => Layout::batched(count, room, width),
            };
            let mut values = vec![K::from_f64(f64::NAN); placed.len() * count * room * width];
            let numbers = random::<K>(values.len(), seed + index as u64);
            for (place, (sequence, queries, _)) in placed.iter().enumerate() {
                for (head, token) in
                    (0..count).flat_map(|h| (0..rows(place).len).map(move |t| (h, t)))
                {
                    let sees = |(head, query)| {
                        let (query, key) = (sequence.queries.at(query), sequence.keys.at(token));
                        problem.mask.bias(sequence, problem.first_head + head, query, key).is_some()
                    };
                    let group = head * heads.group()..(head + 1) * heads.group();
                    if index == 0
                        || group.flat_map(|h| (0..queries.len).rev().map(move |q| (h, q))).any(sees)
                    {
                        let start = layout.offset(rows(place), head, token);
                        values[start..][..width].copy_from_slice(&numbers[start..][..width]);
                    }
                }
            }
            (layout, values)
        });
        let queries = q.1.iter().map(|value| Q::from_f64(value.to_f64())).collect();
        Self {
            problem: problem.clone(),
            order,
            layouts: [q.0, k.0, v.0],
            q: queries,
            k: k.1,
            v: v.1,
        }
    }

    pub(crate) fn answer<D: Device>(&self, kernel: &mut impl Attention<D>) -> Answer {
        self.answer_after(kernel, 0).unwrap()
    }

    /// Writes the result `margin` elements into a buffer of NaN, of which no other may change.
    pub(crate) fn answer_after<D: Device>(
        &self,
        kernel: &mut impl Attention<D>,
        margin: usize,
    ) -> headspan_attention::Result<Answer> {
        let (device, plan) = (kernel.device().clone(), kernel.plan(&self.problem).unwrap());
        let (q, [k, v]) = (
            device.buffer(&self.q).unwrap(),
            [&self.k, &self.v].map(|x| device.buffer(x).unwrap()),
        );
        let rows = self.problem.rows();
        let len = rows * self.problem.heads.value_dim;
        let nan = vec![Q::Accumulator::from_f64(f64::NAN); margin + len + rows + 500];
        let mut all = device.buffer(&nan).unwrap();
        let (values, log_sum_exp) = all[margin..margin + len + rows].split_at_mut(len);
        let out = Output::partial(values, log_sum_exp).in_order(self.order);
        let q = Operand::<D, Q>::new(&q, self.layouts[0]);
        let (k, v) =
            (Operand::<D, K>::new(&k, self.layouts[1]), Operand::<D, K>::new(&v, self.layouts[2]));
        kernel.attend(&plan, q, k, v, out)?;

        let all = widened(&device.to_vec::<Q::Accumulator>(&all).unwrap());
        assert!(
            all[..margin].iter().chain(&all[margin + len + rows..]).all(|x| x.is_nan()),
            "a stray write"
        );
        Ok(Answer {
            values: all[margin..][..len].into(),
            log_sum_exp: all[margin + len..][..rows].into(),
        })
    }

    /// Holds each rung that takes part of the problem against the reference, and returns those.
    pub(crate) fn check(&self, margin: usize) -> Vec<Rung> {
        let (expected, mut used) = (self.answer(&mut Serial::default()), Vec::new());
        for (rung, mut kernel) in rungs() {
            let context = (rung, self.order, &self.problem);
            let actual = match self.answer_after(&mut kernel, margin) {
                // A window may leave keys unseen between the queries of an interleaved shard.
                Err(error) if self.problem.mask.window.is_some() => {
                    assert!(error.to_string().contains("no unseen key"), "{context:?}: {error}");
                    continue;
                }
                outcome => outcome.unwrap(),
            };
            assert_close(
                &actual.values,
                &expected.values,
                tolerance(K::DTYPE, kernel.last_rungs()),
                &context,
            );
            let rounding = if K::DTYPE == DType::F64 { 1e-12 } else { 1e-4 };
            assert_close(&actual.log_sum_exp, &expected.log_sum_exp, rounding, &context);
            used.extend(kernel.last_rungs().iter().filter(|&&last| last == rung));
            if rung == Rung::Plain && !self.might_be_fast() {
                break;
            }
        }
        used
    }

    fn might_be_fast(&self) -> bool {
        K::DTYPE.size() == 2 && self.problem.heads.key_dim.is_multiple_of(64)
    }
}
