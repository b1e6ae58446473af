//! The relation between the two files that the proof is about.
//!
//! Every instruction of the optimized file has an *origin*, a state of the original: for new code the address map
//! names it, and old code is its own. The claim is that running from an instruction does what running from its origin
//! does. It is proven by induction: each instruction does the same as its origin, and its successors again have
//! origins that match the successors of that origin. So any one check may assume the claim for every address.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use object::elf as abi;
use rustc_hash::{FxHashMap, FxHashSet};

use super::findings::{Finding, Flaw, require};
use super::frames::FrameRecords;
use super::image::{Image, Rest};
use crate::address::{New, NewAddr, Old, OldAddr, RangeMap};
use crate::arch::check::{Action, Checker, Functions, Indirect, Step, Sweep, WatchList};
use crate::arch::{Abi, Isa};
use crate::elf::{Elf, Relocation};
use crate::map::{AddressMap, Origin, Span, SpanKind};
use crate::names;

/// Bytes of new code for each entry of the index of spans.
const BUCKET: u64 = 64;

pub struct Claims<'a> {
    pub abi: &'static Abi,
    pub checker: &'static dyn Checker,
    pub before: Image<'a, Old>,
    pub after: Image<'a, New>,
    pub old_frames: &'a FrameRecords<'a, Old>,
    /// The code of each function or fragment of the original, as far as its bounds are known.
    pub bounds: RangeMap<Range<OldAddr>>,
    /// Those of the original.
    pub relocations: &'a RangeMap<Relocation>,
    pub map: &'a AddressMap,
    pub new_code: Range<NewAddr>,
    /// The bytes of each jump in old code, but for the first. They have no origin.
    pub tails: WatchList,
    /// The origins that take the place of the map's, by the address of their span.
    stronger: FxHashMap<NewAddr, Origin>,
    /// For each bucket, the first span that ends after its start.
    first_spans: Vec<u32>,
    /// A bit for each byte of new code at which control may arrive, and for each at which it does.
    starts: Vec<AtomicU64>,
    arrivals: Vec<AtomicU64>,
    /// The old addresses that are known to be called. Few files need them.
    called: OnceLock<FxHashSet<OldAddr>>,
    /// What is known of the spare register, by the start of a function and the number of direct calls to follow, if any.
    pub spare_answers: Mutex<FxHashMap<(OldAddr, Option<u8>), bool>>,
}

impl Functions for Claims<'_> {
    fn around(&self, address: OldAddr) -> Option<Range<OldAddr>> {
        self.bounds.at(address).cloned()
    }

    fn is_called(&self, address: OldAddr) -> bool {
        let find = || {
            let (elf, mut sweep, mut called) = (self.before.elf, Sweep::default(), FxHashSet::default());
            for code in self.bounds.iter() {
                self.before.sweep(code.clone(), &mut sweep);
                called.extend(sweep.steps.iter().filter(|step| step.action == Action::Call).map(|step| step.target));
            }
            for table in [abi::SHT_SYMTAB, abi::SHT_DYNSYM].map(|kind| elf.symbols(kind)) {
                let is_whole = |name| names::fragment_parent(&String::from_utf8_lossy(name)).is_none();
                let functions = table.functions().filter(|symbol| is_whole(table.name(symbol)));
                called.extend(functions.map(|symbol| symbol.address));
            }
            called
        };
        self.called.get_or_init(find).contains(&address)
    }
}

/// Symbols count only in a file that has had functions without an unwind record moved.
fn bounds(before: &Elf, frames: &FrameRecords<Old>, map: &AddressMap) -> RangeMap<Range<OldAddr>> {
    let mut all: Vec<_> = frames.records.iter().map(|record| record.code()).collect();
    if map.entries().any(|part| frames.records.at(part.function).is_none()) {
        let sized =
            before.best_symbols().functions().map(|symbol| symbol.address..symbol.address.saturating_add(symbol.size));
        let mut more: Vec<_> =
            sized.filter(|code| !code.is_empty() && frames.records.touching(code).is_empty()).collect();
        more.sort_by_key(|code| code.start);
        more.dedup_by(|next, kept| next.start < kept.end);
        all.extend(more);
    }
    RangeMap::new(all)
}

