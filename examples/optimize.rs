//! Trains and optimizes a program from Rust.
//!
//! ```sh
//! cargo run --release --example optimize -- /usr/bin/gzip gzip.fast {} -c Cargo.lock
//! ```

use std::env;

use anyhow::{Context, Result};
use relayout::{CommandTemplate, Monitor, Optimize};

fn main() -> Result<()> {
    let mut words = env::args_os().skip(1);
    let (binary, output) = words.next().zip(words.next()).context("usage: optimize BINARY OUT COMMAND...")?;

    let mut job = Optimize::new(binary, output);
    job.command = Some(CommandTemplate::new(words)?);
    let summary = job.run(&Monitor::new(|step| eprintln!("{step}")))?;

    println!("moved {} of {} functions", summary.functions_moved, summary.functions);
    for pinned in &summary.pinned {
        println!("left {} alone: {}", pinned.name, pinned.reason);
    }
    Ok(())
}
