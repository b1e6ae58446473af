//! Compares one instruction that depends on its address with what the original does at its origin.

use super::claims::Claims;
use super::findings::{Flaw, require};
use super::image::Rest;
use super::tally::Tally;
use crate::address::{New, Old, OldAddr};
use crate::arch::check::{Action, Step};
use crate::map::Origin;

/// Returns the state that the next instruction has to stand for, if control can get there.
pub fn compare(claims: &Claims, new: &Step<New>, origin: Origin, tally: &mut Tally) -> Result<Option<Origin>, Flaw> {
    let (before, old) = (&claims.before, claims.before.step(origin.at));
    let is_same_operation = (new.action, new.operation) == (old.action, old.operation);
    match (new.action, old.action) {
        (Action::Jump | Action::JumpThrough, _) => {
            let arrives = (!origin.is_selected() && is_same_transfer(claims, new, &old, origin.call))
                || destination(claims, new) == Some(before.rest_from(origin));
            require(arrives && claims.makes_progress(new.address, origin), Flaw::Target)?;
            return Ok(None);
        }
        // In an inlined callee, a call pushes the return address that was missing, and the callee goes on.
        (Action::Call | Action::CallThrough, _) if origin.call.is_some() => {
            require(destination(claims, new) == Some(before.rest_from(Origin::at(origin.at))), Flaw::Target)?;
            return Ok(Some(before.after_return(origin)));
        }
        (Action::Call | Action::CallThrough, Action::Call | Action::CallThrough) => {
            let callee = || match old.action {
                Action::Call => before.rest_from(Origin::at(old.target)),
                _ => before.rest_through(old.target),
            };
            require(
                is_same_transfer(claims, new, &old, None) || destination(claims, new) == Some(callee()),
                Flaw::Target,
            )?;
        }
        (Action::Branch, Action::Branch) => {
            require(is_same_operation || claims.checker.are_opposite(new, &old), Flaw::Instruction)?;
            let (taken, next) = if is_same_operation { (old.target, old.end) } else { (old.end, old.target) };
            require(claims.matches(new.target, origin.moved_to(taken)), Flaw::Target)?;
            return Ok(Some(origin.moved_to(next)));
        }
        (Action::Return | Action::Leave, _) if is_same_operation && origin.call.is_none() => return Ok(None),
        (Action::System, _) => return Err(Flaw::KnownAddress),
        (Action::Page, _) if is_same_operation => require(new.target == old.target.in_output(), Flaw::Operand)?,
        (Action::Memory, _) if is_same_operation => {
            require(new.target == old.target.in_output(), Flaw::Operand)?;
            require(!claims.is_overwritten(old.target), Flaw::EntersJump)?;
        }
        (Action::Address, _) if is_same_operation => {
            require(new.target == old.target.in_output(), Flaw::Operand)?;
            tally.hold(claims, new.address, old.target, new.target, Flaw::Operand)?;
        }
        _ => return Err(Flaw::Instruction),
    }
    Ok(Some(origin.moved_to(old.end)))
}

/// The usual case, which needs no look at the destination. `call` is that of the state which `old` leads to.
fn is_same_transfer(claims: &Claims, new: &Step<New>, old: &Step<Old>, call: Option<OldAddr>) -> bool {
    new.action == old.action
        && match new.action {
            Action::Call | Action::Jump => claims.origin(new.target) == Some(Origin { at: old.target, call }),
            _ => (new.target, call) == (old.target.in_output(), None),
        }
}

/// Where a call or jump of the optimized file comes to rest, in terms of the original.
fn destination(claims: &Claims, new: &Step<New>) -> Option<Rest<Old>> {
    match new.action {
        Action::Call | Action::Jump => claims.origin(new.target).map(|origin| claims.before.rest_from(origin)),
        _ => Some(claims.before.rest_through(new.target.in_input())),
    }
}
