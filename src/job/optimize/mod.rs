//! The main job: from a set of binaries, and counts or a command that yields them, to faster binaries.

mod application;
mod batch;
mod check;
mod elsewhere;
mod files;
mod member;
mod options;
mod passage;
mod roster;
mod set;
mod sighted;
mod summary;
mod training;
mod tune;
mod unseen;

use anyhow::Result;

use super::binary::{Binary, with_profiles};
use super::draft::Draft;
use super::profiles::Profile;
use crate::matching::{Claimant, Matching, OwnPart, divide};
use crate::program::{Pins, Program};
use crate::run::{Check, Monitor, Staging, Tracing, leftovers};
use member::Member;
pub use options::Optimize;
use set::Set;
pub use summary::{Culprit, FileStatus, FileSummary, OptimizeSummary, PinnedFunction, Tuning};

impl Optimize {
    /// Writes the outputs, once they are verified and the command has passed with them.
    pub fn run(&self, monitor: &Monitor) -> Result<OptimizeSummary> {
        self.validate()?;
        let is_application = self.is_for_application();
        let warnings = if is_application || self.command.is_some() { leftovers::recover()? } else { Vec::new() };
        let mut summary = if is_application { application::run(self, monitor) } else { self.run_on_binaries(monitor) }?;
        summary.warnings.splice(..0, warnings);
        Ok(summary)
    }

    fn run_on_binaries(&self, monitor: &Monitor) -> Result<OptimizeSummary> {
        monitor.step("reading");
        let (inputs, outputs) = self.paths();
        let binaries =
            inputs.iter().map(|path| Binary::open_with(path, &self.debug_files)).collect::<Result<Vec<_>>>()?;
        let elves = binaries.iter().map(Binary::elf).collect::<Result<Vec<_>>>()?;
        let load = || binaries.iter().zip(&elves).map(|(binary, elf)| binary.rewritable(elf, &self.skip)).collect();
        let (programs, profile): (Vec<_>, _) = with_profiles(&self.profiles, load)?;
        let claimants: Vec<_> = inputs.iter().zip(&elves).map(|(path, elf)| Claimant { path, elf }).collect();
        let profiled = self.profiled.as_deref().map(Binary::open).transpose()?;
        let parts = divide(profile, &claimants, profiled.as_ref().map(Binary::elf).transpose()?.as_ref());
        let mut members = Vec::new();
        for (((binary, loaded), output), OwnPart { profile, share }) in
            binaries.iter().zip(&programs).zip(outputs).zip(parts)
        {
            // The outputs are opened now, so that a bad path fails before a long training.
            let draft = Draft::create(output, self.delivery.replace, monitor)?;
            let mut member = Member::new(self, binary, loaded, profile, (output, draft), monitor)?;
            member.share_of_profile = share;
            members.push(member);
        }
        let mut set = Set::new(self, members, monitor)?;
        let staging = || Staging::new(&inputs, monitor);
        let mut check =
            self.workload(monitor).map(|workload| staging().map(|it| Check::new(workload, it))).transpose()?;
        if let Some(check) = check.as_mut().filter(|_| self.checks) {
            let survey = check.run_originals(Tracing::On)?;
            set.summary.warnings.extend(elsewhere::than_binaries(&survey, &inputs, check.workload.command));
        }
        passage::write_drafts(&mut set, check, &staging)?;
        set.deliver()
    }

    /// Optimizes one binary, onto which a profile has been put already.
    pub(super) fn run_matched(
        &self,
        binary: &Binary,
        loaded: &(Program, Pins),
        matching: Matching,
        monitor: &Monitor,
    ) -> Result<OptimizeSummary> {
        let draft = Draft::create(&self.output, self.delivery.replace, monitor)?;
        let mut member = Member::new(self, binary, loaded, Profile::default(), (&self.output, draft), monitor)?;
        member.set_matching(matching);
        let mut set = Set::new(self, vec![member], monitor)?;
        set.write_once()?;
        set.deliver()
    }
}
