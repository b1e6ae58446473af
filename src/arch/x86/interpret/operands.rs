//! Reading and writing the operands of one instruction.

use iced_x86::{ConditionCode, EncodingKind, Instruction, OpKind, Register};

use crate::arch::interpret::micro::{
    CARRY, FlagTest, Location, MicroOp, OVERFLOW, PARITY, Reg, SIGN, VectorOp, VectorReg, ZERO,
};
use crate::arch::interpret::{Calculation, MicroCode, Term};

pub const RAX: Reg = Reg(0);
pub const RCX: Reg = Reg(1);
pub const RDX: Reg = Reg(2);
pub const STACK: Reg = Reg(4);
pub const RBP: Reg = Reg(5);
pub const RSI: Reg = Reg(6);
pub const RDI: Reg = Reg(7);
/// The mask registers follow the general ones.
pub const FIRST_MASK: u8 = 16;

/// The most special kind of register among an instruction's operands.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RegisterClass {
    General,
    Mask,
    Vector,
    Other,
}

pub struct Lowering<'a> {
    pub instruction: &'a Instruction,
    pub code: &'a mut MicroCode,
}

/// The whole of a general or a mask register.
pub fn whole(register: Register) -> Reg {
    match register {
        Register::None => Reg::ZERO,
        _ if register.is_k() => Reg(FIRST_MASK + register.number() as u8),
        _ if register.is_gpr() => Reg(register.full_register().number() as u8),
        _ => Reg::UNKNOWN,
    }
}

fn is_high_byte(register: Register) -> bool {
    matches!(register, Register::AH | Register::BH | Register::CH | Register::DH)
}

pub fn ones(width: u8) -> u64 {
    u64::MAX >> (64 - 8 * width)
}

impl<'a> Lowering<'a> {
    pub fn new(instruction: &'a Instruction, code: &'a mut MicroCode) -> Self {
        code.start_instruction();
        Self { instruction, code }
    }

    /// `Register::None` for another kind of operand.
    pub fn register(&self, operand: u32) -> Register {
        let is_register =
            operand < self.instruction.op_count() && self.instruction.op_kind(operand) == OpKind::Register;
        if is_register { self.instruction.op_register(operand) } else { Register::None }
    }

    pub fn is_memory(&self, operand: u32) -> bool {
        self.instruction.op_kind(operand) == OpKind::Memory
    }

    pub fn constant(&self, operand: u32) -> Option<i64> {
        self.instruction.try_immediate(operand).ok().map(|constant| constant as i64)
    }

    pub fn class(&self) -> RegisterClass {
        let class = |register: Register| match register {
            _ if register.is_k() => RegisterClass::Mask,
            _ if register.is_vector_register() => RegisterClass::Vector,
            _ if register == Register::None || (register.is_gpr() && whole(register).0 < FIRST_MASK) => {
                RegisterClass::General
            }
            _ => RegisterClass::Other,
        };
        let classes = (0..self.instruction.op_count()).map(|operand| class(self.register(operand)));
        // Newer encodings of the general instructions have more operands, or leave the flags alone.
        let least = if self.instruction.encoding() == EncodingKind::EVEX {
            RegisterClass::Vector
        } else {
            RegisterClass::General
        };
        classes.fold(least, RegisterClass::max)
    }

    pub fn width(&self, operand: u32) -> u8 {
        (if self.is_memory(operand) { self.instruction.memory_size().size() } else { self.register(operand).size() })
            as u8
    }

    /// Whether two operands are one register, which makes some results independent of its value.
    pub fn are_same(&self, one: u32, other: u32) -> bool {
        self.register(one) != Register::None && self.register(one) == self.register(other)
    }

    pub fn condition(&self) -> Option<FlagTest> {
        use ConditionCode as C;
        let code = self.instruction.condition_code();
        let test = match code {
            C::o | C::no => const { FlagTest::any(OVERFLOW) },
            C::b | C::ae => const { FlagTest::any(CARRY) },
            C::e | C::ne => const { FlagTest::any(ZERO) },
            C::be | C::a => const { FlagTest::any(CARRY | ZERO) },
            C::s | C::ns => const { FlagTest::any(SIGN) },
            C::p | C::np => const { FlagTest::any(PARITY) },
            C::l | C::ge => FlagTest::LESS,
            C::le | C::g => const { FlagTest::LESS.or(FlagTest::any(ZERO)) },
            _ => return None,
        };
        let is_negated = matches!(code, C::no | C::ae | C::ne | C::a | C::ns | C::np | C::ge | C::g);
        Some(if is_negated { test.negated() } else { test })
    }

    /// The address of the memory operand within its segment.
    pub fn compute_address(&mut self, to: Reg, width: u8) {
        let instruction = self.instruction;
        let (a, b, shift, plus) = self.address_parts();
        let is_short = [instruction.memory_base(), instruction.memory_index()].iter().any(|part| part.size() == 4);
        self.code.push(MicroOp::Sum { to, a, b, shift, plus, width: width.min(if is_short { 4 } else { 8 }) });
    }

    fn address_parts(&self) -> (Reg, Reg, u8, i64) {
        let instruction = self.instruction;
        let base = if instruction.is_ip_rel_memory_operand() { Reg::BIAS } else { whole(instruction.memory_base()) };
        let shift = instruction.memory_index_scale().trailing_zeros() as u8;
        (base, whole(instruction.memory_index()), shift, instruction.memory_displacement64() as i64)
    }

