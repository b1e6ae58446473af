//! Why a function is left alone.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Pin {
    Skipped,
    GoCode,
    FrameTables,
    StartFile,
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
    Unused,
    TooLarge,
    OutOfReach,
    Unverified,
    BetterLaidOut,
}

impl fmt::Display for Pin {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Skipped => "skipped on request",
            Self::GoCode => "is Go code, which the runtime looks up by address",
            Self::FrameTables => "a garbage collector's tables describe it by address",
            Self::StartFile => "is start-up code without an unwind entry, and runs once",
            Self::NoUnwindEntry => "has no unwind entry, and no sign of an ordinary compiler",
            Self::OddUnwindEntry => "its unwind entry cannot be carried over",
            Self::SignalFrame => "a signal trampoline",
            Self::OddExceptionTable => "its exception table cannot be carried over",
            Self::UnknownPersonality => "uses an unknown exception personality",
            Self::Undecodable => "holds bytes that are not instructions",
            Self::OverlappingInstructions => "a branch goes into the middle of an instruction",
            Self::UnsupportedInstruction => "uses an instruction that cannot be moved",
            Self::SystemCall => "starts with a system call, which may be recognised by its address",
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
            Self::Unused => "nothing calls it or holds its address",
            Self::Unverified => "its copy did not pass verification",
            Self::BetterLaidOut => "the compiler laid it out by a better profile than this thin one",
            Self::TooLarge => "is larger than 64 MiB",
            Self::OutOfReach => "jumps too far for a copy, with no register free for a veneer",
        })
    }
}
