//! Adds the unwind and exception tables to the output, once the code has its addresses.

use anyhow::Result;

use super::assembled::PartSpan;
use super::placement::{PlacedCode, PlacedPart, Placement};
use crate::address::{NewAddr, push_sleb, push_uleb};
use crate::arch::{Abi, Code};
use crate::elf::Output;
use crate::unwind::frames::Cie;
use crate::unwind::lsda::CallSite;
use crate::unwind::rows::{Stretch, push_advance};
use crate::unwind::sframe::{self, SFrame};
use crate::unwind::table::FrameTable;

pub fn add_tables(
    placement: &Placement,
    wrappers: &[PlacedCode],
    runtime: &PlacedCode,
    output: &mut Output,
) -> Result<()> {
    let (program, parts, base) = (placement.program, placement.parts(), output.next_address(4));
    let (mut exception_tables, mut lsdas) = (Vec::new(), Vec::new());
    for placed in &parts {
        lsdas.push(placed.function.handlers.as_ref().map(|_| base + exception_tables.len() as u64));
        let Some(handlers) = &placed.function.handlers else { continue };
        let start = placed.code.start;
        let sites = placed.part.call_sites.iter().map(|site| CallSite {
            code: start + u64::from(site.code.start)..start + u64::from(site.code.end),
            pad: site.pad.map(|pad| placed.home.address_of(pad)),
            action: site.action,
        });
        handlers.push_table(&mut exception_tables, base, start, &sites.collect::<Vec<_>>())?;
    }
    if !exception_tables.is_empty() {
        output.add_data(".gcc_except_table.relayout", 4, vec![exception_tables.into()]);
    }

    let (abi, cies) = (program.isa.abi(), &program.frames.cies);
    let mut table = FrameTable::new(&program.frames, output.next_address(8))?;
    for (placed, lsda) in parts.into_iter().zip(lsdas) {
        if let Some(cie) = placed.function.cie {
            table.add(&cies[cie as usize], placed.code, lsda, &placed.part.rows)?;
        }
    }
    let add_cie =
        |table: &mut FrameTable, register| table.add_cie(register, abi.stack_pointer as u8, abi.entry_frame_size as u8);
    for wrapper in wrappers {
        let cie = add_cie(&mut table, abi.return_register);
        table.add(&cie, wrapper.addresses(), None, &describe_wrapper(abi, &cie, &wrapper.code))?;
    }
    if !runtime.code.bytes.is_empty() {
        let own = abi.routine_return_register.map(|register| add_cie(&mut table, register));
        let entries = placement
            .functions
            .iter()
            .filter_map(|(copy, _)| Some((&cies[copy.cie? as usize], program.function(copy.function).regions[0])));
        let mut plain =
            entries.filter(|&(cie, entry)| cie.personality.is_none() && program.starts_like_function(entry));
        if let Some(cie) = own.as_ref().or_else(|| Some(plain.next()?.0)) {
            table.add(cie, runtime.addresses(), None, &describe_depths(abi, cie, &runtime.code, |_, _| {}))?;
        }
    }
    let (records, index) = table.finish()?;
    output.supersede(".eh_frame", ".old.eh_frame", 8, records);
    output.supersede(".eh_frame_hdr", ".old.eh_frame_hdr", 4, index);
    if let Some(table) = with_sframe(placement, output.next_address(8)) {
        output.supersede(sframe::SECTION, ".old.sframe", 8, table);
    }
    Ok(())
}

fn with_sframe(placement: &Placement, address: NewAddr) -> Option<Vec<u8>> {
    let program = placement.program;
    let mut table = SFrame::parse(program.elf.section(sframe::SECTION).filter(|section| section.is_loaded())?)?;
    for PlacedPart { function, part, code, .. } in placement.parts() {
        let inside = |stretch: &Stretch| program.function_containing(stretch.old.start) == Some(function.function);
        table.add(
            code,
            program.function(function.function).address,
            part.spans.iter().map(PartSpan::stretch).filter(inside),
        );
    }
    table.finish(address)
}

/// The rows of a routine that calls, under a CIE with no rule for registers. Whatever is on its stack starts with its
/// return address.
fn describe_wrapper(abi: &Abi, cie: &Cie, code: &Code) -> Vec<u8> {
    describe_depths(abi, cie, code, |out, frame_size| {
        let rule = if frame_size > 0 { gimli::DW_CFA_offset_extended_sf } else { gimli::DW_CFA_restore_extended };
        out.extend([rule.0, abi.return_register]);
        if frame_size > 0 {
            push_sleb(out, -8);
        }
    })
}

/// The rows of a routine that keeps no frame but what it pushes.
fn describe_depths(abi: &Abi, cie: &Cie, code: &Code, add_rules: impl Fn(&mut Vec<u8>, u64)) -> Vec<u8> {
    let (mut out, mut position) = (Vec::new(), 0);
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
