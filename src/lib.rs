//! A post-link optimizer for Linux ELF binaries.
//!
//! It copies a program's hot code into a new segment, in an order that suits the processor, and leaves the old code
//! valid where it is. The jobs at the root work on paths: [`Optimize`], [`Instrument`], [`Merge`], [`Inspect`],
//! [`Verify`] and [`Link`]. The modules are the phases that they are made of.
//!
//! ```no_run
//! use relayout::{CommandTemplate, Monitor, Optimize};
//!
//! let mut job = Optimize::new("app", "app.fast");
//! job.command = Some(CommandTemplate::new(["{}", "--bench", "input.txt"])?);
//! let summary = job.run(&Monitor::default())?;
//! println!("moved {} functions", summary.functions_moved);
//! # anyhow::Ok(())
//! ```

pub mod address;
pub mod arch;
pub mod bolt;
pub mod compare;
pub mod dwarf;
pub mod elf;
pub mod instrument;
pub mod job;
pub mod layout;
pub mod link;
pub mod map;
pub mod matching;
pub mod names;
pub mod optimize;
pub mod profile;
pub mod program;
pub mod unwind;

pub use job::*;
pub mod verify;
