//! Gives each new instruction the unwind row and the call site of the old one that it stands for.

use anyhow::Result;
use smallvec::SmallVec;

use super::assembled::{PartCallSite, PartCode, PartSpan};
use crate::address::{OldAddr, bytes};
use crate::arch::Local;
use crate::map::SpanKind;
use crate::program::{Cfg, Pin, Program};
use crate::unwind::encoding;
use crate::unwind::frames::Cie;
use crate::unwind::rows::{Row, Rows};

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
    /// None for a function without unwind entries, whose copy gets none either.
    pub fn new(program: &'p Program<'p>, cfg: &'p Cfg) -> Result<Option<Self>, Pin> {
        let regions = &program.function(cfg.function).regions;
        let mut fdes: SmallVec<[_; 2]> = regions.iter().filter_map(|&region| program.fde(region)).collect();
        let Some(&chosen) = fdes.iter().find(|fde| fde.lsda.is_some()).or(fdes.first()) else { return Ok(None) };
        if fdes.len() < regions.len() {
            return Err(Pin::OddUnwindEntry);
        }
        let shared = program.frames.cie(chosen);
        fdes.sort_by_key(|fde| fde.code.start);
        let (mut rows, mut initial) = (Rows::default(), Row::default());
        for fde in fdes {
            let cie = program.frames.cie(fde);
            let personality = |cie: &Cie| cie.personality.map(|routine| routine.value);
            let agrees = (cie.return_register, &cie.marks) == (shared.return_register, &shared.marks)
                && (fde.lsda.is_none() || personality(cie) == personality(shared));
            let start = rows.add(cie, fde, fde.code.end).ok().filter(|_| agrees).ok_or(Pin::OddUnwindEntry)?;
            if fde.cie == chosen.cie {
                initial = start;
            }
        }
        let is_relocated = |encoding: u8| !encoding::is_pc_relative(encoding) && program.elf.is_position_independent();
        let lsda_encoding = shared.lsda_encoding.filter(|_| cfg.handlers.is_some());
        if rows.expressions().any(|expression| depends_on_address(expression, program.isa.abi().program_counter))
            || is_relocated(shared.address_encoding)
            || lsda_encoding.is_some_and(|encoding| is_relocated(encoding) || encoding::fixed_size(encoding).is_none())
        {
            return Err(Pin::OddUnwindEntry);
        }
        Ok(Some(Self { program, cfg, cie: chosen.cie, rows, initial }))
    }

    /// `pad` gives the place in the part that stands for an old landing pad.
    pub fn describe(&self, part: &mut PartCode, pad: impl Fn(OldAddr) -> Option<Local>) -> Result<(), Pin> {
        part.rows = self.rows_of(&part.spans).map_err(|_| Pin::OddUnwindEntry)?;
        part.call_sites = self.call_sites_of(&part.spans, pad).ok_or(Pin::OddExceptionTable)?;
        Ok(())
    }

    fn rows_of(&self, spans: &[PartSpan]) -> Result<Vec<u8>> {
        let cie = &self.program.frames.cies[self.cie as usize];
        let stretches = spans.iter().map(PartSpan::stretch);
        // An added jump that leaves the function has no row of its own, and changes nothing.
        let inside = stretches.filter(|stretch| self.cfg.offset_of(stretch.old.start).is_some());
        self.rows.transcribe(cie, &self.initial, self.program.isa.abi().stack_pointer, inside)
    }

    fn call_sites_of(&self, spans: &[PartSpan], pad: impl Fn(OldAddr) -> Option<Local>) -> Option<Vec<PartCallSite>> {
        let Some(handlers) = &self.cfg.handlers else { return Some(Vec::new()) };
        let mut found: Vec<PartCallSite> = Vec::new();
        for span in spans {
            let (old, is_plain) = (span.stretch().old, span.kind == SpanKind::Copy && span.old.call.is_none());
            for site in handlers.call_sites.touching(&old).iter().filter(|site| !site.code.is_empty()) {
                let offset = |address: OldAddr| span.offset + (address.clamp(old.start, old.end) - old.start) as u32;
                let code = if is_plain {
                    offset(site.code.start)..offset(site.code.end)
                } else {
                    span.offset..span.offset + span.len
                };
                let (pad, action) = (if let Some(old) = site.pad { Some(pad(old)?) } else { None }, site.action);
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
    let mut operations = gimli::Expression(bytes(expression)).operations(format);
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
