//! The prefix cache: a record of the tokens and pages in each of a model's sequences.
//!
//! A sequence is *busy* while a task has it. Afterwards it stays, *idle*, so that a later prompt
//! can start from its tokens: by taking it over, or by a fork that shares its pages. When pages run
//! out, the sequence that has been idle longest loses them, from its end. A page that others share
//! lives on in them, so the least recently used pages go first.

use std::collections::HashSet;
use std::sync::Arc;

use crate::{Capabilities, Model};

/// Fewer tokens than this are not worth a fork, which copies a page, nor worth keeping.
const FEW_TOKENS: usize = 16;

/// A model, with the record of its KV cache.
#[derive(Debug)]
pub(crate) struct Cache<M> {
    pub(crate) model: M,
    pub(crate) capabilities: Capabilities,
    /// By id, as far as they have been used.
    sequences: Vec<Sequence>,
    /// By pool.
    used_pages: Vec<usize>,
    /// Counts the sequences that were released.
    clock: u64,
}

#[derive(Debug, Default)]
struct Sequence {
    pool: usize,
    tokens: Vec<u32>,
    /// The tokens that the model has. The rest are in the step that is being planned.
    computed: usize,
    pages: Vec<Page>,
    is_busy: bool,
    released_at: u64,
}

/// Stands for one of the model's pages, and counts the sequences that share it.
type Page = Arc<()>;

/// How a new task could start in one pool.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Offer {
    pub(crate) pool: usize,
    /// The tokens that it need not compute.
    pub(crate) cached: usize,
    /// Whether some of those are still to be computed in this step, so that it should wait.
    pub(crate) is_pending: bool,
    /// The sequence that has those tokens, and the one that the task gets. They may be the same.
    from: usize,
    to: usize,
}

impl<M: Model> Cache<M> {
    pub(crate) fn new(model: M) -> Self {
        let mut capabilities = model.capabilities();
        let Capabilities { page_tokens, pools, sequences, step_tokens, .. } = &mut capabilities;
        for count in [page_tokens, pools, sequences, step_tokens] {
            *count = (*count).max(1);
        }
        let used_pages = vec![0; capabilities.pools];
        Self { model, capabilities, sequences: Vec::new(), used_pages, clock: 0 }
    }

    /// The most tokens in one sequence.
    pub(crate) fn capacity(&self) -> usize {
        self.capabilities.pages.saturating_mul(self.capabilities.page_tokens)
    }

    pub(crate) fn tokens(&self, id: usize) -> &[u32] {
        &self.sequences[id].tokens
    }

    pub(crate) fn pool(&self, id: usize) -> usize {
        self.sequences[id].pool
    }

    pub(crate) fn used_pages(&self) -> usize {
        self.used_pages.iter().sum()
    }

    /// The pages of busy sequences, which cannot be evicted.
    pub(crate) fn held_pages(&self) -> usize {
        (0..self.capabilities.pools).map(|pool| self.held_with(pool, &[])).sum()
    }

    /// The best start in `pool` for a task of `len` tokens, of which those in `reusable` may come
    /// from the cache. `None` if the busy sequences leave no room for it.
    pub(crate) fn offer(&mut self, pool: usize, reusable: &[u32], len: usize) -> Option<Offer> {
        let (to, Capabilities { forks, page_tokens, pages, .. }) =
            (self.vacancy(pool)?, self.capabilities);
        let mut best = Offer { pool, cached: 0, is_pending: false, from: to, to };
        let mut soon = best;
        for (from, sequence) in self.in_pool(pool) {
            let common = common_prefix(&sequence.tokens, reusable);
            let (cached, lost) = (common.min(sequence.computed), sequence.tokens.len() - common);
            // Where nothing can be shared, taking over is the only way to reuse.
            let is_cheap = from == to || lost < FEW_TOKENS || !forks && lost <= cached;
            let takes_over = !sequence.is_busy && is_cheap;
            let is_usable = takes_over || forks && cached >= FEW_TOKENS;
            if is_usable
                && (cached > best.cached || cached == best.cached && takes_over && cached > 0)
            {
                best = Offer { cached, from, to: if takes_over { from } else { to }, ..best };
            }
            if forks && common > soon.cached {
                soon = Offer { cached: common, is_pending: true, from, ..soon };
            }
        }
        let offer = if soon.cached >= best.cached + FEW_TOKENS { soon } else { best };
        let shared = &self.sequences[offer.from].pages[..offer.cached / page_tokens];
        let needed = len.div_ceil(page_tokens) - shared.len();
        let fits = |taken: usize| taken + needed <= pages;
        (fits(self.used_pages[pool]) || fits(self.held_with(pool, shared))).then_some(offer)
    }

