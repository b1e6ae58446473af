//! Evaluates the unwind instructions that `gimli` decodes into rows that can be compared at a glance.
//!
//! `gimli`'s own evaluator is stricter than the unwinders that programs run with. Hand-written code names a frame
//! register again after an expression and counts on the old offset, and the size of pushed arguments is no part of
//! a remembered row.

use anyhow::{Context, Result, ensure};
use gimli::{CallFrameInstruction as Instruction, Register, UnwindExpression};
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use super::frames::{FrameRecord, FrameRecords, GimliFde};
use crate::address::{Addr, Bytes, New, NewAddr, RangeMap, Space};
use crate::arch::Abi;

/// How to find the caller's frame and registers.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct RowDigest {
    /// `None` if an expression gives the frame address. The offset is then a digest of that.
    pub frame_register: Option<Register>,
    pub frame_offset: i64,
    arguments_size: u64,
    /// The sum of the digests of all rules for registers.
    rules: u64,
    is_return_address_signed: bool,
}

impl RowDigest {
    /// The row for when the stack pointer is lower by `bytes`.
    pub fn pushed(self, bytes: u32, stack_pointer: u64) -> Self {
        let follows_stack = self.frame_register.is_some_and(|register| u64::from(register.0) == stack_pointer);
        Self { frame_offset: self.frame_offset.wrapping_add(i64::from(follows_stack) * i64::from(bytes)), ..self }
    }
}

#[derive(Clone, Default)]
struct RuleDigests {
    row: RowDigest,
    /// The offset from the frame register, which outlasts an expression.
    offset: i64,
    digests: SmallVec<[(Register, u64); 8]>,
}

impl RuleDigests {
    fn digest_of(&self, register: Register) -> u64 {
        self.digests.iter().find(|rule| rule.0 == register).map_or(0, |rule| rule.1)
    }

    fn set(&mut self, register: Register, digest: u64) {
        self.row.rules = self.row.rules.wrapping_add(digest);
        match self.digests.iter_mut().find(|rule| rule.0 == register) {
            Some(rule) => self.row.rules = self.row.rules.wrapping_sub(std::mem::replace(&mut rule.1, digest)),
            None => self.digests.push((register, digest)),
        }
    }

    fn set_rule(&mut self, register: Register, kind: RuleKind, value: i64) {
        let rule = (value as u128) << 64 | (kind as u128) << 16 | u128::from(register.0);
        self.set(register, xxh3_64(&rule.to_le_bytes()));
    }

    fn set_frame(&mut self, register: Option<Register>, offset: i64) {
        (self.row.frame_register, self.offset) = (register, offset);
        if register.is_some() {
            self.row.frame_offset = offset;
        }
    }
}

enum RuleKind {
    Undefined,
    Same,
    SavedAt,
    Value,
    InRegister,
    SavedAtExpression,
    ValueOfExpression,
}

struct Evaluator<'f> {
    section: &'f gimli::EhFrame<Bytes<'f>>,
    data_factor: i64,
    rules: RuleDigests,
    /// As the CIE leaves them.
    initial: RuleDigests,
    remembered: Vec<RuleDigests>,
}

/// Replaces `out` with each row and the address from which it holds.
pub fn read<S: Space>(
    frames: &FrameRecords<S>,
    fde: &GimliFde,
    out: &mut RangeMap<(Addr<S>, RowDigest)>,
) -> Result<()> {
    let (cie, rules) = (fde.cie(), RuleDigests::default());
    let data_factor = cie.data_alignment_factor();
    let mut evaluator =
        Evaluator { section: &frames.section, data_factor, initial: rules.clone(), rules, remembered: Vec::new() };
    for instruction in cie.instructions(&frames.section, &frames.bases) {
        evaluator.run(instruction?)?;
    }
    evaluator.initial = evaluator.rules.clone();
    out.clear();
    let mut address = Addr::new(fde.initial_address());
    for instruction in fde.instructions(&frames.section, &frames.bases) {
        let next = match instruction? {
            Instruction::AdvanceLoc { delta } => {
                address.saturating_add(cie.code_alignment_factor().saturating_mul(delta.into()))
            }
            Instruction::SetLoc { address } => Addr::new(address),
            instruction => {
                evaluator.run(instruction)?;
                continue;
            }
        };
        ensure!(next >= address, "rows out of order");
        if next > address {
            out.push((std::mem::replace(&mut address, next), evaluator.rules.row));
        }
    }
    out.push((address, evaluator.rules.row));
    Ok(())
}

