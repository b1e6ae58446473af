//! The instructions that an instrumented program gains. They keep every register and the flags, because a call
//! through a TLS descriptor, and any call under GCC's `-fipa-ra`, expects more than the calling convention promises.
//!
//! `bl` would overwrite a return address that the function's unwind rows still expect in the link register. So the
//! added routines return through `x17` instead, and `x16` is free for a veneer on the way there.

use std::ops::Range;

use super::assemble::{
    B, BR_X17, BRANCH_26, BTI_C, BTI_J, address, branch_ahead, branch_back, land, number, pop, push, put, put_naming,
};
use super::routine::{add, load, load_distance, own_address, thread_pointer};
use super::word::{STACK, Word};
use super::{AArch64, RETURN_REGISTER, routine};
use crate::address::OldAddr;
use crate::arch::count::{
    Count, CounterChange, DistanceHome, Increment, IndirectSite, Ownership, PairTable, RoutineKind, Script, Spot,
    Technique,
};
use crate::arch::{Code, Flags, Target};

/// Adds one to the word at `pointer`. `status` serves only if that is to be atomic. The atomic instructions of
/// Armv8.1 would be shorter, but not every processor has them.
fn add_one(out: &mut Code, [pointer, value, status]: [u32; 3], increment: Increment) {
    let (start, is_atomic) = (out.offset(), increment == Increment::Atomic);
    put(out, if is_atomic { 0xc85f_7c00 } else { 0xf940_0000 } | pointer << 5 | value); // ldxr or ldr
    put(out, 0x9100_0400 | value << 5 | value); // add value, value, #1
    if is_atomic {
        put(out, 0xc800_7c00 | status << 16 | pointer << 5 | value); // stxr
        branch_back(out, 0x3500_0000 | status, start); // cbnz status, start
    } else {
        put(out, 0xf900_0000 | pointer << 5 | value); // str
    }
}

/// Appends a call of a routine, with the register `argument` 16 bytes above the stack pointer. Returns the offset
/// that the routine returns to.
fn call_with(out: &mut Code, routine: Target, argument: Option<u32>) -> u32 {
    let frame = if argument.is_some() { 32 } else { 16 };
    push(out, [16, RETURN_REGISTER], frame);
    if let Some(argument) = argument {
        put(out, 0xf900_0800 | STACK << 5 | argument); // str argument, [sp, #16]
    }
    put(out, 0x1000_0040 | RETURN_REGISTER); // adr x17, .+8
    put_naming(out, B, BRANCH_26, routine);
    let site = out.offset();
    put(out, BTI_J);
    pop(out, [16, RETURN_REGISTER], frame);
    site
}

/// Ends a routine, which goes on at `otherwise` if the branch is taken.
fn return_unless(out: &mut Code, branch: u32, otherwise: Target) {
    let taken = branch_ahead(out, branch);
    put(out, BR_X17);
    land(out, taken);
    put_naming(out, B, BRANCH_26, otherwise);
}

impl Count for AArch64 {
    fn count(&self, out: &mut Code, word: Target, change: CounterChange, _: Spot, technique: Technique) {
        let Technique { increment, home } = technique;
        let saved = &[[16, 17], [14, 15]][..1 + usize::from(increment == Increment::Atomic)];
        saved.iter().for_each(|&pair| push(out, pair, 16));
        own_address(out, [16, 17], word, home);
        match change {
            CounterChange::AddOne => add_one(out, [16, 17, 15], increment),
            CounterChange::Store(value) => {
                number(out, 17, value.into());
                put(out, 0xf900_0211); // str x17, [x16]
            }
            CounterChange::AddOneInRow { offset, bits } => {
                load(out, 17, 16);
                put(out, 0xd340_0231 | (bits - 1) << 10); // ubfx x17, x17, #0, #bits
                put(out, 0x8b11_0e10); // add x16, x16, x17, lsl #3
                number(out, 17, offset.into());
                add(out, 16, 17);
                add_one(out, [16, 17, 15], increment);
            }
        }
        saved.iter().rev().for_each(|&pair| pop(out, pair, 16));
    }

    fn record(&self, out: &mut Code, site: IndirectSite, recorder: Target) -> Option<u32> {
        Some(call_with(out, recorder, Some(Word::first(site.bytes).rn())))
    }

