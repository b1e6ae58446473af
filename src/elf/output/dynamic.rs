//! Reading back what has been planned so far.

use anyhow::{Context, Result};

use super::{Content, Output};
use crate::elf::address_map::{self, AddressMap};

impl Output<'_> {
    /// The address map, which only an optimized output has.
    pub fn address_map(&self) -> Result<AddressMap> {
        let stored = self.sections.iter().find_map(|section| match &section.content {
            Content::Pieces(pieces) if section.header.name == address_map::SECTION => Some(pieces),
            _ => None,
        });
        AddressMap::decode(&stored.context("the output has no address map")?.concat())
    }
}