/// Whether the record describes a routine that has no frame but what it has pushed from each of these addresses on.
pub fn follow_depths(
    abi: &Abi,
    frames: &FrameRecords<New>,
    record: &FrameRecord<New>,
    depths: &[(NewAddr, u32)],
) -> bool {
    let mut found = RangeMap::default();
    let is_read = frames.fde(record).is_some_and(|fde| read(frames, &fde, &mut found).is_ok());
    let frame = |&(address, row): &(NewAddr, RowDigest)| {
        (address, row.frame_register.map(|register| u64::from(register.0)), row.frame_offset)
    };
    let depths = [(record.start, 0)].into_iter().chain(depths.iter().copied());
    let expected =
        depths.map(|(address, depth)| (address, Some(abi.stack_pointer), abi.entry_frame_size + i64::from(depth)));
    is_read && found.iter().map(frame).eq(expected)
}

impl Evaluator<'_> {
    fn digest(&self, expression: UnwindExpression<usize>) -> Result<i64> {
        Ok(xxh3_64(expression.get(self.section)?.0.slice()) as i64)
    }

    #[inline]
    fn run(&mut self, instruction: Instruction<usize>) -> Result<()> {
        use Instruction::*;
        let (data_factor, rules) = (self.data_factor, &mut self.rules);
        let scaled = |factored: i64| factored.wrapping_mul(data_factor);
        match instruction {
            DefCfa { register, offset } => rules.set_frame(Some(register), offset as i64),
            DefCfaSf { register, factored_offset } => rules.set_frame(Some(register), scaled(factored_offset)),
            DefCfaRegister { register } => rules.set_frame(Some(register), rules.offset),
            DefCfaOffset { offset } => rules.set_frame(rules.row.frame_register, offset as i64),
            DefCfaOffsetSf { factored_offset } => rules.set_frame(rules.row.frame_register, scaled(factored_offset)),
            DefCfaExpression { expression } => {
                (self.rules.row.frame_register, self.rules.row.frame_offset) = (None, self.digest(expression)?);
            }
            Undefined { register } => rules.set_rule(register, RuleKind::Undefined, 0),
            SameValue { register } => rules.set_rule(register, RuleKind::Same, 0),
            Offset { register, factored_offset } => {
                rules.set_rule(register, RuleKind::SavedAt, scaled(factored_offset as i64))
            }
            OffsetExtendedSf { register, factored_offset } => {
                rules.set_rule(register, RuleKind::SavedAt, scaled(factored_offset))
            }
            ValOffset { register, factored_offset } => {
                rules.set_rule(register, RuleKind::Value, scaled(factored_offset as i64))
            }
            ValOffsetSf { register, factored_offset } => {
                rules.set_rule(register, RuleKind::Value, scaled(factored_offset))
            }
            Register { dest_register, src_register } => {
                rules.set_rule(dest_register, RuleKind::InRegister, src_register.0.into())
            }
            Expression { register, expression } => {
                let digest = self.digest(expression)?;
                self.rules.set_rule(register, RuleKind::SavedAtExpression, digest);
            }
            ValExpression { register, expression } => {
                let digest = self.digest(expression)?;
                self.rules.set_rule(register, RuleKind::ValueOfExpression, digest);
            }
            Restore { register } => rules.set(register, self.initial.digest_of(register)),
            RememberState => self.remembered.push(rules.clone()),
            RestoreState => {
                let arguments_size = rules.row.arguments_size;
                *rules = self.remembered.pop().context("no row was remembered")?;
                rules.row.arguments_size = arguments_size;
            }
            ArgsSize { size } => rules.row.arguments_size = size,
            NegateRaState => rules.row.is_return_address_signed ^= true,
            AdvanceLoc { .. } | SetLoc { .. } | Nop => {}
        }
        Ok(())
    }
}
