//! Unwind and exception tables for the new code.
//!
//! Each new instruction gets the unwind row and the call site of the old one that it stands for. The output has a
//! single `.eh_frame` with the old records and the new, because debuggers find that section by name, and one sorted
//! index over both.

use std::ops::Range;

use anyhow::{Context, Result};
use smallvec::SmallVec;

use super::assemble::Span;
use crate::arch::{Abi, Code, Target};
use crate::map::SpanKind;
use crate::program::{Cfg, Pin, Program};
use crate::unwind::encoding::{self, PC_RELATIVE, PC_RELATIVE_32, push_pointer, push_sleb, push_uleb};
use crate::unwind::frames::{Cie, Frames};
use crate::unwind::rows::{Row, Rows, push_advance};

pub struct PartCallSite {
    pub code: Range<u32>,
    pub pad: Option<Target>,
    pub action: u32,
}

#[derive(Default)]
pub struct PartUnwind {
    pub instructions: Vec<u8>,
    pub call_sites: Vec<PartCallSite>,
}

/// The old unwind information of one function.
pub struct Describer<'p> {
    program: &'p Program<'p>,
    cfg: &'p Cfg,
    /// The CIE that the new records share with an old one.
    pub cie: u32,
    rows: Rows<'p>,
    initial: Row<'p>,
}

impl<'p> Describer<'p> {
    pub fn new(program: &'p Program<'p>, cfg: &'p Cfg) -> Result<Self, Pin> {
        let regions = &program.function(cfg.function).regions;
        let mut fdes: SmallVec<[_; 2]> = regions.iter().filter_map(|&region| program.fde(region)).collect();
        let chosen = *fdes.iter().find(|fde| fde.lsda != 0).or(fdes.first()).ok_or(Pin::NoUnwindEntry)?;
        let shared = program.frames.cie(chosen);
        fdes.sort_by_key(|fde| fde.code.start);
        let (mut rows, mut initial) = (Rows::default(), Row::default());
        for fde in fdes {
            let cie = program.frames.cie(fde);
            let personality = |cie: &Cie| cie.personality.map(|routine| routine.value);
            let agrees = (cie.return_register, &cie.marks) == (shared.return_register, &shared.marks)
                && (fde.lsda == 0 || personality(cie) == personality(shared));
            let start = rows.add(cie, fde, fde.code.end).ok().filter(|_| agrees).ok_or(Pin::OddUnwindEntry)?;
            if fde.cie == chosen.cie {
                initial = start;
            }
        }
        let is_relocated = |encoding: u8| encoding & 0x70 != PC_RELATIVE && program.elf.is_position_independent();
        let lsda_encoding = shared.lsda_encoding.filter(|_| cfg.handlers.is_some());
        if rows.expressions().any(|expression| depends_on_address(expression, program.isa.abi().program_counter))
            || is_relocated(shared.address_encoding)
            || lsda_encoding.is_some_and(|encoding| is_relocated(encoding) || encoding::fixed_size(encoding).is_none())
        {
            return Err(Pin::OddUnwindEntry);
        }
        Ok(Self { program, cfg, cie: chosen.cie, rows, initial })
    }

    pub(super) fn describe(&self, spans: &[Span], pad: impl Fn(u64) -> Option<Target>) -> Result<PartUnwind, Pin> {
        let instructions = self.rows_of(spans).map_err(|_| Pin::OddUnwindEntry)?;
        Ok(PartUnwind { instructions, call_sites: self.call_sites_of(spans, pad).ok_or(Pin::OddExceptionTable)? })
    }

    /// The old addresses whose rows and call sites hold for a span, byte for byte if it is a plain copy.
    fn old_range(span: &Span) -> (Range<u64>, bool) {
        let is_plain = span.kind == SpanKind::Copy && span.old.call == 0;
        let start = span.old.in_function();
        (start..start + if is_plain { span.len.into() } else { 1 }, is_plain)
    }

