//! A private copy of a process's memory, which fills as it is used.

use rustc_hash::FxHashMap;

use super::calculation::truncate;
use crate::address::RunningAddr;

pub const PAGE_SIZE: usize = 4096;
/// The most pages in one view.
const MAX_PAGES: usize = 1024;
const RECENT: usize = 256;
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
    /// A bit for each byte. They mean nothing while the page is all known.
    unknown: [u8; PAGE_SIZE / 8 + SLACK],
}

/// A page in use.
#[derive(Clone, Copy)]
struct Frame {
    number: u64,
    /// Into the view's pages.
    index: u32,
    /// As nearly all are, which saves looking at their marks.
    is_all_known: bool,
}

/// Each access gives `None` if it would fault, or if the view is full.
#[derive(Clone)]
pub struct MemoryView {
    /// Those beyond the ones in use are kept for later. Boxes, so that growing moves none of them.
    #[allow(clippy::vec_box)]
    pages: Vec<Box<PrivatePage>>,
    /// By page number.
    frames: FxHashMap<u64, Frame>,
    recent: [Frame; RECENT],
}

const NO_FRAME: Frame = Frame { number: u64::MAX, index: 0, is_all_known: true };

impl Default for MemoryView {
    fn default() -> Self {
        Self { pages: Vec::new(), frames: FxHashMap::default(), recent: [NO_FRAME; RECENT] }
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
        self.frames.clear();
        self.recent.fill(NO_FRAME);
    }

    #[inline(always)]
    fn frame(&mut self, address: u64, source: &mut dyn PageSource) -> Option<Frame> {
        let number = address / PAGE_SIZE as u64;
        let recent = self.recent[number as usize % RECENT];
        if recent.number == number { Some(recent) } else { self.fetch(number, source) }
    }

    #[cold]
    fn fetch(&mut self, number: u64, source: &mut dyn PageSource) -> Option<Frame> {
        if let Some(&frame) = self.frames.get(&number) {
            self.recent[number as usize % RECENT] = frame;
            return Some(frame);
        }
        let index = self.frames.len();
        if index == self.pages.len() && index < MAX_PAGES {
            self.pages.push(Box::new(PrivatePage { bytes: [0; _], unknown: [0; _] }));
        }
        source
            .fill(RunningAddr::new(number * PAGE_SIZE as u64), self.pages.get_mut(index)?.bytes.first_chunk_mut()?)?;
        Some(self.note(Frame { number, index: index as u32, is_all_known: true }))
    }

    fn note(&mut self, frame: Frame) -> Frame {
        self.frames.insert(frame.number, frame);
        self.recent[frame.number as usize % RECENT] = frame;
        frame
    }

    #[cold]
    fn start_marks(&mut self, frame: Frame) {
        self.pages[frame.index as usize].unknown = [0; _];
        self.note(Frame { is_all_known: false, ..frame });
    }

    /// Up to 8 bytes, and a bit for each that is unknown.
    #[inline(always)]
    pub(super) fn load(&mut self, address: u64, width: u8, source: &mut dyn PageSource) -> Option<(u64, u8)> {
        let offset = address as usize % PAGE_SIZE;
        if offset + usize::from(width) > PAGE_SIZE {
            return self.load_across(address, width, source);
        }
        let frame = self.frame(address, source)?;
        let page = &mut self.pages[frame.index as usize];
        let unknown = if frame.is_all_known {
            0
        } else {
            u16::from_le_bytes(*page.marks(offset)) >> (offset % 8) & byte_bits(width)
        };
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
        let frame = self.frame(address, source)?;
        if frame.is_all_known && unknown != 0 {
            self.start_marks(frame);
        }
        let page = &mut self.pages[frame.index as usize];
        let (word, mask) = (page.word(offset), truncate(u64::MAX, width));
        *word = (u64::from_le_bytes(*word) & !mask | value & mask).to_le_bytes();
        if !frame.is_all_known || unknown != 0 {
            let (marks, mask) = (page.marks(offset), byte_bits(width) << (offset % 8));
            *marks = (u16::from_le_bytes(*marks) & !mask | u16::from(unknown) << (offset % 8) & mask).to_le_bytes();
        }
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
        self.frames.keys().map(|number| RunningAddr::new(number * PAGE_SIZE as u64)).collect()
    }

    /// The first known byte of a page in use that is not as in `truth`.
    #[cfg(test)]
    pub(super) fn difference(&self, start: RunningAddr, truth: &PageBytes) -> Option<usize> {
        let frame = self.frames[&(start.get() / PAGE_SIZE as u64)];
        let page = &self.pages[frame.index as usize];
        let is_known = |at: usize| frame.is_all_known || page.unknown[at / 8] >> (at % 8) & 1 == 0;
        let is_wrong = |&at: &usize| page.bytes[at] != truth[at] && is_known(at);
        (page.bytes[..PAGE_SIZE] != *truth).then(|| (0..PAGE_SIZE).find(is_wrong))?
    }
}
