//! Branch traces from running processes, with no hardware support.
//!
//! A timer sample gives a thread's registers. From there the recorder interprets the instructions that the thread is
//! about to run, on a private view of its memory, and counts their branches.

mod blocks;
mod events;
mod family;
mod files;
mod looks;
mod open_calls;
mod pace;
mod process;
mod recorder;
mod restless;
mod ring;
mod run_ahead;
mod schedule;
mod trace;
mod tracers;
mod walk;

pub use events::has_branch_stacks;
pub use process::has_ended;
pub use recorder::Recorder;
pub use tracers::Harvest;
