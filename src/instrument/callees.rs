//! Which calls may fail to return, and which may return in a new process.
//!
//! A call that exits, throws or jumps away unbalances its block, so such a block needs more counters around it.
//! A call that forks must be followed by a check, so that the child gets counters of its own.

use oxc_index::IndexVec;

use crate::address::RangeMap;
use crate::arch::Inst;
use crate::arch::count::Syscall;
use crate::program::{Callee, FunctionId, Pins, Program, Service};

/// Whether each function has some property.
type Property = IndexVec<FunctionId, bool>;

pub struct CallEffects<'p> {
    program: &'p Program<'p>,
    may_leave: Property,
    may_fork: Property,
    may_set_signal_action: Property,
    /// Whether some calls need to be told the old addresses of new code.
    pub names_own_frames: bool,
}

impl<'p> CallEffects<'p> {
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
        let may_set_signal_action = program.function_ids().map(|id| regions(id).any(sets_action)).collect();
        Self { program, may_fork, may_leave, may_set_signal_action, names_own_frames: program.names_own_frames() }
    }

    fn holds(&self, property: &Property, call: &Inst) -> bool {
        match self.program.callee(call) {
            Callee::Known(address) => self.program.function_containing(address).is_none_or(|id| property[id]),
            Callee::Import(import) => !import.is_plain(),
            Callee::Unknown => true,
        }
    }

    pub fn may_leave(&self, call: &Inst) -> bool {
        self.holds(&self.may_leave, call)
    }

    pub fn may_fork(&self, call: &Inst) -> bool {
        self.holds(&self.may_fork, call)
    }

    /// Whether it is `sigaction` or one of its kin, which take the signal as their first argument.
    pub fn may_set_signal_action(&self, call: &Inst) -> bool {
        match self.program.callee(call) {
            Callee::Known(address) => {
                self.program.function_at(address).is_some_and(|id| self.may_set_signal_action[id])
            }
            Callee::Import(import) => import.service == Some(Service::InstallHandler),
            Callee::Unknown => false,
        }
    }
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
