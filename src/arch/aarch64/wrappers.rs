//! The routines that put old addresses in the place of new ones, on the way to `dladdr` and `backtrace_symbols`.
//!
//! They take over from a linker's stub at its last instruction, and so find the target in `x17`.

use super::assemble::{self, BR_X17, branch_ahead, branch_back, land, pop, push, put};
use crate::address::NewAddr;
use crate::arch::{Code, Target, Wrapper};

/// Looks up `x11`, and runs `store` with the result in `x12` if there is one.
fn look_up(out: &mut Code, table: NewAddr, store: u32) {
    assemble::address(out, 9, Target::New(table));
    put(out, 0xaa09_03ea); // mov x10, x9
    put(out, 0xeb09_016b); // subs x11, x11, x9
    let is_above = branch_ahead(out, 0x5400_0005); // b.pl
    let search = out.offset();
    put(out, 0x68c1_314d); // ldpsw x13, x12, [x10], #8
    put(out, 0xeb0d_017f); // cmp x11, x13
    branch_back(out, 0x5400_000c, search); // b.gt
    let is_unknown = branch_ahead(out, 0xb400_000c); // cbz x12
    put(out, 0xda1f_018c); // sbc x12, x12, xzr
    put(out, 0x8b09_018c); // add x12, x12, x9
    put(out, store);
    [is_above, is_unknown].into_iter().for_each(|from| land(out, from));
}

pub fn write(out: &mut Code, Wrapper { takes_list, table, .. }: Wrapper) {
    const BUFFER: u32 = 8 * Wrapper::MOST_ADDRESSES;
    if takes_list {
        put(out, 0x7100_003f | Wrapper::MOST_ADDRESSES << 10); // cmp w1, #most
        let is_too_long = branch_ahead(out, 0x5400_0008); // b.hi
        push(out, [29, 30], 16);
        put(out, 0xd100_03ff | BUFFER << 10); // sub sp, sp, #buffer
        out.pushed(BUFFER as i32);
        put(out, 0x2a01_03ee); // mov w14, w1
        let next = out.offset();
        put(out, 0xf100_05ce); // subs x14, x14, #1
        let is_done = branch_ahead(out, 0x5400_0004); // b.mi
        put(out, 0xf86e_780b); // ldr x11, [x0, x14, lsl #3]
        put(out, 0xf82e_7beb); // str x11, [sp, x14, lsl #3]
        look_up(out, table, 0xf82e_7bec); // str x12, [sp, x14, lsl #3]
        branch_back(out, 0x5400_000e, next); // b.al
        land(out, is_done);
        put(out, 0x9100_03e0); // mov x0, sp
        put(out, 0xd63f_0220); // blr x17
        put(out, 0x9100_03ff | BUFFER << 10); // add sp, sp, #buffer
        out.pushed(-(BUFFER as i32));
        pop(out, [29, 30], 16);
        put(out, 0xd65f_03c0); // ret
        land(out, is_too_long);
    } else {
        put(out, 0xaa00_03eb); // mov x11, x0
        look_up(out, table, 0xaa0c_03e0); // mov x0, x12
    }
    put(out, BR_X17);
}
