//! The check by running: does the user's command still pass, and if not, which functions are to blame?
//!
//! Some programs depend on where their code lies in ways that no analysis can see. They copy a function's bytes, or
//! look a return address up in a table of their own. Moving such a function breaks the command, and a binary search
//! over the moved functions finds it.
//!
//! The danger is to blame the innocent, since commands also fail by chance and print what changes by itself. So a
//! failure counts only if it repeats, in turns with controls that pass:
//!
//! - the original again, which shows commands that cannot be repeated and output that varies;
//! - a rewrite that moves nothing, which shows output that depends on the file, such as its hash;
//! - the original slowed down, which shows output that depends on the clock too coarsely to vary by itself.

use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::process::{Conditions, Run, Symptom, Workload};
use super::sampler::SampledPlaces;
use super::staging::Staging;
use super::survey::{RunSurvey, Tracing};

/// Each costs a search. A program with more needs a `--skip` for the whole kind.
const MAX_CULPRITS: usize = 64;
/// How many passes clear a build once a failure has come and gone.
const PASSES_IF_ERRATIC: u32 = 8;

/// Stages a rewrite of every binary, which leaves the given suspects alone.
pub type Rewrite<'r, T> = &'r dyn Fn(&Staging, &[T]) -> Result<()>;

/// What a build has to live up to.
#[derive(Clone, Copy)]
pub struct Criteria {
    /// How many times slower than the original it may be without counting as hung.
    pub slowdown: u32,
    pub compares_output: bool,
}

impl Criteria {
    /// For the search for a cause: the output has been put to the controls only if it was what failed.
    pub fn for_finding(self, symptom: Symptom) -> Self {
        Self { compares_output: symptom == Symptom::Output, ..self }
    }
}

/// A workload that passes with the original binaries.
pub struct Check<'c> {
    pub workload: Workload<'c>,
    pub staging: Staging<'c>,
    /// `None` if the originals were not run, and there is nothing to compare with.
    baseline: Option<Run>,
    is_output_steady: bool,
    passes_needed: u32,
    /// Of the run of the originals.
    pub places: SampledPlaces,
    pub runs: u32,
    pub warnings: Vec<String>,
}

impl<'c> Check<'c> {
    pub fn new(workload: Workload<'c>, staging: Staging<'c>) -> Self {
        let (baseline, places, warnings) = Default::default();
        Self { workload, staging, baseline, is_output_steady: true, passes_needed: 1, places, runs: 0, warnings }
    }

    /// Also finds out where the time goes.
    pub fn run_originals(&mut self, tracing: Tracing) -> Result<RunSurvey> {
        self.workload.monitor.step("running the command on the original");
        self.staging.put_originals()?;
        let mut survey = |tracing| {
            self.runs += 1;
            RunSurvey::take(self.workload, &self.staging, Conditions::default(), tracing)
        };
        let (run, survey) = match survey(tracing)? {
            (run, traced) if run.failure.is_some() && traced.tracing != Tracing::Off => survey(Tracing::Off)?,
            passed => passed,
        };
        let baseline = self.passed(run, "with the original binary")?;
        self.workload.ensure_metric(&baseline)?;
        (self.baseline, self.places) = (Some(baseline), survey.places.clone());
        Ok(survey)
    }

    /// For a job that checks nothing, and ran the originals only to find its files.
    pub fn forget_baseline(&mut self) {
        self.baseline = None;
    }

    pub fn has_baseline(&self) -> bool {
        self.baseline.is_some()
    }

    fn run(&mut self, conditions: Conditions) -> Result<Run> {
        self.runs += 1;
        self.workload.run(&self.staging, conditions)
    }

    /// Runs what is staged. Failing is an error, which `circumstance` helps to explain.
    pub fn must_pass(&mut self, conditions: Conditions, circumstance: &str) -> Result<Run> {
        let run = self.run(conditions)?;
        self.passed(run, circumstance)
    }

    fn passed(&self, run: Run, circumstance: &str) -> Result<Run> {
        let Some(symptom) = run.failure else { return Ok(run) };
        bail!("the command `{}` {symptom} {circumstance}{}", self.workload.command, run.quoted_lines())
    }

    fn original_time(&self) -> Option<Duration> {
        self.baseline.as_ref().map(|baseline| Duration::from_secs_f64(baseline.usage.wall_seconds))
    }

    fn conditions(&self, criteria: Criteria) -> Conditions {
        const SPARE_TIME: Duration = Duration::from_secs(5);
        const SPARE_OUTPUT: u64 = 256 << 20;
        Conditions {
            time_limit: self.original_time().map(|time| time * criteria.slowdown + SPARE_TIME),
            output_limit: self.baseline.as_ref().map(|baseline| baseline.output_size.saturating_mul(4) + SPARE_OUTPUT),
            ..Conditions::default()
        }
    }

    fn prints_the_same(&self, run: &Run) -> bool {
        self.baseline.as_ref().is_none_or(|baseline| baseline.stdout == run.stdout)
    }

    /// Runs what is staged.
    pub fn symptom(&mut self, criteria: Criteria) -> Result<Option<Symptom>> {
        for _ in 0..self.passes_needed {
            let run = self.run(self.conditions(criteria))?;
            let differs = criteria.compares_output && self.is_output_steady && !self.prints_the_same(&run);
            if let Some(symptom) = run.failure.or(differs.then_some(Symptom::Output)) {
                return Ok(Some(symptom));
            }
        }
        Ok(None)
    }

