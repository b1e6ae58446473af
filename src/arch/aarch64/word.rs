//! One instruction as a 32-bit word: its class, its pc-relative field, and the general registers that it uses.

use crate::address::OldAddr;
use crate::arch::{Condition, Flow};

/// A bit for each of `x0` to `x30`.
pub type Registers = u32;

pub const ALL_REGISTERS: Registers = u32::MAX >> 1;
/// `x16` and `x17`, which the calling convention lets a linker change between a call and its callee.
pub const LINKER_REGISTERS: Registers = 0b11 << 16;
/// Those that a callee need not keep.
pub const CALLER_SAVED: Registers = ((1 << 19) - 1) | 1 << LINK;

pub const LINK: u32 = 30;
/// As an operand of most instructions, the same number means zero.
pub const STACK: u32 = 31;

pub const NOP: Word = Word(0xd503_201f);
pub const PAGE: u64 = 4096;

pub fn only(register: u32) -> Registers {
    1 << register & ALL_REGISTERS
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Word(pub u32);

/// Whole instructions, and the address of the first.
#[derive(Clone, Copy)]
pub struct Words<'a> {
    words: &'a [[u8; 4]],
    address: OldAddr,
}

impl<'a> Words<'a> {
    pub fn new(code: &'a [u8], address: OldAddr) -> Self {
        Self { words: code.as_chunks().0, address }
    }

    /// For code whose address does not matter.
    pub fn of(code: &'a [u8]) -> Self {
        Self::new(code, OldAddr::ZERO)
    }

    pub fn len(&self) -> usize {
        self.words.len()
    }

    pub fn at(&self, index: usize) -> Word {
        Word(u32::from_le_bytes(self.words[index]))
    }

    pub fn get(&self, index: usize) -> Option<Word> {
        (index < self.len()).then(|| self.at(index))
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Word> + ExactSizeIterator + use<'a> {
        self.words.iter().map(|word| Word(u32::from_le_bytes(*word)))
    }

    pub fn address_of(&self, index: usize) -> OldAddr {
        self.address + 4 * index as u64
    }

    pub fn index_of(&self, address: OldAddr) -> Option<usize> {
        Some(address.distance_from(self.address) as usize / 4).filter(|&index| index < self.len())
    }

    /// What the pc-relative instruction at `index` names.
    pub fn target(&self, index: usize) -> OldAddr {
        self.at(index).target(self.address_of(index))
    }
}

/// The general registers that an instruction may read, and those that it overwrites.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RegisterEffects {
    pub reads: Registers,
    pub writes: Registers,
}

impl Word {
    /// The one that `code` starts with.
    pub fn first(code: &[u8]) -> Self {
        Words::of(code).get(0).unwrap_or(Self(0))
    }

    pub fn is(self, mask: u32, pattern: u32) -> bool {
        self.0 & mask == pattern
    }

    pub fn bits(self, lowest: u32, count: u32) -> u32 {
        self.0 >> lowest & ((1 << count) - 1)
    }

    pub fn bit(self, number: u32) -> bool {
        self.bits(number, 1) == 1
    }

    fn signed(self, lowest: u32, count: u32) -> i64 {
        ((self.0 << (32 - lowest - count)) as i32 >> (32 - count)).into()
    }

    /// The destination, or the register that is loaded, stored or tested.
    pub fn rd(self) -> u32 {
        self.bits(0, 5)
    }

    /// The first source, or the base of an address.
    pub fn rn(self) -> u32 {
        self.bits(5, 5)
    }

    /// The second source, or the index of an address.
    pub fn rm(self) -> u32 {
        self.bits(16, 5)
    }

    /// The third source, or the second register of a pair.
    pub fn ra(self) -> u32 {
        self.bits(10, 5)
    }

    pub fn is_adr(self) -> bool {
        self.is(0x9f00_0000, 0x1000_0000)
    }

    pub fn is_adrp(self) -> bool {
        self.is(0x9f00_0000, 0x9000_0000)
    }

    pub fn is_literal_load(self) -> bool {
        self.is(0x3b00_0000, 0x1800_0000)
    }

    /// `b` or `bl`.
    pub fn has_26_bit_offset(self) -> bool {
        self.is(0x7c00_0000, 0x1400_0000)
    }

    pub fn branches_on_flags(self) -> bool {
        self.is(0xff00_0000, 0x5400_0000)
    }

    /// `tbz` or `tbnz`.
    pub fn branches_on_bit(self) -> bool {
        self.is(0x7e00_0000, 0x3600_0000)
    }

    pub fn is_memory_access(self) -> bool {
        self.is(0x0a00_0000, 0x0800_0000)
    }

