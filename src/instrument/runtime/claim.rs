//! Giving a thread a slot of its own, with no system call.
//!
//! A slot comes back in three ways. The GNU C library has the kernel watch a list of each thread's robust mutexes, and
//! the slot joins that list, so its lock falls vacant when the thread ends in any way. Without such a list, a later
//! thread with the same thread pointer inherits the slot. Last, each process that attaches frees those of the dead.

use super::plan::RuntimePlan;
use super::state::{
    self, ARENA, ARENA_END, FAMILY, FIRST_THREAD_BLOCK, FREE, HAS_ROBUST_LISTS, KIN, NEXT, PREVIOUS, SALT,
};
use crate::arch::Target;
use crate::arch::count::Cell::{At, Behind};
use crate::arch::count::Comparison::{Equal, NotEqual};
use crate::arch::count::Expression::{Address, ThreadPointer};
use crate::arch::count::{Increment, Mark, Operator, RESULT, Script, Statement, Variable};
use crate::profile::counters::RecordKind;
use crate::profile::counters::arena::{self, OWNER};

/// Locks. That of a watched thread is its id.
pub const BEING_TAKEN: i64 = FREE + 1;
const UNWATCHED: i64 = FREE - 1;

/// Threads that have had to share the first slot look for a free slot at one check in so many.
const PATIENCE: i64 = 1024;

const BASE: Variable = Variable(1);
const KEY: Variable = Variable(2);
const SLOT: Variable = Variable(3);
const LOCK: Variable = Variable(4);
const LIST: Variable = Variable(5);

/// Spreads the number over all bits, so that its sum with a thread pointer is unique.
pub fn make_salt(script: &mut Script, number: Variable) {
    script.compute(number, Operator::Multiply, 0x9e37_79b9_7f4a_7c15_u64 as i64);
}

/// Runs `body` with the address and the lock of each slot that threads take, in the arena at `base`, up to the first
/// that none has taken yet.
pub fn for_each_used_slot(
    script: &mut Script,
    plan: &RuntimePlan,
    base: Variable,
    [slot, lock]: [Variable; 2],
    body: impl FnOnce(&mut Script),
) {
    script.set_to(slot, base, Operator::Add, arena::HEADER_SIZE + plan.slot_size);
    script.block(|script, done| {
        script.step_to(slot, plan.slot_size, ARENA_END, |script| {
            script.set(lock, Behind(slot, arena::LOCK));
            script.goto_if(lock, Equal, 0, done);
            body(script);
        });
    });
}

pub fn claim(script: &mut Script, plan: &RuntimePlan) {
    let default_slot = Address(At(Target::Globals(state::default_slot(plan.technique.home))));
    let everyone = match plan.technique.increment {
        Increment::Plain => arena::SHARED,
        Increment::Atomic => arena::SHARED_ATOMICALLY,
    };
    script.block(|script, done| {
        script.set(BASE, ARENA);
        script.goto_if(BASE, Equal, 0, done);
        script.block(|script, chosen| {
            // If the file has been cut short, this is other memory now.
            script.set(SLOT, default_slot);
            script.goto_if(Behind(BASE, 8), NotEqual, plan.tag(RecordKind::Slot), chosen);
            script.when(SALT, Equal, 0, salt_forked_child);
            script.set_to(KEY, SALT, Operator::Add, ThreadPointer);

            script.push(Statement::LoadOwn(RESULT, state::ownership(plan.technique.home).owner));
            script.when(RESULT, Equal, everyone, |script| {
                let checks = Behind(BASE, arena::HEADER_SIZE as i32 + NEXT);
                script.set_to(RESULT, checks, Operator::Add, 1);
                script.compute(RESULT, Operator::And, PATIENCE - 1);
                script.store(checks, RESULT);
                script.goto_if(RESULT, NotEqual, 0, done);
            });
            for_each_used_slot(script, plan, BASE, [SLOT, LOCK], |script| {
                script.set_to(RESULT, LOCK, Operator::And, FREE);
                script.add(LOCK, KEY);
                script.when(RESULT, Equal, 0, |script| script.goto_if(Behind(SLOT, OWNER), Equal, LOCK, chosen));
            });
            script.set_to(SLOT, BASE, Operator::Add, arena::HEADER_SIZE + plan.slot_size);
            script.step_to(SLOT, plan.slot_size, ARENA_END, |script| {
                script.block(|script, occupied| {
                    script.set(LOCK, Behind(SLOT, arena::LOCK));
                    script.when(LOCK, NotEqual, 0, |script| script.goto_if(LOCK, NotEqual, FREE, occupied));
                    script.replace(Behind(SLOT, arena::LOCK), LOCK, BEING_TAKEN, occupied);
                    take(script, plan);
                    script.goto(chosen);
                });
            });
            script.set_to(SLOT, BASE, Operator::Add, arena::HEADER_SIZE);
            script.store(Behind(SLOT, OWNER), everyone);
        });
        script.compute(SLOT, Operator::Subtract, default_slot);
        script.push(Statement::SetDistance(SLOT));
    });
}

