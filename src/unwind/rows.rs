//! Unwind rows: how to find the caller's frame at each instruction.
//!
//! A frame description is a program that edits one row as the address advances, so its pieces cannot be
//! reordered. We run it to get whole rows, and write the new code's description as the differences between
//! the rows of neighbouring instructions.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use gimli::{Reader, constants as dw};
use smallvec::SmallVec;

use super::frames::{Cie, Fde, Frames};
use crate::address::{Bytes, OldAddr, RangeMap, bytes, push_sleb, push_uleb};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule<'a> {
    Undefined,
    SameValue,
    Offset(i64),
    ValueOffset(i64),
    Register(u64),
    Expression(&'a [u8]),
    ValueExpression(&'a [u8]),
}

/// The rules of the registers that have one, by register number.
type Rules<'a> = SmallVec<[(u64, Rule<'a>); 8]>;

/// No instruction set that we know has more registers; the bound keeps a row cheap to copy.
const MAX_REGISTER: u64 = 255;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Row<'a> {
    pub cfa_register: u64,
    pub cfa_offset: i64,
    /// Overrides the register and offset.
    pub cfa_expression: Option<&'a [u8]>,
    pub arguments_size: u64,
    pub is_return_address_signed: bool,
    /// An index into the table's rule sets.
    rules: u32,
}

/// The rows of one or more frame descriptions.
#[derive(Default)]
pub struct Rows<'a> {
    /// Each row with the address where it starts to apply.
    pub rows: RangeMap<(OldAddr, Row<'a>)>,
    rule_sets: Vec<Rules<'a>>,
}

/// New code from `offset` on, which unwinds as some old code does.
pub struct Stretch {
    pub offset: u32,
    pub old: Range<OldAddr>,
    /// The bytes that added code has pushed.
    pub depth: u32,
}

struct Interpreter<'a, 't> {
    cie: &'t Cie<'a>,
    table: &'t mut Rows<'a>,
    row: Row<'a>,
    rules: Rules<'a>,
    are_rules_stored: bool,
    initial: Rules<'a>,
    remembered: Vec<Row<'a>>,
}

impl<'a> Rows<'a> {
    /// Adds the rows of `fde` that start before `until`, and returns the row that its CIE starts from.
    /// Descriptions must be added in address order.
    pub fn add(&mut self, cie: &Cie<'a>, fde: &Fde<'a>, until: OldAddr) -> Result<Row<'a>> {
        let mut interpreter = Interpreter {
            cie,
            table: self,
            row: Row::default(),
            rules: Rules::new(),
            are_rules_stored: false,
            initial: Rules::new(),
            remembered: Vec::new(),
        };
        let mut program = bytes(cie.instructions);
        while !program.is_empty() {
            ensure!(interpreter.step(&mut program)? == 0, "a CIE advances the address");
        }
        let initial = interpreter.current();
        interpreter.initial = interpreter.rules.clone();
        let mut program = bytes(fde.instructions);
        let mut address = fde.code.start;
        while address < until {
            let advance = if program.is_empty() { u64::MAX } else { interpreter.step(&mut program)? };
            if advance > 0 {
                let row = interpreter.current();
                interpreter.table.rows.push((address, row));
                address = address.saturating_add(advance.saturating_mul(cie.code_factor));
            }
        }
        Ok(initial)
    }

    pub fn rules(&self, row: &Row) -> &[(u64, Rule<'a>)] {
        &self.rule_sets[row.rules as usize]
    }

    /// The index of the row that applies at `address`.
    pub fn index_at(&self, address: OldAddr) -> usize {
        self.rows.up_to(address).len().saturating_sub(1)
    }

    /// Every DWARF expression that a row evaluates.
    pub fn expressions(&self) -> impl Iterator<Item = &'a [u8]> {
        let of_rules = self.rule_sets.iter().flatten().filter_map(|&(_, rule)| match rule {
            Rule::Expression(expression) | Rule::ValueExpression(expression) => Some(expression),
            _ => None,
        });
        self.rows.iter().filter_map(|(_, row)| row.cfa_expression).chain(of_rules)
    }

    /// The instructions of a description, under `cie`, that gives these stretches the rows of their old code.
    pub fn transcribe(
        &self,
        cie: &Cie,
        initial: &Row<'a>,
        stack_pointer: u64,
        stretches: impl Iterator<Item = Stretch>,
    ) -> Result<Vec<u8>> {
        let (mut out, mut change) = (Vec::new(), Vec::new());
        let (mut current, mut position) = (*initial, 0);
        for Stretch { offset, old, depth } in stretches {
            let first = self.index_at(old.start);
            let later = self.rows[first + 1..].iter().take_while(|row| old.contains(&row.0));
            for &(address, mut row) in [&self.rows[first]].into_iter().chain(later) {
                if row.cfa_register == stack_pointer {
                    row.cfa_offset = row.cfa_offset.wrapping_add(depth.into());
                }
                change.clear();
                self.push_difference(&mut change, cie, initial, &current, &row)?;
                if !change.is_empty() {
                    let offset = offset + if old.contains(&address) { (address - old.start) as u32 } else { 0 };
                    push_advance(&mut out, cie, offset - position);
                    out.extend(&change);
                    position = offset;
                }
                current = row;
            }
        }
        Ok(out)
    }

    /// Appends the instructions that turn row `from` into row `to`, under `cie`, which starts from `initial`.
    pub fn push_difference(&self, out: &mut Vec<u8>, cie: &Cie, initial: &Row, from: &Row, to: &Row) -> Result<()> {
        push_cfa_difference(out, cie, from, to)?;
        if from.arguments_size != to.arguments_size {
            push_operation(out, dw::DW_CFA_GNU_args_size, to.arguments_size);
        }
        if from.is_return_address_signed != to.is_return_address_signed {
            out.push(dw::DW_CFA_AARCH64_negate_ra_state.0);
        }
        if from.rules == to.rules {
            return Ok(());
        }
        let (initial, from, to) = (self.rules(initial), self.rules(from), self.rules(to));
        for &(register, _) in from.iter().filter(|(register, _)| rule_of(to, *register).is_none()) {
            let rule = rule_of(initial, register).map(|_| Rule::SameValue);
            push_rule(out, cie, register, rule)?;
        }
        for &(register, rule) in to.iter().filter(|&&(register, rule)| rule_of(from, register) != Some(rule)) {
            push_rule(out, cie, register, Some(rule))?;
        }
        Ok(())
    }
}

