//! Getting counts by running the user's command on instrumented copies.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result, ensure};

use super::batch::map_files;
use super::member::LeftAlone;
use super::set::{Set, Suspect};
use crate::arch::count::Increment;
use crate::instrument::{CounterFile, instrument};
use crate::job::profiles;
use crate::profile::{Loss, counters};
use crate::program::{FunctionId, Pins};
use crate::run::{Check, Conditions, Criteria, Staging};

pub fn train(set: &mut Set, check: &mut Check) -> Result<()> {
    count(set, check, if set.job.atomic { Increment::Atomic } else { Increment::Plain })?;
    let mut losses = set.members.iter().flat_map(|member| &member.profile.losses);
    if losses.any(|loss| matches!(loss, Loss::SharedSlot { .. })) {
        count(set, check, Increment::Atomic)?;
    }
    ensure_used(set, check)
}

/// Gives each binary a profile of its own, so that none is taken to have run what another did.
fn count(set: &mut Set, check: &mut Check, increment: Increment) -> Result<()> {
    // Threads that share a counter's cache line can be slowed a great deal. The output is not compared, since it may
    // well depend on that, and these copies are never shipped.
    let criteria = Criteria { slowdown: if increment == Increment::Atomic { 200 } else { 40 }, compares_output: false };
    let counter_file =
        |_| Ok(CounterFile { profile: check.staging.secret_path()?, guest: Some(check.staging.secret_path()?) });
    let files = set.members.iter().map(counter_file).collect::<Result<Vec<_>>>()?;
    loop {
        set.monitor.step("instrumenting");
        let suspects = stage_all(set, &files, increment, &check.staging)?;
        set.monitor.step("training");
        if !set.job.checks {
            check.must_pass(Conditions::default(), "in training")?;
            break;
        }
        let Some(symptom) = check.symptom(criteria)? else { break };
        let untouchable =
            set.find_untouchable(check, (symptom, criteria), &suspects, &counting(set, &files, increment))?;
        if set.leave_untouched(untouchable) {
            continue;
        }
        let rewrite = |staging: &Staging, held: &_| set.stage_each(staging, held, &counting(set, &files, increment));
        if !check.confirm(symptom, criteria, &suspects, &rewrite)? {
            break;
        }
        set.pin_culprits(check.bisect(symptom, criteria, &suspects, &rewrite)?);
    }

    set.monitor.step("reading the counts");
    for (member, counter_file) in set.members.iter_mut().zip(&files).filter(|(member, _)| member.takes_part()) {
        member.profile = profiles::read(&counter_file.profile)?;
    }
    Ok(())
}

fn ensure_used(set: &mut Set, check: &Check) -> Result<()> {
    let mut unused = Vec::new();
    for member in set.members.iter_mut().filter(|member| member.takes_part()) {
        if member.profile.is_empty() && member.summary.culprits.is_empty() && !set.is_application {
            let (command, binary) = (check.workload.command, member.binary.path.display());
            unused.push(match member.unmovable(&check.places) {
                Some(found) => format!("nothing that ran can move: {binary} {}", found.explain()),
                None => format!("the command `{command}` never ran {binary}, or none of its functions that can move"),
            });
            member.summary.warnings.extend(unused.last().cloned());
        }
    }
    ensure!(unused.len() < set.members.len(), "{}", unused[0]);
    Ok(())
}

/// Returns the functions that got counters.
fn stage_all(set: &mut Set, files: &[CounterFile], increment: Increment, staging: &Staging) -> Result<Vec<Suspect>> {
    let outcomes = map_files(set.members.iter().map(|own| own.binary.file.len()), |member| {
        let own = &set.members[member];
        own.takes_part().then(|| stage_counting(set, files, increment, staging, member, &own.pins))
    });
    let mut counted = Vec::new();
    for (member, outcome) in outcomes.into_iter().enumerate() {
        match outcome {
            Some(Ok(functions)) => counted.extend(functions.into_iter().map(|function| Suspect { member, function })),
            Some(Err(error)) if !set.is_application => return Err(error),
            Some(Err(error)) => set.members[member].left_alone = Some(LeftAlone::refused_for(error)?),
            None => {}
        }
        if !set.members[member].takes_part() {
            staging.put_original(member)?;
        }
    }
    Ok(counted)
}

fn counting(set: &Set, files: &[CounterFile], increment: Increment) -> impl Fn(&Staging, usize, &Pins) -> Result<()> {
    move |staging, index, pins| stage_counting(set, files, increment, staging, index, pins).map(drop)
}

fn stage_counting(
    set: &Set,
    files: &[CounterFile],
    increment: Increment,
    staging: &Staging,
    index: usize,
    pins: &Pins,
) -> Result<Vec<FunctionId>> {
    let own = &set.members[index];
    let instrumented = own.binary.blame(instrument(own.program, pins, &files[index], increment))?;
    staging.write(index, |file| instrumented.output.write(file))?;
    start_profile(&files[index])?;
    Ok(instrumented.functions)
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
