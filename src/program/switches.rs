//! Switches whose tables hold small distances from a label, as on AArch64.
//!
//! Nothing is written to such a table, so its length may be a guess: a target that is missed runs in old code, and
//! one too many only splits a block. New code gets to new targets through a mirror where the instruction set can
//! write one. Otherwise it goes to the old targets, each of which gets a jump.

use std::ops::Range;

use smallvec::smallvec;

use super::dispatch::UsedTable;
use super::tables::FoundTable;
use super::{Function, Program, RegionId};
use crate::arch::{Switch, TableKind};

/// A halfword tells no more targets apart.
const MAX_ENTRIES: u32 = 1 << 16;

pub struct FoundSwitch {
    pub switch: Switch,
    pub table: FoundTable,
}

/// How a switch is dispatched in new code: by a table that has a word for each value of an entry.
#[derive(Clone, Debug)]
pub struct Mirror {
    pub switch: Switch,
    /// The first of the instructions that are replaced; the jump is the last.
    pub start: u64,
    pub entries: Range<i64>,
}

pub fn read(program: &Program, region: RegionId, switch: Switch) -> Option<FoundSwitch> {
    let (references, code) = (&program.references, &program.region(region).code);
    let size = usize::from(switch.entry_size);
    let entries = program.elf.bytes_from(switch.table)?.chunks_exact(size).zip((switch.table..).step_by(size));
    let targets = entries
        .take(switch.len.unwrap_or(MAX_ENTRIES) as usize)
        .take_while(|&(_, place)| switch.len.is_some() || place == switch.table || !references.named.contains(place))
        .map(|(bytes, _)| {
            let (entry, unused) = (bytes.iter().rfold(0, |high, &low| high << 8 | i64::from(low)), 64 - 8 * size);
            switch.target(if switch.is_signed { entry << unused >> unused } else { entry })
        })
        // Clang points the entries for impossible cases at the end of the function.
        .take_while(|&target| {
            target == code.end
                || (references.instruction_starts.contains(target) && (switch.len.is_some() || code.contains(&target)))
        });
    let table = FoundTable {
        address: switch.table,
        kind: TableKind::Offsets(switch.entry_size),
        targets: targets.collect(),
        users: smallvec![region],
    };
    (!table.targets.is_empty()).then_some(FoundSwitch { switch, table })
}

impl Program<'_> {
    /// The labels that the function's switches count from.
    pub(super) fn switch_bases(&self, function: &Function) -> impl Iterator<Item = u64> {
        let switches = function.regions.iter().flat_map(|&region| self.tables.switches_in(&self.region(region).code));
        switches.map(|found| found.switch.base)
    }
}

impl FoundSwitch {
    pub fn plan(&self, program: &Program) -> UsedTable<'_> {
        let (switch, targets) = (self.switch, &self.table.targets[..]);
        let code = &program.region(self.table.users[0]).code;
        let plan = program.isa.mirror_plan(program.bytes(code.clone()), code.start, &switch, targets);
        let mirror = plan.map(|(start, entries)| Box::new(Mirror { switch, start, entries }));
        UsedTable { found: &self.table, targets, only_jump: mirror.is_some().then_some(switch.jump), mirror }
    }
}
