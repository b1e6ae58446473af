//! One pass over all code and data that finds everything which names a place in the code.
//!
//! A write to old code is safe only if nothing enters or reads the bytes behind its first, and the culprit may be
//! anywhere: glibc's `mempcpy` jumps three bytes into `memmove`. Where instruction boundaries are in doubt, every
//! byte is taken for the start of one. That finds too much, which only costs speed.

use std::ops::Range;

use object::elf as abi;
use rayon::prelude::*;

use super::bits::AddressSet;
use super::regions::Regions;
use super::returns::StoredReturns;
use super::services::{Service, ServiceUse};
use super::tables::Tables;
use super::{Callee, Import, Pin, Program, RegionId, data};
use crate::arch::{AddressUse, Flow, Habits, Inst, Reference, Scanned, Switch};
use crate::elf::{RelocationKind, Section, Symbol};
use crate::unwind::lsda;

/// Regions per parallel task.
const BATCH: usize = 256;

/// What a region's own instructions show about it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conduct {
    pub(super) flaw: Option<Pin>,
    /// Whether the instruction boundaries are beyond doubt.
    pub is_clean: bool,
    pub is_open_ended: bool,
    pub habits: Habits,
    /// It calls something that could exit, throw or fork, other than a function of this binary.
    pub calls_out: bool,
    /// It enters the kernel or jumps to a library, so that its caller may find itself in a new process.
    pub returns_from_outside: bool,
    pub(super) enters_kernel: bool,
    pub(super) has_indirect_jump: bool,
    reads_flags_after_pointer: bool,
}

/// A transfer from one region to another that is no call.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub from: RegionId,
    pub to: u64,
    /// Whether it is an unconditional direct jump, as tail calls are.
    pub is_jump: bool,
}

/// A direct call of the start of a region. There are millions, so the address counts from the image's start.
#[derive(Clone, Copy, Debug)]
pub struct DirectCall {
    pub offset: u32,
    pub caller: RegionId,
    pub callee: RegionId,
}

/// Something that holds the address of code as a value.
#[derive(Clone, Copy, Debug)]
pub enum AddressHolder {
    /// The instruction at this address.
    Instruction(u64, AddressUse),
    /// The relocation with this index in [`Program::relocations`].
    Relocation(u32),
    DynamicSymbol,
    /// A word of data at this place, in a file without relocations: an address or a number.
    Word(u64),
    /// A constant of the instruction at this address, in a file without relocations.
    Immediate(u64, AddressUse),
    /// Something that we cannot change.
    Other,
}

