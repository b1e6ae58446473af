//! A post-link optimizer for Linux ELF binaries.

pub mod arch;
pub mod compare;
pub mod elf;
pub mod emit;
pub mod instrument;
pub mod job;
pub mod layout;
pub mod matching;
pub mod names;
pub mod optimize;
pub mod profile;
pub mod program;

pub use job::*;
pub mod verify;
