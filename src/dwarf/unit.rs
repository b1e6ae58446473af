//! A unit, and what its attributes mean: addresses, strings, lists and expressions.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use gimli::{DieReference, Encoding, Expression, LocationLists, Operation, Reader, UnitType};
use gimli::{RawLocListEntry as Raw, constants as dw};
use smallvec::SmallVec;

use super::entries::{Abbreviations, Attribute, Die, DieReader, takes_locations};
use super::sections::{Contribution, DebugSections, PerSection, Sect, bytes_at};
use crate::address::{Addr, Bytes, Old, OldAddr, Space, bytes};
use crate::arch::Abi;

pub type CodeRanges<S> = SmallVec<[Range<Addr<S>>; 2]>;

/// Stands for the code of a location that holds wherever no other does.
pub fn everywhere<S: Space>() -> Range<Addr<S>> {
    Addr::ZERO..Addr::MAX
}

/// Linkers leave such addresses where they have dropped the code.
pub fn is_tombstone(address: OldAddr) -> bool {
    matches!(address.get(), 0 | 1) || address >= OldAddr::MAX - 1
}

pub struct DebugUnit<'u> {
    pub sections: &'u DebugSections<'u>,
    pub section: Sect,
    pub extent: Contribution,
    pub encoding: Encoding,
    pub abbreviations: &'u Abbreviations<'u>,
    pub root: Die,
    /// The id that joins the two halves of a split unit, and where it is stored.
    pub dwo_id: Option<(u64, usize)>,
    /// Whether the unit lies in a `.dwo` or `.dwp` file.
    pub is_split: bool,
    /// The address that lists count from.
    pub base: OldAddr,
    /// Where the unit's tables start in `.debug_addr`, `.debug_str_offsets` and the sections of lists.
    pub tables: PerSection<usize>,
}

impl<'u> DebugUnit<'u> {
    /// Reads the unit at `start` of a section. `abbreviations` may be those of the unit before.
    pub fn read<'a: 'u>(
        sections: &'u DebugSections<'a>,
        section: Sect,
        start: usize,
        abbreviations: &'u mut Abbreviations<'a>,
    ) -> Result<Self> {
        let (extent, data) = (Contribution::read(sections[section], start)?.0, bytes_at(sections[section], start)?);
        let header = match section {
            Sect::Types => gimli::DebugTypes::from(data).units().next()?,
            _ => gimli::DebugInfo::from(data).units().next()?,
        };
        let header = header.context("it is empty")?;
        ensure!(header.address_size() == 8, "its addresses have {} bytes", header.address_size());
        abbreviations.load(sections[Sect::Abbrev], &header).context("bad abbreviations")?;
        let rest = data.range(header.header_size()..extent.size());
        let root = DieReader { rest, end: extent.end, abbreviations }.read()?.context("it has no entries")?;
        let dwo_id = match header.type_() {
            UnitType::Skeleton(id) | UnitType::SplitCompilation(id) => Some((id.0, root.extent.start - 8)),
            _ => root.get(dw::DW_AT_GNU_dwo_id).map(|id| (id.value, id.field.start)),
        };
        let table = |names: &[_]| root.any_of(names).map_or(0, Attribute::offset);
        let (mut tables, encoding, base) = (PerSection::default(), header.encoding(), OldAddr::ZERO);
        tables[Sect::Addr] = table(&[dw::DW_AT_addr_base, dw::DW_AT_GNU_addr_base]);
        tables[Sect::StrOffsets] = table(&[dw::DW_AT_str_offsets_base]);
        tables[Sect::Rnglists] = table(&[dw::DW_AT_rnglists_base]);
        tables[Sect::Loclists] = table(&[dw::DW_AT_loclists_base]);
        let unit =
            Self { sections, section, extent, encoding, abbreviations, root, dwo_id, is_split: false, base, tables };
        Ok(Self { base: unit.root.get(dw::DW_AT_low_pc).map_or(Ok(base), |low| unit.address(low))?, ..unit })
    }

    pub fn version(&self) -> u16 {
        self.encoding.version
    }

