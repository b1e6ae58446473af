//! Execution profiles: one model, a file per format, and merging. Knows no binary.

mod model;

pub use model::*;
