//! The number and pointer encodings of unwind and exception tables.

use anyhow::{Context, Result, bail, ensure};
use gimli::{EndianSlice, LittleEndian, Reader};

pub const OMIT: u8 = 0xff;
pub const ULEB128: u8 = 0x01;
pub const SLEB128: u8 = 0x09;
pub const PC_RELATIVE: u8 = 0x10;
pub const INDIRECT: u8 = 0x80;
/// A signed 32-bit distance from the field itself.
pub const PC_RELATIVE_32: u8 = 0x1b;

pub type Bytes<'a> = EndianSlice<'a, LittleEndian>;

pub fn bytes(data: &[u8]) -> Bytes<'_> {
    EndianSlice::new(data, LittleEndian)
}

/// A reader that knows the address of what it reads.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub rest: Bytes<'a>,
    end: u64,
}

impl<'a> Cursor<'a> {
    pub fn new(data: &'a [u8], address: u64) -> Self {
        Self { rest: bytes(data), end: address + data.len() as u64 }
    }

    pub fn address(&self) -> u64 {
        self.end - self.rest.len() as u64
    }

    /// Splits off the next `len` bytes.
    pub fn take(&mut self, len: u64) -> Result<Self> {
        let address = self.address();
        Ok(Self::new(self.rest.split(len as usize)?.slice(), address))
    }

    /// Reads a number in the format that the low half of `encoding` names.
    pub fn number(&mut self, encoding: u8) -> Result<u64> {
        Ok(match encoding & 0xf {
            0x0 | 0x4 | 0xc => self.rest.read_u64()?,
            0x1 => self.rest.read_uleb128()?,
            0x2 => self.rest.read_u16()?.into(),
            0x3 => self.rest.read_u32()?.into(),
            0x9 => self.rest.read_sleb128()? as u64,
            0xa => self.rest.read_i16()? as u64,
            0xb => self.rest.read_i32()? as u64,
            _ => bail!("unknown pointer encoding {encoding:#x}"),
        })
    }

    /// Reads a pointer, without following an indirect one. Null stays null.
    pub fn pointer(&mut self, encoding: u8) -> Result<u64> {
        let place = self.address();
        Ok(match (self.number(encoding)?, encoding & 0x70) {
            (0, _) => 0,
            (value, 0) => value,
            (value, PC_RELATIVE) => place.wrapping_add(value),
            _ => bail!("unsupported pointer encoding {encoding:#x}"),
        })
    }
}

pub fn fixed_size(encoding: u8) -> Option<usize> {
    match encoding & 0xf {
        0x0 | 0x4 | 0xc => Some(8),
        0x3 | 0xb => Some(4),
        0x2 | 0xa => Some(2),
        _ => None,
    }
}

/// Writes `pointer` at the start of `field`, which will be loaded at `place`.
pub fn store_pointer(field: &mut [u8], place: u64, encoding: u8, pointer: u64) -> Result<()> {
    let size = fixed_size(encoding).with_context(|| format!("unsupported pointer encoding {encoding:#x}"))?;
    let value = if pointer != 0 && encoding & 0x70 == PC_RELATIVE { pointer.wrapping_sub(place) } else { pointer };
    let unused = 64 - 8 * size as u32;
    let is_signed = encoding & 0x8 != 0;
    let kept = if is_signed { ((value << unused) as i64 >> unused) as u64 } else { value << unused >> unused };
    ensure!(kept == value, "address {pointer:#x} is out of the reach of the unwind tables");
    field[..size].copy_from_slice(&value.to_le_bytes()[..size]);
    Ok(())
}

/// Appends `pointer` to `table`, which will be loaded at `address`.
pub fn push_pointer(table: &mut Vec<u8>, address: u64, encoding: u8, pointer: u64) -> Result<()> {
    let at = table.len();
    table.resize(at + fixed_size(encoding).unwrap_or(0), 0);
    store_pointer(&mut table[at..], address + at as u64, encoding, pointer)
}

pub fn push_uleb(out: &mut Vec<u8>, value: u64) {
    out.extend_from_slice(gimli::leb128::write::Leb128::unsigned(value).bytes());
}

pub fn push_sleb(out: &mut Vec<u8>, value: i64) {
    out.extend_from_slice(gimli::leb128::write::Leb128::signed(value).bytes());
}