/// Whether the first row is that of a function that has just been called, with its frame address so far above the
/// stack pointer.
pub fn starts_like_function(frames: &Frames, fde: &Fde, stack_pointer: u64, frame_size: i64) -> bool {
    let mut rows = Rows::default();
    let Ok(initial) = rows.add(frames.cie(fde), fde, fde.code.start + 1) else { return false };
    let row = &rows.rows[0].1;
    (row.cfa_expression, row.cfa_register, row.cfa_offset) == (None, stack_pointer, frame_size)
        && rows.rules(row) == rows.rules(&initial)
        && rows.rules(row).iter().all(|rule| rule.1 != Rule::Undefined)
}

fn rule_of<'a>(rules: &[(u64, Rule<'a>)], register: u64) -> Option<Rule<'a>> {
    rules.iter().find(|entry| entry.0 == register).map(|entry| entry.1)
}

impl<'a> Interpreter<'a, '_> {
    fn current(&mut self) -> Row<'a> {
        if !self.are_rules_stored {
            self.row.rules = self.table.rule_sets.len() as u32;
            self.table.rule_sets.push(self.rules.clone());
            self.are_rules_stored = true;
        }
        self.row
    }

    fn set(&mut self, register: u64, rule: Option<Rule<'a>>) -> Result<()> {
        ensure!(register <= MAX_REGISTER, "unknown register {register}");
        match (self.rules.binary_search_by_key(&register, |entry| entry.0), rule) {
            (Ok(at), Some(rule)) => self.rules[at].1 = rule,
            (Ok(at), None) => drop(self.rules.remove(at)),
            (Err(at), Some(rule)) => self.rules.insert(at, (register, rule)),
            (Err(_), None) => return Ok(()),
        }
        self.are_rules_stored = false;
        Ok(())
    }

    /// Runs one instruction, and returns how many code units it advances.
    fn step(&mut self, program: &mut Bytes<'a>) -> Result<u64> {
        let factor = self.cie.data_factor;
        let unsigned = |program: &mut Bytes| program.read_uleb128().map(|value| (value as i64).wrapping_mul(factor));
        let signed = |program: &mut Bytes| program.read_sleb128().map(|value| value.wrapping_mul(factor));
        let block = |program: &mut Bytes<'a>| {
            let len = program.read_uleb128()?;
            program.split(len as usize).map(|block| block.slice())
        };
        let byte = program.read_u8()?;
        let low = u64::from(byte & 0x3f);
        match dw::DwCfa(if byte < 0x40 { byte } else { byte & 0xc0 }) {
            dw::DW_CFA_nop => {}
            dw::DW_CFA_advance_loc => return Ok(low),
            dw::DW_CFA_advance_loc1 => return Ok(program.read_u8()?.into()),
            dw::DW_CFA_advance_loc2 => return Ok(program.read_u16()?.into()),
            dw::DW_CFA_advance_loc4 => return Ok(program.read_u32()?.into()),
            dw::DW_CFA_offset => self.set(low, Some(Rule::Offset(unsigned(program)?)))?,
            dw::DW_CFA_restore => self.set(low, rule_of(&self.initial, low))?,
            dw::DW_CFA_def_cfa_offset => self.row.cfa_offset = program.read_uleb128()? as i64,
            dw::DW_CFA_def_cfa_offset_sf => self.row.cfa_offset = signed(program)?,
            dw::DW_CFA_def_cfa_expression => self.row.cfa_expression = Some(block(program)?),
            operation @ (dw::DW_CFA_def_cfa | dw::DW_CFA_def_cfa_sf | dw::DW_CFA_def_cfa_register) => {
                self.row.cfa_register = program.read_uleb128()?;
                self.row.cfa_expression = None;
                match operation {
                    dw::DW_CFA_def_cfa => self.row.cfa_offset = program.read_uleb128()? as i64,
                    dw::DW_CFA_def_cfa_sf => self.row.cfa_offset = signed(program)?,
                    _ => {}
                }
            }
            dw::DW_CFA_GNU_args_size => self.row.arguments_size = program.read_uleb128()?,
            dw::DW_CFA_AARCH64_negate_ra_state => self.row.is_return_address_signed ^= true,
            dw::DW_CFA_remember_state => {
                let row = self.current();
                self.remembered.push(row);
            }
            dw::DW_CFA_restore_state => {
                // Unwinders keep the size of pushed arguments outside the remembered state.
                let arguments_size = self.row.arguments_size;
                self.row = Row { arguments_size, ..self.remembered.pop().context("no remembered state")? };
                self.rules = self.table.rule_sets[self.row.rules as usize].clone();
                self.are_rules_stored = true;
            }
            operation => {
                let register = program.read_uleb128()?;
                let rule = match operation {
                    dw::DW_CFA_restore_extended => rule_of(&self.initial, register),
                    dw::DW_CFA_undefined => Some(Rule::Undefined),
                    dw::DW_CFA_same_value => Some(Rule::SameValue),
                    dw::DW_CFA_register => Some(Rule::Register(program.read_uleb128()?)),
                    dw::DW_CFA_offset_extended => Some(Rule::Offset(unsigned(program)?)),
                    dw::DW_CFA_offset_extended_sf => Some(Rule::Offset(signed(program)?)),
                    dw::DW_CFA_val_offset => Some(Rule::ValueOffset(unsigned(program)?)),
                    dw::DW_CFA_val_offset_sf => Some(Rule::ValueOffset(signed(program)?)),
                    dw::DW_CFA_expression => Some(Rule::Expression(block(program)?)),
                    dw::DW_CFA_val_expression => Some(Rule::ValueExpression(block(program)?)),
                    _ => bail!("unsupported unwind instruction {byte:#x}"),
                };
                self.set(register, rule)?;
            }
        }
        Ok(0)
    }
}

