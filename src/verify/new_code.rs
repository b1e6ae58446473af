//! Proves that each new instruction does what its origin does.
//!
//! Only the new code is decoded throughout. Between the instructions that depend on their address it has to equal
//! the old code byte for byte, and equal bytes decode alike.

use std::ops::Range;

use super::claims::Claims;
use super::findings::{Finding, Flaw, require};
use super::image::Rest;
use super::tally::Tally;
use super::{guards, sealed, spare, steps};
use crate::address::{AddrRange, New, NewAddr, OldAddr, RangeMap};
use crate::arch::Carrier;
use crate::arch::check::{Action, Functions, Indirect, Recoding, SelectionCode, SelectionSource, Step, Sweep};
use crate::map::{Origin, Part, Span, SpanKind};

/// Many added spans are jumps that are shorter than this.
const SHORTEST_SELECTION: u32 = 3;
/// More than the ways through the tests in front of any switch.
const MOST_TESTS: usize = 1000;

/// Checks parts one after another, and keeps its memory from one to the next.
#[derive(Default)]
pub struct NewCode {
    pub sweep: Sweep<New>,
    /// In the last part: from each of these addresses on, the stack is lower than the original's by so many bytes.
    pub depths: RangeMap<(NewAddr, u32)>,
}

impl NewCode {
    pub fn check_part(&mut self, claims: &Claims, part: &Part, tally: &mut Tally) -> Result<(), Finding> {
        let code = claims.after.elf.bytes(part.code.clone()).ok_or(Flaw::AddressMap.at(part.code.start))?;
        claims.after.decoder.sweep(code, part.code.clone(), &mut self.sweep);
        tally.report.instructions += self.sweep.starts.iter().map(|word| u64::from(word.count_ones())).sum::<u64>();
        self.depths.clear();
        let outcome = self.check_spans(claims, part, code, tally);
        claims.note_starts(&self.sweep);
        outcome
    }

    fn check_spans(&mut self, claims: &Claims, part: &Part, code: &[u8], tally: &mut Tally) -> Result<(), Finding> {
        let (mut spans, mut first_step) = (claims.map.spans_of(part), 0);
        while let Some(span) = spans.first() {
            let (origin, guard) = (claims.origin_in(span, span.new), guards::find(claims, spans));
            let recoding = (span.kind == SpanKind::Recoded && origin.call.is_none())
                .then(|| claims.checker.recoding(claims.before.elf, origin.at, claims.after.elf, span.new))
                .flatten();
            let selection = (span.kind == SpanKind::Added
                && span.len >= SHORTEST_SELECTION
                && guard.is_none()
                && !origin.is_selected())
            .then(|| claims.checker.selection(claims.after.bytes_from(span.new), span.new))
            .flatten();
            // These sequences are proven as a whole, so nothing may enter them in the middle.
            let sequence_end = guard
                .map(|guard| guard.end)
                .or(recoding.as_ref().map(|recoding| recoding.end))
                .or(selection.map(|selection| selection.end));
            let end = sequence_end.unwrap_or(span.end());
            spans = &spans[1 + spans[1..].iter().take_while(|span| span.new < end).count()..];
            let ends_well =
                spans.first().map_or(end == part.code.end, |next| next.new == end && self.sweep.is_start(end));
            let located = |flaw: Flaw| flaw.at(span.new).of(origin.at);
            require(ends_well, Flaw::Instruction).map_err(located)?;
            (span.new + 1..sequence_end.unwrap_or(span.new))
                .every(1)
                .for_each(|address| self.sweep.unmark_start(address));

            let steps = &self.sweep.steps[first_step..];
            let steps = &steps[..steps.iter().take_while(|step| step.address < end).count()];
            first_step += steps.len();
            let code = &code[(span.new - part.code.start) as usize..(end - part.code.start) as usize];
            let follower = spans.first().map(|next| claims.origin_in(next, next.new));
            let check = SpanCheck { claims, span, code, origin, follower };
            if let Some(guard) = guard {
                tally.report.guards += 1;
                guards::check(claims, &guard, origin).map_err(located)?;
            } else if let Some(selection) = selection {
                check.check_selection(selection).map_err(located)?;
            } else if let Some(recoding) = recoding {
                check.check_recoding(&recoding, tally).map_err(located)?;
                recoding.depths.into_iter().for_each(|depth| self.depths.push(depth));
            } else {
                check.run(steps, tally)?;
            }
        }
        Ok(())
    }
}

