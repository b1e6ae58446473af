//! One pass over all code and data that finds everything which names a place in the code.
//!
//! A write to old code is safe only if nothing enters or reads the bytes behind its first, and the culprit may be
//! anywhere: glibc's `mempcpy` jumps three bytes into `memmove`. Where instruction boundaries are in doubt, every
//! byte is taken for the start of one. That finds too much, which only costs speed.

use std::ops::Range;

use object::elf as abi;
use rayon::prelude::*;

use super::address_set::AddressSet;
use super::data::{self, StoredReturns};
use super::imports::{Callee, Import};
use super::loaded::Loaded;
use super::pin::Pin;
use super::references::{AddressHolder, DirectCall, HeldAddress, References, RegionFacts, Transfer};
use super::regions::RegionId;
use super::services::{Service, ServiceUse};
use crate::address::{OldAddr, RangeMap};
use crate::arch::{AddressUse, Flow, Inst, Reference, Scanned, SpareUse, Switch};
use crate::elf::{RelocationKind, Section, Symbol};
use crate::unwind::lsda;

/// Regions per parallel task.
const BATCH: usize = 256;

/// The lists of [`References`], or the part of them that a batch of regions adds.
#[derive(Default)]
struct Found {
    facts: Vec<RegionFacts>,
    links: Vec<Transfer>,
    calls: Vec<DirectCall>,
    held: Vec<HeldAddress>,
    reads: Vec<OldAddr>,
    returning_flags: Vec<RegionId>,
    table_candidates: Vec<(OldAddr, RegionId)>,
    switches: Vec<(RegionId, Switch)>,
    service_uses: Vec<ServiceUse>,
}

pub fn references(file: &Loaded) -> (References, StoredReturns) {
    let (code, image) = (&file.code, file.elf.image());
    let in_code = || AddressSet::new(&code.span);
    let sets = References {
        instruction_starts: in_code(),
        suspected: in_code(),
        called: in_code(),
        returns: in_code(),
        named: AddressSet::new(&image),
        formed: AddressSet::new(&image),
        pointed_at: AddressSet::new(&image),
        pages: AddressSet::new(&file.isa.page_of(image.start).map(|first| first..image.end).unwrap_or_default()),
        probes: file.elf.probes().map(|probe| probe.0).collect(),
        ..References::default()
    };
    let scanner = || Scanner { file, sets: &sets, out: Found::default() };
    let batches = code.par_ids().chunks(BATCH).map_init(Scanned::default, |scanned, batch| {
        let mut scanner = scanner();
        batch.into_iter().for_each(|id| scanner.scan_region(id, scanned));
        scanner.out
    });
    let mut batches: Vec<_> = batches.collect();
    let mut rest = scanner();
    code.leading_gaps().for_each(|gap| rest.scan_unknown(gap));
    rest.add_headers();
    let stored_returns = rest.add_data();
    batches.push(Found { reads: code.data_marks.clone(), ..rest.out });

    let mut held = join(&mut batches, |found| &mut found.held);
    held.par_sort_by_key(|held| held.target);
    let mut table_candidates = join(&mut batches, |found| &mut found.table_candidates);
    table_candidates.sort_unstable();
    table_candidates.dedup();
    let references = References {
        held: RangeMap::new(held),
        table_candidates,
        facts: join(&mut batches, |found| &mut found.facts).into(),
        links: RangeMap::new(join(&mut batches, |found| &mut found.links)),
        reads: RangeMap::new(join(&mut batches, |found| &mut found.reads)),
        returning_flags: join(&mut batches, |found| &mut found.returning_flags).into_iter().collect(),
        switches: join(&mut batches, |found| &mut found.switches),
        service_uses: join(&mut batches, |found| &mut found.service_uses),
        calls: batches.into_iter().map(|found| found.calls).collect(),
        ..sets
    };
    (references, stored_returns)
}

/// Takes one list out of all batches.
fn join<T>(batches: &mut [Found], list: fn(&mut Found) -> &mut Vec<T>) -> Vec<T> {
    batches.iter_mut().flat_map(|found| std::mem::take(list(found))).collect()
}

struct Scanner<'s> {
    file: &'s Loaded<'s>,
    /// Only its sets, which all threads fill together.
    sets: &'s References,
    out: Found,
}

