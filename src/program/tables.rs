//! Finds jump tables by their content.
//!
//! Nothing says where a table ends, and tables lie back to back. We take the entries from an address that a region
//! names, for as long as they lead to instructions of that region or its relatives, and stop at the next address
//! that anything names. Whether the region really jumps through the table is settled with its graph.

use std::ops::Range;

use rayon::prelude::*;
use smallvec::SmallVec;

use super::references::AddressHolder;
use super::switches::{self, FoundSwitch};
use super::{Program, RegionId};
use crate::arch::TableKind;

pub struct FoundTable {
    pub address: u64,
    pub kind: TableKind,
    pub targets: Vec<u64>,
    /// The regions that name the table.
    pub users: SmallVec<[RegionId; 2]>,
}

#[derive(Default)]
pub struct Tables {
    /// By address.
    pub tables: Vec<FoundTable>,
    /// By the address of the jump.
    pub switches: Vec<FoundSwitch>,
    /// Each user with the index of its table; sorted.
    uses: Vec<(RegionId, u32)>,
    /// Instructions that relative words lead to, though they belong to no table.
    pub stray_targets: Vec<u64>,
    /// The indices of the address holders that are entries of tables; sorted.
    pub entry_holders: Vec<usize>,
}

impl Tables {
    pub fn find(program: &Program) -> Self {
        let references = &program.references;
        let groups: Vec<_> = references.table_candidates.chunk_by(|a, b| a.0 == b.0).collect();
        let found = groups.into_par_iter().map(|group| {
            let (address, users) = (group[0].0, group.iter().map(|candidate| candidate.1).collect());
            examine(program, address, users)
        });
        let switches = references.switches.par_iter();
        let switches = switches.filter_map(|&(region, switch)| switches::read(program, region, switch)).collect();
        let mut this = Self { switches, ..Self::default() };
        for (table, strays) in found.collect::<Vec<_>>() {
            this.stray_targets.extend(strays);
            if let Some(table) = table {
                this.uses.extend(table.users.iter().map(|&user| (user, this.tables.len() as u32)));
                this.tables.push(table);
            }
        }
        this.uses.sort_unstable();
        for (index, held) in references.held.iter().enumerate() {
            let place = match held.holder {
                AddressHolder::Word(place) => place,
                AddressHolder::Relocation(relocation) => program.relocations[relocation as usize].place,
                _ => continue,
            };
            let table = this.tables[..this.tables.partition_point(|table| table.address <= place)].last();
            if table.is_some_and(|t| t.kind == TableKind::Absolute && place < t.address + 8 * t.targets.len() as u64) {
                this.entry_holders.push(index);
            }
        }
        this
    }

    /// Whether `place` lies among the entries of a table.
    pub fn covers(&self, place: u64) -> bool {
        let table = self.tables[..self.tables.partition_point(|table| table.address <= place)].last();
        table.is_some_and(|table| place - table.address < table.kind.entry_size() * table.targets.len() as u64)
    }

    pub fn switches_in(&self, code: &Range<u64>) -> &[FoundSwitch] {
        super::within(&self.switches, code, |found| found.switch.jump)
    }

    pub fn used_by(&self, region: RegionId) -> impl Iterator<Item = &FoundTable> {
        let key = u64::from(region.0);
        let uses = super::within(&self.uses, &(key..key + 1), |entry| entry.0.0.into());
        uses.iter().map(|entry| &self.tables[entry.1 as usize])
    }
}

/// The table at `address`, if it is one, and the instructions that its further words may lead to.
fn examine(program: &Program, address: u64, users: SmallVec<[RegionId; 2]>) -> (Option<FoundTable>, Vec<u64>) {
    let is_absolute = program.pointer_at(address).is_some_and(|target| program.code.span.contains(&target));
    let kind = if is_absolute { TableKind::Absolute } else { TableKind::Relative };
    let is_end =
        |target: u64| program.region_at(target.wrapping_sub(1)).filter(|&id| program.region(id).code.end == target);
    let places = (address..).step_by(kind.entry_size() as usize);
    let mut targets: Vec<_> = places
        .take_while(|&place| {
            place == address || !program.references.named.contains_any(place..place + kind.entry_size())
        })
        .map_while(|place| match kind {
            TableKind::Absolute => program.pointer_at(place),
            _ => Some(address.wrapping_add_signed(program.elf.i32_at(place)?.into())),
        })
        .take_while(|&target| program.references.instruction_starts.contains(target) || is_end(target).is_some())
        .collect();

    // Data that many regions name is no jump table.
    const MAX_USERS: usize = 8;
    let kinship = |target: u64| {
        let inside = program.region_at(target).map_or(Kinship::None, |region| kinship(program, &users, region, target));
        // Clang points the entries for impossible cases at the end of the function.
        let ends_relative =
            is_end(target).is_some_and(|region| kinship(program, &users, region, target) > Kinship::None);
        if ends_relative { inside.max(Kinship::Possible) } else { inside }
    };
    // Relative words mean something else in the next table, whose start a scan of page references may miss.
    let has_sure_end = is_absolute || program.isa.abi().reference_page.is_none();
    let is_eligible = users.len() <= MAX_USERS && program.elf.is_read_only(address) && has_sure_end;
    let kin: Vec<_> =
        targets.iter().map(|&target| kinship(target)).take_while(|&kin| is_eligible && kin > Kinship::None).collect();
    // One word alone may be half of a 64-bit distance.
    let len = if kin.contains(&Kinship::Certain) && (is_absolute || kin.len() > 1) { kin.len() } else { 0 };
    // Absolute words are already known as holders of addresses.
    let further = (address + 4 * len as u64..)
        .step_by(4)
        .take_while(|&place| !is_absolute && (place == address || !program.references.formed.contains(place)));
    let further = further.map_while(|place| Some(address.wrapping_add_signed(program.elf.i32_at(place)?.into())));
    let strays = further.take_while(|&target| program.references.instruction_starts.contains(target)).collect();
    targets.truncate(len);
    ((len > 0).then_some(FoundTable { address, kind, targets, users }), strays)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kinship {
    None,
    Possible,
    /// Only a jump table of these users would name the target.
    Certain,
}

fn kinship(program: &Program, users: &[RegionId], region: RegionId, target: u64) -> Kinship {
    let code = &program.region(region).code;
    // A function's entry is what tables of callbacks hold.
    let if_related = if target == code.start { Kinship::Possible } else { Kinship::Certain };
    if users.contains(&region) {
        return if_related;
    }
    let jumps = |from: RegionId, to: RegionId| {
        program.references.links_into(&program.region(to).code).iter().any(|link| link.from == from)
    };
    if target != code.start && users.iter().any(|&user| jumps(user, region) || jumps(region, user)) {
        if_related
    } else if program.could_be_fragment(region, target == code.start) {
        Kinship::Possible
    } else {
        Kinship::None
    }
}
