//! Trying other settings against the user's command.
//!
//! The best of several noisy timings is mostly the luckiest. So half the time goes to picking a favourite, and the
//! other half to fresh runs in which it has to beat the defaults beyond doubt.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::check::CRITERIA;
use super::set::Set;
use super::summary::Tuning;
use crate::run::timing::{self, TimingPlan, Verdict};
use crate::run::{Check, Staging};

/// `defaults` is a second place for the same files. Returns whether the settings have changed.
pub fn tune(set: &mut Set, check: &mut Check, defaults: Staging, budget: Duration) -> Result<bool> {
    if set.taking_part().all(|(_, member)| member.summary.functions_moved == 0) {
        return Ok(false);
    }
    let start = Instant::now();
    set.stage_optimized(&defaults, &set.settings, &[])?;
    let time = |check: &Check, budget| {
        timing::measure(
            check.workload,
            [&defaults, &check.staging],
            TimingPlan { budget, ..TimingPlan::default() },
            |_| {},
        )
    };
    let variants = set.settings.variants();
    let (mut tuning, mut favourite) = (Tuning { speedup: 1.0, ..Tuning::default() }, None);
    let (share, mut best) = (budget / (2 * variants.len().max(1) as u32), 1.0);
    for (name, settings) in variants.into_iter().take_while(|_| start.elapsed() < budget / 2) {
        set.monitor.step(&format!("tuning: trying {name}"));
        set.stage_optimized(&check.staging, &settings, &[])?;
        tuning.variants_tried += 1;
        // Timing would wait for ever on a variant that hangs.
        if check.symptom(CRITERIA)?.is_none() {
            let speedup = time(check, share)?.speedup;
            if speedup > best {
                (best, favourite) = (speedup, Some((name, settings)));
            }
        }
    }
    if let Some((name, settings)) = favourite {
        set.monitor.step(&format!("tuning: timing {name} afresh"));
        set.stage_optimized(&check.staging, &settings, &[])?;
        let timing = time(check, budget.saturating_sub(start.elapsed()))?;
        if timing.verdict == Verdict::Faster && !timing.behaves_differently() {
            (tuning.winner, tuning.speedup, set.settings) = (Some(name.to_string()), timing.speedup, settings);
        }
    }
    Ok(set.summary.tuning.insert(tuning).winner.is_some())
}
