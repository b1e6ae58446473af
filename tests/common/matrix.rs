//! The toolchains that hazards are built with.
//!
//! Run-time libraries and static linking change what lies around the code, and hardly depend on the other choices.
//! So each appears in a few builds, not in all combinations.

use super::Toolchain;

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