fn salt_forked_child(script: &mut Script) {
    let (forks, again) = (Behind(BASE, arena::FORKS), script.here());
    script.set(LOCK, forks);
    script.set_to(KEY, LOCK, Operator::Add, 1);
    script.replace(forks, LOCK, KEY, again);
    make_salt(script, KEY);
    script.block(|script, done| script.replace(SALT, 0, KEY, done));
}

fn take(script: &mut Script, plan: &RuntimePlan) {
    script.store(Behind(SLOT, OWNER), KEY);
    script.store(Behind(SLOT, KIN), FAMILY);
    script.block(|script, done| {
        script.block(|script, unwatched| {
            let places = plan.program.isa.robust_list_places();
            script.goto_if(HAS_ROBUST_LISTS, Equal, 0, unwatched);
            // A static program starts without a thread pointer.
            script.set(LIST, ThreadPointer);
            script.goto_if(LIST, Equal, 0, unwatched);
            script.goto_if(LIST, Equal, Address(At(FIRST_THREAD_BLOCK)), unwatched);
            script.set_to(KEY, LIST, Operator::Add, places.end);
            script.add(LIST, places.start);
            script.step_to(LIST, 8, KEY, |script| {
                script.block(|script, other| {
                    // The list's head names the first mutex, and then gives the distance from a link to its lock.
                    // Before it come a link backward and the thread's id.
                    script.goto_if(Behind(LIST, 8), NotEqual, i64::from(arena::LOCK - NEXT), other);
                    script.goto_if(Behind(LIST, 0), Equal, 0, other);
                    script.set_to(LOCK, Behind(LIST, -16), Operator::And, FREE - 1);
                    script.goto_if(LOCK, Equal, 0, other);
                    lock(script, done);
                    link(script);
                    script.goto(done);
                });
            });
        });
        script.set(LOCK, UNWATCHED);
        lock(script, done);
    });
}

/// Ends the taking of a slot whose owner is the thread's key so far.
fn lock(script: &mut Script, failed: Mark) {
    script.set_to(RESULT, Behind(SLOT, OWNER), Operator::Add, LOCK);
    script.store(Behind(SLOT, OWNER), RESULT);
    script.replace(Behind(SLOT, arena::LOCK), BEING_TAKEN, LOCK, failed);
}

/// Puts the slot first in the list. The lowest bit of a link says what kind of mutex it leads to.
fn link(script: &mut Script) {
    let (head, own) = (Behind(LIST, 0), Behind(SLOT, NEXT));
    script.store(own, head);
    script.store(Behind(SLOT, PREVIOUS), LIST);
    script.set_to(RESULT, head, Operator::And, !1);
    script.store(Behind(RESULT, PREVIOUS - NEXT), Address(own));
    script.store(head, Address(own));
}
