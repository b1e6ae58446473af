//! Proves that each new instruction does what its origin does.
//!
//! Only the new code is decoded throughout. Between the instructions that depend on their address it has to equal
//! the old code byte for byte, and equal bytes decode alike.

use super::Tally;
use super::claims::{Claims, origin_in};
use super::findings::{Finding, Flaw};
use crate::arch::check::{Action, Step, Sweep};
use crate::elf::address_map::{Part, Span, SpanKind};

pub fn check_part(claims: &Claims, part: &Part, sweep: &mut Sweep, tally: &mut Tally) -> Result<(), Finding> {
    let code = claims.after.elf.bytes(part.code.clone()).ok_or(Flaw::AddressMap.at(part.code.start))?;
    claims.after.checker.sweep(code, code.len(), part.code.start, sweep);
    claims.note_starts(sweep);
    tally.report.instructions += sweep.starts.iter().map(|word| u64::from(word.count_ones())).sum::<u64>();
    let (spans, mut steps) = (&claims.map.spans[part.spans.clone()], &sweep.steps[..]);
    for (index, span) in spans.iter().enumerate() {
        let end = span.new + u64::from(span.len);
        if !sweep.is_start(span.new) || (end != part.code.end && !sweep.is_start(end)) {
            return Err(Flaw::Instruction.at(span.new).of(span.old));
        }
        let inside;
        (inside, steps) = steps.split_at(steps.iter().take_while(|step| step.address < end).count());
        let code = &code[(span.new - part.code.start) as usize..][..span.len as usize];
        SpanCheck { claims, span, code, follower: spans.get(index + 1).map(|next| next.old) }.run(inside, tally)?;
    }
    Ok(())
}

/// Everything between the parts must trap, so that nothing can run there unchecked.
pub fn check_padding(claims: &Claims, trap: u8) -> Result<(), Finding> {
    let (code, parts) = (&claims.new_code, &claims.map.parts);
    let starts = [code.start].into_iter().chain(parts.iter().map(|part| part.code.end));
    for (start, end) in starts.zip(parts.iter().map(|part| part.code.start).chain([code.end])) {
        let bytes = claims.after.elf.bytes(start..end).unwrap_or_default();
        if let Some(offset) = bytes.iter().position(|&byte| byte != trap) {
            return Err(Flaw::Padding.at(start + offset as u64));
        }
    }
    Ok(())
}

/// Compares an instruction that depends on its address with the one that it stands for, leaving out what follows
/// it. Returns the old address that has to follow, if the instruction can go on to the next.
pub fn compare(claims: &Claims, new: &Step, origin: u64, tally: &mut Tally) -> Result<Option<u64>, Flaw> {
    let old = claims.before.step(origin);
    let require = |holds: bool, flaw: Flaw| if holds { Ok(()) } else { Err(flaw) };
    let is_same_operation = (new.action, new.operation) == (old.action, old.operation);
    match (new.action, old.action) {
        (Action::Jump | Action::JumpThrough, _) => {
            let arrives = (old.action == new.action && is_same_transfer(claims, new, &old))
                || rest_after(claims, new) == Some(claims.before.rest_from(origin));
            require(arrives && claims.makes_progress(new.address, origin), Flaw::Target)?;
            return Ok(None);
        }
        (Action::Call | Action::CallThrough, Action::Call | Action::CallThrough) => {
            let old_rest = || match old.action {
                Action::Call => claims.before.rest_from(old.target),
                _ => claims.before.rest_through(old.target),
            };
            let arrives = (old.action == new.action && is_same_transfer(claims, new, &old))
                || rest_after(claims, new) == Some(old_rest());
            require(arrives, Flaw::Target)?;
        }
        (Action::Branch, Action::Branch) => {
            require(is_same_operation || claims.before.checker.are_opposite(new, &old), Flaw::Instruction)?;
            let (taken, next) = if is_same_operation { (old.target, old.end) } else { (old.end, old.target) };
            require(claims.matches(new.target, taken), Flaw::Target)?;
            return Ok(Some(next));
        }
        (Action::Leave, _) if is_same_operation => return Ok(None),
        (Action::Memory, _) if is_same_operation => {
            require(new.target == old.target, Flaw::Operand)?;
            require(
                !claims.tails.contains(new.target) && !claims.tails.contains(new.target.wrapping_add(1)),
                Flaw::EntersJump,
            )?;
        }
        (Action::Address, _) if is_same_operation => {
            tally.hold(claims, new.address, old.target, new.target, Flaw::Operand)?
        }
        _ => return Err(Flaw::Instruction),
    }
    Ok(Some(old.end))
}

/// The usual case, which needs no look at the destination.
fn is_same_transfer(claims: &Claims, new: &Step, old: &Step) -> bool {
    match new.action {
        Action::Call | Action::Jump => claims.origin(new.target) == Some(old.target),
        _ => new.target == old.target,
    }
}

/// Where a call or jump of the optimized file comes to rest, in terms of the original.
fn rest_after(claims: &Claims, new: &Step) -> Option<super::image::Rest> {
    match new.action {
        Action::Call | Action::Jump => claims.origin(new.target).map(|origin| claims.before.rest_from(origin)),
        _ => Some(claims.before.rest_through(new.target)),
    }
}

struct SpanCheck<'c> {
    claims: &'c Claims<'c>,
    span: &'c Span,
    code: &'c [u8],
    /// The origin of the instruction after the span, unless the part ends there.
    follower: Option<u64>,
}

impl SpanCheck<'_> {
    fn end(&self) -> u64 {
        self.span.new + u64::from(self.span.len)
    }

    fn finding(&self, flaw: Flaw, address: u64) -> Finding {
        flaw.at(address).of(origin_in(self.span, address))
    }

    fn run(&self, steps: &[Step], tally: &mut Tally) -> Result<(), Finding> {
        let mut address = self.span.new;
        for step in steps {
            self.check_plain(address, step.address)?;
            let next = compare(self.claims, step, origin_in(self.span, step.address), tally);
            let checked = next.and_then(|next| next.map_or(Ok(()), |old| self.check_next(step.end, old)));
            checked.map_err(|flaw| self.finding(flaw, step.address))?;
            address = step.end;
        }
        self.check_plain(address, self.end())
    }

    /// Checks instructions that do not depend on their address: they are copies, or they do nothing.
    fn check_plain(&self, start: u64, end: u64) -> Result<(), Finding> {
        if start == end {
            return Ok(());
        }
        let origin = origin_in(self.span, start);
        let next = if self.span.kind == SpanKind::Copy {
            let (new, old) = (&self.code[(start - self.span.new) as usize..], self.claims.before.bytes_from(origin));
            let new = &new[..(end - start) as usize];
            if !old.starts_with(new) {
                let same = new.iter().zip(old).take_while(|(new, old)| new == old).count();
                return Err(self.finding(Flaw::Instruction, start + same as u64));
            }
            origin + (end - start)
        } else {
            let mut address = start;
            while address < end {
                let step = self.claims.after.step(address);
                if !matches!(step.action, Action::Nop | Action::Marker) {
                    return Err(self.finding(Flaw::Instruction, address));
                }
                address = step.end;
            }
            origin
        };
        self.check_next(end, next).map_err(|flaw| self.finding(flaw, start))
    }

    /// Checks that running on to `address` is like going to `old`.
    fn check_next(&self, address: u64, old: u64) -> Result<(), Flaw> {
        let origin =
            if address < self.end() { origin_in(self.span, address) } else { self.follower.ok_or(Flaw::FallsOut)? };
        if self.claims.are_alike(origin, old) { Ok(()) } else { Err(Flaw::Target) }
    }
}
