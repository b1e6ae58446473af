//! Turns planned function bodies into a finished output. Each step is a type, which only the one before can make.
//!
//! 1. A [`Body`] lists a function's new code in order, with labels in place of addresses.
//! 2. [`Assembled`] is that as bytes, with its unwind rows. Functions get here in parallel.
//! 3. [`Placed`] has an address for all code.
//! 4. `Reserved` has room for the added routines and variables too.
//! 5. [`Finished`] has all references filled in, and the old image redirected.

mod assemble;
mod assembled;
mod body;
mod describe;
mod frames;
mod hook;
mod linker;
mod mirrors;
mod pads;
mod placement;
mod probes;
mod redirect;
mod relax;
pub mod symbols;
#[cfg(test)]
mod tests;
mod veneers;
mod wrappers;

pub use assembled::{Assembled, EntryKind};
pub use body::{Body, Destination, Label, Likelier};
pub use hook::LoaderHook;
pub use linker::{Extras, Finished, Placed, Segments};
pub use redirect::OldCalls;
pub use veneers::will_be_near;
