//! Which cases are tried with which toolchains.
//!
//! Run-time libraries and static linking change what lies around the code, and hardly depend on the other choices.
//! So each appears in a few builds, not in all combinations.

use super::{Case, Toolchain, Trial, for_each_in_parallel};

const MORE_FOR_X86: [&str; 4] = [
    "clang+bfd+pie+compiler-rt",
    "clang+lld+nopie+libunwind",
    "gcc+bfd+nopie+static",
    "clang+lld+pie+static+libunwind",
];

const FOR_ARM: [&str; 5] = [
    "arm+gcc+bfd+pie",
    "arm+clang+lld+pie+protected",
    "arm+clang+bfd+nopie+compiler-rt",
    "arm+gcc+bfd+nopie+static",
    "arm+clang+lld+pie+static+libunwind+protected",
];

fn chosen_among(names: &[&str]) -> impl Iterator<Item = Toolchain> {
    names.iter().map(|words| Toolchain::named(words)).filter(|toolchain| toolchain.is_chosen())
}

/// The builds for x86-64 that `$TOOLCHAINS` allows.
pub fn x86_builds() -> Vec<Toolchain> {
    Toolchain::chosen().into_iter().chain(chosen_among(&MORE_FOR_X86)).collect()
}

/// The builds for AArch64, and those with the words in `more`, that `$TOOLCHAINS` allows.
pub fn arm_builds(more: &[&str]) -> Vec<Toolchain> {
    chosen_among(&FOR_ARM).chain(chosen_among(more)).collect()
}

/// Tries each case in `testbins/GROUP` that `$HAZARDS` allows with each toolchain that suits it, and then has
/// `inspect` look at the files.
#[track_caller]
pub fn rewrite_all(group: &str, toolchains: &[Toolchain], inspect: impl Fn(&Trial, Toolchain) + Sync) {
    let mut cases = Case::all_in(group);
    if let Ok(names) = std::env::var("HAZARDS") {
        cases.retain(|case| names.split(',').any(|name| case.name == format!("{group}/{name}")));
    }
    let pairs = toolchains.iter().flat_map(|&toolchain| cases.iter().map(move |case| (case, toolchain)));
    let matrix: Vec<_> = pairs.filter(|&(case, toolchain)| case.suits(toolchain)).collect();
    let name = |(case, toolchain): &(&Case, Toolchain)| format!("{} with {toolchain}", case.name);
    for_each_in_parallel(&matrix, name, |&(case, toolchain)| {
        let trial = Trial::build(case, toolchain);
        trial.run();
        inspect(&trial, toolchain);
    });
}
