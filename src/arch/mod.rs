//! All knowledge of an instruction set, behind one small trait for each job.
//!
//! The rest of the program sees instructions only as [`Inst`]: how control flows on, and which address is named.
//! Everything else is copied as bytes. Calls on the traits work on whole stretches of code, so the dynamic
//! dispatch costs nothing that can be measured.

mod aarch64;
mod analyse;
pub mod check;
mod code;
pub mod count;
mod decode;
mod encode;
mod inst;
pub mod interpret;
mod isa;
mod reach;
mod shortcuts;
mod x86;

use anyhow::{Result, bail};
use object::elf as abi;

pub use analyse::{AddressUse, Analyse, BasePlus, Dispatch, Fault, Move, Prologue, TableKind};
pub use code::{Code, Field, Local, Target};
pub use decode::{Constant, Decode, Decoded, LlvmName, Mapping, Scanned, SpareUse, Stub, Switch};
pub use encode::{Encode, Errata, Wrapper};
pub use inst::{Condition, Flags, Flow, Inst, InstHash, Reference, mix};
pub use isa::{Abi, Isa};
pub use reach::{Landing, Mirror, Reach, Scratch};
pub use shortcuts::{Carrier, CaseTests, HugePageAdvice, Selectable, Shortcuts};

pub fn for_machine(machine: abi::Machine) -> Result<&'static dyn Isa> {
    match machine {
        abi::EM_X86_64 => Ok(&x86::X86),
        abi::EM_AARCH64 => Ok(&aarch64::AArch64),
        _ => bail!("built for another architecture (ELF machine {}); only x86-64 and AArch64 are supported", machine.0),
    }
}

/// That for the processes of this machine.
pub fn native_interpreter() -> Result<&'static dyn interpret::Interpret> {
    match std::env::consts::ARCH {
        "x86_64" => Ok(&x86::X86),
        "aarch64" => Ok(&aarch64::AArch64),
        other => bail!("cannot record on {other}; only x86-64 and AArch64 are supported"),
    }
}
