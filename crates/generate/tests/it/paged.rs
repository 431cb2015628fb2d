//! A model with a real paged cache, which fails the test if its scheduler overfills it.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use headspan_generate::{Candidate, Capabilities, Error, Feed, Limits, Model, Wanted};

pub(crate) const PAGE: usize = 8;
pub(crate) const VOCABULARY: u32 = 12;

pub(crate) struct Paged {
    pub(crate) capabilities: Capabilities,
    pub(crate) running: usize,
    /// Shakes the logits, to make a draft model that is sometimes wrong.
    pub(crate) shake: f32,
    pub(crate) tokens_fed: usize,
    /// Fails once, after it has cached this many tokens in all.
    pub(crate) fails_at: Option<usize>,
    sequences: HashMap<usize, Sequence>,
}

#[derive(Clone, Default)]
struct Sequence {
    len: usize,
    pages: Vec<Rc<[u32; PAGE]>>,
}

impl Paged {
    pub(crate) fn new(pages: usize) -> Self {
        let mut capabilities = Capabilities::new(10);
        (capabilities.page_tokens, capabilities.pages, capabilities.step_tokens) =
            (PAGE, pages, 40);
        (capabilities.forks, capabilities.verifies_exactly) = (true, true);
        Self {
            capabilities,
            running: 6,
            shake: 0.0,
            tokens_fed: 0,
            fails_at: None,
            sequences: HashMap::new(),
        }
    }

    pub(crate) fn pages_in(&self, pool: usize) -> usize {
        let held = self.sequences.iter().filter(|&(&id, _)| self.pool(id) == pool);
        held.flat_map(|(_, held)| &held.pages).map(Rc::as_ptr).collect::<HashSet<_>>().len()
    }

    fn tokens(&self, id: usize) -> Vec<u32> {
        let Sequence { len, pages } = &self.sequences[&id];
        pages.iter().flat_map(|page| **page).take(*len).collect()
    }

    /// Every logit depends on every token. The favourite depends on the last two alone, so that
    /// replies repeat themselves, and lookup has something to find.
    fn logits(&self, seen: &[u32]) -> Vec<Candidate> {
        let hash = |seed: u32, tokens: &[u32]| {
            tokens.iter().fold(seed, |hash, &id| (hash ^ id).wrapping_mul(0x0100_0193)) >> 20
        };
        let favourite = hash(7, &seen[seen.len().saturating_sub(2)..]) % VOCABULARY;
        let logit = |id: u32| {
            let [own, shaken] = [0, 99].map(|seed| hash((seed + id) << 9, seen) as f32 / 4096.0);
            4.0 * own + 3.3 * f32::from(id == favourite) + self.shake * shaken
        };
        (0..VOCABULARY).map(|id| Candidate { id, logit: logit(id) }).collect()
    }
}

impl Model for Paged {
    type Error = Error;

    fn limits(&self) -> Limits {
        Limits { vocabulary: VOCABULARY as usize, context: 1000, sequences: self.running }
    }

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn pool(&self, sequence: usize) -> usize {
        sequence % self.capabilities.pools
    }

    fn feed(&mut self, feeds: &[Feed<'_>], _: Wanted) -> Result<Vec<Vec<Candidate>>, Error> {
        for &Feed { sequence, tokens } in feeds {
            assert!(sequence < self.capabilities.sequences && !tokens.is_empty());
            self.tokens_fed += tokens.len();
            let Sequence { len, pages } = self.sequences.entry(sequence).or_default();
            for &token in tokens {
                pages.resize_with(pages.len().max(*len / PAGE + 1), Rc::default);
                Rc::make_mut(&mut pages[*len / PAGE])[*len % PAGE] = token;
                *len += 1;
            }
            assert!(self.pages_in(self.pool(sequence)) <= self.capabilities.pages);
        }
        if self.fails_at.take_if(|tokens| *tokens <= self.tokens_fed).is_some() {
            return Err(Error::NotFinite);
        }
        Ok(feeds.iter().map(|feed| self.logits(&self.tokens(feed.sequence))).collect())
    }

    fn truncate(&mut self, sequence: usize, len: usize) -> Result<(), Error> {
        let held = self.sequences.entry(sequence).or_default();
        held.len = held.len.min(len);
        if self.capabilities.forks || len == 0 {
            held.pages.truncate(len.div_ceil(PAGE));
        }
        Ok(())
    }

    fn fork(&mut self, from: usize, to: usize, len: usize) -> Result<usize, Error> {
        assert!(self.capabilities.forks && self.pool(from) == self.pool(to));
        assert!(len <= self.tokens(from).len());
        self.sequences.insert(to, self.sequences[&from].clone());
        self.truncate(to, len).map(|()| len)
    }
}
