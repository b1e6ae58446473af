//! What the integration tests share: building test programs, running commands, and looking into the results.
//!
//! ```ignore
//! #[macro_use]
//! mod common;
//! use common::*;
//!
//! let dir = Scratch::new();
//! let original = Case::named("hazards/musttail").build(Toolchain::DEFAULT, &dir.join("original"));
//! let optimized = dir.join("optimized");
//! optimize(&original, &train(&original, &[]), &optimized);
//! assert_eq!(command![&optimized, "full"].ok(), command![&original, "full"].ok());
//! assert_new_code_runs(&optimized, |copy| command![copy]);
//! ```
//!
//! Every helper panics when something goes wrong, and says what it ran.

// Each test file is a crate of its own, and uses only some of these.
#![allow(dead_code, unused_imports, unused_macros)]

#[macro_use]
mod process;
mod case;
mod image;
mod map;
mod matrix;
mod profile;
mod scratch;
mod toolchain;
mod trial;

use std::path::{Path, PathBuf};

pub use case::Case;
pub use image::{Image, NEW_CODE, assert_new_code_runs, assert_old_code_is_idle, new_arm_instructions};
pub use map::StoredMap;
pub use matrix::{arm_builds, x86_builds};
pub use process::{Outcome, Run, as_root, for_each_in_parallel, relayout_path};
pub use profile::edge_counts;
pub use scratch::{Scratch, with_suffix, write_executable};
pub use toolchain::{Compiler, LLVM_BIN, Linker, Linking, Machine, Runtime, Toolchain};
pub use trial::Trial;

/// A path under `testbins/`.
pub fn testbin(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("testbins").join(path)
}

pub fn instrument(binary: &Path, output: &Path, profile: &Path) {
    relayout!["instrument", binary, "-o", output, "--profile", profile].ok();
}

/// Runs an instrumented copy of `program` once and returns its profile. Both files are put beside the program.
pub fn train(program: &Path, arguments: &[&str]) -> PathBuf {
    let (counting, profile) = (with_suffix(program, ".counting"), with_suffix(program, ".profile"));
    instrument(program, &counting, &profile);
    command![counting].args(arguments).ok();
    profile
}

/// Returns the summary that `--json` prints.
pub fn optimize(binary: &Path, profile: &Path, output: &Path) -> serde_json::Value {
    relayout!["optimize", binary, "-o", output, "-p", profile, "--json"].json()
}

/// A function that fails verification only costs a warning, which must not hide a fault of the optimizer.
#[track_caller]
pub fn assert_is_verified(summary: &serde_json::Value) {
    assert!(!summary["warnings"].to_string().contains("failed verification"), "{}", summary["warnings"]);
}

/// The functions called `name` in the output of `inspect --json`.
pub fn functions_named<'a>(inspection: &'a serde_json::Value, name: &str) -> Vec<&'a serde_json::Value> {
    let functions = inspection["functions"].as_array().expect("inspect lists functions");
    functions.iter().filter(|function| function["name"] == name).collect()
}

/// How often the one function called `name` was entered, according to `profile`.
pub fn entries(binary: &Path, profile: &Path, name: &str) -> u64 {
    let inspection = relayout!["inspect", binary, "-p", profile, "--json"].json();
    let [function] = functions_named(&inspection, name)[..] else {
        panic!("not exactly one function is called {name}")
    };
    function["entries"].as_u64().unwrap_or_else(|| panic!("no count of entries in {function}"))
}
