//! The binaries of a job, and what is done to all of them at once.

use anyhow::Result;
use object::elf as abi;
use rustc_hash::FxHashSet;

use super::member::{LeftAlone, Member};
use super::options::{Optimize, Subject};
use super::summary::{Culprit, OptimizeSummary};
use crate::dwarf;
use crate::job::draft::{self, Draft, Replace};
use crate::job::profiles::{self, Format, Profile};
use crate::matching::Matching;
use crate::optimize::{Settings, imports_advice};
use crate::profile::Sum;
use crate::program::{FunctionId, Pin, Pins};
use crate::run::{Check, Criteria, Monitor, Staging, Symptom};

/// With less of the executed instructions, a file of a tree has run little more than its start-up code. Laid out for
/// that, it may be slower at its real work.
const LEAST_SHARE_IN_TREE: f64 = 0.001;
/// Installed files also serve other programs.
const LEAST_SHARE_INSTALLED: f64 = 0.005;

/// A function that may be what breaks the command.
#[derive(Clone, Copy)]
pub struct Suspect {
    /// The index of its binary.
    pub member: usize,
    pub function: FunctionId,
}

/// Stages a rewrite of the member with this index, which obeys these pins.
pub type StageOne<'s> = &'s dyn Fn(&Staging, usize, &Pins) -> Result<()>;

pub struct Set<'a> {
    pub job: &'a Optimize,
    pub monitor: &'a Monitor,
    pub members: Vec<Member<'a>>,
    /// The job's, until the check or tuning finds better ones.
    pub settings: Settings,
    /// Whether a binary that does not run or cannot be rewritten is left out.
    pub is_application: bool,
    /// What concerns the whole job.
    pub summary: OptimizeSummary,
    pub saved_profile: Option<Draft<'a>>,
}

impl<'a> Set<'a> {
    pub fn new(job: &'a Optimize, mut members: Vec<Member<'a>>, monitor: &'a Monitor) -> Result<Self> {
        let advising = members.iter().filter(|own| members.len() > 1 && imports_advice(own.program));
        let advising: FxHashSet<_> = advising.map(Member::library_name).collect();
        for member in &mut members {
            let mut needed = member.program.elf.dynamic_names(abi::DT_NEEDED);
            member.has_advice_by_library = needed.any(|name| advising.contains(name));
        }
        let saved_profile = job.save_profile.as_deref().map(|path| Draft::create(path, Replace::Name, monitor));
        let (settings, saved_profile) = (job.settings.clone(), saved_profile.transpose()?);
        let (is_application, summary) = (job.is_for_application(), OptimizeSummary::default());
        Ok(Self { job, monitor, members, settings, is_application, summary, saved_profile })
    }

    /// The members that are not left alone, with their indices.
    pub fn taking_part(&self) -> impl Iterator<Item = (usize, &Member<'a>)> {
        self.members.iter().enumerate().filter(|(_, member)| member.takes_part())
    }

    /// Puts its counts onto each binary. It is enough that the profiles match one.
    pub fn match_profiles(&mut self) -> Result<()> {
        let (job, is_alone) = (self.job, self.members.len() == 1);
        let (mut errors, mut has_matched, mut sum) = (Vec::new(), false, None::<Profile>);
        for member in self.members.iter_mut().filter(|own| own.takes_part() && own.can_move_anything()) {
            // A single binary is told what is wrong with an empty profile.
            if member.profile.is_empty() && !job.assume_hot && (!is_alone || job.profiles.is_empty()) {
                if !job.profiles.is_empty() {
                    let unused = format!("the profile has no counts of {}", member.binary.path.display());
                    member.summary.warnings.push(format!("{unused}; the code is as it was"));
                    errors.push(anyhow::Error::msg(unused));
                }
                member.left_alone = self.is_application.then_some(LeftAlone::NEVER_RAN);
                continue;
            }
            match member.match_profile() {
                Ok(matching) => {
                    member.set_matching(matching);
                    has_matched = true;
                }
                Err(error) => {
                    member.summary.warnings.push(format!("{error:#}; the code is as it was"));
                    member.left_alone = self.is_application.then(|| LeftAlone::refused(&error));
                    errors.push(error);
                }
            }
            let profile = std::mem::take(&mut member.profile);
            if self.saved_profile.is_some() {
                let mut counts = match job.profiles.is_empty() {
                    true => profile,
                    false => profiles::export(&member.matching, member.program, Format::Native)?,
                };
                sum.get_or_insert_default().absorb(&mut counts);
            }
        }
        if !errors.is_empty() && !has_matched && !job.accepts_foreign_profile {
            return Err(errors.remove(0));
        }
        self.weigh_matches()?;
        let Some((draft, mut sum)) = self.saved_profile.as_ref().zip(sum) else { return Ok(()) };
        sum.tidy();
        draft.write(|file| profiles::write(&sum, Format::Native, file))
    }

