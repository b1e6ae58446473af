//! Adds the unwind and exception tables to the output, once the code has its addresses.

use anyhow::Result;

use super::assemble::Assembled;
use super::linker::Linker;
use super::unwind::{self, FrameTable};
use crate::arch::Code;
use crate::unwind::lsda::CallSite;

impl Linker<'_> {
    pub(super) fn add_unwind_tables(&mut self, runtime: &Code) -> Result<()> {
        let (abi, parts, base) = (self.program.isa.abi(), self.parts(), self.output.next_address(4));
        let (mut exception_tables, mut lsdas) = (Vec::new(), Vec::new());
        for &(index, part, address) in &parts {
            let function = &self.functions[index];
            lsdas.push(function.handlers.as_ref().map_or(0, |_| base + exception_tables.len() as u64));
            let Some(handlers) = &function.handlers else { continue };
            let sites = function.parts[part].unwind.call_sites.iter().map(|site| CallSite {
                code: address + u64::from(site.code.start)..address + u64::from(site.code.end),
                pad: site.pad.map_or(0, |pad| self.resolve(pad, index)),
                action: site.action,
            });
            handlers.push_table(&mut exception_tables, base, address, &sites.collect::<Vec<_>>())?;
        }
        if !exception_tables.is_empty() {
            self.output.add_data(".gcc_except_table.relayout", 4, vec![exception_tables.into()]);
        }

        let mut table = FrameTable::new(&self.program.frames, self.output.next_address(8))?;
        for (&(index, part, address), lsda) in parts.iter().zip(lsdas) {
            let (function, part) = (&self.functions[index], &self.functions[index].parts[part]);
            table.add(
                function.cie,
                address..address + u64::from(part.code.offset()),
                lsda,
                &part.unwind.instructions,
            )?;
        }
        for wrapper in &self.wrappers {
            let cie = table.add_cie(abi, abi.return_register);
            let rows = unwind::describe_wrapper(self.program, &cie, &wrapper.code);
            table.add_under(&cie, wrapper.address..wrapper.address + u64::from(wrapper.code.offset()), 0, &rows)?;
        }
        let cies = &self.program.frames.cies;
        let is_plain = |function: &&Assembled| {
            let entry = self.program.function(function.function).regions[0];
            cies[function.cie as usize].personality.is_none() && self.program.starts_like_function(entry)
        };
        let plain = self.functions.iter().find(is_plain).map(|function| function.cie);
        if !runtime.bytes.is_empty() {
            let own = abi.routine_return_register.map(|register| table.add_cie(abi, register));
            if let Some(cie) = own.as_ref().or(plain.map(|cie| &cies[cie as usize])) {
                let rows = unwind::describe_routines(self.program, cie, runtime);
                table.add_under(cie, self.runtime..self.runtime + u64::from(runtime.offset()), 0, &rows)?;
            }
        }
        let (records, index) = table.finish()?;
        self.output.supersede(".eh_frame", ".old.eh_frame", 8, records);
        self.output.supersede(".eh_frame_hdr", ".old.eh_frame_hdr", 4, index);
        Ok(())
    }
}
