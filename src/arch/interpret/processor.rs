//! Runs translated code.

use std::array::from_fn;
use std::cmp::Ordering;
use std::ops::Range;

use super::calculation::{float, multiply_add, signed, truncate};
use super::code::MicroCode;
use super::memory::{MemoryView, PageSource};
use super::micro::{
    ALL_FLAGS, CARRY, FlagBits, FlagTest, Location, MicroOp, OVERFLOW, Onward, PARITY, Reg, SIGN, VectorOp, VectorReg,
    ZERO,
};
use super::vectors::{VectorValue, lanes};
use crate::address::{NewAddr, RunningAddr};

/// The most bytes that one instruction may copy or fill. Each page of them has to be fetched.
const MAX_STRING: u64 = 16 << 10;

/// The state of a thread, and its view of memory.
#[derive(Clone)]
pub struct Processor {
    /// As many as a [`Reg`] can name, which saves checks of bounds.
    values: [u64; 256],
    is_unknown: [bool; 256],
    pub(super) flags: FlagBits,
    pub(super) unknown_flags: FlagBits,
    pub(super) vectors: [VectorValue; VectorReg::COUNT],
    pub memory: MemoryView,
}

/// The values of an instruction set's own general registers.
#[derive(Clone, Copy)]
pub struct SavedRegisters {
    values: [u64; Reg::OWN],
    is_unknown: [bool; Reg::OWN],
}

/// Where control does go.
#[derive(Clone, Copy)]
pub enum Heading {
    Next,
    Direct(NewAddr),
    Indirect(RunningAddr),
}

impl Default for Processor {
    fn default() -> Self {
        let (vectors, memory) = ([VectorValue::UNKNOWN; _], MemoryView::default());
        let mut processor = Self { values: [0; _], is_unknown: [true; _], flags: 0, unknown_flags: 0, vectors, memory };
        processor.forget();
        processor
    }
}

/// Of `a + b + carry` or `a - b - carry`.
#[inline(always)]
fn sum_and_flags(a: u64, b: u64, carry: u64, subtracts: bool, width: u8) -> (u64, FlagBits) {
    let sum = if subtracts { a.wrapping_sub(b).wrapping_sub(carry) } else { a.wrapping_add(b).wrapping_add(carry) };
    let (carries, overflows) = if subtracts {
        (!a & b | !(a ^ b) & sum, (a ^ b) & (a ^ sum))
    } else {
        (a & b | (a | b) & !sum, !(a ^ b) & (a ^ sum))
    };
    let sum = truncate(sum, width);
    (sum, (top_bit(carries, width) * CARRY) | (top_bit(overflows, width) * OVERFLOW) | flags_of(sum, width))
}

#[inline(always)]
fn top_bit(value: u64, width: u8) -> u8 {
    value.wrapping_shr(8 * u32::from(width) - 1) as u8 & 1
}

#[inline(always)]
fn flags_of(result: u64, width: u8) -> FlagBits {
    (u8::from(result == 0) * ZERO) | (top_bit(result, width) * SIGN)
}

fn divide(high: u64, low: u64, by: u64, is_signed: bool, width: u8) -> Option<[u64; 2]> {
    let (bits, low) = (8 * width, truncate(low, width));
    if is_signed {
        let (dividend, by) = (i128::from(signed(high, width)) << bits | i128::from(low), signed(by, width).into());
        let quotient = dividend.checked_div(by)?;
        (quotient == signed(quotient as u64, width).into()).then(|| [quotient as u64, (dividend % by) as u64])
    } else {
        let (high, by) = (u128::from(truncate(high, width)), u128::from(truncate(by, width)));
        let dividend = high << bits | u128::from(low);
        (high < by).then(|| [(dividend / by) as u64, (dividend % by) as u64])
    }
}

impl Processor {
    /// Makes all state unknown.
    pub fn forget(&mut self) {
        self.is_unknown.fill(true);
        self.set(Reg::ZERO, Some(0));
        self.set(Reg::ONE, Some(1));
        self.forget_flags_and_vectors();
        self.memory.clear();
    }

    fn forget_flags_and_vectors(&mut self) {
        self.unknown_flags = ALL_FLAGS;
        self.vectors.iter_mut().for_each(|vector| vector.unknown = u64::MAX);
        *self.vector_mut(VectorReg::ZERO) = VectorValue::ZERO;
    }

    pub fn save(&self) -> SavedRegisters {
        SavedRegisters { values: from_fn(|at| self.values[at]), is_unknown: from_fn(|at| self.is_unknown[at]) }
    }

    /// Flags and vectors become unknown, and memory stays as it is.
    pub fn restore(&mut self, saved: &SavedRegisters) {
        self.values[..Reg::OWN].copy_from_slice(&saved.values);
        self.is_unknown[..Reg::OWN].copy_from_slice(&saved.is_unknown);
        self.forget_flags_and_vectors();
    }

