//! The address map, turned around: from old code to its copies.

use std::ops::Range;

use rayon::prelude::*;
use smallvec::SmallVec;

use crate::arch::Decoded;
use crate::elf::address_map::{AddressMap, Part, SpanKind};
use crate::program::Program;

pub type Ranges = SmallVec<[Range<u64>; 2]>;

#[derive(Clone, Copy)]
struct Piece {
    old: u64,
    new: u64,
    len: u32,
    /// The added bytes that follow. They count as part of the last instruction, so that no debugger stops there.
    tail: u32,
    kind: SpanKind,
}

impl Piece {
    /// Anything but a plain copy stands for its first old byte alone.
    fn old_end(&self) -> u64 {
        self.old + if self.kind == SpanKind::Copy { self.len.into() } else { 1 }
    }

    fn clip(&self, range: &Range<u64>, tail: u32) -> Stretch {
        let old = self.old.max(range.start)..self.old_end().min(range.end);
        let end = if old.end == self.old_end() { u64::from(self.len) + u64::from(tail) } else { old.end - self.old };
        Stretch { new: self.new + (old.start - self.old)..self.new + end, old }
    }
}

/// Old code and one copy of it. An instruction in `old` lies as far from the start in `new`.
pub struct Stretch {
    pub old: Range<u64>,
    pub new: Range<u64>,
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
    /// By old address.
    pieces: Vec<Piece>,
    /// For each piece, the highest old end so far.
    reach: Vec<u64>,
    holes: Vec<Hole>,
}

impl<'a> Copies<'a> {
    pub fn new(program: &'a Program<'a>, map: &AddressMap) -> Self {
        let mut pieces = Vec::with_capacity(map.spans.len());
        let mut parts: Vec<_> = map.parts.iter().collect();
        parts.sort_by_key(|part| part.function);
        for part in parts {
            add_pieces(program, map, part, &mut pieces);
        }
        pieces.par_sort_unstable_by_key(|piece| (piece.old, piece.new));
        let mut highest = 0;
        let reach = pieces.iter().map(|piece| {
            highest = piece.old_end().max(highest);
            highest
        });
        Self { program, reach: reach.collect(), pieces, holes: find_holes(program, map) }
    }

    fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = &Piece> {
        let first =
            if range.is_empty() { self.pieces.len() } else { self.reach.partition_point(|&end| end <= range.start) };
        let candidates = self.pieces[first..].iter().take_while(move |piece| piece.old < range.end);
        candidates.filter(move |piece| piece.old_end() > range.start)
    }

    /// The copies of the instructions in `range`.
    pub fn code(&self, range: Range<u64>) -> impl Iterator<Item = Stretch> {
        let pieces = self.overlapping(range.clone()).filter(|piece| piece.kind != SpanKind::Added);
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

    /// The new code that runs with registers and stack as they are in `range`.
    pub fn states(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.overlapping(range.clone()).map(move |piece| piece.clip(&range, 0).new)
    }

    /// Where the copies of the instruction at `old` start.
    pub fn starts(&self, old: u64) -> impl Iterator<Item = u64> {
        self.code(old..old.saturating_add(1)).map(|copy| copy.new.start)
    }

    /// Where the copies of the call or jump that ends at `old` end.
    pub fn ends(&self, old: u64) -> impl Iterator<Item = u64> {
        const LONGEST_BRANCH: u64 = 8;
        self.overlapping(old.saturating_sub(LONGEST_BRANCH)..old).filter_map(move |piece| match piece.kind {
            SpanKind::Copy if piece.old_end() >= old => Some(piece.new + (old - piece.old)),
            SpanKind::Recoded if self.is_one_instruction(piece.old..old) => Some(piece.new + u64::from(piece.len)),
            _ => None,
        })
    }

    fn is_one_instruction(&self, code: Range<u64>) -> bool {
        let mut decoded = Decoded::default();
        self.program.isa.decode(self.program.bytes(code.clone()), code.start, &(0..0), &mut decoded);
        decoded.insts.first().is_some_and(|inst| (inst.address..inst.end()) == code)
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

fn add_pieces(program: &Program, map: &AddressMap, part: &Part, pieces: &mut Vec<Piece>) {
    let function = program.function_containing(part.function);
    let body = program.region_at(part.function).map_or(0..0, |region| program.region(region).code.clone());
    let mut last: Option<usize> = None;
    for span in &map.spans[part.spans.clone()] {
        let mut piece = Piece { old: span.old, new: span.new, len: span.len, tail: 0, kind: span.kind };
        // Code of another function has another frame, so nothing that describes it there holds here.
        let is_own = body.contains(&span.old) || program.function_containing(span.old) == function;
        match last {
            Some(last) if !is_own || span.kind == SpanKind::Added => pieces[last].tail += span.len,
            None if !is_own || span.kind == SpanKind::Added => {
                piece.kind = SpanKind::Recoded;
                piece.old = if is_own { span.old } else { part.function };
                last = Some(pieces.len());
                pieces.push(piece);
                continue;
            }
            _ => last = Some(pieces.len()),
        }
        if is_own {
            pieces.push(piece);
        }
    }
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
