//! Rewrites every program in `testbins/hazards`, built with every toolchain, and requires the original's output.
//!
//! `HAZARDS=musttail,relr` and `TOOLCHAINS=gcc+bfd+pie,clang+lld` choose a part of the matrix.

#[macro_use]
mod common;

use std::path::{Path, PathBuf};

use common::*;

/// Training takes the usual paths; `full` also takes those that training never saw.
const USUAL: &[&str] = &[];
const FULL: &[&str] = &["full"];

fn matrix() -> Vec<(Case, Toolchain)> {
    let names = std::env::var("HAZARDS").ok();
    let chosen = |case: &Case| {
        names.as_ref().is_none_or(|names| names.split(',').any(|name| case.name == format!("hazards/{name}")))
    };
    let mut matrix = Vec::new();
    for toolchain in Toolchain::chosen() {
        let cases = Case::all_in("hazards").into_iter().filter(|case| chosen(case) && !case.has("skip", toolchain));
        matrix.extend(cases.map(|case| (case, toolchain)));
    }
    matrix
}

/// One case, built with one toolchain. Each version of its binaries has a folder of its own.
struct Trial<'a> {
    case: &'a Case,
    toolchain: Toolchain,
    dir: Scratch,
}

impl<'a> Trial<'a> {
    fn build(case: &'a Case, toolchain: Toolchain) -> Trial<'a> {
        let dir = Scratch::new();
        case.build(toolchain, &dir.join("original"));
        Trial { case, toolchain, dir }
    }

    fn path(&self, version: &str, binary: &str) -> PathBuf {
        self.dir.folder(version).join(binary)
    }

    fn output(&self, version: &str, arguments: &[&str]) -> String {
        command![self.path(version, "prog")].args(arguments).ok()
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
            command!["strip", self.path(version, &binary), "-o", self.path(&stripped, &binary)].ok();
        }
        for version in [version, &stripped] {
            assert_eq!(self.output(version, FULL), expected, "the output of {}", self.path(version, "prog").display());
        }
        for binary in self.case.binaries() {
            assert_new_code_runs(&self.path(&stripped, &binary), |_| command![self.path(&stripped, "prog")]);
        }
    }

    /// Requires that the functions which the case names were moved, or were left alone.
    fn check_functions(&self, version: &str) {
        let (original, rewritten) = (self.path("original", "prog"), self.path(version, "prog"));
        let moves = self.case.words("moves", self.toolchain);
        if !moves.is_empty() {
            let moves: Vec<&str> = moves.iter().map(String::as_str).collect();
            assert_old_code_is_idle(&original, &rewritten, &moves, |program| command![program]);
        }
        let (before, after) = (Image::read(&original), Image::read(&rewritten));
        for name in self.case.words("stays", self.toolchain) {
            assert!(!before.symbols(&name).is_empty(), "there is no function {name}");
            assert_eq!(after.symbols(&name), before.symbols(&name), "{name} was moved in {}", rewritten.display());
        }
    }

    fn rewrite_in_steps(&self) {
        let expected = self.output("original", FULL);
        let optimize_all = |version: &str| {
            self.make(version, |original, output, profile| drop(optimize(original, profile, output)));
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
            relayout!["optimize", original, "-o", output, "--assume-hot"].ok();
        });
        self.check("all-hot", &expected);
    }

    /// For hazards that no analysis can see: `optimize` must notice the failure and pin its cause.
    fn rewrite_with_command(&self) {
        let (original, output) = (self.path("original", "prog"), self.path("checked", "prog"));
        relayout!["optimize", original, "-o", output, "--", "{}"].ok();
        self.check("checked", &self.output("original", FULL));
        self.check_functions("checked");
    }

    fn expect_refusal(&self, reason: &str) {
        self.output("original", FULL);
        let output = self.path("refused", "prog");
        let outcome = relayout!["optimize", self.path("original", "prog"), "-o", output, "--", "{}"].outcome();
        assert!(outcome.status.code() == Some(1) && outcome.stderr.contains(reason), "no {reason:?} in: {outcome}");
        assert!(!output.exists(), "a refusal left an output");
    }
}

#[test]
fn rewritten_programs_behave_like_their_originals() {
    let name = |(case, toolchain): &(Case, Toolchain)| format!("{} with {toolchain}", case.name);
    for_each_in_parallel(&matrix(), name, |&(ref case, toolchain)| {
        let trial = Trial::build(case, toolchain);
        if case.has("refused", toolchain) {
            trial.expect_refusal(&case.words("refused", toolchain).join(" "));
        } else if case.has("check-by-running", toolchain) {
            trial.rewrite_with_command();
        } else {
            trial.rewrite_in_steps();
        }
    });
}
