//! The binaries of a job, and what is done to all of them at once.

use anyhow::Result;

use super::member::Member;
use super::options::Optimize;
use super::summary::{Culprit, OptimizeSummary};
use crate::dwarf;
use crate::job::draft::{self, Draft, Replace};
use crate::job::profiles::{self, Format, Profile};
use crate::optimize::Settings;
use crate::profile::Sum;
use crate::program::{FunctionId, Pin, Pins};
use crate::run::{Monitor, Staging, Symptom};

/// A function that may be what breaks the command.
#[derive(Clone, Copy)]
pub struct Suspect {
    /// The index of its binary.
    pub member: usize,
    pub function: FunctionId,
}

pub struct Set<'a> {
    pub job: &'a Optimize,
    pub monitor: &'a Monitor,
    pub members: Vec<Member<'a>>,
    /// The job's, until the check or tuning finds better ones.
    pub settings: Settings,
    saved_profile: Option<Draft<'a>>,
}

impl<'a> Set<'a> {
    pub fn new(job: &'a Optimize, members: Vec<Member<'a>>, monitor: &'a Monitor) -> Result<Self> {
        let saved_profile = job.save_profile.as_deref().map(|path| Draft::create(path, Replace::Name, monitor));
        Ok(Self { job, monitor, members, settings: job.settings.clone(), saved_profile: saved_profile.transpose()? })
    }

    /// That of the first binary, which also says what concerns the whole job.
    pub fn summary(&mut self) -> &mut OptimizeSummary {
        &mut self.members[0].summary
    }

    /// Puts its counts onto each binary. It is enough that the profiles match one.
    pub fn match_profiles(&mut self) -> Result<()> {
        let (job, mut errors, mut has_matched) = (self.job, Vec::new(), false);
        let has_counts = |member: &Member| !job.profiles.is_empty() || !member.profile.is_empty();
        let mut sum = None::<Profile>;
        for member in self.members.iter_mut().filter(|own| job.assume_hot || has_counts(own) && own.can_move_anything())
        {
            match member.match_profile() {
                Ok(matching) => {
                    member.set_matching(matching);
                    has_matched = true;
                }
                Err(error) => {
                    member.summary.warnings.push(format!("{error:#}; the code is as it was"));
                    errors.push(error);
                }
            }
            if self.saved_profile.is_some() {
                let mut counts = match job.profiles.is_empty() {
                    true => member.profile.as_ref().clone(),
                    false => profiles::export(&member.matching, member.program, Format::Native)?,
                };
                sum.get_or_insert_default().absorb(&mut counts);
            }
        }
        if !errors.is_empty() && !has_matched && !job.accepts_foreign_profile {
            return Err(errors.remove(0));
        }
        let Some((draft, mut sum)) = self.saved_profile.as_ref().zip(sum) else { return Ok(()) };
        sum.tidy();
        draft.write(|file| profiles::write(&sum, Format::Native, file))
    }

    /// Writes the drafts for good, which lets the passes free the counts as they go.
    pub fn write_once(&mut self) -> Result<()> {
        for member in &mut self.members {
            let matching = std::mem::take(&mut member.matching);
            member.write(matching, &self.settings)?;
        }
        Ok(())
    }

    /// The pins of each binary, with the functions `held` among them.
    pub fn pins_holding(&self, held: &[Suspect]) -> Vec<Pins> {
        let mut pins: Vec<_> = self.members.iter().map(|member| member.pins.clone()).collect();
        held.iter().for_each(|suspect| pins[suspect.member][suspect.function] = Some(Pin::Skipped));
        pins
    }

    /// Stages a rewrite that is only for running.
    pub fn stage_optimized(&self, staging: &Staging, settings: &Settings, held: &[Suspect]) -> Result<()> {
        for (index, (member, pins)) in self.members.iter().zip(self.pins_holding(held)).enumerate() {
            let mut output = member.optimize(&pins, member.matching.clone(), settings)?.output;
            dwarf::drop_stale_sections(member.program.elf, &mut output);
            staging.write(index, |file| output.write(file))?;
        }
        Ok(())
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
        let first = summaries.remove(0);
        Ok(OptimizeSummary { others: summaries, ..first })
    }
}