/// Between the parts there may be veneers and the added routines. All else must trap, so that nothing can run
/// there unchecked.
pub fn check_padding(claims: &Claims, routines: &[Range<NewAddr>]) -> Result<(), Finding> {
    let (code, parts) = (&claims.new_code, &claims.map.parts);
    let starts = [code.start].into_iter().chain(parts.iter().map(|part| part.code.end));
    for (mut start, end) in starts.zip(parts.iter().map(|part| part.code.start).chain([code.end])) {
        let first_other = |start: NewAddr| {
            let offset = claims.after.elf.bytes(start..end)?.iter().position(|&byte| byte != claims.abi.trap)?;
            let align = u64::from(claims.abi.instruction_align);
            Some((start + offset as u64).align_down(align))
        };
        while let Some(address) = first_other(start) {
            let known = routines.iter().find(|routine| routine.start == address).map(|routine| routine.end);
            let known = known.or_else(|| Some(claims.after.veneer(address)?.end));
            start = known.filter(|&known| start < known && known <= end).ok_or(Flaw::Padding.at(address))?;
        }
    }
    Ok(())
}

struct SpanCheck<'c> {
    claims: &'c Claims<'c>,
    span: &'c Span,
    code: &'c [u8],
    /// Of the first instruction.
    origin: Origin,
    /// The origin of the instruction after the span, unless the part ends there.
    follower: Option<Origin>,
}

