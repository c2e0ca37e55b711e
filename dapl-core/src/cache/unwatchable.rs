//! Memory that could lately not be watched. Finding that out again may mean reading all of `/proc/self/maps`.

use std::collections::VecDeque;
use std::ops::Range;

const REMEMBERED: usize = 16;
/// Other memory may have been mapped there since, so after so many uses the kernel is asked again.
const TRUSTED_USES: u32 = 256;

#[derive(Default)]
pub(super) struct Unwatchable(VecDeque<Entry>);

struct Entry {
    pages: Range<usize>,
    uses: u32,
}

impl Unwatchable {
    pub fn add(&mut self, pages: Range<usize>) {
        self.0.truncate(REMEMBERED - 1);
        self.0.push_front(Entry { pages, uses: 0 });
    }

    /// Whether `pages` are probably among them.
    pub fn include(&mut self, pages: &Range<usize>) -> bool {
        let Some(index) = self.0.iter().position(|entry| entry.pages == *pages) else { return false };
        self.0[index].uses += 1;
        if self.0[index].uses == TRUSTED_USES {
            self.0.remove(index);
        }
        true
    }
}
