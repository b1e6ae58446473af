//! What the verifier needs to know of an instruction set.
//!
//! It describes instructions in its own terms and not as [`Inst`](super::Inst), so that a mistake in how the
//! optimizer classifies or re-encodes one is not repeated by the check of its work.

use std::ops::Range;

use super::code::{Code, Target};
use super::encode::{Encode, Wrapper};
use super::shortcuts::Carrier;
use crate::address::{Addr, AddrRange, Located, New, NewAddr, Old, OldAddr, RangeMap, Space, located};
use crate::elf::Elf;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Does the same wherever it stands, and goes on to the next instruction.
    Plain,
    Nop,
    /// Does nothing but allow indirect transfers to arrive.
    Marker,
    /// Puts `target` in a register.
    Address,
    /// Reads or writes at `target`.
    Memory,
    /// Puts the start of a page, `target`, in a register.
    Page,
    Call,
    Jump,
    Branch,
    /// Calls what the word at `target` points to.
    CallThrough,
    JumpThrough,
    /// Pops the address that a call has pushed, and goes there.
    Return,
    /// Does the same wherever it stands, and never reaches the next instruction, like a trap or a computed jump.
    Leave,
    /// Enters the kernel, which learns its address, and goes on to the next instruction.
    System,
    /// Invalid, or tied to its address in another way.
    Unknown,
}

/// One instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step<S: Space> {
    pub address: Addr<S>,
    pub end: Addr<S>,
    pub action: Action,
    /// The address that it names relative to its own, if its action has one.
    pub target: Addr<S>,
    /// Two instructions with the same action and operation differ at most in target and length.
    /// For a branch this is its condition. Plain instructions have none: their bytes say all.
    pub operation: u128,
}

impl<S: Space> Located for Step<S> {
    type Key = Addr<S>;

    fn extent(&self) -> Range<Addr<S>> {
        self.address..self.end
    }
}

/// The instructions of a stretch of code.
#[derive(Default)]
pub struct Sweep<S: Space> {
    /// All but plain instructions, nops and markers.
    pub steps: RangeMap<Step<S>>,
    /// The addresses of the calls among the plain instructions.
    pub computed_calls: Vec<Addr<S>>,
    /// Of the last instruction.
    pub end: Addr<S>,
    /// A bit for each address at which an instruction starts, counted from `base`.
    pub starts: Vec<u64>,
    /// A multiple of 64.
    pub base: Addr<S>,
}

impl<S: Space> Sweep<S> {
    pub fn reset(&mut self, code: &Range<Addr<S>>) {
        (self.base, self.end) = (code.start.align_down(64), code.start);
        self.steps.clear();
        self.computed_calls.clear();
        self.starts.clear();
        self.starts.resize((code.end - self.base).div_ceil(64) as usize, 0);
    }

    #[inline]
    pub fn mark_start(&mut self, address: Addr<S>) {
        self.starts[((address - self.base) / 64) as usize] |= 1 << (address.get() % 64);
    }

    pub fn unmark_start(&mut self, address: Addr<S>) {
        self.starts[((address - self.base) / 64) as usize] &= !(1 << (address.get() % 64));
    }

    pub fn is_start(&self, address: Addr<S>) -> bool {
        let word = self.starts.get(address.distance_from(self.base) as usize / 64);
        word.is_some_and(|word| word >> (address.get() % 64) & 1 == 1)
    }
}

/// Bytes that would name `target` if they were an instruction, which only decoding can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Candidate {
    pub target: OldAddr,
    /// The address of one of the bytes.
    pub at: OldAddr,
}
located!(Candidate, OldAddr, |candidate| at candidate.target);

#[derive(Default)]
pub struct Candidates {
    /// Of instructions that form an address, whatever it is.
    pub addresses: Vec<Candidate>,
    /// The pages whose starts instructions seem to form.
    pub pages: Vec<Range<OldAddr>>,
    /// Of instructions that enter, read or write watched bytes.
    pub intrusions: Vec<Candidate>,
}

/// Short ranges of addresses. Millions of addresses are tested and hardly any is in one, so a bit set that fits in
/// the cache answers first.
pub struct WatchList {
    pub ranges: RangeMap<Range<OldAddr>>,
    /// For the short ranges. The others, which would fill it, lie within `wide`.
    sieve: Box<[u64; Self::SIEVE_WORDS]>,
    wide: Range<OldAddr>,
    /// Around all.
    hull: Range<OldAddr>,
}

impl WatchList {
    const SIEVE_WORDS: usize = 1 << 15;

