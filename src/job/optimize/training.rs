//! Getting counts by running the user's command on instrumented copies.

use std::borrow::Cow;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result, ensure};

use super::set::{Set, Suspect};
use crate::arch::count::Increment;
use crate::instrument::{CounterFile, instrument};
use crate::job::profiles;
use crate::profile::counters;
use crate::run::{Check, Conditions, Criteria, Staging};

/// Gives each binary a profile of its own, so that none is taken to have run what another did.
pub fn train(set: &mut Set, check: &mut Check) -> Result<()> {
    // Threads that share a counter's cache line can be slowed a great deal. The output is not compared, since it may
    // well depend on that, and these copies are never shipped.
    let criteria = Criteria { slowdown: if set.job.atomic { 200 } else { 40 }, compares_output: false };
    let counter_file =
        |_| Ok(CounterFile { profile: check.staging.secret_path()?, guest: Some(check.staging.secret_path()?) });
    let files = set.members.iter().map(counter_file).collect::<Result<Vec<_>>>()?;
    loop {
        set.monitor.step("instrumenting");
        let suspects = stage_counting(set, &files, &check.staging, &[])?;
        set.monitor.step("training");
        if !set.job.checks {
            check.must_pass(Conditions::default(), "in training")?;
            break;
        }
        let Some(symptom) = check.symptom(criteria)? else { break };
        let rewrite = |staging: &Staging, held: &_| stage_counting(set, &files, staging, held).map(drop);
        if !check.confirm(symptom, criteria, &suspects, &rewrite)? {
            break;
        }
        set.pin_culprits(check.bisect(symptom, criteria, &suspects, &rewrite)?);
    }

    set.monitor.step("reading the counts");
    let mut unused = Vec::new();
    for (member, counter_file) in set.members.iter_mut().zip(&files) {
        member.profile = Cow::Owned(profiles::read(&counter_file.profile)?);
        if member.profile.is_empty() && member.summary.culprits.is_empty() {
            let (command, binary) = (check.workload.command, member.binary.path.display());
            unused.push(format!("the command `{command}` never ran {binary}, or none of its functions that can move"));
            member.summary.warnings.extend(unused.last().cloned());
        }
    }
    ensure!(unused.len() < set.members.len(), "{}", unused[0]);
    Ok(())
}

/// Returns the functions that got counters.
fn stage_counting(set: &Set, files: &[CounterFile], staging: &Staging, held: &[Suspect]) -> Result<Vec<Suspect>> {
    let increment = if set.job.atomic { Increment::Atomic } else { Increment::Plain };
    let mut counted = Vec::new();
    for (member, (own, pins)) in set.members.iter().zip(set.pins_holding(held)).enumerate() {
        let instrumented = own.binary.blame(instrument(own.program, &pins, &files[member], increment))?;
        staging.write(member, |file| instrumented.output.write(file))?;
        start_profile(&files[member])?;
        counted.extend(instrumented.functions.into_iter().map(|function| Suspect { member, function }));
    }
    Ok(counted)
}

/// The command may switch to another user, who cannot make the folder for guests here.
fn start_profile(counter_file: &CounterFile) -> Result<()> {
    let guest = counter_file.guest.clone().unwrap_or_default();
    let folder = counters::guest_folder(&guest);
    // A process of an earlier run may live on, and would die of its counters being cut short.
    let _ = (fs::remove_file(&counter_file.profile), fs::remove_dir_all(&folder));
    let create = || fs::create_dir(&folder).and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(0o1777)));
    create().context("cannot create a temporary folder for the counts")?;
    CounterFile::prepare_with_guests(&counter_file.profile, guest).map(drop)
}
