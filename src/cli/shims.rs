//! `relayout shims`: links under whose names relayout acts as other tools.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Args;
use relayout::BoltTool;

use super::console::Console;
use super::link::CC_NAME;

const EXAMPLES: &str = "\
Examples:
  relayout shims ~/shims
  PATH=~/shims:$PATH cargo pgo bolt build";

/// Make llvm-bolt, perf2bolt, merge-fdata and relayout-cc in a folder
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct ShimsArgs {
    /// The folder to put first on PATH; created if it is missing
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub fn run(ShimsArgs { folder }: ShimsArgs, console: &Console) -> Result<()> {
    let own_path = env::current_exe().context("cannot find relayout's own file")?;
    let names = BoltTool::ALL.into_iter().flat_map(BoltTool::file_names);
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
    let names = BoltTool::ALL.map(BoltTool::name).join(", ");
    console.tell(|out| writeln!(out, "Made {names} and {CC_NAME} in {}", folder.display()))
}
