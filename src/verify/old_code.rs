//! Proves the changes to old code, and that nothing uses the bytes that a jump has overwritten.
//!
//! Decoding all old code would take longer than the rest of the verification. A scan of the raw bytes finds
//! everything that might name an overwritten byte, and only the functions with such a candidate, or with a change,
//! are decoded, from their start up to the place in question.

use std::ops::Range;

use super::changes::Changes;
use super::claims::Claims;
use super::findings::{Finding, Flaw};
use super::front;
use super::layout::SectionPairs;
use super::steps::compare;
use super::tally::Tally;
use super::wrappers::Wrappers;
use crate::address::{Old, OldAddr, RangeMap};
use crate::arch::check::{Action, Candidate, Candidates, Step, Sweep, WatchList};
use crate::map::Origin;

pub struct OldCode<'c> {
    pub claims: &'c Claims<'c>,
    /// The sections with code.
    pub sections: RangeMap<Range<OldAddr>>,
    wrappers: &'c Wrappers<'c>,
    /// The old addresses whose content has made way for program headers.
    lost: Vec<Range<OldAddr>>,
    /// Those, and the bytes that jumps have overwritten.
    watched: WatchList,
}

impl<'c> OldCode<'c> {
    pub fn new(claims: &'c Claims<'c>, layout: &SectionPairs, wrappers: &'c Wrappers<'c>) -> Self {
        let sections = layout.pairs.iter().filter(|pair| pair.old.is_code()).map(|pair| pair.old.addresses()).collect();
        let lost = front::lost(layout);
        let watched = WatchList::new(RangeMap::new([&lost[..], &claims.tails.ranges].concat()));
        Self { claims, sections, wrappers, lost, watched }
    }

    pub fn contains(&self, address: OldAddr) -> bool {
        self.sections.at(address).is_some()
    }

    pub fn is_lost(&self, address: OldAddr) -> bool {
        self.lost.last().is_some_and(|last| address < last.end) && self.lost.iter().any(|lost| lost.contains(&address))
    }

    /// Cuts the code into pieces of about `size` bytes, between functions.
    pub fn slices(&self, size: u64) -> Vec<Range<OldAddr>> {
        let mut slices = Vec::new();
        for section in self.sections.iter() {
            let mut start = section.start;
            while start < section.end {
                let next = self.claims.bounds.from(start + size).first();
                let end = next.map_or(section.end, |code| code.start.min(section.end));
                slices.push(start..end);
                start = end;
            }
        }
        slices
    }

    /// The nearest address at or before `address` where an instruction is known to start: the start of its
    /// function, or else of the gap between functions.
    pub fn anchor(&self, address: OldAddr) -> OldAddr {
        let known = self.claims.stretch_around(address).start;
        self.sections.at(address).map_or(address, |section| known.max(section.start))
    }

    /// The instructions from the anchor of `address` up to the one that covers it.
    fn sweep_through(&self, address: OldAddr) -> Sweep<Old> {
        let mut sweep = Sweep::default();
        self.claims.before.sweep(self.anchor(address)..address + 1, &mut sweep);
        sweep
    }

    pub fn is_instruction_start(&self, address: OldAddr) -> bool {
        self.sweep_through(address).is_start(address)
    }

    /// The instruction that forms the address, if the candidate's bytes are one.
    pub fn confirm(&self, candidate: &Candidate) -> Option<Step<Old>> {
        let step = self.sweep_through(candidate.at).steps.at(candidate.at).copied();
        step.filter(|step| (step.action, step.target) == (Action::Address, candidate.target))
    }

