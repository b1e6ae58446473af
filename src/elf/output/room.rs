//! Making room for more program headers.
//!
//! Strip tools want the table right behind the ELF header, so it grows there, also if a tool has moved it away. What lies
//! in its way must be known only to headers and dynamic tags:
//!
//! - Notes move on within the first page, which is all that a core dump keeps of a file.
//! - The interpreter's name goes to the new read-only segment.
//! - So do the loader's tables, all together: programs measure one table by the start of the next.
//!
//! If that is not enough, a file with fixed addresses grows downward, and gets a new first page. The last resort is
//! to do with fewer headers, by letting new segments share one.

use std::ops::Range;

use anyhow::{Context, Result};
use object::elf as abi;

use crate::address::{AddrRange, FileOffset, OldAddr};
use crate::elf::{Elf, Section};

pub const HEADER_SIZE: u64 = 64;
pub const PROGRAM_HEADER_SIZE: u64 = 56;
const FIRST_PAGE: FileOffset = FileOffset::new(PAGE);
const PAGE: u64 = 4096;

/// The kernel maps nothing below this address by default.
const LOWEST_ADDRESS: OldAddr = OldAddr::new(0x10000);

/// What an output asks for.
pub struct Needs<'d> {
    /// New loaded segments.
    pub segments: usize,
    /// The least alignment of the new code.
    pub code_align: u64,
    /// Whether code, data or a dynamic symbol names one of these addresses.
    pub is_named: &'d dyn Fn(Range<OldAddr>) -> bool,
}

#[derive(Default)]
pub struct Room {
    /// How many new loaded segments get a header.
    pub segments: usize,
    /// The end of the program headers and of the free slot behind them.
    pub table_end: FileOffset,
    /// The notes that move, each with its new file offset.
    pub notes: Vec<(usize, FileOffset)>,
    /// The sections that go to the new read-only segment, each with its offset there.
    pub displaced: Vec<(usize, u64)>,
    /// Old addresses whose bytes stay, although no old section covers them any more.
    pub vacated: Vec<Range<OldAddr>>,
    /// The number of bytes put in front of the first segment.
    pub prefix: u64,
}

impl Room {
    /// `align` is what the distance between addresses and file offsets has to be a multiple of.
    pub fn find(elf: &Elf, needs: &Needs, align: u64) -> Result<Self> {
        anyhow::ensure!(elf.loads()[0].offset == FileOffset::ZERO, "the ELF header is not loaded");
        let front = Front::new(elf, needs.is_named);
        let others = elf.segments.len() + usize::from(elf.segment(abi::PT_GNU_EH_FRAME).is_none());
        let table_end = |more: usize| FileOffset::new(HEADER_SIZE + (others + more) as u64 * PROGRAM_HEADER_SIZE);
        // patchelf 0.14 corrupts a file that has no free slot after the table.
        let in_place = |segments: usize| {
            let plans = [1, 0]
                .into_iter()
                .flat_map(|spare| [LoaderTables::Stay, LoaderTables::Move].map(|tables| (spare, tables)));
            let mut rooms =
                plans.filter_map(|(spare, tables)| front.grow_in_place(table_end(segments + spare), tables));
            Some(Self { segments, ..rooms.next()? })
        };
        // A note that stays divides its segment.
        let is_fixed_note = |placed: &&FrontSection| placed.is_note() && front.is_named(placed.offsets.clone());
        let more = needs.segments + 1 + 2 * front.sections.iter().filter(is_fixed_note).count();
        in_place(needs.segments)
            .or_else(|| Some(Self { segments: needs.segments, ..front.grow_downward(table_end(more), align)? }))
            .or_else(|| (1..needs.segments).rev().find_map(in_place))
            .context("there is no room for more program headers: the program refers to what lies behind them")
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum LoaderTables {
    Stay,
    Move,
}

/// A section of the first segment.
struct FrontSection<'e> {
    index: usize,
    section: &'e Section<'e>,
    offsets: Range<FileOffset>,
}

impl FrontSection<'_> {
    fn is_note(&self) -> bool {
        self.section.kind == abi::SHT_NOTE
    }
}

