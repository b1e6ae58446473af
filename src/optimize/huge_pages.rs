//! Huge pages for the code of large programs.
//!
//! Such a program spends much of a short run on faults that map its own file a few pages at a time. A start-up
//! routine advises the kernel to keep the file in huge pages, which are mapped and unmapped in one go. The code stays
//! backed by the file, so profilers and debuggers see no difference, processes share it, and nothing is opened.
//!
//! A system-call filter may kill a program for a call that it never made before, so the program has to import it.

use anyhow::Result;
use object::elf as abi;

use super::Context;
use crate::arch::{Code, Shortcuts};
use crate::elf::{Elf, Output, Patch};
use crate::link::{Extras, Linker};

const HUGE_PAGE: u64 = 2 << 20;
/// Smaller programs gained nothing that could be measured.
const LEAST_CODE: u64 = 8 * HUGE_PAGE;

pub struct HugePages<'a> {
    elf: &'a Elf<'a>,
    shortcuts: &'static dyn Shortcuts,
    page_size: u64,
    /// The dynamic tag that names the routine of a library; an executable's is its entry point.
    hook: Option<u64>,
    /// Where the routine goes on.
    then: u64,
    hot_bytes: u64,
}

impl<'a> HugePages<'a> {
    pub fn plan(context: &Context<'a>, hot_bytes: u64) -> Option<Self> {
        let elf = context.program.elf;
        let code: u64 = elf.sections.iter().filter(|section| section.is_code()).map(|section| section.size).sum();
        let is_imported = || [&b"madvise"[..], b"posix_madvise"].iter().any(|name| context.program.imports(name));
        let is_allowed = context.settings.uses_huge_pages && (context.settings.allows_madvise || is_imported());
        let is_wanted = is_allowed && code >= LEAST_CODE && hot_bytes > 0;
        let shortcuts = context.shortcuts.filter(|_| is_wanted)?;
        let is_pie = elf.dynamic_value(abi::DT_FLAGS_1).is_some_and(|flags| flags & abi::DF_1_PIE.0 != 0);
        let (hook, then) = if is_pie || !elf.is_position_independent() {
            (None, elf.entry())
        } else {
            elf.dynamic.iter().find(|entry| entry.tag == abi::DT_INIT).map(|init| (Some(init.place), init.value))?
        };
        Some(Self { elf, shortcuts, page_size: context.program.isa.abi().page_size, hook, then, hot_bytes })
    }

    /// The padding costs a megabyte of file on average, which only a few huge pages of hot code repay.
    pub fn code_align(&self) -> u64 {
        if self.hot_bytes >= 2 * HUGE_PAGE { HUGE_PAGE } else { 0 }
    }

    pub fn finish(self, linker: Linker<'a>) -> Result<Output<'a>> {
        // The unwind tables are left out: they are seldom read.
        let tables = [".eh_frame_hdr", ".eh_frame"].into_iter().filter_map(|name| self.elf.section(name));
        let read_only = self.elf.loads().iter().filter(|load| !load.has(abi::PF_W)).map(|load| {
            let inside = tables.clone().map(|table| table.address).filter(|start| load.addresses().contains(start));
            load.address..inside.min().unwrap_or(load.addresses().end)
        });
        let ranges = [linker.code()].into_iter().chain(read_only).map(|range| {
            let start = range.start / self.page_size * self.page_size;
            (start, (range.end - start) as u32)
        });
        let ranges: Vec<_> = ranges.filter(|range| u64::from(range.1) >= HUGE_PAGE).collect();
        let (routine, mut runtime) = (linker.code().end, Code::default());
        self.shortcuts.advise_huge_pages(&mut runtime, &ranges, self.then);
        let mut output = linker.finish(Extras { runtime, ..Extras::default() })?;
        match self.hook {
            Some(place) => output.patch([Patch::new(place, &routine.to_le_bytes())]),
            None => output.entry = routine,
        }
        Ok(output)
    }
}