    /// Says how far from its own addresses the running file is loaded.
    pub fn set_bias(&mut self, bias: u64) {
        self.set(Reg::BIAS, Some(bias));
    }

    pub fn set_thread_pointer(&mut self, pointer: Option<RunningAddr>) {
        self.set(Reg::THREAD, pointer.map(RunningAddr::get));
    }

    pub(in crate::arch) fn set_flags(&mut self, flags: FlagBits) {
        (self.flags, self.unknown_flags) = (flags, 0);
    }

    #[inline(always)]
    pub(in crate::arch) fn set(&mut self, register: Reg, value: Option<u64>) {
        self.put(register, value.unwrap_or(0), value.is_none());
    }

    #[inline(always)]
    pub(in crate::arch) fn get(&self, register: Reg) -> Option<u64> {
        let (value, is_unknown) = self.raw(register);
        (!is_unknown).then_some(value)
    }

    #[inline(always)]
    fn put(&mut self, Reg(number): Reg, value: u64, is_unknown: bool) {
        (self.values[usize::from(number)], self.is_unknown[usize::from(number)]) = (value, is_unknown);
    }

    /// The value, and whether it means nothing.
    #[inline(always)]
    fn raw(&self, Reg(number): Reg) -> (u64, bool) {
        (self.values[usize::from(number)], self.is_unknown[usize::from(number)])
    }

    /// As memory and vectors hold values: with a bit for each unknown byte.
    #[inline(always)]
    fn marked(&self, register: Reg) -> (u64, u8) {
        let (value, is_unknown) = self.raw(register);
        (value, u8::from(is_unknown).wrapping_neg())
    }

    #[inline(always)]
    fn operands(&self, a: Reg, b: Reg, plus: i64) -> (u64, u64, bool) {
        let ((a, is_a_unknown), (b, is_b_unknown)) = (self.raw(a), self.raw(b));
        (a, b.wrapping_add_signed(plus), is_a_unknown | is_b_unknown)
    }

    #[inline(always)]
    fn address(&self, Location { base, index, shift, offset }: Location) -> Option<u64> {
        let (base, index, is_unknown) = self.operands(base, index, 0);
        (!is_unknown).then_some(base.wrapping_add(index.wrapping_shl(shift.into())).wrapping_add_signed(offset.into()))
    }

    #[inline(always)]
    fn update_flags(&mut self, flags: FlagBits, affects: FlagBits, defines: FlagBits, is_unknown: bool) {
        self.flags = self.flags & !affects | flags & affects;
        self.unknown_flags = (self.unknown_flags | affects) & !(if is_unknown { 0 } else { affects & defines });
    }

    #[inline(always)]
    fn holds(&self, test: FlagTest) -> Option<bool> {
        (self.unknown_flags & test.needs == 0).then_some(test.table.wrapping_shr(self.flags.into()) & 1 == 1)
    }

    fn vector(&self, VectorReg(number): VectorReg) -> &VectorValue {
        &self.vectors[usize::from(number)]
    }

    fn vector_mut(&mut self, VectorReg(number): VectorReg) -> &mut VectorValue {
        &mut self.vectors[usize::from(number)]
    }

    /// `None` if it depends on something unknown.
    #[inline(always)]
    pub fn heading(&self, onward: Onward) -> Option<Heading> {
        let (is_taken, target) = match onward {
            Onward::If(test, target) => (self.holds(test)?, target),
            Onward::IfZero(register, target) => (self.get(register)? == 0, target),
            Onward::UnlessZero(register, target) => (self.get(register)? != 0, target),
            Onward::Jump(target) | Onward::Call(target) => (true, target),
            Onward::Through(register) | Onward::CallThrough(register) => {
                return Some(Heading::Indirect(RunningAddr::new(self.get(register)?)));
            }
            Onward::Next => return Some(Heading::Next),
            Onward::Stop => return None,
        };
        Some(if is_taken { Heading::Direct(target) } else { Heading::Next })
    }

