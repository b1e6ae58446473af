//! Chooses the form of every jump and branch in a body, and with that the offset of every label.
//!
//! Jumps to the next instruction vanish. The others start as short as they come and grow until all reach, which
//! ends because nothing ever shrinks.

use std::collections::BTreeMap;

use super::body::{Body, Destination, Item, Label};
use super::pads::Pads;
use crate::arch::{Condition, Isa, Space, Target};
use crate::program::BlockId;

/// Each round can settle as little as one branch, so after this many the rest take their longest form.
const MAX_ROUNDS: usize = 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    pub bytes: u32,
    /// The branch cannot reach, and goes by way of a jump.
    pub has_detour: bool,
}

pub struct Relaxed {
    /// Of each item.
    pub sizes: Vec<Size>,
    /// Where each label is, if it was placed.
    pub labels: Vec<Option<Target>>,
    pub pads: Pads,
}

/// The sizes in a detour: a short branch, a short jump over the rest if the condition has no opposite, and a far jump.
pub fn detour(isa: &dyn Isa, condition: Condition) -> [u8; 3] {
    let size = |condition, distance| isa.branch_size(condition, distance).expect("near branches and far jumps exist");
    let skip = if isa.opposite(condition).is_some() { 0 } else { size(None, Some(0)) };
    [size(Some(condition), Some(0)), skip, size(None, None)]
}

impl Body<'_> {
    /// `pad_label` gives the way into a block for the unwinder.
    pub(super) fn relax(&mut self, pad_label: impl Fn(BlockId) -> Label) -> Relaxed {
        let mut is_needed = self.orient_branches();
        if self.program.isa.veneers().is_some() {
            self.add_relays(&mut is_needed);
        }
        let pads = self.add_pad_relays(&mut is_needed, pad_label);
        let mut labels = vec![None; self.origins.len()];
        let least_size = |item: &Item| match item {
            Item::Bytes { code, .. } => code.len() as u32,
            Item::Marker { len, .. } => u32::from(*len),
            _ => 0,
        };
        let mut sizes: Vec<_> =
            self.items.iter().map(|item| Size { bytes: least_size(item), has_detour: false }).collect();
        self.place_labels(&mut sizes, &mut labels);
        for round in 1.. {
            let has_grown = self.grow(&mut sizes, &labels, &is_needed, round >= MAX_ROUNDS);
            if !has_grown {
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

    /// Turns branches so that the next instruction is on their untaken side. Returns which items need any code.
    fn orient_branches(&mut self) -> Vec<bool> {
        let mut is_needed = vec![true; self.items.len()];
        for (index, is_needed) in is_needed.iter_mut().enumerate() {
            match (&self.items[index], self.items.get(index + 1)) {
                (&Item::Jump { to, .. }, _) => *is_needed = !self.follows(index, to),
                (
                    &Item::Branch { condition, to, old, len, prefers_opposite, .. },
                    Some(&Item::Jump { to: next, .. }),
                ) => {
                    let should_turn =
                        !self.follows(index + 1, next) && (prefers_opposite || self.follows(index + 1, to));
                    if let Some(condition) = self.program.isa.opposite(condition).filter(|_| should_turn) {
                        self.items[index] =
                            Item::Branch { condition, to: next, old, len, prefers_opposite, is_opposite: true };
                        self.items[index + 1] = Item::Jump { to, old: self.origin(to), len: 0 };
                    }
                }
                _ => {}
            }
        }
        is_needed
    }

    /// Where branches are short, one that leaves its part goes by way of a jump that lies out of the way. A detour
    /// on the spot would make the usual path take a branch.
    fn add_relays(&mut self, is_needed: &mut Vec<bool>) {
        let isa = self.program.isa;
        let (mut homes, mut part) = (vec![None; self.origins.len()], 0);
        for item in &self.items {
            match *item {
                Item::Label(label) => homes[label.0 as usize] = Some(part),
                Item::Split => part += 1,
                _ => {}
            }
        }
        let old_items = std::mem::take(&mut self.items).into_iter().zip(std::mem::take(is_needed));
        // The relay of each label that waits for a place, and how many bytes may still come before them.
        let (mut relays, mut room, mut part) = (BTreeMap::new(), i64::MAX, 0);
        for (mut item, needed) in old_items.chain([(Item::Split, true)]) {
            match &mut item {
                Item::Bytes { code, .. } => room -= code.len() as i64,
                Item::Branch { condition, to: Destination::Label(to), .. } if homes[to.0 as usize] != Some(part) => {
                    let old = self.origins[to.0 as usize];
                    *to = *relays.entry(to.0).or_insert_with(|| self.label(old.address));
                    let reaches = |bits: &u32| isa.branch_size(Some(*condition), Some(1 << bits)).is_some();
                    room = room.min(1 << (12..20).step_by(2).take_while(reaches).last().unwrap_or(0));
                }
                _ => {}
            }
            let ends_part = matches!(item, Item::Split);
            let is_due = ends_part || (room < 0 && needed && matches!(item, Item::Jump { .. }));
            let (before, after) = if ends_part { (None, Some(item)) } else { (Some(item), None) };
            let due = if is_due { std::mem::take(&mut relays) } else { BTreeMap::new() };
            let jumps = due.into_iter().flat_map(|(to, relay)| {
                let old = self.origins[to as usize];
                [Item::Label(relay), Item::Jump { to: Destination::Label(Label(to)), old, len: 0 }]
            });
            self.items.extend(before.into_iter().chain(jumps).chain(after));
            is_needed.push(needed);
            is_needed.resize(self.items.len(), true);
            (room, part) = (if is_due { i64::MAX } else { room }, part + usize::from(ends_part));
        }
        self.items.pop();
        is_needed.pop();
    }

    fn place_labels(&self, sizes: &mut [Size], labels: &mut [Option<Target>]) {
        let mut here = Space::Hot.at(0);
        for (item, size) in self.items.iter().zip(sizes) {
            match *item {
                Item::Label(Label(label)) => labels[label as usize] = Some(here),
                Item::Split => here = Space::Cold.at(0),
                Item::Align { to, limit, .. } => {
                    let padding = (here.value.next_multiple_of(to.into()) - here.value) as u32;
                    size.bytes = if padding <= limit.into() { padding } else { 0 };
                }
                _ => {}
            }
            here.value += u64::from(size.bytes);
        }
    }

    fn grow(&self, sizes: &mut [Size], labels: &[Option<Target>], is_needed: &[bool], gives_up: bool) -> bool {
        let isa = self.program.isa;
        let (mut here, mut has_grown) = (Space::Hot.at(0), false);
        for ((item, size), _) in self.items.iter().zip(sizes).zip(is_needed).filter(|item| *item.1) {
            let start = here;
            here.value += u64::from(size.bytes);
            let (condition, to) = match *item {
                Item::Jump { to, .. } => (None, to),
                Item::Branch { condition, to, .. } => (Some(condition), to),
                Item::Split => {
                    here = Space::Cold.at(0);
                    continue;
                }
                _ => continue,
            };
            let target = if let Destination::Label(label) = to { labels[label.0 as usize] } else { None };
            let distance = target.filter(|target| target.space == start.space && !gives_up);
            let wanted = match (
                isa.branch_size(condition, distance.map(|to| to.value as i64 - start.value as i64)),
                condition,
            ) {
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
