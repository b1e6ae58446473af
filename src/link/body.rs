//! The new code of one function, as a list of pieces with labels in place of addresses.
//!
//! Every piece says which old address it stands for. That is the invariant in working form: unwind rows, exception
//! tables, debug information and the verifier all derive from it.

use std::ops::Range;

use oxc_index::{IndexVec, define_nonmax_u32_index_type};

use crate::address::OldAddr;
use crate::arch::{Code, Condition, Flow, Inst, Mirror, Reference, Target};
use crate::map::{Origin, SpanKind};
use crate::program::{BlockId, Cfg, Exit, Program, TableId};

define_nonmax_u32_index_type! {
    /// A place in a [`Body`]. The first ones are the function's blocks.
    pub struct Label;
}

impl From<BlockId> for Label {
    fn from(block: BlockId) -> Self {
        Self::from_foreign(block)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    Label(Label),
    /// The code that does what this old address does: another function, or a block that was not copied.
    Old(OldAddr),
}

impl Destination {
    /// The block, or if there is none the old code at `address`.
    pub fn block_or(block: Option<BlockId>, address: OldAddr) -> Self {
        block.map_or(Self::Old(address), |block| Self::Label(block.into()))
    }
}

/// Which way of a branch is the usual one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Likelier {
    Taken,
    Next,
}

#[derive(Clone, Debug)]
pub(super) enum Item {
    Label(Label),
    /// Pads to a multiple of `to`, if that takes at most `limit` bytes.
    Align {
        to: u8,
        limit: u8,
        old: Origin,
    },
    /// A range of [`Body::code`].
    Bytes {
        code: Range<u32>,
        old: Origin,
        kind: SpanKind,
    },
    /// A copy of the landing marker of this length at `old`, if it has one.
    Marker {
        old: Origin,
        len: u8,
    },
    /// Stands for the jump of this length at `old`, if it has an original.
    Jump {
        to: Destination,
        old: Origin,
        len: Option<u8>,
    },
    /// Stands for the branch at `old`, and is followed by a jump for the other side.
    Branch {
        condition: Condition,
        to: Destination,
        old: Origin,
        len: Option<u8>,
        likelier: Likelier,
        is_opposite: bool,
    },
    /// The rest is the cold part.
    Split,
}

pub struct Body<'p> {
    pub(super) program: &'p Program<'p>,
    pub(super) cfg: &'p Cfg,
    /// Whether jumps between it and old code may need veneers.
    pub(super) may_be_far: bool,
    pub(super) code: Code,
    pub(super) items: Vec<Item>,
    /// The inlined call that the last label belongs to.
    call: Option<OldAddr>,
    /// What each label stands for.
    pub(super) origins: IndexVec<Label, Origin>,
    /// The tables that have got a mirror, each with its offset.
    pub(super) mirrored: Vec<(TableId, &'p Mirror, u32)>,
}

impl<'p> Body<'p> {
    /// For an output of which it is known whether plain jumps reach between old and new code.
    pub fn optimized(program: &'p Program<'p>, cfg: &'p Cfg, is_near: bool) -> Self {
        Self { may_be_far: !is_near, ..Self::new(program, cfg) }
    }

    pub fn new(program: &'p Program<'p>, cfg: &'p Cfg) -> Self {
        let origins = cfg.blocks.iter().map(|block| Origin::at(block.address)).collect();
        let code = Code { bytes: Vec::with_capacity(program.function(cfg.function).size as usize), ..Code::default() };
        let items = Vec::with_capacity(4 * cfg.blocks.len());
        Self {
            program,
            cfg,
            may_be_far: program.may_need_veneers(),
            code,
            items,
            call: None,
            origins,
            mirrored: Vec::new(),
        }
    }

    /// A new label, for a place where the program is in the state `old`. If that is in an inlined callee, so is what
    /// follows the label.
    pub fn label(&mut self, old: Origin) -> Label {
        self.origins.push(old)
    }

    pub fn origin(&self, destination: Destination) -> Origin {
        match destination {
            Destination::Label(label) => self.origins[label],
            Destination::Old(address) => Origin::at(address),
        }
    }

    fn here(&self, address: OldAddr) -> Origin {
        Origin { at: address, call: self.call }
    }

    /// Puts `label` here. A destination whose label is put nowhere means the old code.
    pub fn place(&mut self, label: Label) {
        self.call = self.origins[label].call;
        self.items.push(Item::Label(label));
    }

    pub fn align(&mut self, to: u8, limit: u8, before: Label) {
        self.items.push(Item::Align { to, limit, old: self.origins[before] });
    }

    pub fn start_cold_part(&mut self) {
        self.items.push(Item::Split);
    }

    fn push_bytes(&mut self, start: u32, old: OldAddr, kind: SpanKind) {
        if start < self.code.offset() {
            self.items.push(Item::Bytes { code: start..self.code.offset(), old: self.here(old), kind });
        }
    }

