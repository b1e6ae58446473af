//! x86-64 as the verifier sees it.

mod cases;
mod shortcuts;

use std::ops::Range;

use iced_x86::{Code, Decoder, FlowControl, Instruction, Mnemonic, Register};

use super::X86;
use super::common::{Direct, PLAIN_FORMS};
use super::instructions::{decoder, first, move_to};
use crate::address::{Addr, AddrRange, New, NewAddr, Old, OldAddr, Space};
use crate::arch::check::{
    Action, Candidate, Candidates, Checker, Disassemble, Guard, Indirect, Recoding, Routine, SelectionCode, Step,
    Sweep, WatchList, gather, wrapper_routine,
};
use crate::arch::{Carrier, Flow, Wrapper};
use crate::elf::Elf;

/// The conditions of `jcc` are the numbers below this, in pairs of opposites.
const CONDITIONS: u128 = 16;

impl<S: Space> Disassemble<S> for X86 {
    fn step(&self, code: &[u8], address: Addr<S>) -> Step<S> {
        common_transfer(code, address).unwrap_or_else(|| {
            let mut decoder = decoder(code, address);
            let instruction = decoder.decode();
            describe(&decoder, &instruction, code)
        })
    }

    fn sweep(&self, code: &[u8], addresses: Range<Addr<S>>, out: &mut Sweep<S>) {
        out.reset(&addresses);
        let address = addresses.start;
        let (mut decoder, mut instruction) = (decoder(code, address), Instruction::default());
        let (forms, mut next) = (&*PLAIN_FORMS, 0);
        while next < code.len().min(addresses.size() as usize) {
            let offset = next;
            out.mark_start(address + offset as u64);
            if let Some(plain) = forms.read(&code[offset..]) {
                next += usize::from(plain.len);
                continue;
            } else if let Some(step) = common_transfer(&code[offset..], address + offset as u64) {
                next += (step.end - step.address) as usize;
                out.steps.push(step);
                continue;
            }
            move_to(&mut decoder, address, offset);
            decoder.decode_out(&mut instruction);
            next = decoder.position();
            if instruction.flow_control() != FlowControl::Next
                || instruction.is_ip_rel_memory_operand()
                || instruction.code() == Code::Hlt
            {
                let step = describe(&decoder, &instruction, &code[offset..]);
                if !matches!(step.action, Action::Plain | Action::Nop) {
                    out.steps.push(step);
                }
                if instruction.code() == Code::Call_rm64 && step.action != Action::CallThrough {
                    out.computed_calls.push(step.address);
                }
            }
        }
        out.end = address + next as u64;
    }

    fn indirect(&self, code: &[u8], address: Addr<S>) -> Option<Indirect> {
        shortcuts::indirect(&decoder(code, address).decode())
    }
}

impl Checker for X86 {
    fn are_opposite(&self, one: &Step<New>, other: &Step<Old>) -> bool {
        one.operation < CONDITIONS && one.operation ^ 1 == other.operation
    }

    fn find_candidates(&self, code: &[u8], address: OldAddr, watched: &WatchList, out: &mut Candidates) {
        find_far(code, address, watched, out);
        find_near(code, address, watched, &mut out.intrusions);
    }

    fn unwind_vendor(&self) -> gimli::Vendor {
        gimli::Vendor::Default
    }

    fn has_marker(&self, code: &[u8]) -> bool {
        code.starts_with(&super::ENDBR64)
    }

    fn has_optional_prefix(&self, code: &[u8]) -> bool {
        code.starts_with(&[0xf0]) && first(code).has_lock_prefix()
    }

    fn is_frameless(&self, code: &[u8]) -> bool {
        shortcuts::is_frameless(code)
    }

    fn guard(&self, code: &[u8], address: NewAddr) -> Option<Guard> {
        shortcuts::guard(code, address)
    }

    fn selection(&self, code: &[u8], address: NewAddr) -> Option<SelectionCode> {
        shortcuts::selection(code, address)
    }

    fn may_check_landings(&self, elf: &Elf) -> bool {
        elf.property(0xc000_0002) & 1 == 1
    }

    fn call_of_selection(&self, code: &[u8]) -> Option<(Carrier, usize)> {
        shortcuts::call_of_selection(&first(code))
    }

    fn names_spare(&self, code: &[u8]) -> bool {
        shortcuts::names_spare(code)
    }

    fn calls_unknown_pointer(&self, code: &[u8]) -> bool {
        shortcuts::calls_unknown_pointer(code)
    }

    fn recoding(&self, before: &Elf, old: OldAddr, after: &Elf<New>, new: NewAddr) -> Option<Recoding> {
        cases::recoding(before, old, after.bytes_from(new)?, new)
    }

