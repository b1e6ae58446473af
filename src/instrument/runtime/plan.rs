//! What the routines of one binary are written from.

use std::cell::RefCell;

use crate::arch::Target;
use crate::arch::count::{Cell, Expression, Technique};
use crate::instrument::destination::CounterFile;
use crate::link::LoaderHook;
use crate::profile::counters::RecordKind;
use crate::program::Program;

pub struct RuntimePlan<'r> {
    pub program: &'r Program<'r>,
    pub destination: &'r CounterFile,
    /// A library without one has to wait for its first check.
    pub hook: Option<LoaderHook>,
    pub technique: Technique,
    pub checksum: u64,
    /// The constants end with the map's record: a header and this many bytes. Only its start needs to be within reach.
    pub map_len: u64,
    pub slot_size: i64,
    /// The constants that precede the map.
    pub texts: RefCell<Vec<u8>>,
}

impl RuntimePlan<'_> {
    /// The address of a new constant with these bytes and a zero.
    pub fn text(&self, bytes: &[u8]) -> Expression {
        let mut texts = self.texts.borrow_mut();
        let offset = texts.len() as u32;
        texts.extend(bytes.iter().chain(&[0]));
        Expression::Address(Cell::At(Target::Constants(offset)))
    }

    /// Where the map's record starts. No path is named more than three times.
    pub fn texts_room(&self) -> u32 {
        let paths = [&self.destination.profile].into_iter().chain(&self.destination.guest);
        (1024 + 3 * paths.map(|path| path.as_os_str().len()).sum::<usize>()).next_multiple_of(8) as u32
    }

    /// The constants before the map's record.
    pub fn take_texts(&self) -> Vec<u8> {
        let (mut texts, room) = (self.texts.take(), self.texts_room() as usize);
        assert!(texts.len() <= room, "the texts have outgrown their room");
        texts.resize(room, 0);
        texts
    }

    pub fn tag(&self, kind: RecordKind) -> i64 {
        kind.tag(self.checksum) as i64
    }
}
