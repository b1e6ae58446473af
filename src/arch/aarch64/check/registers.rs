//! Whether the program can notice a change to a register.

use rustc_hash::FxHashSet;

use super::words::{describe, is_computed_call, word_of};
use crate::address::{AddrRange, OldAddr};
use crate::arch::aarch64::text;
use crate::arch::check::{Action, Functions};
use crate::elf::Elf;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    None,
    Read,
    Overwritten,
}

/// In the text of an instruction the results come first.
pub fn use_of(word: u32, register: u32) -> Use {
    const WITHOUT_RESULT: [&str; 30] = [
        "st", "cmp", "cmn", "tst", "ccm", "cb", "tb", "br", "blr", "ret", "msr", "prf", "dc", "ic", "at", "tlbi",
        "sys", "movk", "bf", "pac", "aut", "xpac", "cas", "swp", "inc", "dec", "setf", "rmif", "cterm", "wf",
    ];
    if ![0, 5, 10, 16].iter().any(|lowest| word >> lowest & 31 == register) {
        return Use::None;
    }
    let text = text::of(word, 0);
    let (mnemonic, operands) = text.split_once(' ').unwrap_or((&text, ""));
    let is_load = mnemonic.starts_with("ld");
    let is_atomic = is_load && ["add", "clr", "eor", "set", "max", "min"].iter().any(|name| mnemonic.contains(name));
    let has_none = is_atomic || WITHOUT_RESULT.iter().any(|start| mnemonic.starts_with(start));
    let results = if has_none && mnemonic != "pacga" {
        0
    } else {
        1 + usize::from(is_load && mnemonic.contains('p') && !mnemonic.contains("ap"))
    };
    let names = |operand: &str| {
        let mut words = operand.split(|letter: char| !letter.is_alphanumeric());
        words.any(|word| word.strip_prefix(['x', 'w']).is_some_and(|number| number.parse() == Ok(register)))
    };
    let operands: Vec<_> = operands.split(',').collect();
    match operands.iter().rposition(|operand| names(operand)) {
        None => Use::None,
        Some(last) if last < results && !operands[last].contains('[') => Use::Overwritten,
        Some(_) => Use::Read,
    }
}

fn word_at(elf: &Elf, address: OldAddr) -> Option<u32> {
    word_of(elf.bytes_from(address)?, 0)
}

/// Whether every path from `start` overwrites the register before reading it. The linker's registers are also free
/// at calls and returns. A path goes on through direct jumps, since a jump to a fragment looks like a tail call.
pub fn is_free(elf: &Elf, functions: &dyn Functions, start: OldAddr, register: u32) -> bool {
    let is_linkers = matches!(register, 16 | 17);
    let reads = |address: OldAddr| word_at(elf, address).is_some_and(|word| use_of(word, register) == Use::Read);
    let (mut open, mut seen) = (vec![start], FxHashSet::default());
    let mut code = functions.around(start).unwrap_or(start..start + 4096);
    while let Some(address) = open.pop() {
        if !code.contains(&address) {
            match functions.around(address) {
                Some(other) => code = other,
                None if is_linkers => continue,
                None => return false,
            }
        }
        let Some(word) = word_at(elf, address) else { return false };
        let step = describe(word, address);
        let is_call = step.action == Action::Call || is_computed_call(word);
        let is_computed_jump = word & 0xfeff_f000 == 0xd61f_0000;
        match (use_of(word, register), step.action) {
            (Use::Read, _) => return false,
            (Use::Overwritten, _) => {}
            _ if !seen.insert(address) => {}
            _ if (is_call || matches!(step.action, Action::Leave | Action::Return)) && !is_linkers => return false,
            _ if is_computed_jump && code.every(4).any(reads) => return false,
            (_, Action::Leave | Action::Return) => {}
            _ if is_call => {}
            (_, Action::Jump) => open.push(step.target),
            (_, Action::Branch) => open.extend([step.target, step.end]),
            _ => open.extend(Some(step.end).filter(|&end| end != code.end || !is_linkers)),
        }
    }
    true
}

/// Whether the code from `start` to its first jump, call or trap reads the register's present value.
pub fn is_read_soon(elf: &Elf, start: OldAddr, register: u32) -> bool {
    for address in start.steps(4) {
        let Some(word) = word_at(elf, address) else { break };
        let goes_on = !matches!(describe(word, address).action, Action::Jump | Action::Call | Action::Leave);
        match use_of(word, register) {
            Use::None if goes_on && !matches!(word >> 24, 0xd4 | 0xd6 | 0xd7) => {}
            found => return found == Use::Read,
        }
    }
    false
}
