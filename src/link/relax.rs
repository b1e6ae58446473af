//! Chooses the form of every jump and branch in a body, and with that the offset of every label.
//!
//! Jumps to the next instruction vanish. The others start as short as they come and grow until all reach, which
//! ends because nothing ever shrinks.

use std::collections::BTreeMap;

use oxc_index::{IndexVec, index_vec};

use super::body::{Body, Destination, Item, Label, Likelier};
use super::pads::Pads;
use crate::arch::{Condition, Isa, Local};
use crate::map::{Origin, PartKind};
use crate::program::BlockId;

/// Each round can settle as little as one branch, so after this many the rest take their longest form.
const MAX_ROUNDS: usize = 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    pub bytes: u32,
    /// The branch cannot reach, and goes by way of a jump.
    pub has_detour: bool,
}

/// Where each label is, if it was placed.
pub type Places = IndexVec<Label, Option<Local>>;

pub struct Relaxed {
    /// Of each item.
    pub sizes: Vec<Size>,
    pub labels: Places,
    pub pads: Pads,
}

/// The sizes in a detour: a short branch, a short jump over the rest if the condition has no opposite, and a far jump.
pub fn detour(isa: &dyn Isa, condition: Condition) -> [u8; 3] {
    let size = |condition, distance| isa.branch_size(condition, distance).expect("near branches and far jumps exist");
    let skip = if isa.opposite(condition).is_some() { 0 } else { size(None, Some(0)) };
    [size(Some(condition), Some(0)), skip, size(None, None)]
}

fn start_of(part: PartKind) -> Local {
    Local { part, offset: 0 }
}

