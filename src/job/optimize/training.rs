//! Getting counts by running the user's command on an instrumented copy.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result, ensure};

use super::{Work, holding};
use crate::instrument::{Destination, instrument};
use crate::job::Stage;
use crate::job::trial::{Standard, Trial};
use crate::profile::{self, Profile, counters};
use crate::program::{FunctionId, Program};

impl Work<'_, '_> {
    pub(super) fn train(&mut self, trial: &mut Trial) -> Result<Profile> {
        // Threads that share a counter's cache line can be slowed a great deal. The output is not compared, since it
        // may well depend on that, and this copy is never shipped.
        let standard = Standard { slowdown: if self.job.atomic { 200 } else { 40 }, compares_output: false };
        let destination = Destination { profile: trial.stage.secret_path()?, guest: Some(trial.stage.secret_path()?) };
        let is_atomic = self.job.atomic;
        let stage_counting = |stage: &Stage, program: &Program| {
            let instrumented = instrument(program, &destination, is_atomic)?;
            stage.write(|file| instrumented.output.write(file))?;
            start_profile(&destination).map(|()| instrumented.functions)
        };
        loop {
            self.monitor.step("instrumenting");
            let suspects = self.binary.blame(stage_counting(&trial.stage, &self.program))?;
            self.monitor.step("training");
            if !self.job.checks {
                trial.must_pass(Default::default(), "in training")?;
                break;
            }
            let Some(failure) = trial.failure(standard)? else { break };
            let mut rewrite = |stage: &Stage, held: &[FunctionId]| {
                holding(&mut self.program, held, |program| stage_counting(stage, program).map(drop))
            };
            if !trial.confirm(failure, standard, &suspects, &mut rewrite)? {
                break;
            }
            let culprits = trial.bisect(failure, standard, &suspects, &mut rewrite)?;
            self.pin_culprits(culprits);
        }
        self.monitor.step("reading the counts");
        let profile = profile::read(&destination.profile)?;
        ensure!(
            !profile.is_empty() || !self.summary.culprits.is_empty(),
            "the command `{}` never ran {}, or none of its functions that can move",
            trial.command,
            self.job.binary.display()
        );
        Ok(profile)
    }
}

/// The command may switch to another user, who cannot make the folder for guests here.
fn start_profile(destination: &Destination) -> Result<()> {
    let guest = destination.guest.clone().unwrap_or_default();
    let folder = counters::guest_folder(&guest);
    // A process of an earlier run may live on, and would die of its counters being cut short.
    let _ = (fs::remove_file(&destination.profile), fs::remove_dir_all(&folder));
    let create = || fs::create_dir(&folder).and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(0o1777)));
    create().context("cannot create a temporary folder for the counts")?;
    Destination::prepare_with_guests(&destination.profile, guest).map(drop)
}
