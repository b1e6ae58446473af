//! The index of a package (`.dwp`): for each unit, which stretch of each section is its own.

use std::ops::Range;

use anyhow::{Result, ensure};
use gimli::Reader;
use rustc_hash::FxHashMap;

use super::splice::Shifts;
use super::unit::Id;
use crate::unwind::encoding::bytes;

#[derive(Clone)]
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

    fn kind(&self, id: Id) -> Option<u32> {
        match (id, self.version) {
            (Id::Info, _) => Some(1),
            (Id::Abbrev, _) => Some(3),
            (Id::Loc, 2) | (Id::LocLists, 5) => Some(5),
            (Id::StrOffsets, _) => Some(6),
            (Id::RngLists, 5) => Some(8),
            _ => None,
        }
    }

    pub fn stretch(&self, row: usize, id: Id) -> Range<usize> {
        let column = self.columns.iter().find(|column| Some(column.0) == self.kind(id));
        column.map_or(0..0, |column| column.1[row].clone())
    }

    fn column(&mut self, id: Id) -> Option<&mut Vec<Range<usize>>> {
        let kind = self.kind(id)?;
        self.columns.iter_mut().find(|column| column.0 == kind).map(|column| &mut column.1)
    }

    pub fn set(&mut self, row: usize, id: Id, stretch: Range<usize>) {
        if let Some(kind) = self.kind(id).filter(|_| self.column(id).is_none()) {
            self.columns.push((kind, vec![0..0; self.row_count]));
        }
        if let Some(column) = self.column(id) {
            column[row] = stretch;
        }
    }

    pub fn shift_units(&mut self, shifts: &Shifts) {
        for unit in self.column(Id::Info).into_iter().flatten() {
            *unit = shifts.apply(unit.start as u64) as usize..shifts.apply(unit.end as u64) as usize;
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
