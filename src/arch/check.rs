//! What the verifier needs to know of an instruction set.
//!
//! It describes instructions in its own terms and not as [`Inst`](super::Inst), so that a mistake in how the
//! optimizer classifies or re-encodes one is not repeated by the check of its work.

use std::ops::Range;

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
    Call,
    Jump,
    Branch,
    /// Calls what the word at `target` points to.
    CallThrough,
    JumpThrough,
    /// Does the same wherever it stands, and never reaches the next instruction: a return, a trap, a computed jump.
    Leave,
    /// Invalid, or tied to its address in another way.
    Unknown,
}

/// One instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub address: u64,
    pub end: u64,
    pub action: Action,
    /// The address that it names relative to its own, or 0.
    pub target: u64,
    /// Two instructions with the same action and operation differ at most in target and length.
    /// For a branch this is its condition. Plain instructions have none: their bytes say all.
    pub operation: u128,
}

/// The instructions of a stretch of code.
#[derive(Default)]
pub struct Sweep {
    /// All but plain instructions, nops and markers.
    pub steps: Vec<Step>,
    /// A bit for each address at which an instruction starts, counted from `base`.
    pub starts: Vec<u64>,
    /// A multiple of 64.
    pub base: u64,
}

impl Sweep {
    pub fn reset(&mut self, address: u64, len: usize) {
        self.base = address / 64 * 64;
        self.steps.clear();
        self.starts.clear();
        self.starts.resize((address - self.base + len as u64).div_ceil(64) as usize, 0);
    }

    #[inline]
    pub fn mark_start(&mut self, address: u64) {
        self.starts[((address - self.base) / 64) as usize] |= 1 << (address % 64);
    }

    pub fn is_start(&self, address: u64) -> bool {
        let word = self.starts.get((address.wrapping_sub(self.base) / 64) as usize);
        word.is_some_and(|word| word >> (address % 64) & 1 == 1)
    }
}

/// Bytes that would name `target` if they were an instruction, which only decoding can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sighting {
    pub target: u64,
    /// The address of one of the bytes.
    pub at: u64,
}

#[derive(Default)]
pub struct Sightings {
    /// Of instructions that form an address, whatever it is.
    pub addresses: Vec<Sighting>,
    /// Of instructions that enter, read or write watched bytes.
    pub intrusions: Vec<Sighting>,
}

/// Short ranges of addresses. Millions of addresses are tested and hardly any is in one, so a bit set that fits in
/// the cache answers first.
pub struct Watched {
    ranges: Vec<Range<u64>>,
    sieve: Box<[u64; Self::SIEVE_WORDS]>,
}

impl Watched {
    const SIEVE_WORDS: usize = 1 << 15;

    /// `ranges` are sorted and apart.
    pub fn new(ranges: Vec<Range<u64>>) -> Self {
        let mut sieve = Box::new([0; Self::SIEVE_WORDS]);
        for address in ranges.iter().cloned().flatten() {
            sieve[(address / 64) as usize % Self::SIEVE_WORDS] |= 1 << (address % 64);
        }
        Self { ranges, sieve }
    }

    #[inline]
    pub fn contains(&self, address: u64) -> bool {
        self.sieve[(address / 64) as usize % Self::SIEVE_WORDS] >> (address % 64) & 1 == 1
            && !self.touching(address..address.saturating_add(1)).is_empty()
    }

    pub fn touching(&self, addresses: Range<u64>) -> &[Range<u64>] {
        let later = &self.ranges[self.ranges.partition_point(|range| range.end <= addresses.start)..];
        &later[..later.iter().take_while(|range| range.start < addresses.end).count()]
    }
}

pub trait Checker: Sync {
    /// The first instruction of `code`. It is at least one byte long, also if it is invalid.
    fn step(&self, code: &[u8], address: u64) -> Step;

    /// Replaces `out` with the instructions of `code` that start in its first `len` bytes.
    fn sweep(&self, code: &[u8], len: usize, address: u64, out: &mut Sweep);

    /// Whether exactly one of two branches is taken, whatever the state.
    fn are_opposite(&self, one: &Step, other: &Step) -> bool;

    /// Adds to `out` without knowing where instructions start, at a speed near that of reading `code`.
    fn sight(&self, code: &[u8], address: u64, watched: &Watched, out: &mut Sightings);

    /// Whose extensions the unwind tables use.
    fn unwind_vendor(&self) -> gimli::Vendor;
}
