//! Follows values from one instruction to another.
//!
//! An address takes two instructions: `adrp` gives its page, and an `add`, load or store the rest. Compilers hoist
//! the first out of loops and share it, so its partners may be anywhere in the function. A copy needs none of this,
//! as each `adrp` keeps its page; the pairs only tell us what the code names.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

use super::liveness::is_descriptor_call;
use super::switch;
use super::word::{CALLER_SAVED, STACK, Word, Words, only};
use crate::address::OldAddr;
use crate::arch::{Constant, Flow, Inst, Reference, Scanned};

/// How many instructions may be visited for each one of a region, which keeps the time linear.
const STEPS_PER_INSTRUCTION: usize = 48;
/// What each search still gets once those are spent.
const SHORT_SEARCH: usize = 32;

/// An address that the instruction at `index` has left in a register.
#[derive(Clone, Copy)]
struct Tracked {
    index: usize,
    register: u32,
    value: OldAddr,
    is_page: bool,
    /// How many copies and additions lie behind it.
    depth: u8,
}

struct Tracer<'a> {
    words: Words<'a>,
    /// The instructions that only an indirect jump can reach; empty if there is no such jump.
    orphans: Vec<usize>,
    /// For each instruction, the last search that came by.
    visits: Vec<u32>,
    search: u32,
    steps: usize,
    open: Vec<usize>,
}

impl Tracer<'_> {
    /// Visits each instruction that may read the value.
    fn follow(&mut self, held: Tracked, mut visit: impl FnMut(usize, Word)) {
        let (words, register) = (self.words, only(held.register));
        self.search += 1;
        self.steps += SHORT_SEARCH;
        self.open.clear();
        self.open.push(held.index + 1);
        let mut has_jumped = false;
        while let Some(mut index) = self.open.pop() {
            while let Some(word) = words.get(index).filter(|_| self.steps > 0 && self.visits[index] != self.search) {
                (self.visits[index], self.steps) = (self.search, self.steps - 1);
                let (effects, flow) = (word.effects(), word.flow());
                if effects.reads & register != 0 {
                    visit(index, word);
                }
                match flow {
                    _ if effects.writes & register != 0 => break,
                    Flow::Call if register & CALLER_SAVED != 0 => break,
                    Flow::IndirectCall if register & CALLER_SAVED != 0 && !is_descriptor_call(words, index) => break,
                    Flow::Jump | Flow::Branch(_) => self.open.extend(words.index_of(words.target(index))),
                    Flow::IndirectJump if !std::mem::replace(&mut has_jumped, true) => {
                        self.open.extend(self.orphans.iter().take(self.steps));
                    }
                    _ => {}
                }
                if !flow.falls_through() {
                    break;
                }
                index += 1;
            }
        }
    }
}

fn orphans(words: Words, insts: &[Inst]) -> Vec<usize> {
    let targets: FxHashSet<_> = insts.iter().filter(|inst| inst.flow.is_direct()).map(|inst| inst.target).collect();
    let after_barriers = insts.iter().filter(|inst| !inst.flow.falls_through()).filter_map(|barrier| {
        (words.index_of(barrier.end())?..words.len()).find(|&index| words.at(index).flow() != Flow::Nop)
    });
    after_barriers.filter(|&index| !targets.contains(&words.address_of(index))).collect()
}

#[derive(Clone, Copy)]
enum Access {
    Store,
    Load,
}

/// The stack slot and register of each 64-bit value that `word` loads or stores in the frame.
fn frame_slots(word: Word, access: Access) -> impl Iterator<Item = ((u32, u64), u32)> {
    let load = (access as u32) << 22;
    let offsets = match word {
        _ if word.rn() != STACK && word.rn() != 29 => [None, None],
        _ if word.is(0xffc0_0000, 0xf900_0000 | load) => [word.unsigned_offset(), None],
        _ if word.is(0xffc0_0000, 0xa900_0000 | load) => {
            [0, 1].map(|half| Some(8 * u64::from(word.bits(15, 7) + half)))
        }
        _ => [None, None],
    };
    let slots = offsets.into_iter().zip([word.rd(), word.ra()]);
    slots.filter_map(move |(offset, register)| Some(((word.rn(), offset?), register)))
}