    /// Checks one of the [`OldCode::slices`].
    pub fn check(&self, slice: Range<OldAddr>, tally: &mut Tally) {
        let claims = self.claims;
        let (Some(old), Some(new)) = (
            claims.before.elf.bytes(slice.clone()),
            claims.after.elf.bytes(slice.start.in_output()..slice.end.in_output()),
        ) else {
            return tally.findings.push(Flaw::Segment.at(slice.start));
        };
        let mut changes = Changes::between(old, new, slice.start);
        let mut candidates = Candidates::default();
        claims.checker.find_candidates(old, slice.start, &self.watched, &mut candidates);

        let mut questions = Vec::new();
        for tail in claims.tails.ranges.touching(&slice) {
            let jump = tail.start - 1;
            changes.explain(jump..tail.end);
            tally.report.jumps += 1;
            tally.findings.extend(self.check_jump(jump..tail.end).err());
            if self.anchor(jump) != jump {
                questions.push((jump, Question::StartsInstruction));
            }
        }
        questions.extend(changes.unexplained().map(|address| (address, Question::IsRedirect)));
        let into_tails = candidates.addresses.iter().filter(|candidate| self.watched.contains(candidate.target));
        questions.extend(into_tails.chain(&candidates.intrusions).map(|candidate| (candidate.at, Question::Intrudes)));
        questions.sort_unstable();
        let (questions, mut end, mut sweep) = (RangeMap::new(questions), OldAddr::MAX, Sweep::default());
        while let Some(&(last, _)) = questions.split(end).0.last() {
            end = self.anchor(last);
            claims.before.sweep(end..last + 1, &mut sweep);
            self.answer(questions.within(&(end..last + 1)), &sweep, tally);
        }
        // The addresses of strings, the great majority, are seldom aligned like a jump table.
        let matters = |candidate: &Candidate| candidate.target.is_aligned(4) || self.contains(candidate.target);
        tally.pages.extend(candidates.pages);
        tally.pages.sort_unstable_by_key(|page| page.start);
        tally.pages.dedup();
        tally.formed.extend(candidates.addresses.into_iter().filter(matters));
    }

    fn check_jump(&self, Range { start: address, end }: Range<OldAddr>) -> Result<(), Finding> {
        let (claims, new) = (self.claims, address.in_output());
        let veneer = claims.after.veneer(new);
        let jump = veneer.unwrap_or_else(|| claims.after.step(new));
        let origin = || if veneer.is_some() { claims.origin_behind(&jump) } else { claims.origin(jump.target) };
        let is_sound = (jump.action, jump.end) == (Action::Jump, end.in_output())
            && origin().is_some_and(|origin| claims.are_alike(origin, Origin::at(address)))
            && claims.makes_progress(new, Origin::at(address));
        let flaw = if !is_sound {
            Flaw::Redirect
        } else if claims.has_marker(address) {
            Flaw::Hardening
        } else if claims.bounds.from(address + 1).first().is_some_and(|next| next.start < end) {
            Flaw::EntersJump
        } else {
            return Ok(());
        };
        Err(flaw.at(address).of(address))
    }

    fn answer(&self, questions: &[(OldAddr, Question)], sweep: &Sweep<Old>, tally: &mut Tally) {
        let mut judged_until = OldAddr::ZERO;
        for &(address, question) in questions {
            let step = sweep.steps.at(address);
            let outcome = match (question, step) {
                (Question::StartsInstruction, _) if !sweep.is_start(address) => {
                    Err(Flaw::Redirect.at(address).of(address))
                }
                (Question::Intrudes, Some(step)) if self.intrudes(step) => {
                    Err(Flaw::EntersJump.at(step.address).of(step.target))
                }
                (Question::Intrudes, Some(step))
                    if self.is_lost(step.target) && matches!(step.action, Action::Address | Action::Memory) =>
                {
                    Err(Flaw::OldImage.at(step.address))
                }
                (Question::IsRedirect, _) if address >= judged_until => {
                    judged_until = step.map_or(OldAddr::MAX, |step| step.end);
                    let outcome = step.map_or(Err(Flaw::ChangedByte), |step| self.check_operand(step, tally));
                    outcome.map_err(|flaw| flaw.at(address).of(address))
                }
                _ => Ok(()),
            };
            tally.findings.extend(outcome.err());
        }
    }

    fn intrudes(&self, step: &Step<Old>) -> bool {
        let is_read = matches!(step.action, Action::Memory | Action::CallThrough | Action::JumpThrough);
        let hits =
            if is_read { self.claims.is_overwritten(step.target) } else { self.claims.tails.contains(step.target) };
        hits && !self.claims.is_overwritten(step.address)
    }

    /// Checks an instruction that stays where it is and names another address.
    fn check_operand(&self, old: &Step<Old>, tally: &mut Tally) -> Result<(), Flaw> {
        // What is left of an instruction that a jump has damaged never runs.
        if self.claims.is_overwritten(old.address) {
            return Err(Flaw::ChangedByte);
        }
        let new = self.claims.after.step(old.address.in_output());
        if let Some(outcome) = self.wrappers.check_diversion(old, &new) {
            return outcome;
        }
        if (new.action, new.operation, new.end) != (old.action, old.operation, old.end.in_output()) {
            return Err(Flaw::ChangedByte);
        }
        tally.report.operands += 1;
        compare(self.claims, &new, Origin::at(old.address), tally).map(drop)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Question {
    /// Does an instruction start here?
    StartsInstruction,
    /// Is this changed byte part of an operand that names an equivalent place?
    IsRedirect,
    /// Is this byte part of an instruction that uses overwritten bytes?
    Intrudes,
}