impl AddressHolder {
    /// The address of the instruction, and what its function does with the value.
    pub fn instruction(self) -> Option<(u64, AddressUse)> {
        match self {
            Self::Instruction(at, usage) | Self::Immediate(at, usage) => Some((at, usage)),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Held {
    pub target: u64,
    pub holder: AddressHolder,
}

/// What a batch of regions adds.
#[derive(Default)]
struct Findings {
    conduct: Vec<Conduct>,
    links: Vec<Link>,
    calls: Vec<DirectCall>,
    held: Vec<Held>,
    reads: Vec<u64>,
    returning_flags: Vec<RegionId>,
    table_candidates: Vec<(u64, RegionId)>,
    switches: Vec<(RegionId, Switch)>,
    address_formed: Vec<u64>,
    service_uses: Vec<ServiceUse>,
}

#[derive(Default)]
pub struct References {
    /// By region.
    pub conduct: Vec<Conduct>,
    pub instruction_starts: AddressSet,
    /// Every address, of code or data, that anything may name from outside the region that holds it.
    pub named: AddressSet,
    /// Addresses of code that bytes of unknown meaning may name.
    pub suspected: AddressSet,
    pub called: AddressSet,
    /// The addresses at which calls end.
    pub returns: AddressSet,
    pub stored_returns: StoredReturns,
    pub service_uses: Vec<ServiceUse>,
    /// The data whose address an instruction forms.
    pub formed: AddressSet,
    /// The data whose address a relocation or a dynamic symbol holds.
    pub pointed_at: AddressSet,
    /// The numbers of the pages in which code may form any address.
    pages: AddressSet,
    /// By target.
    pub links: Vec<Link>,
    pub calls: Vec<Vec<DirectCall>>,
    /// By target. The entries of jump tables are not among them.
    pub held: Vec<Held>,
    /// Addresses of code that instructions read or write; sorted.
    pub reads: Vec<u64>,
    /// Regions whose callers read the flags afterwards; sorted.
    pub returning_flags: Vec<RegionId>,
    /// Read-only data whose first word could be an entry of a jump table, with the region that names it; sorted.
    pub table_candidates: Vec<(u64, RegionId)>,
    /// By the address of the jump.
    pub switches: Vec<(RegionId, Switch)>,
    /// The starts of the linker's own tables whose addresses code forms; sorted.
    pub address_formed: Vec<u64>,
    pub passes_flags_by_pointer: bool,
    /// Sorted.
    pub probes: Vec<u64>,
    /// The unwind tables and offset tables.
    linker_tables: Vec<Range<u64>>,
}

impl References {
    pub fn find(program: &Program) -> Self {
        let (code, image) = (&program.code, program.elf.image());
        let mut this = Self {
            instruction_starts: AddressSet::new(&code.span),
            named: AddressSet::new(&image),
            suspected: AddressSet::new(&code.span),
            formed: AddressSet::new(&image),
            pointed_at: AddressSet::new(&image),
            called: AddressSet::new(&code.span),
            returns: AddressSet::new(&code.span),
            pages: (program.isa.abi().reference_page)
                .map_or_else(AddressSet::default, |page| AddressSet::new(&(image.start / page..image.end / page + 1))),
            reads: code.data_marks.clone(),
            linker_tables: [".eh_frame", ".eh_frame_hdr", ".got", ".got.plt"]
                .iter()
                .filter_map(|name| Some(program.elf.section(name)?.addresses()))
                .collect(),
            probes: program.elf.probes().map(|probe| probe.0).collect(),
            ..Self::default()
        };
        let ids: Vec<_> = code.ids().collect();
        let batches: Vec<_> = (ids.par_chunks(BATCH))
            .map_init(Scanned::default, |scanned, batch| {
                let mut findings = Findings::default();
                batch.iter().for_each(|&id| this.scan_region(program, id, scanned, &mut findings));
                findings
            })
            .collect();
        code.leading_gaps().for_each(|gap| this.scan_unknown(program, gap));
        for findings in batches {
            this.conduct.extend(findings.conduct);
            this.links.extend(findings.links);
            this.calls.push(findings.calls);
            this.held.extend(findings.held);
            this.reads.extend(findings.reads);
            this.returning_flags.extend(findings.returning_flags);
            this.table_candidates.extend(findings.table_candidates);
            this.switches.extend(findings.switches);
            this.address_formed.extend(findings.address_formed);
            this.service_uses.extend(findings.service_uses);
        }
        this.add_headers(program);
        this.add_data(program);
        this.links.sort_by_key(|link| link.to);
        this.held.par_sort_by_key(|held| held.target);
        this.reads.sort_unstable();
        this.address_formed.sort_unstable();
        this.probes.sort_unstable();
        this.returning_flags.sort_unstable();
        this.table_candidates.sort_unstable();
        this.table_candidates.dedup();
        this
    }

    fn scan_unknown(&self, program: &Program, code: Range<u64>) {
        let bytes = program.bytes(code.clone());
        if bytes.is_empty() || program.isa.is_padding(bytes) {
            return;
        }
        let suspect = |address| {
            self.named.insert(address);
            self.suspected.insert(address);
            self.note_page(program, address);
        };
        // Short branches are two bytes, so a blind scan finds one in most stretches of code, and would keep the
        // neighbours from getting their jumps. If the bytes read as code from the start, that reading counts nearby.
        const NEARBY: u64 = 128;
        let mut scanned = Scanned::default();
        program.isa.scan(bytes, code.start, &program.absolute_addresses(), &mut scanned);
        let is_start = |at: u64| scanned.starts[(at / 64 - code.start / 64) as usize] >> (at % 64) & 1 == 1;
        let is_sound = |inst: &Inst| {
            let inside = code.contains(&inst.target);
            inst.flow != Flow::Invalid && (!inside || (inst.reference != Reference::Memory && is_start(inst.target)))
        };
        let settled = if scanned.insts.iter().all(is_sound) {
            code.start.saturating_sub(NEARBY)..code.end + NEARBY
        } else {
            0..0
        };
        scanned.insts.iter().map(|inst| inst.target).filter(|target| settled.contains(target)).for_each(suspect);
        program.isa.scan_blindly(bytes, code.start, &program.absolute_addresses(), &mut |address| {
            if !settled.contains(&address) {
                suspect(address);
            }
        });
        scanned.constants.iter().for_each(|constant| suspect(constant.value));
        // The bytes behind an address that is read must keep a jump away too.
        for read in scanned
            .insts
            .iter()
            .filter(|inst| inst.reference == Reference::Memory && program.code.span.contains(&inst.target))
        {
            (0..8).for_each(|byte| self.named.insert(read.target + byte));
        }
    }

    fn note_page(&self, program: &Program, address: u64) {
        program.isa.abi().reference_page.into_iter().for_each(|page| self.pages.insert(address / page));
    }

    /// Whether some instruction names the page of `address`, which a partner that the scan missed may complete.
    pub fn is_page_named(&self, program: &Program, address: u64) -> bool {
        program.isa.abi().reference_page.is_some_and(|page| self.pages.contains(address / page))
    }

    fn scan_region(&self, program: &Program, id: RegionId, scanned: &mut Scanned, out: &mut Findings) {
        let region = program.region(id);
        let (code, bytes) = (&region.code, program.bytes(region.code.clone()));
        program.isa.scan(bytes, code.start, &program.absolute_addresses(), scanned);
        self.instruction_starts.insert_words(code.start, &scanned.starts);
        let mut conduct = Conduct {
            is_clean: region.fde.is_some() && !region.is_contested,
            is_open_ended: scanned.is_open_ended,
            habits: program.isa.habits(bytes),
            ..Conduct::default()
        };
        for inst in &scanned.insts {
            if inst.flow != Flow::Next {
                self.note_transfer(program, id, inst, &mut conduct, out);
            }
            match inst.reference {
                Reference::None => {}
                Reference::Page => self.note_page(program, inst.target),
                _ => self.note_operand(program, id, inst, &mut conduct, out),
            }
        }
        out.switches.extend(scanned.switches.iter().map(|&switch| (id, switch)));
        for constant in &scanned.constants {
            if program.code.section_at(constant.value).is_none() {
                self.note_data(program, id, constant.value, out);
            } else if program.code.starting_at(constant.value).is_some() || !constant.is_dereferenced {
                let usage = match constant.is_dereferenced {
                    true => AddressUse::Read,
                    false => program.isa.address_use(program.bytes(constant.at..code.end)),
                };
                out.held.push(Held { target: constant.value, holder: AddressHolder::Immediate(constant.at, usage) });
            } else {
                self.named.insert(constant.value);
            }
        }
        let pads =
            program.fde(id).filter(|fde| fde.lsda != 0).and_then(|fde| lsda::landing_pads(program.elf, fde).ok());
        for pad in pads.into_iter().flatten().filter(|pad| !code.contains(pad)) {
            self.named.insert(pad);
            out.links.push(Link { from: id, to: pad, is_jump: false });
        }
        if !conduct.is_clean {
            self.scan_unknown(program, code.clone());
        }
        self.scan_unknown(program, program.code.gap_after(id));
        out.conduct.push(conduct);
    }

    fn note_transfer(&self, program: &Program, id: RegionId, inst: &Inst, conduct: &mut Conduct, out: &mut Findings) {
        let code = &program.region(id).code;
        let mut flaw = |pin: Pin, is_clean: bool| {
            conduct.flaw.get_or_insert(pin);
            conduct.is_clean &= is_clean;
        };
        if inst.flow.is_direct() && code.contains(&inst.target) {
            if !self.instruction_starts.contains(inst.target) {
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
                flaw(Pin::SystemCall, true);
                (conduct.calls_out, conduct.returns_from_outside, conduct.enters_kernel) = (true, true, true);
                return;
            }
            Flow::Next | Flow::Nop | Flow::Return | Flow::Stop => return,
            Flow::Call | Flow::IndirectCall | Flow::Jump | Flow::Branch | Flow::IndirectJump => {}
        }
        let is_call = matches!(inst.flow, Flow::Call | Flow::IndirectCall);
        if is_call {
            self.returns.insert(inst.end());
        }
        let callee = program.callee(inst);
        if let Callee::Import(Import { service: Some(service), .. }) = callee
            && service != Service::ReadBytes
        {
            out.service_uses.push(ServiceUse { service, region: id, inst: *inst });
        }
        match callee {
            Callee::Known(target) if is_call => match program.code.starting_at(target) {
                Some(callee) => {
                    self.called.insert(target);
                    let offset = (inst.address - program.elf.loads()[0].address) as u32;
                    out.calls.push(DirectCall { offset, caller: id, callee });
                    if inst.flags_read() != 0 {
                        out.returning_flags.push(callee);
                    }
                }
                None => {
                    self.named.insert(target);
                    out.links.push(Link { from: id, to: target, is_jump: true });
                    conduct.calls_out = true;
                }
            },
            Callee::Known(target) => {
                self.named.insert(target);
                out.links.push(Link { from: id, to: target, is_jump: inst.flow != Flow::Branch });
            }
            Callee::Import(import) if import.is_plain() => {}
            Callee::Unknown if inst.flow == Flow::IndirectJump => conduct.has_indirect_jump = true,
            // Data that only looks like a jump may point anywhere, even out of the reach of a copy.
            Callee::Unknown
                if inst.flow.is_direct()
                    && program.isa.veneers().is_some()
                    && !program.elf.image().contains(&inst.target) =>
            {
                flaw(Pin::Undecodable, false);
            }
            _ => {
                conduct.calls_out = true;
                conduct.returns_from_outside |= !is_call;
                conduct.reads_flags_after_pointer |= inst.flow == Flow::IndirectCall && inst.flags_read() != 0;
            }
        }
    }

    fn note_operand(&self, program: &Program, id: RegionId, inst: &Inst, conduct: &mut Conduct, out: &mut Findings) {
        if !program.code.span.contains(&inst.target) || program.code.section_at(inst.target).is_none() {
            if inst.flow == Flow::Next && inst.reference == Reference::Memory && program.is_slot(inst.target) {
                self.note_loaded_slot(program, id, inst, out);
            }
            return match inst.reference {
                Reference::Address => self.note_data(program, id, inst.target, out),
                _ => self.named.insert(inst.target),
            };
        }
        let code = &program.region(id).code;
        let usage = match inst.reference {
            Reference::Address => program.isa.address_use(program.bytes(inst.address..code.end)),
            _ => AddressUse::Read,
        };
        if usage == AddressUse::Read {
            out.reads.push(inst.target);
            conduct.is_clean &= !code.contains(&inst.target);
        }
        out.held.push(Held { target: inst.target, holder: AddressHolder::Instruction(inst.address, usage) });
    }

    /// Loading an address from an offset table is one more way to form it.
    fn note_loaded_slot(&self, program: &Program, region: RegionId, inst: &Inst, out: &mut Findings) {
        let service = program.import_in(inst.target).and_then(|import| import.service);
        out.service_uses.extend(service.map(|service| ServiceUse { service, region, inst: *inst }));
        let Some(target) = program.own_pointer_at(inst.target) else { return };
        if program.code.starting_at(target).is_some() {
            let usage = program.isa.address_use(program.bytes(inst.address..program.region(region).code.end));
            out.held.push(Held { target, holder: AddressHolder::Instruction(inst.address, usage) });
        } else if program.elf.is_read_only(target) && program.code.section_at(target).is_none() {
            self.note_data(program, region, target, out);
        }
    }

    fn note_data(&self, program: &Program, id: RegionId, address: u64, out: &mut Findings) {
        self.named.insert(address);
        self.formed.insert(address);
        if self.linker_tables.iter().any(|table| table.start == address) {
            out.address_formed.push(address);
        }
        let span = &program.code.span;
        let Some(word) = program.elf.i32_at(address).filter(|_| address.is_multiple_of(4)) else { return };
        // A relocated word may still be zero in the file.
        let could_be_absolute = address.is_multiple_of(8) && (word == 0 || span.contains(&u64::from(word as u32)));
        if span.contains(&address.wrapping_add_signed(word.into()))
            || (could_be_absolute && program.pointer_at(address).is_some_and(|target| span.contains(&target)))
        {
            out.table_candidates.push((address, id));
        }
    }

    fn hold(&mut self, program: &Program, target: u64, holder: AddressHolder) {
        if program.code.section_at(target).is_some() {
            self.held.push(Held { target, holder });
        } else {
            self.named.insert(target);
            self.pointed_at.insert(target);
        }
    }

    /// Adds what relocations, symbols and the loader name.
    fn add_headers(&mut self, program: &Program) {
        let elf = program.elf;
        let table = elf.symbol_table(abi::SHT_DYNSYM).map(|index| &elf.sections[index]);
        let exported: Vec<_> = table.map(|table| elf.symbols(table).collect()).unwrap_or_default();
        for symbol in &exported {
            if symbol.section_index().is_some() && symbol.kind() != abi::STT_TLS {
                let holder = if symbol.is_function() { AddressHolder::DynamicSymbol } else { AddressHolder::Other };
                self.hold(program, symbol.address, holder);
            }
        }
        for (relocation, index) in program.relocations.iter().zip(0..) {
            let RelocationKind::Symbolic(symbol) = relocation.kind else {
                self.hold(program, relocation.addend, AddressHolder::Relocation(index));
                continue;
            };
            if let Some(symbol) = exported.get(symbol as usize).filter(|s| s.is_function() && relocation.addend != 0) {
                self.hold(program, symbol.address, AddressHolder::Other);
                self.hold(program, symbol.address.wrapping_add(relocation.addend), AddressHolder::Other);
            }
        }
        let personalities = program.frames.cies.iter().filter_map(|cie| Some(cie.personality?.value));
        let hooks = [abi::DT_INIT, abi::DT_FINI].into_iter().filter_map(|tag| elf.dynamic_value(tag));
        for address in personalities.chain(hooks).chain([elf.entry()]) {
            self.hold(program, address, AddressHolder::Other);
        }
        let symbols = elf.symbol_table(abi::SHT_SYMTAB).into_iter().flat_map(|index| elf.symbols(&elf.sections[index]));
        // The program cannot see these symbols, so they follow a section that gives way to the program headers.
        let may_move = |section: &Section| {
            section.kind == abi::SHT_NOTE || elf.is_loader_table(section) || elf.is_interpreter(section)
        };
        let is_fixed: Vec<_> = elf.sections.iter().map(|section| section.is_loaded() && !may_move(section)).collect();
        let in_fixed = |symbol: &Symbol| symbol.section_index().is_some_and(|index| is_fixed.get(index) == Some(&true));
        for symbol in symbols.filter(|symbol| in_fixed(symbol) && symbol.kind() != abi::STT_TLS) {
            self.named.insert(symbol.address);
        }
        self.probes.iter().for_each(|&address| self.named.insert(address));
    }

    /// Adds the words of data that may be addresses of code, absolute or counted from the word itself.
    fn add_data(&mut self, program: &Program) {
        let words = data::scan(program, self);
        self.stored_returns = words.returns;
        for (place, value) in words.absolute {
            let span = &program.code.span;
            if self.instruction_starts.contains(value) || !span.contains(&value) {
                self.hold(program, value, AddressHolder::Word(place));
            }
        }
    }

    /// Takes in what the search for jump tables has found.
    pub fn settle(&mut self, tables: &Tables, code: &Regions) {
        self.held.iter().for_each(|held| self.named.insert(held.target));
        for &address in &tables.stray_targets {
            self.named.insert(address);
            self.suspected.insert(address);
        }
        let mut is_entry = tables.entry_holders.iter().copied().peekable();
        let mut index = 0;
        self.held.retain(|_| {
            index += 1;
            is_entry.next_if_eq(&(index - 1)).is_none()
        });
        let reads_flags = |held: &Held| {
            code.starting_at(held.target).is_some_and(|id| self.conduct[id.0 as usize].habits.reads_flags)
        };
        self.passes_flags_by_pointer =
            self.held.iter().any(reads_flags) || self.conduct.iter().any(|conduct| conduct.reads_flags_after_pointer);
        for table in tables.tables.iter().chain(tables.switches.iter().map(|found| &found.table)) {
            for &target in &table.targets {
                self.named.insert(target);
                if code.at(target).is_some_and(|region| !table.users.contains(&region))
                    && code.regions[table.users[0].0 as usize].code.end != target
                {
                    self.links.push(Link { from: table.users[0], to: target, is_jump: false });
                }
            }
        }
        self.links.sort_by_key(|link| link.to);
    }

    pub fn holders(&self, range: &Range<u64>) -> &[Held] {
        super::within(&self.held, range, |held| held.target)
    }

    pub fn links_into(&self, range: &Range<u64>) -> &[Link] {
        super::within(&self.links, range, |link| link.to)
    }
}

impl Program<'_> {
    pub fn conduct(&self, region: RegionId) -> &Conduct {
        &self.references.conduct[region.0 as usize]
    }

    pub fn direct_calls(&self) -> impl Iterator<Item = &DirectCall> {
        self.references.calls.iter().flatten()
    }

    /// Every transfer between regions that is no call: the source, and the region entered if there is one.
    pub fn jumps_between_regions(&self) -> impl Iterator<Item = (RegionId, Option<RegionId>)> {
        self.references.links.iter().map(|link| (link.from, self.region_at(link.to)))
    }

    /// Whether the region has an indirect jump that no jump table explains.
    pub fn may_jump_anywhere(&self, region: RegionId) -> bool {
        self.conduct(region).has_indirect_jump
            && self.tables.used_by(region).next().is_none()
            && self.tables.switches_in(&self.region(region).code).is_empty()
    }
}
