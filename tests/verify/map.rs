//! A reader of the address map that shares nothing with the tool's.

use std::ops::Range;

use gimli::Reader;

pub const SECTION: &str = ".map.relayout";
const MAGIC: &[u8] = b"RLYMAP\0\x01";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SpanKind {
    Copy,
    Recoded,
    Added,
}

#[derive(Clone)]
pub struct Span {
    pub new: u64,
    pub old: u64,
    /// The inlined call that it belongs to, or 0.
    pub call: u64,
    pub len: u64,
    pub kind: SpanKind,
}

#[derive(Clone)]
pub struct Part {
    pub code: Range<u64>,
    pub function: u64,
    pub is_entry: bool,
}

#[derive(Clone, Default)]
pub struct AddressMap {
    pub parts: Vec<Part>,
    pub spans: Vec<Span>,
    pub overwritten: Vec<Range<u64>>,
    /// The unpacked bytes in front of `overwritten`.
    head: Vec<u8>,
}

impl AddressMap {
    pub fn decode(section: &[u8]) -> Self {
        let unpacked = zstd::decode_all(section.strip_prefix(MAGIC).unwrap()).unwrap();
        let (mut map, data) = (Self::default(), &mut gimli::EndianSlice::new(&unpacked, gimli::LittleEndian));
        let number = |data: &mut super::Bytes| data.read_uleb128().unwrap();
        let build_id = number(data);
        data.skip(build_id as usize).unwrap();
        let mut new = 0;
        for _ in 0..number(data) {
            new += number(data);
            let (start, function, count) = (new, number(data), number(data));
            let (mut old, mut call) = (function, 0);
            for _ in 0..count >> 1 {
                let mut word = number(data);
                if word & 3 == 3 {
                    (call, word) = (word >> 2, number(data));
                }
                old = old.wrapping_add_signed(if word & 4 == 0 { 0 } else { data.read_sleb128().unwrap() });
                let (len, kind) = (word >> 3, [SpanKind::Copy, SpanKind::Recoded, SpanKind::Added][word as usize & 3]);
                map.spans.push(Span { new, old, call, len, kind });
                (new, old) = (new + len, old + if kind == SpanKind::Copy { len } else { 0 });
            }
            map.parts.push(Part { code: start..new, function, is_entry: count & 1 == 1 });
        }
        map.head = unpacked[..unpacked.len() - data.len()].to_vec();
        for _ in 0..number(data) {
            let start = map.overwritten.last().map_or(0, |last| last.end) + number(data);
            map.overwritten.push(start..start + number(data));
        }
        map
    }

    /// With any changes to `overwritten`.
    pub fn encode(&self) -> Vec<u8> {
        let (mut numbers, mut end) = (vec![self.overwritten.len() as u64], 0);
        for range in &self.overwritten {
            numbers.extend([range.start - std::mem::replace(&mut end, range.end), range.end - range.start]);
        }
        let tail =
            numbers.into_iter().flat_map(|number| gimli::leb128::write::Leb128::unsigned(number).bytes().to_vec());
        let unpacked: Vec<_> = self.head.iter().copied().chain(tail).collect();
        [MAGIC, &zstd::bulk::compress(&unpacked, 1).unwrap()].concat()
    }

    pub fn span_at(&self, new: u64) -> Option<&Span> {
        self.spans.iter().find(|span| (span.new..span.new + span.len).contains(&new))
    }
}
