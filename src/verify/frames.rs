//! The records of `.eh_frame`, read with `gimli`, and the checks that concern the section as a whole.

use anyhow::{Context, Result};
use gimli::{BaseAddresses, EhFrame, EhFrameHdr, EhFrameOffset, EndianSlice, LittleEndian, Pointer, UnwindSection};
use object::elf as abi;
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::findings::{Finding, Flaw};
use super::handlers::pointer_size;
use crate::elf::Elf;

pub type Bytes<'a> = EndianSlice<'a, LittleEndian>;
pub type Fde<'a> = gimli::FrameDescriptionEntry<Bytes<'a>, usize>;
type Cie<'a> = gimli::CommonInformationEntry<Bytes<'a>, usize>;

/// The description of one stretch of code.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Record {
    pub start: u64,
    offset: u32,
    len: u32,
    /// Of everything that it says, in a form that does not depend on where it is stored.
    digest: u64,
}

impl Record {
    pub fn end(&self) -> u64 {
        self.start + u64::from(self.len)
    }
}

pub struct Frames<'a> {
    pub section: EhFrame<Bytes<'a>>,
    pub bases: BaseAddresses,
    data: &'a [u8],
    address: u64,
    /// By offset, each with its digest.
    cies: FxHashMap<usize, (Cie<'a>, u64)>,
    /// By start address. Those for no code are left out.
    records: Vec<Record>,
    /// Those that have an exception table, in the same order.
    pub with_handlers: Vec<Record>,
    /// Whether a reader that stops at the first terminator sees all records, and does stop.
    is_terminated: bool,
}

impl<'a> Frames<'a> {
    pub fn read(elf: &Elf<'a>, vendor: gimli::Vendor) -> Result<Self> {
        let found = elf.section(".eh_frame").filter(|section| section.is_loaded());
        let (data, address) = found.map_or((&[][..], 0), |section| (section.data, section.address));
        let mut section = EhFrame::new(data, LittleEndian);
        section.set_address_size(8);
        section.set_vendor(vendor);
        let bases = BaseAddresses::default().set_eh_frame(address);
        let (cies, records, with_handlers) = Default::default();
        let mut frames = Self { section, bases, data, address, cies, records, with_handlers, is_terminated: false };
        let (mut offset, mut first_terminator, mut last_record) = (0, None, 0);
        while let Some(&len) = data.get(offset..).and_then(|rest| rest.first_chunk()) {
            let len = u32::from_le_bytes(len) as usize;
            if len == 0 {
                first_terminator.get_or_insert(offset);
            } else {
                last_record = offset;
                frames
                    .add(offset, len)
                    .with_context(|| format!("unreadable record at offset {offset:#x} of .eh_frame"))?;
            }
            offset += 4 + len;
        }
        frames.is_terminated = first_terminator.is_some_and(|terminator| terminator >= last_record);
        frames.records.sort();
        frames.with_handlers.sort();
        Ok(frames)
    }

    fn add(&mut self, offset: usize, len: usize) -> Result<()> {
        let body = self.data[offset + 4..].get(..len).context("it is cut short")?;
        if body.starts_with(&[0; 4]) {
            let cie = self.section.cie_from_offset(&self.bases, EhFrameOffset(offset))?;
            let digest = self.cie_digest(&cie)?;
            self.cies.insert(offset, (cie, digest));
            return Ok(());
        }
        let fde = self.fde_at(offset)?;
        let start = self.unless_null(fde.initial_address());
        if start == 0 || fde.len() == 0 {
            return Ok(());
        }
        let cie = fde.cie();
        let address_size = cie.fde_address_encoding().map_or(Some(8), |encoding| pointer_size(encoding.0));
        let mut rest = body.get(4 + 2 * address_size.context("addresses of varying size")?..).unwrap_or_default();
        if let Some((&len, data)) = rest.split_first().filter(|_| cie.augmentation().is_some()) {
            rest = data.get(len.into()..).unwrap_or_default();
        }
        let instructions =
            &rest[..rest.iter().rposition(|&byte| byte != gimli::DW_CFA_nop.0).map_or(0, |last| last + 1)];
        let lsda = self.lsda(&fde);
        let digest = xxh3_64_with_seed(instructions, self.cies[&cie.offset()].1.wrapping_add(lsda.unwrap_or(0)));
        let len = fde.len().try_into().ok().filter(|&len: &u32| start.checked_add(len.into()).is_some());
        let record = Record { start, offset: offset as u32, len: len.context("its code is too long")?, digest };
        self.records.push(record);
        self.with_handlers.extend(lsda.map(|_| record));
        Ok(())
    }

