//! From the shapes of arrays to a problem.

use crate::{Error, Extension, Heads, Mask, Problem, Result};

/// What to compute, beyond the arrays.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// Which keys each query sees.
    pub mask: Mask,
    /// What each score is multiplied by; `1/√dk` by default.
    pub scale: Option<f64>,
    /// See [`Problem::softcap`].
    pub softcap: Option<f64>,
    /// For a ragged batch, the `(queries, keys)` that each sequence uses from the start of its
    /// arrays. The rest is never read, and gives rows that see no key. A causal mask's diagonal
    /// then ends at each sequence's own last query and key; [`Mask::key_lengths`] leaves it alone.
    pub lengths: Option<Vec<(usize, usize)>>,
    /// For keys that are part of a longer run, the position of their first and the length of the
    /// whole, which is what the mask refers to.
    pub key_part: Option<(usize, usize)>,
    /// Refuses a dense mask that is larger than the arrays. Otherwise its top-left corner is used.
    pub exact_mask: bool,
}

impl Options {
    /// The defaults, with this mask.
    pub fn new(mask: Mask) -> Self {
        Self { mask, ..Self::default() }
    }

    /// Sets [`scale`](Self::scale).
    pub fn with_scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Sets [`softcap`](Self::softcap).
    pub fn with_softcap(self, softcap: f64) -> Self {
        Self { softcap: Some(softcap), ..self }
    }

    /// Sets [`lengths`](Self::lengths).
    pub fn with_lengths(self, lengths: impl IntoIterator<Item = (usize, usize)>) -> Self {
        Self { lengths: Some(lengths.into_iter().collect()), ..self }
    }

    /// Sets [`key_part`](Self::key_part).
    pub fn with_key_part(self, first: usize, total_keys: usize) -> Self {
        Self { key_part: Some((first, total_keys)), ..self }
    }

    /// Sets [`exact_mask`](Self::exact_mask).
    pub fn with_exact_mask(self) -> Self {
        Self { exact_mask: true, ..self }
    }

    /// The problem on arrays of these shapes.
    ///
    /// # Errors
    /// If the shapes and the options do not go together. The error names the one that is wrong.
    pub fn problem(&self, shapes: Shapes) -> Result<Problem> {
        let Shapes { q, k, v } = shapes;
        Error::check_eq("the batch size of k", k[0], q[0])?;
        Error::check_eq("the width of k", k[3], q[3])?;
        Error::check_eq("the batch size of v", v[0], q[0])?;
        Error::check_eq("the number of heads of v", v[1], k[1])?;
        Error::check_eq("the number of tokens of v", v[2], k[2])?;
        let heads = Heads { query: q[1], kv: k[1], key_dim: q[3], value_dim: v[3] };
        let mut problem = Problem::new(heads, self.checked_lengths(shapes)?);
        problem.mask = self.mask.clone();
        (problem.scale, problem.softcap) = (self.scale.unwrap_or(problem.scale), self.softcap);
        if let Some((first, total_keys)) = self.key_part {
            for sequence in &mut problem.sequences {
                let end = first.saturating_add(sequence.total_keys);
                Error::check_at_most("the end of the key part", end, total_keys)?;
                (sequence.keys, sequence.total_keys) = ((first..end).into(), total_keys);
            }
        }
        if let Some(slopes) = &self.mask.alibi {
            Error::check_eq("the number of ALiBi slopes", slopes.len(), q[1])?;
        }
        if let Some(lengths) = &self.mask.key_lengths {
            Error::check_eq("the number of key lengths", lengths.len(), q[0])?;
        }
        problem.validate_with(Extension::ALL)?;
        if self.exact_mask {
            self.check_exact_mask(shapes)?;
        }
        Ok(problem)
    }

    /// `[batch, heads, queries, keys]`: what a dense mask is broadcast to.
    pub fn score_shape(&self, Shapes { q, k, .. }: Shapes) -> [usize; 4] {
        [q[0], q[1], q[2], self.key_part.map_or(k[2], |(_, total_keys)| total_keys)]
    }

    /// Fails unless each axis of the dense mask is 1, or just as long as that of the scores.
    pub fn check_exact_mask(&self, shapes: Shapes) -> Result<()> {
        let Some(dense) = &self.mask.dense else { return Ok(()) };
        Error::check_broadcast(dense.shape(), self.score_shape(shapes))
    }

    fn checked_lengths(&self, Shapes { q, k, .. }: Shapes) -> Result<Vec<(usize, usize)>> {
        let Some(lengths) = &self.lengths else {
            Error::check_at_most("the batch size of q", q[0], Shapes::MOST_SEQUENCES)?;
            return Ok(vec![(q[2], k[2]); q[0]]);
        };
        Error::check_eq("the number of lengths", lengths.len(), q[0])?;
        for &(queries, keys) in lengths {
            Error::check_at_most("a number of queries in `lengths`", queries, q[2])?;
            Error::check_at_most("a number of keys in `lengths`", keys, k[2])?;
        }
        Ok(lengths.clone())
    }
}

/// The shapes of a call's arrays, each as `[batch, heads, tokens, dim]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shapes {
    /// Of the queries.
    pub q: [usize; 4],
    /// Of the keys.
    pub k: [usize; 4],
    /// Of the values.
    pub v: [usize; 4],
}

impl Shapes {
    /// A broadcast array can claim any batch size, but a problem describes each sequence.
    const MOST_SEQUENCES: usize = 1 << 28;

    /// Puts axes of length 1 in front of `[tokens, dim]` and `[heads, tokens, dim]`.
    ///
    /// # Errors
    /// Unless each shape has 2 to 4 axes.
    pub fn new(q: &[usize], k: &[usize], v: &[usize]) -> Result<Self> {
        fn widen(what: &'static str, shape: &[usize]) -> Result<[usize; 4]> {
            Error::check_eq(what, shape.len(), shape.len().clamp(2, 4))?;
            let mut wide = [1; 4];
            wide[4 - shape.len()..].copy_from_slice(shape);
            Ok(wide)
        }
        if q.len() == k.len() && k.len() == v.len() {
            widen("the number of axes", q)?;
        }
        Ok(Self {
            q: widen("the number of axes of q", q)?,
            k: widen("the number of axes of k", k)?,
            v: widen("the number of axes of v", v)?,
        })
    }

    /// The shape of the result: that of the queries, with the width of the values.
    pub const fn result(self) -> [usize; 4] {
        [self.q[0], self.q[1], self.q[2], self.v[3]]
    }
}