    pub fn is_data_processing(self) -> bool {
        self.is(0x1c00_0000, 0x1000_0000) || self.is(0x0e00_0000, 0x0a00_0000)
    }

    pub fn is_bti(self) -> bool {
        self.is(0xffff_ff3f, 0xd503_241f)
    }

    /// The constant of a 64-bit `add` of one.
    pub fn added_constant(self) -> Option<u64> {
        self.is(0xff80_0000, 0x9100_0000).then(|| u64::from(self.bits(10, 12)) << (12 * self.bits(22, 1)))
    }

    /// The source of a 64-bit `mov` between registers.
    pub fn moved_register(self) -> Option<u32> {
        self.is(0xffe0_ffe0, 0xaa00_03e0).then(|| self.rm())
    }

    /// The offset of a load or store of the form `[base, #unsigned]`.
    pub fn unsigned_offset(self) -> Option<u64> {
        let is_quadword = self.bit(26) && self.bit(23);
        let scale = if is_quadword { 4 } else { self.bits(30, 2) };
        self.is(0x3b00_0000, 0x3900_0000).then(|| u64::from(self.bits(10, 12)) << scale)
    }

    /// What a pc-relative instruction at `address` names.
    pub fn target(self, address: OldAddr) -> OldAddr {
        let wide = || self.signed(5, 19) << 2 | i64::from(self.bits(29, 2));
        match self {
            _ if self.is_adrp() => address.align_down(PAGE).offset(wide() << 12),
            _ if self.is_adr() => address.offset(wide()),
            _ if self.has_26_bit_offset() => address.offset(self.signed(0, 26) << 2),
            _ if self.branches_on_bit() => address.offset(self.signed(5, 14) << 2),
            _ => address.offset(self.signed(5, 19) << 2),
        }
    }

    /// Whether it puts the start of a page in a register. To mend erratum 843419, GNU ld turns an `adrp` in the last
    /// two words of a page into an `adr`.
    pub fn forms_page(self, address: OldAddr) -> bool {
        self.is_adrp() || (self.is_adr() && address.get() % PAGE >= PAGE - 8 && self.target(address).is_aligned(PAGE))
    }

    /// Whether it adds or subtracts.
    pub fn is_sum(self) -> bool {
        self.is(0x1f00_0000, 0x0b00_0000) || self.is(0x1f80_0000, 0x1100_0000)
    }

    #[inline]
    pub fn flow(self) -> Flow {
        match self.bits(25, 4) {
            0b1010 | 0b1011 => self.flow_of_branch_class(),
            0b0000 if self.0 >> 16 == 0 => Flow::Stop,
            0b0000 if !self.bit(31) => Flow::Invalid,
            0b0001 | 0b0011 => Flow::Invalid,
            0b1110 if self.is(0xff00_0000, 0xdc00_0000) => Flow::Invalid,
            // An `adr` into the zero register has no longer form.
            0b1000 if self.is(0x9f00_001f, 0x1000_001f) => Flow::Unsupported,
            // `paciasppc` and its kin sign with the program counter.
            0b1101 if self.is(0xffff_c000, 0xdac1_8000) => Flow::Unsupported,
            0b1001 if self.is(0xffc0_001f, 0xf380_001f) => Flow::Unsupported,
            _ => Flow::Next,
        }
    }

    fn flow_of_branch_class(self) -> Flow {
        const PACM: Word = Word(0xd503_24ff);
        let branch =
            || Flow::Branch(Condition(self.0 & if self.branches_on_bit() { 0xfff8_001f } else { 0xff00_001f }));
        match self {
            _ if self.has_26_bit_offset() => [Flow::Jump, Flow::Call][usize::from(self.bit(31))],
            _ if self.is(0x7c00_0000, 0x3400_0000) => branch(),
            // The last two conditions mean "always".
            _ if self.branches_on_flags() && self.bits(1, 3) != 0b111 => branch(),
            NOP => Flow::Nop,
            PACM => Flow::Unsupported,
            _ if self.is(0xff80_0000, 0xd500_0000) => Flow::Next,
            _ if self.is(0xfeff_f000, 0xd61f_0000) => Flow::IndirectJump,
            _ if self.is(0xfeff_f000, 0xd63f_0000) => Flow::IndirectCall,
            _ if self.is(0xffff_fc1f, 0xd65f_0000) || self.is(0xffff_fbff, 0xd65f_0bff) => Flow::Return,
            _ if self.is(0xffe0_001f, 0xd400_0001) => Flow::System,
            // A debugger or a signal handler may resume after `brk`.
            _ if self.is(0xffe0_001f, 0xd420_0000) => Flow::Next,
            _ => Flow::Unsupported,
        }
    }

