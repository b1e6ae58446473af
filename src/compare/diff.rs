//! Two builds side by side: which function is which, what has become of each, and what each executes.

use std::path::Path;

use anyhow::Result;
use oxc_index::IndexVec;
use rayon::prelude::*;

use super::build::{BodyId, Build, optimizer};
use super::execution::Execution;
use super::flow::Profiled;
use super::footprint;
use super::pairing::{Pairing, longest_rising};
use super::report::{BuildSummary, ChangeStatus, CompareSummary, FunctionChange, FunctionFigures, SectionSizes};
use super::similarity::{self, Similarity};
use crate::address::AddrRange;
use crate::matching::Matching;
use crate::program::Program;

/// When no more of the profile than this fails to reach a build, it is left out instead of matched afresh.
const NEGLIGIBLE_SHARE: f64 = 0.005;

/// Puts the profile onto a program, given the one that it was taken on if that is another.
pub type Matcher<'m> = &'m (dyn Fn(&Program, Option<&Program>) -> Result<Matching> + Sync);

pub struct PairedFunction {
    pub bodies: [Option<BodyId>; 2],
    pub function: FunctionChange,
}

pub struct Diff<'a> {
    pub builds: [&'a Build<'a>; 2],
    pairing: Pairing,
    pub executions: Option<[Execution; 2]>,
    /// For each body of the second build, whether carrying counts to it has already shown it to be the same code.
    is_proven: IndexVec<BodyId, bool>,
}

impl<'a> Diff<'a> {
    pub fn new(builds: [&'a Build<'a>; 2]) -> Self {
        Self { builds, pairing: Pairing::new(builds), executions: None, is_proven: IndexVec::new() }
    }

    /// `all` has the two builds, and then the profiled one if there is any.
    pub fn add_counts(&mut self, all: &[Build], match_to: Matcher, comparison: &mut CompareSummary) -> Result<()> {
        let untouched = all.iter().find(|build| optimizer(build.elf).is_none());
        let source = untouched.unwrap_or(&all[0]);
        let match_to = |program: &Program| {
            let profiled = all.get(2).filter(|third| !third.has_original()).unwrap_or(source).program;
            match_to(program, Some(profiled).filter(|&profiled| !std::ptr::eq(profiled, program)))
        };
        let matching = match_to(source.program)?;
        let profiled = Profiled { program: source.program, matching: &matching };
        let execution_of = |build: &Build| {
            if build.shares_program_with(source) {
                return (Execution::own(build, profiled), IndexVec::new());
            }
            let other = (!std::ptr::eq(source, self.builds[0])).then(|| Pairing::new([source, build]));
            let pairing = other.as_ref().unwrap_or(&self.pairing);
            let (mut execution, lost) = Execution::carried(source, profiled, build, pairing);
            let is_proven = build.bodies.indices().map(|id| other.is_none() && !execution.of(id).is_empty()).collect();
            // A build that nothing matches shows in the share compared.
            if let Some(Ok(matching)) = (lost > NEGLIGIBLE_SHARE).then(|| match_to(build.program)) {
                let is_new = |id: BodyId| pairing.0[1][id].is_none() && !build.bodies[id].may_be_dead;
                execution
                    .fill_from(Execution::own(build, Profiled { program: build.program, matching: &matching }), is_new);
            }
            (execution, is_proven)
        };
        let ((mut before, _), (mut after, is_proven)) =
            rayon::join(|| execution_of(self.builds[0]), || execution_of(self.builds[1]));

        // Counts that only one side has would pass for a gain or a loss.
        let totals = [&before, &after].map(|side| side.instructions().max(1.0));
        for (first, second) in self.pairing.pairs() {
            if before.0[first].is_none() || after.0[second].is_none() {
                (before.0[first], after.0[second]) = (None, None);
            }
        }
        comparison.profile_share_matched = Some(matching.share_matched);
        comparison.profile_share_compared =
            Some((before.instructions() / totals[0]).min(after.instructions() / totals[1]));
        comparison.warnings = matching.report.warnings;
        let advice = "both builds are optimized, so counts are estimates; give the original with --profiled";
        comparison.warnings.extend(untouched.is_none().then(|| advice.into()));
        (self.executions, self.is_proven) = (Some([before, after]), is_proven);
        Ok(())
    }

