//! Trying other settings against the user's command.
//!
//! The best of several noisy timings is mostly the luckiest. So half the time goes to picking a favourite, and the
//! other half to fresh runs in which it has to beat the defaults beyond doubt.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::check::STANDARD;
use super::{Tuning, Work, stage_optimized};
use crate::compare::timing::{self, Runner, Timing, Verdict};
use crate::job::trial::Trial;
use crate::job::{CommandTemplate, Stage};
use crate::matching::Matching;

impl Work<'_, '_> {
    /// Returns whether the settings have changed.
    pub(super) fn tune(&mut self, matching: &Matching, trial: &mut Trial, budget: Duration) -> Result<bool> {
        let start = Instant::now();
        let defaults = Stage::new(&self.job.binary, self.monitor)?;
        stage_optimized(&defaults, &self.program, matching, &self.settings)?;
        let variants = self.settings.variants();
        let (mut tuning, mut favourite) = (Tuning { speedup: 1.0, ..Tuning::default() }, None);
        let (share, mut best) = (budget / (2 * variants.len().max(1) as u32), 1.0);
        for (name, settings) in variants.into_iter().take_while(|_| start.elapsed() < budget / 2) {
            self.monitor.step(&format!("tuning: trying {name}"));
            stage_optimized(&trial.stage, &self.program, matching, &settings)?;
            tuning.variants_tried += 1;
            // A race would wait for ever on a variant that hangs.
            if trial.failure(STANDARD)?.is_none() {
                let speedup = race(trial.command, [&defaults, &trial.stage], share)?.speedup;
                if speedup > best {
                    (best, favourite) = (speedup, Some((name, settings)));
                }
            }
        }
        if let Some((name, settings)) = favourite {
            self.monitor.step(&format!("tuning: timing {name} afresh"));
            stage_optimized(&trial.stage, &self.program, matching, &settings)?;
            let timing = race(trial.command, [&defaults, &trial.stage], budget.saturating_sub(start.elapsed()))?;
            if timing.verdict == Verdict::Faster && timing.same_status {
                (tuning.winner, tuning.speedup, self.settings) = (Some(name.to_string()), timing.speedup, settings);
            }
        }
        Ok(self.summary.tuning.insert(tuning).winner.is_some())
    }
}

fn race(command: &CommandTemplate, stages: [&Stage; 2], budget: Duration) -> Result<Timing> {
    let commands = stages.map(|stage| || command.command(stage.path()));
    let runners = [0, 1].map(|side| Runner { binary: stages[side].path(), command: &commands[side] });
    timing::race(runners, &timing::Settings { budget, ..Default::default() }, |_| {})
}