    /// Where the class is not worth decoding in full, every field that could name a register counts as read.
    #[inline]
    pub fn effects(self) -> RegisterEffects {
        let [d, n, m] = [self.rd(), self.rn(), self.rm()].map(only);
        let (reads, writes) = match self.bits(25, 4) {
            0b1000 | 0b1001 => match self.bits(23, 3) {
                0b000 | 0b001 => (0, d),
                0b101 => (if self.bits(29, 2) == 0b11 { d } else { 0 }, d),
                0b110 if self.bits(29, 2) == 0b01 => (n | d, d),
                0b111 => (n | m, d),
                _ => (n, d),
            },
            0b0101 | 0b1101 => match self.bits(21, 8) {
                0b1101_0000 if self.bits(10, 6) != 0 => (n, 0),
                0b1101_0010 => (if self.bit(11) { n } else { n | m }, 0),
                0b1101_0110 if self.bit(30) => (if self.rm() == 0 { n } else { n | d }, d),
                0b1101_1000..=0b1101_1111 => (n | m | only(self.ra()), d),
                _ => (n | m, d),
            },
            0b1010 | 0b1011 => self.effects_of_branch_class(),
            _ if self.is_memory_access() => self.effects_of_memory_access(),
            0b0111 | 0b1111 => self.effects_of_simd(),
            // Scalable vectors and matrices; the latter name `w12` to `w15` in two bits.
            _ => (d | n | m | 0b1111 << 12, 0),
        };
        RegisterEffects { reads, writes }
    }

    fn effects_of_branch_class(self) -> (Registers, Registers) {
        match self {
            _ if self.has_26_bit_offset() => (0, if self.bit(31) { only(LINK) } else { 0 }),
            _ if self.branches_on_flags() || self == NOP || self.is_bti() => (0, 0),
            // Signing and authenticating the return address, and then the other hints.
            _ if self.is(0xffff_ff1f, 0xd503_231f) => (only(LINK), 0),
            _ if self.is(0xffff_f01f, 0xd503_201f) => (LINKER_REGISTERS | only(LINK), 0),
            _ if self.is(0xffe0_0000, 0xd520_0000) => (0, only(self.rd())),
            _ if self.is(0xffff_fbff, 0xd65f_0bff) => (only(LINK), 0),
            _ if self.is(0xfe00_0000, 0xd600_0000) => (
                only(self.rn()) | if self.bit(24) { only(self.rd()) } else { 0 },
                if self.bit(21) { only(LINK) } else { 0 },
            ),
            _ if self.is(0xff00_0000, 0xd400_0000) => (ALL_REGISTERS, 0),
            _ => (only(self.rd()), 0),
        }
    }

    fn effects_of_memory_access(self) -> (Registers, Registers) {
        let general = |register| if self.bit(26) { 0 } else { only(register) };
        let (t, n, m) = (general(self.rd()), only(self.rn()), only(self.rm()));
        let transfer = |is_load, data, address, writes_back| {
            let base = if writes_back { n } else { 0 };
            if is_load { (address, data | base) } else { (address | data, base) }
        };
        let is_prefetch = self.bits(30, 2) == 0b11 && self.bits(22, 2) == 0b10;
        let single = |address, writes_back| {
            transfer(self.bits(22, 2) != 0, if is_prefetch { 0 } else { t }, address, writes_back)
        };
        match self.bits(27, 3) {
            _ if self.is_literal_load() => (0, if self.bits(30, 2) == 0b11 { 0 } else { t }),
            0b101 => transfer(self.bit(22), t | general(self.ra()), n, self.bit(23)),
            0b111 if self.bit(24) => single(n, false),
            0b111 if !self.bit(21) => single(n, self.bit(10)),
            0b111 if self.bits(10, 2) == 0b10 => single(n | m, false),
            _ if self.bit(26) => (n | m | only(self.rd()), 0),
            // Exclusive, ordered and atomic accesses, some on the pairs that follow their fields.
            _ => {
                let pairs = if self.is(0xbfa0_0000, 0x0820_0000) { (t | m) << 1 & ALL_REGISTERS } else { 0 };
                (t | n | m | only(self.ra()) | pairs, if self.bit(22) { t } else { 0 })
            }
        }
    }

    fn effects_of_simd(self) -> (Registers, Registers) {
        let is_conversion = self.is(0x5f20_fc00, 0x1e20_0000) || self.is(0x5f20_0000, 0x1e00_0000);
        let is_copy = self.is(0xbfe0_8400, 0x0e00_0400);
        match (is_conversion, self.bits(16, 3), is_copy, self.bits(11, 4)) {
            (true, 2 | 3 | 7, ..) | (.., true, 1 | 3) => (only(self.rn()), 0),
            (true, ..) | (.., true, 5 | 7) => (0, only(self.rd())),
            _ => (0, 0),
        }
    }
}