    /// For each body of the first build.
    fn statuses(&self) -> IndexVec<BodyId, ChangeStatus> {
        let builds = self.builds;
        let status = |first: BodyId| {
            let Some(second) = self.pairing.0[0][first] else { return ChangeStatus::Removed };
            let bodies = [&builds[0].bodies[first], &builds[1].bodies[second]];
            let is_copied = bodies.iter().any(|body| body.is_copy) && bodies[0].live_code() != bodies[1].live_code();
            if is_copied && self.is_proven.get(second) == Some(&true) {
                return ChangeStatus::Moved;
            }
            match similarity::judge(builds, bodies) {
                Similarity::Different => ChangeStatus::Changed,
                Similarity::Same if !is_copied => ChangeStatus::Unchanged,
                Similarity::Same | Similarity::Reordered => ChangeStatus::Moved,
            }
        };
        let mut statuses = IndexVec::from_vec(builds[0].par_ids().map(status).collect());
        let unchanged = self.pairing.pairs().filter(|&(first, _)| statuses[first] == ChangeStatus::Unchanged);
        let (firsts, seconds): (Vec<_>, Vec<_>) = unchanged.unzip();
        for (first, _) in firsts.into_iter().zip(longest_rising(&seconds)).filter(|&(_, is_in_order)| !is_in_order) {
            statuses[first] = ChangeStatus::Moved;
        }
        statuses
    }

    /// In the order of the first build, then those that were added.
    pub fn functions(&self) -> Vec<PairedFunction> {
        let counts =
            [0, 1].map(|side| Some(footprint::by_function(self.builds[side], &self.executions.as_ref()?[side])));
        let figures = |side: usize, id: BodyId| {
            let code = self.builds[side].bodies[id].live_code();
            let size = code.iter().map(AddrRange::size).sum();
            FunctionFigures {
                address: code[0].start.get(),
                size,
                counts: counts[side].as_ref().map(|counts| counts[id]),
            }
        };
        let describe = |(ids, status): ([Option<BodyId>; 2], ChangeStatus)| {
            let mut bodies = (0..2).filter_map(|side| Some(&self.builds[side].bodies[ids[side]?]));
            let body = bodies.clone().find(|body| !body.name.is_empty()).or(bodies.next())?;
            let is_unseen = |by: usize| !self.builds[by].has_symbols && !self.builds[1 - by].survives_stripping(body);
            if ids.iter().position(Option::is_none).is_some_and(|absent| body.may_be_dead || is_unseen(absent)) {
                return None;
            }
            let name = if body.name.is_empty() { body.entry().to_string() } else { body.name.into() };
            let [before, after] = [0, 1].map(|side| ids[side].map(|id| figures(side, id)));
            let function = FunctionChange { name, file: body.file.into(), status, before, after };
            Some(PairedFunction { bodies: ids, function })
        };
        let statuses = self.statuses();
        let old = self.builds[0].par_ids().map(|first| ([Some(first), self.pairing.0[0][first]], statuses[first]));
        let added = self.builds[1].par_ids().filter(|&second| self.pairing.0[1][second].is_none());
        old.chain(added.map(|second| ([None, Some(second)], ChangeStatus::Added))).filter_map(describe).collect()
    }

    /// Sections of one name are added up.
    pub fn sections(&self) -> Vec<SectionSizes> {
        let (mut found, mut indices) = (Vec::new(), rustc_hash::FxHashMap::default());
        for (side, build) in self.builds.iter().enumerate() {
            for section in build.elf.sections.iter().filter(|section| !section.name.is_empty()) {
                let index = *indices.entry(section.name).or_insert_with(|| {
                    found.push(SectionSizes { name: section.name.into(), before: None, after: None });
                    found.len() - 1
                });
                let size = if side == 0 { &mut found[index].before } else { &mut found[index].after };
                *size = Some(size.unwrap_or(0).saturating_add(section.size));
            }
        }
        found
    }

    pub fn summary(&self, side: usize, path: &Path) -> BuildSummary {
        let build = self.builds[side];
        BuildSummary {
            path: path.display().to_string(),
            optimizer: optimizer(build.elf),
            file_size: build.elf.data.len() as u64,
            code_size: build.code_sections().map(|section| section.size).sum(),
            footprint: self.executions.as_ref().map(|executions| footprint::measure(&executions[side])),
            ..BuildSummary::default()
        }
    }
}
