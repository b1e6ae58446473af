//! Rewrites every program in `testbins/hazards`, built with every toolchain, and requires the original's output.
//!
//! `HAZARDS=musttail,relr` and `TOOLCHAINS=gcc+bfd+pie,clang+lld` choose a part of the matrix.

#[macro_use]
mod common;

use common::*;

#[test]
fn rewritten_programs_behave_like_their_originals() {
    rewrite_all("hazards", &x86_builds(), |_, _| {});
}
