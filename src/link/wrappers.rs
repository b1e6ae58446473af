//! Lets a binary's own calls of `dladdr` and `backtrace_symbols` name the frames in new code.
//!
//! Those functions know only the dynamic symbols, which stay as they are. So each instruction that would enter one
//! goes to a wrapper instead, which turns new addresses into old ones.

use anyhow::Result;
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::assemble::Part;
use super::linker::Linker;
use crate::arch::wrappers::Wrapper;
use crate::arch::{Code, Flow, Inst, Scanned};
use crate::elf::Patch;
use crate::map::SpanKind;
use crate::program::{Import, Program};

const SECTION: &str = ".rodata.relayout.names";
const ALIGN: u64 = 16;

/// A wrapper at its place.
pub(super) struct Placed {
    pub address: u64,
    pub code: Code,
    wrapper: Wrapper,
    /// The instructions that are to enter it.
    transfers: Vec<Inst>,
}

/// The wrappers that the program needs, from `address` on.
pub(super) fn place(program: &Program, mut address: u64) -> Vec<Placed> {
    let mut transfers = program.transfers_to_namers();
    transfers.sort_by_key(|(import, _)| import.slot);
    let place = |group: &[(Import, Inst)]| {
        let (import, mut code) = (group[0].0, Code::default());
        let wrapper = Wrapper { takes_list: import.names_list(), table: 0, slot: import.slot };
        program.isa.wrapper(&mut code, wrapper);
        let start = (address + 1).next_multiple_of(ALIGN);
        address = start + u64::from(code.offset());
        Placed { address: start, code, wrapper, transfers: group.iter().map(|transfer| transfer.1).collect() }
    };
    transfers.chunk_by(|one, other| one.0.slot == other.0.slot).map(place).collect()
}

impl Linker<'_> {
    /// Adds the table, finishes the wrappers' code, and diverts the old instructions to it.
    pub(super) fn add_wrappers(&mut self) -> Result<()> {
        if self.wrappers.is_empty() {
            return Ok(());
        }
        let table = self.output.next_address(8);
        let distance = |address: u64| if address == 0 { 0 } else { address.wrapping_sub(table) as u32 };
        let mut pairs = self.old_addresses();
        pairs.push((table, 0));
        pairs.dedup_by(|next, kept| {
            let is_same = (next.1, kept.1) == (0, 0);
            kept.0 = if is_same { next.0 } else { kept.0 };
            is_same
        });
        let bytes = pairs.into_iter().flat_map(|(limit, old)| [limit, old]).flat_map(|at| distance(at).to_le_bytes());
        self.output.add_data(SECTION, 8, vec![bytes.collect()]);

        let mut wrappers = std::mem::take(&mut self.wrappers);
        for placed in &mut wrappers {
            placed.code.clear();
            self.program.isa.wrapper(&mut placed.code, Wrapper { table, ..placed.wrapper });
            for transfer in placed
                .transfers
                .iter()
                .filter(|old| self.is_beyond_jump(old.address, placed.address).is_none())
                .collect::<Vec<_>>()
            {
                let mut code = Code::default();
                if self.program.isa.divert(
                    &mut code,
                    transfer,
                    self.program.bytes(transfer.address..transfer.end()),
                    placed.address,
                ) {
                    self.fill(&mut code, transfer.address, usize::MAX)?;
                    self.output.patch([Patch::new(transfer.address, &code.bytes)]);
                }
            }
        }
        self.wrappers = wrappers;
        Ok(())
    }

    /// The pairs of the table, as addresses. A return address gets its original, and any other address in an
    /// exported function a place nearby.
    fn old_addresses(&self) -> Vec<(u64, u64)> {
        let program = self.program;
        let exported: FxHashSet<_> = program.exported_functions().collect();
        let pairs_of = |(index, number, address): (usize, usize, u64)| {
            let function = &self.functions[index];
            let (entry, part) = (program.function(function.function).address, &function.parts[number]);
            let last = address + u64::from(part.code.offset()) - 1;
            let mut pairs = vec![(address - 1, 0)];
            if exported.contains(&entry) {
                pairs.extend(return_addresses(program, part, address).into_iter().filter(|pair| pair.0 <= last));
                pairs.push((last, entry + 1));
            }
            pairs
        };
        let mut pairs: Vec<_> = self.parts().into_par_iter().flat_map_iter(pairs_of).collect();
        pairs.dedup_by_key(|pair| pair.0);
        pairs
    }
}

/// Where each call in a part ends, and where its original does.
fn return_addresses(program: &Program, part: &Part, address: u64) -> Vec<(u64, u64)> {
    let mut scanned = Scanned::default();
    program.isa.scan(&part.code.bytes, address, &(0..0), &mut scanned);
    let calls = scanned.insts.iter().filter(|inst| matches!(inst.flow, Flow::Call | Flow::IndirectCall));
    let pair = |call: &Inst| {
        let offset = (call.address - address) as u32;
        let span = part.spans[..part.spans.partition_point(|span| span.offset <= offset)].last()?;
        let old = match (span.kind, span.old.call) {
            (SpanKind::Added, 0) => return None,
            (SpanKind::Copy, 0) => span.old.after(offset - span.offset).address + u64::from(call.len),
            _ => program.inst_at(span.old.in_function())?.end(),
        };
        Some((call.end(), old))
    };
    calls.filter_map(pair).collect()
}