impl<'a> Claims<'a> {
    /// The parts of `map` lie within `new_code`.
    pub fn new(
        isa: &dyn Isa,
        (before, after): (Image<'a, Old>, Image<'a, New>),
        old_frames: &'a FrameRecords<'a, Old>,
        relocations: &'a RangeMap<Relocation>,
        map: &'a AddressMap,
        new_code: Range<NewAddr>,
    ) -> Self {
        let mut first_spans = Vec::new();
        for (span, index) in map.spans.iter().zip(0..) {
            first_spans.resize((span.end() - new_code.start).div_ceil(BUCKET) as usize, index);
        }
        let words = (new_code.end - new_code.start.align_down(64)).div_ceil(64);
        let tail = |jump: &Range<OldAddr>| {
            let veneer = after.veneer(jump.start.in_output()).map(|veneer| veneer.end.in_input());
            jump.start + 1..veneer.filter(|&end| end <= jump.end).unwrap_or(jump.start + u64::from(isa.abi().jump_size))
        };
        Self {
            abi: isa.abi(),
            checker: isa.checker(),
            tails: WatchList::new(map.overwritten.iter().map(tail).collect()),
            bounds: bounds(before.elf, old_frames, map),
            before,
            after,
            old_frames,
            relocations,
            map,
            new_code,
            stronger: FxHashMap::default(),
            first_spans,
            starts: (0..words).map(|_| AtomicU64::new(0)).collect(),
            arrivals: (0..words).map(|_| AtomicU64::new(0)).collect(),
            called: OnceLock::new(),
            spare_answers: Mutex::default(),
        }
    }

    /// Makes stronger claims for the spans at these addresses.
    pub fn strengthened(self, stronger: FxHashMap<NewAddr, Origin>) -> Self {
        Self { stronger, ..self }
    }

    /// The function around `address`, or else all that lies between the two next to it.
    pub fn stretch_around(&self, address: OldAddr) -> Range<OldAddr> {
        self.around(address).unwrap_or_else(|| {
            let start = self.bounds.floor(address).map_or(OldAddr::ZERO, |code| code.end);
            start..self.bounds.from(address).first().map_or(OldAddr::MAX, |code| code.start)
        })
    }

