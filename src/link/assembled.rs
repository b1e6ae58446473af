//! The new code of one function as bytes, with everything about it that does not depend on its address.

use std::ops::Range;

use smallvec::SmallVec;

use crate::address::{OldAddr, RangeMap, located};
use crate::arch::{Code, Local, Mirror};
use crate::map::{Origin, PartKind, SpanKind};
use crate::program::{FarJump, FunctionId, Overwrite, TableId};
use crate::unwind::lsda::Handlers;
use crate::unwind::rows::Stretch;

pub struct Assembled {
    pub function: FunctionId,
    /// Where its share of the added variables starts.
    pub variables: u64,
    /// Whether it has a jump that works only within plain reach, for want of a register.
    pub must_be_near: bool,
    /// The hot part, then the cold one if there is any.
    pub(super) parts: SmallVec<[PartCode; 1]>,
    /// None if the function has no unwind entry.
    pub(super) cie: Option<u32>,
    pub(super) handlers: Option<Box<Handlers>>,
    /// The old addresses that other functions go to, each with its copy.
    pub(super) entrances: SmallVec<[(OldAddr, Local); 1]>,
    pub(super) redirects: SmallVec<[Redirect; 1]>,
    pub(super) mirrors: Box<[MirrorTable]>,
}

impl Assembled {
    pub fn hot_size(&self) -> u32 {
        self.parts[0].code.offset()
    }

    /// Asks for at least this alignment of the entry.
    pub fn align(&mut self, to: u32) {
        self.parts[0].align = self.parts[0].align.max(to);
    }

    /// Frees what only the address map and debug information need.
    pub fn forget_origins(&mut self) {
        self.parts.iter_mut().for_each(|part| part.spans = RangeMap::default());
    }

    /// Makes the words at these places, which hold the function's address, lead to its copy.
    pub fn take_over_slots(&mut self, places: &[OldAddr]) {
        let to = Local { part: PartKind::Hot, offset: 0 };
        self.redirects.extend(places.iter().map(|&place| Redirect::Pointer { place, to }));
    }
}

/// The ways into a block from outside the function's new code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryKind {
    /// A direct call or jump in new code.
    Direct,
    /// Old code, a pointer, or the unwinder.
    Foreign,
    /// An entry of this table.
    Table(TableId),
}

/// Contiguous new code.
pub struct PartCode {
    pub kind: PartKind,
    pub code: Code,
    pub align: u32,
    pub spans: RangeMap<PartSpan>,
    /// The instructions of its unwind record.
    pub rows: Vec<u8>,
    pub call_sites: Vec<PartCallSite>,
}

/// A [`Span`](crate::map::Span) within a part.
#[derive(Clone, Copy, Debug)]
pub struct PartSpan {
    pub offset: u32,
    pub len: u32,
    pub old: Origin,
    pub kind: SpanKind,
    /// The bytes that added code has pushed.
    pub depth: u32,
}
located!(PartSpan, u32, |span| span.offset..span.offset + span.len);

impl PartSpan {
    pub fn stretch(&self) -> Stretch {
        Stretch { offset: self.offset, old: self.old.frame_code(self.kind, self.len), depth: self.depth }
    }
}

pub struct PartCallSite {
    pub code: Range<u32>,
    pub pad: Option<Local>,
    pub action: u32,
}

/// A write to the old image.
pub enum Redirect {
    /// `far` is what takes its place if it does not reach.
    Jump { room: Overwrite, to: Local, is_entry: bool, far: Option<Box<FarJump>> },
    /// An entry of a table of distances from its start, or from a label.
    Distance { place: OldAddr, base: OldAddr, to: Local },
    /// An entry of any other table, or a word that can only be called.
    Pointer { place: OldAddr, to: Local },
}

pub struct MirrorTable {
    pub plan: Mirror,
    /// The old targets that have copies.
    pub copies: Vec<(OldAddr, Local)>,
}
