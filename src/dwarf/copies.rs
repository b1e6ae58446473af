//! The address map, turned around: from old code to its copies.

use std::ops::Range;

use rayon::prelude::*;
use smallvec::SmallVec;

use super::unit::{CodeRanges, everywhere};
use crate::address::{Addr, AddrRange, New, NewAddr, Old, OldAddr, RangeMap, Space, located};
use crate::arch::Abi;
use crate::map::{AddressMap, Part, Span, SpanKind};
use crate::program::Program;

/// No call or jump that is given another form has more bytes.
const LONGEST_BRANCH: u64 = 7;

#[derive(Clone, Copy, PartialEq, Eq)]
enum CopyKind {
    /// Byte for byte.
    Exact,
    /// All of it stands for one old instruction.
    Whole,
    /// More of an old instruction that started elsewhere: a call that was inlined.
    Continued,
    /// It has a state but no place in the source.
    Added,
}

#[derive(Clone, Copy)]
struct CopySpan {
    old: OldAddr,
    new: NewAddr,
    len: u32,
    /// The added bytes that follow. They count as part of the last instruction, so that no debugger stops there.
    tail: u32,
    /// The old bytes that it stands for. One serves for an instruction that runs at once.
    old_len: u32,
    kind: CopyKind,
}

impl CopySpan {
    fn of(span: &Span) -> Self {
        let (kind, old_len) = match span.kind {
            SpanKind::Copy => (CopyKind::Exact, span.len),
            SpanKind::Recoded => (CopyKind::Whole, 1),
            SpanKind::Added => (CopyKind::Added, 1),
        };
        Self { old: span.old.at, new: span.new, len: span.len, tail: 0, old_len, kind }
    }

    fn old_end(&self) -> OldAddr {
        self.old + u64::from(self.old_len)
    }

    fn clip(&self, range: &Range<OldAddr>, tail: u32) -> CopiedCode {
        let (mut old, mut new) = (self.old..self.old_end(), self.new.span(self.len + tail));
        if self.kind == CopyKind::Exact && range.start > old.start {
            (old.start, new.start) = (range.start, self.new + (range.start - self.old));
        }
        if self.kind == CopyKind::Exact && range.end < old.end {
            (old.end, new.end) = (range.end, self.new + (range.end - self.old));
        }
        CopiedCode { old, new, is_continued: self.kind == CopyKind::Continued }
    }
}

/// Old code and one copy of it. An instruction in `old` lies as far from the start in `new`.
pub struct CopiedCode {
    pub old: Range<OldAddr>,
    pub new: Range<NewAddr>,
    /// Whether the old instruction has begun before this stretch.
    pub is_continued: bool,
}

/// New code by old address. The spans overlap where code has several copies.
pub struct CopyTable {
    spans: Vec<CopySpan>,
    /// For each span, the highest old end so far.
    reach: RangeMap<OldAddr>,
}

impl CopyTable {
    fn new(mut spans: Vec<CopySpan>) -> Self {
        spans.par_sort_unstable_by_key(|span| (span.old, span.new, span.len));
        let mut highest = OldAddr::ZERO;
        let reach = spans.iter().map(|span| {
            highest = span.old_end().max(highest);
            highest
        });
        Self { reach: reach.collect(), spans }
    }

    fn overlapping(&self, range: Range<OldAddr>) -> impl Iterator<Item = &CopySpan> {
        let first = if range.is_empty() { self.spans.len() } else { self.reach.up_to(range.start).len() };
        let candidates = self.spans[first..].iter().take_while(move |span| span.old < range.end);
        candidates.filter(move |span| span.old_end() > range.start)
    }

    /// The copies of the instructions in `range`.
    pub fn code(&self, range: Range<OldAddr>) -> impl Iterator<Item = CopiedCode> {
        let spans = self.overlapping(range.clone()).filter(|span| span.kind != CopyKind::Added);
        spans.map(move |span| span.clip(&range, span.tail))
    }

    pub fn has_any(&self, range: &Range<OldAddr>) -> bool {
        self.code(range.clone()).next().is_some()
    }

    /// The new code that belongs to a unit, function or block with these old ranges, in address order.
    pub fn scope(&self, ranges: &[Range<OldAddr>]) -> CodeRanges<New> {
        joined(ranges.iter().flat_map(|old| self.code(old.clone())).map(|copy| copy.new))
    }

