//! An index of `.eh_frame` or `.debug_frame`: which code each record covers, and where its pointers are stored.
//!
//! The records give function bounds even in a stripped file. The pointer fields matter because the
//! whole section is copied to a new address, where each relative one has to be stored anew.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use gimli::Reader;

use super::encoding::{OMIT, fixed_size, read_number, read_pointer};
use crate::address::{Cursor, Old, OldAddr, RangeMap, located};
use crate::elf::Elf;

/// A pointer inside the section.
#[derive(Clone, Copy, Debug)]
pub struct PointerField {
    pub offset: u32,
    pub encoding: u8,
    pub value: Option<OldAddr>,
}

/// What a group of frame descriptions share.
#[derive(Clone, Debug, Default)]
pub struct Cie<'a> {
    pub offset: u32,
    pub code_factor: u64,
    pub data_factor: i64,
    pub return_register: u64,
    pub has_augmentation_data: bool,
    pub address_encoding: u8,
    pub lsda_encoding: Option<u8>,
    pub personality: Option<PointerField>,
    pub is_signal_frame: bool,
    /// Augmentation letters without data, such as the one that selects a signing key.
    pub marks: Vec<u8>,
    pub instructions: &'a [u8],
}

/// The frame description of one stretch of code.
#[derive(Clone, Debug)]
pub struct Fde<'a> {
    pub offset: u32,
    pub cie: u32,
    pub code: Range<OldAddr>,
    /// The address of the exception table.
    pub lsda: Option<OldAddr>,
    lsda_offset: u32,
    pub instructions: &'a [u8],
}
located!(Fde<'_>, OldAddr, |fde| fde.code.clone());

#[cfg(test)]
impl<'a> Fde<'a> {
    pub fn of_code(code: Range<OldAddr>, instructions: &'a [u8]) -> Self {
        Self { offset: 0, cie: 0, code, lsda: None, lsda_offset: 0, instructions }
    }
}

#[derive(Default)]
pub struct Frames<'a> {
    /// The records, without the terminator.
    pub records: &'a [u8],
    /// The offset of each record that terminators follow before the next one, and its length with them.
    pub padded_records: Vec<(u32, u32)>,
    pub cies: Vec<Cie<'a>>,
    pub fdes: RangeMap<Fde<'a>>,
}

impl<'a> Frames<'a> {
    pub fn parse(elf: &Elf<'a>) -> Result<Self> {
        let Some(section) = elf.section(".eh_frame").filter(|section| section.is_loaded()) else {
            return Ok(Self::default());
        };
        let (mut frames, mut fdes) = (Self::default(), Vec::new());
        let mut cursor = Cursor::new(section.data, section.address);
        let (mut previous, mut end) = (None, 0);
        while cursor.len() >= 4 {
            let offset = (cursor.position() - section.address) as u32;
            let length = cursor.read_u32()?;
            if length == 0 {
                continue;
            }
            if let Some(previous) = previous.replace(offset).filter(|_| offset as usize > end) {
                frames.padded_records.push((previous, offset - previous - 4));
            }
            let mut read = || frames.read_record(cursor.take(length.into())?, offset, section.address);
            fdes.extend(
                read().with_context(|| format!("corrupt or unsupported record at offset {offset:#x} of .eh_frame"))?,
            );
            end = (cursor.position() - section.address) as usize;
        }
        frames.records = &section.data[..end];
        frames.fdes = RangeMap::new(fdes);
        Ok(frames)
    }

    /// The same for `.debug_frame`, whose records name their CIE by its offset. `records` is the whole section.
    pub fn parse_debug(data: &'a [u8]) -> Result<Self> {
        let (mut frames, mut fdes) = (Self { records: data, ..Self::default() }, Vec::new());
        let mut cursor = Cursor::new(data, OldAddr::ZERO);
        while cursor.len() >= 4 {
            let (offset, length) = (cursor.position().get() as u32, cursor.read_u32()?);
            let mut record = cursor.take(length.into())?;
            match (length > 0).then(|| record.read_u32()).transpose()? {
                Some(u32::MAX) => frames.cies.push(parse_cie(record, offset, OldAddr::ZERO)?),
                // Linkers give the functions that they drop an address at either end of the range.
                Some(cie) => fdes.extend(frames.read_fde(record, offset, cie, OldAddr::ZERO).ok()),
                None => {}
            }
        }
        fdes.retain(|fde| fde.code.start != OldAddr::ZERO && !fde.code.is_empty());
        Ok(Self { fdes: RangeMap::new(fdes), ..frames })
    }

