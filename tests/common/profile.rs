//! Reads the edge counts of a native profile as `docs/profile-format.md` describes them, with no help from relayout.

use std::path::Path;

use gimli::{EndianSlice, LittleEndian, Reader};

use super::{Run, with_suffix};

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// How often each edge of the first function called `name` was taken, according to a profile or a counter file.
pub fn edge_counts(profile: &Path, name: &str) -> Vec<u64> {
    const HEADER_SIZE: usize = 28;
    let native = with_suffix(profile, ".native");
    relayout!["merge", profile, "-o", native].ok();
    let content = zstd::decode_all(&std::fs::read(native).unwrap()[HEADER_SIZE..]).unwrap();
    let mut rest = Bytes::new(&content, LittleEndian);
    for _ in 0..number(&mut rest) {
        let mut function = counted(&mut rest);
        if *counted(&mut function) != *name.as_bytes() {
            continue;
        }
        let _file = counted(&mut function);
        let [_hash, _address, _build, _sampled, _entries, blocks] = numbers(&mut function);
        for _ in 0..blocks {
            let [_offset, _instructions] = numbers(&mut function);
            let (_hash, _count) = (function.read_u64().unwrap(), number(&mut function));
        }
        return (0..number(&mut function)).map(|_| numbers(&mut function)).map(|[_from, _to, count]| count).collect();
    }
    panic!("{} has no function {name}", profile.display())
}

fn number(bytes: &mut Bytes) -> u64 {
    bytes.read_uleb128().unwrap()
}

fn numbers<const N: usize>(bytes: &mut Bytes) -> [u64; N] {
    std::array::from_fn(|_| number(bytes))
}

/// A length, and that many bytes.
fn counted<'a>(bytes: &mut Bytes<'a>) -> Bytes<'a> {
    let len = number(bytes);
    bytes.split(len as usize).unwrap()
}
