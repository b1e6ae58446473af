//! The output file: the input, patched, with segments appended.
//!
//! ```text
//! header, program headers | old loaded bytes | new code | new read-only data | unloaded sections | section headers
//! ```
//!
//! Strip tools rebuild a file from its sections, so every new byte is covered by one, and the program headers
//! stay right behind the ELF header, the only place where all of those tools expect them.

mod headers;
mod offsets;
mod room;
mod sections;
mod write;

pub use room::Needs;
pub use sections::{Output, Patch};
