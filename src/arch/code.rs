//! Machine code whose addresses are not known yet.

use crate::address::{NewAddr, OldAddr};
use crate::map::PartKind;

/// A place in the new code of the function at hand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Local {
    pub part: PartKind,
    pub offset: u32,
}

/// What a field is to name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Target {
    /// Exactly this old address.
    Old(OldAddr),
    /// The code that does what this old address does: its copy if there is one.
    Code(OldAddr),
    New(NewAddr),
    Local(Local),
    /// An offset in the code that the tool adds for all functions to share.
    Runtime(u32),
    /// An offset in the added read-only data.
    Constants(u32),
    /// An offset in the function's mirrors of jump tables.
    Mirrors(u32),
    /// An offset in the added writable data; for a function, in its own share of that.
    Variables(u32),
    /// An offset from the start of all added writable data.
    Globals(u32),
}

/// The way that an address is encoded. Only its instruction set knows what the number means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field(pub(super) u8);

/// A field that is to name a target. There are millions, so it has no padding.
#[derive(Clone, Copy, Debug)]
#[repr(Rust, packed)]
pub struct Fixup {
    pub offset: u32,
    pub field: Field,
    pub target: Target,
}

#[derive(Clone, Debug, Default)]
pub struct Code {
    pub bytes: Vec<u8>,
    pub fixups: Vec<Fixup>,
    /// From each of these offsets on, added code has lowered the stack pointer by so many bytes.
    pub depths: Vec<(u32, u32)>,
}

impl Code {
    pub fn offset(&self) -> u32 {
        self.bytes.len() as u32
    }

    pub fn put(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Appends code that leaves the stack pointer as it finds it.
    pub fn append(&mut self, other: &Code) {
        let start = self.offset();
        self.fixups.extend(other.fixups.iter().map(|&fixup| Fixup { offset: start + fixup.offset, ..fixup }));
        self.depths.extend(other.depths.iter().map(|&(offset, depth)| (start + offset, depth)));
        self.put(&other.bytes);
    }

    /// Makes the field that starts `back` bytes before the end name `target`.
    pub fn refer(&mut self, back: u32, field: Field, target: Target) {
        self.fixups.push(Fixup { offset: self.offset() - back, field, target });
    }

    /// Notes that the instruction just appended has lowered the stack pointer by `bytes`.
    pub fn pushed(&mut self, bytes: i32) {
        let depth = self.depths.last().map_or(0, |last| last.1);
        self.depths.push((self.offset(), depth.wrapping_add_signed(bytes)));
    }
}
