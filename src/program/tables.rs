//! Finds jump tables by their content.
//!
//! Nothing says where a table ends, and tables lie back to back. We take the entries from an address that a region
//! names, for as long as they lead to instructions of that region or its relatives, and stop at the next address
//! that anything names. Whether the region really jumps through the table is settled with its graph.
//!
//! The table of a [`Switch`] holds small distances from a label, as on AArch64. Nothing is written to such a table, so
//! its length may be a guess: a target that is missed runs in old code, and one too many only splits a block.

use std::cell::LazyCell;

use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::{SmallVec, smallvec};

use super::label_tables::{self, LabelTable};
use super::loaded::Loaded;
use super::references::{AddressHolder, HeldAddress, References, Transfer};
use super::regions::RegionId;
use crate::address::{OldAddr, RangeMap, located};
use crate::arch::{Switch, TableKind};

pub struct FoundTable {
    pub address: OldAddr,
    pub kind: TableKind,
    /// The label that the entries count from, if they are differences of labels.
    pub base: Option<OldAddr>,
    pub targets: Vec<OldAddr>,
    /// The regions that name the table.
    pub users: SmallVec<[RegionId; 2]>,
}
located!(FoundTable, OldAddr, |table| table.address.span(table.kind.entry_size() * table.targets.len() as u64));

pub struct FoundSwitch {
    pub switch: Switch,
    pub table: FoundTable,
}
located!(FoundSwitch, OldAddr, |found| at found.switch.jump);

pub struct Tables {
    tables: RangeMap<FoundTable>,
    /// By the address of the jump.
    pub switches: RangeMap<FoundSwitch>,
    /// The indices of each region's tables.
    uses: FxHashMap<RegionId, SmallVec<[u32; 4]>>,
}

impl Tables {
    /// Also returns the references, which then know what the tables name.
    pub fn find(file: &Loaded, references: References) -> (Self, References) {
        let groups: Vec<_> = references.table_candidates.chunk_by(|a, b| a.0 == b.0).collect();
        let (tables, others): (Vec<_>, Vec<_>) = (groups.into_par_iter())
            .map(|group| examine(file, &references, group[0].0, group.iter().map(|candidate| candidate.1).collect()))
            .unzip();
        let switches = references.switches.par_iter();
        let switches = switches.filter_map(|&(region, switch)| read_switch(file, &references, region, switch));
        let tables = RangeMap::from_iter(tables.into_iter().flatten());
        let of_labels = of_labels(file, &references, &tables);
        let (tables, mut uses) = (
            RangeMap::from_iter(tables.into_vec().into_iter().chain(of_labels)),
            FxHashMap::<_, SmallVec<_>>::default(),
        );
        for (table, index) in tables.iter().zip(0..) {
            table.users.iter().for_each(|&user| uses.entry(user).or_default().push(index));
        }
        let this = Self { tables, switches: RangeMap::new(switches.collect()), uses };
        for address in others.into_iter().flatten() {
            references.named.insert(address);
            references.suspected.insert(address);
        }
        let references = this.complete(file, references);
        (this, references)
    }

    fn complete(&self, file: &Loaded, mut references: References) -> References {
        let is_entry = |held: &HeldAddress| {
            let place = match held.holder {
                AddressHolder::Word(place) => place,
                AddressHolder::Relocation(index) => file.relocations[index as usize].place,
                _ => return false,
            };
            self.tables.at(place).is_some_and(|table| table.kind == TableKind::Absolute)
        };
        let held = references.held.par_iter().copied().inspect(|held| references.named.insert(held.target));
        references.held = RangeMap::new(held.filter(|held| !is_entry(held)).collect());
        let mut held = references.held.iter().filter_map(|held| file.code.starting_at(held.target));
        references.passes_flags_by_pointer = held.any(|id| references.facts[id].prologue.reads_flags)
            || references.facts.iter().any(|facts| facts.reads_flags_after_pointer);
        let mut links = references.links.into_vec();
        for table in self.tables.iter().chain(self.switches.iter().map(|found| &found.table)) {
            for &target in &table.targets {
                references.named.insert(target);
                if file.region_at(target).is_some_and(|region| !table.users.contains(&region))
                    && file.region(table.users[0]).code.end != target
                {
                    links.push(Transfer { from: table.users[0], to: target, is_jump: false });
                }
            }
        }
        References { links: RangeMap::new(links), ..references }
    }

    /// Whether `place` lies among the entries of a table.
    pub fn covers(&self, place: OldAddr) -> bool {
        self.tables.at(place).is_some()
    }

    pub fn used_by(&self, region: RegionId) -> impl Iterator<Item = &FoundTable> {
        self.uses.get(&region).into_iter().flatten().map(|&index| &self.tables[index as usize])
    }
}

