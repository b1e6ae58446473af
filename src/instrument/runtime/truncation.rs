//! Outliving the loss of the profile's pages, when the file is cut short or the disk is full.
//!
//! The kernel answers a touch of such a page with SIGBUS. Our handler then puts private memory in the arena's place, and
//! passes any other SIGBUS on to what the program has asked for. There is one for the process. It lives in a mapping of
//! its own, since a library may be unloaded: a page of code, and behind that its data.
//!
//! It makes way while instrumented code calls `sigaction` for this signal, so that the program neither sees nor loses it.
//! A child of `vfork` that resets the signal shares our data, and must not make us forget its parent's action. So the
//! page holds the handler twice, each with a saved action of its own: one for the default, and one for any other.

use super::linux::*;
use super::masks;
use super::state::{ARENA, ARENA_END, HANDLER_ASIDE, LIFTING, SETTLED};
use crate::arch::Target;
use crate::arch::count::Cell::{self, At, Behind, Stack};
use crate::arch::count::Comparison::{Equal, Less, NotEqual, NotLess};
use crate::arch::count::Expression::{Address, Argument, Start};
use crate::arch::count::{Mark, Operator, RESULT, Script, Variable, system};

/// What is to be copied: its offset among the routines, and its size.
pub const TEMPLATE: u32 = 1024;
pub const TEMPLATE_SIZE: u32 = 2048;
/// The template starts with these bytes, and the handler follows. Any change to the data needs other ones.
pub const SIGNATURE: [u8; 8] = *b"RLYBUS\0\x02";
/// The offset in the template of what a handler returns to.
pub const SIGNAL_RETURN: u32 = TEMPLATE_SIZE - 16;

/// The mapping has this much for code, and as much for data. It suits every page size.
const PART_SIZE: i32 = 1 << 16;

/// From the handler for the default action to the other one.
const SECOND: i32 = 2048;

/// Either of the two, unless it is said to be the first.
const HANDLER: Variable = Variable(1);
const CURSOR: Variable = Variable(2);
const END: Variable = Variable(3);

/// Counts from the start of the handler's copy of the template.
const fn mapped(offset: i32) -> Cell {
    Behind(HANDLER, offset - SIGNATURE.len() as i32)
}

/// The program's own `struct sigaction`.
const ACTION: [Cell; 4] = [mapped(PART_SIZE), mapped(PART_SIZE + 8), mapped(PART_SIZE + 16), mapped(PART_SIZE + 24)];
/// For the first handler: a list of the start and the end of each arena.
const ARENAS: Cell = mapped(PART_SIZE + 2 * SECOND);
const ARENAS_END: Cell = mapped(PART_SIZE + 32);
/// For the first handler: whether [masks](super::masks) are lifted.
const MASK_STATE: Cell = mapped(PART_SIZE + 40);

fn go_to_first(script: &mut Script) {
    script.compute(HANDLER, Operator::And, !i64::from(SECOND));
}

fn set_action(script: &mut Script, action: Cell) {
    system!(script, Sigaction, SIGBUS, Address(action), 0, 8);
}

/// Puts the current action on the stack and its handler in `found`, and goes to `foreign` unless that is ours.
fn find_handler(script: &mut Script, found: Variable, foreign: Mark) {
    // A failure then leaves the signal alone.
    script.store(Stack(0), SIG_IGN);
    system!(script, Sigaction, SIGBUS, 0, Address(Stack(0)), 8);
    script.set(found, Stack(0));
    script.set_to(RESULT, found, Operator::And, i64::from(SECOND - 1));
    script.goto_if(RESULT, NotEqual, SIGNATURE.len() as i64, foreign);
    script.goto_if(Behind(found, -(SIGNATURE.len() as i32)), NotEqual, i64::from_le_bytes(SIGNATURE), foreign);
}

/// Puts a handler in front of the action on the stack, with the flags and the mask of that. It needs and keeps the first.
fn install(script: &mut Script) {
    let [handler, flags, restorer] = [0, 1, 2].map(Stack);
    // A signal that is ignored has to stay so across `exec`.
    script.when(handler, NotEqual, SIG_IGN, |script| {
        script.when(handler, NotEqual, SIG_DFL, |script| script.add(HANDLER, i64::from(SECOND)));
        ACTION.into_iter().zip(0..).for_each(|(saved, word)| script.store(saved, Stack(word)));
        script.set(RESULT, flags);
        script.when(handler, Equal, SIG_DFL, |script| {
            script.set(RESULT, SA_RESTORER | SA_ONSTACK);
            script.store(restorer, Address(mapped(SIGNAL_RETURN as i32)));
        });
        script.compute(RESULT, Operator::Or, SA_SIGINFO);
        script.store(flags, RESULT);
        script.store(handler, HANDLER);
        set_action(script, handler);
        go_to_first(script);
    });
}

