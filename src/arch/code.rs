//! Machine code whose addresses are not known yet.

/// What a [`Target`]'s value counts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Space {
    /// Exactly this old address.
    Fixed,
    /// The code that does what this old address does: its copy if there is one.
    Code,
    /// An offset in the function's first new part.
    Hot,
    /// An offset in the function's second new part.
    Cold,
    /// An offset in the code that the tool adds for all functions to share.
    Runtime,
    /// An offset in the added read-only data.
    Constants,
    /// An offset in the function's mirrors of jump tables.
    Mirrors,
    /// An offset in the added writable data.
    Variables,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub space: Space,
    pub value: u64,
}

impl Space {
    pub const fn at(self, value: u64) -> Target {
        Target { space: self, value }
    }
}

/// The way that an address is encoded; private to the instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field(pub u8);

/// A field that is to name a target. There are millions, so the target is spread over the padding.
#[derive(Clone, Copy, Debug)]
pub struct Fixup {
    pub offset: u32,
    pub field: Field,
    space: Space,
    value: u64,
}

impl Fixup {
    pub fn target(&self) -> Target {
        self.space.at(self.value)
    }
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

    /// Appends code that leaves the stack pointer alone.
    pub fn append(&mut self, other: &Code) {
        let start = self.offset();
        self.fixups.extend(other.fixups.iter().map(|&fixup| Fixup { offset: start + fixup.offset, ..fixup }));
        self.put(&other.bytes);
    }

    /// Makes the field that starts `back` bytes before the end name `target`.
    pub fn refer(&mut self, back: u32, field: Field, target: Target) {
        self.fixups.push(Fixup { offset: self.offset() - back, field, space: target.space, value: target.value });
    }

    /// Notes that the instruction just appended has lowered the stack pointer by `bytes`.
    pub fn pushed(&mut self, bytes: i32) {
        let depth = self.depths.last().map_or(0, |last| last.1);
        self.depths.push((self.offset(), depth.wrapping_add_signed(bytes)));
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.fixups.clear();
        self.depths.clear();
    }
}
