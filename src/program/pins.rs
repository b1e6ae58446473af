//! Why a function, or a whole file, is left alone.

use std::fmt;

use anyhow::{Result, bail, ensure};
use object::elf as abi;

use super::references::AddressHolder;
use super::{FunctionId, Program, RegionId};
use crate::elf::Elf;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Pin {
    Skipped,
    GoCode,
    FrameTables,
    NoUnwindEntry,
    OddUnwindEntry,
    SignalFrame,
    OddExceptionTable,
    UnknownPersonality,
    Undecodable,
    OverlappingInstructions,
    UnsupportedInstruction,
    SystemCall,
    ReturnAddressAsData,
    DataInCode,
    InteriorAddress,
    ComputedJump,
    PatchedAtRunTime,
    MayBePatched,
    OwnAddress,
    AddressCompared,
    FaultRecognised,
    Profiled,
    NamesFrames,
    TwoReturnAddresses,
    TooLarge,
    OutOfReach,
    Unverified,
}

impl fmt::Display for Pin {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Skipped => "skipped on request",
            Self::GoCode => "part of a Go program, whose runtime looks code up by address",
            Self::FrameTables => "a garbage collector's tables describe it by address",
            Self::NoUnwindEntry => "has no unwind entry",
            Self::OddUnwindEntry => "its unwind entry cannot be carried over",
            Self::SignalFrame => "a signal trampoline",
            Self::OddExceptionTable => "its exception table cannot be carried over",
            Self::UnknownPersonality => "uses an unknown exception personality",
            Self::Undecodable => "holds bytes that are not instructions",
            Self::OverlappingInstructions => "a branch goes into the middle of an instruction",
            Self::UnsupportedInstruction => "uses an instruction that cannot be moved",
            Self::SystemCall => "makes a system call, which may be recognised by its address",
            Self::ReturnAddressAsData => "a return address in it is used as data",
            Self::DataInCode => "its bytes are read as data",
            Self::InteriorAddress => "an address inside it is used as a value",
            Self::ComputedJump => "jumps to a computed address that no table explains",
            Self::PatchedAtRunTime => "is patched or looked up by address at run time",
            Self::MayBePatched => "its address goes to code that changes the protection of memory",
            Self::OwnAddress => "its frame may be known by the address at which it starts",
            Self::AddressCompared => "its address is a bound, or is computed with",
            Self::FaultRecognised => "a signal handler may know its instructions by address",
            Self::Profiled => "is profiled for gprof, which counts by address",
            Self::NamesFrames => "asks for the names of addresses without a linker's stub",
            Self::TwoReturnAddresses => "a call in it could run in both copies",
            Self::Unverified => "its copy did not pass verification",
            Self::TooLarge => "is larger than 64 MiB",
            Self::OutOfReach => "jumps too far for a copy, with no register free for a veneer",
        })
    }
}

const MAX_FUNCTION_SIZE: u64 = 64 << 20;

/// Sections that list places in the code for something that patches or recognises them.
const PLACE_LISTS: [&str; 7] = [
    "__patchable_function_entries",
    "xray_instr_map",
    "__mcount_loc",
    "__rseq_cs",
    "__jump_table",
    "__ex_table",
    ".kcfi_traps",
];

