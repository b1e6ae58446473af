//! AutoFDO profiles, which count by source line, put onto blocks through the binary's DWARF.
//!
//! A position is a line relative to its function's first, so it outlives edits elsewhere in the file and any change of
//! compiler. But a line's code is spread over many blocks, and its count is that of the hottest. So a block takes the
//! largest count among its lines, and flow inference is free to lower it.

mod attach;
mod lines;
mod lookup;
mod split;

pub use attach::attach;
pub use lines::{has_lines, unit_names};
