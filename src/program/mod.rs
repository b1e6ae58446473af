//! The binary as a program: functions and their fragments, control flow, jump tables, and the proofs that
//! allow a write to the old image.
//!
//! Loading makes one quick pass over all code and data. The control-flow graph of a function is built only on
//! request, since most functions of a large program are never moved.
//!
//! Each step is a value that later ones only read: `Loaded`, [`Program`], [`Pins`], and a [`Cfg`] for each function.

mod address_set;
mod arguments;
mod blocks;
mod callers;
mod cfg;
mod compiled;
mod data;
mod dispatch;
mod flags;
mod functions;
mod go;
mod handlers;
mod hash;
mod identity;
mod imports;
mod label_tables;
mod load;
mod loaded;
mod namers;
mod pin;
mod pins;
mod proofs;
mod reach;
mod references;
mod refusals;
mod regions;
mod returns;
mod scan;
mod services;
mod slots;
mod spare;
mod start_up;
mod tables;
#[cfg(test)]
pub mod tests;

pub use cfg::{Arrivals, Block, BlockHash, BlockId, Cfg, Exit, JumpTable, TableId};
pub use functions::{Function, FunctionId};
pub use imports::{Callee, Import};
pub use load::Program;
pub use loaded::build_of_id;
pub use pin::Pin;
pub use pins::Pins;
pub use proofs::Overwrite;
pub use reach::FarJump;
pub use regions::{CodeSymbol, RegionId};
pub use services::Service;
pub use slots::CalledSlots;
pub use spare::SpareRegister;
