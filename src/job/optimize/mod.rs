//! The main job: from a set of binaries, and counts or a command that yields them, to faster binaries.

mod check;
mod member;
mod options;
mod set;
mod summary;
mod training;
mod tune;

use anyhow::Result;

use super::binary::{Binary, with_profiles};
use super::profiles::Profile;
use crate::matching::Matching;
use crate::program::{Pins, Program};
use crate::run::{Check, Monitor, Staging, Workload};
use check::write_until_it_passes;
use member::Member;
pub use options::Optimize;
use set::Set;
pub use summary::{Culprit, OptimizeSummary, PinnedFunction, Tuning};

impl Optimize {
    /// Writes the outputs, once they are verified and the command has passed with them.
    pub fn run(&self, monitor: &Monitor) -> Result<OptimizeSummary> {
        self.validate()?;
        monitor.step("reading");
        let (inputs, outputs) = self.paths();
        let binaries = inputs.iter().map(|path| Binary::open(path)).collect::<Result<Vec<_>>>()?;
        let elves = binaries.iter().map(Binary::elf).collect::<Result<Vec<_>>>()?;
        let load = || binaries.iter().zip(&elves).map(|(binary, elf)| binary.rewritable(elf, &self.skip)).collect();
        let (programs, profile): (Vec<_>, _) = with_profiles(&self.profiles, load)?;
        // The outputs are opened now, so that a bad path fails before a long training.
        let members = binaries.iter().zip(&programs).zip(outputs);
        let members =
            members.map(|((binary, loaded), output)| Member::new(self, binary, loaded, &profile, output, monitor));
        let mut set = Set::new(self, members.collect::<Result<_>>()?, monitor)?;
        match &self.command {
            Some(command) => {
                let workload = Workload { input: self.input.as_deref(), ..Workload::new(command, monitor) };
                self.write_with(&mut set, Check::new(workload, Staging::new(&inputs, monitor)?))?;
            }
            None => set.match_profiles().and_then(|()| set.write_once())?,
        }
        set.deliver()
    }

    fn write_with(&self, set: &mut Set, mut check: Check) -> Result<()> {
        if self.checks {
            check.run_originals()?;
        }
        if self.profiles.is_empty() && !self.assume_hot && set.members.iter().any(Member::can_move_anything) {
            training::train(set, &mut check)?;
        }
        set.match_profiles()?;
        if self.checks { write_until_it_passes(set, &mut check) } else { set.write_once() }?;
        if self.tune.map_or(Ok(false), |budget| tune::tune(set, &mut check, budget))? {
            write_until_it_passes(set, &mut check)?;
        }
        set.summary().add_check(check);
        Ok(())
    }

    /// Optimizes one binary, onto which a profile has been put already.
    pub(super) fn run_matched(
        &self,
        binary: &Binary,
        loaded: &(Program, Pins),
        profile: &Profile,
        matching: Matching,
        monitor: &Monitor,
    ) -> Result<OptimizeSummary> {
        let mut member = Member::new(self, binary, loaded, profile, &self.output, monitor)?;
        member.set_matching(matching);
        let mut set = Set::new(self, vec![member], monitor)?;
        set.write_once()?;
        set.deliver()
    }
}
