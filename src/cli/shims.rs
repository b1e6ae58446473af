//! `relayout shims`: links under whose names relayout acts as other tools.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::Console;
use super::bolt::Tool;
use super::link::CC_NAME;

/// Distributions add the version of LLVM to the names, as in `llvm-bolt-22`.
const LLVM_VERSIONS: std::ops::RangeInclusive<u32> = 15..=24;

const EXAMPLES: &str = "\
Examples:
  relayout shims ~/shims
  PATH=~/shims:$PATH cargo pgo bolt build";

/// Make llvm-bolt, perf2bolt, merge-fdata and relayout-cc in a folder
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The folder to put first on PATH; created if it is missing
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub fn run(Arguments { folder }: Arguments, console: &Console) -> Result<ExitCode> {
    let own_path = env::current_exe().context("cannot find relayout's own file")?;
    let versioned = |name: &'static str| LLVM_VERSIONS.map(move |version| format!("{name}-{version}"));
    let names = Tool::ALL.iter().flat_map(|tool| versioned(tool.name()).chain([tool.name().into()]));
    let links: Vec<_> = names.chain([CC_NAME.into()]).map(|name| folder.join(name)).collect();
    let is_ours = |target: &Path| target == own_path || target.ends_with("relayout");
    for link in &links {
        let is_free = link.symlink_metadata().is_err() || link.read_link().is_ok_and(|target| is_ours(&target));
        ensure!(is_free, "{} exists and is not relayout's; choose another folder", link.display());
    }
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    for link in &links {
        let _ = fs::remove_file(link);
        symlink(&own_path, link).with_context(|| format!("cannot create {}", link.display()))?;
    }
    let names = Tool::ALL.map(Tool::name).join(", ");
    console.summarize(&(), false, |out| writeln!(out, "Made {names} and {CC_NAME} in {}", folder.display()))?;
    Ok(ExitCode::SUCCESS)
}
