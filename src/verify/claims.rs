//! The relation between the two files that the proof is about.
//!
//! Every instruction of the optimized file has an *origin*, a state of the original: for new code the address map
//! names it, and old code is its own. The claim is that running from an instruction does what running from its origin
//! does. It is proven by induction: each instruction does the same as its origin, and its successors again have
//! origins that match the successors of that origin. So any one check may assume the claim for every address.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use object::elf as abi;
use rustc_hash::{FxHashMap, FxHashSet};

use super::findings::{Finding, Flaw, require};
use super::frames::Frames;
use super::guards;
use super::image::{Image, Rest, State};
use crate::arch::Abi;
use crate::arch::check::{Action, Functions, Step, Sweep, Watched};
use crate::elf::Symbol;
use crate::map::{AddressMap, Span, SpanKind};
use crate::names;

/// Bytes of new code for each entry of the index of spans.
const BUCKET: u64 = 64;

pub struct Claims<'a> {
    pub abi: &'static Abi,
    pub before: Image<'a>,
    pub after: Image<'a>,
    pub old_frames: &'a Frames<'a>,
    pub map: &'a AddressMap,
    pub new_code: Range<u64>,
    /// The bytes of each jump in old code, but for the first. They have no origin.
    pub tails: Watched,
    /// The origins that take the place of the map's, by the address of their span.
    stronger: FxHashMap<u64, State>,
    /// For each bucket, the first span that ends after its start.
    first_spans: Vec<u32>,
    /// A bit for each byte of new code at which control may arrive, and for each at which it does.
    starts: Vec<AtomicU64>,
    arrivals: Vec<AtomicU64>,
    /// The old addresses that are known to be called. Few files need them.
    called: OnceLock<FxHashSet<u64>>,
}

impl Functions for Claims<'_> {
    fn around(&self, address: u64) -> Option<Range<u64>> {
        self.old_frames.covering(address).map(|record| record.start..record.end())
    }

    fn is_called(&self, address: u64) -> bool {
        let find = || {
            let (elf, mut sweep, mut called) = (self.before.elf, Sweep::default(), FxHashSet::default());
            for record in self.old_frames.records() {
                let len = (record.end() - record.start) as usize;
                self.before.checker.sweep(self.before.bytes_from(record.start), len, record.start, &mut sweep);
                called.extend(sweep.steps.iter().filter(|step| step.action == Action::Call).map(|step| step.target));
            }
            for table in elf.sections.iter().filter(|table| matches!(table.kind, abi::SHT_SYMTAB | abi::SHT_DYNSYM)) {
                let is_whole = |symbol: &Symbol| {
                    names::fragment_parent(&String::from_utf8_lossy(elf.symbol_name(table, symbol))).is_none()
                };
                let functions = elf.symbols(table).filter(|symbol| symbol.is_function() && is_whole(symbol));
                called.extend(functions.map(|symbol| symbol.address));
            }
            called
        };
        self.called.get_or_init(find).contains(&address)
    }
}

impl<'a> Claims<'a> {
    /// The parts of `map` lie within `new_code`.
    pub fn new(
        abi: &'static Abi,
        [before, after]: [Image<'a>; 2],
        old_frames: &'a Frames<'a>,
        map: &'a AddressMap,
        new_code: Range<u64>,
    ) -> Self {
        let mut first_spans = Vec::new();
        for (span, index) in map.spans.iter().zip(0..) {
            first_spans.resize((span.new + u64::from(span.len) - new_code.start).div_ceil(BUCKET) as usize, index);
        }
        let bits = || (new_code.start / 64..new_code.end.div_ceil(64)).map(|_| AtomicU64::new(0)).collect();
        let (starts, arrivals, called) = (bits(), bits(), OnceLock::new());
        let tail = |jump: &Range<u64>| {
            let veneer = after.veneer(jump.start).filter(|veneer| veneer.end <= jump.end);
            jump.start + 1..veneer.map_or(jump.start + abi.jump_size as u64, |veneer| veneer.end)
        };
        let (tails, stronger) = (Watched::new(map.overwritten.iter().map(tail).collect()), FxHashMap::default());
        let claims = Self {
            abi,
            before,
            after,
            old_frames,
            map,
            new_code,
            tails,
            stronger,
            first_spans,
            starts,
            arrivals,
            called,
        };
        Self { stronger: guards::strengthen(&claims), ..claims }
    }

    pub fn span_at(&self, address: u64) -> Option<&'a Span> {
        let first = *self.first_spans.get((address.checked_sub(self.new_code.start)? / BUCKET) as usize)?;
        let span = self.map.spans[first as usize..].iter().find(|span| address < span.new + u64::from(span.len))?;
        (span.new <= address).then_some(span)
    }