    /// Keeps a CIE, and returns an FDE.
    fn read_record(&mut self, mut record: Cursor<'a, Old>, offset: u32, base: OldAddr) -> Result<Option<Fde<'a>>> {
        let distance = record.read_u32()?;
        if distance == 0 {
            self.cies.push(parse_cie(record, offset, base)?);
            return Ok(None);
        }
        self.read_fde(record, offset, (offset + 4).wrapping_sub(distance), base).map(Some)
    }

    fn read_fde(&self, mut record: Cursor<'a, Old>, offset: u32, cie_offset: u32, base: OldAddr) -> Result<Fde<'a>> {
        let index = self.cies.binary_search_by_key(&cie_offset, |cie| cie.offset).ok().context("no such CIE")?;
        let cie = &self.cies[index];
        let start = read_pointer(&mut record, cie.address_encoding)?.unwrap_or_default();
        let end = start.get().checked_add(read_number(&mut record, cie.address_encoding)?).map(OldAddr::new);
        let end = end.context("the code range overflows")?;
        let (mut lsda, mut lsda_offset) = (None, 0);
        if cie.has_augmentation_data {
            let len = record.read_uleb128()?;
            let mut data = record.take(len)?;
            if let Some(encoding) = cie.lsda_encoding.filter(|_| len > 0) {
                lsda_offset = (data.position() - base) as u32;
                lsda = read_pointer(&mut data, encoding)?;
            }
        }
        let instructions = record.slice();
        Ok(Fde { offset, cie: index as u32, code: start..end, lsda, lsda_offset, instructions })
    }

    pub fn cie(&self, fde: &Fde) -> &Cie<'a> {
        &self.cies[fde.cie as usize]
    }

    /// Every pointer that the records hold.
    pub fn pointer_fields(&self) -> impl Iterator<Item = PointerField> {
        let of_fdes = self.fdes.iter().flat_map(|fde| {
            let cie = self.cie(fde);
            let value = Some(fde.code.start).filter(|&start| start != OldAddr::ZERO);
            let lsda = |encoding| PointerField { offset: fde.lsda_offset, encoding, value: fde.lsda };
            let start = PointerField { offset: fde.offset + 8, encoding: cie.address_encoding, value };
            [start].into_iter().chain(fde.lsda.and(cie.lsda_encoding).map(lsda))
        });
        self.cies.iter().filter_map(|cie| cie.personality).chain(of_fdes)
    }
}

fn parse_cie<'a>(mut record: Cursor<'a, Old>, offset: u32, base: OldAddr) -> Result<Cie<'a>> {
    let version = record.read_u8()?;
    ensure!(matches!(version, 1 | 3 | 4), "version {version}");
    let letters = record.read_null_terminated_slice()?.slice();
    // The sizes of an address and of a segment selector.
    ensure!(version < 4 || record.read_u16()? == 8, "addresses of another size");
    let mut cie = Cie {
        offset,
        code_factor: record.read_uleb128()?,
        data_factor: record.read_sleb128()?,
        return_register: if version == 1 { record.read_u8()?.into() } else { record.read_uleb128()? },
        ..Cie::default()
    };
    ensure!(cie.code_factor != 0 && cie.data_factor != 0, "a zero alignment factor");
    if let Some((&first, letters)) = letters.split_first() {
        ensure!(first == b'z', "unknown augmentation");
        cie.has_augmentation_data = true;
        let len = record.read_uleb128()?;
        let mut data = record.take(len)?;
        for &letter in letters {
            match letter {
                b'R' => cie.address_encoding = data.read_u8()?,
                b'L' => cie.lsda_encoding = Some(data.read_u8()?).filter(|&encoding| encoding != OMIT),
                b'P' => {
                    let encoding = data.read_u8()?;
                    let offset = (data.position() - base) as u32;
                    cie.personality =
                        Some(PointerField { offset, encoding, value: read_pointer(&mut data, encoding)? });
                }
                b'S' => cie.is_signal_frame = true,
                b'B' | b'G' => cie.marks.push(letter),
                _ => bail!("unknown augmentation"),
            }
        }
    }
    ensure!(fixed_size(cie.address_encoding).is_some(), "addresses of varying length");
    cie.instructions = record.slice();
    Ok(cie)
}
