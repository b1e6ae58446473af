//! Opening the profile and mapping the binary's arena, which is appended first if need be.
//!
//! This is done once, as the binary is loaded, and for all threads and forks to come.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::linux::*;
use super::plan::RuntimePlan;
use super::state::{
    ARENA, ARENA_END, CROWDED_OFFSET, CROWDED_SLOTS, FAMILY, FILE_LIMIT, FREE, KIN, MEMORY_LIMIT, PATH, SALT, WIPED,
};
use super::{claim, complaint, surroundings, truncation};
use crate::arch::Target;
use crate::arch::count::Cell::{self, At, Behind, Stack};
use crate::arch::count::Comparison::{Equal, Less, NotEqual, NotLess};
use crate::arch::count::Expression::{self, Address};
use crate::arch::count::{Mark, Operator, RESULT, Script, Variable, system};
use crate::profile::counters::{self, RECORD_HEADER_SIZE, RecordKind, arena};

/// A first arena has as many slots as fit in this length, within these bounds. It takes room only for those in use.
const ARENA_SIZE: i64 = 1 << 30;
const FIRST_ARENA_SLOTS: (i64, i64) = (288, 1 << 14);
/// Once an arena has been half full, processes go on to one that is so many times larger, up to a limit.
const GROWTH: i64 = 4;
const MOST_SLOTS: i64 = 1 << 16;
/// The one to share, and the first to take.
const FIRST_SLOTS: i64 = 2;
/// Under a limit on address space, an arena takes at most this part of it.
const MEMORY_DIVISOR: i64 = 16;

/// Byte 0 guards the row of records, and those from here on stand for families.
const FIRST_FAMILY: i64 = 1 << 48;

const FILE: Variable = Variable(1);
/// Of the record being looked at.
const OFFSET: Variable = Variable(2);
const HAS_MAP: Variable = Variable(3);
const SLOTS: Variable = Variable(4);
const SPARE: Variable = Variable(5);

pub fn attach(script: &mut Script, plan: &RuntimePlan) {
    system!(script, Madvise, Address(SALT), i64::from(WIPED), MADV_WIPEONFORK);
    let usual_path = surroundings::explore(script, plan);
    script.block(|script, done| {
        // Each of these comes with the reason in `RESULT`.
        let [unopened, failed] = [(); 2].map(|()| script.mark());
        open(script, plan, usual_path, unopened);
        let again = script.here();
        lock(script, F_OFD_SETLKW, F_WRLCK, 0);
        script.goto_if(RESULT, Equal, -EINTR, again);
        script.block(|script, found| {
            find_arena(script, plan, found, failed);
            script.block(|script, unappended| {
                append_arena(script, plan, unappended);
                script.goto(found);
            });
            script.set(SLOTS, CROWDED_SLOTS);
            script.goto_if(SLOTS, Equal, 0, failed);
            script.set(OFFSET, CROWDED_OFFSET);
        });
        map_arena(script, plan, failed);
        join(script, plan);
        close(script);
        truncation::guard(script);
        script.goto(done);

        script.place(failed);
        script.set(SPARE, RESULT);
        close(script);
        script.set(RESULT, SPARE);
        script.place(unopened);
        script.set(SPARE, RESULT);
        complaint::complain(script, plan, SPARE, OFFSET);
    });
}

/// Locks, unlocks or tests one byte of the file. Words 8 to 11 of the stack are the `struct flock`.
fn lock(script: &mut Script, command: i64, kind: i64, byte: impl Into<Expression>) {
    for (value, word) in [kind.into(), byte.into(), 1.into(), 0.into()].into_iter().zip(8..) {
        script.store(Stack(word), value);
    }
    system!(script, Fcntl, FILE, command, Address(Stack(8)));
}

/// A mapping keeps the open file alive, and with that its locks.
fn close(script: &mut Script) {
    lock(script, F_OFD_SETLK, F_UNLCK, 0);
    system!(script, Close, FILE);
}

