//! The mapped input, and the writing of an output that extends it.

pub(crate) mod debug_sections;
mod file;
mod found;
mod headers;
mod mapped;
mod output;
mod packed;
mod relocations;
mod static_relocations;
mod symbols;

pub use file::Elf;
pub(crate) use file::{NEW_CODE_SECTION, OLD_TEXT_SECTION};
pub(crate) use found::FoundFile;
pub(crate) use headers::{ADDRESS_LIMIT, Section, Segment};
pub use mapped::MappedFile;
pub(crate) use output::{Needs, Output, Patch};
pub(crate) use relocations::{Relocation, RelocationKind, RelocationTypes};
pub(crate) use static_relocations::StaticRelocations;
pub(crate) use symbols::{Symbol, SymbolTable};
