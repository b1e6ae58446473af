//! The records of `.eh_frame`, read with `gimli`, and the checks that concern the section as a whole.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::{Context, Result};
use gimli::{BaseAddresses, DwEhPe, EhFrame, EhFrameHdr, EhFrameOffset, LittleEndian, Pointer, UnwindSection};
use object::elf as abi;
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::findings::{Finding, Flaw};
use crate::address::{Addr, Bytes, Located, New, NewAddr, Old, RangeMap, Space};
use crate::elf::Elf;

pub type GimliFde<'a> = gimli::FrameDescriptionEntry<Bytes<'a>, usize>;
pub type FrameKind = (u16, [bool; 3]);
type GimliCie<'a> = gimli::CommonInformationEntry<Bytes<'a>, usize>;

/// The description of one stretch of code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FrameRecord<S: Space> {
    pub start: Addr<S>,
    offset: u32,
    len: u32,
    /// Of everything that it says, in a form that does not depend on where it is stored.
    digest: u64,
}

impl<S: Space> FrameRecord<S> {
    pub fn end(&self) -> Addr<S> {
        self.start + u64::from(self.len)
    }

    pub fn code(&self) -> Range<Addr<S>> {
        self.start..self.end()
    }
}

impl<S: Space> Located for FrameRecord<S> {
    type Key = Addr<S>;

    fn extent(&self) -> Range<Addr<S>> {
        self.code()
    }
}

pub struct FrameRecords<'a, S: Space> {
    pub section: EhFrame<Bytes<'a>>,
    pub bases: BaseAddresses,
    data: &'a [u8],
    address: Addr<S>,
    /// By offset, each with its digest.
    cies: FxHashMap<usize, (GimliCie<'a>, u64)>,
    /// Those for no code are left out.
    pub records: RangeMap<FrameRecord<S>>,
    /// Those that have an exception table.
    pub with_handlers: RangeMap<FrameRecord<S>>,
    /// Whether a reader that stops at the first terminator sees all records, and does stop.
    is_terminated: bool,
}

pub fn pointer_size(encoding: u8) -> Option<usize> {
    match DwEhPe(encoding).format() {
        gimli::DW_EH_PE_udata2 | gimli::DW_EH_PE_sdata2 => Some(2),
        gimli::DW_EH_PE_udata4 | gimli::DW_EH_PE_sdata4 => Some(4),
        gimli::DW_EH_PE_absptr | gimli::DW_EH_PE_udata8 | gimli::DW_EH_PE_sdata8 => Some(8),
        _ => None,
    }
}

/// The bytes of `.eh_frame` and its address.
fn stored<'a, S: Space>(elf: &Elf<'a, S>) -> (&'a [u8], Addr<S>) {
    let found = elf.section(".eh_frame").filter(|section| section.is_loaded());
    found.map_or((&[], Addr::ZERO), |section| (section.data, section.address))
}

/// The offset and length of each record; a terminator has the length 0.
fn walk(data: &[u8]) -> impl Iterator<Item = (usize, usize)> {
    let at = |offset: usize| Some((offset, u32::from_le_bytes(*data.get(offset..)?.first_chunk()?) as usize));
    std::iter::successors(at(0), move |&(offset, len)| at(offset + 4 + len))
}

/// The augmentation letters of the record at `offset`, with their offsets; none unless it is a CIE.
fn letters(data: &[u8], offset: usize) -> impl Iterator<Item = (usize, u8)> {
    let text = data.get(offset + 4..).and_then(|body| body.strip_prefix(&[0; 4])?.get(1..)).unwrap_or_default();
    (offset + 9..).zip(text.iter().copied().take_while(|&letter| letter != 0))
}

/// The section in a form that `gimli` accepts. It does not know the letters for AArch64's second signing key and
/// tagged stacks, so they become the one for signal frames, which has no data either.
pub fn for_gimli<'a, S: Space>(elf: &Elf<'a, S>) -> Cow<'a, [u8]> {
    let data = stored(elf).0;
    let mut readable = Cow::Borrowed(data);
    let all = walk(data).filter(|record| record.1 > 0).flat_map(|record| letters(data, record.0));
    all.filter(|letter| matches!(letter.1, b'B' | b'G')).for_each(|letter| readable.to_mut()[letter.0] = b'S');
    readable
}