    fn cie_digest(&self, cie: &Cie) -> Result<u64> {
        let factors = (cie.code_alignment_factor(), cie.data_alignment_factor());
        let traits = (factors, cie.return_address_register(), cie.is_signal_trampoline(), cie.personality());
        let instructions: Result<Vec<_>, _> = cie.instructions(&self.section, &self.bases).collect();
        let mut instructions = instructions?;
        instructions.retain(|instruction| *instruction != gimli::CallFrameInstruction::Nop);
        Ok(xxh3_64_with_seed(format!("{traits:?}{instructions:?}").as_bytes(), 0))
    }

    fn fde_at(&self, offset: usize) -> gimli::Result<Fde<'a>> {
        self.section.fde_from_offset(&self.bases, EhFrameOffset(offset), |section, bases, at| {
            self.cies
                .get(&at.0)
                .map(|cie| cie.0.clone())
                .ok_or_else(|| section.cie_from_offset(bases, at).err().unwrap_or(gimli::Error::NoUnwindInfoForAddress))
        })
    }

    pub fn fde(&self, record: &Record) -> Option<Fde<'a>> {
        self.fde_at(record.offset as usize).ok()
    }

    /// Unwinders take a distance of zero for a null pointer, where `gimli` gives the address of the field.
    fn unless_null(&self, pointer: u64) -> u64 {
        if pointer.wrapping_sub(self.address) < self.data.len() as u64 { 0 } else { pointer }
    }

    pub fn lsda(&self, fde: &Fde) -> Option<u64> {
        fde.lsda().map(|pointer| self.unless_null(pointer.pointer())).filter(|&address| address != 0)
    }

    pub fn has_handlers(&self, record: &Record) -> bool {
        self.with_handlers.binary_search(record).is_ok()
    }

    pub fn personalities(&self) -> impl Iterator<Item = Pointer> {
        self.cies.values().filter_map(|cie| cie.0.personality())
    }

    pub fn starting_from(&self, address: u64) -> &[Record] {
        &self.records[self.records.partition_point(|record| record.start < address)..]
    }

    /// The last record that starts at or before `address`: the one that an unwinder's search finds.
    pub fn last_from(&self, address: u64) -> Option<&Record> {
        self.records[..self.records.partition_point(|record| record.start <= address)].last()
    }

    pub fn covering(&self, address: u64) -> Option<&Record> {
        self.last_from(address).filter(|record| address < record.end())
    }

    /// Checks that the records below `new_code` are those of the original, and forgets them.
    pub fn check_old_records(&mut self, original: &Frames, new_code: u64) -> Result<(), Finding> {
        let new = self.records.split_off(self.records.partition_point(|record| record.start < new_code));
        let old = std::mem::replace(&mut self.records, new);
        let essence = |record: &Record| (record.start, record.len, record.digest);
        let same = old.iter().zip(&original.records).take_while(|pair| essence(pair.0) == essence(pair.1)).count();
        match original.records.get(same).or(old.get(same)) {
            Some(record) => Err(Flaw::UnwindRecord.at(record.start).of(record.start)),
            None if !self.is_terminated => Err(Flaw::UnwindRecord.at(self.address)),
            None => Ok(()),
        }
    }

    /// The records that [`Frames::check_old_records`] has left.
    pub fn records(&self) -> &[Record] {
        &self.records
    }

    /// Checks that the table which unwinders search lists exactly these records, in order.
    pub fn check_index(&self, elf: &Elf) -> Result<(), Finding> {
        let mut segments = elf.segments.iter().filter(|segment| segment.kind == abi::PT_GNU_EH_FRAME);
        let (Some(segment), None) = (segments.next(), segments.next()) else { return Err(Flaw::UnwindIndex.at(0)) };
        let flawed = || Flaw::UnwindIndex.at(segment.address);
        let bases = BaseAddresses::default().set_eh_frame_hdr(segment.address);
        let bytes = elf.bytes(segment.addresses()).ok_or_else(flawed)?;
        let header = EhFrameHdr::new(bytes, LittleEndian).parse(&bases, 8).map_err(|_| flawed())?;
        if header.eh_frame_ptr() != Pointer::Direct(self.address) {
            return Err(flawed());
        }
        let table = header.table();
        let mut entries = table.iter().flat_map(|table| table.iter(&bases));
        for record in &self.records {
            let expected = (Pointer::Direct(record.start), Pointer::Direct(self.address + u64::from(record.offset)));
            if entries.next() != Some(Ok(expected)) {
                return Err(flawed());
            }
        }
        entries.next().map_or(Ok(()), |_| Err(flawed()))
    }
}