    /// Adds the new code in which an `expression` holds that does in some old `code` of the `function`.
    pub fn add_location<'e>(
        &self,
        function: OldAddr,
        code: Range<OldAddr>,
        expression: &'e [u8],
        out: &mut NewLocations<'e>,
    ) {
        if code == (function..function) {
            // GCC says where an argument is on entry by an empty range.
            out.extend(self.starts(function).map(|new| (new..new, expression)));
        } else {
            out.extend(self.states(code).map(|new| (new, expression)));
        }
    }

    /// The new code that runs with registers and stack as they are in `range`. During a call, they are as at its
    /// last byte.
    fn states(&self, range: Range<OldAddr>) -> impl Iterator<Item = Range<NewAddr>> {
        let end = range.end;
        let holds = move |span: &&CopySpan| span.len > 0 && (span.kind == CopyKind::Exact || span.old_end() <= end);
        self.overlapping(range.clone()).filter(holds).map(move |span| span.clip(&range, 0).new)
    }

    /// Where the copies of the instruction at `old` start.
    pub fn starts(&self, old: OldAddr) -> impl Iterator<Item = NewAddr> {
        self.code(old.byte()).filter(|copy| !copy.is_continued).map(|copy| copy.new.start)
    }
}

/// The ranges in address order, with those that touch made one.
pub fn joined<S: Space>(ranges: impl IntoIterator<Item = Range<Addr<S>>>) -> CodeRanges<S> {
    let mut ranges = CodeRanges::from_iter(ranges);
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|later, earlier| {
        let touches = later.start <= earlier.end;
        if touches {
            earlier.end = earlier.end.max(later.end);
        }
        touches
    });
    ranges
}

/// Makes `start` the start of the first range, where gdb breaks on an inlined call.
pub fn put_first(ranges: &mut CodeRanges<New>, start: NewAddr) {
    let Some(index) = ranges.iter().position(|range| range.contains(&start)) else { return };
    let first = start..std::mem::replace(&mut ranges[index].end, start);
    ranges.retain(|range| !Range::is_empty(range));
    ranges.insert(0, first);
}

/// Ranges of new code, each with an expression for where a variable is.
pub type NewLocations<'e> = SmallVec<[(Range<NewAddr>, &'e [u8]); 16]>;

pub fn join_locations(locations: &mut NewLocations) {
    locations.sort_by_key(|(code, _)| (*code == everywhere(), code.start));
    locations.dedup_by(|(later, value), (earlier, earlier_value)| {
        let continues = later.start == earlier.end && value == earlier_value;
        if continues {
            earlier.end = later.end;
        }
        continues
    });
}

/// One copy of a callee's code in the place of a call.
pub struct InlinedCopy {
    pub call: OldAddr,
    /// The old entry of the callee.
    pub callee: OldAddr,
    pub entry: NewAddr,
    pub table: CopyTable,
}
located!(InlinedCopy, OldAddr, |inlined| at inlined.call);

/// Old code that leads straight to new code. A breakpoint at its start would stop a second time for what the copy
/// does, and one further in would damage the jump.
pub struct Detour {
    pub code: Range<OldAddr>,
    pub is_entry: bool,
    /// Whether more of the function follows.
    pub resumes: bool,
}
located!(Detour, OldAddr, |detour| detour.code.clone());

pub struct Copies<'a> {
    program: &'a Program<'a>,
    /// Each function's own code. What is inlined into it stands for the call.
    pub table: CopyTable,
    pub inlined: RangeMap<InlinedCopy>,
    pub detours: RangeMap<Detour>,
}

impl<'a> Copies<'a> {
    pub fn new(program: &'a Program<'a>, map: &AddressMap) -> Self {
        let inlined = find_inlined(program, map);
        let table = || {
            let (entries, mut spans) =
                (inlined.iter().map(|own| own.entry).collect(), Vec::with_capacity(map.spans.len()));
            map.parts.iter().for_each(|part| add_spans(program, map.spans_of(part), part, &entries, &mut spans));
            CopyTable::new(spans)
        };
        let (table, detours) = rayon::join(table, || find_detours(program, map));
        program.elf.release();
        Self { program, table, inlined, detours }
    }

    pub fn abi(&self) -> &'static Abi {
        self.program.isa.abi()
    }

    /// The entry, the symbol and the code of the function around `address`.
    pub fn function_around(&self, address: OldAddr) -> Option<(OldAddr, &str, CodeRanges<Old>)> {
        let function = self.program.function(self.program.function_containing(address)?);
        let code = function.regions.iter().map(|&region| self.program.region(region).code.clone());
        Some((function.address, &*function.name, code.collect()))
    }

    /// Where the copies of the call or jump that ends at `old` end.
    pub fn ends(&self, old: OldAddr) -> impl Iterator<Item = NewAddr> {
        let ends_there = move |span: &CopySpan| span.old_len == 1 && branch_end(self.program, span.old) == Some(old);
        self.table.overlapping(old.saturating_sub(LONGEST_BRANCH)..old).filter_map(move |span| match span.kind {
            CopyKind::Exact if span.old_end() >= old => Some(span.new + (old - span.old)),
            CopyKind::Whole if ends_there(span) => Some(span.new + u64::from(span.len)),
            _ => None,
        })
    }
}

