//! The new code of one function, as a list of pieces with labels in place of addresses.
//!
//! Every piece says which old address it stands for. That is the invariant in working form: unwind rows, exception
//! tables, debug information and the verifier all derive from it.

use std::ops::Range;

use crate::arch::{Code, Condition, Flow, Inst, Reference, Space};
use crate::map::SpanKind;
use crate::program::{BlockId, Cfg, Exit, OUTSIDE, Program};

/// A place in a [`Body`]. The first ones are the function's blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    Label(Label),
    /// The code that does what this old address does: another function, or a block that was not copied.
    Old(u64),
}

/// The place in the original program that new code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Origin {
    pub address: u64,
    /// The address of the inlined call that leads there, or 0.
    pub call: u64,
}

impl Origin {
    pub fn after(self, bytes: u32) -> Self {
        Self { address: self.address + u64::from(bytes), ..self }
    }

    /// The old address in the function itself, whose unwind row and call site hold here.
    pub fn in_function(self) -> u64 {
        if self.call == 0 { self.address } else { self.call }
    }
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
    /// Stands for the jump of this length at `old`; a length of 0 is for one that has no original.
    Jump {
        to: Destination,
        old: Origin,
        len: u8,
    },
    /// Stands for the branch at `old`, and is followed by a jump for the other side.
    Branch {
        condition: Condition,
        to: Destination,
        old: Origin,
        len: u8,
        prefers_opposite: bool,
        is_opposite: bool,
    },
    /// The rest is the cold part.
    Split,
}

pub struct Body<'p> {
    pub(super) program: &'p Program<'p>,
    pub(super) cfg: &'p Cfg,
    pub(super) code: Code,
    pub(super) items: Vec<Item>,
    /// The inlined call that the last label belongs to, or 0.
    call: u64,
    /// What each label stands for.
    pub(super) origins: Vec<Origin>,
    /// The index of each table that has got a mirror, and the mirror's offset.
    pub(super) mirrored: Vec<(u32, u64)>,
}

impl<'p> Body<'p> {
    pub fn new(program: &'p Program<'p>, cfg: &'p Cfg) -> Self {
        let origins = cfg.blocks.iter().map(|block| Origin { address: block.address, call: 0 }).collect();
        let code = Code { bytes: Vec::with_capacity(program.function(cfg.function).size as usize), ..Code::default() };
        Self {
            program,
            cfg,
            code,
            items: Vec::with_capacity(4 * cfg.blocks.len()),
            call: 0,
            origins,
            mirrored: Vec::new(),
        }
    }

    /// A new label, for a place where the program is about to do what `old` does.
    pub fn label(&mut self, old: u64) -> Label {
        self.inlined_label(old, 0)
    }

    /// The same in a callee that is inlined at `call`. What follows the label belongs to that call too.
    pub fn inlined_label(&mut self, old: u64, call: u64) -> Label {
        self.origins.push(Origin { address: old, call });
        Label(self.origins.len() as u32 - 1)
    }

    pub fn old_address(&self, destination: Destination) -> u64 {
        self.origin(destination).address
    }

    pub(super) fn origin(&self, destination: Destination) -> Origin {
        match destination {
            Destination::Label(label) => self.origins[label.0 as usize],
            Destination::Old(address) => Origin { address, call: 0 },
        }
    }

    fn here(&self, address: u64) -> Origin {
        Origin { address, call: self.call }
    }

    /// Puts `label` here. A destination whose label is put nowhere means the old code.
    pub fn place(&mut self, label: Label) {
        self.call = self.origins[label.0 as usize].call;
        self.items.push(Item::Label(label));
    }

    pub fn align(&mut self, to: u8, limit: u8, before: Label) {
        self.items.push(Item::Align { to, limit, old: self.origins[before.0 as usize] });
    }

    pub fn start_cold_part(&mut self) {
        self.items.push(Item::Split);
    }

    /// Where the jump or branch that ends a block goes.
    pub fn taken(&self, id: BlockId) -> Destination {
        match self.cfg.block(id).taken {
            OUTSIDE => Destination::Old(self.cfg.terminator(id).map_or(0, |jump| jump.target)),
            taken => Destination::Label(Label(taken)),
        }
    }