impl<'a, S: Space> FrameRecords<'a, S> {
    /// `readable` is the result of [`for_gimli`].
    pub fn read(elf: &Elf<'a, S>, readable: &'a [u8], vendor: gimli::Vendor) -> Result<Self> {
        let (data, address) = stored(elf);
        let mut section = EhFrame::new(readable, LittleEndian);
        section.set_address_size(8);
        section.set_vendor(vendor);
        let bases = BaseAddresses::default().set_eh_frame(address.get());
        let (cies, records, with_handlers) = Default::default();
        let mut frames = Self { section, bases, data, address, cies, records, with_handlers, is_terminated: false };
        let (mut first_terminator, mut last_record) = (None, 0);
        let (mut records, mut with_handlers) = (Vec::new(), Vec::new());
        for (offset, len) in walk(data) {
            if len == 0 {
                first_terminator.get_or_insert(offset);
            } else {
                last_record = offset;
                let context = || format!("unreadable record at offset {offset:#x} of .eh_frame");
                if let Some((record, has_handlers)) = frames.read_record(offset, len).with_context(context)? {
                    records.push(record);
                    with_handlers.extend(has_handlers.then_some(record));
                }
            }
        }
        frames.is_terminated = first_terminator.is_some_and(|terminator| terminator >= last_record);
        (frames.records, frames.with_handlers) = (RangeMap::new(records), RangeMap::new(with_handlers));
        Ok(frames)
    }

    /// The register of the return address, and whether the frame is a signal's, uses the second key, and is tagged.
    pub fn kind(&self, cie: &GimliCie) -> FrameKind {
        let has = |wanted| letters(self.data, cie.offset()).any(|letter| letter.1 == wanted);
        (cie.return_address_register().0, [b'S', b'B', b'G'].map(has))
    }

    /// Keeps a CIE. Returns any other record that describes code, and whether it has an exception table.
    fn read_record(&mut self, offset: usize, len: usize) -> Result<Option<(FrameRecord<S>, bool)>> {
        let body = self.data[offset + 4..].get(..len).context("it is cut short")?;
        if body.starts_with(&[0; 4]) {
            let cie = self.section.cie_from_offset(&self.bases, EhFrameOffset(offset))?;
            let digest = self.cie_digest(&cie)?;
            self.cies.insert(offset, (cie, digest));
            return Ok(None);
        }
        let fde = self.fde_at(offset)?;
        let Some(start) = self.unless_null(fde.initial_address()).filter(|_| fde.len() > 0) else { return Ok(None) };
        let cie = fde.cie();
        let address_size = cie.fde_address_encoding().map_or(Some(8), |encoding| pointer_size(encoding.0));
        let mut rest = body.get(4 + 2 * address_size.context("addresses of varying size")?..).unwrap_or_default();
        if let Some((&len, data)) = rest.split_first().filter(|_| cie.augmentation().is_some()) {
            rest = data.get(len.into()..).unwrap_or_default();
        }
        let instructions =
            &rest[..rest.iter().rposition(|&byte| byte != gimli::DW_CFA_nop.0).map_or(0, |last| last + 1)];
        let lsda = self.lsda(&fde);
        let digest =
            xxh3_64_with_seed(instructions, self.cies[&cie.offset()].1.wrapping_add(lsda.map_or(0, Addr::get)));
        let len = fde.len().try_into().ok().filter(|&len: &u32| start.get().checked_add(len.into()).is_some());
        let record = FrameRecord { start, offset: offset as u32, len: len.context("its code is too long")?, digest };
        Ok(Some((record, lsda.is_some())))
    }

