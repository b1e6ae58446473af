//! Rewrites one test program in every way, and requires the original's output.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::*;

/// Training takes the usual paths; `full` also takes those that training never saw.
const USUAL: &[&str] = &[];
const FULL: &[&str] = &["full"];

/// One case, built with one toolchain. Each version of its binaries has a folder of its own.
pub struct Trial<'a> {
    case: &'a Case,
    toolchain: Toolchain,
    dir: Scratch,
}

impl<'a> Trial<'a> {
    pub fn build(case: &'a Case, toolchain: Toolchain) -> Trial<'a> {
        let dir = Scratch::new();
        case.build(toolchain, &dir.join("original"));
        Trial { case, toolchain, dir }
    }

    pub fn path(&self, version: &str, binary: &str) -> PathBuf {
        self.dir.folder(version).join(binary)
    }

    fn output(&self, version: &str, arguments: &[&str]) -> String {
        self.toolchain.run(&self.path(version, "prog")).args(arguments).ok()
    }

    /// Makes `version` of each binary by calling `make` with the original, the new path and the binary's profile.
    fn make(&self, version: &str, make: impl Fn(&Path, &Path, &Path)) {
        for binary in self.case.binaries() {
            make(&self.path("original", &binary), &self.path(version, &binary), &self.path("profiles", &binary));
        }
    }

    /// Requires the right output, from new code, both before and after `strip`.
    fn check(&self, version: &str, expected: &str) {
        let stripped = format!("{version}-stripped");
        for binary in self.case.binaries() {
            command![self.toolchain.strip(), self.path(version, &binary), "-o", self.path(&stripped, &binary)].ok();
        }
        for version in [version, &stripped] {
            assert_eq!(self.output(version, FULL), expected, "the output of {}", self.path(version, "prog").display());
        }
        for binary in self.case.binaries() {
            assert_new_code_runs(&self.path(&stripped, &binary), |_| self.toolchain.run(&self.path(&stripped, "prog")));
        }
    }

    /// Requires that the functions which the case names were moved, or were left alone.
    fn check_functions(&self, version: &str) {
        let (original, rewritten) = (self.path("original", "prog"), self.path(version, "prog"));
        let moves = self.case.words("moves", self.toolchain);
        if !moves.is_empty() {
            let moves: Vec<&str> = moves.iter().map(String::as_str).collect();
            assert_old_code_is_idle(&original, &rewritten, &moves, |program| self.toolchain.run(program));
        }
        let (before, after) = (Image::read(&original), Image::read(&rewritten));
        for name in self.case.words("stays", self.toolchain) {
            assert!(!before.symbols(&name).is_empty(), "there is no function {name}");
            assert_eq!(after.symbols(&name), before.symbols(&name), "{name} was moved in {}", rewritten.display());
        }
    }

    /// Rewrites the case in the way that its settings ask for.
    pub fn run(&self) {
        if self.case.has("refused", self.toolchain) {
            self.expect_refusal(&self.case.words("refused", self.toolchain).join(" "));
        } else if self.case.has("all-pinned", self.toolchain) {
            self.expect_all_pinned(&self.case.words("all-pinned", self.toolchain).join(" "));
        } else if self.case.has("check-by-running", self.toolchain) {
            self.rewrite_with_command();
        } else {
            self.rewrite_in_steps();
        }
    }

    fn rewrite_in_steps(&self) {
        let expected = self.output("original", FULL);
        let optimize_all = |version: &str| {
            self.make(version, |original, output, profile| assert_is_verified(&optimize(original, profile, output)));
            self.check(version, &expected);
            self.check_functions(version);
        };
        self.make("counting", instrument);
        assert_eq!(self.output("counting", USUAL), self.output("original", USUAL), "the output of the training run");
        optimize_all("usual-paths");

        // These runs add the rare paths to the profiles.
        self.check("counting", &expected);
        optimize_all("all-paths");

        self.make("all-hot", |original, output, _| {
            assert_is_verified(&relayout!["optimize", original, "-o", output, "--assume-hot", "--json"].json());
        });
        self.check("all-hot", &expected);
    }

    fn optimize_by_running(&self, original: &Path, output: &Path) -> Command {
        let (mut command, training) =
            (relayout!["optimize", original, "-o", output, "--"], self.toolchain.run("{}".as_ref()));
        command.arg(training.get_program()).args(training.get_args());
        command
    }

    /// For hazards that no analysis can see: `optimize` must notice the failure and pin its cause.
    fn rewrite_with_command(&self) {
        let (original, output) = (self.path("original", "prog"), self.path("checked", "prog"));
        self.optimize_by_running(&original, &output).ok();
        self.check("checked", &self.output("original", FULL));
        self.check_functions("checked");
    }

    fn expect_all_pinned(&self, reason: &str) {
        let (original, output) = (self.path("original", "prog"), self.path("pinned", "prog"));
        let summary = relayout!["optimize", original, "-o", output, "--assume-hot", "--json"].json();
        assert!(
            summary["functions_moved"] == 0 && summary["pinned_by_reason"].to_string().contains(reason),
            "{summary}"
        );
        assert_eq!(self.output("pinned", FULL), self.output("original", FULL));
    }

    fn expect_refusal(&self, reason: &str) {
        self.output("original", FULL);
        let output = self.path("refused", "prog");
        let outcome = self.optimize_by_running(&self.path("original", "prog"), &output).outcome();
        assert!(outcome.status.code() == Some(1) && outcome.stderr.contains(reason), "no {reason:?} in: {outcome}");
        assert!(!output.exists(), "a refusal left an output");
    }
}
