//! Which code uses a service of the system, itself or through its callees.

use oxc_index::{IndexVec, index_vec};
use rustc_hash::FxHashSet;

use super::imports::Import;
use super::load::Program;
use super::regions::RegionId;
use super::services::{Service, ServiceUse};
use crate::arch::Flow;

impl Program<'_> {
    /// Whether the binary exports a function, and imports one that names addresses after such.
    pub fn names_own_frames(&self) -> bool {
        self.imports.by_slot.values().any(Import::names_addresses) && self.exported_functions().next().is_some()
    }

    pub(super) fn stubless_uses_of_namers(&self) -> impl Iterator<Item = &ServiceUse> {
        let uses = self.uses_of(Service::NameAddress).chain(self.uses_of(Service::NameAddresses));
        uses.filter(|used| matches!(used.inst.flow, Flow::IndirectCall | Flow::IndirectJump))
    }

    pub(super) fn uses_of(&self, service: Service) -> impl Iterator<Item = &ServiceUse> {
        self.references.service_uses.iter().filter(move |used| used.service == service)
    }

    /// The regions that use a service, through an import, a function of its name or a system call, and those that reach them
    /// by at most `depth` calls.
    pub(super) fn users_of(&self, service: Service, depth: usize) -> FxHashSet<RegionId> {
        let makes_call = |&region: &RegionId| {
            let code = || self.bytes_of(region);
            self.facts(region).enters_kernel
                && service.system_call().is_some_and(|call| self.isa.may_make_system_call(code(), call))
        };
        let mut users: FxHashSet<_> = self.uses_of(service).map(|used| used.region).collect();
        // A C library that is linked in wraps this call twice, and the others once.
        let wrappers = if service == Service::InstallHandler { 2 } else { 1 };
        users.extend(self.with_callers(self.code.ids().filter(makes_call).collect(), wrappers));
        let own = self.code.names.iter().filter(|name| Service::of(name.text.as_bytes()) == Some(service));
        users.extend(self.with_callers(own.filter_map(|name| self.code.starting_at(name.address)).collect(), 1));
        self.with_callers(users, depth)
    }

    pub(super) fn with_callers(&self, mut regions: FxHashSet<RegionId>, depth: usize) -> FxHashSet<RegionId> {
        if regions.is_empty() {
            return regions;
        }
        let mut is_member: IndexVec<RegionId, _> = index_vec![false; self.code.regions.len()];
        for _ in 0..depth {
            regions.iter().for_each(|&region| is_member[region] = true);
            let jumps = regions.iter().flat_map(|&region| self.references.links.within(&self.region(region).code));
            let jumpers: Vec<_> = jumps.map(|link| link.from).collect();
            let calls = self.direct_calls().filter(|call| is_member[call.callee]);
            regions.extend(calls.map(|call| call.caller).chain(jumpers));
        }
        regions
    }
}