    fn rows_of(&self, spans: &[Span]) -> Result<Vec<u8>> {
        let cie = &self.program.frames.cies[self.cie as usize];
        let (mut out, mut change) = (Vec::new(), Vec::new());
        let (mut current, mut position) = (self.initial, 0);
        for span in spans {
            let (old, _) = Self::old_range(span);
            // An added jump that leaves the function has no row of its own, and changes nothing.
            if self.cfg.offset_of(old.start).is_none() {
                continue;
            }
            let first = self.rows.index_at(old.start);
            let later = self.rows.rows[first + 1..].iter().take_while(|row| old.contains(&row.0));
            for &(address, mut row) in [&self.rows.rows[first]].into_iter().chain(later) {
                if row.cfa_register == self.program.isa.abi().stack_pointer {
                    row.cfa_offset = row.cfa_offset.wrapping_add(span.depth.into());
                }
                change.clear();
                self.rows.push_difference(&mut change, cie, &self.initial, &current, &row)?;
                if !change.is_empty() {
                    let offset = span.offset + if old.contains(&address) { (address - old.start) as u32 } else { 0 };
                    push_advance(&mut out, cie, offset - position);
                    out.extend(&change);
                    position = offset;
                }
                current = row;
            }
        }
        Ok(out)
    }

    fn call_sites_of(&self, spans: &[Span], pad: impl Fn(u64) -> Option<Target>) -> Option<Vec<PartCallSite>> {
        let Some(handlers) = &self.cfg.handlers else { return Some(Vec::new()) };
        let mut found: Vec<PartCallSite> = Vec::new();
        for span in spans {
            let (old, is_plain) = Self::old_range(span);
            let later = &handlers.call_sites[handlers.call_sites.partition_point(|site| site.code.end <= old.start)..];
            for site in later.iter().take_while(|site| site.code.start < old.end).filter(|site| !site.code.is_empty()) {
                let offset = |address: u64| span.offset + (address.clamp(old.start, old.end) - old.start) as u32;
                let code = if is_plain {
                    offset(site.code.start)..offset(site.code.end)
                } else {
                    span.offset..span.offset + span.len
                };
                let (pad, action) = (if site.pad == 0 { None } else { Some(pad(site.pad)?) }, site.action);
                match found.last_mut() {
                    Some(last) if (last.code.end, last.pad, last.action) == (code.start, pad, action) => {
                        last.code.end = code.end
                    }
                    _ => found.push(PartCallSite { code, pad, action }),
                }
            }
        }
        Some(found)
    }
}

/// Whether a DWARF expression reads the program counter or names an address, or cannot be read at all.
fn depends_on_address(expression: &[u8], program_counter: u16) -> bool {
    use gimli::Operation::{Address, Register, RegisterOffset};
    let format = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
    let mut operations = gimli::Expression(encoding::bytes(expression)).operations(format);
    loop {
        match operations.next() {
            Ok(None) => return false,
            Ok(Some(Register { register } | RegisterOffset { register, .. })) if register.0 == program_counter => {
                return true;
            }
            Ok(Some(Address { .. })) | Err(_) => return true,
            Ok(Some(_)) => {}
        }
    }
}

/// The rows of the tool's own routines, which keep no frame but what they push.
pub fn describe_routines(program: &Program, cie: &Cie, code: &Code) -> Vec<u8> {
    describe_depths(program, cie, code, |_, _| {})
}

/// The same for a routine that calls, under a CIE with no rule for registers. Whatever is on its stack starts with its return address.
pub fn describe_wrapper(program: &Program, cie: &Cie, code: &Code) -> Vec<u8> {
    describe_depths(program, cie, code, |out, frame_size| {
        let rule = if frame_size > 0 { gimli::DW_CFA_offset_extended_sf } else { gimli::DW_CFA_restore_extended };
        out.extend([rule.0, program.isa.abi().return_register]);
        if frame_size > 0 {
            push_sleb(out, -8);
        }
    })
}

fn describe_depths(program: &Program, cie: &Cie, code: &Code, add_rules: impl Fn(&mut Vec<u8>, u64)) -> Vec<u8> {
    let (abi, mut out, mut position) = (program.isa.abi(), Vec::new(), 0);
    for &(offset, depth) in [&(0, 0)].into_iter().chain(&code.depths) {
        let frame_size = abi.entry_frame_size as u64 + u64::from(depth);
        push_advance(&mut out, cie, offset - position);
        out.push(gimli::DW_CFA_def_cfa.0);
        push_uleb(&mut out, abi.stack_pointer);
        push_uleb(&mut out, frame_size);
        add_rules(&mut out, frame_size);
        position = offset;
    }
    out
}

