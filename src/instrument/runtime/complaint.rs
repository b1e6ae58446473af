//! The one line that a program writes if it cannot count.

use super::linux::{EACCES, EBADMSG, EFBIG, EISDIR, ENOENT, ENOMEM, ENOSPC, EROFS, SEEK_CUR};
use super::plan::RuntimePlan;
use super::state::{FILE_LIMIT, PATH};
use crate::arch::count::Cell::{Behind, Stack};
use crate::arch::count::Comparison::{Equal, NotEqual, NotLess};
use crate::arch::count::Expression::Address;
use crate::arch::count::{Operator, RESULT, Script, Variable, system};

const REASONS: [(i64, &str); 8] = [
    (ENOENT, "its folder does not exist"),
    (EACCES, "permission denied"),
    (EISDIR, "it is a folder"),
    (EROFS, "the file system is read-only"),
    (ENOSPC, "the disk is full"),
    (EFBIG, "it would exceed the limit on file size"),
    (ENOMEM, "there is no room to map it"),
    (EBADMSG, "it holds something other than counters"),
];

/// `error` holds what a system call has returned. `spare` is changed.
pub fn complain(script: &mut Script, plan: &RuntimePlan, error: Variable, spare: Variable) {
    // Words 0 to 5 of the stack are three `struct iovec`.
    let piece = |script: &mut Script, index: u8, text: &str| {
        script.store(Stack(2 * index), plan.text(text.as_bytes()));
        script.store(Stack(2 * index + 1), text.len() as i64);
    };
    piece(script, 0, "relayout: cannot count into ");
    piece(script, 2, ": it cannot be opened, written and mapped\n");
    for (number, reason) in REASONS {
        script.when(error, Equal, -number, |script| piece(script, 2, &format!(": {reason}\n")));
    }
    script.set(spare, PATH);
    let again = script.here();
    script.set_to(RESULT, Behind(spare, 0), Operator::And, 0xff);
    script.when(RESULT, NotEqual, 0, |script| {
        script.add(spare, 1);
        script.goto(again);
    });
    script.compute(spare, Operator::Subtract, PATH);
    script.store(Stack(2), PATH);
    script.store(Stack(3), spare);
    script.block(|script, silent| {
        // Writing to a file past the limit on its size would kill the process.
        script.when(FILE_LIMIT, NotEqual, i64::MAX, |script| {
            system!(script, Lseek, 2, 0, SEEK_CUR);
            script.goto_if(RESULT, NotLess, 0, silent);
        });
        system!(script, Writev, 2, Address(Stack(0)), 3);
    });
}
