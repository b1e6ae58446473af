//! What each call may do that matters to counting.
//!
//! A call that exits, throws or jumps away unbalances its block, so such a block needs more counters around it.
//! A call that forks must be followed by a check, so that the child gets counters of its own.

use oxc_index::IndexVec;

use crate::address::{OldAddr, RangeMap};
use crate::arch::Inst;
use crate::arch::count::Syscall;
use crate::program::{Callee, FunctionId, Pins, Program, Service};

/// Whether each function has some property.
type Property = IndexVec<FunctionId, bool>;

bitflags::bitflags! {
    #[derive(Clone, Copy)]
    pub struct CallEffects: u8 {
        const MAY_LEAVE = 1;
        const MAY_FORK = 2;
        /// It may be `sigaction` or one of its kin, which take the signal as their first argument.
        const SETS_SIGNAL_ACTION = 4;
        /// It is `pthread_sigmask` or `sigprocmask`. Within the C library, one calls the other.
        const SETS_SIGNAL_MASK = 8;
    }
}

const OF_ANY_CODE: CallEffects = CallEffects::MAY_LEAVE.union(CallEffects::MAY_FORK);

/// A call, or a jump that may be a tail call.
#[derive(Clone, Copy)]
pub struct Handover<'p> {
    pub inst: &'p Inst,
    pub callee: Callee<'p>,
    /// The function whose entry it goes to.
    pub function: Option<FunctionId>,
    pub effects: CallEffects,
}

pub struct Callees<'p> {
    pub program: &'p Program<'p>,
    effects: IndexVec<FunctionId, CallEffects>,
    /// Whether some calls need to be told the old addresses of new code.
    pub names_own_frames: bool,
}

impl<'p> Callees<'p> {
    pub fn find(program: &'p Program<'p>, pins: &Pins) -> Self {
        let regions = |id: FunctionId| program.function(id).regions.iter().copied();
        let jumps_anywhere = |id| regions(id).any(|region| program.may_jump_anywhere(region));
        let calls_out = |id| regions(id).any(|region| program.facts(region).calls_out);
        let jumps =
            program.jumps_between_regions().filter_map(|(from, to)| Some((program.owner(to?), program.owner(from))));
        let jumps: Vec<_> = jumps.collect();
        let calls = program.direct_calls().map(|call| (program.owner(call.callee), program.owner(call.caller)));

        let may_leave = program.function_ids().map(|id| calls_out(id) || jumps_anywhere(id));
        let may_leave = spread(may_leave.collect(), calls.chain(jumps.iter().copied()));
        // A function with counters checks after its own calls. A pinned one cannot.
        let may_fork = program.function_ids().map(|id| {
            regions(id).any(|region| program.facts(region).returns_from_outside)
                || (pins[id].is_some() && may_leave[id])
        });
        let may_fork = spread(may_fork.collect(), jumps.into_iter());
        let sets_action = |region| {
            program.facts(region).returns_from_outside
                && program.isa.may_make_system_call(program.bytes_of(region), Syscall::Sigaction)
        };
        let is_static = program.elf.is_static();
        let effects = |id| {
            let mut effects = CallEffects::empty();
            effects.set(CallEffects::MAY_LEAVE, may_leave[id]);
            effects.set(CallEffects::MAY_FORK, may_fork[id]);
            effects.set(CallEffects::SETS_SIGNAL_ACTION, regions(id).any(sets_action));
            let is_mask_setter = || program.name_at(program.function(id).address).ends_with(b"pthread_sigmask");
            effects.set(CallEffects::SETS_SIGNAL_MASK, is_static && is_mask_setter());
            effects
        };
        Self {
            program,
            effects: program.function_ids().map(effects).collect(),
            names_own_frames: program.names_own_frames(),
        }
    }

    pub fn of(&self, inst: &'p Inst) -> Handover<'p> {
        let callee = self.program.callee(inst);
        let (function, effects) = match callee {
            Callee::Known(address) => match self.program.function_containing(address) {
                Some(id) if self.program.function(id).address == address => (Some(id), self.effects[id]),
                inside => (None, inside.map_or(OF_ANY_CODE, |id| self.effects[id] & OF_ANY_CODE)),
            },
            Callee::Import(import) => {
                let mut effects = if import.is_plain() { CallEffects::empty() } else { OF_ANY_CODE };
                effects.set(CallEffects::SETS_SIGNAL_ACTION, import.service == Some(Service::InstallHandler));
                effects.set(CallEffects::SETS_SIGNAL_MASK, matches!(import.name, b"pthread_sigmask" | b"sigprocmask"));
                (None, effects)
            }
            Callee::Unknown => (None, OF_ANY_CODE),
        };
        Handover { inst, callee, function, effects }
    }

    /// Whether added code may follow the call, and change the flags.
    pub fn has_room_behind(&self, call: &Inst) -> bool {
        let (isa, next) = (self.program.isa, self.program.elf.bytes_from(call.end()).unwrap_or_default());
        !isa.prologue(next).reads_flags && marker_size(self.program, call.end()) == 0
    }
}

/// Of the landing marker at `address`, in front of which nothing may be added.
pub fn marker_size(program: &Program, address: OldAddr) -> u64 {
    program.isa.landing_marker(program.elf.bytes_from(address).unwrap_or_default())
}

/// Passes a property on from each function that has it to the users of that function.
fn spread(mut has: Property, uses: impl Iterator<Item = (FunctionId, FunctionId)>) -> Property {
    let mut open = Vec::new();
    for (used, user) in uses {
        has[user] |= has[used];
        if !has[user] {
            open.push((used, user));
        }
    }
    open.retain(|&(_, user)| !has[user]);
    let open = RangeMap::new(open);
    let mut pending: Vec<_> = has.indices().filter(|&id| has[id]).collect();
    while let Some(id) = pending.pop() {
        for &(_, user) in open.starting_at(id) {
            if !std::mem::replace(&mut has[user], true) {
                pending.push(user);
            }
        }
    }
    has
}
