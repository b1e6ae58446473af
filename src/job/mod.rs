//! Whole jobs on files: everything that the command line does, for other programs to call.

mod binary;
mod bolt;
mod cargo;
mod compare;
mod draft;
mod inspect;
mod inspect_run;
mod instrument;
mod link;
mod locate;
mod merge;
mod optimize;
mod overlap;
mod overlay;
mod profiles;
mod required_match;
mod skip;
mod tree_output;
mod verify;

pub use bolt::{Bolt, BoltOutcome};
pub use cargo::{CargoBuild, CargoBuilt, CargoTrain, CargoTraining};
pub use compare::Compare;
pub use draft::{Delivery, Replace};
pub use inspect::{FragmentInfo, FunctionInfo, Inspect, Inspection};
pub use inspect_run::{InspectRun, LoadedFile, RunInspection};
pub use instrument::{Instrument, InstrumentSummary, InstrumentedFile, ProfileFile};
pub use link::{Link, Linked, PassReason};
pub use locate::{Locate, Locations, OriginalAddress};
pub use merge::Merge;
pub use optimize::{Culprit, FileStatus, FileSummary, Optimize, OptimizeSummary, PinnedFunction, Tuning};
pub use overlay::Overlay;
pub use profiles::{Format, Input};
pub use required_match::RequiredMatch;
pub use skip::Skip;
pub use verify::Verify;