    fn start_up_routine(&self, code: &[u8], address: NewAddr) -> Option<(Routine, NewAddr)> {
        shortcuts::start_up_routine(code, address)
    }

    fn wrapper(&self, code: &[u8], address: NewAddr) -> Option<(Wrapper, Routine)> {
        const LONGEST: usize = 64;
        let mut operands =
            decoder(code, address).into_iter().take(LONGEST).filter(Instruction::is_ip_rel_memory_operand);
        let (table, transfer) = (NewAddr::new(operands.next()?.memory_displacement64()), operands.next()?);
        let slot = Some(OldAddr::new(transfer.memory_displacement64()));
        let wrapper = Wrapper { takes_list: transfer.is_call_near_indirect(), table, slot };
        wrapper_routine(self, wrapper, code, address)
    }
}

#[inline(always)]
fn common_transfer<S: Space>(code: &[u8], address: Addr<S>) -> Option<Step<S>> {
    let Direct { flow, len, distance } = Direct::read(code)?;
    let (action, condition) = match flow {
        Flow::Branch(condition) => (Action::Branch, condition.0),
        Flow::Call => (Action::Call, 0),
        _ => (Action::Jump, 0),
    };
    let end = address.offset(len);
    Some(Step { address, end, action, target: end.offset(distance), operation: condition.into() })
}

#[inline]
fn action(instruction: &Instruction) -> Action {
    let is_relative = instruction.memory_base() == Register::RIP;
    // With a segment prefix the operand is no address in this file.
    let is_slot = is_relative && !matches!(instruction.segment_prefix(), Register::FS | Register::GS);
    match instruction.code() {
        _ if instruction.mnemonic() == Mnemonic::Nop => Action::Nop,
        _ if instruction.memory_base() == Register::EIP => Action::Unknown,
        Code::Call_rel32_64 => Action::Call,
        Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => Action::Jump,
        Code::Call_rm64 if is_slot => Action::CallThrough,
        Code::Jmp_rm64 if is_slot => Action::JumpThrough,
        Code::Jmp_rm64 if is_relative => Action::Unknown,
        Code::Retnq => Action::Return,
        Code::Jmp_rm64 | Code::Retnq_imm16 | Code::Hlt => Action::Leave,
        Code::Endbr64 => Action::Marker,
        Code::Syscall | Code::Sysenter | Code::Int_imm8 => Action::System,
        Code::INVALID => Action::Unknown,
        code => match instruction.flow_control() {
            FlowControl::ConditionalBranch => Action::Branch,
            FlowControl::Exception => Action::Leave,
            FlowControl::Interrupt => Action::Plain,
            flow if flow != FlowControl::Next && code != Code::Call_rm64 => Action::Unknown,
            _ if !is_relative => Action::Plain,
            _ if instruction.mnemonic() == Mnemonic::Lea => Action::Address,
            _ => Action::Memory,
        },
    }
}

/// `code` starts with `instruction`, the last that `decoder` has read.
#[inline]
fn describe<S: Space>(decoder: &Decoder, instruction: &Instruction, code: &[u8]) -> Step<S> {
    let (address, len, action) = (Addr::new(instruction.ip()), instruction.len(), action(instruction));
    let bytes = || {
        let mut bytes = [0; 16];
        bytes[..len].copy_from_slice(&code[..len]);
        u128::from_le_bytes(bytes)
    };
    let (target, operation) = match action {
        Action::Call | Action::Jump => (instruction.near_branch64(), 0),
        Action::Branch if instruction.is_jcc_short() => (instruction.near_branch64(), (code[len - 2] & 0xf).into()),
        Action::Branch if instruction.is_jcc_near() => (instruction.near_branch64(), (code[len - 5] & 0xf).into()),
        Action::Branch => (instruction.near_branch64(), CONDITIONS + instruction.code() as u128),
        Action::Address | Action::Memory | Action::CallThrough | Action::JumpThrough => {
            let field = u128::from(u32::MAX) << (8 * decoder.get_constant_offsets(instruction).displacement_offset());
            (instruction.memory_displacement64(), bytes() & !field)
        }
        Action::Return | Action::Leave => (0, bytes()),
        Action::Plain | Action::Nop | Action::Marker | Action::Page | Action::System | Action::Unknown => (0, 0),
    };
    Step { address, end: address.offset(len.max(1) as i64), action, target: Addr::new(target), operation }
}

/// Whether a 32-bit displacement can follow these two bytes: `call`, `jmp`, `jcc`, or a `%rip` operand.
#[inline]
fn precedes_displacement(previous: u8, byte: u8) -> bool {
    (byte & 0xfe == 0xe8) | (previous == 0x0f) & (byte & 0xf0 == 0x80) | is_rip_operand(byte)
}

#[inline]
fn is_rip_operand(mode: u8) -> bool {
    mode & 0xc7 == 0x05
}