    fn cie_digest(&self, cie: &GimliCie) -> Result<u64> {
        let factors = (cie.code_alignment_factor(), cie.data_alignment_factor());
        let traits = (factors, self.kind(cie), cie.personality());
        let instructions: Result<Vec<_>, _> = cie.instructions(&self.section, &self.bases).collect();
        let mut instructions = instructions?;
        instructions.retain(|instruction| *instruction != gimli::CallFrameInstruction::Nop);
        Ok(xxh3_64_with_seed(format!("{traits:?}{instructions:?}").as_bytes(), 0))
    }

    fn fde_at(&self, offset: usize) -> gimli::Result<GimliFde<'a>> {
        self.section.fde_from_offset(&self.bases, EhFrameOffset(offset), |section, bases, at| {
            self.cies
                .get(&at.0)
                .map(|cie| cie.0.clone())
                .ok_or_else(|| section.cie_from_offset(bases, at).err().unwrap_or(gimli::Error::NoUnwindInfoForAddress))
        })
    }

    pub fn fde(&self, record: &FrameRecord<S>) -> Option<GimliFde<'a>> {
        self.fde_at(record.offset as usize).ok()
    }

    /// Unwinders take a distance of zero for a null pointer, where `gimli` gives the address of the field.
    fn unless_null(&self, pointer: u64) -> Option<Addr<S>> {
        Some(Addr::new(pointer))
            .filter(|address| pointer != 0 && !self.address.span(self.data.len() as u64).contains(address))
    }

    pub fn lsda(&self, fde: &GimliFde) -> Option<Addr<S>> {
        self.unless_null(fde.lsda()?.pointer())
    }

    pub fn has_handlers(&self, record: &FrameRecord<S>) -> bool {
        self.with_handlers.starting_at(record.start).contains(record)
    }

    pub fn personalities(&self) -> impl Iterator<Item = Pointer> {
        self.cies.values().filter_map(|cie| cie.0.personality())
    }
}

impl FrameRecords<'_, New> {
    /// Checks that the records below `new_code` are those of the original, and forgets them.
    pub fn check_old_records(&mut self, original: &FrameRecords<Old>, new_code: NewAddr) -> Result<(), Finding> {
        let (old, new) = self.records.split(new_code);
        let is_same = |(now, then): &(&FrameRecord<New>, &FrameRecord<Old>)| {
            (now.start, now.len, now.digest) == (then.start.in_output(), then.len, then.digest)
        };
        let same = old.iter().zip(original.records.iter()).take_while(is_same).count();
        let different = original
            .records
            .get(same)
            .map(|record| record.start)
            .or(old.get(same).map(|record| record.start.in_input()));
        self.records = RangeMap::new(new.to_vec());
        match different {
            Some(start) => Err(Flaw::UnwindRecord.at(start).of(start)),
            None if !self.is_terminated => Err(Flaw::UnwindRecord.at(self.address)),
            None => Ok(()),
        }
    }

    /// Checks that the table which unwinders search lists exactly these records, in order.
    pub fn check_index(&self, elf: &Elf<New>) -> Result<(), Finding> {
        let mut segments = elf.segments.iter().filter(|segment| segment.kind == abi::PT_GNU_EH_FRAME);
        let (Some(segment), None) = (segments.next(), segments.next()) else {
            return Err(Flaw::UnwindIndex.at(NewAddr::ZERO));
        };
        let flawed = || Flaw::UnwindIndex.at(segment.address);
        let bases = BaseAddresses::default().set_eh_frame_hdr(segment.address.get());
        let bytes = elf.bytes(segment.addresses()).ok_or_else(flawed)?;
        let header = EhFrameHdr::new(bytes, LittleEndian).parse(&bases, 8).map_err(|_| flawed())?;
        if header.eh_frame_ptr() != Pointer::Direct(self.address.get()) {
            return Err(flawed());
        }
        let table = header.table();
        let mut entries = table.iter().flat_map(|table| table.iter(&bases));
        for record in self.records.iter() {
            let expected =
                (Pointer::Direct(record.start.get()), Pointer::Direct(self.address.get() + u64::from(record.offset)));
            if entries.next() != Some(Ok(expected)) {
                return Err(flawed());
            }
        }
        entries.next().map_or(Ok(()), |_| Err(flawed()))
    }
}
