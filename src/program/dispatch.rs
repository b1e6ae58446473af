//! Works out where a function's indirect jumps can go.
//!
//! Patching a table entry does not depend on which jump uses it, since old and new targets are equivalent. Knowing
//! the jump matters only for counting: a table with a single known jump gives ordinary edges. In every other case
//! the targets are *labels*, which any indirect jump of the function may reach.

use rustc_hash::FxHashSet;

use super::functions::Function;
use super::imports::Callee;
use super::load::Program;
use super::pin::Pin;
use super::references::{AddressHolder, HeldAddress};
use super::tables::{FoundSwitch, FoundTable};
use crate::address::OldAddr;
use crate::arch::{AddressUse, Dispatch, Flow, Inst, Mirror, TableKind};

/// How many instructions before a jump may take part in computing its target.
const WINDOW: usize = 24;

pub struct UsedTable<'p> {
    pub found: &'p FoundTable,
    /// The entries that the function can use.
    pub targets: &'p [OldAddr],
    /// The address of the only jump through it.
    pub only_jump: Option<OldAddr>,
    pub mirror: Option<Box<Mirror>>,
}

#[derive(Default)]
pub struct Dispatches<'p> {
    pub tables: Vec<UsedTable<'p>>,
    /// Addresses inside the function that are held outside its tables.
    pub loose_labels: Vec<OldAddr>,
}

struct IndirectJump {
    address: OldAddr,
    dispatch: Dispatch,
}

pub fn resolve<'p>(program: &'p Program, function: &Function, insts: &[Inst]) -> Result<Dispatches<'p>, Pin> {
    let mut jumps = find_jumps(program, insts);
    let switches =
        function.regions.iter().flat_map(|&region| program.tables.switches.within(&program.region(region).code));
    let mut tables: Vec<_> = switches.map(|found| plan_switch(program, found)).collect();
    let mut found: Vec<_> = function.regions.iter().flat_map(|&region| program.tables.used_by(region)).collect();
    found.sort_by_key(|table| table.address);
    found.dedup_by_key(|table| table.address);
    let of_labels: Vec<_> = found.extract_if(.., |table| table.base.is_some()).collect();
    let index_of = |dispatch: Dispatch| match dispatch {
        Dispatch::Table { kind, address: Some(address), .. } => {
            found.binary_search_by_key(&address, |table| table.address).ok().filter(|&at| found[at].kind == kind)
        }
        _ => None,
    };
    // Each table's known jumps, and the most entries that any of them allows.
    let mut claims = vec![(Vec::new(), 0); found.len()];
    jumps.retain(|jump| {
        let (Some(index), Dispatch::Table { len, .. }) = (index_of(jump.dispatch), jump.dispatch) else { return true };
        claims[index].0.push(jump.address);
        claims[index].1 = claims[index].1.max(len.unwrap_or(u32::MAX));
        false
    });
    let is_relative = |jump: &&IndirectJump| matches!(jump.dispatch, Dispatch::Table { kind: TableKind::Relative, .. });
    let relative_jumps: Vec<_> = jumps.iter().filter(is_relative).collect();
    // Sums that are only stored may serve for anything.
    if relative_jumps.is_empty() && tables.is_empty() && !of_labels.is_empty() {
        return Err(Pin::ComputedJump);
    }
    let bases: FxHashSet<_> = of_labels.iter().filter_map(|table| table.base).collect();
    let as_labels = |found: &'p FoundTable| UsedTable { found, targets: &found.targets, only_jump: None, mirror: None };
    tables.extend(of_labels.into_iter().map(as_labels));
    let has_pointer_jump = jumps.len() > relative_jumps.len() || tables.iter().any(|table| table.mirror.is_none());
    let loose_labels = loose_labels(program, function, has_pointer_jump, &bases)?;
    let relative_tables = found.iter().filter(|table| table.kind == TableKind::Relative).count();
    let is_unexplained = |jump: &IndirectJump| match jump.dispatch {
        Dispatch::Computed => true,
        Dispatch::Table { kind: TableKind::Relative, address, .. } => {
            match address.filter(|&base| program.code.contains(base)) {
                Some(base) => !bases.contains(&base),
                None => relative_tables == 0 && (bases.is_empty() || address.is_some()),
            }
        }
        _ => false,
    };
    if jumps.iter().any(is_unexplained) {
        return Err(Pin::ComputedJump);
    }

    let unclaimed =
        found.iter().zip(&claims).filter(|(table, claim)| table.kind == TableKind::Relative && claim.0.is_empty());
    let is_paired = relative_jumps.len() == 1 && unclaimed.count() == 1 && bases.is_empty();
    let is_own = |&target: &OldAddr| program.function_containing(target) == Some(program.owner(function.regions[0]));
    for (found, (known, len)) in found.into_iter().zip(claims) {
        let has_unknown_jumps = match found.kind {
            // The sum may be formed on the way to a jump that several tables share.
            TableKind::Relative => !relative_jumps.is_empty() || (known.is_empty() && has_pointer_jump),
            _ => has_pointer_jump,
        };
        let (only_jump, len) = match known[..] {
            // The end of a string or array is also the start of what follows, which may be another function's table.
            [] if !has_unknown_jumps && !found.targets.iter().any(is_own) => continue,
            [] if !has_unknown_jumps => return Err(Pin::InteriorAddress),
            [] if is_paired && found.kind == TableKind::Relative => (Some(relative_jumps[0].address), u32::MAX),
            [only] if !has_unknown_jumps || (is_paired && found.kind == TableKind::Relative) => (Some(only), len),
            _ => (None, if has_unknown_jumps { u32::MAX } else { len }),
        };
        tables.push(UsedTable {
            found,
            targets: &found.targets[..found.targets.len().min(len as usize)],
            only_jump,
            mirror: None,
        });
    }
    Ok(Dispatches { tables, loose_labels })
}

