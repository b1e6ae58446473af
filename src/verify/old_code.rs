//! Proves the changes to old code, and that nothing uses the bytes that a jump has overwritten.
//!
//! Decoding all old code would take longer than the rest of the verification. A scan of the raw bytes finds
//! everything that might name an overwritten byte, and only the functions with such a sighting, or with a change,
//! are decoded, from their start up to the place in question.

use std::ops::Range;

use super::Tally;
use super::changes::Changes;
use super::claims::Claims;
use super::findings::{Finding, Flaw};
use super::frames::Frames;
use super::image::State;
use super::steps::compare;
use super::wrappers::Wrappers;
use crate::arch::check::{Action, Sighting, Sightings, Step, Sweep, Watched};

pub struct OldCode<'c> {
    pub claims: &'c Claims<'c>,
    pub frames: &'c Frames<'c>,
    /// The sections with code, by address.
    pub sections: Vec<Range<u64>>,
    pub wrappers: &'c Wrappers<'c>,
    /// The old addresses whose content has made way for program headers.
    pub lost: Vec<Range<u64>>,
    /// Those, and the bytes that jumps have overwritten.
    pub watched: Watched,
}

impl OldCode<'_> {
    pub fn contains(&self, address: u64) -> bool {
        self.section_at(address).is_some()
    }

    pub fn is_lost(&self, address: u64) -> bool {
        self.lost.last().is_some_and(|last| address < last.end) && self.lost.iter().any(|lost| lost.contains(&address))
    }

    fn section_at(&self, address: u64) -> Option<&Range<u64>> {
        let later = &self.sections[self.sections.partition_point(|section| section.end <= address)..];
        later.first().filter(|section| section.start <= address)
    }

    /// Cuts the code into pieces of about `size` bytes, between functions.
    pub fn slices(&self, size: u64) -> Vec<Range<u64>> {
        let mut slices = Vec::new();
        for section in &self.sections {
            let mut start = section.start;
            while start < section.end {
                let next = self.frames.starting_from(start + size).first();
                let end = next.map_or(section.end, |record| record.start.min(section.end));
                slices.push(start..end);
                start = end;
            }
        }
        slices
    }

    /// The nearest address at or before `address` where an instruction is known to start: the start of its
    /// function, or else of the gap between functions.
    pub fn anchor(&self, address: u64) -> u64 {
        let known = self.frames.last_from(address).map_or(0, |record| match record.end() {
            end if end <= address => end,
            _ => record.start,
        });
        self.section_at(address).map_or(address, |section| known.max(section.start))
    }

    fn sweep_through(&self, address: u64, sweep: &mut Sweep) {
        let (before, anchor) = (&self.claims.before, self.anchor(address));
        before.checker.sweep(before.bytes_from(anchor), (address + 1 - anchor) as usize, anchor, sweep);
    }

    pub fn is_instruction_start(&self, address: u64) -> bool {
        let mut sweep = Sweep::default();
        self.sweep_through(address, &mut sweep);
        sweep.is_start(address)
    }

    /// The instruction that forms the address, if the sighted bytes are one.
    pub fn confirm(&self, sighting: &Sighting) -> Option<Step> {
        let mut sweep = Sweep::default();
        self.sweep_through(sighting.at, &mut sweep);
        step_over(&sweep, sighting.at)
            .copied()
            .filter(|step| (step.action, step.target) == (Action::Address, sighting.target))
    }

    /// Checks one of the [`OldCode::slices`].
    pub fn check(&self, slice: Range<u64>, sweep: &mut Sweep, tally: &mut Tally) {
        let claims = self.claims;
        let (Some(old), Some(new)) = (claims.before.elf.bytes(slice.clone()), claims.after.elf.bytes(slice.clone()))
        else {
            return tally.findings.push(Flaw::Segment.at(slice.start));
        };
        let mut changes = Changes::between(old, new, slice.start);
        let mut sightings = Sightings::default();
        claims.before.checker.sight(old, slice.start, &self.watched, &mut sightings);

        let mut questions = Vec::new();
        for tail in claims.tails.touching(slice.clone()) {
            let jump = tail.start - 1;
            changes.explain(jump..tail.end);
            tally.report.jumps += 1;
            tally.findings.extend(self.check_jump(jump..tail.end).err());
            if self.anchor(jump) != jump {
                questions.push((jump, Question::StartsInstruction));
            }
        }
        questions.extend(changes.unexplained().map(|address| (address, Question::IsRedirect)));
        let into_tails = sightings.addresses.iter().filter(|sighting| self.watched.contains(sighting.target));
        questions.extend(into_tails.chain(&sightings.intrusions).map(|sighting| (sighting.at, Question::Intrudes)));
        questions.sort_unstable();
        let mut rest = &questions[..];
        while let Some(&(last, _)) = rest.last() {
            let (anchor, here);
            anchor = self.anchor(last);
            (rest, here) = rest.split_at(rest.partition_point(|question| question.0 < anchor));
            self.sweep_through(last, sweep);
            self.answer(here, sweep, tally);
        }
        // The addresses of strings, the great majority, are seldom aligned like a jump table.
        let matters = |sighting: &Sighting| sighting.target.is_multiple_of(4) || self.contains(sighting.target);
        tally.pages.extend(sightings.pages.iter().map(|sighting| sighting.target));
        tally.pages.sort_unstable();
        tally.pages.dedup();
        tally.formed.extend(sightings.addresses.into_iter().filter(matters));
    }

    fn check_jump(&self, Range { start: address, end }: Range<u64>) -> Result<(), Finding> {
        let (claims, veneer) = (self.claims, self.claims.after.veneer(address));
        let jump = veneer.unwrap_or_else(|| claims.after.step(address));
        let origin = || if veneer.is_some() { claims.origin_behind(&jump) } else { claims.origin(jump.target) };
        let is_sound = (jump.action, jump.end) == (Action::Jump, end)
            && origin().is_some_and(|origin| claims.are_alike(origin, State::at(address)))
            && claims.makes_progress(address, State::at(address));
        let flaw = if !is_sound {
            Flaw::Redirect
        } else if claims.before.has_marker(address) {
            Flaw::Hardening
        } else if self.frames.starting_from(address + 1).first().is_some_and(|next| next.start < jump.end) {
            Flaw::EntersJump
        } else {
            return Ok(());
        };
        Err(flaw.at(address).of(address))
    }

    fn answer(&self, questions: &[(u64, Question)], sweep: &Sweep, tally: &mut Tally) {
        let mut judged_until = 0;
        for &(address, question) in questions {
            let step = step_over(sweep, address);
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
                    judged_until = step.map_or(u64::MAX, |step| step.end);
                    let outcome = step.map_or(Err(Flaw::ChangedByte), |step| self.check_operand(step, tally));
                    outcome.map_err(|flaw| flaw.at(address).of(address))
                }
                _ => Ok(()),
            };
            tally.findings.extend(outcome.err());
        }
    }

    fn intrudes(&self, step: &Step) -> bool {
        let is_read = matches!(step.action, Action::Memory | Action::CallThrough | Action::JumpThrough);
        let hits =
            if is_read { self.claims.is_overwritten(step.target) } else { self.claims.tails.contains(step.target) };
        hits && !self.claims.is_overwritten(step.address)
    }

    /// Checks an instruction that stays where it is and names another address.
    fn check_operand(&self, old: &Step, tally: &mut Tally) -> Result<(), Flaw> {
        // What is left of an instruction that a jump has damaged never runs.
        if self.claims.is_overwritten(old.address) {
            return Err(Flaw::ChangedByte);
        }
        let new = self.claims.after.step(old.address);
        if let Some(outcome) = self.wrappers.check_diversion(old, &new) {
            return outcome;
        }
        if (new.action, new.operation, new.end) != (old.action, old.operation, old.end) {
            return Err(Flaw::ChangedByte);
        }
        tally.report.operands += 1;
        compare(self.claims, &new, State::at(old.address), tally).map(drop)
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

fn step_over(sweep: &Sweep, address: u64) -> Option<&Step> {
    sweep.steps.get(sweep.steps.partition_point(|step| step.end <= address)).filter(|step| step.address <= address)
}