    /// Of the memory operand, as the registers are when it is used.
    pub fn location(&mut self) -> Location {
        let instruction = self.instruction;
        let segment = match instruction.segment_prefix() {
            Register::FS => Reg::THREAD,
            Register::GS => Reg::UNKNOWN,
            _ => Reg::ZERO,
        };
        let (base, index, shift, offset) = self.address_parts();
        let is_long = [instruction.memory_base(), instruction.memory_index()].iter().all(|part| part.size() != 4);
        match i32::try_from(offset) {
            Ok(offset) if is_long && segment == Reg::ZERO => Location { base, index, shift, offset },
            _ => {
                let index = self.code.temporary();
                self.compute_address(index, 8);
                Location { base: segment, index, shift: 0, offset: 0 }
            }
        }
    }

    /// A register whose low bytes are the operand.
    pub fn read(&mut self, operand: u32) -> Reg {
        let term = self.term(operand);
        self.code.in_register(term)
    }

    pub fn term(&mut self, operand: u32) -> Term {
        let register = self.register(operand);
        match self.constant(operand) {
            Some(constant) => constant.into(),
            None if self.is_memory(operand) => {
                let (at, width) = (self.location(), self.width(operand));
                self.code.loaded(at, width).into()
            }
            None if is_high_byte(register) => {
                self.code.calculated(Calculation::ShiftRight, whole(register), 8, 8).into()
            }
            None => whole(register).into(),
        }
    }

    /// Where to compute a result that is then passed to `write`: in place, if the whole register is replaced.
    pub fn target(&mut self, operand: u32) -> Reg {
        let register = self.register(operand);
        if register.size() >= 4 { whole(register) } else { self.code.temporary() }
    }

    pub fn write(&mut self, operand: u32, from: Reg) {
        let (register, width) = (self.register(operand), self.width(operand));
        if self.is_memory(operand) {
            let at = self.location();
            self.code.push(MicroOp::Store { from, at, width });
        } else if is_high_byte(register) {
            self.code.push(MicroOp::Insert { to: whole(register), from, shift: 8, bits: 8 });
        } else if from != whole(register) {
            self.write_low(whole(register), from, width);
        }
    }

    /// A result of four bytes clears the rest of its register, and a shorter one keeps it.
    pub fn write_low(&mut self, to: Reg, from: Reg, width: u8) {
        match width {
            4.. => self.code.assign(to, from, width),
            _ => self.code.push(MicroOp::Insert { to, from, shift: 0, bits: 8 * width }),
        }
    }

    pub fn push_value(&mut self, Term(from, plus): Term) {
        self.code.push(MicroOp::Push { stack: STACK, from, plus });
    }

    pub fn pop_into(&mut self, to: Reg, size: u32) {
        self.code.push(MicroOp::Pop { stack: STACK, to, size });
    }

    pub fn is_legacy(&self) -> bool {
        self.instruction.encoding() == EncodingKind::Legacy
    }

    /// The operand that is the first source. The older encodings overwrite it with the result.
    pub fn first_source(&self) -> u32 {
        (!self.is_legacy()).into()
    }

    /// The length of the longest vector register among the operands.
    pub fn size(&self) -> u8 {
        (0..self.instruction.op_count()).map(|operand| self.register(operand).size()).max().unwrap_or(0) as u8
    }

    pub fn vector(&mut self, operand: u32) -> VectorReg {
        if !self.is_memory(operand) {
            return VectorReg(self.register(operand).number() as u8);
        }
        let (at, width, size) = (self.location(), self.width(operand), self.size());
        if self.instruction.is_broadcast() {
            let value = self.code.loaded(at, width);
            self.code.spread(value, width, size)
        } else {
            self.code.loaded_vector(at, width)
        }
    }

    pub fn sources(&mut self) -> [VectorReg; 2] {
        [0, 1].map(|operand| self.vector(self.first_source() + operand))
    }

    /// The low bytes of an operand of any kind.
    pub fn scalar(&mut self, operand: u32, width: u8) -> Reg {
        if !self.register(operand).is_vector_register() {
            return self.read(operand);
        }
        let from = self.vector(operand);
        self.code.lane(from, 0, width)
    }

    /// Writes the first operand. Under a mask, only some of the lanes change.
    pub fn write_vector(&mut self, mut from: VectorReg, lane: u8) {
        let size = self.width(0);
        if self.instruction.op_mask() != Register::None {
            let old = if self.instruction.zeroing_masking() { VectorReg::ZERO } else { self.vector(0) };
            let to = self.code.vector_temporary();
            self.code.copy_vector(to, old, 0..size);
            self.code.push_vector(VectorOp::Blend { to, from, mask: whole(self.instruction.op_mask()), lane, size });
            from = to;
        }
        if self.is_memory(0) {
            let at = self.location();
            return self.code.push_vector(VectorOp::Store { from, at, size });
        }
        let to = self.vector(0);
        self.code.copy_vector(to, from, 0..size);
        if !self.is_legacy() {
            self.code.copy_vector(to, VectorReg::ZERO, size..VectorReg::SIZE);
        }
    }

    /// The result is the first source with one lane replaced.
    pub fn write_lane(&mut self, offset: u8, value: Reg, width: u8) {
        let rest = self.vector(self.first_source());
        let result = self.code.with_lane(rest, offset, value, width);
        self.write_vector(result, 16);
    }
}
