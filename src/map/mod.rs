//! The map from new code to the old code that it stands for.
//!
//! It is stored in a loaded section, so that every strip tool keeps it. The verifier treats it as a list of
//! claims to prove; debug information is derived from it; and recordings of an optimized binary go back through it.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use gimli::Reader;

use crate::address::{Addr, AddrRange, NewAddr, Old, OldAddr, RangeMap, Space, bytes, located, push_sleb, push_uleb};
use crate::elf::{ADDRESS_LIMIT, Elf};

pub const SECTION: &str = ".map.relayout";
/// In place of a span's kind: the spans from here on belong to another inlined call, or to none.
const NEW_CALL: u64 = 3;
/// Several times the map of the largest binary that we accept.
const MAX_SIZE: usize = 1 << 30;
const MAGIC: &[u8; 8] = b"RLYMAP\0\x01";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpanKind {
    /// The instructions from `old` on, each of its old length, with pc-relative fields adjusted.
    Copy,
    /// The one instruction at `old` in another form, such as a branch that is longer or has the opposite condition.
    Recoded,
    /// Code with no original, such as a jump or padding. Where it starts, the program is about to run `old`.
    Added,
}

/// A point in a run of the original, or with another `S` of the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin<S: Space = Old> {
    /// The next instruction.
    pub at: Addr<S>,
    /// In an inlined callee, the address of the call. The state then lacks the return address that the call would have
    /// pushed, and the code unwinds as the call does.
    pub call: Option<Addr<S>>,
}

impl<S: Space> Origin<S> {
    pub fn at(at: Addr<S>) -> Self {
        Self { at, call: None }
    }

    pub fn inlined(at: Addr<S>, call: Addr<S>) -> Self {
        Self { at, call: Some(call) }
    }

    /// About to make the call at `call`, to a target that has been left in the place of the return address. It is stored as an
    /// address at which no instruction starts.
    pub fn selected(call: Addr<S>) -> Self {
        Self::inlined(call + 1, call)
    }

    pub fn is_selected(self) -> bool {
        self.call.is_some_and(|call| self == Self::selected(call))
    }

    pub fn moved_to(self, at: Addr<S>) -> Self {
        Self { at, ..self }
    }

    pub fn after(self, bytes: impl Into<u64>) -> Self {
        self.moved_to(self.at + bytes.into())
    }

    /// The address in the outer function, whose unwind row and call site hold here.
    pub fn outer(self) -> Addr<S> {
        self.call.unwrap_or(self.at)
    }

    /// The code whose rows and call sites hold for a span that starts here: byte for byte if it is a plain copy.
    pub fn frame_code(self, kind: SpanKind, len: u32) -> Range<Addr<S>> {
        self.outer().span(if kind == SpanKind::Copy && self.call.is_none() { len } else { 1 })
    }
}

/// A stretch of new code. At its first byte the machine state is that of the original at `old`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub new: NewAddr,
    pub old: Origin,
    pub len: u32,
    pub kind: SpanKind,
}
located!(Span, NewAddr, |span| span.new..span.end());

impl Span {
    pub fn end(&self) -> NewAddr {
        self.new + u64::from(self.len)
    }

    /// The end of the old bytes that the span copies; their start if it copies none.
    pub fn old_end(&self) -> OldAddr {
        self.origin_of(self.end()).at
    }

    /// What the span's code at `new` stands for.
    pub fn origin_of(&self, new: NewAddr) -> Origin {
        if self.kind == SpanKind::Copy { self.old.after(new - self.new) } else { self.old }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PartKind {
    /// It starts with the function's entry. A function has one.
    Hot,
    Cold,
}

/// Contiguous new code of one function, with one unwind entry. Its spans cover it without gaps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub code: Range<NewAddr>,
    /// The old entry address of the function.
    pub function: OldAddr,
    pub kind: PartKind,
    /// Indices into [`AddressMap::spans`].
    pub spans: Range<usize>,
}
located!(Part, NewAddr, |part| part.code.clone());

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddressMap {
    /// The build id of the original; empty if it had none.
    pub original_build_id: Vec<u8>,
    pub parts: RangeMap<Part>,
    pub spans: RangeMap<Span>,
    /// The old instructions that a jump to new code has overwritten, wholly or in part.
    pub overwritten: RangeMap<Range<OldAddr>>,
    /// Whether `madvise` is allowed without an import of it: by the user, or since a library that the file needs has one.
    /// Stored as a last byte, only if set.
    pub is_advice_requested: bool,
}

impl AddressMap {
    /// The map of an optimized binary, or `None` for any other file.
    pub fn read<S: Space>(elf: &Elf<S>) -> Result<Option<Self>> {
        let section = elf.section(SECTION);
        section.map(|section| Self::decode(section.data).context("corrupt address map")).transpose()
    }

    /// The old address that the new code at `new` stands for.
    pub fn to_old(&self, new: NewAddr) -> Option<OldAddr> {
        self.spans.at(new).map(|span| span.origin_of(new).at)
    }

    /// The parts that start with the entry of a function.
    pub fn entries(&self) -> impl Iterator<Item = &Part> {
        self.parts.iter().filter(|part| part.kind == PartKind::Hot)
    }

    pub fn spans_of(&self, part: &Part) -> &[Span] {
        &self.spans[part.spans.clone()]
    }

