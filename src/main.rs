//! The command line.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use relayout::elf::{Elf, MappedFile};
use relayout::instrument::{Destination, instrument};
use relayout::matching::Matching;
use relayout::optimize::{Settings, optimize};
use relayout::profile;
use relayout::program::Program;

#[derive(Parser)]
struct Arguments {
    command: String,
    binary: PathBuf,
    #[arg(short)]
    output: PathBuf,
    #[arg(short, long)]
    profile: Option<PathBuf>,
    #[arg(long)]
    atomic: bool,
    #[arg(long)]
    assume_hot: bool,
    #[arg(long)]
    json: bool,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let file = MappedFile::open(&arguments.binary)?;
    let elf = Elf::parse(&file)?;
    let program = Program::load(&elf)?;
    let output = match &arguments.profile {
        Some(path) if arguments.command == "instrument" => {
            instrument(&program, &Destination::prepare(path)?, arguments.atomic)?.output
        }
        path => {
            let matching = match path {
                None => Matching::assume_hot(&program),
                Some(path) => Matching::new(&program, &profile::read(path)?, None)?,
            };
            let optimized = optimize(&program, matching, &Settings::default())?;
            let summary = optimized.summary;
            for pinned in summary.pinned.iter().take(5) {
                eprintln!("pinned {}: {}", program.function(pinned.function).label(), pinned.pin);
            }
            let json = serde_json::json!({
                "functions_moved": summary.moved.len(),
                "executed_share_moved": summary.executed_share_moved,
                "taken_branches_before": summary.taken_branches_before,
                "taken_branches_after": summary.taken_branches_after,
                "hot_bytes": summary.hot_bytes,
            });
            println!("{json}");
            optimized.output
        }
    };
    output.write(&mut File::create(&arguments.output)?)?;
    Ok(fs::set_permissions(&arguments.output, arguments.binary.metadata()?.permissions())?)
}