fn open(script: &mut Script, plan: &RuntimePlan, usual_path: Expression, unopened: Mark) {
    let no_follow = plan.program.isa.abi().open_no_follow;
    script.set(SPARE, O_RDWR_CREAT | O_CLOEXEC);
    script.when(PATH, Equal, usual_path, |script| script.compute(SPARE, Operator::Or, no_follow));
    system!(script, Openat, AT_FDCWD, PATH, SPARE, 0o600);
    script.set(FILE, RESULT);
    if let Some((guest, outer)) = plan.destination.guest.as_ref().and_then(|guest| Some((guest, guest.parent()?))) {
        let text = |path: &Path| plan.text(path.as_os_str().as_bytes());
        let (outer, inner) = (text(outer), text(&counters::guest_folder(guest)));
        script.block(|script, done| {
            script.goto_if(FILE, NotEqual, -EACCES, done);
            script.goto_if(PATH, NotEqual, usual_path, done);
            // The mode of a new file or folder is subject to the umask.
            for (folder, mode) in [(outer, 0o711), (inner, 0o1777)] {
                system!(script, Mkdirat, AT_FDCWD, folder, mode);
                script.when(RESULT, Equal, 0, |script| system!(script, Fchmodat, AT_FDCWD, folder, mode));
            }
            system!(script, Openat, AT_FDCWD, inner, O_PATH | O_CLOEXEC | no_follow);
            script.goto_if(RESULT, Less, 0, done);
            script.set(OFFSET, RESULT);
            spell_user(script);
            system!(script, Openat, OFFSET, Address(Stack(0)), SPARE, 0o600);
            script.when(RESULT, NotLess, 0, |script| {
                script.set(FILE, RESULT);
                system!(script, Fchmod, FILE, 0o644);
            });
            system!(script, Close, OFFSET);
        });
    }
    script.set(RESULT, FILE);
    script.goto_if(RESULT, Less, 0, unopened);
}

/// Puts a file name on the stack that has a letter for each four bits of the user's number.
fn spell_user(script: &mut Script) {
    system!(script, Geteuid);
    script.set_to(SLOTS, RESULT, Operator::And, 0xf0f0_f0f0);
    script.compute(SLOTS, Operator::Multiply, 1 << 28);
    script.compute(RESULT, Operator::And, 0x0f0f_0f0f);
    script.add(RESULT, SLOTS);
    script.add(RESULT, i64::from_le_bytes(*b"aaaaaaaa"));
    script.store(Stack(0), RESULT);
    script.store(Stack(1), 0);
}

/// The word of the stack that a record's header has at this offset.
fn header_word(offset: i32) -> Cell {
    Stack((offset / 8) as u8)
}

const HEADER_READ: i64 = arena::SLOTS as i64 + 8;

/// Walks the records, to an arena with room or else to their end.
fn find_arena(script: &mut Script, plan: &RuntimePlan, found: Mark, failed: Mark) {
    let [magic, tag, len, _, first_word] = [0, 1, 2, 3, 4].map(Stack);
    script.set(OFFSET, 0);
    script.set(HAS_MAP, 0);
    script.block(|script, at_end| {
        let again = script.here();
        system!(script, Pread, FILE, Address(magic), HEADER_READ, OFFSET);
        script.goto_if(RESULT, Equal, 0, at_end);
        script.goto_if(RESULT, Less, 0, failed);
        script.set(SPARE, RESULT);
        script.set(RESULT, -EBADMSG);
        script.goto_if(SPARE, NotEqual, HEADER_READ, failed);
        // Zeros are a record that a killed process left unfinished. Other files may start with zeros too.
        script.when(magic, Equal, 0, |script| {
            script.goto_if(OFFSET, NotEqual, 0, at_end);
            script.goto_if(first_word, Equal, plan.program.build() as i64, at_end);
        });
        script.when(magic, NotEqual, i64::from_le_bytes(counters::MAGIC), |script| {
            script.goto_if(magic, NotEqual, i64::from_le_bytes(counters::ARENA_MAGIC), failed);
            script.set(SLOTS, header_word(arena::SLOTS));
            script.when(tag, Equal, plan.tag(RecordKind::Slot), |script| pass_if_crowded(script, plan, found));
        });
        script.when(tag, Equal, plan.tag(RecordKind::Map), |script| script.set(HAS_MAP, 1));
        script.goto_if(len, Less, 1, failed);
        script.add(OFFSET, len);
        script.goto(again);
    });
}

