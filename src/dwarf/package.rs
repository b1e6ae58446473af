//! The index of a package (`.dwp`): for each unit, which stretch of each section is its own.

use std::ops::Range;

use anyhow::{Result, ensure};
use gimli::Reader;
use rustc_hash::FxHashMap;

use super::sections::Sect;
use super::splice::OffsetShifts;
use crate::address::bytes;

pub struct PackageIndex<'a> {
    version: u32,
    /// The hash table, which stays as it is.
    slots: &'a [u8],
    rows: FxHashMap<u64, usize>,
    row_count: usize,
    /// The number that stands for a section, and a stretch for each row.
    columns: Vec<(u32, Vec<Range<usize>>)>,
}

impl<'a> PackageIndex<'a> {
    pub fn read(section: &'a [u8]) -> Result<Self> {
        let mut rest = bytes(section);
        let mut number = || rest.read_u32().map(|number| number as usize);
        let (version, column_count, row_count, slot_count) = (number()? as u32, number()?, number()?, number()?);
        ensure!(matches!(version, 2 | 5) && (1..=16).contains(&column_count), "the index is of an unknown kind");
        let slots = rest.split(slot_count * 12)?.slice();
        let (ids, numbers) = slots.split_at(slot_count * 8);
        let ids = ids.as_chunks().0.iter().map(|&id| u64::from_le_bytes(id));
        let rows = ids.zip(words(numbers)).filter(|slot| (1..=row_count).contains(&slot.1));
        let kinds = words(rest.split(column_count * 4)?.slice());
        let mut table = || rest.split(row_count * column_count * 4).map(|table| words(table.slice()));
        let (offsets, sizes) = (table()?, table()?);
        let column = |index: usize| {
            let cells = offsets.clone().zip(sizes.clone()).skip(index).step_by(column_count);
            cells.map(|(offset, size)| offset..offset + size).collect()
        };
        let columns = kinds.enumerate().map(|(index, kind)| (kind as u32, column(index))).collect();
        Ok(Self { version, slots, rows: rows.map(|(id, row)| (id, row - 1)).collect(), row_count, columns })
    }

    pub fn row(&self, id: u64) -> Option<usize> {
        self.rows.get(&id).copied()
    }

    fn kind(&self, id: Sect) -> Option<u32> {
        match (id, self.version) {
            (Sect::Info, _) => Some(gimli::DW_SECT_INFO.0),
            (Sect::Abbrev, _) => Some(gimli::DW_SECT_ABBREV.0),
            (Sect::Loc, 2) | (Sect::Loclists, 5) => Some(gimli::DW_SECT_LOCLISTS.0),
            (Sect::StrOffsets, _) => Some(gimli::DW_SECT_STR_OFFSETS.0),
            (Sect::Rnglists, 5) => Some(gimli::DW_SECT_RNGLISTS.0),
            _ => None,
        }
    }

    pub fn stretch(&self, row: usize, id: Sect) -> Range<usize> {
        let column = self.columns.iter().find(|column| Some(column.0) == self.kind(id));
        column.map_or(0..0, |column| column.1[row].clone())
    }

    pub fn set(&mut self, row: usize, id: Sect, stretch: Range<usize>) {
        let Some(kind) = self.kind(id) else { return };
        let column = self.columns.iter().position(|column| column.0 == kind).unwrap_or(self.columns.len());
        self.columns.resize_with(self.columns.len().max(column + 1), || (kind, vec![0..0; self.row_count]));
        self.columns[column].1[row] = stretch;
    }

    pub fn shift_units(&mut self, shifts: &OffsetShifts) {
        let units = self.columns.iter_mut().find(|column| column.0 == gimli::DW_SECT_INFO.0);
        for unit in units.into_iter().flat_map(|column| &mut column.1) {
            *unit = shifts.apply(unit.start)..shifts.apply(unit.end);
        }
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let counts = [self.version as usize, self.columns.len(), self.row_count, self.slots.len() / 12];
        let cells = (0..self.row_count).flat_map(|row| self.columns.iter().map(move |column| &column.1[row]));
        let kinds = self.columns.iter().map(|column| column.0 as usize);
        let table = kinds.chain(cells.clone().map(|cell| cell.start)).chain(cells.map(Range::len));
        let mut out = Vec::new();
        for number in counts.into_iter().chain(words(self.slots)).chain(table) {
            out.extend(u32::try_from(number)?.to_le_bytes());
        }
        Ok(out)
    }
}

fn words(data: &[u8]) -> impl Iterator<Item = usize> + Clone {
    data.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word) as usize)
}