impl Body<'_> {
    /// `pad_label` gives the way into a block for the unwinder.
    pub(super) fn relax(&mut self, pad_label: impl Fn(BlockId) -> Label) -> Relaxed {
        self.orient_branches();
        self.add_relays();
        let pads = self.add_pad_relays(pad_label);
        let mut labels = index_vec![None; self.origins.len()];
        let least_size = |item: &Item| match item {
            Item::Bytes { code, .. } => code.len() as u32,
            Item::Marker { len, .. } => u32::from(*len),
            _ => 0,
        };
        let mut sizes: Vec<_> =
            self.items.iter().map(|item| Size { bytes: least_size(item), has_detour: false }).collect();
        self.place_labels(&mut sizes, &mut labels);
        for round in 1.. {
            if !self.grow(&mut sizes, Some(&labels).filter(|_| round < MAX_ROUNDS)) {
                break;
            }
            self.place_labels(&mut sizes, &mut labels);
        }
        Relaxed { sizes, labels, pads }
    }

    /// Whether `destination` is the first thing after the item at `index`.
    fn follows(&self, index: usize, destination: Destination) -> bool {
        let mut empty =
            self.items[index + 1..].iter().take_while(|item| matches!(item, Item::Label(_) | Item::Align { .. }));
        empty.any(|item| matches!(item, Item::Label(label) if destination == Destination::Label(*label)))
    }

    /// Turns branches so that the next instruction is on their untaken side, and drops the jumps that go there.
    fn orient_branches(&mut self) {
        for index in 1..self.items.len() {
            if let [Item::Branch { condition, to, old, len, likelier, .. }, Item::Jump { to: next, .. }] =
                self.items[index - 1..=index]
                && !self.follows(index, next)
                && (likelier == Likelier::Next || self.follows(index, to))
                && let Some(condition) = self.program.isa.opposite(condition)
            {
                self.items[index - 1] = Item::Branch { condition, to: next, old, len, likelier, is_opposite: true };
                self.items[index] = Item::Jump { to, old: self.origin(to), len: None };
            }
        }
        let is_needed =
            |(index, item): (usize, &Item)| !matches!(*item, Item::Jump { to, .. } if self.follows(index, to));
        let mut needed = self.items.iter().enumerate().map(is_needed).collect::<Vec<_>>().into_iter();
        self.items.retain(|_| needed.next() == Some(true));
    }

    /// Where branches are short, one that leaves its part goes by way of a jump that lies out of the way. A detour
    /// on the spot would make the usual path take a branch.
    fn add_relays(&mut self) {
        let isa = self.program.isa;
        let may_need_one =
            |item: &Item| matches!(*item, Item::Branch { condition, .. } if isa.relay_distance(condition).is_some());
        if !self.items.iter().any(may_need_one) {
            return;
        }
        let (mut sizes, mut homes) = (vec![Size::default(); self.items.len()], index_vec![None; self.origins.len()]);
        self.place_labels(&mut sizes, &mut homes);
        // The relay of each label that waits for a place, and how many bytes may still come before them.
        let (mut relays, mut room, mut part) = (BTreeMap::new(), i64::MAX, PartKind::Hot);
        for mut item in std::mem::take(&mut self.items) {
            match &mut item {
                Item::Bytes { code, .. } => room -= code.len() as i64,
                Item::Branch { condition, to: Destination::Label(to), .. }
                    if homes[*to].is_none_or(|home| home.part != part)
                        && let Some(distance) = isa.relay_distance(*condition) =>
                {
                    *to = *relays.entry(*to).or_insert_with(|| self.label(Origin::at(self.origins[*to].at)));
                    room = room.min(distance);
                }
                Item::Split => (room, part) = (self.put_relays(&mut relays), PartKind::Cold),
                _ => {}
            }
            let is_due = room < 0 && matches!(item, Item::Jump { .. });
            self.items.push(item);
            if is_due {
                room = self.put_relays(&mut relays);
            }
        }
        self.put_relays(&mut relays);
    }

    /// Returns the room that there is again.
    fn put_relays(&mut self, relays: &mut BTreeMap<Label, Label>) -> i64 {
        for (to, relay) in std::mem::take(relays) {
            self.items.extend([
                Item::Label(relay),
                Item::Jump { to: Destination::Label(to), old: self.origins[to], len: None },
            ]);
        }
        i64::MAX
    }

    fn place_labels(&self, sizes: &mut [Size], labels: &mut Places) {
        let mut here = start_of(PartKind::Hot);
        for (item, size) in self.items.iter().zip(sizes) {
            match *item {
                Item::Label(label) => labels[label] = Some(here),
                Item::Split => here = start_of(PartKind::Cold),
                Item::Align { to, limit, .. } => {
                    let padding = here.offset.next_multiple_of(to.into()) - here.offset;
                    size.bytes = if padding <= limit.into() { padding } else { 0 };
                }
                _ => {}
            }
            here.offset += size.bytes;
        }
    }

    /// Returns whether anything has grown. Without `labels`, all takes its longest form.
    fn grow(&self, sizes: &mut [Size], labels: Option<&Places>) -> bool {
        let isa = self.program.isa;
        let (mut here, mut has_grown) = (start_of(PartKind::Hot), false);
        for (item, size) in self.items.iter().zip(sizes) {
            let start = here;
            here.offset += size.bytes;
            let (condition, to) = match *item {
                Item::Jump { to, .. } => (None, to),
                Item::Branch { condition, to, .. } => (Some(condition), to),
                Item::Split => {
                    here = start_of(PartKind::Cold);
                    continue;
                }
                _ => continue,
            };
            let target =
                if let Destination::Label(label) = to { labels.and_then(|labels| labels[label]) } else { None };
            let near = target.filter(|target| target.part == start.part);
            let distance = near.map(|target| i64::from(target.offset) - i64::from(start.offset));
            let wanted = match (isa.branch_size(condition, distance), condition) {
                (None, Some(condition)) => {
                    Size { bytes: detour(isa, condition).map(u32::from).iter().sum(), has_detour: true }
                }
                (bytes, _) => Size { bytes: bytes.unwrap_or(0).into(), has_detour: false },
            };
            if wanted.bytes > size.bytes {
                (*size, has_grown) = (wanted, true);
            }
        }
        has_grown
    }
}
