//! What a process finds out about itself before it opens the profile.
//!
//! A library may have no way to the process's first stack, so the auxiliary vector and the environment come from `/proc`.

use std::os::unix::ffi::OsStrExt;

use super::linux::{AT_FDCWD, AT_HWCAP2, AT_SECURE, O_CLOEXEC, RLIMIT_AS, RLIMIT_FSIZE};
use super::plan::RuntimePlan;
use super::state::{BUFFER, BUFFER_SIZE, FEATURES_AT, FILE_LIMIT, HAS_ROBUST_LISTS, MEMORY_LIMIT, PATH};
use crate::arch::count::Cell::{At, Behind, Stack};
use crate::arch::count::Comparison::{Equal, Less, NotEqual, NotLess};
use crate::arch::count::Expression::{self, Address, ThreadPointer};
use crate::arch::count::{Operator, RESULT, Script, Variable, system};

/// The environment variable that names another profile.
pub const PROFILE_VARIABLE: &str = "RELAYOUT_PROFILE_FILE";

const FILE: Variable = Variable(1);
const OFFSET: Variable = Variable(2);
const CURSOR: Variable = Variable(3);
const END: Variable = Variable(4);
/// Zero if the process is known to have no more rights than its caller.
const IS_SECURE: Variable = Variable(5);

/// Sets the limits, the features, [`HAS_ROBUST_LISTS`] and [`PATH`]. Returns what that holds unless the environment names a profile.
pub fn explore(script: &mut Script, plan: &RuntimePlan) -> Expression {
    for (resource, limit) in [(RLIMIT_FSIZE, FILE_LIMIT), (RLIMIT_AS, MEMORY_LIMIT)] {
        script.store(Stack(0), -1);
        system!(script, Prlimit, 0, resource, 0, Address(Stack(0)));
        script.set_to(RESULT, Stack(0), Operator::And, i64::MAX);
        script.store(limit, RESULT);
    }
    recognise_c_library(script, plan);
    let usual = plan.text(plan.destination.profile.as_os_str().as_bytes());
    script.store(PATH, usual);
    script.set(IS_SECURE, 1);
    with_file(script, plan, "/proc/self/auxv", read_auxiliary_vector);
    script.when(IS_SECURE, Equal, 0, |script| with_file(script, plan, "/proc/self/environ", find_variable));
    usual
}

fn recognise_c_library(script: &mut Script, plan: &RuntimePlan) {
    let has_text = |section, text: &[u8]| {
        plan.program.elf.section(section).is_some_and(|found| memchr::memmem::find(found.data, text).is_some())
    };
    if has_text(".dynstr", b"\0GLIBC_2.") || (plan.program.elf.is_static() && has_text(".rodata", b"GLIBC_TUNABLES")) {
        script.store(HAS_ROBUST_LISTS, 1);
    } else if !plan.program.elf.is_static() {
        // A library that needs no other can be loaded beside any.
        let places = plan.program.isa.robust_list_places();
        script.store(Stack(0), 0);
        system!(script, GetRobustList, 0, Address(Stack(0)), Address(Stack(1)));
        script.set_to(OFFSET, Stack(0), Operator::Subtract, ThreadPointer);
        script.when(OFFSET, NotLess, places.start, |script| {
            script.when(OFFSET, Less, places.end, |script| script.store(HAS_ROBUST_LISTS, 1));
        });
    }
}

fn with_file(script: &mut Script, plan: &RuntimePlan, path: &str, read: fn(&mut Script)) {
    system!(script, Openat, AT_FDCWD, plan.text(path.as_bytes()), O_CLOEXEC);
    script.when(RESULT, NotLess, 0, |script| {
        script.set(FILE, RESULT);
        script.set(OFFSET, 0);
        read(script);
        system!(script, Close, FILE);
    });
}

/// Reads from [`OFFSET`] on into the buffer, where the bytes lie from [`CURSOR`] to [`END`].
fn fill_buffer(script: &mut Script) {
    script.set(CURSOR, Address(BUFFER));
    system!(script, Pread, FILE, CURSOR, BUFFER_SIZE, OFFSET);
    script.set_to(END, CURSOR, Operator::Add, RESULT);
}

fn read_auxiliary_vector(script: &mut Script) {
    fill_buffer(script);
    script.step_to(CURSOR, 16, END, |script| {
        let (key, value) = (Behind(CURSOR, 0), Behind(CURSOR, 8));
        script.when(key, Equal, AT_SECURE, |script| script.set(IS_SECURE, value));
        script.when(key, Equal, AT_HWCAP2, |script| script.store(At(FEATURES_AT), value));
    });
}

/// Looks only in the first half of each reading, so that the buffer holds all of the value.
fn find_variable(script: &mut Script) {
    const STEP: i64 = BUFFER_SIZE / 2;
    let pattern = format!("\0{PROFILE_VARIABLE}=").into_bytes();
    let value = Behind(CURSOR, pattern.len() as i32 - 1);
    script.block(|script, done| {
        let again = script.here();
        fill_buffer(script);
        script.goto_if(RESULT, Less, 1, done);
        script.set_to(RESULT, CURSOR, Operator::Add, STEP);
        script.limit(END, RESULT);
        script.step_to(CURSOR, 1, END, |script| {
            script.block(|script, differs| {
                for start in [0, 8, pattern.len() - 8] {
                    let word = i64::from_le_bytes(*pattern[start..].first_chunk().expect("the name is long enough"));
                    script.goto_if(Behind(CURSOR, start as i32 - 1), NotEqual, word, differs);
                }
                script.set_to(RESULT, value, Operator::And, 0xff);
                script.when(RESULT, NotEqual, 0, |script| script.store(PATH, Address(value)));
                script.goto(done);
            });
        });
        // The next reading follows on this one's last byte.
        script.set(RESULT, Address(BUFFER));
        script.store(Behind(RESULT, -8), Behind(RESULT, STEP as i32 - 8));
        script.add(OFFSET, STEP);
        script.goto(again);
    });
}