/// Appends an advance by `distance` bytes.
pub fn push_advance(out: &mut Vec<u8>, cie: &Cie, distance: u32) {
    let units = (u64::from(distance) / cie.code_factor) as u32;
    let (operation, size) = match units {
        0 => return,
        1..0x40 => (dw::DW_CFA_advance_loc.0 | units as u8, 0),
        0x40..0x100 => (dw::DW_CFA_advance_loc1.0, 1),
        0x100..0x1_0000 => (dw::DW_CFA_advance_loc2.0, 2),
        _ => (dw::DW_CFA_advance_loc4.0, 4),
    };
    out.push(operation);
    out.extend_from_slice(&units.to_le_bytes()[..size]);
}

fn push_operation(out: &mut Vec<u8>, operation: dw::DwCfa, operand: u64) {
    out.push(operation.0);
    push_uleb(out, operand);
}

fn push_block(out: &mut Vec<u8>, block: &[u8]) {
    push_uleb(out, block.len() as u64);
    out.extend_from_slice(block);
}

fn factored(cie: &Cie, offset: i64) -> Result<i64> {
    ensure!(offset.checked_rem(cie.data_factor) == Some(0), "an offset is no multiple of the data alignment");
    Ok(offset / cie.data_factor)
}

fn push_cfa_difference(out: &mut Vec<u8>, cie: &Cie, from: &Row, to: &Row) -> Result<()> {
    if let Some(expression) = to.cfa_expression {
        if from.cfa_expression != to.cfa_expression {
            out.push(dw::DW_CFA_def_cfa_expression.0);
            push_block(out, expression);
        }
        return Ok(());
    }
    let keeps_register = from.cfa_expression.is_none() && from.cfa_register == to.cfa_register;
    if keeps_register && from.cfa_offset == to.cfa_offset {
        return Ok(());
    }
    match u64::try_from(to.cfa_offset) {
        Ok(offset) if keeps_register => push_operation(out, dw::DW_CFA_def_cfa_offset, offset),
        Ok(offset) => {
            push_operation(out, dw::DW_CFA_def_cfa, to.cfa_register);
            push_uleb(out, offset);
        }
        Err(_) => {
            push_operation(out, dw::DW_CFA_def_cfa_sf, to.cfa_register);
            push_sleb(out, factored(cie, to.cfa_offset)?);
        }
    }
    Ok(())
}