    pub fn relocation_at(&self, place: OldAddr) -> Option<&'a Relocation> {
        self.relocations.starting_at(place).first()
    }

    /// The name of the symbol that the loader binds the word at `place` to.
    pub fn import_at(&self, place: OldAddr) -> Option<&'a [u8]> {
        let table = self.before.elf.symbols(abi::SHT_DYNSYM);
        Some(table.name(&table.get(self.relocation_at(place)?.symbol()?)?))
    }

    pub fn indirect_at(&self, address: OldAddr) -> Option<Indirect> {
        self.before.decoder.indirect(self.before.bytes_from(address), address)
    }

    pub fn has_marker(&self, address: OldAddr) -> bool {
        self.checker.has_marker(self.before.bytes_from(address))
    }

    pub fn span_at(&self, address: NewAddr) -> Option<&'a Span> {
        let first = *self.first_spans.get((address.distance_from(self.new_code.start) as u64 / BUCKET) as usize)?;
        let span = self.map.spans[first as usize..].iter().find(|span| address < span.end())?;
        (span.new <= address).then_some(span)
    }

    fn word_index(&self, address: NewAddr) -> usize {
        (address - self.new_code.start.align_down(64)) as usize / 64
    }

    #[inline]
    pub fn origin_in(&self, span: &Span, address: NewAddr) -> Origin {
        match span.kind {
            SpanKind::Copy => span.old.after(address - span.new),
            _ => self.stronger.get(&span.new).copied().unwrap_or(span.old),
        }
    }

    /// The origin of a destination. Whether new code may be entered there is settled by [`Claims::false_starts`].
    pub fn origin(&self, address: NewAddr) -> Option<Origin> {
        if !self.new_code.contains(&address) {
            return Some(address.in_input()).filter(|&old| !self.tails.contains(old)).map(Origin::at);
        }
        let Some(span) = self.span_at(address) else { return self.origin_behind(&self.after.veneer(address)?) };
        let (word, bit) = (&self.arrivals[self.word_index(address)], 1 << (address.get() % 64));
        if word.load(Relaxed) & bit == 0 {
            word.fetch_or(bit, Relaxed);
        }
        Some(self.origin_in(span, address))
    }

    /// The origin of the place that a veneer leads to, if the register that it takes is free there.
    pub fn origin_behind(&self, veneer: &Step<New>) -> Option<Origin> {
        let is_code = !self.new_code.contains(&veneer.target) || self.span_at(veneer.target).is_some();
        let origin = is_code.then(|| self.origin(veneer.target))??;
        self.checker.admits_veneer(veneer, self.before.elf, self, origin.at).then_some(origin)
    }

    /// Whether a jump has taken the place of the old byte at `address`.
    pub fn is_overwritten(&self, address: OldAddr) -> bool {
        self.tails.contains(address) || self.tails.contains(address.offset(1))
    }

    /// Whether two states of the original are interchangeable.
    #[inline]
    pub fn are_alike(&self, one: Origin, other: Origin) -> bool {
        one == other || self.before.rest_from(one) == self.before.rest_from(other)
    }

    /// Whether going to `new` in the optimized file is like being in the state `old`.
    pub fn matches(&self, new: NewAddr, old: Origin) -> bool {
        self.origin(new).is_some_and(|origin| self.are_alike(origin, old))
    }

    /// The same for a destination of indirect transfers, which the processor may require to be marked.
    pub fn check_landing(&self, new: NewAddr, old: OldAddr, flaw: Flaw) -> Result<(), Flaw> {
        require(self.matches(new, Origin::at(old)), flaw)?;
        require(
            new == old.in_output() || !self.has_marker(old) || self.checker.has_marker(self.after.bytes_from(new)),
            Flaw::Hardening,
        )
    }

    /// A jump to itself matches anything, step by step, yet never gets there.
    pub fn makes_progress(&self, jump: NewAddr, old: Origin) -> bool {
        self.after.rest_from(Origin::at(jump)) != Rest::Endless || self.before.rest_from(old) == Rest::Endless
    }

    /// Gives back the pages of both files at these addresses, or all of them. A look at the destination of a jump
    /// maps pages anywhere, so now and then all go anyway.
    pub fn release(&self, addresses: Option<Range<OldAddr>>) {
        const PERIOD: u64 = 8 << 20;
        let addresses =
            addresses.filter(|addresses| addresses.start.align_down(PERIOD) == addresses.end.align_down(PERIOD));
        self.before.release(addresses.clone());
        self.after.release(addresses.map(|old| old.start.in_output()..old.end.in_output()));
    }

    pub fn note_starts(&self, sweep: &Sweep<New>) {
        for (word, &bits) in self.starts[self.word_index(sweep.base)..].iter().zip(&sweep.starts) {
            word.fetch_or(bits, Relaxed);
        }
    }

    /// The destinations that lie inside an instruction or a sequence, once all new code has been decoded.
    pub fn false_starts(&self) -> impl Iterator<Item = Finding> {
        let words = self.arrivals.iter().zip(&self.starts).zip(self.new_code.start.align_down(64).steps(64));
        let wrong = words.map(|((arrivals, starts), base)| (arrivals.load(Relaxed) & !starts.load(Relaxed), base));
        wrong.filter(|&(bits, _)| bits != 0).filter_map(|(bits, base)| {
            let mut addresses = (0..64).filter(|bit| bits >> bit & 1 == 1).map(|bit| base + bit);
            let address = addresses.find(|&address| !self.is_behind_prefix(address))?;
            Some(Flaw::Target.at(address).of(self.origin(address)?.at))
        })
    }

    /// What is left of a copied instruction without its first prefix equals what is left of the original.
    fn is_behind_prefix(&self, address: NewAddr) -> bool {
        let prefix = address.offset(-1);
        self.span_at(prefix).is_some_and(|span| span.kind == SpanKind::Copy && address < span.end())
            && self.starts[self.word_index(prefix)].load(Relaxed) >> (prefix.get() % 64) & 1 == 1
            && self.checker.has_optional_prefix(self.after.bytes_from(prefix))
    }
}
