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

mod process;

use std::fmt;
use std::fs::File;
use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::{CommandTemplate, Monitor, Stage};
use crate::program::FunctionId;
use process::{Conditions, Run};

/// Each costs a search. A program with more needs a `--skip` for the whole kind.
const MAX_CULPRITS: usize = 64;
/// How many passes clear a build once a failure has come and gone.
const PASSES_IF_ERRATIC: u32 = 8;

/// What a command does with a rewritten binary and not with the original.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Status(ExitStatus),
    Hang,
    Output,
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Status(status) => write!(out, "fails ({status})"),
            Self::Hang => out.write_str("hangs"),
            Self::Output => out.write_str("prints something else"),
        }
    }
}

/// Puts a rewrite on the stage that leaves the given functions alone.
pub type Rewrite<'r> = dyn FnMut(&Stage, &[FunctionId]) -> Result<()> + 'r;

/// What a build has to live up to.
#[derive(Clone, Copy)]
pub struct Standard {
    /// How many times slower than the original it may be without counting as hung.
    pub slowdown: u32,
    pub compares_output: bool,
}

/// A command that passes with the original binary.
pub struct Trial<'t> {
    pub stage: Stage<'t>,
    pub command: &'t CommandTemplate,
    input: Option<&'t Path>,
    original: &'t Path,
    monitor: &'t Monitor,
    /// `None` if the original was not run, and there is nothing to compare with.
    baseline: Option<Run>,
    is_output_steady: bool,
    passes_needed: u32,
    pub runs: u32,
    pub warnings: Vec<String>,
}

impl<'t> Trial<'t> {
    pub fn new(
        command: &'t CommandTemplate,
        input: Option<&'t Path>,
        original: &'t Path,
        monitor: &'t Monitor,
    ) -> Result<Self> {
        Ok(Self {
            stage: Stage::new(original, monitor)?,
            command,
            input,
            original,
            monitor,
            baseline: None,
            is_output_steady: true,
            passes_needed: 1,
            runs: 0,
            warnings: Vec::new(),
        })
    }

    pub fn run_original(&mut self) -> Result<()> {
        self.monitor.step("running the command on the original");
        self.stage.put(self.original)?;
        self.baseline = Some(self.must_pass(Conditions::default(), "with the original binary")?);
        Ok(())
    }

    fn run(&mut self, conditions: Conditions) -> Result<Run> {
        self.runs += 1;
        let input = self.input.map(File::open).transpose().context("cannot open the command's input")?;
        let run = process::run(self.command.command(self.stage.path()), input, conditions, self.monitor);
        run.with_context(|| format!("cannot run the command `{}`", self.command))
    }

    /// Runs what is on the stage. Failing is an error, which `circumstance` helps to explain.
    pub fn must_pass(&mut self, conditions: Conditions, circumstance: &str) -> Result<Run> {
        let run = self.run(conditions)?;
        let Some(failure) = ending(&run) else { return Ok(run) };
        let last_words: String = run.last_words.lines().map(|line| format!("\n  | {line}")).collect();
        bail!("the command `{}` {failure} {circumstance}{last_words}", self.command)
    }

    fn conditions(&self, standard: Standard) -> Conditions {
        const SPARE_TIME: Duration = Duration::from_secs(5);
        const SPARE_OUTPUT: u64 = 256 << 20;
        let limits = |baseline: &Run| {
            (baseline.time * standard.slowdown + SPARE_TIME, baseline.output_size.saturating_mul(4) + SPARE_OUTPUT)
        };
        Conditions { limits: self.baseline.as_ref().map(limits), ..Conditions::default() }
    }

    fn prints_the_same(&self, run: &Run) -> bool {
        self.baseline.as_ref().is_none_or(|baseline| baseline.digest == run.digest)
    }

    /// Runs what is on the stage.
    pub fn failure(&mut self, standard: Standard) -> Result<Option<Failure>> {
        for _ in 0..self.passes_needed {
            let run = self.run(self.conditions(standard))?;
            let differs = standard.compares_output && self.is_output_steady && !self.prints_the_same(&run);
            if let Some(failure) = ending(&run).or(differs.then_some(Failure::Output)) {
                return Ok(Some(failure));
            }
        }
        Ok(None)
    }

