//! A post-link optimizer for Linux ELF binaries.

pub mod arch;
pub mod elf;
pub mod layout;
pub mod names;
pub mod profile;
pub mod program;
