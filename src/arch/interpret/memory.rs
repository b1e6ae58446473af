//! A private copy of a process's memory, which fills as it is used.

use rustc_hash::FxHashMap;

use super::calculation::truncate;
use crate::address::RunningAddr;

pub const PAGE_SIZE: usize = 4096;
/// The most pages in one view.
const MAX_PAGES: usize = 1024;
const RECENT: usize = 128;
/// Lets a word be read or written at any offset of a page.
const SLACK: usize = 8;

pub type PageBytes = [u8; PAGE_SIZE];

pub trait PageSource {
    /// `None` if the page cannot be read.
    fn fill(&mut self, start: RunningAddr, page: &mut PageBytes) -> Option<()>;
}

#[derive(Clone)]
struct PrivatePage {
    bytes: [u8; PAGE_SIZE + SLACK],
    /// A bit for each byte.
    unknown: [u8; PAGE_SIZE / 8 + SLACK],
}

/// Each access gives `None` if it would fault, or if the view is full.
#[derive(Clone)]
pub struct MemoryView {
    /// Those beyond the ones in use are kept for later. Boxes, so that growing moves none of them.
    #[allow(clippy::vec_box)]
    pages: Vec<Box<PrivatePage>>,
    /// Indices into `pages`, by page number.
    indices: FxHashMap<u64, usize>,
    recent: [(u64, usize); RECENT],
}

const NO_PAGE: (u64, usize) = (u64::MAX, 0);

impl Default for MemoryView {
    fn default() -> Self {
        Self { pages: Vec::new(), indices: FxHashMap::default(), recent: [NO_PAGE; RECENT] }
    }
}

/// A bit for each of `width` bytes.
#[inline(always)]
fn byte_bits(width: u8) -> u16 {
    (1 << width) - 1
}

impl PrivatePage {
    #[inline(always)]
    fn marks(&mut self, offset: usize) -> &mut [u8; 2] {
        self.unknown[offset / 8..].first_chunk_mut().expect("there is slack")
    }

    #[inline(always)]
    fn word(&mut self, offset: usize) -> &mut [u8; 8] {
        self.bytes[offset..].first_chunk_mut().expect("there is slack")
    }
}

impl MemoryView {
    pub fn clear(&mut self) {
        self.indices.clear();
        self.recent.fill(NO_PAGE);
    }

    #[inline(always)]
    fn page(&mut self, address: u64, source: &mut dyn PageSource) -> Option<&mut PrivatePage> {
        let number = address / PAGE_SIZE as u64;
        let (held, index) = self.recent[number as usize % RECENT];
        let index = if held == number { index } else { self.fetch(number, source)? };
        Some(&mut self.pages[index])
    }

    #[cold]
    fn fetch(&mut self, number: u64, source: &mut dyn PageSource) -> Option<usize> {
        let index = self.indices.get(&number).copied().unwrap_or(self.indices.len());
        if index == self.indices.len() {
            if index == self.pages.len() && index < MAX_PAGES {
                self.pages.push(Box::new(PrivatePage { bytes: [0; _], unknown: [0; _] }));
            }
            let page = self.pages.get_mut(index)?;
            source.fill(RunningAddr::new(number * PAGE_SIZE as u64), page.bytes.first_chunk_mut()?)?;
            page.unknown = [0; _];
            self.indices.insert(number, index);
        }
        self.recent[number as usize % RECENT] = (number, index);
        Some(index)
    }

    /// Up to 8 bytes, and a bit for each that is unknown.
    #[inline(always)]
    pub(super) fn load(&mut self, address: u64, width: u8, source: &mut dyn PageSource) -> Option<(u64, u8)> {
        let offset = address as usize % PAGE_SIZE;
        if offset + usize::from(width) > PAGE_SIZE {
            return self.load_across(address, width, source);
        }
        let page = self.page(address, source)?;
        let unknown = u16::from_le_bytes(*page.marks(offset)) >> (offset % 8) & byte_bits(width);
        Some((truncate(u64::from_le_bytes(*page.word(offset)), width), unknown as u8))
    }

    #[cold]
    fn load_across(&mut self, address: u64, width: u8, source: &mut dyn PageSource) -> Option<(u64, u8)> {
        (0..width).try_fold((0, 0), |(value, unknown), index| {
            let (byte, is_unknown) = self.load(address.wrapping_add(index.into()), 1, source)?;
            Some((value | byte << (8 * index), unknown | is_unknown << index))
        })
    }

    #[inline(always)]
    pub(super) fn store(
        &mut self,
        address: u64,
        (value, unknown): (u64, u8),
        width: u8,
        source: &mut dyn PageSource,
    ) -> Option<()> {
        let offset = address as usize % PAGE_SIZE;
        if offset + usize::from(width) > PAGE_SIZE {
            return self.store_across(address, (value, unknown), width, source);
        }
        let page = self.page(address, source)?;
        let (word, mask) = (page.word(offset), truncate(u64::MAX, width));
        *word = (u64::from_le_bytes(*word) & !mask | value & mask).to_le_bytes();
        let (marks, mask) = (page.marks(offset), byte_bits(width) << (offset % 8));
        *marks = (u16::from_le_bytes(*marks) & !mask | u16::from(unknown) << (offset % 8) & mask).to_le_bytes();
        Some(())
    }

    #[cold]
    fn store_across(
        &mut self,
        address: u64,
        (value, unknown): (u64, u8),
        width: u8,
        source: &mut dyn PageSource,
    ) -> Option<()> {
        (0..width).try_for_each(|index| {
            self.store(address.wrapping_add(index.into()), (value >> (8 * index), unknown >> index), 1, source)
        })
    }

    /// `None` also if any byte is unknown.
    pub fn word(&mut self, address: RunningAddr, source: &mut dyn PageSource) -> Option<u64> {
        self.load(address.get(), 8, source).and_then(|(value, unknown)| (unknown == 0).then_some(value))
    }

    /// The start of each page in use.
    #[cfg(test)]
    pub(super) fn page_starts(&self) -> Vec<RunningAddr> {
        self.indices.keys().map(|number| RunningAddr::new(number * PAGE_SIZE as u64)).collect()
    }

    /// The first known byte of a page in use that is not as in `truth`.
    #[cfg(test)]
    pub(super) fn difference(&self, start: RunningAddr, truth: &PageBytes) -> Option<usize> {
        let page = &self.pages[self.indices[&(start.get() / PAGE_SIZE as u64)]];
        let is_wrong = |&at: &usize| page.bytes[at] != truth[at] && page.unknown[at / 8] >> (at % 8) & 1 == 0;
        (page.bytes[..PAGE_SIZE] != *truth).then(|| (0..PAGE_SIZE).find(is_wrong))?
    }
}