    /// Gives a busy sequence that starts as the offer said, unless that is pending.
    pub(crate) fn open(&mut self, offer: Offer) -> Result<usize, M::Error> {
        let Offer { from, to, cached, .. } = offer;
        self.truncate(to, if from == to { cached } else { 0 })?;
        if from != to {
            let computed = self.model.fork(from, to, cached)?.min(cached);
            let source = &self.sequences[from];
            let tokens = source.tokens[..computed].to_vec();
            let pages = source.pages[..computed.div_ceil(self.capabilities.page_tokens)].to_vec();
            self.sequences[to] = Sequence { tokens, computed, pages, ..self.sequences[to] };
        }
        self.sequences[to].is_busy = true;
        Ok(to)
    }

    /// Plans to append tokens, evicting idle pages as needed. False if even that leaves no room.
    pub(crate) fn extend(&mut self, id: usize, tokens: &[u32]) -> Result<bool, M::Error> {
        let Capabilities { page_tokens, pages, forks, .. } = self.capabilities;
        let (pool, len) = (self.pool(id), self.tokens(id).len());
        let needed = (len + tokens.len()).div_ceil(page_tokens).max(self.sequences[id].pages.len());
        loop {
            let held = &mut self.sequences[id].pages;
            // Writing to a shared page copies it.
            let copies =
                held.get(len / page_tokens).is_some_and(|page| Arc::strong_count(page) > 1);
            let new = needed - held.len() + usize::from(copies);
            if self.used_pages[pool] + new <= pages {
                held.truncate(needed - new);
                held.resize_with(needed, Page::default);
                self.used_pages[pool] += new;
                self.sequences[id].tokens.extend(tokens);
                return Ok(true);
            }
            let Some(victim) = self.longest_idle(pool) else { return Ok(false) };
            let kept = if forks { self.sequences[victim].pages.len() - 1 } else { 0 };
            self.truncate(victim, kept * page_tokens)?;
        }
    }

    /// Notes that the model has run all that was planned for a sequence.
    pub(crate) fn commit(&mut self, id: usize) {
        self.sequences[id].computed = self.tokens(id).len();
    }

    pub(crate) fn truncate(&mut self, id: usize, len: usize) -> Result<(), M::Error> {
        let sequence = &mut self.sequences[id];
        if len < sequence.tokens.len() {
            self.model.truncate(id, len)?;
            sequence.tokens.truncate(len);
            sequence.computed = sequence.computed.min(len);
            let Capabilities { page_tokens, forks, .. } = self.capabilities;
            let kept =
                if forks || len == 0 { len.div_ceil(page_tokens) } else { sequence.pages.len() };
            let dropped = sequence.pages.drain(kept..);
            self.used_pages[sequence.pool] -= dropped.filter_map(Arc::into_inner).count();
        }
        Ok(())
    }

    /// Makes a sequence idle.
    pub(crate) fn release(&mut self, id: usize) {
        self.clock += 1;
        (self.sequences[id].is_busy, self.sequences[id].released_at) = (false, self.clock);
    }

    /// Forgets all that is not a beginning of `tokens`. No sequence may be busy.
    pub(crate) fn keep_only(&mut self, tokens: &[u32]) -> Result<(), M::Error> {
        (0..self.sequences.len()).try_for_each(|id| {
            let sequence = &self.sequences[id];
            self.truncate(id, common_prefix(&sequence.tokens[..sequence.computed], tokens))
        })
    }

    fn in_pool(&self, pool: usize) -> impl Iterator<Item = (usize, &Sequence)> {
        self.sequences.iter().enumerate().filter(move |(_, sequence)| sequence.pool == pool)
    }

    /// A sequence to give out: an empty one if there is any, or else the one longest idle.
    fn vacancy(&mut self, pool: usize) -> Option<usize> {
        let is_empty = |sequence: &Sequence| !sequence.is_busy && sequence.tokens.is_empty();
        if let Some((id, _)) = self.in_pool(pool).find(|(_, sequence)| is_empty(sequence)) {
            return Some(id);
        }
        for id in self.sequences.len()..self.capabilities.sequences {
            let its_pool = self.model.pool(id) % self.capabilities.pools;
            self.sequences.push(Sequence { pool: its_pool, ..Sequence::default() });
            if its_pool == pool {
                return Some(id);
            }
        }
        self.longest_idle(pool)
    }

    fn longest_idle(&self, pool: usize) -> Option<usize> {
        let idle = self.in_pool(pool).filter(|(_, s)| !s.is_busy && !s.tokens.is_empty());
        idle.min_by_key(|(_, sequence)| sequence.released_at).map(|(id, _)| id)
    }

    /// The distinct pages among `more` and those of a pool's busy sequences.
    fn held_with(&self, pool: usize, more: &[Page]) -> usize {
        let busy = self.in_pool(pool).filter(|(_, sequence)| sequence.is_busy);
        let pages = busy.flat_map(|(_, sequence)| &sequence.pages).chain(more);
        pages.map(Arc::as_ptr).collect::<HashSet<_>>().len()
    }
}

pub(crate) fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
