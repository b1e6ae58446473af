//! A post-link optimizer for Linux ELF binaries.
//!
//! It copies a program's hot code into a new segment, in an order that suits the processor, and leaves the old code
//! valid where it is. The jobs work on paths: [`Optimize`], [`Instrument`], [`Record`], [`Merge`], [`Inspect`],
//! [`Verify`], [`Compare`], [`Link`] and [`Bolt`]. Make one with `new`, change its fields, and `run` it. It prints nothing, and it
//! either replaces all its outputs or leaves them as they were.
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

#![warn(missing_docs)]

mod address;
mod arch;
mod bolt;
mod compare;
mod dwarf;
pub mod elf;
mod instrument;
mod job;
mod layout;
mod link;
mod map;
mod matching;
mod names;
mod optimize;
mod package;
mod profile;
mod program;
mod record;
mod run;
mod unwind;
pub mod verify;

pub use bolt::command::BoltTool;
pub use compare::report::*;
pub use compare::{printable, readable_name};
pub use dwarf::DebugFiles;
pub use job::*;
pub use layout::Weights;
pub use matching::{MatchReport, MatchStage, StageShare, Unmatched};
pub use optimize::Settings;
pub use run::timing::{Clock, Timing, TimingPlan, Verdict};
pub use run::{CommandTemplate, Metric, Monitor, Ready, Usage};