/// Slots are taken in order, so the middle one shows whether half of them have ever been needed at once.
fn pass_if_crowded(script: &mut Script, plan: &RuntimePlan, roomy: Mark) {
    let lock = Stack(7);
    script.goto_if(SLOTS, NotLess, MOST_SLOTS, roomy);
    script.set_to(SPARE, SLOTS, Operator::Divide, 2);
    script.compute(SPARE, Operator::Multiply, plan.slot_size);
    script.add(SPARE, arena::HEADER_SIZE + i64::from(arena::LOCK));
    script.add(SPARE, OFFSET);
    script.store(lock, 0);
    system!(script, Pread, FILE, Address(lock), 8, SPARE);
    script.goto_if(lock, Equal, 0, roomy);
    script.store(CROWDED_OFFSET, OFFSET);
    script.store(CROWDED_SLOTS, SLOTS);
}

/// Lowers [`SLOTS`] so that an arena fits in the bytes that `room` holds.
fn fit_slots(script: &mut Script, plan: &RuntimePlan, room: Variable) {
    script.add(room, -arena::HEADER_SIZE);
    script.when(room, Less, 0, |script| script.set(room, 0));
    script.compute(room, Operator::Divide, plan.slot_size);
    script.limit(SLOTS, room);
}

/// Sets [`SPARE`] to the length of an arena.
fn measure(script: &mut Script, plan: &RuntimePlan) {
    script.set_to(SPARE, SLOTS, Operator::Multiply, plan.slot_size);
    script.add(SPARE, arena::HEADER_SIZE);
}

/// Each record's header is written last, so a process killed here leaves nothing that counts as a record.
fn append_arena(script: &mut Script, plan: &RuntimePlan, failed: Mark) {
    let page_size = plan.program.isa.abi().page_size as i64;
    let (header_len, map_len) = (RECORD_HEADER_SIZE as i64, plan.map_len as i64);
    let map_room = (header_len + map_len + page_size - 1) & -page_size;
    script.set_to(SLOTS, CROWDED_SLOTS, Operator::Multiply, GROWTH);
    let (least, most) = FIRST_ARENA_SLOTS;
    script.when(SLOTS, Equal, 0, |script| script.set(SLOTS, (ARENA_SIZE / plan.slot_size).clamp(least, most)));
    script.limit(SLOTS, MOST_SLOTS);
    // To go past the limit would kill the process.
    script.set_to(SPARE, FILE_LIMIT, Operator::And, -page_size);
    script.compute(SPARE, Operator::Subtract, OFFSET);
    script.when(HAS_MAP, Equal, 0, |script| script.add(SPARE, -map_room));
    fit_slots(script, plan, SPARE);
    script.set(RESULT, -EFBIG);
    script.goto_if(SLOTS, Less, FIRST_SLOTS, failed);
    script.goto_if(CROWDED_SLOTS, NotLess, SLOTS, failed);

    script.block(|script, appended| {
        let undo = script.mark();
        let write = |script: &mut Script, bytes, len: i64, at| {
            system!(script, Pwrite, FILE, Address(bytes), len, at);
            script.goto_if(RESULT, Less, 0, undo);
            script.when(RESULT, NotEqual, len, |script| {
                script.set(RESULT, -ENOSPC);
                script.goto(undo);
            });
        };
        system!(script, Ftruncate, FILE, OFFSET);
        script.when(HAS_MAP, Equal, 0, |script| {
            script.set_to(SPARE, OFFSET, Operator::Add, header_len);
            write(script, At(Target::Constants(plan.texts_room() + RECORD_HEADER_SIZE as u32)), map_len, SPARE);
            write(script, At(Target::Constants(plan.texts_room())), header_len, OFFSET);
            script.add(OFFSET, map_room);
        });
        // A program with one thread can go on counting however full the disk gets.
        system!(script, Fallocate, FILE, 0, OFFSET, arena::HEADER_SIZE + FIRST_SLOTS * plan.slot_size);
        script.when(RESULT, NotEqual, -EOPNOTSUPP, |script| script.goto_if(RESULT, NotEqual, 0, undo));
        measure(script, plan);
        script.set_to(RESULT, SPARE, Operator::Subtract, header_len);
        script.store(Stack(3), RESULT);
        script.add(SPARE, page_size - 1);
        script.compute(SPARE, Operator::And, -page_size);
        script.store(Stack(2), SPARE);
        script.add(SPARE, OFFSET);
        system!(script, Ftruncate, FILE, SPARE);
        script.goto_if(RESULT, NotEqual, 0, undo);
        script.store(Stack(0), i64::from_le_bytes(counters::ARENA_MAGIC));
        script.store(Stack(1), plan.tag(RecordKind::Slot));
        script.store(header_word(arena::SLOT_SIZE), plan.slot_size);
        script.store(header_word(arena::SLOTS), SLOTS);
        write(script, Stack(0), HEADER_READ, OFFSET);
        script.goto(appended);

        script.place(undo);
        script.set(SPARE, RESULT);
        system!(script, Ftruncate, FILE, OFFSET);
        script.set(RESULT, SPARE);
        script.goto(failed);
    });
}

