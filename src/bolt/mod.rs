//! All that exists only for BOLT: its profiles, its view of a function, and its command lines.

mod by_hash;
mod by_offset;
pub mod command;
pub mod export;
pub mod fdata;
mod model;
pub mod preaggregated;
mod repair;
mod sampling;
mod symbols;
mod view;
pub mod yaml;

use crate::matching::{Attach, Attached, MatchTarget};
pub use model::BoltCounts;

impl Attach for BoltCounts {
    fn attach(&self, target: &MatchTarget) -> Vec<Attached> {
        let fdata = self.fdata.iter().map(|part| by_offset::attach(target, part));
        fdata.chain(self.yaml.iter().map(|part| by_hash::attach(target, part))).collect()
    }

    fn function_names(&self) -> impl Iterator<Item = &str> {
        let fdata = self.fdata.iter().flat_map(|part| &part.symbols).map(|symbol| &symbol.name);
        let yaml = self.yaml.iter().flat_map(|part| &part.functions).map(|function| &function.name);
        fdata.chain(yaml).map(|name| symbols::Spelling::parse(name).name)
    }
}