struct Front<'e> {
    elf: &'e Elf<'e>,
    is_named: &'e dyn Fn(Range<OldAddr>) -> bool,
    /// By offset.
    sections: Vec<FrontSection<'e>>,
}

impl<'e> Front<'e> {
    fn new(elf: &'e Elf<'e>, is_named: &'e dyn Fn(Range<OldAddr>) -> bool) -> Self {
        let first = elf.loads()[0].addresses();
        let inside =
            |section: &Section| section.is_loaded() && !section.data.is_empty() && first.contains(&section.address);
        let placed = |(index, section): (usize, &'e Section)| {
            inside(section).then(|| FrontSection { index, section, offsets: section.offsets() })
        };
        let mut sections: Vec<_> = elf.sections.iter().enumerate().filter_map(placed).collect();
        sections.sort_by_key(|placed| placed.offsets.start);
        Self { elf, is_named, sections }
    }

    fn addresses(&self, offsets: Range<FileOffset>) -> Range<OldAddr> {
        let base = self.elf.image().start;
        base + offsets.start.get()..base + offsets.end.get()
    }

    /// The address just behind something that is named counts as the end of that.
    fn is_named(&self, offsets: Range<FileOffset>) -> bool {
        let before = self.sections.iter().find(|placed| placed.offsets.end == offsets.start && placed.is_note());
        let is_end = before.is_some_and(|note| (self.is_named)(self.addresses(note.offsets.clone())));
        (self.is_named)(self.addresses(offsets.start + u64::from(is_end)..offsets.end))
    }

    /// The notes of each note segment.
    fn note_runs(&self) -> impl Iterator<Item = &[FrontSection<'e>]> {
        let segment_of = |placed: &FrontSection| {
            let mut segments = self.elf.segments.iter();
            segments.position(|notes| notes.kind == abi::PT_NOTE && notes.addresses().contains(&placed.section.address))
        };
        let runs = self.sections.chunk_by(move |a, b| a.is_note() && b.is_note() && segment_of(a) == segment_of(b));
        runs.filter(|run| run[0].is_note())
    }

    /// The first of the loader's tables, and those that follow it without anything between.
    fn tables(&self) -> &[FrontSection<'e>] {
        let is_table = |placed: &FrontSection| self.elf.is_loader_table(placed.section);
        self.sections.chunk_by(|a, b| is_table(a) == is_table(b)).find(|run| is_table(&run[0])).unwrap_or_default()
    }

    /// The offset up to which notes may go. The first segment can grow into the padding behind it.
    fn limit(&self) -> FileOffset {
        let (first, later) = (&self.elf.loads()[0], &self.elf.loads()[1..]);
        let is_padded =
            first.memory_size == first.file_size && later.iter().all(|load| load.address >= first.address + PAGE);
        let stored = later.iter().filter(|load| load.file_size > 0).map(|load| load.offset);
        stored.fold(if is_padded { FIRST_PAGE } else { FIRST_PAGE.min(first.offsets().end) }, Ord::min)
    }

