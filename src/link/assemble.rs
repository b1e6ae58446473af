//! Turns a body into bytes, with everything about it that does not depend on its address.

use smallvec::SmallVec;

use super::body::{Body, Destination, Item, Label, Origin};
use super::mirrors::MirrorTable;
use super::redirect::Redirect;
use super::relax::{Relaxed, Size, detour};
use super::unwind::{self, PartUnwind};
use crate::arch::{Code, Condition, Space, Target};
use crate::map::SpanKind;
use crate::program::{Arrivals, BlockId, FunctionId, Overwrite, Pin};
use crate::unwind::lsda::Handlers;

/// The ways into a block from outside the function's new code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Door {
    /// A direct call or jump in new code.
    Direct,
    /// Old code, a pointer, or the unwinder.
    Foreign,
    /// An entry of the table with this index.
    Table(u32),
}

/// An [`crate::map::Span`](crate::map::Span) within a part.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub offset: u32,
    pub len: u32,
    pub old: Origin,
    pub kind: SpanKind,
    /// The bytes that added code has pushed.
    pub depth: u32,
}

/// Contiguous new code.
#[derive(Default)]
pub(super) struct Part {
    pub code: Code,
    pub align: u32,
    pub spans: Vec<Span>,
    pub unwind: PartUnwind,
}

/// The new code of one function.
pub struct Assembled {
    pub function: FunctionId,
    /// Added to the function's own offsets in [`Space::Variables`].
    pub variables: u64,
    /// The part with the entry, then the cold one if there is any.
    pub(super) parts: SmallVec<[Part; 1]>,
    pub(super) cie: u32,
    pub(super) handlers: Option<Box<Handlers>>,
    /// The old addresses that other functions go to, each with its copy.
    pub(super) entrances: SmallVec<[(u64, Target); 1]>,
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
        self.parts.iter_mut().for_each(|part| part.spans = Vec::new());
    }
}

impl Part {
    /// Notes what the bytes from `offset` to the end stand for.
    fn note(&mut self, offset: u32, old: Origin, kind: SpanKind, depth: u32) {
        let len = self.code.offset() - offset;
        match self.spans.last_mut() {
            _ if len == 0 => {}
            Some(last) if kind == SpanKind::Copy && last.kind == kind && last.old.after(last.len) == old => {
                last.len += len;
            }
            _ => self.spans.push(Span { offset, len, old, kind, depth }),
        }
    }
}

