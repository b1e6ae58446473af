//! Android's packed relocations: a stream of signed LEB128 numbers, in groups that share what their members have in common.

use gimli::Reader;

use crate::address::bytes;

const SHARES_INFO: i64 = 1;
const SHARES_STRIDE: i64 = 2;
const SHARES_ADDEND: i64 = 4;
const HAS_ADDEND: i64 = 8;

/// The fields of an `Elf64_Rela`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Unpacked {
    pub place: u64,
    pub info: u64,
    pub addend: i64,
}

/// None if the stream is damaged, or holds more than `most` relocations.
pub fn unpack(data: &[u8], most: u64) -> Option<Vec<Unpacked>> {
    let mut data = bytes(data.strip_prefix(b"APS2")?);
    let mut next = || data.read_sleb128().ok();
    let count = u64::try_from(next()?).ok().filter(|&count| count <= most)? as usize;
    let (mut all, mut last) = (Vec::new(), Unpacked { place: next()? as u64, ..Unpacked::default() });
    while all.len() < count {
        let (size, flags) = (usize::try_from(next()?).ok().filter(|&size| size <= count - all.len())?, next()?);
        let has = |flag| flags & flag != 0;
        let stride = if has(SHARES_STRIDE) { Some(next()?) } else { None };
        let info = if has(SHARES_INFO) { Some(next()?) } else { None };
        match (has(HAS_ADDEND), has(SHARES_ADDEND)) {
            (true, true) => last.addend = last.addend.wrapping_add(next()?),
            (true, false) => {}
            (false, _) => last.addend = 0,
        }
        for _ in 0..size {
            last.place = last.place.wrapping_add_signed(stride.or_else(&mut next)?);
            last.info = info.or_else(&mut next)? as u64;
            if has(HAS_ADDEND) && !has(SHARES_ADDEND) {
                last.addend = last.addend.wrapping_add(next()?);
            }
            all.push(last);
        }
    }
    Some(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_share_fields_and_damage_is_refused() {
        // Two relocations with a stride and a type in common, then one with nothing.
        let stream = b"APS2\x03\x10\x02\x0b\x08\x08\x20\x7c\x01\x00\x18\x06";
        let found = unpack(stream, 3).unwrap().into_iter().map(|one| (one.place, one.info, one.addend));
        assert!(found.eq([(0x18, 8, 0x20), (0x20, 8, 0x1c), (0x38, 6, 0)]));
        assert_eq!(unpack(stream, 2), None);
        assert!((0..stream.len()).all(|len| unpack(&stream[..len], 3).is_none()));
    }
}
