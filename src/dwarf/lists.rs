//! Lists of address ranges and of variable locations, in the encodings of DWARF 5, of older versions, and of
//! split DWARF 4.

use std::ops::Range;

use anyhow::Result;
use gimli::constants as dw;
use gimli::{DieReference, LittleEndian, Operation, RawLocListEntry, RawRngListEntry};

use super::changes::{Changes, Site, Target};
use super::copies::Ranges;
use super::unit::{Attribute, Attributes, Id, Unit, is_address, is_discarded};
use crate::unwind::encoding::{bytes, push_uleb};

/// Stands for the code of a location that holds wherever no other does.
pub const EVERYWHERE: Range<u64> = 0..u64::MAX;

#[derive(Clone, Debug)]
pub struct Location<'a> {
    pub code: Range<u64>,
    pub expression: &'a [u8],
}

fn relative(base: u64, start: u64, end: u64) -> Range<u64> {
    if base >= u64::MAX - 1 { 0..0 } else { base.wrapping_add(start)..base.wrapping_add(end) }
}

impl<'u> Unit<'u> {
    pub fn range_section(&self) -> Id {
        if self.version() < 5 { Id::Ranges } else { Id::RngLists }
    }

    pub fn location_section(&self) -> Id {
        if self.version() < 5 { Id::Loc } else { Id::LocLists }
    }

    fn list_offset(&self, id: Id, attribute: &Attribute) -> Result<usize> {
        let offset = match attribute.spec.form {
            dw::DW_FORM_rnglistx | dw::DW_FORM_loclistx => self.table_entry(id, attribute.value)?,
            _ if id == Id::Ranges => attribute.value,
            _ => return Ok(attribute.value as usize),
        };
        Ok(offset.wrapping_add(self.bases.tables[id]) as usize)
    }

    /// The code of an entry, in the order given; `None` if it is not the kind that has any.
    pub fn ranges(&self, attributes: &Attributes) -> Result<Option<Ranges>> {
        let mut ranges = Ranges::new();
        if let Some(list) = attributes.get(dw::DW_AT_ranges) {
            self.read_ranges(list, &mut ranges)?;
        } else if let Some((low, high)) = attributes.get(dw::DW_AT_low_pc).zip(attributes.get(dw::DW_AT_high_pc)) {
            let start = self.address(low)?;
            ranges.push(
                start..if is_address(high.spec.form) { self.address(high)? } else { start.wrapping_add(high.value) },
            );
        } else {
            return Ok(None);
        }
        ranges.retain(|range| !Range::is_empty(range) && !is_discarded(range.start));
        Ok(Some(ranges))
    }

    fn read_ranges(&self, list: &Attribute, ranges: &mut Ranges) -> Result<()> {
        let (id, mut base) = (self.range_section(), self.bases.address);
        let lists = gimli::RangeLists::new(
            gimli::DebugRanges::new(self.sections[id], LittleEndian),
            gimli::DebugRngLists::new(self.sections[id], LittleEndian),
        );
        let address = |index: gimli::DebugAddrIndex| self.table_entry(Id::Addr, index.0 as u64);
        let mut entries =
            lists.raw_ranges(gimli::RangeListsOffset(self.list_offset(id, list)?), self.header.encoding)?;
        while let Some(entry) = entries.next()? {
            match entry {
                RawRngListEntry::BaseAddress { addr } => base = addr,
                RawRngListEntry::BaseAddressx { addr } => base = address(addr)?,
                RawRngListEntry::AddressOrOffsetPair { begin, end } | RawRngListEntry::OffsetPair { begin, end } => {
                    ranges.push(relative(base, begin, end));
                }
                RawRngListEntry::StartxEndx { begin, end } => ranges.push(address(begin)?..address(end)?),
                RawRngListEntry::StartxLength { begin, length } => ranges.push(relative(address(begin)?, 0, length)),
                RawRngListEntry::StartEnd { begin, end } => ranges.push(begin..end),
                RawRngListEntry::StartLength { begin, length } => ranges.push(relative(begin, 0, length)),
            }
        }
        Ok(())
    }

