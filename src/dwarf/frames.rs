//! `.debug_frame`, by which debuggers unwind code that has no unwind entry. Each part of a copy gets a record.

use anyhow::Result;

use super::sections::SectionEdit;
use crate::address::AddrRange;
use crate::elf::Section;
use crate::map::{AddressMap, Part};
use crate::program::Program;
use crate::unwind::frames::{Fde, Frames};
use crate::unwind::rows::{Rows, Stretch};

pub fn update<'a>(headers: &[Section<'a>], program: &Program, map: &AddressMap) -> Result<Option<SectionEdit<'a>>> {
    let is_wanted = |header: &Section| header.is_called(".debug_frame") && !header.is_loaded();
    let Some(index) = headers.iter().position(is_wanted) else { return Ok(None) };
    let old = headers[index].content()?;
    let (frames, mut added) = (Frames::parse_debug(&old)?, Vec::new());
    for part in map.parts.iter() {
        let Some((cie, instructions)) = describe(&frames, program, map, part) else { continue };
        let len = (24 + instructions.len()).next_multiple_of(8);
        let end = added.len() + len;
        added.extend([len as u32 - 4, cie].map(u32::to_le_bytes).as_flattened());
        added.extend([part.code.start.get(), part.code.size()].map(u64::to_le_bytes).as_flattened());
        added.extend(instructions);
        added.resize(end, gimli::DW_CFA_nop.0);
    }
    if added.is_empty() {
        return Ok(None);
    }
    drop(frames);
    Ok(Some(SectionEdit::Replace(index, headers[index].in_kind(vec![old, added.into()])?)))
}

/// The offset of a CIE and the instructions for `part`, if the section describes all of its function.
fn describe(frames: &Frames, program: &Program, map: &AddressMap, part: &Part) -> Option<(u32, Vec<u8>)> {
    let code = program.code_of(program.function_at(part.function)?);
    let mut fdes = code.map(|code| frames.fdes.starting_at(code.start).first()).collect::<Option<Vec<&Fde>>>()?;
    let cie = Some(frames.cie(fdes[0])).filter(|cie| !cie.has_augmentation_data)?;
    fdes.sort_by_key(|fde| fde.code.start);
    let (mut rows, mut initial) = (Rows::default(), None);
    for fde in &fdes {
        let start = rows.add(frames.cie(fde), fde, fde.code.end).ok()?;
        initial = initial.or((frames.cie(fde).offset == cie.offset).then_some(start));
    }
    let stretches = map.spans_of(part).iter().map(|span| Stretch {
        offset: (span.new - part.code.start) as u32,
        old: span.old.frame_code(span.kind, span.len),
        depth: 0,
    });
    let function = program.function_at(part.function);
    let inside = stretches.filter(|stretch| program.function_containing(stretch.old.start) == function);
    Some((cie.offset, rows.transcribe(cie, &initial?, program.isa.abi().stack_pointer, inside).ok()?))
}
