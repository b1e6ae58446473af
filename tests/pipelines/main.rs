//! Release builds with relayout in them: pipelines written for BOLT, and the link step.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod bolt;
mod link;
mod site;
