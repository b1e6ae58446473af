//! The decoded instructions of one function.

use std::ops::Range;

use super::build::{Build, FunctionBody};
use crate::address::{AddrRange, OldAddr, RangeMap};
use crate::arch::{Decoded, Flow, Inst, Reference, Scanned};
use crate::elf::Elf;
use crate::map::SpanKind;

/// Where control is, seen from one function.
#[derive(Clone, Copy)]
pub enum Reached {
    /// At the instruction with this index.
    Inside(usize),
    /// Where a jump leaves the function.
    Outside(OldAddr),
    /// Past the last instruction, or in an endless loop of jumps.
    Nowhere,
}

pub struct Disassembly<'b> {
    pub build: &'b Build<'b>,
    pub body: &'b FunctionBody<'b>,
    pub decoded: Decoded,
    pieces: RangeMap<(OldAddr, &'b [u8])>,
}

impl<'b> Disassembly<'b> {
    /// The code as the compiler wrote it. Of overwritten code, this has what the address map can bring back; the
    /// addresses in such instructions are wrong.
    pub fn of(build: &'b Build<'b>, body: &'b FunctionBody<'b>) -> Self {
        if !build.is_overwritten(body) {
            return Self::new(build, body, read(build.program.elf, body.regions.iter().cloned()));
        }
        let mut pieces = read(build.elf, intact(build, body));
        let spans = body.parts.iter().flat_map(|part| build.map.spans_of(part));
        for span in spans.filter(|span| span.kind == SpanKind::Copy && span.old.call.is_none()) {
            for hole in build.map.overwritten.touching(&(span.old.at..span.old_end())) {
                let old = hole.start.max(span.old.at)..hole.end.min(span.old_end());
                let new = (span.new + (old.start - span.old.at)).in_input().span(old.size());
                pieces.extend(build.elf.bytes(new).map(|bytes| (old.start, bytes)));
            }
        }
        Self::new(build, body, pieces)
    }

    /// The new code of a function, with the old code that it may stray into.
    pub fn running(build: &'b Build<'b>, body: &'b FunctionBody<'b>) -> Self {
        Self::new(build, body, read(build.elf, intact(build, body).into_iter().chain(body.live_code())))
    }

    pub fn live(build: &'b Build<'b>, body: &'b FunctionBody<'b>) -> Self {
        Self::new(build, body, read(build.elf, body.live_code()))
    }

    fn new(build: &'b Build<'b>, body: &'b FunctionBody<'b>, mut pieces: Vec<(OldAddr, &'b [u8])>) -> Self {
        pieces.retain(|piece| !piece.1.is_empty());
        pieces.sort_by_key(|piece| piece.0);
        // A block may have been copied twice.
        pieces.dedup_by(|next, kept| next.0 < kept.0 + kept.1.len() as u64);
        let room = pieces.iter().map(|piece| piece.1.len() / 3).sum();
        let mut decoded = Decoded { insts: Vec::with_capacity(room), hashes: Vec::with_capacity(room) };
        let addresses = absolute_addresses(build.elf);
        pieces.iter().for_each(|&(address, bytes)| build.program.isa.decode(bytes, address, &addresses, &mut decoded));
        Self { build, body, decoded, pieces: RangeMap::new(pieces) }
    }

    pub fn insts(&self) -> &[Inst] {
        &self.decoded.insts
    }

    pub fn index_at(&self, address: OldAddr) -> Option<usize> {
        self.insts().binary_search_by_key(&address, |inst| inst.address).ok()
    }

    pub fn is_overwritten(&self) -> bool {
        self.build.is_overwritten(self.body)
    }

    pub fn position(&self, address: OldAddr) -> Reached {
        match self.index_at(address) {
            Some(index) => Reached::Inside(index),
            None if self.body.regions.iter().any(|region| region.end == address) => Reached::Nowhere,
            // Overwritten code leads back to new code that is reached by other ways.
            None if self.body.holds(address) && self.is_overwritten() => Reached::Nowhere,
            None => Reached::Outside(address),
        }
    }

    /// Where the instruction at `index` runs on to.
    pub fn after(&self, index: usize) -> Reached {
        let has_next = self.insts().get(index + 1).is_some_and(|next| next.address == self.insts()[index].end());
        if has_next { Reached::Inside(index + 1) } else { Reached::Nowhere }
    }

    /// Moves on past jumps and padding.
    pub fn settle(&self, mut position: Reached) -> Reached {
        const LONGEST_CHAIN: usize = 256;
        for _ in 0..LONGEST_CHAIN {
            let Reached::Inside(index) = position else { return position };
            position = match self.insts()[index] {
                Inst { flow: Flow::Jump, target, .. } => self.position(target),
                Inst { flow: Flow::Nop, .. } => self.after(index),
                _ => return position,
            };
        }
        Reached::Nowhere
    }

    pub fn bytes(&self, inst: &Inst) -> &[u8] {
        let piece = self.pieces.floor(inst.address);
        piece
            .and_then(|&(start, bytes)| bytes.get((inst.address - start) as usize..(inst.end() - start) as usize))
            .unwrap_or_default()
    }

    /// The addresses that the instruction forms, or holds as numbers.
    pub fn addresses_in(&self, inst: &Inst) -> Vec<OldAddr> {
        let (addresses, mut scanned) = (absolute_addresses(self.build.elf), Scanned::default());
        if !addresses.is_empty() && !inst.flow.is_direct() && usize::from(inst.len) > size_of::<u32>() {
            self.build.program.isa.scan(self.bytes(inst), inst.address, &addresses, &mut scanned);
        }
        let formed = (inst.reference == Reference::Address).then_some(inst.target);
        formed.into_iter().chain(scanned.constants.iter().map(|constant| constant.value)).collect()
    }

    /// A hash that the order of blocks does not affect.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint_of(|_| true)
    }

    pub fn fingerprint_of(&self, counts: impl Fn(usize) -> bool) -> u64 {
        let counted = self.decoded.hashes.iter().enumerate().filter(|&(index, _)| counts(index));
        counted.map(|(_, hash)| u64::from(hash.strict)).sum()
    }
}

fn read<'b>(elf: &Elf<'b>, ranges: impl IntoIterator<Item = Range<OldAddr>>) -> Vec<(OldAddr, &'b [u8])> {
    ranges.into_iter().filter_map(|range| Some((range.start, elf.bytes(range)?))).collect()
}

/// The old code that has not been overwritten.
fn intact(build: &Build, body: &FunctionBody) -> Vec<Range<OldAddr>> {
    let mut pieces = Vec::new();
    for region in &body.regions {
        let mut start = region.start;
        for hole in build.map.overwritten.touching(region) {
            pieces.push(start..hole.start);
            start = hole.end;
        }
        pieces.push(start..region.end);
    }
    pieces
}

/// The numbers that are taken for addresses.
fn absolute_addresses(elf: &Elf) -> Range<OldAddr> {
    // Rounded up, so that a constant is no address in one build alone because the image has grown.
    let end = OldAddr::new((elf.end().get() + 1).next_power_of_two().max(1 << 26));
    if elf.is_position_independent() { Range::default() } else { elf.image().start.max(OldAddr::ZERO + 1)..end }
}
