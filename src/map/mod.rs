//! The map from new code to the old code that it stands for.
//!
//! It is stored in a loaded section, so that every strip tool keeps it. The verifier treats it as a list of
//! claims to prove; debug information is derived from it; and recordings of an optimized binary go back through it.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use gimli::Reader;

use crate::elf::Elf;
use crate::unwind::encoding::{bytes, push_sleb, push_uleb};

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

/// A stretch of new code. At its first byte the machine state is that of the original at `old`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub new: u64,
    pub old: u64,
    /// If `old` is in an inlined callee, the old address of the call; otherwise 0. The state then lacks the return
    /// address that the call would have pushed, and the code unwinds as the call does.
    pub call: u64,
    pub len: u32,
    pub kind: SpanKind,
}

/// The `old` of code that is about to make the inlined call at `call`, to a target that it has selected. No
/// instruction starts there.
pub fn selected(call: u64) -> u64 {
    call + 1
}

/// Contiguous new code of one function, with one unwind entry. Its spans cover it without gaps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub code: Range<u64>,
    /// The old entry address of the function.
    pub function: u64,
    /// Whether the part starts with the function's entry. A function has one such part.
    pub is_entry: bool,
    /// Indices into [`AddressMap::spans`].
    pub spans: Range<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddressMap {
    /// The build id of the original; empty if it had none.
    pub original_build_id: Vec<u8>,
    /// By new address.
    pub parts: Vec<Part>,
    /// By new address.
    pub spans: Vec<Span>,
    /// The old instructions that a jump to new code has overwritten, wholly or in part; by address.
    pub overwritten: Vec<Range<u64>>,
    /// Whether the user allowed `madvise` in a program that does not import it. Stored as a last byte, only if set.
    pub is_advice_requested: bool,
}

impl AddressMap {
    /// The map of an optimized binary, or `None` for any other file.
    pub fn read(elf: &Elf) -> Result<Option<Self>> {
        let section = elf.section(SECTION);
        section.map(|section| Self::decode(section.data).context("corrupt address map")).transpose()
    }

    pub fn span_at(&self, new: u64) -> Option<&Span> {
        let span = &self.spans[self.spans.partition_point(|span| span.new <= new).checked_sub(1)?];
        (new - span.new < span.len.into()).then_some(span)
    }

    /// The old address that the new code at `new` stands for.
    pub fn to_old(&self, new: u64) -> Option<u64> {
        self.span_at(new).map(|span| if span.kind == SpanKind::Copy { span.old + (new - span.new) } else { span.old })
    }

    /// The magic number, and the rest as one Zstandard frame.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        push_uleb(&mut out, self.original_build_id.len() as u64);
        out.extend(&self.original_build_id);
        push_uleb(&mut out, self.parts.len() as u64);
        let mut end = 0;
        for part in &self.parts {
            push_uleb(&mut out, part.code.start - end);
            push_uleb(&mut out, part.function);
            push_uleb(&mut out, (part.spans.len() as u64) << 1 | u64::from(part.is_entry));
            let (mut expected, mut call) = (part.function, 0);
            for span in &self.spans[part.spans.clone()] {
                if span.call != call {
                    call = span.call;
                    push_uleb(&mut out, call << 2 | NEW_CALL);
                }
                let jumps = span.old != expected;
                push_uleb(&mut out, u64::from(span.len) << 3 | u64::from(jumps) << 2 | span.kind as u64);
                if jumps {
                    push_sleb(&mut out, span.old.wrapping_sub(expected) as i64);
                }
                expected = span.old_end();
            }
            end = part.code.end;
        }
        push_uleb(&mut out, self.overwritten.len() as u64);
        let mut end = 0;
        for range in &self.overwritten {
            push_uleb(&mut out, range.start - end);
            push_uleb(&mut out, range.end - range.start);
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
        let mut map = Self { original_build_id: data.split(len as usize)?.to_vec(), ..Self::default() };
        let advance = |address: u64, by: u64| {
            address.checked_add(by).filter(|&sum| sum < crate::elf::ADDRESS_LIMIT).context("an address is out of range")
        };
        let mut new = 0;
        for _ in 0..data.read_uleb128()? {
            new = advance(new, data.read_uleb128()?)?;
            let (start, first_span) = (new, map.spans.len());
            let function = advance(0, data.read_uleb128()?)?;
            let count_and_entry = data.read_uleb128()?;
            let (mut expected, mut call) = (function, 0);
            for _ in 0..count_and_entry >> 1 {
                let mut word = data.read_uleb128()?;
                if word & 3 == NEW_CALL {
                    (call, word) = (advance(0, word >> 2)?, data.read_uleb128()?);
                }
                let kind = match word & 3 {
                    0 => SpanKind::Copy,
                    1 => SpanKind::Recoded,
                    2 => SpanKind::Added,
                    _ => bail!("unknown kind of span"),
                };
                let jump = if word & 4 == 0 { 0 } else { data.read_sleb128()? };
                let old = advance(0, expected.wrapping_add_signed(jump))?;
                let span = Span { new, old, call, len: (word >> 3).try_into()?, kind };
                ensure!(span.len > 0, "an empty span");
                new = advance(new, span.len.into())?;
                expected = span.old_end();
                map.spans.push(span);
            }
            let is_entry = count_and_entry & 1 == 1;
            map.parts.push(Part { code: start..new, function, is_entry, spans: first_span..map.spans.len() });
        }
        let mut end = 0;
        for _ in 0..data.read_uleb128()? {
            let start = advance(end, data.read_uleb128()?)?;
            end = advance(start, data.read_uleb128()?)?;
            map.overwritten.push(start..end);
        }
        map.is_advice_requested = data.slice() == [1];
        Ok(map)
    }
}

impl Span {
    /// The end of the old bytes that the span copies; `old` if it copies none.
    pub fn old_end(&self) -> u64 {
        if self.kind == SpanKind::Copy { self.old + u64::from(self.len) } else { self.old }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_map(random: &mut fastrand::Rng) -> AddressMap {
        let mut map = AddressMap { original_build_id: vec![random.u8(..); 20], ..AddressMap::default() };
        let mut new = 0x10_0000;
        for _ in 0..random.usize(1..6) {
            let (start, first) = (new, map.spans.len());
            for _ in 0..random.usize(1..9) {
                let kind = [SpanKind::Copy, SpanKind::Recoded, SpanKind::Added][random.usize(..3)];
                let call = random.u64(..2) * 0x2000;
                let span = Span { new, old: random.u64(0x1000..0x1100), call, len: random.u32(1..300), kind };
                new += u64::from(span.len);
                map.spans.push(span);
            }
            let (function, is_entry) = (random.u64(0x1000..0x1100), random.bool());
            map.parts.push(Part { code: start..new, function, is_entry, spans: first..map.spans.len() });
            new += random.u64(..16);
        }
        map.overwritten = vec![0x1000..0x1005, 0x1010..0x1018];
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
