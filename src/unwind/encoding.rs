//! The number and pointer encodings of unwind and exception tables.

use anyhow::{Context, Result, bail, ensure};
use gimli::Reader;

use crate::address::{Addr, Bytes, Cursor, NewAddr, Old, OldAddr};

pub const OMIT: u8 = 0xff;
pub const ULEB128: u8 = 0x01;
pub const SLEB128: u8 = 0x09;
pub const INDIRECT: u8 = 0x80;
/// A signed 32-bit distance from the field itself.
pub const PC_RELATIVE_32: u8 = 0x1b;

pub fn is_pc_relative(encoding: u8) -> bool {
    encoding & 0x70 == 0x10
}

/// Reads a number in the format that the low half of `encoding` names.
pub fn read_number(bytes: &mut Bytes, encoding: u8) -> Result<u64> {
    Ok(match encoding & 0xf {
        0x0 | 0x4 | 0xc => bytes.read_u64()?,
        0x1 => bytes.read_uleb128()?,
        0x2 => bytes.read_u16()?.into(),
        0x3 => bytes.read_u32()?.into(),
        0x9 => bytes.read_sleb128()? as u64,
        0xa => bytes.read_i16()? as u64,
        0xb => bytes.read_i32()? as u64,
        _ => bail!("unknown pointer encoding {encoding:#x}"),
    })
}

/// Reads a pointer that may be null, without following an indirect one.
pub fn read_pointer(cursor: &mut Cursor<Old>, encoding: u8) -> Result<Option<OldAddr>> {
    let place = cursor.position();
    Ok(match read_number(cursor, encoding)? {
        0 => None,
        value if encoding & 0x70 == 0 => Some(Addr::new(value)),
        value if is_pc_relative(encoding) => Some(place.offset(value as i64)).filter(|&sum| sum != Addr::ZERO),
        _ => bail!("unsupported pointer encoding {encoding:#x}"),
    })
}

pub fn fixed_size(encoding: u8) -> Option<usize> {
    match encoding & 0xf {
        0x0 | 0x4 | 0xc => Some(8),
        0x3 | 0xb => Some(4),
        0x2 | 0xa => Some(2),
        _ => None,
    }
}

/// Writes `number` at the start of `field`, in a format of fixed size.
fn store_number(field: &mut [u8], encoding: u8, number: u64) -> Result<()> {
    let size = fixed_size(encoding).with_context(|| format!("unsupported pointer encoding {encoding:#x}"))?;
    let (unused, is_signed) = (64 - 8 * size as u32, encoding & 0x8 != 0);
    let kept = if is_signed { ((number << unused) as i64 >> unused) as u64 } else { number << unused >> unused };
    ensure!(kept == number, "an address is out of the reach of the unwind tables");
    field[..size].copy_from_slice(&number.to_le_bytes()[..size]);
    Ok(())
}

pub fn push_number(table: &mut Vec<u8>, encoding: u8, number: u64) -> Result<()> {
    let at = table.len();
    table.resize(at + fixed_size(encoding).unwrap_or(0), 0);
    store_number(&mut table[at..], encoding, number)
}

/// The number that stands for `pointer` at `place`.
fn encode(place: NewAddr, encoding: u8, pointer: Option<NewAddr>) -> u64 {
    let base = if is_pc_relative(encoding) { place } else { Addr::ZERO };
    pointer.map_or(0, |pointer| pointer.distance_from(base) as u64)
}

/// Writes `pointer` at the start of `field`, which will be loaded at `place`.
pub fn store_pointer(field: &mut [u8], place: NewAddr, encoding: u8, pointer: Option<NewAddr>) -> Result<()> {
    store_number(field, encoding, encode(place, encoding, pointer))
}

/// Appends `pointer` to `table`, which will be loaded at `address`.
pub fn push_pointer(table: &mut Vec<u8>, address: NewAddr, encoding: u8, pointer: Option<NewAddr>) -> Result<()> {
    push_number(table, encoding, encode(address + table.len() as u64, encoding, pointer))
}