/// Adds to `out` each instruction that completes an address, and the switches.
pub fn complete_references(words: Words, out: &mut Scanned) {
    const MAX_DEPTH: u8 = 3;
    let jumps = out.insts.iter().filter(|inst| inst.flow == Flow::IndirectJump);
    let jumps: Vec<_> = jumps.filter_map(|jump| words.index_of(jump.address)).collect();
    let forms_address = |inst: &&Inst| matches!(inst.reference, Reference::Page | Reference::Address);
    let mut pending: VecDeque<_> = (out.insts.iter().filter(forms_address))
        .filter_map(|inst| {
            let (index, is_page) = (words.index_of(inst.address)?, inst.reference == Reference::Page);
            Some(Tracked { index, register: words.at(index).rd(), value: inst.target, is_page, depth: 0 })
        })
        .collect();
    if pending.is_empty() {
        return;
    }
    let mut tracer = Tracer {
        words,
        orphans: if jumps.is_empty() { Vec::new() } else { orphans(words, &out.insts) },
        visits: vec![0; words.len()],
        search: 0,
        steps: STEPS_PER_INSTRUCTION * words.len(),
        open: Vec::new(),
    };
    // Whole addresses are followed only for the sake of tables: the first one that reaches each instruction as its base.
    let mut bases: FxHashMap<usize, OldAddr> = FxHashMap::default();
    let mut reloads = None;
    while let Some(held) = pending.pop_front() {
        if !held.is_page && jumps.is_empty() {
            continue;
        }
        tracer.follow(held, |index, word| {
            let mut pass_on = |index, register, value, is_page| {
                if held.depth < MAX_DEPTH && register != STACK {
                    pending.push_back(Tracked { index, register, value, is_page, depth: held.depth + 1 });
                }
            };
            let mut name = |offset: u64, reference| {
                let (address, target) = (words.address_of(index), held.value.offset(offset as i64));
                out.insts.push(Inst { target, reference, ..Inst::new(address, 4, Flow::Next) });
            };
            let is_base = word.rn() == held.register;
            if let Some(offset) = word.added_constant().filter(|_| is_base) {
                if held.is_page {
                    name(offset, Reference::Address);
                } else {
                    // GCC reaches several variables from one anchor.
                    let (at, value) = (words.address_of(index), held.value.offset(offset as i64));
                    out.constants.push(Constant { at, value, is_dereferenced: true });
                }
                pass_on(index, word.rd(), held.value.offset(offset as i64), false);
            } else if let Some(offset) = word.unsigned_offset().filter(|_| is_base && held.is_page) {
                name(offset, Reference::Memory);
            } else if word.moved_register().is_some() {
                pass_on(index, word.rd(), held.value, held.is_page);
            } else if is_base && !held.is_page {
                bases.entry(index).or_insert(held.value);
            } else if !jumps.is_empty() && !held.is_page {
                for (slot, _) in frame_slots(word, Access::Store).filter(|slot| slot.1 == held.register) {
                    let loads = reloads.get_or_insert_with(|| loads_by_slot(words)).remove(&slot);
                    loads.into_iter().flatten().for_each(|(at, register)| pass_on(at, register, held.value, false));
                }
            }
        });
    }
    let mut anchors = FxHashSet::default();
    for (switch, anchor) in jumps.iter().filter_map(|&jump| switch::recognize(words, jump, &bases)) {
        anchors.extend(anchor);
        out.switches.push(switch);
    }
    // The label that a table's entries count from is no address that the program holds.
    out.insts.retain(|inst| !anchors.contains(&inst.address));
}

fn loads_by_slot(words: Words) -> FxHashMap<(u32, u64), Vec<(usize, u32)>> {
    let mut loads: FxHashMap<_, Vec<_>> = FxHashMap::default();
    for (index, word) in words.iter().enumerate() {
        frame_slots(word, Access::Load)
            .for_each(|(slot, register)| loads.entry(slot).or_default().push((index, register)));
    }
    loads
}