/// Has the handler watch over the binary's arena.
pub fn guard(script: &mut Script) {
    script.block(|script, done| {
        script.block(|script, ready| {
            script.block(|script, missing| {
                find_handler(script, HANDLER, missing);
                go_to_first(script);
                script.goto_if(ARENAS_END, Less, Address(mapped(2 * PART_SIZE)), ready);
            });
            system!(script, Mmap, 0, 2 * i64::from(PART_SIZE), PROT_READ_WRITE, MAP_PRIVATE_ANONYMOUS, -1, 0);
            script.goto_if(RESULT, Less, 0, done);
            script.set_to(HANDLER, RESULT, Operator::Add, SIGNATURE.len() as i64);
            script.set(CURSOR, Address(At(Target::Runtime(TEMPLATE))));
            script.step_to(CURSOR, 8, Address(At(Target::Runtime(TEMPLATE + TEMPLATE_SIZE))), |script| {
                script.store(Behind(RESULT, 0), Behind(CURSOR, 0));
                script.store(Behind(RESULT, SECOND), Behind(CURSOR, 0));
                script.add(RESULT, 8);
            });
            system!(script, Mprotect, Address(mapped(0)), i64::from(PART_SIZE), PROT_READ_EXEC);
            script.goto_if(RESULT, NotEqual, 0, done);
            script.store(ARENAS_END, Address(ARENAS));
            install(script);
        });
        script.store(LIFTING, Address(MASK_STATE));
        script.set(CURSOR, ARENAS_END);
        script.store(Behind(CURSOR, 0), ARENA);
        script.store(Behind(CURSOR, 8), ARENA_END);
        script.store(ARENAS_END, Address(Behind(CURSOR, 16)));
    });
}

/// The blocked signals lie `mask_offset` bytes into a handler's context.
pub fn handler(mask_offset: i32) -> Script {
    const INFO: Variable = Variable(4);
    const CODE: Variable = Variable(5);
    let mut script = Script::default();
    script.set(HANDLER, Start);
    go_to_first(&mut script);
    script.set(INFO, Argument(1));
    script.set(CODE, 0);
    script.block(|script, done| {
        script.block(|script, not_ours| {
            // A handler that passes signals on to us may have nothing to tell.
            script.goto_if(INFO, Equal, 0, not_ours);
            script.set_to(CODE, Behind(INFO, 8), Operator::And, 0xffff_ffff);
            masks::hold_back(script, MASK_STATE, [CODE, CURSOR], mask_offset, done);
            script.goto_if(CODE, NotEqual, BUS_ADRERR, not_ours);
            script.set(CURSOR, Address(ARENAS));
            script.step_to(CURSOR, 16, ARENAS_END, |script| {
                script.block(|script, elsewhere| {
                    let (address, start, end) = (Behind(INFO, 16), Behind(CURSOR, 0), Behind(CURSOR, 8));
                    script.goto_if(address, Less, start, elsewhere);
                    script.goto_if(address, NotLess, end, elsewhere);
                    script.set_to(END, end, Operator::Subtract, start);
                    let flags = MAP_PRIVATE_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
                    system!(script, Mmap, start, END, PROT_READ_WRITE, flags, -1, 0);
                    script.goto_if(RESULT, Less, 0, not_ours);
                    script.set(RESULT, 0);
                    script.goto(done);
                });
            });
        });
        script.set(HANDLER, Start);
        script.set(RESULT, ACTION[0]);
        script.goto_if(RESULT, NotEqual, SIG_DFL, done);
        set_action(script, ACTION[0]);
        // A bad address faults again. Any other signal is sent again, and arrives once we have returned.
        script.when(CODE, NotEqual, BUS_ADRERR, masks::send_to_thread);
        script.set(RESULT, 0);
    });
    script
}

/// Runs before a call that may ask for or change the action of the signal in its first argument. It makes only the
/// system call that the program is about to make.
pub fn step_aside(script: &mut Script) {
    script.block(|script, done| {
        script.set_to(RESULT, Argument(0), Operator::And, 0xffff_ffff);
        script.goto_if(RESULT, NotEqual, SIGBUS, done);
        find_handler(script, HANDLER, done);
        set_action(script, ACTION[0]);
        go_to_first(script);
        script.store(HANDLER_ASIDE, HANDLER);
        script.store(SETTLED, 0);
    });
}

/// Runs after that call.
pub fn step_back(script: &mut Script) {
    script.block(|script, done| {
        script.set(HANDLER, HANDLER_ASIDE);
        script.goto_if(HANDLER, Equal, 0, done);
        script.replace(HANDLER_ASIDE, HANDLER, 0, done);
        script.block(|script, displaced| {
            find_handler(script, CURSOR, displaced);
            script.goto(done);
        });
        install(script);
    });
}
