//! Other processes: where they run, how they are watched and timed, and what their behaviour says about a build.

pub mod arguments;
mod check;
mod command;
mod monitor;
mod output;
mod process;
mod staging;
mod statistics;
pub mod timing;

pub use check::{Check, Criteria};
pub use command::CommandTemplate;
pub use monitor::{Monitor, Temporary};
pub use process::{Conditions, Symptom, Usage, Workload};
pub use staging::Staging;