    pub fn new(ranges: RangeMap<Range<OldAddr>>) -> Self {
        let mut sieve = Box::new([0; Self::SIEVE_WORDS]);
        let (short, long): (Vec<_>, Vec<_>) = ranges.iter().partition(|range| range.size() < 64);
        let around = |first: Option<&Range<OldAddr>>, last: Option<&Range<OldAddr>>| {
            first.zip(last).map(|(first, last)| first.start..last.end).unwrap_or_default()
        };
        let (wide, hull) = (around(long.first().copied(), long.last().copied()), around(ranges.first(), ranges.last()));
        for address in short.into_iter().flat_map(|range| range.every(1)).map(Addr::get) {
            sieve[(address / 64) as usize % Self::SIEVE_WORDS] |= 1 << (address % 64);
        }
        Self { ranges, sieve, wide, hull }
    }

    #[inline]
    pub fn contains(&self, address: OldAddr) -> bool {
        let bits = self.sieve[(address.get() / 64) as usize % Self::SIEVE_WORDS];
        let is_in = |range: &Range<OldAddr>| (address.distance_from(range.start) as u64) < range.size();
        (bits >> (address.get() % 64) & 1 == 1) & is_in(&self.hull) | is_in(&self.wide)
            && self.ranges.at(address).is_some()
    }
}

/// The register or memory that holds the destination of an indirect transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand(pub u128);

/// An indirect call or jump.
#[derive(Clone, Copy, Debug)]
pub struct Indirect {
    pub len: usize,
    pub is_call: bool,
    pub operand: Operand,
    pub needs_marker: bool,
}

/// A comparison with an address and a branch on its result. They change nothing but the flags and the carrier.
#[derive(Clone, Copy, Debug)]
pub struct Guard {
    pub end: NewAddr,
    pub operand: Operand,
    pub expected: NewAddr,
    /// Whether the address is a constant, and so right only in a file that loads at a fixed place.
    pub is_absolute: bool,
    /// Whether it changes a register, so that it may stand only before a call.
    pub needs_call: bool,
    pub carrier: Carrier,
    pub if_equal: NewAddr,
    pub otherwise: NewAddr,
}

#[derive(Clone, Copy, Debug)]
pub struct SelectionCode {
    pub end: NewAddr,
    pub source: SelectionSource,
    pub carrier: Carrier,
}

#[derive(Clone, Copy, Debug)]
pub enum SelectionSource {
    Relative(NewAddr),
    /// Right only in a file that loads at a fixed place.
    Absolute(NewAddr),
    Operand(Operand),
}

/// An added routine.
#[derive(Clone, Debug)]
pub struct Routine {
    pub end: NewAddr,
    /// From each of these addresses on, it has lowered the stack pointer by so many bytes.
    pub depths: Vec<(NewAddr, u32)>,
}

/// New instructions that together do what some old ones do, provided that these addresses are equivalent.
#[derive(Clone, Debug, Default)]
pub struct Recoding {
    /// Of the new instructions.
    pub end: NewAddr,
    /// Where the original goes on, if the new instructions run on to `end`.
    pub next: Option<OldAddr>,
    /// Each place that the original can jump to, and where the new instructions jump in that case.
    pub destinations: Vec<(OldAddr, NewAddr)>,
    /// The address that the original puts in a register, and the one that the new instructions put there.
    pub formed: Option<(OldAddr, NewAddr)>,
    /// The address that both read.
    pub read: Option<OldAddr>,
    /// Whether a way that leads to the origin again has not run any of it.
    pub is_test: bool,
    /// The entry of a table whose stored value the new instructions count on.
    pub entry: Option<OldAddr>,
    /// As in a [`Routine`]; the last is 0.
    pub depths: Vec<(NewAddr, u32)>,
}

/// Decodes the code of either file.
pub trait Disassemble<S: Space>: Sync {
    /// The first instruction of `code`. It is at least one byte long, also if it is invalid.
    fn step(&self, code: &[u8], address: Addr<S>) -> Step<S>;

    /// Replaces `out` with the instructions that start in `addresses`. `code` starts with the first.
    fn sweep(&self, code: &[u8], addresses: Range<Addr<S>>, out: &mut Sweep<S>);

    fn indirect(&self, code: &[u8], address: Addr<S>) -> Option<Indirect>;

    /// Instructions that jump far at the price of a register, as one jump. Its operation is for
    /// [`Checker::admits_veneer`].
    fn veneer(&self, _code: &[u8], _address: Addr<S>) -> Option<Step<S>> {
        None
    }
}

/// The methods with a body are about code that the optimizer writes only for some instruction sets. Each accepts
/// nothing by default, or finds nothing to object to.
pub trait Checker: Disassemble<Old> + Disassemble<New> {
    /// Whether exactly one of two branches is taken, whatever the state.
    fn are_opposite(&self, new: &Step<New>, old: &Step<Old>) -> bool;

