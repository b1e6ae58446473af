//! Which calls may be inlined without a debugger losing sight of the callee.
//!
//! An inlined copy is described with the callee's entries and lines, and those mean something only in its own unit.

use std::borrow::Cow;
use std::ops::Range;

use rayon::prelude::*;

use super::unit::{Abbreviations, Contribution, Header, Id, PerSection, Sections, Unit};
use crate::elf::Elf;

#[derive(Default)]
pub struct InlineRules {
    /// The code of each unit, by address, with the unit's offset.
    code: Vec<(Range<u64>, usize)>,
}

impl InlineRules {
    pub fn new(elf: &Elf) -> Self {
        let contents = PerSection::from_fn(|id| match id {
            Id::Info | Id::Abbrev | Id::Addr | Id::Ranges | Id::RngLists => {
                elf.debug_section(id.name()).unwrap_or_default()
            }
            _ => Cow::default(),
        });
        Self::of(&PerSection::from_fn(|id| &*contents[id]))
    }

    pub(super) fn of(sections: &Sections) -> Self {
        let read = |(extent, body): (Contribution, _)| {
            let header = Header::read(Id::Info, extent, body).ok()?;
            let abbreviations = Abbreviations::read(sections[Id::Abbrev], &header).ok()?;
            let (unit, root) = Unit::new(header, sections, &abbreviations).ok()?;
            Some(unit.ranges(&root).ok()??.into_iter().map(move |range| (range, extent.start)))
        };
        let units: Vec<_> = Contribution::all(sections[Id::Info]).collect();
        let mut code: Vec<_> = units.into_par_iter().filter_map(read).flatten_iter().collect();
        code.sort_by_key(|(range, _)| range.start);
        Self { code }
    }

    fn unit_at(&self, address: u64) -> Option<usize> {
        let earlier = &self.code[..self.code.partition_point(|(range, _)| range.start <= address)];
        earlier.last().filter(|(range, _)| range.contains(&address)).map(|found| found.1)
    }

    pub fn allows(&self, callee: u64, call: u64) -> bool {
        self.unit_at(callee).is_none_or(|unit| self.unit_at(call) == Some(unit))
    }
}
