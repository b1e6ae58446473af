//! Telling whether a profile is for a binary that has just been linked.
//!
//! A build links much besides that program: probes, build scripts, tests and tools. They all have a `main`, and many
//! share a runtime library with it, so some of the profile nearly always matches.

use std::path::Path;

use anyhow::{Result, ensure};
use rustc_hash::FxHashSet;

use crate::job::profiles::Profile;
use crate::matching::{Annotated, Matching};
use crate::names;
use crate::profile::{BlockProfile, FunctionProfile};
use crate::program::Program;

/// How the names of the programs start that Cargo, Autoconf, CMake and Meson link for their own use.
const HELPER_NAMES: [&str; 4] = ["build_script_", "conftest", "cmTC_", "sanitycheck"];

/// A binary with less of the profiled code than this is taken for another program.
pub const LEAST_SHARE: f64 = 0.3;

/// Whether the path alone rules a binary out, which saves reading the profile.
pub fn is_helper(output: &Path) -> bool {
    let name = output.file_name().unwrap_or_default().to_string_lossy();
    HELPER_NAMES.iter().any(|start| name.starts_with(start))
        || output.iter().any(|part| part.to_string_lossy().starts_with("CompilerId") || part == "meson-private")
}

/// Fails if the program holds less than `least_share` of the profiled code.
pub fn ensure_for(program: &Program, profile: &Profile, matching: &Matching, least_share: f64) -> Result<()> {
    let main = matching.functions.iter().find(|function| program.function(function.cfg.function).name == "main");
    let whole = share_of_whole(matching, main);
    let share = if whole < least_share { whole.max(share_of_a_build(program, profile, matching, main)) } else { whole };
    ensure!(share >= least_share, "it holds only {}% of the profiled code", (100.0 * share).floor());
    Ok(())
}

/// A changed `main` shows nothing by its name.
fn share_of_whole(matching: &Matching, main: Option<&Annotated>) -> f64 {
    let weight = |function: &Annotated| function.executed_instructions() as f64;
    let doubtful = main.filter(|_| matching.report.functions_changed > 0).map_or(0.0, weight);
    matching.share_matched * (1.0 - doubtful / matching.functions.iter().map(weight).sum::<f64>().max(1.0))
}

/// A profile may be of a program and its libraries, of which this binary is a small part.
fn share_of_a_build(program: &Program, profile: &Profile, matching: &Matching, main: Option<&Annotated>) -> f64 {
    let matched = matching.functions.iter().map(|function| &program.function(function.cfg.function).name);
    let matched: FxHashSet<_> = matched.map(|name| names::canonical(name)).collect();
    let in_main: FxHashSet<_> =
        main.iter().flat_map(|main| main.cfg.blocks.iter()).map(|block| block.hash.loose).collect();
    let weight = BlockProfile::executed_instructions;
    let found = |function: &FunctionProfile| -> f64 {
        match function.identity.name.as_str() {
            "main" => function.blocks.iter().filter(|block| in_main.contains(&block.hash.loose)).map(weight).sum(),
            "" | "_start" => 0.0,
            name if matched.contains(&names::canonical(name)) => function.blocks.iter().map(weight).sum(),
            _ => 0.0,
        }
    };
    let share = |build: &[FunctionProfile]| {
        let total: f64 = build.iter().flat_map(|function| &function.blocks).map(weight).sum();
        build.iter().map(found).sum::<f64>() / total.max(1.0)
    };
    profile.functions.raw.chunk_by(|a, b| a.build == b.build).map(share).fold(0.0, f64::max)
}
