//! Turns planned function bodies into a finished output.
//!
//! 1. A [`Body`] lists a function's new code in order, with labels in place of addresses.
//! 2. [`Body::assemble`] picks branch sizes and writes its unwind rows. Functions do this in parallel.
//! 3. A [`Linker`] gives each part its address, fills in references, and redirects the old image.

mod assemble;
mod body;
mod frames;
mod linker;
mod mirrors;
mod pads;
mod probes;
mod redirect;
mod relax;
pub(crate) mod symbols;
mod unwind;
mod veneers;
mod wrappers;

pub use assemble::{Assembled, Door};
pub use body::{Body, Destination, Label};
pub use linker::{Extras, Linker, Purpose};