/// New code gets to new targets through a mirror where the instruction set can write one. Otherwise it goes to the old
/// targets, each of which gets a jump.
fn plan_switch<'p>(program: &Program, FoundSwitch { switch, table }: &'p FoundSwitch) -> UsedTable<'p> {
    let (region, targets) = (table.users[0], &table.targets[..]);
    let mirror = program.isa.plan_mirror(program.bytes_of(region), program.region(region).code.start, switch, targets);
    UsedTable {
        found: table,
        targets,
        only_jump: mirror.is_some().then_some(switch.jump),
        mirror: mirror.map(Box::new),
    }
}

fn find_jumps(program: &Program, insts: &[Inst]) -> Vec<IndirectJump> {
    let mut jumps = Vec::new();
    for (index, jump) in insts.iter().enumerate() {
        if jump.flow != Flow::IndirectJump || !matches!(program.callee(jump), Callee::Unknown) {
            continue;
        }
        if !program.tables.switches.within(&jump.code()).is_empty() {
            continue;
        }
        let pairs = insts[index.saturating_sub(WINDOW)..=index].windows(2).rev();
        let run = pairs.take_while(|pair| pair[0].flow.falls_through() && pair[0].end() == pair[1].address).count();
        let mut start = index - run;
        // What comes before a place where paths join holds on one of them only.
        if let Some(join) = last_join(insts, start..index) {
            start = join;
        }
        let code = insts[start].address..jump.end();
        jumps.push(IndirectJump {
            address: jump.address,
            dispatch: program.isa.dispatch(program.bytes(code.clone()), code.start),
        });
    }
    jumps
}

/// The last instruction after the first of `window`, its end included, that a nearby branch goes to.
fn last_join(insts: &[Inst], window: std::ops::Range<usize>) -> Option<usize> {
    const NEARBY: usize = 2048;
    let inside = insts[window.start].address + 1..=insts[window.end].address;
    let around = &insts[window.start.saturating_sub(NEARBY)..insts.len().min(window.end + NEARBY)];
    let targets = around.iter().filter(|inst| inst.flow.is_direct() && inside.contains(&inst.target));
    let last = targets.map(|inst| inst.target).max()?;
    (window.start..=window.end).find(|&index| insts[index].address == last)
}

/// An address inside a function is a label if the function can jump to one. Otherwise it is there to be compared
/// with a program counter, which a copy would never equal. Nothing may be added to one, but the entries of the tables that
/// count from these `bases`.
fn loose_labels(
    program: &Program,
    function: &Function,
    has_pointer_jump: bool,
    bases: &FxHashSet<OldAddr>,
) -> Result<Vec<OldAddr>, Pin> {
    let mut labels = Vec::new();
    for &region in &function.regions {
        let code = &program.region(region).code;
        let inside = code.start + u64::from(code.start == function.address)..code.end;
        for holders in program.references.held.within(&inside).chunk_by(|a, b| a.target == b.target) {
            let address = holders[0].target;
            let is_instruction = program.references.instruction_starts.contains(address);
            // Without relocations, numbers and short strings look like addresses too.
            let is_sure = |held: &HeldAddress| {
                matches!(
                    held.holder,
                    AddressHolder::Instruction(..)
                        | AddressHolder::Relocation(_)
                        | AddressHolder::Packed(_)
                        | AddressHolder::Other
                )
            };
            if holders.iter().any(is_sure) && !(is_instruction && has_pointer_jump) {
                return Err(if is_instruction { Pin::InteriorAddress } else { Pin::DataInCode });
            }
            let is_summed = |held: &HeldAddress| matches!(held.holder.instruction(), Some((_, AddressUse::Arithmetic)));
            if is_instruction && has_pointer_jump && holders.iter().any(is_summed) && !bases.contains(&address) {
                return Err(Pin::ComputedJump);
            } else if is_instruction && has_pointer_jump {
                labels.push(address);
            }
        }
    }
    Ok(labels)
}
