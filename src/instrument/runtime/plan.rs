//! What the routines of one binary are written from.

use std::cell::RefCell;

use crate::arch::Target;
use crate::arch::count::{Cell, Expression, Technique};
use crate::instrument::destination::CounterFile;
use crate::link::LoaderHook;
use crate::profile::counters::{RECORD_HEADER_SIZE, RecordKind};
use crate::program::Program;

pub struct RuntimePlan<'r> {
    pub program: &'r Program<'r>,
    pub destination: &'r CounterFile,
    /// A library without one has to wait for its first check.
    pub hook: Option<LoaderHook>,
    pub technique: Technique,
    pub checksum: u64,
    /// The constants start with the map's record: a header and this many bytes.
    pub map_len: u64,
    pub slot_size: i64,
    /// The constants that follow the map.
    pub texts: RefCell<Vec<u8>>,
}

impl RuntimePlan<'_> {
    /// The address of a new constant with these bytes and a zero.
    pub fn text(&self, bytes: &[u8]) -> Expression {
        let mut texts = self.texts.borrow_mut();
        let offset = RECORD_HEADER_SIZE + self.map_len + texts.len() as u64;
        texts.extend(bytes.iter().chain(&[0]));
        Expression::Address(Cell::At(Target::Constants(offset.try_into().unwrap_or(u32::MAX))))
    }

    pub fn tag(&self, kind: RecordKind) -> i64 {
        kind.tag(self.checksum) as i64
    }
}
