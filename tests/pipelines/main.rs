//! Release builds with relayout in them: pipelines written for BOLT, the link step, Cargo, and what follows a release.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod bolt;
mod cargo;
mod debug_files;
mod link;
mod locate;
mod site;