/// Appends the instruction that gives `register` this rule; `None` restores the CIE's.
fn push_rule(out: &mut Vec<u8>, cie: &Cie, register: u64, rule: Option<Rule>) -> Result<()> {
    let is_short = register < 0x40;
    match rule {
        None if is_short => out.push(dw::DW_CFA_restore.0 | register as u8),
        None => push_operation(out, dw::DW_CFA_restore_extended, register),
        Some(Rule::Undefined) => push_operation(out, dw::DW_CFA_undefined, register),
        Some(Rule::SameValue) => push_operation(out, dw::DW_CFA_same_value, register),
        Some(Rule::Offset(offset)) => match factored(cie, offset)? {
            units if is_short && units >= 0 => {
                push_operation(out, dw::DwCfa(dw::DW_CFA_offset.0 | register as u8), units as u64);
            }
            units => {
                push_operation(out, dw::DW_CFA_offset_extended_sf, register);
                push_sleb(out, units);
            }
        },
        Some(Rule::ValueOffset(offset)) => {
            push_operation(out, dw::DW_CFA_val_offset_sf, register);
            push_sleb(out, factored(cie, offset)?);
        }
        Some(Rule::Register(other)) => {
            push_operation(out, dw::DW_CFA_register, register);
            push_uleb(out, other);
        }
        Some(Rule::Expression(expression)) => {
            push_operation(out, dw::DW_CFA_expression, register);
            push_block(out, expression);
        }
        Some(Rule::ValueExpression(expression)) => {
            push_operation(out, dw::DW_CFA_val_expression, register);
            push_block(out, expression);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_instructions(random: &mut fastrand::Rng, rows: usize) -> Vec<u8> {
        let mut out = Vec::new();
        let mut remembered = 0;
        for _ in 0..rows {
            for _ in 0..random.usize(..4) {
                let (register, number) = (random.u8(..20), random.u8(..0x80));
                match random.u8(..10) {
                    0 => out.extend([dw::DW_CFA_def_cfa.0, register, number]),
                    1 => out.extend([dw::DW_CFA_def_cfa_sf.0, register, number]),
                    2 => out.extend([dw::DW_CFA_offset.0 | register, number]),
                    3 => out.extend([dw::DW_CFA_offset_extended_sf.0, register, number]),
                    4 => out.push(dw::DW_CFA_restore.0 | register),
                    5 => out.extend([dw::DW_CFA_register.0, register, number]),
                    6 => out.extend([dw::DW_CFA_expression.0, register, 1, number]),
                    7 => out.extend([dw::DW_CFA_GNU_args_size.0, number]),
                    8 if remembered > 0 => {
                        out.push(dw::DW_CFA_restore_state.0);
                        remembered -= 1;
                    }
                    _ => {
                        out.push(dw::DW_CFA_remember_state.0);
                        remembered += 1;
                    }
                }
            }
            out.push(dw::DW_CFA_advance_loc.0 | 1);
        }
        out
    }

    #[test]
    fn differences_rebuild_rows_in_any_order() {
        const ROWS: usize = 12;
        let code = OldAddr::ZERO.span(ROWS as u64);
        let cie = Cie { code_factor: 1, data_factor: -8, instructions: b"\x0c\x07\x08\x90\x01", ..Cie::default() };
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..500 {
            let instructions = random_instructions(&mut random, ROWS);
            let mut old = Rows::default();
            let initial = old.add(&cie, &Fde::of_code(code.clone(), &instructions), code.end).unwrap();
            let mut wanted: Vec<_> = old.rows.iter().map(|row| row.1).collect();
            random.shuffle(&mut wanted);
            let mut written = Vec::new();
            for (from, to) in [&initial].into_iter().chain(&wanted).zip(&wanted) {
                old.push_difference(&mut written, &cie, &initial, from, to).unwrap();
                push_advance(&mut written, &cie, 1);
            }
            let mut new = Rows::default();
            new.add(&cie, &Fde::of_code(code.clone(), &written), code.end).unwrap();
            assert_eq!(new.rows.len(), ROWS);
            for ((_, found), wanted) in new.rows.iter().zip(&wanted) {
                assert_eq!(Row { rules: 0, ..*found }, Row { rules: 0, ..*wanted });
                assert_eq!(new.rules(found), old.rules(wanted));
            }
        }
    }
}