    /// Copies old instructions, of which `sites` are the calls and those with a pc-relative operand.
    pub fn copy(&mut self, old: Range<OldAddr>, sites: &[Inst]) {
        let bytes = self.program.bytes(old.clone());
        self.keep_apart(old.start, bytes);
        let (mut start, mut origin, mut done) = (self.code.offset(), old.start, 0);
        for site in sites {
            let target = match (site.flow, site.reference) {
                (Flow::Call, _) => Target::Code(site.target),
                (_, Reference::None) => continue,
                _ => Target::Old(site.target),
            };
            let at = (site.address - old.start) as usize;
            self.code.put(&bytes[done..at]);
            done = at + usize::from(site.len);
            let offset = self.code.offset();
            match site.reference {
                Reference::Dispatch => self.write_dispatch(site, &bytes[at..done]),
                _ => self.program.isa.relocate(&mut self.code, site, &bytes[at..done], target),
            }
            if self.code.offset() - offset != u32::from(site.len) {
                self.items.extend((start < offset).then_some(Item::Bytes {
                    code: start..offset,
                    old: self.here(origin),
                    kind: SpanKind::Copy,
                }));
                self.push_bytes(offset, site.address, SpanKind::Recoded);
                (start, origin) = (self.code.offset(), site.end());
            }
        }
        self.code.put(&bytes[done..]);
        self.push_bytes(start, origin, SpanKind::Copy);
    }

    /// Appends the dispatch that `site` stands for.
    fn write_dispatch(&mut self, site: &Inst, bytes: &[u8]) {
        let exit = self.cfg.block_containing(site.address).map(|block| self.cfg.block(block).exit);
        let Some(Exit::Table(table)) = exit else { unreachable!("a dispatch ends the block of its table") };
        let mirror = self.cfg.tables[table].mirror.as_deref().expect("a dispatch has a mirror");
        let known = self.mirrored.iter().find(|known| known.0 == table).map(|known| known.2);
        let offset = known.unwrap_or_else(|| self.mirrored.last().map_or(0, |&(_, last, offset)| offset + last.size()));
        self.mirrored.extend(known.is_none().then_some((table, mirror, offset)));
        self.program.isa.dispatch_by_mirror(&mut self.code, bytes, mirror, Target::Mirrors(offset + mirror.origin()));
    }

    /// Adds padding if the old instructions `code` must not run straight after what was written last.
    fn keep_apart(&mut self, old: OldAddr, code: &[u8]) {
        let isa = self.program.isa;
        let last = || self.items.iter().rfind(|item| matches!(item, Item::Bytes { .. } | Item::Branch { .. }));
        if isa.must_not_follow(&self.code.bytes, code) && matches!(last(), Some(Item::Bytes { .. })) {
            self.add(old, |code| isa.pad(code, isa.abi().instruction_align as usize));
        }
    }

    /// Appends code that does what the instruction at `old` does.
    pub fn recode<T>(&mut self, old: OldAddr, write: impl FnOnce(&mut Code) -> T) -> T {
        let start = self.code.offset();
        let result = write(&mut self.code);
        self.push_bytes(start, old, SpanKind::Recoded);
        result
    }

    /// Appends code that leaves the program about to run `old`, as it finds it.
    pub fn add<T>(&mut self, old: OldAddr, write: impl FnOnce(&mut Code) -> T) -> T {
        let start = self.code.offset();
        let result = write(&mut self.code);
        self.push_bytes(start, old, SpanKind::Added);
        result
    }

    /// A label at `offset` in the code that the last call of [`Body::add`] wrote, as its [`Code`] counts.
    pub fn label_inside_added(&mut self, offset: u32) -> Label {
        let Some(Item::Bytes { code, old, kind }) = self.items.pop() else { unreachable!("code was just added") };
        let label = self.label(Origin::at(old.at));
        self.items.push(Item::Bytes { code: code.start..offset, old, kind });
        self.place(label);
        self.push_bytes(offset, old.at, kind);
        label
    }

    /// Follows the copy of a block that ends in a trap: a signal handler may step over that.
    pub fn resume_after_trap(&mut self, id: BlockId) {
        let block = self.cfg.block(id);
        if block.exit == Exit::Stop && self.cfg.offset_of(block.end()).is_some() {
            self.jump(Destination::block_or(self.cfg.block_at(block.end()), block.end()), None);
        }
    }

    /// Goes on at `to`, for the jump `original` if there is one. It costs nothing if `to` comes next.
    pub fn jump(&mut self, mut to: Destination, original: Option<&Inst>) {
        // What stands for a system call goes to that itself, even if a copied block starts there.
        if let Some(call) = original.filter(|jump| to == Destination::Old(jump.address)) {
            to = Destination::Label(self.label(Origin::at(call.address)));
        }
        let (old, len) = original.map_or((self.origin(to), None), |jump| (self.here(jump.address), Some(jump.len)));
        self.items.push(Item::Jump { to, old, len });
    }

    /// A branch to the first way that goes on at the second. If neither comes next, the likelier one gets the branch and
    /// the other a jump behind it. It stands for `original` if that is a branch, and is otherwise added before it.
    pub fn branch(&mut self, original: &Inst, condition: Condition, [to, next]: [Destination; 2], likelier: Likelier) {
        let (old, len) = (self.here(original.address), original.flow.is_branch().then_some(original.len));
        self.items.push(Item::Branch { condition, to, old, len, likelier, is_opposite: false });
        self.jump(next, None);
    }
}
