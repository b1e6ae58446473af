//! An index of `.eh_frame`: which code each record covers, and where its pointers are stored.
//!
//! The records give function bounds even in a stripped file. The pointer fields matter because the
//! whole section is copied to a new address, where each relative one has to be stored anew.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use gimli::Reader;

use super::encoding::{Cursor, OMIT, fixed_size};
use crate::elf::Elf;

/// A pointer inside the section.
#[derive(Clone, Copy, Debug)]
pub struct PointerField {
    pub offset: u32,
    pub encoding: u8,
    pub value: u64,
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
    pub code: Range<u64>,
    /// The address of the exception table, or 0.
    pub lsda: u64,
    lsda_offset: u32,
    pub instructions: &'a [u8],
}

#[cfg(test)]
impl<'a> Fde<'a> {
    pub fn of_code(code: Range<u64>, instructions: &'a [u8]) -> Self {
        Self { offset: 0, cie: 0, code, lsda: 0, lsda_offset: 0, instructions }
    }
}

#[derive(Default)]
pub struct Frames<'a> {
    /// The records, without the terminator.
    pub records: &'a [u8],
    /// The offset of each record that terminators follow before the next one, and its length with them.
    pub padded_records: Vec<(u32, u32)>,
    pub cies: Vec<Cie<'a>>,
    /// By start address.
    pub fdes: Vec<Fde<'a>>,
}

impl<'a> Frames<'a> {
    pub fn parse(elf: &Elf<'a>) -> Result<Self> {
        let Some(section) = elf.section(".eh_frame").filter(|section| section.is_loaded()) else {
            return Ok(Self::default());
        };
        let mut frames = Self::default();
        let mut cursor = Cursor::new(section.data, section.address);
        let (mut previous, mut end) = (None, 0);
        while cursor.rest.len() >= 4 {
            let offset = (cursor.address() - section.address) as u32;
            let length = cursor.rest.read_u32()?;
            if length == 0 {
                continue;
            }
            if let Some(previous) = previous.replace(offset).filter(|_| offset as usize > end) {
                frames.padded_records.push((previous, offset - previous - 4));
            }
            let record = cursor.take(length.into());
            record
                .and_then(|record| frames.add_record(record, offset, section.address))
                .with_context(|| format!("corrupt or unsupported record at offset {offset:#x} of .eh_frame"))?;
            end = (cursor.address() - section.address) as usize;
        }
        frames.records = &section.data[..end];
        frames.fdes.sort_by_key(|fde| fde.code.start);
        Ok(frames)
    }

    fn add_record(&mut self, mut record: Cursor<'a>, offset: u32, base: u64) -> Result<()> {
        let distance = record.rest.read_u32()?;
        if distance == 0 {
            self.cies.push(parse_cie(record, offset, base)?);
            return Ok(());
        }
        let cie_offset = (offset + 4).wrapping_sub(distance);
        let index = self.cies.binary_search_by_key(&cie_offset, |cie| cie.offset).ok().context("no such CIE")?;
        let cie = &self.cies[index];
        let start = record.pointer(cie.address_encoding)?;
        let end = start.checked_add(record.number(cie.address_encoding)?).context("the code range overflows")?;
        let (mut lsda, mut lsda_offset) = (0, 0);
        if cie.has_augmentation_data {
            let len = record.rest.read_uleb128()?;
            let mut data = record.take(len)?;
            if let Some(encoding) = cie.lsda_encoding.filter(|_| len > 0) {
                lsda_offset = (data.address() - base) as u32;
                lsda = data.pointer(encoding)?;
            }
        }
        let instructions = record.rest.slice();
        self.fdes.push(Fde { offset, cie: index as u32, code: start..end, lsda, lsda_offset, instructions });
        Ok(())
    }

    pub fn cie(&self, fde: &Fde) -> &Cie<'a> {
        &self.cies[fde.cie as usize]
    }

    /// Every pointer that the records hold.
    pub fn pointer_fields(&self) -> impl Iterator<Item = PointerField> {
        let of_fdes = self.fdes.iter().flat_map(|fde| {
            let cie = self.cie(fde);
            let start = PointerField { offset: fde.offset + 8, encoding: cie.address_encoding, value: fde.code.start };
            let lsda = cie.lsda_encoding.filter(|_| fde.lsda != 0);
            [start].into_iter().chain(lsda.map(|encoding| PointerField {
                offset: fde.lsda_offset,
                encoding,
                value: fde.lsda,
            }))
        });
        self.cies.iter().filter_map(|cie| cie.personality).chain(of_fdes)
    }
}

fn parse_cie<'a>(mut record: Cursor<'a>, offset: u32, base: u64) -> Result<Cie<'a>> {
    let version = record.rest.read_u8()?;
    ensure!(matches!(version, 1 | 3), "version {version}");
    let letters = record.rest.read_null_terminated_slice()?.slice();
    let mut cie = Cie {
        offset,
        code_factor: record.rest.read_uleb128()?,
        data_factor: record.rest.read_sleb128()?,
        return_register: if version == 1 { record.rest.read_u8()?.into() } else { record.rest.read_uleb128()? },
        ..Cie::default()
    };
    ensure!(cie.code_factor != 0 && cie.data_factor != 0, "a zero alignment factor");
    if let Some((&first, letters)) = letters.split_first() {
        ensure!(first == b'z', "unknown augmentation");
        cie.has_augmentation_data = true;
        let len = record.rest.read_uleb128()?;
        let mut data = record.take(len)?;
        for &letter in letters {
            match letter {
                b'R' => cie.address_encoding = data.rest.read_u8()?,
                b'L' => cie.lsda_encoding = Some(data.rest.read_u8()?).filter(|&encoding| encoding != OMIT),
                b'P' => {
                    let encoding = data.rest.read_u8()?;
                    let offset = (data.address() - base) as u32;
                    cie.personality = Some(PointerField { offset, encoding, value: data.pointer(encoding)? });
                }
                b'S' => cie.is_signal_frame = true,
                b'B' | b'G' => cie.marks.push(letter),
                _ => bail!("unknown augmentation"),
            }
        }
    }
    ensure!(fixed_size(cie.address_encoding).is_some(), "addresses of varying length");
    cie.instructions = record.rest.slice();
    Ok(cie)
}
