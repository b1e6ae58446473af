//! Execution profiles: one model, its arithmetic, and a file per format. Knows no binary.
//!
//! Each format has a `recognises` and a `parse`, which take the content of a file. `job::profiles` lists them all.

pub mod counters;
pub mod gcov;
pub mod llvm_samples;
mod loss;
mod model;
pub mod native;
pub mod perf;
pub mod propeller;
mod sum;
pub mod text;
pub mod wire;

pub use loss::Loss;
pub use model::*;
pub(crate) use sum::summed;
pub use sum::{ByBlock, ByRecord, Keyed, Listed, RecordId, Sum, add, fold_equal_keys, scaled, total};