/// A bit for each of the last 64 of these bytes that [`precedes_displacement`]. Written for the vectorizer.
#[inline]
fn candidates(bytes: &[u8; 65]) -> u64 {
    let mut flags = [0u8; 64];
    for index in 0..64 {
        flags[index] = precedes_displacement(bytes[index], bytes[index + 1]).into();
    }
    gather(&flags)
}

fn find_far(code: &[u8], address: OldAddr, watched: &WatchList, out: &mut Candidates) {
    const LEA: u8 = 0x8d;
    let mut examine = |offset: usize| {
        let Some(&[byte, a, b, c, d]) = code[offset..].first_chunk() else { return };
        let at = address + offset as u64;
        let target = (at + 5).offset(i32::from_le_bytes([a, b, c, d]));
        // An immediate of up to four bytes may follow an operand's displacement, which counts from behind it.
        let farthest = target.offset(4 * i64::from(is_rip_operand(byte)));
        if is_rip_operand(byte) & (code[offset.saturating_sub(1)] == LEA) {
            out.addresses.push(Candidate { target, at });
        } else if watched.contains(target) || watched.contains(farthest) {
            out.intrusions.push(Candidate { target, at });
        }
    };
    let mut done = 0;
    while let Some(block) = code[done..].first_chunk() {
        let mut mask = candidates(block);
        while mask != 0 {
            examine(done + 1 + mask.trailing_zeros() as usize);
            mask &= mask - 1;
        }
        done += 64;
    }
    let rest = [0].into_iter().chain(done + 1..code.len()).filter(|&offset| offset < code.len());
    rest.filter(|&offset| precedes_displacement(code[offset.saturating_sub(1)], code[offset])).for_each(examine);
}

/// Branches with 8-bit displacements, looked for only within their reach of watched bytes.
fn find_near(code: &[u8], address: OldAddr, watched: &WatchList, out: &mut Vec<Candidate>) {
    const REACH: u64 = 130;
    let end = address + code.len() as u64;
    let is_branch = |opcode: u8| opcode & 0xf0 == 0x70 || opcode & 0xfc == 0xe0 || opcode == 0xeb;
    for range in watched.ranges.touching(&(address.saturating_sub(REACH)..end + REACH)) {
        let window = range.start.saturating_sub(REACH).max(address)..(range.end + REACH).min(end);
        let bytes = &code[(window.start - address) as usize..(window.end - address) as usize];
        for (pair, at) in bytes.windows(2).zip(window.every(1)) {
            // One comparison, since which side a target misses on cannot be predicted.
            let target = (at + 2).offset(pair[1] as i8);
            if (target.distance_from(range.start) as u64) < range.size() && is_branch(pair[0]) {
                out.push(Candidate { target, at });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_code(random: &mut fastrand::Rng) -> Vec<u8> {
        // Many zeros and ones make displacements that stay inside the code.
        let byte =
            |random: &mut fastrand::Rng| [0, 0, 0xff, 0x0f, 0x8d, random.u8(..), random.u8(..)][random.usize(..7)];
        (0..random.usize(..3000)).map(|_| byte(random)).collect()
    }

    #[test]
    fn single_steps_agree_with_the_sweep() {
        let (mut random, mut sweep) = (fastrand::Rng::with_seed(1), Sweep::default());
        for _ in 0..100 {
            let code = random_code(&mut random);
            X86.sweep(&code, OldAddr::new(0x1003).span(code.len() as u64), &mut sweep);
            for step in sweep.steps.iter() {
                let code = &code[step.address.get() as usize - 0x1003..];
                let mut decoder = decoder(code, step.address);
                let instruction = decoder.decode();
                assert_eq!([X86.step(code, step.address), describe(&decoder, &instruction, code)], [*step; 2]);
            }
        }
    }

    #[test]
    fn candidates_include_what_decoding_finds() {
        const START: OldAddr = OldAddr::new(0x1000);
        let (mut random, mut sweep, mut found) = (fastrand::Rng::with_seed(2), Sweep::default(), 0);
        let watched = WatchList::new(START.steps(16).take(256).map(|start| start + 1..start + 5).collect());
        for _ in 0..200 {
            let (code, mut candidates) = (random_code(&mut random), Candidates::default());
            X86.sweep(&code, START.span(code.len() as u64), &mut sweep);
            X86.find_candidates(&code, START, &watched, &mut candidates);
            let all: Vec<_> = candidates.addresses.iter().chain(&candidates.intrusions).collect();
            for step in
                sweep.steps.iter().filter(|step| step.action == Action::Address || watched.contains(step.target))
            {
                assert!(all.iter().any(|candidate| (step.address..step.end).contains(&candidate.at)), "{step:x?}");
                found += 1;
            }
        }
        assert!(found > 500);
    }
}
