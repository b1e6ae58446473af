//! Keeping SIGBUS deliverable in a thread that blocks it, since the kernel would end the process instead.
//!
//! Such a thread's mask is *lifted*: it lacks SIGBUS, in a form that programs have no use for. So the mask itself says
//! what it stands for, and threads inherit that. The true mask is restored for each call that reads or changes it, and
//! when a SIGBUS that someone has sent arrives. If the program itself ever makes a mask that looks lifted, we stop.
//! Around its calls, we make only the same system call.

use super::linux::*;
use super::state::LIFTING;
use crate::arch::count::Cell::{self, Behind, Stack};
use crate::arch::count::Comparison::{Equal, Less, NotEqual};
use crate::arch::count::Expression::{Address, Argument};
use crate::arch::count::{Mark, Operator, RESULT, Script, Variable, system};

const fn bit(signal: i64) -> i64 {
    1 << (signal - 1)
}

/// A kind of mask: which of some `signals` the program has blocked, and which are blocked instead.
struct MaskForm {
    signals: i64,
    blocked: i64,
    lifted: i64,
}

const FAULTS: i64 = bit(SIGILL) | bit(SIGBUS) | bit(SIGFPE) | bit(SIGSEGV);
/// The first that fits applies. Neither lets in any other signal.
const FORMS: [MaskForm; 2] = [
    MaskForm { signals: FAULTS, blocked: FAULTS, lifted: FAULTS - bit(SIGBUS) },
    // Linux never raises SIGSTKFLT. Programs block it only along with all else.
    MaskForm {
        signals: bit(SIGBUS) | bit(SIGSTKFLT) | bit(SIGURG) | bit(SIGXFSZ),
        blocked: bit(SIGBUS),
        lifted: bit(SIGSTKFLT),
    },
];

// The values of the word that all binaries of a process share. It starts as 0.
const BEGUN: i64 = 1;
const STOPPED: i64 = 2;

const STATE_ADDRESS: Variable = Variable(1);
const STATE: Cell = Behind(STATE_ADDRESS, 0);
const MASK: Cell = Stack(0);

/// Goes to `unchanged` unless the mask is lifted, and otherwise makes it the true one.
fn unlift(script: &mut Script, mask: Cell, unchanged: Mark) {
    convert(script, mask, |form| [form.lifted, form.blocked], unchanged);
}

/// Changes the mask by the first form that it fits. `states` gives the signals of a form before and after.
fn convert(script: &mut Script, mask: Cell, states: fn(&MaskForm) -> [i64; 2], unchanged: Mark) {
    script.block(|script, changed| {
        for form in &FORMS {
            let [before, after] = states(form);
            script.set_to(RESULT, mask, Operator::And, form.signals);
            script.when(RESULT, Equal, before, |script| {
                script.set_to(RESULT, mask, Operator::Add, after - before);
                script.goto(changed);
            });
        }
        script.goto(unchanged);
    });
    script.store(mask, RESULT);
}

/// If there is a handler and `unless` does not leave, gives the thread the [`MASK`] that `change` makes of its own.
fn change_mask(script: &mut Script, unless: impl FnOnce(&mut Script, Mark), change: impl FnOnce(&mut Script, Mark)) {
    script.block(|script, done| {
        script.set(STATE_ADDRESS, LIFTING);
        script.goto_if(STATE_ADDRESS, Equal, 0, done);
        unless(script, done);
        script.store(MASK, 0);
        system!(script, Sigprocmask, SIG_BLOCK, 0, Address(MASK), 8);
        change(script, done);
        system!(script, Sigprocmask, SIG_SETMASK, Address(MASK), 0, 8);
    });
}

/// Runs before the program's call.
pub fn restore(script: &mut Script) {
    let unless = |script: &mut Script, done| script.goto_if(STATE, NotEqual, BEGUN, done);
    change_mask(script, unless, |script, done| unlift(script, MASK, done));
}

/// Runs after it, and for the mask that a program starts with.
pub fn lift(script: &mut Script) {
    let unless = |script: &mut Script, done| script.goto_if(STATE, Equal, STOPPED, done);
    change_mask(script, unless, |script, done| {
        script.block(|script, unlike| {
            unlift(script, MASK, unlike);
            script.store(STATE, STOPPED);
            script.goto(done);
        });
        convert(script, MASK, |form| [form.blocked, form.lifted], done);
        script.block(|script, begun| script.replace(STATE, 0, BEGUN, begun));
    });
}

/// For the handler: if the signal with this `code` was sent and the program has blocked it, leaves it pending and goes
/// to `done`, with 0 in [`RESULT`]. The mask lies `mask_offset` bytes into the context. `spare` is changed.
pub fn hold_back(script: &mut Script, state: Cell, [code, spare]: [Variable; 2], mask_offset: i32, done: Mark) {
    script.block(|script, deliverable| {
        script.goto_if(state, NotEqual, BEGUN, deliverable);
        // The kernel's own codes are positive in 32 bits.
        script.when(code, NotEqual, 0, |script| script.goto_if(code, Less, 1 << 31, deliverable));
        script.set(spare, Argument(2));
        script.goto_if(spare, Equal, 0, deliverable);
        unlift(script, Behind(spare, mask_offset), deliverable);
        // The program's action may let the signal in while its handler runs.
        script.store(MASK, bit(SIGBUS));
        system!(script, Sigprocmask, SIG_BLOCK, Address(MASK), 0, 8);
        script.when(code, Equal, SI_TKILL, send_to_thread);
        script.when(code, NotEqual, SI_TKILL, |script| {
            system!(script, Getpid);
            system!(script, Kill, RESULT, SIGBUS);
        });
        script.set(RESULT, 0);
        script.goto(done);
    });
}

pub fn send_to_thread(script: &mut Script) {
    system!(script, Gettid);
    system!(script, Tkill, RESULT, SIGBUS);
}
