//! Turns a body into bytes.

use smallvec::SmallVec;

use super::assembled::{Assembled, EntryKind, MirrorTable, PartCode, PartSpan};
use super::body::{Body, Destination, Item, Label};
use super::describe::Describer;
use super::relax::{Places, Relaxed, Size, detour};
use super::{redirect, veneers};
use crate::address::{NewAddr, RangeMap};
use crate::arch::{Code, Condition, Isa, Local, Target};
use crate::map::{Origin, PartKind, SpanKind};
use crate::program::{Arrivals, BlockId, Overwrite, Pin};

impl PartCode {
    fn new(kind: PartKind, align: u32) -> Self {
        Self {
            kind,
            code: Code::default(),
            align,
            spans: RangeMap::default(),
            rows: Vec::new(),
            call_sites: Vec::new(),
        }
    }

    /// A branch within its own part is finished at once, which spares most fixups.
    fn write_branch(&mut self, isa: &dyn Isa, condition: Option<Condition>, size: u8, target: Target) {
        let (code, position) = (&mut self.code, |offset: u32| NewAddr::new(offset.into()));
        isa.branch(code, condition, size, target);
        if let (Some(&fixup), Target::Local(to)) = (code.fixups.last(), target)
            && to.part == self.kind
            && isa.fill(
                fixup.field,
                &mut code.bytes[fixup.offset as usize..],
                position(fixup.offset),
                position(to.offset),
            )
        {
            code.fixups.pop();
        }
    }

    /// Notes what the bytes from `offset` to the end stand for.
    fn note(&mut self, offset: u32, old: Origin, kind: SpanKind, depth: u32) {
        let len = self.code.offset() - offset;
        match self.spans.last_mut() {
            _ if len == 0 => {}
            Some(last) if kind == SpanKind::Copy && last.kind == kind && last.old.after(last.len) == old => {
                last.len += len;
            }
            _ => self.spans.push(PartSpan { offset, len, old, kind, depth }),
        }
    }
}

impl Body<'_> {
    /// `label_of` gives the label for each way into a block, and `called_blocks` are those that inlined copies of the
    /// function may call. `rejoins` are the blocks that get a jump in old code besides the entry and labels.
    pub fn assemble(
        mut self,
        called_blocks: &[BlockId],
        rejoins: Vec<(BlockId, Overwrite)>,
        label_of: impl Fn(EntryKind, BlockId) -> Label,
    ) -> Result<(Assembled, Places), Pin> {
        let relaxed = self.relax(|block| label_of(EntryKind::Foreign, block));
        let mut parts = self.write_parts(&relaxed);
        let (program, cfg) = (self.program, self.cfg);
        let way_in = |kind, block| relaxed.labels[label_of(kind, block)];
        let must_be_near = self.may_be_far && !veneers::have_registers(program, cfg, &parts);
        let far_jump = self.may_be_far.then(|| program.far_jump(cfg)).flatten();
        let describer = Describer::new(program, cfg)?;
        for (part, pads) in parts.iter_mut().zip(&relaxed.pads) {
            if let Some(describer) = &describer {
                describer.describe(part, |old| relaxed.labels[*pads.get(&old)?])?;
            }
            part.code.bytes.shrink_to_fit();
            part.code.fixups.shrink_to_fit();
        }
        let entered = cfg.ids().filter(|&id| cfg.block(id).arrivals.contains(Arrivals::ENTERED));
        let entered = entered.chain(called_blocks.iter().copied());
        let mirrors = self.mirrored.iter().map(|&(table, plan, _)| {
            let copy = |&id: &BlockId| Some((cfg.block(id).address, way_in(EntryKind::Table(table), id)?));
            MirrorTable { plan: plan.clone(), copies: cfg.tables[table].targets.iter().filter_map(copy).collect() }
        });
        let assembled = Assembled {
            function: cfg.function,
            variables: 0,
            must_be_near,
            parts,
            cie: describer.map(|describer| describer.cie),
            handlers: cfg.handlers.clone(),
            entrances: entered.filter_map(|id| Some((cfg.block(id).address, way_in(EntryKind::Direct, id)?))).collect(),
            redirects: redirect::plan(program, cfg, rejoins, far_jump, way_in),
            mirrors: mirrors.collect(),
        };
        Ok((assembled, relaxed.labels))
    }

    fn write_parts(&self, relaxed: &Relaxed) -> SmallVec<[PartCode; 1]> {
        let isa = self.program.isa;
        let new_part = |kind| PartCode::new(kind, isa.abi().instruction_align);
        let (mut parts, mut part) = (SmallVec::new(), new_part(PartKind::Hot));
        part.code.bytes.reserve(relaxed.sizes.iter().map(|size| size.bytes as usize + 1).sum());
        let (mut fixups, mut depths, mut depth) = (&self.code.fixups[..], &self.code.depths[..], 0);
        for (item, size) in self.items.iter().zip(&relaxed.sizes) {
            let start = part.code.offset();
            match *item {
                Item::Split => parts.push(std::mem::replace(&mut part, new_part(PartKind::Cold))),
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
                    part.code.put(self.program.bytes(old.at.span(len)));
                    part.note(start, old, SpanKind::Copy, 0);
                }
                Item::Jump { to, old, len } => {
                    part.write_branch(isa, None, size.bytes as u8, self.target(to, relaxed));
                    part.note(start, old, kind_of(len, *size), 0);
                }
                Item::Branch { condition, to, old, len, is_opposite, .. } if !size.has_detour => {
                    part.write_branch(isa, Some(condition), size.bytes as u8, self.target(to, relaxed));
                    let kind = if is_opposite && len.is_some() { SpanKind::Recoded } else { kind_of(len, *size) };
                    part.note(start, old, kind, 0);
                }
                Item::Branch { condition, to, old, len, .. } => {
                    let ([short, skip, far], kind) = (detour(isa, condition), part.kind);
                    let within = |offset: u32| Target::Local(Local { part: kind, offset: start + offset });
                    let (opposite, end) = (isa.opposite(condition), within(size.bytes));
                    let near = if opposite.is_some() { end } else { within(u32::from(short + skip)) };
                    part.write_branch(isa, opposite.or(Some(condition)), short, near);
                    part.note(start, old, SpanKind::Recoded, 0);
                    let jumps =
                        [(skip, end, old.after(len.unwrap_or(0))), (far, self.target(to, relaxed), self.origin(to))];
                    for (size, target, old) in jumps.into_iter().filter(|jump| jump.0 > 0) {
                        let offset = part.code.offset();
                        part.write_branch(isa, None, size, target);
                        part.note(offset, old, SpanKind::Added, 0);
                    }
                }
            }
        }
        parts.push(part);
        parts
    }

    fn target(&self, to: Destination, relaxed: &Relaxed) -> Target {
        match to {
            Destination::Label(label) => relaxed.labels[label].map_or(Target::Old(self.origin(to).at), Target::Local),
            Destination::Old(address) => Target::Code(address),
        }
    }
}

fn kind_of(old_len: Option<u8>, size: Size) -> SpanKind {
    match old_len {
        None => SpanKind::Added,
        Some(len) if u32::from(len) == size.bytes => SpanKind::Copy,
        Some(_) => SpanKind::Recoded,
    }
}
