//! The decoded instructions of one function.

use std::ops::Range;

use super::build::{Body, Build};
use crate::arch::{Decoded, Inst, Scanned};
use crate::elf::Elf;
use crate::map::SpanKind;

pub struct Code<'b> {
    pub build: &'b Build<'b>,
    pub body: &'b Body<'b>,
    pub decoded: Decoded,
    /// By address.
    pieces: Vec<(u64, &'b [u8])>,
}

impl<'b> Code<'b> {
    /// The code as the compiler wrote it. Of overwritten code, this has what the address map can bring back; the
    /// addresses in such instructions are wrong.
    pub fn of(build: &'b Build<'b>, body: &'b Body<'b>) -> Self {
        if !build.is_overwritten(body) {
            return Self::read(build, body, build.program.elf, body.regions.iter().cloned()).decode();
        }
        let mut code = Self::read(build, body, build.elf, Self::intact(build, body).into_iter());
        let holes: Vec<_> = body.regions.iter().flat_map(|region| holes(build, region)).collect();
        let spans = build.parts(body).flat_map(|part| &build.map.spans[part.spans.clone()]);
        for span in spans.filter(|span| span.kind == SpanKind::Copy) {
            let later = &holes[holes.partition_point(|hole| hole.end <= span.old)..];
            for hole in later.iter().take_while(|hole| hole.start < span.old_end()) {
                let old = hole.start.max(span.old)..hole.end.min(span.old_end());
                let new = span.new + (old.start - span.old)..span.new + (old.end - span.old);
                code.pieces.push((old.start, build.elf.bytes(new).unwrap_or_default()));
            }
        }
        code.decode()
    }

    /// The new code of a function, with the old code that it may stray into.
    pub fn running(build: &'b Build<'b>, body: &'b Body<'b>) -> Self {
        let old = Self::intact(build, body).into_iter();
        Self::read(build, body, build.elf, old.chain(build.parts(body).map(|part| part.code.clone()))).decode()
    }

    pub fn live(build: &'b Build<'b>, body: &'b Body<'b>) -> Self {
        Self::read(build, body, build.elf, build.live_code(body).into_iter()).decode()
    }

    fn intact(build: &Build, body: &Body) -> Vec<Range<u64>> {
        let mut pieces = Vec::new();
        for region in &body.regions {
            let mut start = region.start;
            for hole in holes(build, region) {
                pieces.push(start..hole.start);
                start = hole.end;
            }
            pieces.push(start..region.end);
        }
        pieces
    }

    fn read(build: &'b Build, body: &'b Body, elf: &'b Elf, ranges: impl Iterator<Item = Range<u64>>) -> Self {
        let pieces = ranges.filter_map(|range| Some((range.start, elf.bytes(range)?)));
        Self { build, body, decoded: Decoded::default(), pieces: pieces.collect() }
    }

    fn decode(mut self) -> Self {
        self.pieces.retain(|piece| !piece.1.is_empty());
        self.pieces.sort_by_key(|piece| piece.0);
        // A block may have been copied twice.
        self.pieces.dedup_by(|next, kept| next.0 < kept.0 + kept.1.len() as u64);
        let room = self.pieces.iter().map(|piece| piece.1.len() / 3).sum();
        self.decoded = Decoded { insts: Vec::with_capacity(room), hashes: Vec::with_capacity(room) };
        let addresses = self.addresses();
        for (address, bytes) in &self.pieces {
            self.build.program.isa.decode(bytes, *address, &addresses, &mut self.decoded);
        }
        self
    }

    /// The numbers that are taken for addresses.
    fn addresses(&self) -> Range<u64> {
        let elf = self.build.elf;
        let end = elf.loads().last().map_or(0, |load| load.addresses().end);
        // Rounded up, so that a constant is no address in one build alone because the image has grown.
        let end = (end + 1).next_power_of_two().max(1 << 26);
        if elf.is_position_independent() { 0..0 } else { elf.image().start.max(1)..end }
    }

    pub fn insts(&self) -> &[Inst] {
        &self.decoded.insts
    }

    pub fn index_at(&self, address: u64) -> Option<usize> {
        self.insts().binary_search_by_key(&address, |inst| inst.address).ok()
    }

    /// The instruction that the one at `index` runs on into.
    pub fn index_after(&self, index: usize) -> Option<usize> {
        self.insts().get(index + 1).filter(|next| next.address == self.insts()[index].end()).map(|_| index + 1)
    }

    pub fn bytes(&self, inst: &Inst) -> &[u8] {
        let (start, bytes) = &self.pieces[self.pieces.partition_point(|piece| piece.0 <= inst.address) - 1];
        bytes.get((inst.address - start) as usize..(inst.end() - start) as usize).unwrap_or_default()
    }

    /// The number in the instruction that is an absolute address, if there is one.
    pub fn absolute_address(&self, inst: &Inst) -> Option<u64> {
        let (addresses, mut scanned) = (self.addresses(), Scanned::default());
        if !addresses.is_empty() && inst.len > 4 {
            self.build.program.isa.scan(self.bytes(inst), inst.address, &addresses, &mut scanned);
        }
        scanned.constants.first().map(|constant| constant.value)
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

/// The overwritten code in `region`.
pub fn holes<'b>(build: &'b Build, region: &Range<u64>) -> &'b [Range<u64>] {
    let all = &build.map.overwritten;
    let later = &all[all.partition_point(|hole| hole.end <= region.start)..];
    &later[..later.partition_point(|hole| hole.start < region.end)]
}
