//! Which calls may fail to return, and which may return in a new process.
//!
//! A call that exits, throws or jumps away unbalances its block, so such a block needs more counters around it.
//! A call that forks must be followed by a check, so that the child gets counters of its own.

use crate::arch::Inst;
use crate::program::{Callee, FunctionId, Program};

pub struct Callees<'p> {
    program: &'p Program<'p>,
    may_leave: Vec<bool>,
    may_fork: Vec<bool>,
    /// Whether some calls need to be told the old addresses of new code.
    pub names_own_frames: bool,
}

impl<'p> Callees<'p> {
    pub fn find(program: &'p Program<'p>) -> Self {
        let regions = |id: FunctionId| program.function(id).regions.iter().copied();
        let jumps_anywhere = |id| regions(id).any(|region| program.may_jump_anywhere(region));
        let calls_out = |id| regions(id).any(|region| program.conduct(region).calls_out);
        let jumps =
            program.jumps_between_regions().filter_map(|(from, to)| Some((program.owner(to?), program.owner(from))));
        let jumps: Vec<_> = jumps.collect();
        let calls = program.direct_calls().map(|call| (program.owner(call.callee), program.owner(call.caller)));

        let may_leave = program.function_ids().map(|id| calls_out(id) || jumps_anywhere(id));
        let may_leave = spread(may_leave.collect(), calls.chain(jumps.iter().copied()));
        // A function with counters checks after its own calls. A pinned one cannot.
        let may_fork = program.function_ids().map(|id| {
            regions(id).any(|region| program.conduct(region).returns_from_outside)
                || (program.function(id).pinned.is_some() && may_leave[id.0 as usize])
        });
        let may_fork = spread(may_fork.collect(), jumps.into_iter());
        Self { program, may_fork, may_leave, names_own_frames: program.names_own_frames() }
    }

    fn holds(&self, property: &[bool], call: &Inst) -> bool {
        match self.program.callee(call) {
            Callee::Known(address) => {
                self.program.function_containing(address).is_none_or(|id| property[id.0 as usize])
            }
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
}

/// Passes a property on from each function that has it to the users of that function.
fn spread(mut has: Vec<bool>, uses: impl Iterator<Item = (FunctionId, FunctionId)>) -> Vec<bool> {
    let mut open = Vec::new();
    for (used, user) in uses {
        has[user.0 as usize] |= has[used.0 as usize];
        if !has[user.0 as usize] {
            open.push((used.0, user.0));
        }
    }
    open.retain(|&(_, user)| !has[user as usize]);
    open.sort_unstable();
    let mut pending: Vec<_> = (0..has.len() as u32).filter(|&id| has[id as usize]).collect();
    while let Some(id) = pending.pop() {
        for &(_, user) in open[open.partition_point(|entry| entry.0 < id)..].iter().take_while(|entry| entry.0 == id) {
            if !std::mem::replace(&mut has[user as usize], true) {
                pending.push(user);
            }
        }
    }
    has
}
