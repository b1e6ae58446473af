//! The routines that an instrumented binary gains.
//!
//! When the binary is loaded, it maps its arena of the profile. From then on counting needs no system call, so the
//! program may confine itself as it likes, and there is nothing to do at exit. Wherever code is entered from outside, a
//! check makes sure that the thread owns a slot of the arena. A forked child notices after the call that made it, by a
//! word that the kernel has wiped.

mod attach;
mod claim;
mod complaint;
mod linux;
mod masks;
mod plan;
mod state;
mod surroundings;
mod truncation;

pub use plan::RuntimePlan;
pub use state::{SETTLED_AT, default_slot, ownership};

use crate::arch::count::Comparison::Equal;
use crate::arch::count::{DistanceHome, PairTable, RoutineKind, Script, Statement};
use crate::arch::{Code, Target};
use crate::profile::counters::{self, arena};
use crate::program::Program;

// The offsets of the routines. Functions are linked before those can be written, so their room is fixed.
/// Counts the target of an indirect transfer.
pub const RECORD: u32 = 0;
/// For where code is entered from outside.
pub const ENTER: u32 = 448;
/// For where a call returns.
pub const RESUME: u32 = 640;
/// For the loader.
pub const START_UP: u32 = 704;
/// For before a call that sets a signal's action.
pub const STEP_ASIDE: u32 = truncation::TEMPLATE + truncation::TEMPLATE_SIZE;
/// For before a call that sets the blocked signals, and for after it.
pub const RESTORE_MASK: u32 = STEP_ASIDE + 1024;
pub const LIFT_MASK: u32 = RESTORE_MASK + 1024;
/// Does what the checks have found wanting.
const SETTLE: u32 = LIFT_MASK + 1024;
pub const SIZE: u32 = 20 << 10;

pub fn distance_home(program: &Program, wants_register: bool) -> DistanceHome {
    if wants_register && program.elf.is_executable() && program.isa.has_distance_register(program.elf) {
        DistanceHome::Register { features: state::FEATURES_AT }
    } else {
        DistanceHome::Table(state::DISTANCES)
    }
}

pub fn pairs_address(home: DistanceHome) -> Target {
    Target::Globals(default_slot(home) + counters::PAIRS_OFFSET as u32)
}

pub fn assemble(plan: &RuntimePlan, capacity: u32) -> Code {
    let (isa, home, mut code) = (plan.program.isa, plan.technique.home, Code::default());
    let mut write_at = |offset: u32, write: &dyn Fn(&mut Code)| {
        assert!(code.offset() <= offset, "a routine has outgrown its room");
        code.bytes.resize(offset as usize, isa.abi().trap);
        write(&mut code);
    };
    let (address, lost) = (pairs_address(home), Target::Globals(default_slot(home) + arena::LOST_PAIRS as u32));
    let pairs = PairTable { address, lost, capacity, image_start: plan.program.elf.image().start };
    write_at(RECORD, &|out| isa.recorder(out, &pairs, plan.technique));
    write_at(ENTER, &|out| isa.check_owner(out, &ownership(home), home, Target::Runtime(SETTLE)));
    write_at(RESUME, &|out| isa.check_guard(out, SETTLED_AT, Target::Runtime(SETTLE)));
    if let Some(hook) = plan.hook {
        write_at(START_UP, &|out| isa.start_up(out, Target::Runtime(SETTLE), hook.then));
    }
    write_at(truncation::TEMPLATE, &|out| {
        out.put(&truncation::SIGNATURE);
        isa.routine(out, &truncation::handler(isa.signal_mask_offset()), home, RoutineKind::Handler);
    });
    write_at(truncation::TEMPLATE + truncation::SIGNAL_RETURN, &|out| out.put(isa.signal_return()));
    let mut write_routine = |offset, write: &dyn Fn(&mut Script)| {
        let mut script = Script::default();
        write(&mut script);
        write_at(offset, &|out| isa.routine(out, &script, home, RoutineKind::Called));
    };
    write_routine(STEP_ASIDE, &truncation::step_aside);
    write_routine(RESTORE_MASK, &masks::restore);
    write_routine(LIFT_MASK, &masks::lift);
    write_routine(SETTLE, &|script| settle(script, plan));
    write_at(SIZE, &|_| {});
    code
}

fn settle(script: &mut Script, plan: &RuntimePlan) {
    script.when(state::STARTED, Equal, 0, |script| {
        script.block(|script, started| {
            script.replace(state::STARTED, 0, 1, started);
            if plan.program.elf.is_static() {
                script.push(Statement::ProvideThreadPointer(state::FIRST_THREAD_BLOCK));
            }
            attach::attach(script, plan);
            if plan.program.elf.is_executable() {
                masks::lift(script);
            }
        });
    });
    script.store(state::SETTLED, 1);
    truncation::step_back(script);
    claim::claim(script, plan);
}
