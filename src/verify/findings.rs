//! What a verification can find, and how it is told.

use std::fmt;

use object::elf as abi;

use crate::elf::Elf;

/// The kinds of difference between two files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flaw {
    Header,
    Segment,
    Hardening,
    AddressMap,
    Instruction,
    Operand,
    Target,
    FallsOut,
    Inlining,
    Padding,
    Redirect,
    EntersJump,
    TableEntry,
    Pointer,
    FunctionAddress,
    SplitAddress,
    DynamicSymbol,
    SystemCall,
    ReturnAddress,
    ChangedByte,
    UnwindRecord,
    UnwindIndex,
    UnwindRow,
    Personality,
    CallSite,
    LandingPad,
    Actions,
    OldImage,
    TableForm,
    KnownAddress,
    Names,
    Symbol,
}

impl fmt::Display for Flaw {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Header => "a header or dynamic table differs from the original",
            Self::Segment => "a segment is unsound or differs from the original",
            Self::Hardening => "a protection of the original is lost",
            Self::AddressMap => "the address map does not fit the code",
            Self::Instruction => "an instruction differs from its original",
            Self::Operand => "an operand names another address than its original",
            Self::Target => "control goes on at another place than in the original",
            Self::FallsOut => "control runs off the end of new code",
            Self::Inlining => "an inlined callee needs a frame of its own",
            Self::Padding => "a byte between functions is not a trap",
            Self::Redirect => "old code does not jump to its copy",
            Self::EntersJump => "bytes that a jump has overwritten are still used",
            Self::TableEntry => "a jump table entry leads to another place than in the original",
            Self::Pointer => "a pointer leads to another place than in the original",
            Self::FunctionAddress => "a function's address has another value where the program can see it",
            Self::DynamicSymbol => "a dynamic symbol differs from the original",
            Self::SystemCall => "added code makes a system call that the program does not import",
            Self::ReturnAddress => "one call of the original has two return addresses",
            Self::SplitAddress => "an address has moved in some places and not in this one",
            Self::ChangedByte => "a byte of the original has changed, and is no redirect",
            Self::UnwindRecord => "an unwind record is missing, changed or unreadable",
            Self::UnwindIndex => "the unwind index does not match the records",
            Self::UnwindRow => "the unwind rules differ from the original",
            Self::Personality => {
                "the personality routine differs from the original, or is not one that has been tested"
            }
            Self::CallSite => "exceptions are covered differently than in the original",
            Self::LandingPad => "a landing pad differs from the original",
            Self::Actions => "the caught types differ from the original",
            Self::OldImage => "something that the program can find in memory is gone, has moved or is untrue",
            Self::KnownAddress => "code has moved that the program knows by its address",
            Self::Names => "the C library is given a wrong address to name",
            Self::Symbol => "a function symbol names neither an entry nor a fragment",
            Self::TableForm => "an exception table has a form that the original's do not use",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Finding {
    pub flaw: Flaw,
    /// Where it is, in the optimized file.
    pub address: u64,
    /// The address in the original that it concerns, if that is known.
    pub original: Option<u64>,
    /// The symbol that covers `original`, as the file spells it.
    pub function: Option<String>,
}

impl Flaw {
    pub(super) fn at(self, address: u64) -> Finding {
        Finding { flaw: self, address, original: None, function: None }
    }
}

pub(super) fn require(holds: bool, flaw: Flaw) -> Result<(), Flaw> {
    if holds { Ok(()) } else { Err(flaw) }
}

impl Finding {
    pub(super) fn of(self, original: u64) -> Self {
        Self { original: Some(original), ..self }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "at {:#x}: {}", self.address, self.flaw)?;
        match (&self.function, self.original) {
            (Some(name), Some(original)) => write!(out, " ({original:#x} in {name})"),
            (None, Some(original)) => write!(out, " ({original:#x})"),
            _ => Ok(()),
        }
    }
}

/// The error of a verification that found differences.
#[derive(Clone, Debug)]
pub struct Failure {
    /// By kind, then by address.
    pub findings: Vec<Finding>,
}

impl Failure {
    pub(super) fn new(mut findings: Vec<Finding>, before: &Elf) -> Self {
        findings.sort_unstable();
        findings.dedup();
        if let Some(index) = before.symbol_table(abi::SHT_SYMTAB).or(before.symbol_table(abi::SHT_DYNSYM)) {
            let table = &before.sections[index];
            let mut symbols: Vec<_> = before.symbols(table).filter(|symbol| symbol.is_function()).collect();
            symbols.sort_by_key(|symbol| (symbol.address, symbol.size));
            for finding in &mut findings {
                let Some(address) = finding.original else { continue };
                let nearest = symbols[..symbols.partition_point(|symbol| symbol.address <= address)].last();
                let covering = nearest.filter(|symbol| address - symbol.address < symbol.size.max(1));
                finding.function =
                    covering.map(|symbol| String::from_utf8_lossy(before.symbol_name(table, symbol)).into());
            }
        }
        Self { findings }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        const SHOWN: usize = 10;
        write!(out, "the two files are not equivalent:")?;
        self.findings.iter().take(SHOWN).try_for_each(|finding| write!(out, "\n  {finding}"))?;
        match self.findings.len().saturating_sub(SHOWN) {
            0 => Ok(()),
            more => write!(out, "\n  and {more} more"),
        }
    }
}

impl std::error::Error for Failure {}
