//! The address map, turned around: from old code to its copies.

use std::ops::Range;

use rayon::prelude::*;
use smallvec::SmallVec;

use crate::map::{AddressMap, Part, Span, SpanKind};
use crate::program::Program;

pub type Ranges = SmallVec<[Range<u64>; 2]>;

/// No call or jump has more bytes.
const LONGEST_BRANCH: u64 = 15;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Byte for byte.
    Copy,
    /// All of it stands for one old instruction.
    Whole,
    /// More of an old instruction that started elsewhere: a call that was inlined.
    Continued,
    /// It has a state but no place in the source.
    Added,
}

#[derive(Clone, Copy)]
struct Piece {
    old: u64,
    new: u64,
    len: u32,
    /// The added bytes that follow. They count as part of the last instruction, so that no debugger stops there.
    tail: u32,
    /// Unless it is a copy: the old bytes that it stands for. One serves for an instruction that runs at once.
    old_len: u8,
    kind: Kind,
}

impl Piece {
    fn of(span: &Span) -> Self {
        let kind = match span.kind {
            SpanKind::Copy => Kind::Copy,
            SpanKind::Recoded => Kind::Whole,
            SpanKind::Added => Kind::Added,
        };
        Self { old: span.old, new: span.new, len: span.len, tail: 0, old_len: 1, kind }
    }

    fn old_end(&self) -> u64 {
        self.old + u64::from(if self.kind == Kind::Copy { self.len } else { self.old_len.into() })
    }

    fn clip(&self, range: &Range<u64>, tail: u32) -> Stretch {
        let (mut old, mut new) = (self.old..self.old_end(), self.new..self.new + u64::from(self.len) + u64::from(tail));
        if self.kind == Kind::Copy && range.start > old.start {
            (old.start, new.start) = (range.start, self.new + (range.start - self.old));
        }
        if self.kind == Kind::Copy && range.end < old.end {
            (old.end, new.end) = (range.end, self.new + (range.end - self.old));
        }
        Stretch { old, new, is_continued: self.kind == Kind::Continued }
    }
}

/// Old code and one copy of it. An instruction in `old` lies as far from the start in `new`.
pub struct Stretch {
    pub old: Range<u64>,
    pub new: Range<u64>,
    /// Whether the old instruction has begun before this stretch.
    pub is_continued: bool,
}

/// New code by old address.
pub struct Table {
    pieces: Vec<Piece>,
    /// For each piece, the highest old end so far.
    reach: Vec<u64>,
}

impl Table {
    fn new(mut pieces: Vec<Piece>) -> Self {
        pieces.par_sort_unstable_by_key(|piece| (piece.old, piece.new, piece.len));
        let mut highest = 0;
        let reach = pieces.iter().map(|piece| {
            highest = piece.old_end().max(highest);
            highest
        });
        Self { reach: reach.collect(), pieces }
    }

    fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = &Piece> {
        let first =
            if range.is_empty() { self.pieces.len() } else { self.reach.partition_point(|&end| end <= range.start) };
        let candidates = self.pieces[first..].iter().take_while(move |piece| piece.old < range.end);
        candidates.filter(move |piece| piece.old_end() > range.start)
    }

    /// The copies of the instructions in `range`.
    pub fn code(&self, range: Range<u64>) -> impl Iterator<Item = Stretch> {
        let pieces = self.overlapping(range.clone()).filter(|piece| piece.kind != Kind::Added);
        pieces.map(move |piece| piece.clip(&range, piece.tail))
    }

    pub fn has_any(&self, ranges: &[Range<u64>]) -> bool {
        ranges.iter().any(|range| self.code(range.clone()).next().is_some())
    }