    /// Where a block runs on to.
    pub fn next(&self, id: BlockId) -> Destination {
        match self.cfg.block(id).next {
            OUTSIDE => Destination::Old(self.cfg.block(id).end()),
            next => Destination::Label(Label(next)),
        }
    }

    fn push_bytes(&mut self, start: u32, old: u64, kind: SpanKind) {
        if start < self.code.offset() {
            self.items.push(Item::Bytes { code: start..self.code.offset(), old: self.here(old), kind });
        }
    }

    /// Copies old instructions, of which `sites` are the calls and those with a pc-relative operand.
    pub fn copy(&mut self, old: Range<u64>, sites: &[Inst]) {
        let bytes = self.program.bytes(old.clone());
        if self.program.isa.abi().has_errata {
            self.keep_apart(old.start, bytes);
        }
        let (mut start, mut origin, mut done) = (self.code.offset(), old.start, 0);
        for site in sites {
            let target = match (site.flow, site.reference) {
                (Flow::Call, _) => Space::Code.at(site.target),
                (_, Reference::None) => continue,
                _ => Space::Fixed.at(site.target),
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

    /// Adds padding if the old instructions `code` must not run straight after what was written last.
    fn keep_apart(&mut self, old: u64, code: &[u8]) {
        let isa = self.program.isa;
        let last = || self.items.iter().rfind(|item| matches!(item, Item::Bytes { .. } | Item::Branch { .. }));
        if isa.must_not_follow(&self.code.bytes, code) && matches!(last(), Some(Item::Bytes { .. })) {
            self.add(old, |code| isa.pad(code, isa.abi().instruction_align as usize));
        }
    }

    /// Appends code that does what the instruction at `old` does.
    pub fn recode(&mut self, old: u64, write: impl FnOnce(&mut Code)) {
        let start = self.code.offset();
        write(&mut self.code);
        self.push_bytes(start, old, SpanKind::Recoded);
    }

    /// Appends code that leaves the program about to run `old`, as it finds it.
    pub fn add<T>(&mut self, old: u64, write: impl FnOnce(&mut Code) -> T) -> T {
        let start = self.code.offset();
        let result = write(&mut self.code);
        self.push_bytes(start, old, SpanKind::Added);
        result
    }

    /// A label at `offset` in the code that the last call of [`Body::add`] wrote, as its [`Code`] counts.
    pub fn label_inside_added(&mut self, offset: u32) -> Label {
        let Some(Item::Bytes { code, old, kind }) = self.items.pop() else { unreachable!("code was just added") };
        let label = self.label(old.address);
        self.items.push(Item::Bytes { code: code.start..offset, old, kind });
        self.place(label);
        self.push_bytes(offset, old.address, kind);
        label
    }

    /// Follows the copy of a block that ends in a trap: a signal handler may step over that.
    pub fn resume_after_trap(&mut self, id: BlockId) {
        let block = self.cfg.block(id);
        if block.exit == Exit::Stop && self.cfg.offset_of(block.end()).is_some() {
            let next = self.cfg.block_at(block.end()).map(|next| Destination::Label(Label(next)));
            self.jump(next.unwrap_or(Destination::Old(block.end())), None);
        }
    }

    /// Goes on at `to`, for the jump `original` if there is one. It costs nothing if `to` comes next.
    pub fn jump(&mut self, to: Destination, original: Option<&Inst>) {
        let (old, len) = original.map_or((self.origin(to), 0), |jump| (self.here(jump.address), jump.len));
        self.items.push(Item::Jump { to, old, len });
    }

    /// A branch to `taken` that goes on at `next`. If neither comes next, the likelier one gets the branch and the
    /// other a jump behind it. It stands for the branch of `len` bytes at `old`; with a length of 0 it has no original.
    pub fn branch(
        &mut self,
        (old, len): (u64, u8),
        condition: Condition,
        ways: [Destination; 2],
        is_next_likelier: bool,
    ) {
        let ([to, next], old) = (ways, self.here(old));
        self.items.push(Item::Branch {
            condition,
            to,
            old,
            len,
            prefers_opposite: is_next_likelier,
            is_opposite: false,
        });
        self.jump(next, None);
    }
}