    /// Whether the last failure was the fault of moving `suspects`. If not, the last run was of all of them moved.
    pub fn confirm(
        &mut self,
        failure: Failure,
        standard: Standard,
        suspects: &[FunctionId],
        rewrite: &mut Rewrite,
    ) -> Result<bool> {
        self.monitor.step(&format!("the command {failure}; making sure"));
        self.stage.put(self.original)?;
        let again = "when it is run again with the original binary; make it repeatable, or give --no-check";
        let original = self.must_pass(Conditions::default(), again)?;
        if failure == Failure::Output && !self.prints_the_same(&original) {
            return Ok(self.distrust_output());
        }
        rewrite(&self.stage, suspects)?;
        let any_change = "after any rewrite, even one that moves no function; does it check its own file?";
        let unmoved = self.must_pass(self.conditions(standard), any_change)?;
        if failure == Failure::Output {
            let is_real = self.prints_the_same(&unmoved) && self.output_follows_the_build(standard, rewrite)?;
            return Ok(is_real || self.distrust_output());
        }
        rewrite(&self.stage, &[])?;
        for attempt in 0..4 {
            if self.failure(Standard { compares_output: false, ..standard })?.is_some() {
                self.passes_needed = if attempt == 0 { self.passes_needed } else { PASSES_IF_ERRATIC };
                return Ok(true);
            }
        }
        self.warnings.push(format!("the command {failure} now and then; it passed when it was run again"));
        Ok(false)
    }

    fn output_follows_the_build(&mut self, standard: Standard, rewrite: &mut Rewrite) -> Result<bool> {
        let time = self.baseline.as_ref().map_or(Duration::ZERO, |baseline| baseline.time);
        for hindered_for in [2 * time + Duration::from_secs(1), Duration::ZERO, Duration::ZERO] {
            rewrite(&self.stage, &[])?;
            if self.failure(standard)?.is_none() {
                return Ok(false);
            }
            self.stage.put(self.original)?;
            let original = self.run(Conditions { limits: None, hindered_for })?;
            if ending(&original).is_none() && !self.prints_the_same(&original) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Always false, as the answer to whether a failure was real.
    fn distrust_output(&mut self) -> bool {
        self.is_output_steady = false;
        self.warnings.push("the command's output varies even when no code moves; only its status was checked".into());
        false
    }

    /// Finds the functions without which the others can move, given that moving all `suspects` ends in `failure`.
    /// Where only several together do harm, the last of them in the list is blamed.
    pub fn bisect(
        &mut self,
        mut failure: Failure,
        standard: Standard,
        suspects: &[FunctionId],
        rewrite: &mut Rewrite,
    ) -> Result<Vec<(FunctionId, Failure)>> {
        // The output has been put to the controls only if it was what failed.
        let standard = Standard { compares_output: failure == Failure::Output, ..standard };
        let (mut culprits, mut good) = (Vec::new(), 0);
        loop {
            let found = culprits.len();
            let mut failure_of_first = |count: usize, culprits: &[(FunctionId, Failure)]| {
                self.monitor.step(&format!("looking for the function at fault: {found} found, run {}", self.runs + 1));
                let held = culprits.iter().map(|&(id, _)| id).chain(suspects[count..].iter().copied());
                rewrite(&self.stage, &held.collect::<Vec<_>>())?;
                self.failure(standard)
            };
            let mut bad = suspects.len();
            if found > 0 {
                let Some(remaining) = failure_of_first(bad, &culprits)? else { return Ok(culprits) };
                failure = remaining;
            }
            ensure!(found < MAX_CULPRITS, "over {MAX_CULPRITS} functions break the command when they move; use --skip");
            while bad - good > 1 {
                let middle = good.midpoint(bad);
                *if failure_of_first(middle, &culprits)?.is_some() { &mut bad } else { &mut good } = middle;
            }
            // One chance result is enough to send a binary search astray.
            let is_clear = good < bad && failure_of_first(good, &culprits)?.is_none();
            match failure_of_first(bad, &culprits)?.filter(|_| is_clear) {
                Some(failure) => culprits.push((suspects[good], failure)),
                None if failure == Failure::Output => {
                    self.distrust_output();
                    return Ok(Vec::new());
                }
                None => bail!("the command `{}` {failure} too erratically to find a cause", self.command),
            }
            good = bad;
        }
    }
}

fn ending(run: &Run) -> Option<Failure> {
    run.status.map_or(Some(Failure::Hang), |status| (!status.success()).then_some(Failure::Status(status)))
}
