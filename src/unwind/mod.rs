//! Unwind and exception tables.

pub mod encoding;
pub mod frames;
pub mod lsda;
pub mod rows;
pub mod sframe;
pub mod table;