/// Leaves the arena's address in [`OFFSET`].
fn map_arena(script: &mut Script, plan: &RuntimePlan, failed: Mark) {
    script.set_to(SPARE, MEMORY_LIMIT, Operator::Divide, MEMORY_DIVISOR);
    fit_slots(script, plan, SPARE);
    script.limit(SLOTS, MOST_SLOTS);
    script.when(SLOTS, Less, FIRST_SLOTS, |script| script.set(SLOTS, FIRST_SLOTS));
    measure(script, plan);
    // What has been cut off the file cannot be touched.
    system!(script, Lseek, FILE, 0, SEEK_END);
    script.set_to(HAS_MAP, RESULT, Operator::Subtract, OFFSET);
    script.set(RESULT, -EBADMSG);
    script.goto_if(HAS_MAP, Less, SPARE, failed);
    system!(script, Mmap, 0, SPARE, PROT_READ_WRITE, MAP_SHARED, FILE, OFFSET);
    script.goto_if(RESULT, Less, 0, failed);
    script.set(OFFSET, RESULT);
    // To read ahead would fill memory with the zeros of counters that no thread needs.
    system!(script, Madvise, OFFSET, SPARE, MADV_RANDOM);
    script.add(SPARE, OFFSET);
    script.store(ARENA_END, SPARE);
}

/// Frees the slots of families that have died out, and founds one.
///
/// Most slots are free by then. These are of threads that the kernel did not watch, or of a machine that went down.
fn join(script: &mut Script, plan: &RuntimePlan) {
    const SLOT: Variable = SLOTS;
    const LIVING: Variable = HAS_MAP;
    script.set(LIVING, 0);
    claim::for_each_used_slot(script, plan, OFFSET, [SLOT, SPARE], |script| {
        script.block(|script, kept| {
            script.goto_if(SPARE, Equal, FREE, kept);
            script.goto_if(SPARE, Equal, claim::BEING_TAKEN, kept);
            script.goto_if(Behind(SLOT, KIN), Equal, LIVING, kept);
            script.set(LIVING, Behind(SLOT, KIN));
            lock(script, F_OFD_GETLK, F_WRLCK, LIVING);
            script.set_to(RESULT, Stack(8), Operator::And, 0xffff);
            script.goto_if(RESULT, NotEqual, F_UNLCK, kept);
            script.set(LIVING, 0);
            script.replace(Behind(SLOT, arena::LOCK), SPARE, FREE, kept);
        });
    });
    // A library that is loaded again finds the same number, and with that its slots.
    system!(script, Getpid);
    script.set_to(SPARE, RESULT, Operator::Add, FIRST_FAMILY);
    script.store(FAMILY, SPARE);
    lock(script, F_OFD_SETLK, F_RDLCK, SPARE);
    claim::make_salt(script, SPARE);
    script.store(SALT, SPARE);
    script.block(|script, done| script.replace(ARENA, 0, OFFSET, done));
}