impl Program<'_> {
    /// Refuses files that no rewrite would leave intact.
    pub fn ensure_rewritable(&self) -> Result<()> {
        let elf = self.elf;
        let has = |name| elf.section(name).is_some();
        ensure!(
            !has(crate::map::SECTION) && elf.new_code().is_none(),
            "already rewritten by relayout; start from the original binary"
        );
        ensure!(
            !has(".note.bolt_info") && !has(".bolt.org.text"),
            "already rewritten by BOLT; start from the original binary"
        );
        ensure!(!self.code.sections.is_empty(), "it holds no code; is it a separate debug file?");
        ensure!(!elf.has_unknown_relocations(), "it has dynamic relocations in an unsupported format");
        if let trailing @ 1.. = elf.trailing_bytes() {
            bail!("{trailing} unexplained bytes follow the ELF data; optimize before appending a payload or signature");
        }
        ensure!(
            !exports(elf, &["_rtld_global", "_dl_debug_state", "__dls2b"]),
            "the dynamic loader cannot be rewritten"
        );
        let self_checks = [
            "BORINGSSL_bcm_text_start",
            "BORINGSSL_bcm_text_hash",
            "BORINGSSL_integrity_test",
            "FIPS_signature",
            "FIPS_text_start",
        ];
        let is_fips_provider = exports(elf, &["OSSL_provider_init"]) && has_text(elf, b"module-mac");
        let named_check = self.code.names.iter().any(|name| self_checks.contains(&name.text.as_ref()));
        ensure!(
            !named_check && !is_fips_provider && !has(".note.fdo.integrity") && !exports(elf, &self_checks),
            "it checks a hash of its own code (FIPS), which any rewrite would break"
        );
        Ok(())
    }

    /// A reason that holds for every function of the file.
    pub fn pin_for_all(&self) -> Option<Pin> {
        let has = |name| self.elf.section(name).is_some();
        if has(".gopclntab") || has(".go.buildinfo") || has(".note.go.buildid") {
            Some(Pin::GoCode)
        } else if self.elf.dynamic_value(abi::DT_NEEDED).is_none() && has_text(self.elf, b"\0GMON_OUT_PREFIX\0") {
            // The C library's profiling code is linked in, perhaps with no symbol to show who calls it.
            Some(Pin::Profiled)
        } else {
            has(".llvm_stackmaps").then_some(Pin::FrameTables)
        }
    }

    fn pin_of_region(&self, id: RegionId) -> Option<Pin> {
        let (region, conduct) = (self.region(id), self.conduct(id));
        let code = &region.code;
        let interior = code.start + 1..code.end;
        let lands_between = |address: u64| !self.references.instruction_starts.contains(address);
        let is_data_symbol = |name: &super::Name| !name.is_function && name.size > 0;
        let Some(fde) = self.fde(id) else { return Some(Pin::NoUnwindEntry) };
        (region.is_contested.then_some(Pin::OddUnwindEntry))
            .or(self.frames.cie(fde).is_signal_frame.then_some(Pin::SignalFrame))
            .or((code.end - code.start > MAX_FUNCTION_SIZE).then_some(Pin::TooLarge))
            .or((!super::within(&self.references.reads, &interior, |&at| at).is_empty()).then_some(Pin::DataInCode))
            .or(super::within(&self.code.names, &interior, |name| name.address)
                .iter()
                .any(is_data_symbol)
                .then_some(Pin::DataInCode))
            .or(conduct.flaw)
            .or((!conduct.is_clean).then_some(Pin::DataInCode))
            .or(self
                .references
                .links_into(code)
                .iter()
                .any(|link| lands_between(link.to))
                .then_some(Pin::OverlappingInstructions))
    }

    /// Whether something that is surely a pointer holds this address. Without relocations, numbers and
    /// short strings look like addresses too.
    pub(super) fn is_surely_held(holders: &[super::references::Held]) -> bool {
        holders.iter().any(|held| {
            matches!(held.holder, AddressHolder::Instruction(..) | AddressHolder::Relocation(_) | AddressHolder::Other)
        })
    }
}

fn has_text(elf: &Elf, text: &[u8]) -> bool {
    elf.section(".rodata").is_some_and(|data| memchr::memmem::find(data.data, text).is_some())
}

fn exports(elf: &Elf, names: &[&str]) -> bool {
    elf.symbol_table(abi::SHT_DYNSYM).map(|index| &elf.sections[index]).is_some_and(|table| {
        let mut defined = elf.symbols(table).filter(|symbol| symbol.section_index().is_some());
        defined.any(|symbol| names.iter().any(|name| name.as_bytes() == elf.symbol_name(table, &symbol)))
    })
}

/// Every reason that shows without a function's graph. The first for a function is the one to report.
pub fn find(program: &Program) -> Vec<(FunctionId, Pin)> {
    if let Some(pin) = program.pin_for_all() {
        return program.function_ids().map(|function| (function, pin)).collect();
    }
    let (mut pins, known) = rayon::join(|| by_own_code(program), || program.known_by_address());
    pins.extend(known);
    pins.into_iter().map(|(region, pin)| (program.owner(region), pin)).collect()
}

/// What a region's own bytes and those of its callees show.
fn by_own_code(program: &Program) -> Vec<(RegionId, Pin)> {
    let mut pins: Vec<_> = listed_places(program).map(|region| (region, Pin::PatchedAtRunTime)).collect();
    pins.extend(program.code.ids().filter_map(|region| Some((region, program.pin_of_region(region)?))));
    let takes_return_address: Vec<_> = (program.code.ids())
        .map(|region| {
            let is_split_stack = program.names(region).iter().any(|name| name.text.starts_with("__morestack"));
            is_split_stack || program.conduct(region).habits.takes_return_address
        })
        .collect();
    let callers = program.direct_calls().filter(|call| takes_return_address[call.callee.0 as usize]);
    pins.extend(callers.map(|call| (call.caller, Pin::ReturnAddressAsData)));
    pins
}

/// The regions that the loader or a run-time patcher writes to, or looks up.
fn listed_places(program: &Program) -> impl Iterator<Item = RegionId> {
    let relocated = super::within(&program.relocations, &program.code.span, |relocation| relocation.place);
    let lists =
        program.elf.sections.iter().filter(|section| section.is_loaded() && PLACE_LISTS.contains(&section.name));
    let listed = lists
        .flat_map(|section| (section.address..section.address + section.data.len() as u64).step_by(4))
        .flat_map(|place| {
            let relative = program.elf.i32_at(place).map(|distance| place.wrapping_add_signed(distance.into()));
            [program.pointer_at(place), relative].into_iter().flatten()
        });
    // Patchable space may lie just before a function's entry.
    const PREFIX: u64 = 64;
    let region_near = |address: u64| (address..address.saturating_add(PREFIX)).find_map(|at| program.region_at(at));
    relocated.iter().filter_map(|relocation| program.region_at(relocation.place)).chain(listed.filter_map(region_near))
}