impl Scanner<'_> {
    fn scan_unknown(&self, code: Range<OldAddr>) {
        let file = self.file;
        let bytes = file.bytes(code.clone());
        if bytes.is_empty() || file.isa.is_padding(bytes) {
            return;
        }
        let suspect = |address| {
            self.sets.named.insert(address);
            self.sets.suspected.insert(address);
            self.note_page(address);
        };
        // Short branches are two bytes, so a blind scan finds one in most stretches of code, and would keep the
        // neighbours from getting their jumps. If the bytes read as code from the start, that reading counts nearby.
        const NEARBY: u64 = 128;
        let scanned = file.scan(&code);
        let is_start =
            |at: OldAddr| scanned.starts[(at - code.start.align_down(64)) as usize / 64] >> (at.get() % 64) & 1 == 1;
        let is_sound = |inst: &Inst| {
            let inside = code.contains(&inst.target);
            inst.flow != Flow::Invalid && (!inside || (inst.reference != Reference::Memory && is_start(inst.target)))
        };
        let settled = if scanned.insts.iter().all(is_sound) {
            code.start.saturating_sub(NEARBY)..code.end + NEARBY
        } else {
            Range::default()
        };
        scanned.insts.iter().map(|inst| inst.target).filter(|target| settled.contains(target)).for_each(suspect);
        file.isa.scan_blindly(bytes, code.start, &file.absolute_addresses(), &mut |address| {
            if !settled.contains(&address) {
                suspect(address);
            }
        });
        scanned.constants.iter().for_each(|constant| suspect(constant.value));
        // The bytes behind an address that is read must keep a jump away too.
        for read in scanned
            .insts
            .iter()
            .filter(|inst| inst.reference == Reference::Memory && file.code.span.contains(&inst.target))
        {
            (0..8).for_each(|byte| self.sets.named.insert(read.target + byte));
        }
    }

    fn note_page(&self, address: OldAddr) {
        self.file.isa.page_of(address).into_iter().for_each(|page| self.sets.pages.insert(page));
    }

    fn scan_region(&mut self, id: RegionId, scanned: &mut Scanned) {
        let file = self.file;
        let region = file.region(id);
        let (code, bytes) = (&region.code, file.bytes(region.code.clone()));
        file.isa.scan(bytes, code.start, &file.absolute_addresses(), scanned);
        self.sets.instruction_starts.insert_words(code.start, &scanned.starts);
        let mut facts = RegionFacts {
            is_clean: file.is_bounded(id) && !region.is_contested,
            is_open_ended: scanned.is_open_ended,
            prologue: file.isa.prologue(bytes),
            spare: scanned.spare,
            ..RegionFacts::default()
        };
        for inst in &scanned.insts {
            if inst.flow != Flow::Next {
                self.note_transfer(id, inst, &mut facts);
            }
            match inst.reference {
                Reference::None => {}
                Reference::Page => self.note_page(inst.target),
                _ => self.note_operand(id, inst, &mut facts),
            }
        }
        self.out.switches.extend(scanned.switches.iter().map(|&switch| (id, switch)));
        for constant in &scanned.constants {
            if !file.code.contains(constant.value) {
                self.note_data(id, constant.value);
            } else if !constant.is_dereferenced && self.holds_number(constant.at) {
                self.sets.named.insert(constant.value);
            } else if file.code.starting_at(constant.value).is_some() || !constant.is_dereferenced {
                let usage = match constant.is_dereferenced {
                    true => AddressUse::Read,
                    false => file.isa.address_use(file.bytes(constant.at..code.end)),
                };
                self.out
                    .held
                    .push(HeldAddress { target: constant.value, holder: AddressHolder::Immediate(constant.at, usage) });
            } else {
                self.sets.named.insert(constant.value);
            }
        }
        let pads = file.fde(id).filter(|fde| fde.lsda.is_some()).and_then(|fde| lsda::landing_pads(file.elf, fde).ok());
        for pad in pads.into_iter().flatten().filter(|pad| !code.contains(pad)) {
            self.sets.named.insert(pad);
            self.out.links.push(Transfer { from: id, to: pad, is_jump: false });
        }
        if !facts.is_clean {
            self.scan_unknown(code.clone());
        }
        self.scan_unknown(file.code.gap_after(id));
        self.out.facts.push(facts);
    }

    /// Whether static relocations show that the constant of the instruction at `address` is no address.
    fn holds_number(&self, address: OldAddr) -> bool {
        let relocations = &self.file.static_relocations;
        relocations.covers(address) && self.file.inst_at(address).is_some_and(|inst| relocations.rule_out(inst.code()))
    }

    fn note_transfer(&mut self, id: RegionId, inst: &Inst, facts: &mut RegionFacts) {
        let file = self.file;
        let code = &file.region(id).code;
        let mut flaw = |pin: Pin, is_clean: bool| {
            facts.flaw.get_or_insert(pin);
            facts.is_clean &= is_clean;
        };
        if inst.flow.is_direct() && code.contains(&inst.target) {
            if !self.sets.instruction_starts.contains(inst.target) {
                return flaw(Pin::OverlappingInstructions, false);
            } else if inst.flow != Flow::Call {
                return;
            } else if inst.target != code.start {
                return flaw(Pin::ReturnAddressAsData, true);
            }
        }
        match inst.flow {
            Flow::Invalid => return flaw(Pin::Undecodable, false),
            Flow::Unsupported => return flaw(Pin::UnsupportedInstruction, false),
            Flow::System => {
                self.sets.named.insert(inst.address);
                (facts.calls_out, facts.returns_from_outside, facts.enters_kernel) = (true, true, true);
                return;
            }
            Flow::Next | Flow::Nop | Flow::Return | Flow::Stop => return,
            Flow::Call | Flow::IndirectCall | Flow::Jump | Flow::Branch(_) | Flow::IndirectJump => {}
        }
        let is_call = inst.flow.is_call();
        if is_call {
            self.sets.returns.insert(inst.end());
        }
        let callee = file.callee(inst);
        if is_call && matches!(callee, Callee::Import(_)) {
            facts.spare.insert(SpareUse::CALLS_UNKNOWN);
        }
        if let Callee::Import(Import { service: Some(service), .. }) = callee
            && service != Service::ReadBytes
        {
            self.out.service_uses.push(ServiceUse { service, region: id, inst: *inst });
        }
        match callee {
            Callee::Known(target) if is_call => match file.code.starting_at(target) {
                Some(callee) => {
                    self.sets.called.insert(target);
                    let offset = (inst.address - file.elf.loads()[0].address) as u32;
                    self.out.calls.push(DirectCall { offset, caller: id, callee });
                    if !inst.flags_read.is_empty() {
                        self.out.returning_flags.push(callee);
                    }
                }
                None => {
                    self.sets.named.insert(target);
                    self.out.links.push(Transfer { from: id, to: target, is_jump: true });
                    facts.calls_out = true;
                }
            },
            Callee::Known(target) => {
                self.sets.named.insert(target);
                self.out.links.push(Transfer { from: id, to: target, is_jump: !inst.flow.is_branch() });
            }
            Callee::Import(import) if import.is_plain() => {}
            Callee::Unknown if inst.flow == Flow::IndirectJump => facts.has_indirect_jump = true,
            // Data that only looks like a jump may point anywhere, even out of the reach of a copy.
            Callee::Unknown
                if inst.flow.is_direct()
                    && !file.isa.jumps_to_undefined_symbols()
                    && !file.elf.image().contains(&inst.target) =>
            {
                flaw(Pin::Undecodable, false);
            }
            _ => {
                facts.calls_out = true;
                facts.returns_from_outside |= !is_call;
                facts.reads_flags_after_pointer |= inst.flow == Flow::IndirectCall && !inst.flags_read.is_empty();
            }
        }
    }

    fn note_operand(&mut self, id: RegionId, inst: &Inst, facts: &mut RegionFacts) {
        let file = self.file;
        if !file.code.contains(inst.target) {
            if inst.flow == Flow::Next && inst.reference == Reference::Memory && file.is_slot(inst.target) {
                self.note_loaded_slot(id, inst);
            }
            return match inst.reference {
                Reference::Address => self.note_data(id, inst.target),
                _ => self.sets.named.insert(inst.target),
            };
        }
        let code = &file.region(id).code;
        let usage = match inst.reference {
            Reference::Address => file.isa.address_use(file.bytes(inst.address..code.end)),
            _ => AddressUse::Read,
        };
        if usage == AddressUse::Read {
            self.out.reads.push(inst.target);
            facts.is_clean &= !code.contains(&inst.target);
        }
        self.out
            .held
            .push(HeldAddress { target: inst.target, holder: AddressHolder::Instruction(inst.address, usage) });
    }

    /// Loading an address from an offset table is one more way to form it.
    fn note_loaded_slot(&mut self, region: RegionId, inst: &Inst) {
        let file = self.file;
        let service = file.import_in(inst.target).and_then(|import| import.service);
        self.out.service_uses.extend(service.map(|service| ServiceUse { service, region, inst: *inst }));
        let Some(target) = file.own_pointer_at(inst.target) else { return };
        if file.code.starting_at(target).is_some() {
            let usage = file.isa.address_use(file.bytes(inst.address..file.region(region).code.end));
            self.out.held.push(HeldAddress { target, holder: AddressHolder::Instruction(inst.address, usage) });
        } else if file.elf.is_read_only(target) && !file.code.contains(target) {
            self.note_data(region, target);
        }
    }

    fn note_data(&mut self, id: RegionId, address: OldAddr) {
        let file = self.file;
        self.sets.named.insert(address);
        self.sets.formed.insert(address);
        let span = &file.code.span;
        let Some(word) = file.elf.i32_at(address).filter(|_| address.is_aligned(4)) else { return };
        // A relocated word may still be zero in the file.
        let could_be_absolute =
            address.is_aligned(8) && (word == 0 || span.contains(&OldAddr::new((word as u32).into())));
        if span.contains(&address.offset(word))
            || (could_be_absolute && file.pointer_at(address).is_some_and(|target| span.contains(&target)))
        {
            self.out.table_candidates.push((address, id));
        }
    }

    fn hold(&mut self, target: OldAddr, holder: AddressHolder) {
        let file = self.file;
        if file.code.contains(target) {
            self.out.held.push(HeldAddress { target, holder });
        } else {
            self.sets.named.insert(target);
            self.sets.pointed_at.insert(target);
        }
    }

    /// Adds what relocations, symbols and the loader name.
    fn add_headers(&mut self) {
        let file = self.file;
        let (elf, exported) = (file.elf, file.imports.symbols);
        for symbol in exported.iter() {
            if symbol.section_index().is_some() && symbol.kind() != abi::STT_TLS {
                let holder = if symbol.is_function() { AddressHolder::DynamicSymbol } else { AddressHolder::Other };
                self.hold(symbol.address, holder);
            }
        }
        for (relocation, index) in file.relocations.iter().zip(0..) {
            match relocation.kind {
                RelocationKind::Relative(target) | RelocationKind::Indirect(target) => {
                    let holder = relocation
                        .addend_place
                        .map_or(AddressHolder::Packed(index), |_| AddressHolder::Relocation(index));
                    self.hold(target, holder);
                }
                RelocationKind::Symbolic { addend: 0, .. } => {}
                RelocationKind::Symbolic { symbol, addend } => {
                    if let Some(Symbol { address, .. }) = exported.get(symbol as usize).filter(Symbol::is_function) {
                        [address, address.offset(addend)]
                            .into_iter()
                            .for_each(|held| self.hold(held, AddressHolder::Other));
                    }
                }
            }
        }
        let personalities = file.frames.cies.iter().filter_map(|cie| cie.personality?.value);
        let hooks = [abi::DT_INIT, abi::DT_FINI].into_iter().filter_map(|tag| elf.dynamic_address(tag));
        for address in personalities.chain(hooks).chain([elf.entry()]) {
            self.hold(address, AddressHolder::Other);
        }
        let symbols = elf.symbols(abi::SHT_SYMTAB).iter();
        // The program cannot see these symbols, so they follow a section that gives way to the program headers.
        let may_move = |section: &Section| {
            section.kind == abi::SHT_NOTE || elf.is_loader_table(section) || elf.is_interpreter(section)
        };
        let is_fixed: Vec<_> = elf.sections.iter().map(|section| section.is_loaded() && !may_move(section)).collect();
        let in_fixed = |symbol: &Symbol| symbol.section_index().is_some_and(|index| is_fixed.get(index) == Some(&true));
        for symbol in symbols.filter(|symbol| in_fixed(symbol) && symbol.kind() != abi::STT_TLS) {
            self.sets.named.insert(symbol.address);
        }
        self.sets.probes.iter().for_each(|&address| self.sets.named.insert(address));
    }

    /// Adds the words of data that may be addresses of code, absolute or counted from the word itself.
    fn add_data(&mut self) -> StoredReturns {
        let words = data::scan(self.file, self.sets);
        for (place, value) in words.absolute {
            let is_code = self.file.code.span.contains(&value);
            let is_number = self.file.static_relocations.rule_out(place.byte());
            if is_code && !self.sets.instruction_starts.contains(value) {
                continue;
            } else if !is_number {
                self.hold(value, AddressHolder::Word(place));
            } else if is_code {
                // No jump is written over it, so the proof still holds once the original has been stripped.
                self.sets.named.insert(value);
            }
        }
        words.returns
    }
}