    /// The new code that belongs to a unit, function or block with these old ranges, in address order.
    pub fn scope(&self, ranges: &[Range<u64>]) -> Ranges {
        let mut new: Ranges = ranges.iter().flat_map(|range| self.code(range.clone())).map(|copy| copy.new).collect();
        new.sort_unstable_by_key(|range| range.start);
        new.dedup_by(|later, earlier| {
            let touches = later.start <= earlier.end;
            if touches {
                earlier.end = earlier.end.max(later.end);
            }
            touches
        });
        new
    }

    /// The new code that runs with registers and stack as they are in `range`. During a call, they are as at its
    /// last byte.
    pub fn states(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let end = range.end;
        let holds = move |piece: &&Piece| piece.len > 0 && (piece.kind == Kind::Copy || piece.old_end() <= end);
        self.overlapping(range.clone()).filter(holds).map(move |piece| piece.clip(&range, 0).new)
    }

    /// Where the copies of the instruction at `old` start.
    pub fn starts(&self, old: u64) -> impl Iterator<Item = u64> {
        self.code(old..old.saturating_add(1)).filter(|copy| !copy.is_continued).map(|copy| copy.new.start)
    }
}

/// One copy of a callee's code in the place of a call.
pub struct Inlined {
    pub call: u64,
    /// The old entry of the callee.
    pub callee: u64,
    pub entry: u64,
    pub table: Table,
}

/// Old code that leads straight to new code. A breakpoint at its start would stop a second time for what the copy
/// does, and one further in would damage the jump.
#[derive(Clone, Debug)]
pub struct Hole {
    pub code: Range<u64>,
    pub is_entry: bool,
    /// Whether more of the function follows.
    pub resumes: bool,
}

pub struct Copies<'a> {
    program: &'a Program<'a>,
    /// Each function's own code. What is inlined into it stands for the call.
    pub table: Table,
    /// By call.
    pub inlined: Vec<Inlined>,
    holes: Vec<Hole>,
}

impl<'a> Copies<'a> {
    pub fn new(program: &'a Program<'a>, map: &AddressMap) -> Self {
        let inlined = find_inlined(program, map);
        let mut entries: Vec<_> = inlined.iter().map(|inlined| inlined.entry).collect();
        entries.sort_unstable();
        let mut pieces = Vec::with_capacity(map.spans.len());
        for part in &map.parts {
            add_pieces(program, &map.spans[part.spans.clone()], part, &entries, &mut pieces);
        }
        Self { program, table: Table::new(pieces), inlined, holes: find_holes(program, map) }
    }

    /// Where the copies of the call or jump that ends at `old` end.
    pub fn ends(&self, old: u64) -> impl Iterator<Item = u64> {
        let ends_there = move |piece: &Piece| piece.old_len == 1 && branch_end(self.program, piece.old) == Some(old);
        self.table.overlapping(old.saturating_sub(LONGEST_BRANCH / 2)..old).filter_map(move |piece| match piece.kind {
            Kind::Copy if piece.old_end() >= old => Some(piece.new + (old - piece.old)),
            Kind::Whole if ends_there(piece) => Some(piece.new + u64::from(piece.len)),
            _ => None,
        })
    }

    /// What is inlined at the calls in `range`.
    pub fn inlined_in(&self, range: &Range<u64>) -> &[Inlined] {
        let rest = &self.inlined[self.inlined.partition_point(|inlined| inlined.call < range.start)..];
        &rest[..rest.iter().take_while(|inlined| inlined.call < range.end).count()]
    }

    /// The holes that overlap `range`.
    pub fn holes(&self, range: &Range<u64>) -> &[Hole] {
        let rest = &self.holes[self.holes.partition_point(|hole| hole.code.end <= range.start)..];
        &rest[..rest.iter().take_while(|hole| hole.code.start < range.end).count()]
    }

    pub fn hole_at(&self, address: u64) -> Option<&Hole> {
        self.holes(&(address..address.saturating_add(1))).first()
    }
}

/// The end of the call or jump at `address`.
fn branch_end(program: &Program, address: u64) -> Option<u64> {
    program.inst_at(address).map(|inst| inst.end())
}

