//! Split attention as one call on tensors.

use headspan_attention::{Attention, Options, Problem, Shapes, Storage, Tensors};
use headspan_comm::Comm;
use headspan_tensor::{Device, Tensor};

use super::{SplitAttention, agree};
use crate::{Error, Result, Split};

impl<D, A, C, Q, K> SplitAttention<D, A, C, Q, K>
where
    D: Device,
    A: Attention<D>,
    C: Comm<D>,
    Q: Storage,
    K: Storage<Accumulator = Q::Accumulator>,
{
    /// Plans and computes in one call. Rank 0 gives the tensors and gets the result, shaped like
    /// the queries with the values' width last. The others give and get `None`. All give the same
    /// `split` and `options`. The [crate's front page](crate) has an example.
    ///
    /// # Errors
    /// On every rank, if the shapes and the options do not go together, the ranks disagree, or the
    /// tensors are not on rank 0 alone.
    pub fn compute(
        kernel: A,
        comm: &C,
        split: &Split,
        tensors: Option<&Tensors<D, Q, K>>,
        options: &Options,
    ) -> Result<Option<Tensor<D, Q::Accumulator>>> {
        let device = kernel.device().clone();
        let shapes = shapes_of_root(&device, comm, tensors)?;
        let problem = agreed_problem(&device, comm, shapes, options)?;
        let mut attention = Self::new(kernel, comm, &problem, split)?;
        let result = match tensors {
            Some(tensors) => Some(tensors.attend_with(&device, &problem, |call| {
                attention.attend_from_root(Some(call))?;
                // The call's temporary buffers are freed next.
                attention.wait()
            })?),
            None => {
                attention.attend_from_root(None)?;
                attention.wait()?;
                None
            }
        };
        Ok(result)
    }

    fn wait(&self) -> Result<()> {
        Ok(self.grid.world().wait()?)
    }
}

/// What a rank tells the others of one tensor: its number of axes, and the first four of them.
const WORDS: usize = 5;

/// Tells every rank the shapes of rank 0's tensors, or why there are none to use.
fn shapes_of_root<D: Device, Q: Storage, K: Storage>(
    device: &D,
    comm: &impl Comm<D>,
    tensors: Option<&Tensors<D, Q, K>>,
) -> Result<Shapes> {
    let mut own = vec![u64::from(tensors.is_some())];
    for shape in tensors.map_or([&[][..]; 3], |all| [all.q.shape(), all.k.shape(), all.v.shape()]) {
        let words = [shape.len()].into_iter().chain(shape.iter().copied()).chain([0; WORDS]);
        own.extend(words.take(WORDS).map(|word| word as u64));
    }
    let all = agree::gather(device, comm, &own)?;
    let is_wrong = |(rank, words): (usize, &[u64])| (words[0] == 1) != (rank == 0);
    if let Some(rank) = all.chunks(own.len()).enumerate().position(is_wrong) {
        return Err(Error::NotOnRoot { rank });
    }
    let [q, k, v] = [0, 1, 2].map(|index| {
        let words = &all[1 + index * WORDS..][..WORDS];
        let mut shape = Vec::from_iter(words[1..].iter().map(|&len| len as usize));
        shape.resize(words[0] as usize, 0);
        shape
    });
    Ok(Shapes::new(&q, &k, &v)?)
}

/// Fails on every rank if the options of any do not suit the shapes, so that none is left waiting.
fn agreed_problem<D: Device>(
    device: &D,
    comm: &impl Comm<D>,
    shapes: Shapes,
    options: &Options,
) -> Result<Problem> {
    let problem = options.check_exact_mask(shapes).and_then(|()| options.problem(shapes));
    let verdict = vec![("whether the options suit the tensors", problem.is_ok().into())];
    let agreement = agree::check(device, comm, &verdict);
    let problem = problem?;
    agreement.map(|()| problem)
}