    pub fn bytes(&self, range: &Range<usize>) -> &'u [u8] {
        &self.sections[self.section][range.clone()]
    }

    pub fn entries_from(&self, offset: usize) -> DieReader<'u> {
        let end = self.extent.end;
        DieReader { rest: bytes(self.bytes(&(offset..end))), end, abbreviations: self.abbreviations }
    }

    pub fn entry_at(&self, offset: usize) -> Result<Die> {
        self.entries_from(offset).read()?.context("an entry is missing")
    }

    /// Where the unit's table of offsets in a section has the one with this index.
    pub fn table_slot(&self, id: Sect, index: usize) -> usize {
        self.tables[id].saturating_add(index.saturating_mul(self.extent.offset_size))
    }

    fn table_entry(&self, id: Sect, index: usize) -> Result<usize> {
        Ok(bytes_at(self.sections[id], self.table_slot(id, index))?.read_offset(self.encoding.format)?)
    }

    fn section<S: From<Bytes<'u>>>(&self, id: Sect) -> S {
        bytes(self.sections[id]).into()
    }

    fn indexed_address(&self, index: gimli::DebugAddrIndex) -> Result<OldAddr> {
        let table: gimli::DebugAddr<_> = self.section(Sect::Addr);
        Ok(OldAddr::new(table.get_address(8, gimli::DebugAddrBase(self.tables[Sect::Addr]), index)?))
    }

    pub fn address(&self, attribute: &Attribute) -> Result<OldAddr> {
        match attribute.form {
            dw::DW_FORM_addr => Ok(OldAddr::new(attribute.value)),
            _ if attribute.is_address() => self.indexed_address(gimli::DebugAddrIndex(attribute.offset())),
            form => bail!("an address has the form {form}"),
        }
    }

    /// The first of these attributes that the root has, as a string.
    pub fn root_string(&self, names: &[dw::DwAt]) -> Option<&'u [u8]> {
        self.string(self.root.any_of(names)?).map(|(text, _)| text)
    }

    /// A string, and its offset if it lies in `.debug_str`.
    pub fn string(&self, attribute: &Attribute) -> Option<(&'u [u8], Option<usize>)> {
        let (id, offset) = match attribute.form {
            dw::DW_FORM_string => (self.section, attribute.field.start),
            dw::DW_FORM_strp => (Sect::Str, attribute.offset()),
            dw::DW_FORM_line_strp => (Sect::LineStr, attribute.offset()),
            _ if attribute.is_string_index() => {
                (Sect::Str, self.table_entry(Sect::StrOffsets, attribute.offset()).ok()?)
            }
            _ => return None,
        };
        let text = bytes_at(self.sections[id], offset).ok()?.read_null_terminated_slice().ok()?.slice();
        Some((text, (id == Sect::Str).then_some(offset)))
    }

    /// The offset in this section of the entry that an attribute refers to.
    pub fn referent(&self, attribute: &Attribute) -> Option<usize> {
        match attribute.form {
            dw::DW_FORM_ref_addr => Some(attribute.offset()),
            form if (dw::DW_FORM_ref1..=dw::DW_FORM_ref_udata).contains(&form) => {
                self.extent.start.checked_add(attribute.offset())
            }
            _ => None,
        }
    }

    pub fn range_section(&self) -> Sect {
        if self.version() < 5 { Sect::Ranges } else { Sect::Rnglists }
    }

    pub fn location_section(&self) -> Sect {
        if self.version() < 5 { Sect::Loc } else { Sect::Loclists }
    }

    fn list_offset(&self, id: Sect, list: &Attribute) -> Result<usize> {
        let offset = match list.form {
            dw::DW_FORM_rnglistx | dw::DW_FORM_loclistx => self.table_entry(id, list.offset())?,
            _ if id == Sect::Ranges => list.offset(),
            _ => return Ok(list.offset()),
        };
        Ok(offset.wrapping_add(self.tables[id]))
    }

    /// The code of an entry, in the order given; `None` if it is not the kind that has any.
    pub fn ranges(&self, entry: &Die) -> Result<Option<CodeRanges<Old>>> {
        let mut ranges = CodeRanges::new();
        if let Some(list) = entry.get(dw::DW_AT_ranges) {
            let (id, addresses) = (self.range_section(), gimli::DebugAddrBase(self.tables[Sect::Addr]));
            let offset = gimli::RangeListsOffset(self.list_offset(id, list)?);
            let lists = gimli::RangeLists::new(self.section(id), self.section(id));
            for range in lists.ranges(offset, self.encoding, self.base.get(), &self.section(Sect::Addr), addresses)? {
                ranges.push(range.map(|range| OldAddr::new(range.begin)..OldAddr::new(range.end))?);
            }
        } else if let Some((low, high)) = entry.get(dw::DW_AT_low_pc).zip(entry.get(dw::DW_AT_high_pc)) {
            let start = self.address(low)?;
            ranges.push(start..if high.is_address() { self.address(high)? } else { start.offset(high.value as i64) });
        } else {
            return Ok(None);
        }
        ranges.retain(|range| !Range::is_empty(range) && !is_tombstone(range.start));
        Ok(Some(ranges))
    }

    pub fn is_location_list(&self, attribute: &Attribute) -> bool {
        takes_locations(attribute.name)
            && match attribute.form {
                dw::DW_FORM_sec_offset | dw::DW_FORM_loclistx => true,
                dw::DW_FORM_data4 | dw::DW_FORM_data8 => self.version() < 4,
                _ => false,
            }
    }

    /// Visits the code and the expression of each entry, also of one with an empty range, which gimli would leave out.
    pub fn for_each_location(&self, list: &Attribute, mut visit: impl FnMut(Range<OldAddr>, &'u [u8])) -> Result<()> {
        let (id, mut base) = (self.location_section(), self.base);
        let (lists, offset) = (LocationLists::new(self.section(id), self.section(id)), self.list_offset(id, list)?);
        let read = if self.is_split { LocationLists::raw_locations_dwo } else { LocationLists::raw_locations };
        let (at, indexed) = (OldAddr::new, |index| self.indexed_address(index));
        let relative = |base: OldAddr, start: u64, end: u64| {
            if base < OldAddr::MAX - 1 { base.offset(start as i64)..base.offset(end as i64) } else { at(0)..at(0) }
        };
        let mut found = |code, Expression(data): Expression<Bytes<'u>>| visit(code, data.slice());
        for entry in read(&lists, gimli::LocationListsOffset(offset), self.encoding)? {
            match entry? {
                Raw::BaseAddress { addr } => base = at(addr),
                Raw::BaseAddressx { addr } => base = indexed(addr)?,
                Raw::AddressOrOffsetPair { begin, end, data } => found(relative(base, begin, end), data),
                Raw::OffsetPair { begin, end, data } => found(relative(base, begin, end), data),
                Raw::StartxEndx { begin, end, data } => found(indexed(begin)?..indexed(end)?, data),
                Raw::StartxLength { begin, length, data } => found(relative(indexed(begin)?, 0, length), data),
                Raw::StartEnd { begin, end, data } => found(at(begin)..at(end), data),
                Raw::StartLength { begin, length, data } => found(relative(at(begin), 0, length), data),
                Raw::DefaultLocation { data } => found(everywhere(), data),
            }
        }
        Ok(())
    }

    /// The value of an attribute, if that is an expression. It ends where the attribute does.
    pub fn expression(&self, attribute: &Attribute) -> Option<&'u [u8]> {
        let is_expression = match attribute.form {
            dw::DW_FORM_exprloc => true,
            dw::DW_FORM_block | dw::DW_FORM_block1 | dw::DW_FORM_block2 | dw::DW_FORM_block4 => {
                self.version() < 4 && !matches!(attribute.name, dw::DW_AT_const_value | dw::DW_AT_discr_list)
            }
            _ => false,
        };
        is_expression.then(|| self.bytes(&(attribute.field.end - attribute.offset()..attribute.field.end)))
    }

    /// Finds the operands that are offsets into `.debug_info`: their position, width and value.
    pub fn for_each_reference(&self, expression: &[u8], mut visit: impl FnMut(usize, usize, usize)) {
        const OPCODES: [dw::DwOp; 4] = [
            dw::DW_OP_implicit_pointer,
            dw::DW_OP_GNU_implicit_pointer,
            dw::DW_OP_call_ref,
            dw::DW_OP_GNU_variable_value,
        ];
        if expression.len() < 5 || !expression.iter().any(|&byte| OPCODES.contains(&dw::DwOp(byte))) {
            return;
        }
        let (mut rest, width) = (bytes(expression), self.extent.offset_size);
        while let (left, Ok(operation)) = (rest.len(), Operation::parse(&mut rest, self.encoding)) {
            let operand = expression.len() - left + 1;
            match operation {
                Operation::ImplicitPointer { value, .. } if self.version() == 2 => visit(operand, 8, value.0),
                Operation::ImplicitPointer { value: offset, .. }
                | Operation::VariableValue { offset }
                | Operation::Call { offset: DieReference::DebugInfoRef(offset) } => visit(operand, width, offset.0),
                _ => {}
            }
        }
    }

    /// Where a variable is, if that is one fixed address.
    pub fn variable_address(&self, variable: &Die) -> Option<OldAddr> {
        let mut rest = bytes(self.expression(variable.get(dw::DW_AT_location)?)?);
        match Operation::parse(&mut rest, self.encoding).ok().filter(|_| rest.is_empty())? {
            Operation::Address { address } => Some(OldAddr::new(address)),
            Operation::AddressIndex { index } => self.indexed_address(index).ok(),
            _ => None,
        }
    }

    /// Whether an expression may refer to the unit's own types or table of addresses.
    pub fn needs_unit(&self, expression: &[u8]) -> bool {
        Expression(bytes(expression)).operations(self.encoding).any(|operation| match operation {
            Ok(Operation::AddressIndex { .. } | Operation::ConstantIndex { .. }) => true,
            Ok(Operation::TypedLiteral { base_type, .. } | Operation::Deref { base_type, .. })
            | Ok(Operation::Convert { base_type } | Operation::Reinterpret { base_type })
            | Ok(Operation::RegisterOffset { base_type, .. }) => base_type.0 != 0,
            other => other.is_err(),
        })
    }

    /// Whether an expression may depend on the function having a frame and a call of its own.
    pub fn needs_frame(&self, expression: &[u8], abi: &Abi) -> bool {
        Expression(bytes(expression)).operations(self.encoding).any(|operation| match operation {
            Ok(Operation::Register { register } | Operation::RegisterOffset { register, .. }) => {
                u64::from(register.0) == abi.stack_pointer
            }
            Ok(Operation::FrameOffset { .. } | Operation::CallFrameCFA) => true,
            Ok(Operation::EntryValue { .. } | Operation::ParameterRef { .. }) => true,
            // What another entry says is not looked into.
            Ok(Operation::Call { .. } | Operation::ImplicitPointer { .. } | Operation::VariableValue { .. }) => true,
            other => other.is_err(),
        })
    }
}

#[cfg(test)]
mod tests {
    use object::elf::{EM_AARCH64, EM_X86_64};

    use super::*;

    #[test]
    fn only_the_stack_pointer_of_its_own_machine_ties_a_register_location_to_the_frame() {
        let (mut sections, mut abbreviations) = (DebugSections::default(), Abbreviations::default());
        sections[Sect::Info] = &[8, 0, 0, 0, 4, 0, 0, 0, 0, 0, 8, 1];
        sections[Sect::Abbrev] = &[1, dw::DW_TAG_compile_unit.0 as u8, 0, 0, 0, 0];
        let unit = DebugUnit::read(&sections, Sect::Info, 0, &mut abbreviations).unwrap();
        for (machine, stack_pointer) in [(EM_X86_64, gimli::X86_64::RSP), (EM_AARCH64, gimli::AArch64::SP)] {
            let abi = crate::arch::for_machine(machine).unwrap().abi();
            for register in 0..32 {
                for expression in [&[dw::DW_OP_reg0.0 + register][..], &[dw::DW_OP_breg0.0 + register, 8]] {
                    assert_eq!(unit.needs_frame(expression, abi), u16::from(register) == stack_pointer.0);
                }
            }
        }
    }
}
