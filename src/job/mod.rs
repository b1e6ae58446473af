//! Whole jobs on files: everything that the command line does, for other programs to call.
//!
//! A job is a plain struct. Make one with `new`, change its fields, and `run` it. It prints nothing, and it either
//! replaces its output in one step or leaves it as it was.

mod binary;
mod command;
mod draft;
mod inspect;
mod instrument;
mod link;
mod merge;
mod monitor;
mod optimize;
mod overlap;
mod skip;
mod stage;
mod trial;
mod verify;

pub use command::CommandTemplate;
pub use draft::{Delivery, Draft, Replace};
pub use inspect::{FragmentInfo, FunctionInfo, Inspect, Inspection};
pub use instrument::{Instrument, InstrumentSummary, ProfileFile};
pub use link::{Link, Linked, expand_response_files};
pub use merge::Merge;
pub use monitor::Monitor;
pub use optimize::{Culprit, Optimize, OptimizeSummary, PinnedFunction, Tuning};
pub use skip::Skip;
pub use stage::Stage;
pub use verify::Verify;
