//! Rewrites every program in `testbins/hazards`, built with every toolchain, and requires the original's output.
//!
//! `HAZARDS=musttail,relr` and `TOOLCHAINS=gcc+bfd+pie,clang+lld` choose a part of the matrix.

#[macro_use]
mod common;

use common::*;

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

#[test]
fn rewritten_programs_behave_like_their_originals() {
    let name = |(case, toolchain): &(Case, Toolchain)| format!("{} with {toolchain}", case.name);
    for_each_in_parallel(&matrix(), name, |&(ref case, toolchain)| Trial::build(case, toolchain).run());
}
