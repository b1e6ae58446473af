//! Writing the result again and again, with less in it each time, until the user's command passes.

use std::cmp::Reverse;

use anyhow::{Result, ensure};

use super::set::{Set, Suspect};
use crate::optimize::Settings;
use crate::run::{Check, Criteria, Staging, Symptom};

pub const CRITERIA: Criteria = Criteria { slowdown: 10, compares_output: true };

/// The option that turns a setting off, and the setting.
type Toggle = (&'static str, fn(&mut Settings) -> &mut bool);

/// The settings that a program can notice. One that does harm is turned off for all functions, since it may also harm
/// those that the command does not reach.
const NOTICEABLE: [Toggle; 3] = [
    ("--keep-addresses", |settings| &mut settings.moves_addresses),
    ("--no-inline", |settings| &mut settings.inlines),
    ("--no-huge-pages", |settings| &mut settings.uses_huge_pages),
];

/// The files that the user gets are the very ones that the command has passed with.
pub fn write_until_it_passes(set: &mut Set, check: &mut Check) -> Result<()> {
    let mut unexplained = 0;
    loop {
        set.write(|member| member.matching.clone())?;
        set.stage_each(&check.staging, &[], &|staging, index, _| staging.put(index, set.members[index].draft.path()))?;
        set.monitor.step("checking the result");
        let Some(symptom) = check.symptom(CRITERIA)? else { return Ok(()) };
        let is_real = mend(set, check, symptom)?;
        if !is_real && check.excuses(symptom) {
            return Ok(());
        }
        if !is_real && symptom != Symptom::Output {
            unexplained += 1;
            ensure!(unexplained < 3, "the command `{}` {symptom} too erratically to trust", check.workload.command);
        }
    }
}

/// Returns whether the failure was real.
fn mend(set: &mut Set, check: &mut Check, symptom: Symptom) -> Result<bool> {
    let suspects = hottest_first(set);
    let stage_one = |staging: &Staging, index, pins: &_| set.stage_one(staging, &set.settings, index, pins);
    let untouchable = set.find_untouchable(check, (symptom, CRITERIA), &suspects, &stage_one)?;
    if set.leave_untouched(untouchable) {
        return Ok(true);
    }
    let as_set = |staging: &Staging, held: &_| set.stage_optimized(staging, &set.settings, held);
    if !check.confirm(symptom, CRITERIA, &suspects, &as_set)? {
        return Ok(false);
    }
    let (mut cautious, mut toggles) = (set.settings.clone(), Vec::from(NOTICEABLE));
    toggles.retain(|(_, setting)| std::mem::take(setting(&mut cautious)));
    let mut passes = |settings: &Settings| {
        set.stage_optimized(&check.staging, settings, &[])?;
        anyhow::Ok(check.symptom(CRITERIA.for_finding(symptom))?.is_none())
    };
    if toggles.is_empty() || !passes(&cautious)? {
        let with_caution = |staging: &Staging, held: &_| set.stage_optimized(staging, &cautious, held);
        set.pin_culprits(check.bisect(symptom, CRITERIA, &suspects, &with_caution)?);
        return Ok(true);
    }
    let mut needed = Vec::new();
    for (option, setting) in toggles {
        *setting(&mut cautious) = true;
        if !passes(&cautious)? {
            *setting(&mut cautious) = false;
            needed.push(option);
        }
    }
    set.settings = cautious;
    set.summary.precautions.extend(&needed);
    Ok(!needed.is_empty())
}

/// Of two functions that do harm only together, the search blames the later one, which should be the colder.
fn hottest_first(set: &Set) -> Vec<Suspect> {
    let mut ranked = Vec::new();
    for (member, own) in set.taking_part() {
        for ran in own.matching.functions.iter().filter(|ran| own.pins[ran.cfg.function].is_none()) {
            ranked.push((ran.executed_instructions(), Suspect { member, function: ran.cfg.function }));
        }
    }
    ranked.sort_by_key(|&(instructions, _)| Reverse(instructions));
    ranked.into_iter().map(|(_, suspect)| suspect).collect()
}
