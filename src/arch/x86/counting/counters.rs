//! Changing a thread's own counter.

use super::stack::{below_red_zone, keeping_flags, keeping_register};
use crate::arch::count::{CounterChange, DistanceHome, Increment, Spot, Technique};
use crate::arch::x86::dead_registers;
use crate::arch::x86::encode::{with_abs32, with_rel32};
use crate::arch::x86::routine::TABLE_MASK;
use crate::arch::{Code, Field, Flags, Target};
use crate::elf::Elf;

const LOCK: u8 = 0xf0;
pub const FS: u8 = 0x64;
pub const GS: u8 = 0x65;

pub fn change(out: &mut Code, word: Target, change: CounterChange, spot: Spot, technique: Technique) {
    match (technique.home, change, word) {
        (DistanceHome::Register { .. }, CounterChange::AddOne, _) => add_by_register(out, word, spot.live),
        (DistanceHome::Register { .. }, CounterChange::Store(value), _) => {
            out.put(&[GS, 0x48, 0xc7, 0x05, 0, 0, 0, 0]); // movq $value,%gs:word
            out.put(&u32::from(value).to_le_bytes());
            out.refer(8, Field(8), word);
        }
        (DistanceHome::Register { .. }, CounterChange::AddOneInRow { offset, bits }, Target::Variables(start))
            if has_short_addresses(spot.elf) =>
        {
            with_spares(out, spot, |out, [index]| {
                out.put(&[GS]);
                with_rel32(out, &[rex(index, 0, 0), 0x8b, (index & 7) << 3 | 5], word); // mov %gs:word,index
                mask(out, index, (1 << bits) - 1);
                let increment = [GS, rex(0, index, 0) | 8, 0xff, 0x04, 0xc5 | (index & 7) << 3];
                with_abs32(out, &increment, Target::Variables(start + offset)); // incq %gs:row(,index,8)
            });
        }
        _ => with_spares(out, spot, |out, [index, base]| Spares { index, base }.count(out, word, change, technique)),
    }
}

/// Whether the binary lies at a fixed place, and so low that an address takes no more bits than a distance in it.
fn has_short_addresses(elf: &Elf) -> bool {
    !elf.is_position_independent() && elf.image().start.get() < 16 << 20
}

fn add_by_register(out: &mut Code, counter: Target, live: Flags) {
    if !live.contains(Flags::OTHERS) {
        with_rel32(out, &[GS, 0x48, 0xff, 0x05], counter); // incq %gs:counter
    } else {
        // Several times quicker than restoring the flags.
        below_red_zone(out, |out| {
            keeping_register(out, 0, |out| {
                with_rel32(out, b"\x65\x48\x8b\x05", counter); // mov %gs:counter,%rax
                out.put(b"\x48\x8d\x40\x01"); // lea 1(%rax),%rax
                with_rel32(out, b"\x65\x48\x89\x05", counter); // mov %rax,%gs:counter
            });
        });
    }
}

fn rex(register: u8, index: u8, base: u8) -> u8 {
    0x40 | register >> 3 << 2 | index >> 3 << 1 | base >> 3
}

fn mask(out: &mut Code, register: u8, mask: u32) {
    match register {
        0 => out.put(&[0x25]), // and
        1..8 => out.put(&[0x81, 0xe0 | register]),
        _ => out.put(&[rex(0, 0, register), 0x81, 0xe0 | register & 7]),
    }
    out.put(&mask.to_le_bytes());
}

/// Two registers, by their numbers.
#[derive(Clone, Copy)]
struct Spares {
    index: u8,
    base: u8,
}

impl Spares {
    fn load_base(self, out: &mut Code, target: Target) {
        with_rel32(out, &[rex(self.base, 0, 0) | 8, 0x8d, (self.base & 7) << 3 | 5], target); // lea
    }

    /// Appends a 64-bit instruction on the memory at `(base,index)`, or without an index at `(base)`. `other` is a
    /// register or extends the opcode.
    fn on_memory(self, out: &mut Code, opcode: u8, other: u8, index: Option<u8>) {
        // `r13` cannot be a base without a displacement.
        let (base, index, has_displacement) = (self.base, index.unwrap_or(4), self.base & 7 == 5);
        let operand = u8::from(has_displacement) << 6 | (other & 7) << 3 | 4;
        out.put(&[rex(other, index, base) | 8, opcode, operand, (index & 7) << 3 | base & 7]);
        out.bytes.extend(has_displacement.then_some(0));
    }

    fn on_sum(self, out: &mut Code, opcode: u8, other: u8) {
        self.on_memory(out, opcode, other, Some(self.index));
    }

    /// Puts the thread's distance into `index`.
    fn load_distance(self, out: &mut Code, table: Target) {
        out.put(&[FS]);
        out.bytes.extend((self.index >= 8).then_some(rex(self.index, 0, 0)));
        out.put(&[0x8b, (self.index & 7) << 3 | 4, 0x25, 1, 0, 0, 0]); // mov %fs:1,index
        mask(out, self.index, TABLE_MASK);
        self.load_base(out, table);
        self.on_sum(out, 0x8b, self.index); // mov
    }

    /// Changes the flags and both registers.
    fn count(self, out: &mut Code, word: Target, change: CounterChange, Technique { increment, home }: Technique) {
        let Self { index, base } = self;
        let (lock, mut segment) = ((increment == Increment::Atomic).then_some(LOCK), Some(GS));
        if let DistanceHome::Table(table) = home {
            self.load_distance(out, table);
            segment = None;
        }
        self.load_base(out, word);
        match change {
            CounterChange::AddOne => {
                out.bytes.extend(lock);
                self.on_sum(out, 0xff, 0); // inc
            }
            CounterChange::Store(value) => {
                self.on_sum(out, 0xc7, 0); // mov
                out.put(&u32::from(value).to_le_bytes());
            }
            CounterChange::AddOneInRow { offset, bits } => {
                if segment.is_none() {
                    self.on_sum(out, 0x8d, base); // lea
                }
                out.bytes.extend(segment);
                self.on_memory(out, 0x8b, index, None); // mov (base),index
                mask(out, index, (1 << bits) - 1);
                out.bytes.extend(lock.into_iter().chain(segment));
                out.put(&[rex(0, index, base) | 8, 0xff, 0x84, 0xc0 | (index & 7) << 3 | base & 7]); // incq offset(base,index,8)
                out.put(&offset.to_le_bytes());
            }
        }
    }
}

/// Runs `body` with the flags and one or two registers to change, in ascending order. It saves those that the program needs.
fn with_spares<const N: usize>(out: &mut Code, spot: Spot, body: impl FnOnce(&mut Code, [u8; N])) {
    let dead = dead_registers::at(spot, N as u32);
    let is_dead = |register: &u8| dead >> register & 1 == 1;
    let mut chosen = (0..16).filter(is_dead).chain((0..2).filter(|register| !is_dead(register)));
    let mut spares = [(); N].map(|()| chosen.next().unwrap_or_default());
    spares.sort_unstable();
    let mut saved = spares.into_iter().filter(|register| !is_dead(register));
    let (saved, body) = ([saved.next(), saved.next()], |out: &mut Code| body(out, spares));
    let run = |out: &mut Code| match saved {
        [None, _] => body(out),
        [Some(only), None] => keeping_register(out, only, body),
        [Some(first), Some(second)] => keeping_register(out, first, |out| keeping_register(out, second, body)),
    };
    match (spot.live.is_empty(), saved[0]) {
        (true, None) => run(out),
        (true, _) => below_red_zone(out, run),
        (false, _) => below_red_zone(out, |out| keeping_flags(out, run)),
    }
}