impl SpanCheck<'_> {
    fn end(&self) -> NewAddr {
        self.span.new + self.code.len() as u64
    }

    fn bytes(&self, addresses: Range<NewAddr>) -> &[u8] {
        &self.code[(addresses.start - self.span.new) as usize..(addresses.end - self.span.new) as usize]
    }

    fn origin_of(&self, address: NewAddr) -> Origin {
        let offset = if self.span.kind == SpanKind::Copy { address - self.span.new } else { 0 };
        self.origin.after(offset)
    }

    fn finding(&self, flaw: Flaw, address: NewAddr) -> Finding {
        flaw.at(address).of(self.origin_of(address).at)
    }

    fn run(&self, steps: &[Step<New>], tally: &mut Tally) -> Result<(), Finding> {
        let may_follow_selection =
            self.span.kind == SpanKind::Added && steps.iter().all(|step| step.action == Action::Jump);
        require(!self.origin.is_selected() || may_follow_selection, Flaw::Instruction)
            .map_err(|flaw| self.finding(flaw, self.span.new))?;
        if self.origin.call.is_some() && self.span.kind == SpanKind::Copy {
            tally.report.inlined_bytes += self.code.len() as u64;
            self.check_inlined().map_err(|flaw| self.finding(flaw, self.span.new))?;
        }
        let mut address = self.span.new;
        for step in steps {
            self.check_plain(address..step.address)?;
            // Only in a copy does each instruction have an origin of its own.
            let is_alone = (step.address, step.end) == (self.span.new, self.end());
            let is_transfer = matches!(
                step.action,
                Action::Call | Action::CallThrough | Action::Jump | Action::JumpThrough | Action::Branch
            );
            let checked = require(self.span.kind == SpanKind::Copy || (is_alone && is_transfer), Flaw::Instruction)
                .and_then(|()| steps::compare(self.claims, step, self.origin_of(step.address), tally))
                .and_then(|next| next.map_or(Ok(()), |old| self.check_next(step.end, old)));
            checked.map_err(|flaw| self.finding(flaw, step.address))?;
            address = step.end;
        }
        self.check_plain(address..self.end())
    }

    /// Code can do without its return address if it leaves the stack alone. It unwinds as its call does, so it must
    /// also keep the caller's registers and have no handlers of its own.
    fn check_inlined(&self) -> Result<(), Flaw> {
        require(self.claims.checker.is_frameless(self.code), Flaw::Inlining)?;
        let record = self.claims.old_frames.records.at(self.origin.at);
        require(record.is_none_or(|record| !self.claims.old_frames.has_handlers(record)), Flaw::Inlining)
    }

    /// Checks instructions that do not depend on their address.
    #[inline]
    fn check_plain(&self, addresses: Range<NewAddr>) -> Result<(), Finding> {
        if addresses.is_empty() {
            return Ok(());
        }
        let (Range { start, end }, origin) = (addresses.clone(), self.origin_of(addresses.start));
        let next = if self.span.kind == SpanKind::Copy {
            let (new, old) = (self.bytes(addresses), self.claims.before.bytes_from(origin.at));
            if !old.starts_with(new) {
                let same = new.iter().zip(old).take_while(|(new, old)| new == old).count();
                return Err(self.finding(Flaw::Instruction, start + same as u64));
            }
            origin.after(end - start)
        } else if self.is_call_for_jump() || (origin.is_selected() && self.is_call_of_selection()) {
            let is_checked = self.claims.checker.may_check_added_calls(self.claims.before.elf);
            require(!is_checked, Flaw::Hardening).map_err(|flaw| self.finding(flaw, start))?;
            self.claims.before.after_return(origin)
        } else {
            let step = |address: NewAddr| (address < end).then(|| self.claims.after.step(address));
            let mut steps = std::iter::successors(step(start), |previous| step(previous.end));
            if let Some(step) = steps.find(|step| !matches!(step.action, Action::Nop | Action::Marker)) {
                return Err(self.finding(Flaw::Instruction, step.address));
            }
            origin
        };
        self.check_next(end, next).map_err(|flaw| self.finding(flaw, start))
    }

    fn is_call_of_selection(&self) -> bool {
        self.claims.checker.call_of_selection(self.code).is_some_and(|(_, len)| len == self.code.len())
    }

    /// Whether the span is one indirect call, where the inlined callee jumps through the same operand.
    fn is_call_for_jump(&self) -> bool {
        let both = || {
            self.claims.after.decoder.indirect(self.code, self.span.new).zip(self.claims.indirect_at(self.origin.at))
        };
        self.origin.call.is_some()
            && both().is_some_and(|(new, old)| {
                (new.is_call, new.len, new.operand, new.needs_marker)
                    == (true, self.code.len(), old.operand, old.needs_marker)
                    && self.is_frameless_jump(self.origin.at, &old)
            })
    }

    fn is_frameless_jump(&self, at: OldAddr, transfer: &Indirect) -> bool {
        !transfer.is_call && self.claims.checker.is_frameless(&self.claims.before.bytes_from(at)[..transfer.len])
    }

    fn check_selection(&self, SelectionCode { source, carrier, end }: SelectionCode) -> Result<(), Flaw> {
        let (claims, Origin { at, call }) = (self.claims, self.origin);
        let Rest::At(shared) = claims.after.rest_from(Origin::at(end)) else { return Err(Flaw::Target) };
        let called = claims.checker.call_of_selection(claims.after.bytes_from(shared.at));
        require(called.is_some_and(|called| called.0 == carrier), Flaw::Instruction)?;
        if carrier == Carrier::Spare {
            let is_entry = claims.around(at).is_some_and(|code| code.start == at);
            let is_free = spare::is_free_at(claims, self.origin.outer()) && (is_entry || spare::is_unnamed(claims, at));
            require(is_free, Flaw::Instruction)?;
        }
        match source {
            SelectionSource::Absolute(_) if claims.before.elf.is_position_independent() => return Err(Flaw::Operand),
            SelectionSource::Absolute(target) | SelectionSource::Relative(target) => {
                require(call.is_some() && claims.matches(target, Origin::at(at)), Flaw::Target)?;
            }
            SelectionSource::Operand(operand) => {
                let old = claims.indirect_at(at).ok_or(Flaw::Instruction)?;
                let is_for_call = if call.is_some() { self.is_frameless_jump(at, &old) } else { old.is_call };
                require(old.operand == operand && is_for_call, Flaw::Instruction)?;
                require(!claims.checker.may_check_landings(claims.before.elf), Flaw::Hardening)?;
            }
        }
        self.check_next(self.end(), Origin::selected(self.origin.outer()))
    }

    fn check_recoding(&self, recoding: &Recoding, tally: &mut Tally) -> Result<(), Flaw> {
        for &(old, new) in &recoding.destinations {
            self.claims.check_landing(new, old, Flaw::TableEntry)?;
        }
        if let Some((old, new)) = recoding.formed {
            require(old.in_output() == new, Flaw::Operand)?;
            tally.hold(self.claims, self.span.new, old, new, Flaw::Operand)?;
        }
        let is_constant =
            |entry| sealed::is_read_only(self.claims.before.elf, entry) && self.claims.relocation_at(entry).is_none();
        require(recoding.entry.is_none_or(is_constant), Flaw::TableEntry)?;
        require(!recoding.is_test || self.tests_end(), Flaw::Target)?;
        require(!recoding.read.is_some_and(|address| self.claims.is_overwritten(address)), Flaw::EntersJump)?;
        recoding.next.map_or(Ok(()), |old| self.check_next(self.end(), Origin::at(old)))
    }

    /// Tests that lead back to their own origin match it step by step, but have to get to the lookup in the end.
    fn tests_end(&self) -> bool {
        let (claims, old, mut pending) = (self.claims, self.origin.at, vec![self.span.new]);
        for _ in 0..MOST_TESTS {
            let Some(address) = pending.pop() else { return true };
            let Rest::At(Origin { at, call: None }) = claims.after.rest_from(Origin::at(address)) else { continue };
            let Some(test) = claims.checker.recoding(claims.before.elf, old, claims.after.elf, at) else { continue };
            let ways = test.destinations.into_iter().chain(test.next.map(|next| (next, test.end)));
            pending.extend(ways.filter(|way| way.0 == old).map(|way| way.1));
        }
        false
    }

    /// Checks that running on to `address` is like being in the state `old`.
    #[inline]
    fn check_next(&self, address: NewAddr, old: Origin) -> Result<(), Flaw> {
        let origin =
            if address < self.end() { self.origin_of(address) } else { self.follower.ok_or(Flaw::FallsOut)? };
        require(self.claims.are_alike(origin, old), Flaw::Target)
    }
}
