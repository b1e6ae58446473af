//! Other processes: where they run, how they are watched and timed, and what their behaviour says about a build.

pub mod arguments;
mod capture;
mod check;
mod command;
mod descendants;
mod keeper;
mod metric;
mod monitor;
mod output;
mod process;
mod ready;
mod server;
mod stage;
mod staging;
mod statistics;
pub mod timing;
mod watcher;

pub use check::{Check, Criteria};
pub use command::CommandTemplate;
pub use metric::Metric;
pub use monitor::{Monitor, Temporary};
pub use process::{Conditions, Symptom, Usage, Workload};
pub use ready::Ready;
pub use stage::{Installed, Stage};
pub use staging::Staging;
pub use watcher::{Watched, Watcher};
