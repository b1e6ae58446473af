//! What a verification can find, and how it is told.

use std::fmt;

use crate::address::{Addr, OldAddr, RangeMap, Space};
use crate::elf::Elf;

/// Each text is both the documentation of its variant and its message.
macro_rules! flaws {
    ($($name:ident: $text:literal,)*) => {
        /// The kinds of difference between two files.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Flaw {
            $(#[doc = $text] $name,)*
        }

        impl fmt::Display for Flaw {
            fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.write_str(match self { $(Self::$name => $text,)* })
            }
        }
    };
}

flaws! {
    Header: "a header or dynamic table differs from the original",
    Segment: "a segment is unsound or differs from the original",
    Hardening: "a protection of the original is lost",
    AddressMap: "the address map does not fit the code",
    Instruction: "an instruction differs from its original",
    Operand: "an operand names another address than its original",
    Target: "control goes on at another place than in the original",
    FallsOut: "control runs off the end of new code",
    Inlining: "an inlined callee needs a frame of its own",
    Padding: "a byte between functions is not a trap",
    Redirect: "old code does not jump to its copy",
    EntersJump: "bytes that a jump has overwritten are still used",
    TableEntry: "a jump table entry leads to another place than in the original",
    Pointer: "a pointer leads to another place than in the original",
    FunctionAddress: "a function's address has another value where the program can see it",
    SplitAddress: "an address has moved in some places and not in this one",
    DynamicSymbol: "a dynamic symbol differs from the original",
    SystemCall: "added code makes a system call that the program does not import",
    ReturnAddress: "one call of the original has two return addresses",
    ChangedByte: "a byte of the original has changed, and is no redirect",
    UnwindRecord: "an unwind record is missing, changed or unreadable",
    UnwindIndex: "the unwind index does not match the records",
    UnwindRow: "the unwind rules differ from the original",
    Personality: "the personality routine differs from the original, or is not one that has been tested",
    CallSite: "exceptions are covered differently than in the original",
    LandingPad: "a landing pad differs from the original",
    Actions: "the caught types differ from the original",
    OldImage: "something that the program can find in memory is gone, has moved or is untrue",
    TableForm: "an exception table has a form that the original's do not use",
    KnownAddress: "code has moved that the program knows by its address",
    Names: "the C library is given a wrong address to name",
    Symbol: "a function symbol names neither an entry nor a fragment",
}

/// One difference between two files.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Finding {
    /// Its kind.
    pub flaw: Flaw,
    /// Where it is, in the optimized file.
    pub address: u64,
    /// The address in the original that it concerns, if that is known.
    pub original: Option<u64>,
    /// The symbol that covers `original`, as the file spells it.
    pub function: Option<String>,
}

impl Flaw {
    pub(super) fn at<S: Space>(self, address: Addr<S>) -> Finding {
        Finding { flaw: self, address: address.get(), original: None, function: None }
    }
}

pub(super) fn require(holds: bool, flaw: Flaw) -> Result<(), Flaw> {
    if holds { Ok(()) } else { Err(flaw) }
}

impl Finding {
    pub(super) fn of(self, original: OldAddr) -> Self {
        Self { original: Some(original.get()), ..self }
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
        let table = before.best_symbols();
        let mut symbols: Vec<_> =
            table.functions().map(|symbol| (symbol.address.span(symbol.size.max(1)), symbol)).collect();
        symbols.sort_by_key(|(code, _)| code.end);
        let symbols = RangeMap::new(symbols);
        for finding in &mut findings {
            let covering = finding.original.and_then(|address| symbols.at(OldAddr::new(address)));
            finding.function = covering.map(|(_, symbol)| String::from_utf8_lossy(table.name(symbol)).into());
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