/// `entries` are the new addresses at which inlined calls start.
fn add_pieces(program: &Program, spans: &[Span], part: &Part, entries: &[u64], pieces: &mut Vec<Piece>) {
    let function = program.function_containing(part.function);
    let body = program.region_at(part.function).map_or(0..0, |region| program.region(region).code.clone());
    let (mut last, mut call): (Option<usize>, _) = (None, 0..0);
    for span in spans {
        let mut piece = Piece::of(span);
        if span.call != 0 && span.call != call.start {
            call = span.call..branch_end(program, span.call).unwrap_or(span.call + 1);
        } else if span.call == 0 && piece.kind != Kind::Added {
            call = 0..0;
        }
        if !call.is_empty() {
            let kind = if entries.binary_search(&span.new).is_ok() { Kind::Whole } else { Kind::Continued };
            let len = if span.call == 0 { 0 } else { span.len };
            last = Some(pieces.len());
            pieces.push(Piece { old: call.start, old_len: (call.end - call.start) as u8, len, kind, ..piece });
        }
        if span.call != 0 {
            continue;
        }
        // An added jump may be about to enter another function, whose state means nothing here.
        let is_own = body.contains(&span.old) || program.function_containing(span.old) == function;
        match last.filter(|_| !is_own || piece.kind == Kind::Added) {
            Some(last) => pieces[last].tail += span.len,
            None if is_own && piece.kind != Kind::Added => last = Some(pieces.len()),
            None => {
                (piece.kind, piece.old) = (Kind::Whole, if is_own { span.old } else { part.function });
                last = Some(pieces.len());
            }
        }
        if is_own || last == Some(pieces.len()) {
            pieces.push(piece);
        }
    }
}

/// A debugger knows one entry for each inlined call, so each copy of the callee's entry starts another.
fn find_inlined(program: &Program, map: &AddressMap) -> Vec<Inlined> {
    let spans = map.spans.iter().filter(|span| span.call != 0 && span.kind != SpanKind::Added);
    let callee = |span: &Span| Some(program.function(program.function_containing(span.old)?).address);
    let mut spans: Vec<_> = spans.filter_map(|span| Some(((span.call, callee(span)?), Piece::of(span)))).collect();
    spans.sort_by_key(|span| span.0);
    let mut found = Vec::new();
    for group in spans.chunk_by(|one, other| one.0 == other.0) {
        let (call, callee) = group[0].0;
        let first = group.iter().map(|span| span.1.old).min_by_key(|old| old.wrapping_sub(callee));
        let mut rest = group;
        while let Some(entry) = rest.iter().position(|span| Some(span.1.old) == first) {
            let len = rest[entry + 1..].iter().take_while(|span| Some(span.1.old) != first).count() + entry + 1;
            let table = Table::new(rest[..len].iter().map(|span| span.1).collect());
            found.push(Inlined { call, callee, entry: rest[entry].1.new, table });
            rest = &rest[len..];
        }
    }
    found
}

fn find_holes(program: &Program, map: &AddressMap) -> Vec<Hole> {
    let mut holes: Vec<Hole> = Vec::with_capacity(map.overwritten.len());
    for jump in &map.overwritten {
        let region = program.region_at(jump.start).map_or(jump.clone(), |region| program.region(region).code.clone());
        let marker = program.isa.landing_marker(program.bytes(region.clone())) as u64;
        let is_entry = jump.start == region.start + marker && program.function_at(region.start).is_some();
        let resumes = jump.end < region.end;
        match holes.last_mut() {
            Some(last) if last.resumes && last.code.end == jump.start => {
                (last.code.end, last.resumes) = (jump.end, resumes)
            }
            _ => {
                holes.push(Hole { code: if is_entry { region.start } else { jump.start }..jump.end, is_entry, resumes })
            }
        }
    }
    holes
}