    pub fn for_each_location(&self, list: &Attribute, mut visit: impl FnMut(Location<'u>)) -> Result<()> {
        let (id, mut base) = (self.location_section(), self.bases.address);
        let lists = gimli::LocationLists::new(
            gimli::DebugLoc::new(self.sections[id], LittleEndian),
            gimli::DebugLocLists::new(self.sections[id], LittleEndian),
        );
        let address = |index: gimli::DebugAddrIndex| self.table_entry(Id::Addr, index.0 as u64);
        let (offset, encoding) = (gimli::LocationListsOffset(self.list_offset(id, list)?), self.header.encoding);
        let mut entries = if self.is_split {
            lists.raw_locations_dwo(offset, encoding)
        } else {
            lists.raw_locations(offset, encoding)
        }?;
        while let Some(entry) = entries.next()? {
            let (code, data) = match entry {
                RawLocListEntry::BaseAddress { addr } => {
                    base = addr;
                    continue;
                }
                RawLocListEntry::BaseAddressx { addr } => {
                    base = address(addr)?;
                    continue;
                }
                RawLocListEntry::AddressOrOffsetPair { begin, end, data }
                | RawLocListEntry::OffsetPair { begin, end, data } => (relative(base, begin, end), data),
                RawLocListEntry::StartxEndx { begin, end, data } => (address(begin)?..address(end)?, data),
                RawLocListEntry::StartxLength { begin, length, data } => (relative(address(begin)?, 0, length), data),
                RawLocListEntry::StartEnd { begin, end, data } => (begin..end, data),
                RawLocListEntry::StartLength { begin, length, data } => (relative(begin, 0, length), data),
                RawLocListEntry::DefaultLocation { data } => (EVERYWHERE, data),
            };
            visit(Location { code, expression: data.0.slice() });
        }
        Ok(())
    }

    /// Finds the operands that are offsets into `.debug_info`: their position, width and value.
    pub fn for_each_reference(&self, expression: &[u8], mut visit: impl FnMut(usize, u8, u64)) {
        const OPCODES: [dw::DwOp; 4] = [
            dw::DW_OP_implicit_pointer,
            dw::DW_OP_GNU_implicit_pointer,
            dw::DW_OP_call_ref,
            dw::DW_OP_GNU_variable_value,
        ];
        if expression.len() < 5 || !expression.iter().any(|&byte| OPCODES.contains(&dw::DwOp(byte))) {
            return;
        }
        let mut rest = bytes(expression);
        loop {
            let operand = expression.len() - rest.len() + 1;
            match Operation::parse(&mut rest, self.header.encoding) {
                Ok(Operation::ImplicitPointer { value, .. }) => {
                    visit(operand, self.header.reference_size(), value.0 as u64)
                }
                Ok(
                    Operation::VariableValue { offset }
                    | Operation::Call { offset: DieReference::DebugInfoRef(offset) },
                ) => {
                    visit(operand, self.offset_size(), offset.0 as u64);
                }
                Ok(_) => {}
                Err(_) => return,
            }
        }
    }

    /// Whether an expression may depend on the function having a frame and a call of its own.
    pub fn needs_frame(&self, expression: &[u8]) -> bool {
        const STACK_POINTERS: [gimli::Register; 2] = [gimli::X86_64::RSP, gimli::AArch64::SP];
        let mut rest = bytes(expression);
        std::iter::from_fn(|| (!rest.is_empty()).then(|| Operation::parse(&mut rest, self.header.encoding))).any(
            |operation| match operation {
                Ok(Operation::Register { register } | Operation::RegisterOffset { register, .. }) => {
                    STACK_POINTERS.contains(&register)
                }
                Ok(
                    Operation::FrameOffset { .. }
                    | Operation::CallFrameCFA
                    | Operation::Call { .. }
                    | Operation::EntryValue { .. }
                    | Operation::ParameterRef { .. }
                    | Operation::ImplicitPointer { .. }
                    | Operation::VariableValue { .. },
                )
                | Err(_) => true,
                Ok(_) => false,
            },
        )
    }

    /// Whether added lists form a contribution of their own. Those of a split unit extend its only one.
    pub fn adds_header(&self, id: Id) -> bool {
        matches!(id, Id::RngLists | Id::LocLists) && !self.is_split
    }

    fn start_list(&self, id: Id, changes: &mut Changes) -> u64 {
        if changes.added[id].is_empty() && self.adds_header(id) {
            changes.added[id] = self.header.extent.list_header(0, 0);
        }
        changes.added[id].len() as u64
    }

    /// Returns the list's offset among the added bytes.
    pub fn add_ranges(&self, ranges: &[Range<u64>], changes: &mut Changes) -> u64 {
        let id = self.range_section();
        let (offset, out) = (self.start_list(id, changes), &mut changes.added[id]);
        let mut writer = ListWriter::new(self, ranges.iter().map(|range| range.start), out);
        for range in ranges {
            writer.bounds(range, [dw::DW_RLE_base_address.0, dw::DW_RLE_start_length.0], out);
        }
        writer.finish(out);
        offset
    }

    /// Returns the list's offset among the added bytes.
    pub fn add_locations(&self, locations: &[Location], changes: &mut Changes) -> u64 {
        let id = self.location_section();
        let offset = self.start_list(id, changes);
        let mut out = std::mem::take(&mut changes.added[id]);
        let is_indexed = self.is_split && self.version() < 5;
        let starts = locations.iter().map(|location| location.code.start).filter(|_| !is_indexed);
        let mut writer = ListWriter::new(self, starts, &mut out);
        for Location { code, expression } in locations {
            if is_indexed {
                let slot = (changes.added[Id::Addr].len() as u64).wrapping_sub(self.bases.tables[Id::Addr]);
                changes.added[Id::Addr].extend(code.start.to_le_bytes());
                changes.link(Site::Added(id, out.len() + 1), 4, Target::AddressIndex(slot));
                out.extend([dw::DW_LLE_startx_length.0, 0, 0, 0, 0]);
                out.extend((code.end.wrapping_sub(code.start) as u32).to_le_bytes());
            } else if *code == EVERYWHERE && self.version() == 5 {
                out.push(dw::DW_LLE_default_location.0);
            } else {
                writer.bounds(code, [dw::DW_LLE_base_address.0, dw::DW_LLE_start_length.0], &mut out);
            }
            if self.version() == 5 {
                push_uleb(&mut out, expression.len() as u64);
            } else {
                out.extend((expression.len() as u16).to_le_bytes());
            }
            self.for_each_reference(expression, |at, width, entry| {
                changes.link(Site::Added(id, out.len() + at), width, Target::Copy(entry));
            });
            out.extend(*expression);
        }
        if is_indexed {
            out.push(dw::DW_LLE_end_of_list.0);
        } else {
            writer.finish(&mut out);
        }
        changes.added[id] = out;
        offset
    }
}

/// Writes what range and location lists have in common.
struct ListWriter {
    is_version_5: bool,
    /// Whether each range has its full address.
    is_absolute: bool,
    base: Option<u64>,
}

impl ListWriter {
    /// In DWARF 5, a range further than this from the base gets a new base.
    const NEAR: u64 = 1 << 21;