/// The new `.eh_frame` while it is being written.
pub struct FrameTable<'f> {
    frames: &'f Frames<'f>,
    address: u64,
    bytes: Vec<u8>,
    /// The start of each record's code, and the record's offset.
    index: Vec<(u64, u32)>,
}

impl<'f> FrameTable<'f> {
    /// Starts with the old records, to be loaded at `address`.
    pub fn new(frames: &'f Frames<'f>, address: u64) -> Result<Self> {
        let mut bytes = frames.records.to_vec();
        // A reader that walks the section would stop at a terminator, so the record before it takes it for padding.
        for &(offset, len) in &frames.padded_records {
            bytes[offset as usize..][..4].copy_from_slice(&len.to_le_bytes());
        }
        for field in frames.pointer_fields().filter(|field| field.encoding & 0x70 == PC_RELATIVE) {
            let place = address + u64::from(field.offset);
            encoding::store_pointer(&mut bytes[field.offset as usize..], place, field.encoding, field.value)?;
        }
        let described = frames.fdes.iter().filter(|fde| fde.code.start != 0 && !fde.code.is_empty());
        Ok(Self { frames, address, bytes, index: described.map(|fde| (fde.code.start, fde.offset)).collect() })
    }

    pub fn add(&mut self, cie: u32, code: Range<u64>, lsda: u64, instructions: &[u8]) -> Result<()> {
        self.add_under(&self.frames.cies[cie as usize], code, lsda, instructions)
    }

    /// Adds a CIE for code whose return address is in this register.
    pub fn add_cie(&mut self, abi: &Abi, return_register: u8) -> Cie<'static> {
        let offset = self.bytes.len() as u32;
        // Length and id; version and augmentation; both alignment factors, the register and the encoding.
        self.bytes.extend([16u32, 0].map(u32::to_le_bytes).as_flattened());
        self.bytes.extend(b"\x01zR\0");
        self.bytes.extend([1, 1, return_register, 1, PC_RELATIVE_32]);
        // LLVM's unwinder reads none of a record's own rules at its first instruction.
        self.bytes.extend([gimli::DW_CFA_def_cfa.0, abi.stack_pointer as u8, abi.entry_frame_size as u8]);
        Cie { offset, code_factor: 1, has_augmentation_data: true, address_encoding: PC_RELATIVE_32, ..Cie::default() }
    }

    pub fn add_under(&mut self, cie: &Cie, code: Range<u64>, lsda: u64, instructions: &[u8]) -> Result<()> {
        let out = &mut self.bytes;
        let start = out.len();
        self.index.push((code.start, start as u32));
        out.extend([0; 4]);
        out.extend((out.len() as u32 - cie.offset).to_le_bytes());
        push_pointer(out, self.address, cie.address_encoding, code.start)?;
        push_pointer(out, self.address, cie.address_encoding & 0xf, code.end - code.start)?;
        if cie.has_augmentation_data {
            out.push(cie.lsda_encoding.and_then(encoding::fixed_size).unwrap_or(0) as u8);
            if let Some(encoding) = cie.lsda_encoding {
                push_pointer(out, self.address, encoding, lsda)?;
            }
        }
        out.extend(instructions);
        out.resize(out.len().next_multiple_of(4), gimli::DW_CFA_nop.0);
        let len = (out.len() - start - 4) as u32;
        out[start..start + 4].copy_from_slice(&len.to_le_bytes());
        Ok(())
    }

    /// The section, and the `.eh_frame_hdr` that follows it.
    pub fn finish(mut self) -> Result<(Vec<u8>, Vec<u8>)> {
        const UNSIGNED_32: u8 = 0x03;
        const FROM_HEADER_32: u8 = 0x3b;
        self.bytes.resize(self.bytes.len().next_multiple_of(4) + 4, 0);
        let address = self.address + self.bytes.len() as u64;
        let mut header = vec![1, PC_RELATIVE_32, UNSIGNED_32, FROM_HEADER_32];
        push_pointer(&mut header, address, PC_RELATIVE_32, self.address)?;
        header.extend((self.index.len() as u32).to_le_bytes());
        self.index.sort();
        for target in self.index.iter().flat_map(|&(code, record)| [code, self.address + u64::from(record)]) {
            let distance = i32::try_from(target.wrapping_sub(address) as i64).ok();
            header.extend(distance.context("the old code is out of the reach of the new unwind tables")?.to_le_bytes());
        }
        Ok((self.bytes, header))
    }
}
