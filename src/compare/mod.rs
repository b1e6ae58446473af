//! Before and after: figures, timing and the report.

mod statistics;
pub mod timing;
