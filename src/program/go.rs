//! The code that Go's runtime looks up by address. What cgo links in lies outside it.

use std::ops::Range;

use object::elf as abi;

use super::loaded::Loaded;
use crate::address::{AddrRange, OldAddr};

/// The first word of the runtime's table of functions since Go 1.16, 1.18 and 1.20.
const MAGIC_NUMBERS: [u32; 3] = [0xffff_fffa, 0xffff_fff0, 0xffff_fff1];
/// The runtime's record of a module starts with a pointer to that table, and has the bounds of its code here.
const BOUNDS: u64 = 160;

/// Nothing for a program without Go, and all addresses if the bounds cannot be found.
pub fn code(file: &Loaded) -> Range<OldAddr> {
    let has = |name| file.elf.section(name).is_some();
    if !has(".gopclntab") && !has(".go.buildinfo") && !has(".note.go.buildid") {
        return Range::default();
    }
    let bounds = |module: OldAddr| {
        let header = file.elf.u64_at(file.pointer_at(module)?)?;
        let is_table = MAGIC_NUMBERS.contains(&(header as u32)) && header >> 32 & 0xff00_ffff == 8 << 24;
        let code = file.pointer_at(module + BOUNDS)?..file.pointer_at(module + BOUNDS + 8)?;
        (is_table && !code.is_empty() && file.code.contains(code.start) && code.end <= file.code.span.end)
            .then_some(code)
    };
    let data = file.elf.sections.iter().filter(|section| section.is_loaded() && section.has(abi::SHF_WRITE));
    let words =
        data.flat_map(|section| (section.address.align_up(8)..section.address + section.data.len() as u64).every(8));
    let all = words.filter_map(bounds).reduce(|one, other| one.start.min(other.start)..one.end.max(other.end));
    all.unwrap_or(OldAddr::ZERO..OldAddr::MAX)
}
