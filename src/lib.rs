//! A post-link optimizer for Linux ELF binaries.

pub mod elf;
pub mod layout;
pub mod names;
pub mod profile;