/// The tables of label differences, in the regions that surely have one. Those in doubt are only read.
fn of_labels(file: &Loaded, references: &References, others: &RangeMap<FoundTable>) -> Vec<FoundTable> {
    let mut found = label_tables::find(file, references);
    found.retain(|table| others.at(table.address).is_none());
    found.sort_by_key(|table| (table.address, table.region));
    found.iter().flat_map(|table| &table.targets).for_each(|&target| references.named.insert(target));
    let dispatching: FxHashSet<_> = found.iter().filter(|table| table.is_certain).map(|table| table.region).collect();
    found.retain(|table| dispatching.contains(&table.region));
    // Identical functions may share a table, which then cannot lead to the copy of either.
    let shared: FxHashSet<_> =
        found.windows(2).filter(|pair| pair[0].address == pair[1].address).map(|pair| pair[0].address).collect();
    let table = |LabelTable { address, region, base, targets, is_certain, is_private }| {
        let may_change = is_certain && is_private && !shared.contains(&address) && file.isa.page_of(address).is_none();
        let kind = if may_change { TableKind::Relative } else { TableKind::Offsets(4) };
        FoundTable { address, kind, base: Some(base), targets, users: smallvec![region] }
    };
    found.into_iter().map(table).collect()
}

/// The table at `address`, if it is one, and the instructions that its further words may lead to.
fn examine(
    file: &Loaded,
    references: &References,
    address: OldAddr,
    users: SmallVec<[RegionId; 2]>,
) -> (Option<FoundTable>, Vec<OldAddr>) {
    let is_absolute = file.pointer_at(address).is_some_and(|target| file.code.span.contains(&target));
    let kind = if is_absolute { TableKind::Absolute } else { TableKind::Relative };
    let is_end = |target: OldAddr| file.region_at(target.offset(-1)).filter(|&id| file.region(id).code.end == target);
    let places = address.steps(kind.entry_size());
    let mut targets: Vec<_> = places
        .take_while(|&place| place == address || !references.named.contains_any(place..place + kind.entry_size()))
        .map_while(|place| match kind {
            TableKind::Absolute => file.pointer_at(place),
            _ => file.elf.relative_at(place, address),
        })
        .take_while(|&target| references.instruction_starts.contains(target) || is_end(target).is_some())
        .collect();

    // Data that many regions name is no jump table.
    const MAX_USERS: usize = 8;
    let sources = |to: RegionId| references.links.within(&file.region(to).code).iter().map(|link| link.from);
    let entering_users = LazyCell::new(|| users.iter().flat_map(|&user| sources(user)).collect::<FxHashSet<_>>());
    let evidence = |region: RegionId, target: OldAddr| {
        let is_start = target == file.region(region).code.start;
        let is_joined = || sources(region).any(|from| users.contains(&from)) || entering_users.contains(&region);
        match users.contains(&region) {
            // A function's entry is what tables of callbacks hold.
            true if is_start => Membership::Possible,
            is_user if is_user || (!is_start && is_joined()) => Membership::Certain,
            _ if references.could_be_fragment(file, region, target) => Membership::Possible,
            _ => Membership::None,
        }
    };
    let evidence_at = |target: OldAddr| {
        let inside = file.region_at(target).map_or(Membership::None, |region| evidence(region, target));
        // Clang points the entries for impossible cases at the end of the function.
        let ends_relative = is_end(target).is_some_and(|region| evidence(region, target) > Membership::None);
        if ends_relative { inside.max(Membership::Possible) } else { inside }
    };
    // Relative words mean something else in the next table, whose start a scan of page references may miss.
    let has_sure_end = is_absolute || file.isa.page_of(address).is_none();
    let is_eligible = users.len() <= MAX_USERS && file.elf.is_read_only(address) && has_sure_end;
    let found: Vec<_> = targets
        .iter()
        .map(|&target| evidence_at(target))
        .take_while(|&found| is_eligible && found > Membership::None)
        .collect();
    // One word alone may be half of a 64-bit distance.
    let len = if found.contains(&Membership::Certain) && (is_absolute || found.len() > 1) { found.len() } else { 0 };
    // Absolute words are already known as holders of addresses.
    let further = (address + 4 * len as u64)
        .steps(4)
        .take_while(|&place| !is_absolute && (place == address || !references.formed.contains(place)));
    let further = further.map_while(|place| file.elf.relative_at(place, address));
    let others = further.take_while(|&target| references.instruction_starts.contains(target)).collect();
    targets.truncate(len);
    ((len > 0).then(|| FoundTable { address, kind, base: None, targets, users: users.clone() }), others)
}

/// That an address is an entry of a table of some regions.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Membership {
    None,
    Possible,
    /// Only a jump table of these users would name the target.
    Certain,
}

fn read_switch(file: &Loaded, references: &References, region: RegionId, switch: Switch) -> Option<FoundSwitch> {
    /// A halfword tells no more targets apart.
    const MAX_ENTRIES: u32 = 1 << 16;
    let (code, size) = (&file.region(region).code, usize::from(switch.entry_size));
    let entries = file.elf.bytes_from(switch.table)?.chunks_exact(size).zip(switch.table.steps(size as u64));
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
        base: None,
        targets: targets.collect(),
        users: smallvec![region],
    };
    (!table.targets.is_empty()).then_some(FoundSwitch { switch, table })
}