/// The end of the call or jump at `address`.
fn branch_end(program: &Program, address: OldAddr) -> Option<OldAddr> {
    program.inst_at(address).map(|inst| inst.end())
}

/// Inlined calls start at the `entries`.
fn add_spans(program: &Program, spans: &[Span], part: &Part, entries: &RangeMap<NewAddr>, out: &mut Vec<CopySpan>) {
    let function = program.function_containing(part.function);
    let body = program.region_at(part.function).map(|region| program.region(region).code.clone()).unwrap_or_default();
    // The span that added code counts for, and the inlined call that is under way.
    let (mut last, mut call): (Option<usize>, Option<Range<OldAddr>>) = (None, None);
    for span in spans {
        let (mut own, inlined_at) = (CopySpan::of(span), span.old.call);
        match inlined_at {
            Some(at) if call.as_ref().is_none_or(|call| call.start != at) => {
                call = Some(at..branch_end(program, at).unwrap_or(at + 1));
            }
            None if own.kind != CopyKind::Added => call = None,
            _ => {}
        }
        if let Some(call) = &call {
            let kind = if entries.has_start(own.new) { CopyKind::Whole } else { CopyKind::Continued };
            last = Some(out.len());
            let len = if inlined_at.is_some() { span.len } else { 0 };
            out.push(CopySpan { old: call.start, old_len: call.size() as u32, len, kind, ..own });
        }
        if inlined_at.is_some() {
            continue;
        }
        // An added jump may be about to enter another function, whose state means nothing here.
        let is_own = body.contains(&own.old) || program.function_containing(own.old) == function;
        let is_original = is_own && own.kind != CopyKind::Added;
        if let Some(last) = last.filter(|_| !is_original) {
            out[last].tail += span.len;
            out.extend(is_own.then_some(own));
            continue;
        }
        if !is_original {
            (own.kind, own.old_len, own.old) = (CopyKind::Whole, 1, if is_own { own.old } else { part.function });
        }
        last = Some(out.len());
        out.push(own);
    }
}

/// A debugger knows one entry for each inlined call, so each copy of the callee's entry starts another.
fn find_inlined(program: &Program, map: &AddressMap) -> RangeMap<InlinedCopy> {
    let callee = |span: &Span| Some(program.function(program.function_containing(span.old.at)?).address);
    let inlined = |span: &Span| Some(((span.old.call?, callee(span)?), CopySpan::of(span)));
    let mut spans: Vec<_> = map.spans.iter().filter(|span| span.kind != SpanKind::Added).filter_map(inlined).collect();
    spans.sort_by_key(|span| span.0);
    let mut found = RangeMap::default();
    for mut rest in spans.chunk_by(|one, other| one.0 == other.0) {
        let (call, callee) = rest[0].0;
        let first = rest.iter().map(|span| span.1.old).min_by_key(|old| old.distance_from(callee) as u64);
        while let Some(entry) = rest.iter().position(|span| Some(span.1.old) == first) {
            let len = rest[entry + 1..].iter().take_while(|span| Some(span.1.old) != first).count() + entry + 1;
            let table = CopyTable::new(rest[..len].iter().map(|span| span.1).collect());
            found.push(InlinedCopy { call, callee, entry: rest[entry].1.new, table });
            rest = &rest[len..];
        }
    }
    found
}

fn find_detours(program: &Program, map: &AddressMap) -> RangeMap<Detour> {
    let mut detours = RangeMap::<Detour>::default();
    for jump in map.overwritten.iter() {
        let region = program.region_at(jump.start).map_or(jump.clone(), |region| program.region(region).code.clone());
        let marker = program.isa.landing_marker(program.bytes(region.clone()));
        let is_entry = jump.start == region.start + marker && program.function_at(region.start).is_some();
        let (code, resumes) = (if is_entry { region.start } else { jump.start }..jump.end, jump.end < region.end);
        match detours.last_mut() {
            Some(last) if last.resumes && last.code.end == jump.start => {
                (last.code.end, last.resumes) = (code.end, resumes)
            }
            _ => detours.push(Detour { code, is_entry, resumes }),
        }
    }
    detours
}