    fn grow_in_place(&self, table_end: FileOffset, tables: LoaderTables) -> Option<Room> {
        if table_end > self.limit() {
            return None;
        }
        let is_in_the_way = |placed: &FrontSection| placed.offsets.start < table_end;
        let tables = if tables == LoaderTables::Move { self.tables() } else { &[] };
        let interpreter = self.sections.iter().find(|placed| {
            self.elf.is_interpreter(placed.section) && is_in_the_way(placed) && !self.is_named(placed.offsets.clone())
        });
        // Each group of notes that moves as one, and the place that it must have to stay next to the others.
        let mut groups = Vec::new();
        for run in self.note_runs().filter(|run| is_in_the_way(&run[0])) {
            let moving = if self.is_named(span(run)) {
                run.iter().take_while(|note| is_in_the_way(note)).count()
            } else {
                run.len()
            };
            if self.is_named(span(&run[..moving])) {
                return None;
            }
            groups.push((&run[..moving], (moving < run.len()).then(|| span(run).end)));
        }
        groups.sort_by_key(|group| group.1.is_none());

        let leaving = || groups.iter().flat_map(|group| group.0).chain(tables).chain(interpreter);
        let staying = self.sections.iter().filter(|placed| leaving().all(|other| other.index != placed.index));
        let mut taken: Vec<_> = staying.map(|placed| placed.offsets.clone()).collect();
        if taken.first().is_some_and(|first| first.start < table_end) {
            return None;
        }
        let mut room = Room { table_end, ..Room::default() };
        let mut written = table_end;
        for &(notes, place) in &groups {
            let offsets = first_fit(notes, place.unwrap_or(table_end), &taken);
            if offsets.end > self.limit() || place.is_some_and(|place| place != offsets.start) {
                return None;
            }
            room.notes.extend(shifted(notes, offsets.start));
            written = written.max(offsets.end);
            taken.push(offsets);
        }
        if let Some(Range { start, end }) = (!tables.is_empty()).then(|| span(tables)) {
            if start < written && self.is_named(start..written.min(end)) {
                return None;
            }
            room.vacated.extend((written < end).then(|| self.addresses(written.max(start)..end)));
            let first = FileOffset::new(start.get() % alignment(tables));
            room.displaced.extend(shifted(tables, first).map(|(index, offset)| (index, offset.get())));
        }
        let end = room.displaced.last().map_or(0, |&(index, offset)| offset + self.elf.sections[index].size);
        room.displaced.extend(interpreter.map(|placed| (placed.index, end.next_multiple_of(placed.section.align))));
        Some(room)
    }

    /// The old first page stays whole. The notes that nothing names get copies in the new one.
    fn grow_downward(&self, table_end: FileOffset, align: u64) -> Option<Room> {
        let first = &self.elf.loads()[0];
        let fits = |&prefix: &u64| !self.elf.is_position_independent() && first.address >= LOWEST_ADDRESS + prefix;
        let prefix = [align, PAGE].map(|unit| table_end.align_up(unit).get()).into_iter().find(fits)?;
        let mut room = Room { table_end, prefix, ..Room::default() };
        let headers = self.sections.first().map_or(first.offsets().end, |placed| placed.offsets.start);
        room.vacated.push(self.addresses(FileOffset::ZERO..headers));
        let is_free = |placed: &FrontSection| !self.is_named(placed.offsets.clone());
        // A core dump has to hold the build id.
        if self.sections.iter().any(|placed| placed.section.name == ".note.gnu.build-id" && !is_free(placed)) {
            return None;
        }
        let mut next = table_end;
        for notes in self.note_runs().flat_map(|run| run.chunk_by(|a, b| is_free(a) == is_free(b))) {
            let offsets = first_fit(notes, next, &[]);
            if is_free(&notes[0]) && offsets.end <= FIRST_PAGE {
                room.notes.extend(shifted(notes, offsets.start));
                room.vacated.push(self.addresses(span(notes)));
                next = offsets.end;
            }
        }
        room.vacated.dedup_by(|next, kept| {
            let is_joined = next.start - kept.end < 8;
            kept.end = if is_joined { next.end } else { kept.end };
            is_joined
        });
        Some(room)
    }
}

/// `sections` are by offset, and there is at least one.
fn span(sections: &[FrontSection]) -> Range<FileOffset> {
    sections[0].offsets.start..sections[sections.len() - 1].offsets.end
}

fn alignment(sections: &[FrontSection]) -> u64 {
    sections.iter().map(|placed| placed.section.align).fold(1, u64::max)
}

/// The index and the offset of each section, if the first one is at `start`.
fn shifted(sections: &[FrontSection], start: FileOffset) -> impl Iterator<Item = (usize, FileOffset)> {
    sections.iter().map(move |placed| (placed.index, start + (placed.offsets.start - sections[0].offsets.start)))
}

/// The lowest offsets from `from` on that are free, and keep each of the sections aligned.
fn first_fit(sections: &[FrontSection], from: FileOffset, taken: &[Range<FileOffset>]) -> Range<FileOffset> {
    let (old, align) = (span(sections), alignment(sections));
    let at = |from: FileOffset| (from + old.start.distance_from(from) as u64 % align).span(old.size());
    let mut offsets = at(from);
    while let Some(other) = taken.iter().find(|other| other.start < offsets.end && offsets.start < other.end) {
        offsets = at(other.end);
    }
    offsets
}
