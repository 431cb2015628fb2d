//! A cache's pages: shared among sequences, copied on write, and used again once freed.

use std::sync::Arc;

use headspan_tensor::Pages;

use crate::Result;

/// The most freed pages that are kept for the next prompt, which then has no faults to take.
const SPARE_BYTES: usize = 256 << 20;

pub(super) type Page = Arc<Pages>;

#[derive(Debug)]
pub(super) struct Pool {
    page_words: usize,
    in_use: usize,
    spare: Vec<Page>,
}

impl Pool {
    pub(super) const fn new(page_words: usize) -> Self {
        Self { page_words, in_use: 0, spare: Vec::new() }
    }

    /// The pages that some sequence holds, each counted once.
    pub(super) const fn in_use(&self) -> usize {
        self.in_use
    }

    /// A page with stale contents and no other holder.
    pub(super) fn take(&mut self) -> Result<Page> {
        let page =
            self.spare.pop().map_or_else(|| Pages::new(self.page_words).map(Arc::new), Ok)?;
        self.in_use += 1;
        Ok(page)
    }

    /// Lets go of a page, which is free once its last holder has.
    pub(super) fn release(&mut self, page: Page) {
        if Arc::strong_count(&page) == 1 {
            self.in_use -= 1;
            if self.spare.len() < SPARE_BYTES / size_of::<u32>() / self.page_words.max(1) {
                self.spare.push(page);
            }
        }
    }

    /// The words of a page, which is first replaced by a copy if it has other holders.
    pub(super) fn writable<'a>(&mut self, page: &'a mut Page) -> Result<&'a mut [u32]> {
        const ALONE: &str = "a page from the pool has one holder";
        if Arc::strong_count(page) > 1 {
            let mut copy = self.take()?;
            Arc::get_mut(&mut copy).expect(ALONE).copy_from_slice(page);
            *page = copy;
        }
        Ok(Arc::get_mut(page).expect(ALONE))
    }
}
