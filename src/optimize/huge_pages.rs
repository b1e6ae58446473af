//! Huge pages for the code of large programs.
//!
//! Such a program spends much of a short run on faults that map its own file a few pages at a time. A start-up
//! routine advises the kernel to keep the file in huge pages, which are mapped and unmapped in one go. The code stays
//! backed by the file, so profilers and debuggers see no difference, processes share it, and nothing is opened.
//!
//! A system-call filter may kill a program for a call that it never made before, so the program has to import it.

use std::ops::Range;

use object::elf as abi;

use super::settings::Settings;
use crate::address::{AddrRange, NewAddr};
use crate::arch::{Code, HugePageAdvice};
use crate::elf::{Elf, Output};
use crate::link::LoaderHook;
use crate::program::Program;

const HUGE_PAGE: u64 = 2 << 20;
/// Smaller programs gained nothing that could be measured.
const LEAST_CODE: u64 = 8 * HUGE_PAGE;

pub struct HugePages<'a> {
    elf: &'a Elf<'a>,
    advice: &'static dyn HugePageAdvice,
    page_size: u64,
    hook: LoaderHook,
    hot_bytes: u64,
}

pub fn imports_advice(program: &Program) -> bool {
    [&b"madvise"[..], b"posix_madvise"].iter().any(|name| program.imports(name))
}

impl<'a> HugePages<'a> {
    pub fn plan(program: &Program<'a>, settings: &Settings, hot_bytes: u64) -> Option<Self> {
        let elf = program.elf;
        let code: u64 = elf.sections.iter().filter(|section| section.is_code()).map(|section| section.size).sum();
        let is_allowed = settings.uses_huge_pages && (settings.allows_madvise || imports_advice(program));
        let is_wanted = is_allowed && code >= LEAST_CODE && hot_bytes > 0;
        let advice = program.isa.huge_page_advice().filter(|_| is_wanted)?;
        Some(Self { elf, advice, page_size: program.isa.abi().page_size, hook: LoaderHook::first(elf)?, hot_bytes })
    }

    /// The padding costs a megabyte of file on average, which only a few huge pages of hot code repay.
    pub fn code_align(&self) -> u64 {
        if self.hot_bytes >= 2 * HUGE_PAGE { HUGE_PAGE } else { 0 }
    }

    /// The routine for an output with this new code.
    pub fn routine(&self, code: &Range<NewAddr>) -> Code {
        // The unwind tables are left out: they are seldom read.
        let tables = [".eh_frame_hdr", ".eh_frame"].into_iter().filter_map(|name| self.elf.section(name));
        let read_only = self.elf.loads().iter().filter(|load| !load.has(abi::PF_W)).map(|load| {
            let inside = tables.clone().map(|table| table.address).filter(|start| load.addresses().contains(start));
            load.address.in_output()..inside.min().unwrap_or(load.addresses().end).in_output()
        });
        let ranges =
            [code.clone()].into_iter().chain(read_only).map(|range| range.start.align_down(self.page_size)..range.end);
        let (ranges, mut routine): (Vec<_>, _) =
            (ranges.filter(|range| range.size() >= HUGE_PAGE).collect(), Code::default());
        self.advice.advise_huge_pages(&mut routine, &ranges, self.hook.then);
        routine
    }

    /// Makes the loader start at `routine`.
    pub fn hook(&self, routine: NewAddr, output: &mut Output) {
        self.hook.divert(routine, output);
    }
}