    /// `None` if an operation faults or stores to an unknown place. `ops` then are those that follow it.
    #[inline]
    pub fn run(&mut self, code: &MicroCode, ops: &mut Range<u32>, source: &mut dyn PageSource) -> Option<()> {
        for op in &code.ops[ops.start as usize..ops.end as usize] {
            ops.start += 1;
            match *op {
                MicroOp::Sum { to, a, b, shift, plus, width } => {
                    let (a, b, is_unknown) = self.operands(a, b, 0);
                    let sum = a.wrapping_add(b.wrapping_shl(shift.into())).wrapping_add_signed(plus);
                    self.put(to, truncate(sum, width), is_unknown);
                }
                MicroOp::Add { to, a, b, plus, width, affects } => {
                    let (a, b, is_unknown) = self.operands(a, b, plus);
                    let (sum, flags) = sum_and_flags(a, b, 0, false, width);
                    self.put(to, sum, is_unknown);
                    self.update_flags(flags, affects, !PARITY, is_unknown);
                }
                MicroOp::Subtract { to, a, b, plus, width, affects, invert } => {
                    let (a, b, is_unknown) = self.operands(a, b, plus);
                    let (difference, flags) = sum_and_flags(a, b, 0, true, width);
                    self.put(to, difference, is_unknown);
                    self.update_flags(flags ^ invert, affects, !PARITY, is_unknown);
                }
                MicroOp::Test { to, a, b, plus, width, affects, defines } => {
                    let (a, b, is_unknown) = self.operands(a, b, plus);
                    let common = truncate(a & b, width);
                    self.put(to, common, is_unknown);
                    self.update_flags(flags_of(common, width), affects, defines & !PARITY, is_unknown);
                }
                MicroOp::Combine { to, a, b, plus, width, is_exclusive } => {
                    let (a, b, is_unknown) = self.operands(a, b, plus);
                    let bits = truncate(if is_exclusive { a ^ b } else { a | b }, width);
                    self.put(to, bits, is_unknown);
                    self.update_flags(flags_of(bits, width), ALL_FLAGS, !PARITY, is_unknown);
                }
                MicroOp::Calculate { what, to, a, b, plus, width } => {
                    let (a, b, is_unknown) = self.operands(a, b, plus);
                    self.set(to, if is_unknown { None } else { what.apply(a, b, width) });
                }
                MicroOp::Insert { to, from, shift, bits } => {
                    let (old, new, is_unknown) = self.operands(to, from, 0);
                    let mask = u64::MAX >> (64 - bits) << shift;
                    self.put(to, old & !mask | new << shift & mask, is_unknown);
                }
                MicroOp::Select { to, a, b, test, width } => {
                    let chosen = self.holds(test).map_or(Reg::UNKNOWN, |holds| if holds { a } else { b });
                    let (value, is_unknown) = self.raw(chosen);
                    self.put(to, truncate(value, width), is_unknown);
                }
                MicroOp::SetFlags { flags, from, mask, if_none } => {
                    let (value, is_unknown) = self.raw(from);
                    self.update_flags(if (value & mask == 0) == if_none { flags } else { 0 }, flags, flags, is_unknown);
                }
                MicroOp::Load { to, at, width } => {
                    let (value, unknown) = self.load(self.address(at), width, source)?;
                    self.put(to, value, unknown != 0);
                }
                MicroOp::Store { from, at, width } => {
                    self.memory.store(self.address(at)?, self.marked(from), width, source)?;
                }
                MicroOp::Push { stack, from, plus } => {
                    let (top, (value, unknown)) = (self.get(stack)?.wrapping_sub(8), self.marked(from));
                    self.memory.store(top, (value.wrapping_add_signed(plus), unknown), 8, source)?;
                    self.put(stack, top, false);
                }
                MicroOp::Pop { stack, to, size } => {
                    let top = self.get(stack)?;
                    let (value, unknown) = self.memory.load(top, 8, source)?;
                    self.put(stack, top.wrapping_add(size.into()), false);
                    self.put(to, value, unknown != 0);
                }
                MicroOp::Vector(op) => self.run_vector(op, code, source)?,
                _ => self.run_rare(*op, source)?,
            }
        }
        Some(())
    }

    #[inline(always)]
    fn load(&mut self, address: Option<u64>, width: u8, source: &mut dyn PageSource) -> Option<(u64, u8)> {
        let Some(address) = address else { return Some((0, u8::MAX)) };
        self.memory.load(address, width, source)
    }

