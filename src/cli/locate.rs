//! `relayout locate`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use relayout::{Locate, OriginalAddress};

use super::console::Console;

const EXAMPLES: &str = "\
Examples:
  relayout locate app.fast 0x2051a4 0x2077f0
  relayout locate app.fast

Addresses are those of the file: take off the address at which it was loaded, if it can load anywhere.
For a return address in a backtrace, give the one before it.";

/// Find addresses of an optimized binary in its original, and that one's build id
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct LocateArgs {
    /// What `relayout optimize` wrote, stripped or not
    after: PathBuf,
    /// In hexadecimal, with or without 0x
    #[arg(value_name = "ADDRESS", value_parser = hexadecimal)]
    addresses: Vec<u64>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

fn hexadecimal(text: &str) -> Result<u64> {
    let text = text.trim().to_ascii_lowercase();
    u64::from_str_radix(text.strip_prefix("0x").unwrap_or(&text), 16).context("it is no hexadecimal address")
}

pub fn run(arguments: LocateArgs, console: &Console) -> Result<()> {
    let found = Locate::new(arguments.after, arguments.addresses).run()?;
    if arguments.json {
        return console.print_json(&found);
    }
    console.print(|out| {
        writeln!(out, "build id {}", found.original_build_id.as_deref().unwrap_or("none"))?;
        for &OriginalAddress { address, original, inlined_at, .. } in &found.addresses {
            let original = original.map_or("none".into(), |original| format!("{original:#x}"));
            let call = inlined_at.map(|call| format!(" inlined at {call:#x}")).unwrap_or_default();
            writeln!(out, "{address:#x} {original}{call}")?;
        }
        Ok(())
    })
}
