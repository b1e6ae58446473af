//! Whole jobs on files: everything that the command line does, for other programs to call.
//!
//! A job is a plain struct. Make one with `new`, change its fields, and `run` it. It prints nothing, and it either
//! replaces its output in one step or leaves it as it was.

mod binary;
mod command;
mod draft;
mod inspect;
mod instrument;
mod merge;
mod monitor;
mod optimize;
mod skip;
mod stage;

pub use command::CommandTemplate;
pub use draft::{Draft, Replace};
pub use inspect::{FragmentInfo, FunctionInfo, Inspect, Inspection};
pub use instrument::{Instrument, InstrumentSummary};
pub use merge::Merge;
pub use monitor::Monitor;
pub use optimize::{Optimize, OptimizeSummary, PinnedFunction};
pub use skip::Skip;
pub use stage::Stage;
