//! Writing the result again and again, with less in it each time, until the user's command passes.

use std::cmp::Reverse;

use anyhow::Result;

use super::{Work, holding, stage_optimized};
use crate::job::Stage;
use crate::job::trial::{Failure, Standard, Trial};
use crate::matching::Matching;
use crate::optimize::{Settings, Summary};
use crate::program::{FunctionId, Program};

pub(super) const STANDARD: Standard = Standard { slowdown: 10, compares_output: true };

type Liberty = (&'static str, fn(&mut Settings) -> &mut bool);

/// The settings that a program can notice, each with the option that turns it off. One that does harm is turned off
/// for all functions, since it may also harm those that the command does not reach.
const LIBERTIES: [Liberty; 3] = [
    ("--keep-addresses", |settings| &mut settings.moves_addresses),
    ("--no-inline", |settings| &mut settings.inlines),
    ("--no-huge-pages", |settings| &mut settings.uses_huge_pages),
];

impl Work<'_, '_> {
    /// The file that the user gets is the very one that the command has passed with.
    pub(super) fn write_checked(&mut self, matching: &Matching, trial: &mut Trial) -> Result<Summary> {
        let layout = self.write_until_it_passes(matching, trial)?;
        let Some(budget) = self.job.tune.filter(|_| !layout.moved.is_empty()) else { return Ok(layout) };
        if self.tune(matching, trial, budget)? { self.write_until_it_passes(matching, trial) } else { Ok(layout) }
    }

    fn write_until_it_passes(&mut self, matching: &Matching, trial: &mut Trial) -> Result<Summary> {
        let mut excuses = 0;
        loop {
            let layout = self.write(matching.clone())?;
            self.monitor.step("checking the result");
            trial.stage.put(self.draft.path())?;
            let Some(failure) = trial.failure(STANDARD)? else { return Ok(layout) };
            if !self.mend(failure, matching, trial)? && failure != Failure::Output {
                excuses += 1;
                anyhow::ensure!(excuses < 3, "the command `{}` {failure} too erratically to trust", trial.command);
            }
        }
    }

    /// Returns whether the failure was real.
    fn mend(&mut self, failure: Failure, matching: &Matching, trial: &mut Trial) -> Result<bool> {
        let suspects = hottest_first(&self.program, matching);
        let rewrite_with = |program: &mut Program, settings: &Settings, stage: &Stage, held: &[FunctionId]| {
            holding(program, held, |program| stage_optimized(stage, program, matching, settings))
        };
        let as_set = &mut |stage: &Stage, held: &_| rewrite_with(&mut self.program, &self.settings, stage, held);
        if !trial.confirm(failure, STANDARD, &suspects, as_set)? {
            return Ok(false);
        }
        let mut cautious = self.settings.clone();
        let mut liberties = Vec::from(LIBERTIES);
        liberties.retain(|(_, setting)| std::mem::take(setting(&mut cautious)));
        let standard = Standard { compares_output: failure == Failure::Output, ..STANDARD };
        let mut passes = |settings: &Settings| {
            stage_optimized(&trial.stage, &self.program, matching, settings)?;
            anyhow::Ok(trial.failure(standard)?.is_none())
        };
        if !liberties.is_empty() && passes(&cautious)? {
            let known = self.summary.precautions.len();
            for (option, setting) in liberties {
                *setting(&mut cautious) = true;
                if !passes(&cautious)? {
                    *setting(&mut cautious) = false;
                    self.summary.precautions.push(option);
                }
            }
            self.settings = cautious;
            return Ok(self.summary.precautions.len() > known);
        }
        let with_caution = &mut |stage: &Stage, held: &_| rewrite_with(&mut self.program, &cautious, stage, held);
        let culprits = trial.bisect(failure, STANDARD, &suspects, with_caution)?;
        self.pin_culprits(culprits);
        Ok(true)
    }
}

/// Of two functions that do harm only together, the search blames the later one, which should be the colder.
fn hottest_first(program: &Program, matching: &Matching) -> Vec<FunctionId> {
    let mut functions: Vec<_> = matching.functions.iter().collect();
    functions.retain(|function| program.function(function.cfg.function).pinned.is_none());
    functions.sort_by_cached_key(|function| Reverse(function.executed_instructions()));
    functions.iter().map(|function| function.cfg.function).collect()
}
