//! Reads the address map of an optimized binary, with no help from relayout.

use std::ops::Range;
use std::path::Path;

use gimli::{EndianSlice, LittleEndian, Reader};

use super::Image;

#[derive(Default)]
pub struct StoredMap {
    /// The old code that a function's copy repeats byte for byte, each with its new address. Inlined code is left out.
    pub copies: Vec<(Range<u64>, u64)>,
    /// The old instructions that a jump to new code has overwritten.
    pub overwritten: Vec<Range<u64>>,
}

impl StoredMap {
    pub fn read(binary: &Path) -> StoredMap {
        let image = Image::read(binary);
        let stored = &image.bytes[image.section(".map.relayout").unwrap().file_range().unwrap()];
        let content = zstd::decode_all(stored.strip_prefix(b"RLYMAP\0\x01").unwrap()).unwrap();
        Self::decode(EndianSlice::new(&content, LittleEndian)).unwrap()
    }

    fn decode(mut data: EndianSlice<LittleEndian>) -> gimli::Result<StoredMap> {
        const COPY: u64 = 0;
        const NEW_CALL: u64 = 3;
        let (mut map, mut new, mut end) = (StoredMap::default(), 0, 0);
        let build_id = data.read_uleb128()?;
        data.skip(build_id as usize)?;
        for _part in 0..data.read_uleb128()? {
            new += data.read_uleb128()?;
            let (mut old, mut is_inlined) = (data.read_uleb128()?, false);
            for _span in 0..data.read_uleb128()? >> 1 {
                let mut word = data.read_uleb128()?;
                if word & 3 == NEW_CALL {
                    (is_inlined, word) = (word != NEW_CALL, data.read_uleb128()?);
                }
                if word & 4 != 0 {
                    old = old.wrapping_add_signed(data.read_sleb128()?);
                }
                let len = word >> 3;
                if word & 3 == COPY {
                    map.copies.extend((!is_inlined).then_some((old..old + len, new)));
                    old += len;
                }
                new += len;
            }
        }
        for _jump in 0..data.read_uleb128()? {
            let start = end + data.read_uleb128()?;
            end = start + data.read_uleb128()?;
            map.overwritten.push(start..end);
        }
        Ok(map)
    }
}