    /// Adds to `out` without knowing where instructions start, at a speed near that of reading `code`.
    fn find_candidates(&self, code: &[u8], address: OldAddr, watched: &WatchList, out: &mut Candidates);

    /// Whose extensions the unwind tables use.
    fn unwind_vendor(&self) -> gimli::Vendor;

    /// Whether indirect transfers may arrive at the start of `code` when the processor checks them.
    fn has_marker(&self, code: &[u8]) -> bool;

    /// Whether `code` starts with a prefix without which the instruction has the same operands and successor.
    fn has_optional_prefix(&self, _code: &[u8]) -> bool {
        false
    }

    /// Whether `code` neither uses the stack pointer nor changes a register that a callee has to keep.
    fn is_frameless(&self, code: &[u8]) -> bool;

    fn guard(&self, code: &[u8], address: NewAddr) -> Option<Guard>;

    /// The instructions at the start of `code`, if they leave a target in a carrier, and change nothing else that a
    /// call would keep.
    fn selection(&self, code: &[u8], address: NewAddr) -> Option<SelectionCode>;

    /// Whether the processor may be asked to check where the file's indirect transfers arrive.
    fn may_check_landings(&self, elf: &Elf) -> bool;

    /// Whether it may then stop the call of a selection, or an indirect call where it would let a jump through.
    fn may_check_added_calls(&self, _: &Elf) -> bool {
        false
    }

    /// The carrier whose address `code` starts with a call of, and the length of that.
    fn call_of_selection(&self, code: &[u8]) -> Option<(Carrier, usize)>;

    /// Whether any instruction of `code` names the register of [`Carrier::Spare`].
    fn names_spare(&self, _code: &[u8]) -> bool {
        true
    }

    /// Whether `code` calls through a pointer whose value its compiler cannot have known.
    fn calls_unknown_pointer(&self, _code: &[u8]) -> bool {
        false
    }

    /// The start-up routine that `code` starts with, and where it jumps in the end.
    fn start_up_routine(&self, _code: &[u8], _address: NewAddr) -> Option<(Routine, NewAddr)> {
        None
    }

    /// The wrapper that `code` starts with.
    fn wrapper(&self, code: &[u8], address: NewAddr) -> Option<(Wrapper, Routine)>;

    /// If the jump at `address` ends a linker's stub and names no slot itself: the slot that its target is from.
    fn slot_of_stub(&self, _elf: &Elf, _address: OldAddr) -> Option<OldAddr> {
        None
    }

    /// How several instructions from `new` on stand for those from `old` on.
    fn recoding(&self, _before: &Elf, _old: OldAddr, _after: &Elf<New>, _new: NewAddr) -> Option<Recoding> {
        None
    }

    /// Whether `veneer` may be used to get to the old code at `at`, or to a copy of it.
    fn admits_veneer(&self, _: &Step<New>, _before: &Elf, _: &dyn Functions, _at: OldAddr) -> bool {
        false
    }
}

/// What is known of the original's functions.
pub trait Functions {
    /// The code that an unwind record describes around an address.
    fn around(&self, address: OldAddr) -> Option<Range<OldAddr>>;

    /// Whether a call or the symbol of a function, other than a fragment's, names the address.
    fn is_called(&self, address: OldAddr) -> bool;
}

/// The routine of `wrapper`, if `code` starts with it. Its instructions are fixed, and are tested by running them.
pub fn wrapper_routine(
    isa: &dyn Encode,
    wrapper: Wrapper,
    code: &[u8],
    address: NewAddr,
) -> Option<(Wrapper, Routine)> {
    let mut expected = Code::default();
    isa.wrapper(&mut expected, wrapper);
    for fixup in &expected.fixups {
        let place = address + u64::from(fixup.offset);
        let target = if let Target::Old(slot) = fixup.target { slot.in_output() } else { wrapper.table };
        isa.fill(fixup.field, &mut expected.bytes[fixup.offset as usize..], place, target);
    }
    let depths = expected.depths.iter().map(|&(offset, depth)| (address + u64::from(offset), depth)).collect();
    let routine = Routine { end: address + u64::from(expected.offset()), depths };
    code.starts_with(&expected.bytes).then_some((wrapper, routine))
}

/// Packs flags that are 0 or 1 into a bit each. A loop that writes such flags can be vectorized.
#[inline]
pub fn gather(flags: &[u8; 64]) -> u64 {
    const LOW_BITS_TO_TOP_BYTE: u64 = 0x0102_0408_1020_4080;
    let mut bits = 0;
    for &eight in flags.as_chunks().0 {
        bits = bits >> 8 | u64::from_le_bytes(eight).wrapping_mul(LOW_BITS_TO_TOP_BYTE) & 0xff << 56;
    }
    bits
}