    /// The routine's return address is the site. It compares with `eor` and `cbz`, which spare the flags.
    fn recorder(&self, out: &mut Code, table: &PairTable, technique: Technique) {
        put(out, BTI_C);
        push(out, [0, 1], 16);
        push(out, [2, 3], 16);
        address(out, 16, table.address);
        address(out, 1, Target::Old(table.image_start));
        put(out, 0xf940_1be0); // ldr x0, [sp, #48]
        put(out, 0xcb01_0001); // sub x1, x0, x1: not negative for a target above the image's start
        put(out, 0xcb10_0000); // sub x0, x0, x16: negative for one below the table
        put(out, 0x8a21_0001); // bic x1, x0, x1
        put(out, 0x937f_fc21); // asr x1, x1, #63
        put(out, 0x0a01_0000); // and w0, w0, w1
        put(out, 0x4b10_0221); // sub w1, w17, w16
        put(out, 0xaa01_8000); // orr x0, x0, x1, lsl #32: the key
        number(out, 1, 0x61c8_8647);
        put(out, 0x9b01_7c01); // mul x1, x0, x1
        put(out, 0xd360_0021 | (31 + table.capacity.ilog2()) << 10); // ubfx x1, x1, #32, #bits
        put(out, 0x8b01_1210); // add x16, x16, x1, lsl #4
        load_distance(out, [1, 2], technique.home);
        add(out, 16, 1);
        number(out, 3, PairTable::PROBES.into());

        let probe = out.offset();
        put(out, 0xf940_0201); // ldr x1, [x16]
        let is_occupied = branch_ahead(out, 0xb500_0001); // cbnz x1, occupied
        put(out, 0xc85f_7e01); // ldxr x1, [x16]
        branch_back(out, 0xb500_0001, probe); // cbnz x1, probe
        put(out, 0xc802_7e00); // stxr w2, x0, [x16]
        branch_back(out, 0xb400_0001, probe); // cbz x1, probe: always
        land(out, is_occupied);
        put(out, 0xca00_0021); // eor x1, x1, x0
        let is_found = branch_ahead(out, 0xb400_0001); // cbz x1, found
        put(out, 0x9100_4210); // add x16, x16, #16
        put(out, 0xd100_0463); // sub x3, x3, #1
        branch_back(out, 0xb500_0003, probe); // cbnz x3, probe
        own_address(out, [16, 1], table.lost, technique.home);
        put(out, 0xd100_2210); // sub x16, x16, #8
        land(out, is_found);
        put(out, 0x9100_2210); // add x16, x16, #8
        add_one(out, [16, 1, 2], technique.increment);
        pop(out, [2, 3], 16);
        pop(out, [0, 1], 16);
        put(out, BR_X17);
    }

    fn call_routine(&self, out: &mut Code, routine: Target, _: Flags) {
        call_with(out, routine, None);
    }

    fn check_guard(&self, out: &mut Code, guard: Target, otherwise: Target) {
        put(out, BTI_C);
        address(out, 16, guard);
        load(out, 16, 16);
        return_unless(out, 0xb400_0010, otherwise); // cbz x16
    }

    fn check_owner(&self, out: &mut Code, ownership: &Ownership, home: DistanceHome, otherwise: Target) {
        put(out, BTI_C);
        push(out, [0, 1], 16);
        load_distance(out, [1, 0], home);
        address(out, 16, ownership.salt);
        load(out, 16, 16);
        thread_pointer(out, 0);
        add(out, 16, 0);
        address(out, 0, ownership.lock);
        put(out, 0xf861_6800); // ldr x0, [x0, x1]
        add(out, 16, 0);
        address(out, 0, ownership.owner);
        put(out, 0xf861_6800); // ldr x0, [x0, x1]
        put(out, 0xca00_0210); // eor x16, x16, x0
        pop(out, [0, 1], 16);
        return_unless(out, 0xb500_0010, otherwise); // cbnz x16
    }

    fn routine(&self, out: &mut Code, script: &Script, home: DistanceHome, kind: RoutineKind) {
        out.append(&routine::assemble(script, home, kind));
    }

    fn start_up(&self, out: &mut Code, routine: Target, then: OldAddr) {
        put(out, BTI_C);
        call_with(out, routine, None);
        address(out, 16, Target::Old(then));
        put(out, 0xd61f_0200); // br x16
    }

    fn robust_list_places(&self) -> Range<i64> {
        -0x6d0..-0x400
    }

    fn signal_return(&self) -> &'static [u8] {
        b"\x68\x11\x80\xd2\x01\x00\x00\xd4" // mov x8, #139; svc #0
    }

    fn signal_mask_offset(&self) -> i32 {
        40
    }
}