    /// Finds the files that the command cannot bear in any rewritten form, such as one whose hash it checks. `unmoved`
    /// stages a rewrite of one that moves nothing.
    pub fn find_untouchable(
        &mut self,
        criteria: Criteria,
        files: &[usize],
        unmoved: &dyn Fn(&Staging, usize) -> Result<()>,
    ) -> Result<Vec<(usize, Symptom)>> {
        let (criteria, mut found) = (Criteria { compares_output: false, ..criteria }, Vec::new());
        self.workload.monitor.step("looking for a file that must stay as it is");
        files.iter().try_for_each(|&file| unmoved(&self.staging, file))?;
        if self.symptom(criteria)?.is_none() {
            return Ok(found);
        }
        self.staging.put_originals()?;
        for &file in files {
            unmoved(&self.staging, file)?;
            let Some(symptom) = self.symptom(criteria)? else { continue };
            let repeats = self.symptom(criteria)?.is_some();
            self.staging.put_original(file)?;
            if repeats && self.symptom(criteria)?.is_none() {
                found.push((file, symptom));
            }
        }
        Ok(found)
    }

    /// Whether the last failure was the fault of moving `suspects`. If not, the last run was of all of them moved.
    pub fn confirm<T>(
        &mut self,
        symptom: Symptom,
        criteria: Criteria,
        suspects: &[T],
        rewrite: Rewrite<T>,
    ) -> Result<bool> {
        self.workload.monitor.step(&format!("the command {symptom}; making sure"));
        self.staging.put_originals()?;
        let again = "when it is run again with the original binary; make it repeatable, or give --no-check";
        let original = self.must_pass(Conditions::default(), again)?;
        if symptom == Symptom::Output && !self.prints_the_same(&original) {
            return Ok(self.distrust_output());
        }
        rewrite(&self.staging, suspects)?;
        let any_change = "after any rewrite, even one that moves no function; does it check its own file?";
        let unmoved = self.must_pass(self.conditions(criteria), any_change)?;
        if symptom == Symptom::Output {
            let is_real = self.prints_the_same(&unmoved) && self.output_follows_the_build(criteria, rewrite)?;
            return Ok(is_real || self.distrust_output());
        }
        rewrite(&self.staging, &[])?;
        for attempt in 0..4 {
            if self.symptom(criteria.for_finding(symptom))?.is_some() {
                self.passes_needed = if attempt == 0 { self.passes_needed } else { PASSES_IF_ERRATIC };
                return Ok(true);
            }
        }
        self.warnings.push(format!("the command {symptom} now and then; it passed when it was run again"));
        Ok(false)
    }

    fn output_follows_the_build<T>(&mut self, criteria: Criteria, rewrite: Rewrite<T>) -> Result<bool> {
        let long = 2 * self.original_time().unwrap_or_default() + Duration::from_secs(1);
        for hindered_for in [long, Duration::ZERO, Duration::ZERO] {
            rewrite(&self.staging, &[])?;
            if self.symptom(criteria)?.is_none() {
                return Ok(false);
            }
            self.staging.put_originals()?;
            let original = self.run(Conditions { hindered_for, ..Conditions::default() })?;
            if original.failure.is_none() && !self.prints_the_same(&original) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether a build that has shown `symptom` has passed after all, now that the controls have run.
    pub fn excuses(&self, symptom: Symptom) -> bool {
        symptom == Symptom::Output && !self.is_output_steady && self.passes_needed == 1
    }

    /// Always false, as the answer to whether a failure was real.
    fn distrust_output(&mut self) -> bool {
        self.is_output_steady = false;
        self.warnings.push("the command's output varies even when no code moves; only its status was checked".into());
        false
    }

    /// Finds the functions without which the others can move, given that moving all `suspects` ends in `symptom`.
    /// Where only several together do harm, the last of them in the list is blamed.
    pub fn bisect<T: Copy>(
        &mut self,
        mut symptom: Symptom,
        criteria: Criteria,
        suspects: &[T],
        rewrite: Rewrite<T>,
    ) -> Result<Vec<(T, Symptom)>> {
        let criteria = criteria.for_finding(symptom);
        let (mut culprits, mut good) = (Vec::new(), 0);
        loop {
            let found = culprits.len();
            let mut symptom_of_first = |count: usize, culprits: &[(T, Symptom)]| {
                let step = format!("looking for the function at fault: {found} found, run {}", self.runs + 1);
                self.workload.monitor.step(&step);
                let held = culprits.iter().map(|&(id, _)| id).chain(suspects[count..].iter().copied());
                rewrite(&self.staging, &held.collect::<Vec<_>>())?;
                self.symptom(criteria)
            };
            let mut bad = suspects.len();
            if found > 0 {
                let Some(remaining) = symptom_of_first(bad, &culprits)? else { return Ok(culprits) };
                symptom = remaining;
            }
            ensure!(found < MAX_CULPRITS, "over {MAX_CULPRITS} functions break the command when they move; use --skip");
            while bad - good > 1 {
                let middle = good.midpoint(bad);
                *if symptom_of_first(middle, &culprits)?.is_some() { &mut bad } else { &mut good } = middle;
            }
            // One chance result is enough to send a binary search astray.
            let is_clear = good < bad && symptom_of_first(good, &culprits)?.is_none();
            match symptom_of_first(bad, &culprits)?.filter(|_| is_clear) {
                Some(symptom) => culprits.push((suspects[good], symptom)),
                None if symptom == Symptom::Output => {
                    self.distrust_output();
                    return Ok(Vec::new());
                }
                None => bail!("the command `{}` {symptom} too erratically to find a cause", self.workload.command),
            }
            good = bad;
        }
    }
}
