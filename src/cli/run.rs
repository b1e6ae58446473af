//! `relayout run`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use clap::Args;
use relayout::Overlay;

use super::console::Console;

const EXAMPLES: &str = "\
Examples:
  relayout optimize --all -o overlay -- clang++ -O2 -c typical.cpp
  relayout run overlay -- make -j8

Nothing is installed, and no other process is affected. The exit status is the command's.";

/// Run a command with the files of an overlay in place of the installed ones
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct RunArgs {
    /// A folder that `relayout optimize --all` wrote
    overlay: PathBuf,
    /// What to run
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Becomes the command. No other thread may have been started, or there could be no user namespace.
pub fn run(arguments: RunArgs) -> ExitCode {
    let mut command = Command::new(&arguments.command[0]);
    let error = Overlay::open(&arguments.overlay).map(|overlay| {
        overlay.apply(command.args(&arguments.command[1..]));
        anyhow::Error::new(command.exec()).context(format!("cannot run {}", arguments.command[0].display()))
    });
    Console::new(true).error(&error.unwrap_or_else(|error| error));
    ExitCode::FAILURE
}
