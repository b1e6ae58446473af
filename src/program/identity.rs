//! Finds the code that the program knows by its address, and that so must run nowhere else.
//!
//! A function's address keeps its value, so holding one is no reason. The evidence is of something more: that the
//! address is set against a program counter, or that the bytes there are read or written.

use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::arguments::{PointerUses, READ_ARGUMENTS};
use super::load::Program;
use super::pin::Pin;
use super::references::{AddressHolder, HeldAddress};
use super::regions::RegionId;
use super::services::{Service, ServiceUse};
use crate::address::{AddrRange, OldAddr};
use crate::arch::{AddressUse, Fault, Flow, Reference};

/// How many calls may lie between the code that names a function and the code that hands it to the system.
const CALLS_BETWEEN: usize = 2;
/// A table of functions is followed this far at most.
const LONGEST_TABLE: u64 = 4096;

impl Program<'_> {
    pub(super) fn known_by_address(&self) -> Vec<(RegionId, Pin)> {
        let with = |pin| move |region| (region, pin);
        let (regions, may_find_functions) = (self.code.par_ids(), self.may_find_functions());
        let uses = regions.map_init(FxHashMap::default, |known_uses, region| {
            Some((region, self.use_of_address(region, may_find_functions, known_uses)?))
        });
        let mut pins: Vec<_> = uses.flatten().collect();
        pins.extend(self.in_bounded_sections().map(with(Pin::AddressCompared)));
        pins.extend(self.with_stored_returns().into_iter().map(with(Pin::ReturnAddressAsData)));
        pins.extend(self.named_by(self.sealers()).into_iter().map(with(Pin::DataInCode)));
        pins.extend(self.named_by(self.patchers()).into_iter().map(with(Pin::MayBePatched)));
        pins.extend(self.with_recognised_faults().into_iter().map(with(Pin::FaultRecognised)));
        pins.extend(self.sought_in_backtraces().into_iter().map(with(Pin::OwnAddress)));
        // gprof counts a call only if caller and callee lie in the old code.
        pins.extend(self.users_of(Service::CountCall, 1).into_iter().map(with(Pin::Profiled)));
        // Such a call goes to a wrapper, which only its old copy is taught.
        let stubless = self.stubless_uses_of_namers().filter(|_| self.names_own_frames());
        pins.extend(stubless.map(|used| (used.region, Pin::NamesFrames)));
        pins
    }

    fn holders_of_start(&self, region: RegionId) -> &[HeldAddress] {
        self.references.held.starting_at(self.region(region).code.start)
    }

    /// What instructions do with the address at which the region starts. `known_uses` remembers what callees do with
    /// their arguments.
    fn use_of_address(
        &self,
        region: RegionId,
        may_find_functions: bool,
        known_uses: &mut FxHashMap<(RegionId, u8), PointerUses>,
    ) -> Option<Pin> {
        self.holders_of_start(region).iter().find_map(|held| {
            let (at, usage) = held.holder.instruction()?;
            let is_harmless = match usage {
                AddressUse::Arithmetic => return Some(Pin::AddressCompared),
                AddressUse::Read => return Some(Pin::DataInCode),
                AddressUse::Argument { index, call } => match self.callee_from(at + u64::from(call)) {
                    callee if self.reads_bytes(callee) && usize::from(index) < READ_ARGUMENTS => {
                        return Some(Pin::DataInCode);
                    }
                    callee if let Some(callee) = self.own_code_of(callee) => {
                        let uses = known_uses
                            .entry((callee, index))
                            .or_insert_with(|| self.uses_of_argument(callee, index.into()));
                        if !uses.is_called && uses.accesses.iter().any(|offsets| offsets.start >= 0) {
                            return Some(Pin::DataInCode);
                        }
                        uses.is_called || uses.is_tested_for_equality
                    }
                    _ => false,
                },
                AddressUse::Entry => return None,
                AddressUse::Equality => true,
                AddressUse::Pointer => false,
            };
            let is_own = self.function_containing(at) == Some(self.owner(region));
            (is_own && (!is_harmless || may_find_functions)).then_some(Pin::OwnAddress)
        })
    }

    /// Whether the program can get from a program counter to the start of its function, which in a copy is another.
    fn may_find_functions(&self) -> bool {
        !self.elf.needs_libraries() || self.uses_of(Service::FindFunction).next().is_some()
    }

    /// The regions of a small section whose bounds the program has, as it does by `__start_NAME` and `__stop_NAME`.
    fn in_bounded_sections(&self) -> impl Iterator<Item = RegionId> {
        let largest = self.code.sections.iter().max_by_key(|section| section.size());
        let sections = self.elf.sections.iter().filter(move |section| {
            let holders = self.references.held.starting_at(section.address);
            let has_bounds = section.name.bytes().all(|byte| byte == b'_' || byte.is_ascii_alphanumeric());
            let is_computed =
                |held: &HeldAddress| matches!(held.holder.instruction(), Some((_, AddressUse::Arithmetic)));
            section.is_code()
                && Some(&section.addresses()) != largest
                && self.references.named.contains(section.addresses().end)
                && holders.iter().any(|held| has_bounds || is_computed(held))
        });
        sections.flat_map(|section| self.code.within(section.addresses()))
    }

    /// The functions whose addresses the code of `regions` forms, or finds in the data that it names.
    fn named_by(&self, regions: impl IntoIterator<Item = RegionId>) -> FxHashSet<RegionId> {
        let mut named = FxHashSet::default();
        for scanned in regions.into_iter().map(|region| self.scan(&self.region(region).code)) {
            let operands = scanned.insts.iter().filter(|inst| {
                inst.flow == Flow::Next && matches!(inst.reference, Reference::Address | Reference::Memory)
            });
            for address in operands.map(|inst| inst.target).chain(scanned.constants.iter().map(|found| found.value)) {
                named.extend(self.code.starting_at(address));
                named.extend(self.stored_at(address).filter_map(|pointer| self.code.starting_at(pointer)));
            }
        }
        named
    }

    /// The pointers in the object at `address`, which ends where anything names another.
    fn stored_at(&self, address: OldAddr) -> impl Iterator<Item = OldAddr> {
        let places = (address.align_up(8)..address + LONGEST_TABLE).every(8);
        let inside = places.take_while(move |&place| {
            !self.code.span.contains(&place) && (place == address || !self.references.named.contains(place))
        });
        inside.filter_map(|place| self.own_pointer_at(place))
    }

    /// The regions that map memory and then change its protection once, as a compiler of code does. A patch would
    /// take a call to open the code as well. They may copy from the functions that they name.
    fn sealers(&self) -> FxHashSet<RegionId> {
        // A library that intercepts calls hands the address of each function on.
        let is_handed_on = |used: &ServiceUse| {
            let code = self.bytes(used.inst.address..self.region(used.region).code.end);
            used.inst.flow == Flow::Next && matches!(self.isa.address_use(code), AddressUse::Argument { .. })
        };
        let mappers: FxHashSet<_> =
            self.uses_of(Service::Map).filter(|used| !is_handed_on(used)).map(|used| used.region).collect();
        let mut protectors: Vec<_> = self.uses_of(Service::Protect).map(|used| used.region).collect();
        protectors.sort_unstable();
        let once = protectors.chunk_by(PartialEq::eq).filter(|calls| calls.len() == 1).map(|calls| calls[0]);
        once.filter(|region| mappers.contains(region)).collect()
    }

    /// The regions that make memory executable, as one does after a patch if not during it, and their callers.
    fn patchers(&self) -> FxHashSet<RegionId> {
        let passes = |region: RegionId, rights: i32| self.isa.passes_number(self.bytes_of(region), rights as u16);
        let sealers = self.sealers();
        let mut users = self.users_of(Service::Protect, 1);
        users.retain(|&region| {
            passes(region, libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC)
                || passes(region, libc::PROT_READ | libc::PROT_EXEC) && !sealers.contains(&region)
        });
        self.with_callers(users, CALLS_BETWEEN)
    }

    /// The other regions that one enters directly.
    fn callees_of(&self, region: RegionId) -> FxHashSet<RegionId> {
        let transfers = self.scan(&self.region(region).code).insts.into_iter().filter(|inst| inst.flow.is_direct());
        transfers.filter_map(|inst| self.region_at(inst.target)).filter(|&other| other != region).collect()
    }

    /// Whether control stays in the region, and in what it calls up to `depth` deep, until it returns.
    fn only_returns(&self, region: RegionId, depth: usize) -> bool {
        let facts = self.facts(region);
        facts.is_clean
            && !facts.calls_out
            && !facts.has_indirect_jump
            && self.callees_of(region).into_iter().all(|callee| depth > 0 && self.only_returns(callee, depth - 1))
    }

    /// A signal handler that reads the program counter may know any function that it names, and the first
    /// instruction of any whose address the program holds.
    fn with_recognised_faults(&self) -> FxHashSet<RegionId> {
        let counter = self.isa.abi().saved_counter;
        let candidates = self.named_by(self.users_of(Service::InstallHandler, CALLS_BETWEEN));
        let candidates: Vec<_> =
            candidates.into_iter().map(|region| (region, self.uses_of_argument(region, 2))).collect();
        // The kernel passes the number of the signal first, and nothing fourth. So a function that takes a pointer there
        // gets a context only from a handler that passes one on.
        let suits_kernel = |region| [0, 3].into_iter().all(|at| self.uses_of_argument(region, at).accesses.is_empty());
        let has_callbacks = candidates.iter().any(|(region, context)| context.is_passed_on && suits_kernel(*region));
        let (mut known, mut survived) = (FxHashSet::default(), None);
        for (handler, PointerUses { accesses, .. }) in candidates {
            if accesses.iter().any(|offsets| offsets.contains(&counter)) {
                known.extend(self.named_by(self.callees_of(handler).into_iter().chain([handler])));
                if has_callbacks || suits_kernel(handler) {
                    let only_looks = accesses.len() == 1 && self.only_returns(handler, CALLS_BETWEEN);
                    survived = survived.max(Some(if only_looks { Fault::Passing } else { Fault::Recurring }));
                }
            }
        }
        let is_held = |held: &HeldAddress| !matches!(held.holder, AddressHolder::DynamicSymbol | AddressHolder::Other);
        let faults_at_once = |&region: &RegionId| {
            survived.is_some_and(|worst| {
                self.holders_of_start(region).iter().any(is_held)
                    && self.isa.fault_at_once(self.bytes_of(region)).is_some_and(|fault| fault <= worst)
            })
        };
        known.extend(self.code.ids().filter(faults_at_once));
        known
    }

    /// The functions that are named near code which finds the start of a frame's function, to compare that with.
    fn sought_in_backtraces(&self) -> FxHashSet<RegionId> {
        let services = [Service::FindFunction, Service::WalkStack].into_iter().filter(|_| self.may_find_functions());
        self.named_by(services.flat_map(|service| self.users_of(service, 1)))
    }
}
