//! Whole applications: folders, packages, installed files, and where a command's time goes.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod folders;
mod installed;
mod packages;
mod site;
mod time;