    /// The magic number, and the rest as one Zstandard frame.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        push_uleb(&mut out, self.original_build_id.len() as u64);
        out.extend(&self.original_build_id);
        push_uleb(&mut out, self.parts.len() as u64);
        let mut end = Addr::ZERO;
        for part in self.parts.iter() {
            push_uleb(&mut out, part.code.start - end);
            push_uleb(&mut out, part.function.get());
            push_uleb(&mut out, (part.spans.len() as u64) << 1 | u64::from(part.kind == PartKind::Hot));
            let (mut expected, mut call) = (part.function, None);
            for span in self.spans_of(part) {
                if span.old.call != call {
                    call = span.old.call;
                    push_uleb(&mut out, call.map_or(0, Addr::get) << 2 | NEW_CALL);
                }
                let jumps = span.old.at != expected;
                push_uleb(&mut out, u64::from(span.len) << 3 | u64::from(jumps) << 2 | span.kind as u64);
                if jumps {
                    push_sleb(&mut out, span.old.at.distance_from(expected));
                }
                expected = span.old_end();
            }
            end = part.code.end;
        }
        push_uleb(&mut out, self.overwritten.len() as u64);
        let mut end = Addr::ZERO;
        for range in self.overwritten.iter() {
            push_uleb(&mut out, range.start - end);
            push_uleb(&mut out, range.size());
            end = range.end;
        }
        out.extend(self.is_advice_requested.then_some(1));
        [MAGIC, &zstd::bulk::compress(&out, 1).expect("compressing into memory cannot fail")[..]].concat()
    }

    pub fn decode(data: &[u8]) -> Result<Self> {
        let packed = data.strip_prefix(MAGIC).context("unknown version")?;
        let unpacked = zstd::bulk::decompress(packed, MAX_SIZE)?;
        let mut data = bytes(&unpacked);
        let len = data.read_uleb128()?;
        // A span takes about two bytes.
        let spans = RangeMap::new(Vec::with_capacity(unpacked.len().min(1 << 24) / 2));
        let mut map = Self { original_build_id: data.split(len as usize)?.to_vec(), spans, ..Self::default() };
        let mut new = Addr::ZERO;
        for _ in 0..data.read_uleb128()? {
            new = advance(new, data.read_uleb128()?)?;
            let (start, first_span) = (new, map.spans.len());
            let function = advance(Addr::ZERO, data.read_uleb128()?)?;
            let count_and_entry = data.read_uleb128()?;
            let (mut expected, mut call) = (function, None);
            for _ in 0..count_and_entry >> 1 {
                let mut word = data.read_uleb128()?;
                if word & 3 == NEW_CALL {
                    call = (word >> 2 != 0).then(|| advance(Addr::ZERO, word >> 2)).transpose()?;
                    word = data.read_uleb128()?;
                }
                let kind = match word & 3 {
                    0 => SpanKind::Copy,
                    1 => SpanKind::Recoded,
                    2 => SpanKind::Added,
                    _ => bail!("unknown kind of span"),
                };
                let jump = if word & 4 == 0 { 0 } else { data.read_sleb128()? };
                let old = Origin { at: advance(expected.offset(jump), 0)?, call };
                let span = Span { new, old, len: (word >> 3).try_into()?, kind };
                ensure!(span.len > 0, "an empty span");
                new = advance(new, span.len.into())?;
                expected = span.old_end();
                map.spans.push(span);
            }
            let kind = if count_and_entry & 1 == 1 { PartKind::Hot } else { PartKind::Cold };
            map.parts.push(Part { code: start..new, function, kind, spans: first_span..map.spans.len() });
        }
        let mut end = Addr::ZERO;
        for _ in 0..data.read_uleb128()? {
            let start = advance(end, data.read_uleb128()?)?;
            end = advance(start, data.read_uleb128()?)?;
            map.overwritten.push(start..end);
        }
        map.is_advice_requested = data.slice() == [1];
        Ok(map)
    }
}

fn advance<S: Space>(address: Addr<S>, by: u64) -> Result<Addr<S>> {
    Some(address.saturating_add(by)).filter(|sum| sum.get() < ADDRESS_LIMIT).context("an address is out of range")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_map(random: &mut fastrand::Rng) -> AddressMap {
        let mut map = AddressMap { original_build_id: vec![random.u8(..); 20], ..AddressMap::default() };
        let mut new = NewAddr::new(0x10_0000);
        for _ in 0..random.usize(1..6) {
            let (start, first) = (new, map.spans.len());
            for _ in 0..random.usize(1..9) {
                let kind = [SpanKind::Copy, SpanKind::Recoded, SpanKind::Added][random.usize(..3)];
                let (at, call) = (Addr::new(random.u64(0x1000..0x1100)), random.bool().then_some(Addr::new(0x2000)));
                let span = Span { new, old: Origin { at, call }, len: random.u32(1..300), kind };
                new += u64::from(span.len);
                map.spans.push(span);
            }
            let (function, kind) =
                (Addr::new(random.u64(0x1000..0x1100)), [PartKind::Hot, PartKind::Cold][random.usize(..2)]);
            map.parts.push(Part { code: start..new, function, kind, spans: first..map.spans.len() });
            new += random.u64(..16);
        }
        map.overwritten = [0x1000, 0x1010].into_iter().map(|at| Addr::new(at).span(5u64)).collect();
        map.is_advice_requested = random.bool();
        map
    }

    #[test]
    fn maps_survive_encoding_and_damage_never_panics() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let map = random_map(&mut random);
            let mut encoded = map.encode();
            assert_eq!(AddressMap::decode(&encoded).unwrap(), map);
            assert!(AddressMap::decode(&encoded[..encoded.len() - 1]).is_err());
            let at = random.usize(..encoded.len());
            encoded[at] = random.u8(..);
            let _ = AddressMap::decode(&encoded);
        }
    }
}
