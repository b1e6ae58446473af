//! The relation between the two files that the proof is about.
//!
//! Every instruction of the optimized file has an *origin* in the original: for new code the address map names it,
//! and old code is its own. The claim is that running from an instruction does what running from its origin does.
//! It is proven by induction: each instruction does the same as its origin, and its successors again have origins
//! that match the successors of that origin. So any one check may assume the claim for every address.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::findings::{Finding, Flaw};
use super::image::{Image, Rest};
use crate::arch::check::{Sweep, Watched};
use crate::elf::address_map::{AddressMap, Span, SpanKind};

/// Bytes of new code for each entry of the index of spans.
const BUCKET: u64 = 64;

pub struct Claims<'a> {
    pub before: Image<'a>,
    pub after: Image<'a>,
    pub map: &'a AddressMap,
    pub new_code: Range<u64>,
    /// The bytes of each jump in old code, but for the first. They have no origin.
    pub tails: Watched,
    pub jump_size: u64,
    /// For each bucket, the first span that ends after its start.
    first_spans: Vec<u32>,
    /// A bit for each byte of new code at which an instruction starts, and for each that was taken for such a start.
    starts: Vec<AtomicU64>,
    assumed_starts: Vec<AtomicU64>,
}

impl<'a> Claims<'a> {
    /// The parts of `map` lie within `new_code`.
    pub fn new(before: Image<'a>, after: Image<'a>, map: &'a AddressMap, new_code: Range<u64>, jump_size: u64) -> Self {
        let mut first_spans = Vec::new();
        for (span, index) in map.spans.iter().zip(0..) {
            first_spans.resize((span.new + u64::from(span.len) - new_code.start).div_ceil(BUCKET) as usize, index);
        }
        let bits = || (new_code.start / 64..new_code.end.div_ceil(64)).map(|_| AtomicU64::new(0)).collect();
        let tails = Watched::new(map.overwritten.iter().map(|jump| jump.start + 1..jump.start + jump_size).collect());
        Self { before, after, map, tails, jump_size, first_spans, starts: bits(), assumed_starts: bits(), new_code }
    }

    fn span_at(&self, address: u64) -> Option<&Span> {
        let first = *self.first_spans.get(((address - self.new_code.start) / BUCKET) as usize)?;
        let span = self.map.spans[first as usize..].iter().find(|span| address < span.new + u64::from(span.len))?;
        (span.new <= address).then_some(span)
    }

    fn word_index(&self, address: u64) -> usize {
        (address / 64 - self.new_code.start / 64) as usize
    }

    /// Whether new code really has an instruction at `address` is settled by [`Claims::false_starts`].
    pub fn origin(&self, address: u64) -> Option<u64> {
        if !self.new_code.contains(&address) {
            return (!self.tails.contains(address)).then_some(address);
        }
        let span = self.span_at(address)?;
        if address != span.new {
            self.assumed_starts[self.word_index(address)].fetch_or(1 << (address % 64), Relaxed);
        }
        Some(origin_in(span, address))
    }

    /// Whether two addresses of the original are interchangeable as destinations.
    pub fn are_alike(&self, one: u64, other: u64) -> bool {
        one == other || self.before.rest_from(one) == self.before.rest_from(other)
    }

    /// Whether going to `new` in the optimized file is like going to `old` in the original.
    pub fn matches(&self, new: u64, old: u64) -> bool {
        self.origin(new).is_some_and(|origin| self.are_alike(origin, old))
    }

    /// The same for a destination of indirect transfers, which the processor may require to be marked.
    pub fn check_landing(&self, new: u64, old: u64, flaw: Flaw) -> Result<(), Flaw> {
        if !self.matches(new, old) {
            return Err(flaw);
        }
        if self.before.has_marker(old) && !self.after.has_marker(new) { Err(Flaw::Hardening) } else { Ok(()) }
    }

    /// A jump to itself matches anything, step by step, yet never gets there.
    pub fn makes_progress(&self, jump: u64, old: u64) -> bool {
        self.after.rest_from(jump) != Rest::Endless || self.before.rest_from(old) == Rest::Endless
    }

    pub fn note_starts(&self, sweep: &Sweep) {
        for (word, &bits) in self.starts[self.word_index(sweep.base)..].iter().zip(&sweep.starts) {
            word.fetch_or(bits, Relaxed);
        }
    }

    /// The destinations that lie inside an instruction, once all new code has been decoded.
    pub fn false_starts(&self) -> impl Iterator<Item = Finding> {
        let words = self.assumed_starts.iter().zip(&self.starts).zip(self.new_code.start / 64..);
        words.filter_map(|((assumed, real), index)| {
            let wrong = assumed.load(Relaxed) & !real.load(Relaxed);
            let address = (wrong != 0).then(|| index * 64 + u64::from(wrong.trailing_zeros()))?;
            Some(Flaw::Target.at(address).of(self.origin(address)?))
        })
    }
}

pub fn origin_in(span: &Span, address: u64) -> u64 {
    if span.kind == SpanKind::Copy { span.old + (address - span.new) } else { span.old }
}
