//! Whether new code may overwrite the spare register at a call.
//!
//! The register is taken to hold nothing if the caller never names it and can reach a call of unknown code, so that its
//! own callers cannot count on it either.

use super::claims::Claims;
use crate::address::OldAddr;
use crate::arch::Carrier;
use crate::arch::check::{Action, Functions, Sweep};

pub fn is_free_at(claims: &Claims, call: OldAddr) -> bool {
    answer(claims, call, Some(Carrier::MOST_CALLS_TO_UNKNOWN))
}

/// Whether the function or fragment around `address` does without it.
pub fn is_unnamed(claims: &Claims, address: OldAddr) -> bool {
    answer(claims, address, None)
}

fn answer(claims: &Claims, address: OldAddr, depth: Option<u8>) -> bool {
    let Some(code) = claims.around(address) else { return false };
    let answers = || claims.spare_answers.lock().expect("nothing panics under this lock");
    if let Some(&known) = answers().get(&(code.start, depth)) {
        return known;
    }
    let bytes = claims.before.elf.bytes(code.clone());
    let calls_unknown = |depth: u8| {
        if bytes.is_some_and(|bytes| claims.checker.calls_unknown_pointer(bytes)) {
            return true;
        }
        let mut sweep = Sweep::default();
        claims.before.sweep(code.clone(), &mut sweep);
        let mut callees = sweep.steps.iter().filter(|step| step.action == Action::Call).map(|step| step.target);
        let mut stubs = claims.before.elf.sections.iter().filter(|section| section.holds_stubs());
        stubs.any(|stubs| callees.clone().any(|callee| stubs.addresses().contains(&callee)))
            || (depth > 0 && callees.any(|callee| answer(claims, callee, Some(depth - 1))))
    };
    let found = match depth {
        None => bytes.is_some_and(|bytes| !claims.checker.names_spare(bytes)),
        Some(depth) => is_unnamed(claims, address) && calls_unknown(depth),
    };
    answers().insert((code.start, depth), found);
    found
}
