//! `cargo-relayout`, the executable by which Cargo finds `cargo relayout`. `cargo install` makes no links, so this
//! hands over to the `relayout` beside it.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    let tool = env::current_exe().unwrap_or_default().with_file_name("relayout");
    let error = Command::new(&tool).arg0("cargo-relayout").args(env::args_os().skip(1)).exec();
    eprintln!("relayout: error: cannot run {}: {error}", tool.display());
    ExitCode::FAILURE
}