impl Body<'_> {
    /// `door` gives the label for each way into a block, and `called_blocks` are those that inlined copies of the
    /// function may call. `rejoins` are the blocks that get a jump in old code besides the entry and labels. Returns also where each label ended up.
    pub fn assemble(
        mut self,
        called_blocks: &[BlockId],
        rejoins: Vec<(BlockId, Overwrite)>,
        door: impl Fn(Door, BlockId) -> Label,
    ) -> Result<(Assembled, Vec<Option<Target>>), Pin> {
        let relaxed = self.relax(|block| door(Door::Foreign, block));
        let mut parts = self.write_parts(&relaxed);
        let (program, cfg) = (self.program, self.cfg);
        let way_in = |kind, block| relaxed.labels[door(kind, block).0 as usize];
        super::veneers::ensure_reach(program, cfg, &parts)?;
        let describer = unwind::Describer::new(program, cfg)?;
        for (part, pads) in parts.iter_mut().zip(&relaxed.pads) {
            part.unwind = describer.describe(&part.spans, |old| relaxed.labels[pads.get(&old)?.0 as usize])?;
            part.code.bytes.shrink_to_fit();
            part.code.fixups.shrink_to_fit();
        }
        let entered = cfg.ids().filter(|&id| cfg.block(id).arrivals.has(Arrivals::ENTERED));
        let entered = entered.chain(called_blocks.iter().copied());
        let assembled = Assembled {
            function: cfg.function,
            variables: 0,
            parts,
            cie: describer.cie,
            handlers: cfg.handlers.clone(),
            entrances: entered.filter_map(|id| Some((cfg.block(id).address, way_in(Door::Direct, id)?))).collect(),
            redirects: super::redirect::plan(program, cfg, rejoins, way_in),
            mirrors: self.mirrors(way_in),
        };
        Ok((assembled, relaxed.labels))
    }

    fn write_parts(&self, relaxed: &Relaxed) -> SmallVec<[Part; 1]> {
        let isa = self.program.isa;
        let new_part = || Part { align: isa.abi().instruction_align, ..Part::default() };
        let (mut parts, mut part) = (SmallVec::new(), new_part());
        part.code.bytes.reserve(relaxed.sizes.iter().map(|size| size.bytes as usize + 1).sum());
        let (mut fixups, mut depths, mut depth) = (&self.code.fixups[..], &self.code.depths[..], 0);
        for (item, size) in self.items.iter().zip(&relaxed.sizes) {
            let start = part.code.offset();
            match *item {
                Item::Split => parts.push(std::mem::replace(&mut part, new_part())),
                Item::Align { to, old, .. } => {
                    part.align = part.align.max(to.into());
                    isa.pad(&mut part.code, size.bytes as usize);
                    part.note(start, old, SpanKind::Added, 0);
                }
                Item::Bytes { ref code, old, kind } => {
                    while let Some(mut fixup) = fixups.first().copied().filter(|fixup| fixup.offset < code.end) {
                        fixup.offset = fixup.offset - code.start + start;
                        part.code.fixups.push(fixup);
                        fixups = &fixups[1..];
                    }
                    let mut done = code.start;
                    while done < code.end {
                        let change = depths.first().filter(|change| change.0 <= code.end);
                        let (until, offset) = (change.map_or(code.end, |change| change.0), part.code.offset());
                        part.code.put(&self.code.bytes[done as usize..until as usize]);
                        part.note(offset, old, kind, depth);
                        if let Some(change) = change {
                            (depth, depths) = (change.1, &depths[1..]);
                        }
                        done = until;
                    }
                }
                _ if size.bytes == 0 => {}
                Item::Label(_) => {}
                Item::Marker { old, len } => {
                    part.code.put(self.program.bytes(old.address..old.address + u64::from(len)));
                    part.note(start, old, SpanKind::Copy, 0);
                }
                Item::Jump { to, old, len } => {
                    let kind = kind_of(len, *size, false);
                    self.write_branch(&mut part, parts.len(), None, size.bytes as u8, self.target(to, relaxed));
                    part.note(start, old, kind, 0);
                }
                Item::Branch { condition, to, old, len, is_opposite, .. } if !size.has_detour => {
                    self.write_branch(
                        &mut part,
                        parts.len(),
                        Some(condition),
                        size.bytes as u8,
                        self.target(to, relaxed),
                    );
                    part.note(start, old, kind_of(len, *size, is_opposite), 0);
                }
                Item::Branch { condition, to, old, len, .. } => {
                    let [short, skip, far] = detour(isa, condition);
                    let within = |offset: u32| own_space(parts.len()).at((start + offset).into());
                    let (opposite, end) = (isa.opposite(condition), within(size.bytes));
                    let near = if opposite.is_some() { end } else { within(u32::from(short + skip)) };
                    self.write_branch(&mut part, parts.len(), opposite.or(Some(condition)), short, near);
                    part.note(start, old, SpanKind::Recoded, 0);
                    for (size, target, old) in
                        [(skip, end, old.after(len.into())), (far, self.target(to, relaxed), self.origin(to))]
                    {
                        if size > 0 {
                            let offset = part.code.offset();
                            self.write_branch(&mut part, parts.len(), None, size, target);
                            part.note(offset, old, SpanKind::Added, 0);
                        }
                    }
                }
            }
        }
        parts.push(part);
        parts
    }

    fn target(&self, to: Destination, relaxed: &Relaxed) -> Target {
        match to {
            Destination::Label(label) => {
                relaxed.labels[label.0 as usize].unwrap_or(Space::Fixed.at(self.old_address(to)))
            }
            Destination::Old(address) => Space::Code.at(address),
        }
    }

    /// A branch within its own part is finished at once, which spares most fixups.
    fn write_branch(&self, part: &mut Part, index: usize, condition: Option<Condition>, size: u8, target: Target) {
        let (isa, code) = (self.program.isa, &mut part.code);
        isa.branch(code, condition, size, target);
        if let Some(fixup) = code.fixups.last().filter(|_| target.space == own_space(index))
            && isa.fill(fixup.field, &mut code.bytes[fixup.offset as usize..], fixup.offset.into(), target.value)
        {
            code.fixups.pop();
        }
    }
}

fn own_space(part: usize) -> Space {
    if part == 0 { Space::Hot } else { Space::Cold }
}

fn kind_of(old_len: u8, size: Size, is_opposite: bool) -> SpanKind {
    match u32::from(old_len) {
        0 => SpanKind::Added,
        len if len == size.bytes && !is_opposite => SpanKind::Copy,
        _ => SpanKind::Recoded,
    }
}
