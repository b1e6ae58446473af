//! The command lines of `llvm-bolt`, `perf2bolt` and `merge-fdata`, and what scripts expect of those tools.

mod functions;
mod options;
mod table;
mod tool;

pub use functions::FunctionLists;
pub use options::BoltOptions;
pub use tool::{BoltTool, DEFAULT_PROFILE, MARKER, VERSION, numbered_profile};
