//! The driver: each part of a profile is attached to the binary, and the results are brought to one scale and summed.

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::thinness::Thinness;
use super::{
    Attached, GraphMatcher, MatchReport, MatchTarget, Matching, block_map, export_graphs, graphs, propeller,
    recordings, source,
};
use crate::profile::{Accuracy, Extension, Profile};
use crate::program::{Pins, Program};

/// Another tool's parts of a profile know their own way onto the binary that they were taken on.
pub trait Attach: Extension {
    fn attach(&self, target: &MatchTarget) -> Vec<Attached>;
    fn function_names(&self) -> impl Iterator<Item = &str>;
}

impl Matching {
    /// Fails if nothing matches. `profiled` is the binary that the profile was taken on, if it is another one; it
    /// may be an optimized binary.
    pub fn new(
        program: &Program,
        pins: &Pins,
        profile: &Profile<impl Attach>,
        profiled: Option<&Program>,
    ) -> Result<Self> {
        let profiled = profiled.map(|program| MatchTarget::new(program, Pins::find(program)));
        Self::onto(MatchTarget::new(program, pins.clone()), profile, profiled)
    }

    /// The same for targets that know their files.
    pub fn onto(
        mut target: MatchTarget,
        profile: &Profile<impl Attach>,
        profiled: Option<MatchTarget>,
    ) -> Result<Self> {
        let mut parts = attach(&target, profile, profiled)?;
        balance(&target, profile, &mut parts);
        let (share_matched, mut report) = MatchReport::new(&parts);
        report.warnings.extend(profile.warnings());
        let accuracies = parts.iter().filter(|part| !part.counts.is_empty()).map(|part| part.accuracy);
        let accuracy = accuracies.min().unwrap_or_default();
        let counts = parts.into_iter().flat_map(|part| part.counts).collect();
        let matching = Self::from_counts(&mut target, counts, accuracy);
        let has_counts = !(matching.functions.is_empty() && matching.pinned.is_empty());
        ensure!(has_counts && share_matched > 0.0, "{}", report.failure(profile));
        let thinness = Thinness::of(matching.functions.par_iter().map(|function| (&function.cfg, &function.blocks)));
        if !matching.is_sampled {
            report.judge_training(thinness);
        }
        Ok(Self { share_matched, report, thinness, ..matching })
    }
}

fn attach(
    target: &MatchTarget,
    profile: &Profile<impl Attach>,
    profiled: Option<MatchTarget>,
) -> Result<Vec<Attached>> {
    let origin = profiled.as_ref().unwrap_or(target);
    let mut on_target = Vec::from(graphs::attach(target, &profile.functions.raw));
    let mut on_origin = profile.extension.attach(origin);

    // These two can do without the profiled binary, if it lacks what they need.
    match &profile.propeller[..] {
        [] => {}
        functions if block_map::is_present(origin.elf) => on_origin.push(propeller::attach(origin, functions)?),
        functions => on_target.push(propeller::attach(target, functions)?),
    }
    match &profile.source[..] {
        [] => {}
        functions if source::has_lines(origin.elf) => on_origin.push(source::attach(origin, functions)?),
        functions => on_target.push(source::attach(target, functions)?),
    }
    let binaries: Vec<&MatchTarget> = [target].into_iter().chain(&profiled).collect();
    let mut recorded = recordings::sort(&profile.recordings, &binaries)?.into_iter().map(|binary| binary.attach());
    on_target.extend(recorded.next().into_iter().flatten());
    on_origin.extend(recorded.flatten());

    if let Some(mut profiled) = profiled {
        on_origin.iter_mut().for_each(|part| carry_over(part, &mut profiled, target));
    }
    on_target.extend(on_origin);
    on_target.retain(|part| !part.records.is_empty() || !part.warnings.is_empty());
    Ok(on_target)
}

/// Turns counts on the profiled binary into counts on the target.
fn carry_over(part: &mut Attached, profiled: &mut MatchTarget, target: &MatchTarget) {
    let matching = Matching::from_counts(profiled, std::mem::take(&mut part.counts), part.accuracy);
    let mut new = GraphMatcher::new(target, &export_graphs(profiled, &matching).raw).attach(&[]);
    let scale = part.matched_weight() / new.weight().max(1.0);
    new.records.iter_mut().for_each(|record| record.weight *= scale);
    part.records.retain(|record| record.stage.is_none());
    part.records.extend(new.records);
    (part.counts, part.inferred) = (new.counts, new.inferred);
}

/// Brings all counts to one scale: each kind of sample has an equal say, and together as much as the exact counts.
fn balance(target: &MatchTarget, profile: &Profile<impl Attach>, parts: &mut [Attached]) {
    if parts.iter().filter(|part| !part.counts.is_empty()).count() < 2 {
        return;
    }
    let total = |part: &Attached| part.counts.iter().map(|counts| counts.instructions(target)).sum::<f64>();
    let parts: Vec<_> = parts.iter_mut().map(|part| (total(part), part)).filter(|(total, _)| *total > 0.0).collect();
    let totals = |accuracy| parts.iter().filter(move |(_, part)| part.accuracy == accuracy).map(|&(total, _)| total);
    let (largest, kinds) = (totals(Accuracy::Sampled).fold(0.0, f64::max), totals(Accuracy::Sampled).count());
    let (exact, sampled) = profile.balance(totals(Accuracy::Exact).sum(), largest * kinds as f64);
    for (total, part) in parts {
        let factor = if part.accuracy == Accuracy::Sampled { sampled * largest / total } else { exact };
        part.counts.iter_mut().for_each(|counts| counts.scale(factor));
        // Formats measure weight in their own ways; the counts are what they have in common.
        let per_weight = factor * total / part.matched_weight().max(1.0);
        part.records.iter_mut().for_each(|record| record.weight *= per_weight);
    }
}