    #[inline(never)]
    fn run_rare(&mut self, op: MicroOp, source: &mut dyn PageSource) -> Option<()> {
        let known = |[a, b, c]: [Reg; 3]| Some([self.get(a)?, self.get(b)?, self.get(c)?]);
        match op {
            MicroOp::WithCarry { to, a, b, carry, subtracts, width } => {
                let result = known([a, b, carry]).map(|[a, b, carry]| sum_and_flags(a, b, carry, subtracts, width));
                self.set(to, result.map(|(sum, _)| sum));
                self.update_flags(result.map_or(0, |(_, flags)| flags), ALL_FLAGS, !PARITY, result.is_none());
            }
            MicroOp::MultiplyAdd { to, a, b, c, width } => {
                self.set(to, known([a, b, c]).and_then(|operands| multiply_add(operands, width)));
            }
            MicroOp::Divide { quotient, remainder, high, low, by, is_signed, width } => {
                let results = match known([high, low, by]) {
                    Some([high, low, by]) => {
                        divide(high, low, by, is_signed, width)?.map(|it| Some(truncate(it, width)))
                    }
                    None => [None; 2],
                };
                self.set(quotient, results[0]);
                self.set(remainder, results[1]);
            }
            MicroOp::ReplaceFlags { flags, unless } => match self.get(unless) {
                Some(0) => self.set_flags(flags),
                Some(_) => {}
                None => self.unknown_flags = ALL_FLAGS,
            },
            MicroOp::CompareFloats { a, b, outcomes: [less, equal, greater, unordered], width } => {
                let (a, b, is_unknown) = self.operands(a, b, 0);
                let flags = match float(a, width).partial_cmp(&float(b, width)) {
                    Some(Ordering::Less) => less,
                    Some(Ordering::Equal) => equal,
                    Some(Ordering::Greater) => greater,
                    None => unordered,
                };
                self.update_flags(flags, ALL_FLAGS, ALL_FLAGS, is_unknown);
            }
            MicroOp::CopyBytes { to, from, size, width } => {
                let [to, from, size] = known([to, from, size]).filter(|&[.., size]| size <= MAX_STRING)?;
                let step = if to.wrapping_sub(from) < 8 { width.into() } else { 8 };
                for offset in (0..size).step_by(step) {
                    let width = (size - offset).min(step as u64) as u8;
                    let value = self.memory.load(from.wrapping_add(offset), width, source)?;
                    self.memory.store(to.wrapping_add(offset), value, width, source)?;
                }
            }
            MicroOp::FillBytes { to, value, size, width } => {
                let (to, size) = (self.get(to)?, self.get(size).filter(|&size| size <= MAX_STRING)?);
                let (value, unknown) = self.marked(value);
                let word = truncate(value, width) * (u64::MAX / truncate(u64::MAX, width));
                for offset in (0..size).step_by(8) {
                    self.memory.store(
                        to.wrapping_add(offset),
                        (word, unknown),
                        (size - offset).min(8) as u8,
                        source,
                    )?;
                }
            }
            _ => unreachable!("{op:?} is not rare"),
        }
        Some(())
    }

    #[inline(never)]
    fn run_vector(&mut self, op: VectorOp, code: &MicroCode, source: &mut dyn PageSource) -> Option<()> {
        match op {
            VectorOp::Load { to, at, size } => {
                let address = self.address(at);
                for (offset, width) in lanes(8, size) {
                    let value = self.load(address.map(|start| start.wrapping_add(offset.into())), width, source)?;
                    self.vector_mut(to).put(offset, width, value);
                }
            }
            VectorOp::Store { from, at, size } => {
                let address = self.address(at)?;
                for (offset, width) in lanes(8, size) {
                    let value = self.vector(from).get(offset, width);
                    self.memory.store(address.wrapping_add(offset.into()), value, width, source)?;
                }
            }
            VectorOp::Copy { to, from, start, size } => self.replace(to, *self.vector(from), start..size),
            VectorOp::ClearUppers => {
                self.vectors[..16].iter_mut().for_each(|vector| vector.copy(&VectorValue::ZERO, 16..VectorReg::SIZE));
            }
            VectorOp::Put { to, offset, from, width } => {
                let value = self.marked(from);
                self.vector_mut(to).put(offset, width, value);
            }
            VectorOp::Get { to, from, offset, width } => {
                let (value, unknown) = self.vector(from).get(offset, width);
                self.put(to, value, unknown != 0);
            }
            VectorOp::Calculate { what, to, a, b, lane, size } => {
                self.replace(to, VectorValue::calculate(what, self.vector(a), self.vector(b), lane, size), 0..size);
            }
            VectorOp::Permute { to, a, b, pattern, size } => {
                let pattern = &code.patterns[pattern as usize];
                self.replace(to, VectorValue::permute(self.vector(a), self.vector(b), pattern, size), 0..size);
            }
            VectorOp::Lookup { to, table, indexes, size } => {
                self.replace(to, self.vector(table).lookup(self.vector(indexes), size), 0..size);
            }
            VectorOp::Blend { to, from, mask, lane, size } => {
                let (from, mask) = (*self.vector(from), self.get(mask));
                self.vector_mut(to).blend(&from, mask, lane, size);
            }
            VectorOp::Signs { to, mask, from, lane, size } => {
                let mask = mask.map_or(Some(u64::MAX), |mask| self.get(mask));
                self.set(to, mask.and_then(|mask| self.vector(from).signs(mask, lane, size)));
            }
        }
        Some(())
    }

    fn replace(&mut self, register: VectorReg, value: VectorValue, bytes: Range<u8>) {
        self.vector_mut(register).copy(&value, bytes);
    }
}