    fn word_index(&self, address: u64) -> usize {
        (address / 64 - self.new_code.start / 64) as usize
    }

    #[inline]
    pub fn origin_in(&self, span: &Span, address: u64) -> State {
        match span.kind {
            SpanKind::Copy => State { at: span.old + (address - span.new), call: span.call },
            _ => self.stronger.get(&span.new).copied().unwrap_or(State { at: span.old, call: span.call }),
        }
    }

    /// The origin of a destination. Whether new code may be entered there is settled by [`Claims::false_starts`].
    pub fn origin(&self, address: u64) -> Option<State> {
        if !self.new_code.contains(&address) {
            return (!self.tails.contains(address)).then_some(State::at(address));
        }
        let Some(span) = self.span_at(address) else { return self.origin_behind(&self.after.veneer(address)?) };
        let (word, bit) = (&self.arrivals[self.word_index(address)], 1 << (address % 64));
        if word.load(Relaxed) & bit == 0 {
            word.fetch_or(bit, Relaxed);
        }
        Some(self.origin_in(span, address))
    }

    /// The origin of the place that a veneer leads to, if the register that it takes is free there.
    pub fn origin_behind(&self, veneer: &Step) -> Option<State> {
        let is_code = !self.new_code.contains(&veneer.target) || self.span_at(veneer.target).is_some();
        let origin = is_code.then(|| self.origin(veneer.target))??;
        self.before.checker.admits_veneer(veneer, self.before.elf, self, origin.at).then_some(origin)
    }

    /// Whether a jump has taken the place of the old byte at `address`.
    pub fn is_overwritten(&self, address: u64) -> bool {
        self.tails.contains(address) || self.tails.contains(address.wrapping_add(1))
    }

    /// Whether two states of the original are interchangeable.
    #[inline]
    pub fn are_alike(&self, one: State, other: State) -> bool {
        one == other || self.before.rest_from(one) == self.before.rest_from(other)
    }

    /// Whether going to `new` in the optimized file is like being in the state `old`.
    pub fn matches(&self, new: u64, old: State) -> bool {
        self.origin(new).is_some_and(|origin| self.are_alike(origin, old))
    }

    /// The same for a destination of indirect transfers, which the processor may require to be marked.
    pub fn check_landing(&self, new: u64, old: u64, flaw: Flaw) -> Result<(), Flaw> {
        require(self.matches(new, State::at(old)), flaw)?;
        require(new == old || !self.before.has_marker(old) || self.after.has_marker(new), Flaw::Hardening)
    }

    /// A jump to itself matches anything, step by step, yet never gets there.
    pub fn makes_progress(&self, jump: u64, old: State) -> bool {
        self.after.rest_from(State::at(jump)) != Rest::Endless || self.before.rest_from(old) == Rest::Endless
    }

    /// Gives back the pages of both files at these addresses, or all of them. A look at the destination of a jump
    /// maps pages anywhere, so now and then all go anyway.
    pub fn release(&self, addresses: Option<Range<u64>>) {
        const PERIOD: u64 = 8 << 20;
        let addresses = addresses.filter(|addresses| addresses.start / PERIOD == addresses.end / PERIOD);
        self.before.release(addresses.clone());
        self.after.release(addresses);
    }

    pub fn note_starts(&self, sweep: &Sweep) {
        for (word, &bits) in self.starts[self.word_index(sweep.base)..].iter().zip(&sweep.starts) {
            word.fetch_or(bits, Relaxed);
        }
    }

    /// The destinations that lie inside an instruction or a sequence, once all new code has been decoded.
    pub fn false_starts(&self) -> impl Iterator<Item = Finding> {
        let words = self.arrivals.iter().zip(&self.starts).zip(self.new_code.start / 64..);
        words.filter_map(|((arrivals, starts), index)| {
            let wrong = arrivals.load(Relaxed) & !starts.load(Relaxed);
            let address = (wrong != 0).then(|| index * 64 + u64::from(wrong.trailing_zeros()))?;
            Some(Flaw::Target.at(address).of(self.origin(address)?.at))
        })
    }
}
