//! Writing unwind tables.
//!
//! The output has a single `.eh_frame` with the old records and the new, because debuggers find that section by name,
//! and one sorted index over both.

use std::ops::Range;

use anyhow::{Context, Result};

use super::encoding::{self, PC_RELATIVE_32, push_number, push_pointer};
use super::frames::{Cie, Frames};
use crate::address::{AddrRange, NewAddr, OldAddr};

/// The new `.eh_frame` while it is being written.
pub struct FrameTable {
    address: NewAddr,
    bytes: Vec<u8>,
    /// The start of each record's code, and the record's offset.
    index: Vec<(NewAddr, u32)>,
}

impl FrameTable {
    /// Starts with the old records, to be loaded at `address`.
    pub fn new(frames: &Frames, address: NewAddr) -> Result<Self> {
        let mut bytes = frames.records.to_vec();
        // A reader that walks the section would stop at a terminator, so the record before it takes it for padding.
        for &(offset, len) in &frames.padded_records {
            bytes[offset as usize..][..4].copy_from_slice(&len.to_le_bytes());
        }
        for field in frames.pointer_fields().filter(|field| encoding::is_pc_relative(field.encoding)) {
            let place = address + u64::from(field.offset);
            encoding::store_pointer(
                &mut bytes[field.offset as usize..],
                place,
                field.encoding,
                field.value.map(OldAddr::in_output),
            )?;
        }
        let described = frames.fdes.iter().filter(|fde| fde.code.start != OldAddr::ZERO && !fde.code.is_empty());
        Ok(Self { address, bytes, index: described.map(|fde| (fde.code.start.in_output(), fde.offset)).collect() })
    }

    /// Adds a CIE for code whose return address is in this register, and whose frame at first ends so far above the stack
    /// pointer.
    pub fn add_cie(&mut self, return_register: u8, stack_pointer: u8, frame_size: u8) -> Cie<'static> {
        let offset = self.bytes.len() as u32;
        // Length and id; version and augmentation; both alignment factors, the register and the encoding.
        self.bytes.extend([16u32, 0].map(u32::to_le_bytes).as_flattened());
        self.bytes.extend(b"\x01zR\0");
        self.bytes.extend([1, 1, return_register, 1, PC_RELATIVE_32]);
        // LLVM's unwinder reads none of a record's own rules at its first instruction.
        self.bytes.extend([gimli::DW_CFA_def_cfa.0, stack_pointer, frame_size]);
        Cie { offset, code_factor: 1, has_augmentation_data: true, address_encoding: PC_RELATIVE_32, ..Cie::default() }
    }

    pub fn add(&mut self, cie: &Cie, code: Range<NewAddr>, lsda: Option<NewAddr>, instructions: &[u8]) -> Result<()> {
        let out = &mut self.bytes;
        let start = out.len();
        self.index.push((code.start, start as u32));
        out.extend([0; 4]);
        out.extend((out.len() as u32 - cie.offset).to_le_bytes());
        push_pointer(out, self.address, cie.address_encoding, Some(code.start))?;
        push_number(out, cie.address_encoding, code.size())?;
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
        push_pointer(&mut header, address, PC_RELATIVE_32, Some(self.address))?;
        header.extend((self.index.len() as u32).to_le_bytes());
        self.index.sort();
        for target in self.index.iter().flat_map(|&(code, record)| [code, self.address + u64::from(record)]) {
            let distance = i32::try_from(target.distance_from(address)).ok();
            header.extend(distance.context("the old code is out of the reach of the new unwind tables")?.to_le_bytes());
        }
        Ok((self.bytes, header))
    }
}