    fn weigh_matches(&mut self) -> Result<()> {
        let total: f64 = self.members.iter().map(|member| member.executed).sum();
        let part =
            |own: &Member| if self.job.profiles.is_empty() { own.executed / total } else { own.share_of_profile };
        let matched: f64 = self.members.iter().map(|own| part(own) * own.summary.profile_share_matched).sum();
        // The parts of a whole need not add up to exactly 1.
        self.summary.profile_share_matched = if matched > 1.0 - 1e-9 { 1.0 } else { matched.max(0.0) };
        if !self.job.profiles.is_empty() {
            let name = if self.job.subject == Subject::Named { &self.job.binary } else { self.members[0].binary.path };
            self.job.required_match.check(name, self.summary.profile_share_matched)?;
        }
        // Exact counts decide, and not samples, so that the same input gives the same files.
        for member in self.members.iter_mut().filter(|own| self.is_application && own.takes_part()) {
            let elf = member.program.elf;
            let least = match self.job.subject {
                _ if self.job.assume_hot => 0.0,
                Subject::Named if !elf.is_position_independent() || elf.segment(abi::PT_INTERP).is_some() => 0.0,
                Subject::Named => LEAST_SHARE_IN_TREE,
                _ => LEAST_SHARE_INSTALLED,
            };
            member.left_alone = (member.executed < least * total).then(LeftAlone::negligible);
        }
        Ok(())
    }

    /// Writes the drafts for good, which lets the passes free the counts as they go.
    pub fn write_once(&mut self) -> Result<()> {
        self.write(|member| std::mem::take(&mut member.matching))
    }

    pub fn write(&mut self, counts: fn(&mut Member) -> Matching) -> Result<()> {
        for member in self.members.iter_mut().filter(|member| member.takes_part()) {
            let matching = counts(member);
            match member.write(matching, &self.settings) {
                written if !self.is_application => written?,
                Err(error) => member.left_alone = Some(LeftAlone::refused_for(error)?),
                Ok(()) if member.summary.functions_moved == 0 => {
                    member.left_alone = Some(LeftAlone::refused("none of its functions that ran can move"));
                }
                Ok(()) => {}
            }
        }
        Ok(())
    }

    /// Calls `stage` for each member that takes part, with its pins. The others get their originals.
    pub fn stage_each(&self, staging: &Staging, held: &[Suspect], stage: StageOne) -> Result<()> {
        for (index, (member, pins)) in self.members.iter().zip(self.pins_holding(held)).enumerate() {
            if member.takes_part() { stage(staging, index, &pins) } else { staging.put_original(index) }?;
        }
        Ok(())
    }

    /// After a failure of the command: finds the files of an application that it cannot bear in any rewritten form.
    pub fn find_untouchable(
        &self,
        check: &mut Check,
        (symptom, criteria): (Symptom, Criteria),
        suspects: &[Suspect],
        stage: StageOne,
    ) -> Result<Vec<(usize, Symptom)>> {
        if !self.is_application || symptom == Symptom::Output {
            return Ok(Vec::new());
        }
        let (pins, files) = (self.pins_holding(suspects), Vec::from_iter(self.taking_part().map(|(index, _)| index)));
        check.find_untouchable(criteria, &files, &|staging, index| stage(staging, index, &pins[index]))
    }

    /// Returns whether there were any.
    pub fn leave_untouched(&mut self, files: Vec<(usize, Symptom)>) -> bool {
        for &(index, symptom) in &files {
            let reason = format!("the command {symptom} after any rewrite of it, even one that moves no function");
            self.members[index].left_alone = Some(LeftAlone::refused(reason));
        }
        !files.is_empty()
    }

    /// The pins of each binary, with the functions `held` among them.
    fn pins_holding(&self, held: &[Suspect]) -> Vec<Pins> {
        let mut pins: Vec<_> = self.members.iter().map(|member| member.pins.clone()).collect();
        held.iter().for_each(|suspect| pins[suspect.member][suspect.function] = Some(Pin::Skipped));
        pins
    }

    /// Stages a rewrite that is only for running.
    pub fn stage_optimized(&self, staging: &Staging, settings: &Settings, held: &[Suspect]) -> Result<()> {
        self.stage_each(staging, held, &|staging, index, pins| self.stage_one(staging, settings, index, pins))
    }

    pub fn stage_one(&self, staging: &Staging, settings: &Settings, index: usize, pins: &Pins) -> Result<()> {
        let member = &self.members[index];
        let mut output = member.optimize(pins, member.matching.clone(), settings)?.output;
        dwarf::drop_stale_sections(member.program.elf, &mut output);
        staging.write(index, |file| output.write(file))
    }

    pub fn pin_culprits(&mut self, culprits: Vec<(Suspect, Symptom)>) {
        for (Suspect { member, function }, symptom) in culprits {
            let member = &mut self.members[member];
            member.pins[function] = Some(Pin::Skipped);
            member.summary.culprits.push(Culprit::new(member.program.function(function), symptom));
        }
    }

    /// Commits all files, or none.
    pub fn deliver(self) -> Result<OptimizeSummary> {
        let mut drafts = Vec::from_iter(self.saved_profile);
        let mut summaries = self.members.into_iter().map(|own| own.finish(&mut drafts)).collect::<Result<Vec<_>>>()?;
        draft::commit(drafts, self.monitor)?;
        let mut first = summaries.remove(0);
        first.add_whole(self.summary);
        Ok(OptimizeSummary { others: summaries, ..first })
    }
}