    fn new(unit: &Unit, starts: impl Iterator<Item = u64> + Clone, out: &mut Vec<u8>) -> Self {
        let is_version_5 = unit.version() == 5;
        let mut base = (!is_version_5).then_some(unit.bases.address);
        if !is_version_5 && starts.clone().any(|start| start < unit.bases.address) {
            out.extend([u64::MAX, 0].map(u64::to_le_bytes).as_flattened());
            base = Some(0);
        }
        // gdb 13 ignores the base address in a split unit's locations.
        Self { is_version_5, is_absolute: unit.is_split || starts.count() == 1, base }
    }

    fn bounds(&mut self, code: &Range<u64>, [set_base, start_length]: [u8; 2], out: &mut Vec<u8>) {
        if !self.is_version_5 {
            let offsets = [code.start, code.end].map(|address| address.wrapping_sub(self.base.unwrap_or(0)));
            return out.extend(offsets.map(u64::to_le_bytes).as_flattened());
        }
        if self.is_absolute || self.base.is_none_or(|base| code.start.wrapping_sub(base) >= Self::NEAR) {
            out.push(if self.is_absolute { start_length } else { set_base });
            out.extend(code.start.to_le_bytes());
            self.base = Some(code.start);
        }
        let base = self.base.unwrap_or(0);
        if !self.is_absolute {
            out.push(dw::DW_RLE_offset_pair.0);
            push_uleb(out, code.start.wrapping_sub(base));
        }
        push_uleb(out, code.end.wrapping_sub(base));
    }

    fn finish(self, out: &mut Vec<u8>) {
        out.resize(out.len() + if self.is_version_5 { 1 } else { 16 }, 0);
    }
}
