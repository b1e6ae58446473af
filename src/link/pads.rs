//! Landing pads that lie outside the part that needs them.
//!
//! An exception table counts its pads from the start of its code, and 0 means none. Tables may name another base,
//! but not every personality routine accepts that. So a pad in old code or in the other part gets a relay at the
//! end of this one.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::body::{Body, Destination, Item, Label};
use crate::address::OldAddr;
use crate::map::{Origin, SpanKind};
use crate::program::BlockId;

/// For each part: where its table sends an exception for each old pad.
pub(super) type Pads = [FxHashMap<OldAddr, Label>; 2];

impl Body<'_> {
    /// `label_of` gives the way into a block for the unwinder.
    pub(super) fn add_pad_relays(&mut self, label_of: impl Fn(BlockId) -> Label) -> Pads {
        let mut pads = Pads::default();
        if self.cfg.handlers.is_none() {
            return pads;
        }
        let mut start = 0;
        for pads in &mut pads {
            let later = self.items.get(start..).unwrap_or_default();
            let mut end = start + later.iter().take_while(|item| !matches!(item, Item::Split)).count();
            if end > start {
                let relays = self.relays_for(start..end, &label_of, pads);
                end += relays.len();
                self.items.splice(end - relays.len()..end - relays.len(), relays);
            }
            start = end + 1;
        }
        pads
    }

    fn relays_for(
        &mut self,
        part: Range<usize>,
        label_of: impl Fn(BlockId) -> Label,
        pads: &mut FxHashMap<OldAddr, Label>,
    ) -> Vec<Item> {
        let items = self.items[part].iter();
        let behind_start = items.clone().skip_while(|item| matches!(item, Item::Label(_) | Item::Align { .. }));
        let inside: FxHashSet<_> =
            behind_start.filter_map(|item| if let Item::Label(label) = item { Some(*label) } else { None }).collect();
        let mut pending: Vec<_> = items.flat_map(|item| self.old_code_of(item)).flatten().collect();
        pending.reverse();
        let (cfg, mut relays) = (self.cfg, Vec::new());
        while let Some(old) = pending.pop() {
            for pad in cfg.pads_of(old) {
                let Some(block) = cfg.block_at(pad).filter(|_| !pads.contains_key(&pad)) else { continue };
                let mut label = label_of(block);
                if !inside.contains(&label) {
                    let (to, old) = (Destination::Label(label), Origin::at(pad));
                    let len = self.program.isa.landing_marker(self.program.bytes(pad..cfg.block(block).end())) as u8;
                    label = self.label(old);
                    relays.extend([Item::Label(label), Item::Marker { old, len }, Item::Jump { to, old, len: None }]);
                    pending.push(pad..pad + u64::from(len.max(1)));
                }
                pads.insert(pad, label);
            }
        }
        relays
    }

    /// The old addresses whose call sites cover the code of an item.
    fn old_code_of(&self, item: &Item) -> [Option<Range<OldAddr>>; 3] {
        let first_byte = |old: Origin| Some(old.outer().byte());
        match *item {
            Item::Bytes { ref code, old, kind: SpanKind::Copy } if old.call.is_none() => {
                [Some(old.at..old.at + code.len() as u64), None, None]
            }
            Item::Branch { condition, to, old, len, .. }
                if self.program.isa.branch_size(Some(condition), None).is_none() =>
            {
                [old, old.after(len.unwrap_or(0)), self.origin(to)].map(first_byte)
            }
            Item::Branch { old, len, .. } | Item::Jump { old, len, .. } if old.call.is_none() => {
                [Some(old.at.span(len.unwrap_or(1))), None, None]
            }
            Item::Bytes { old, .. }
            | Item::Branch { old, .. }
            | Item::Jump { old, .. }
            | Item::Align { old, .. }
            | Item::Marker { old, .. } => [first_byte(old), None, None],
            Item::Label(_) | Item::Split => [None, None, None],
        }
    }
}
