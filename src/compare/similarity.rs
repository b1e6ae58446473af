//! Whether two functions are the same code, and which instruction of one is which of the other.
//!
//! Bytes cannot tell: every call and every reference to data changes when anything moves, and an optimizer reorders
//! blocks, flips branches and adds jumps. So both functions are walked side by side from their entries, through jumps
//! and padding, crossing over where a condition is the opposite one. What no walk reaches, such as a landing pad, is
//! compared as a bag of instructions.
//!
//! The data that an instruction names is not compared, so a function is unchanged when only a string of it differs.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::build::{Build, FunctionBody};
use super::disassembly::{Disassembly, Reached};
use crate::address::{AddrRange, OldAddr, RangeMap};
use crate::arch::{Decoded, Flow, Inst, Reference, Scanned, TableKind};
use crate::names;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Similarity {
    /// The same instructions in the same order.
    Same,
    Reordered,
    Different,
}

pub fn judge(builds: [&Build; 2], bodies: [&FunctionBody; 2]) -> Similarity {
    let sides = [0, 1].map(|side| (builds[side], bodies[side]));
    let is_overwritten = sides.iter().any(|(build, body)| build.is_overwritten(body));
    let [first, second] = sides.map(|(build, body)| body.regions.iter().map(|code| build.program.bytes(code.clone())));
    let is_identical = || bodies[0].regions == bodies[1].regions && first.eq(second);
    if builds[0].shares_program_with(builds[1])
        || !is_overwritten && (is_identical() || differs_only_in_targets(builds, bodies))
    {
        return Similarity::Same;
    }
    let mut codes = sides.map(|(build, body)| Disassembly::of(build, body));
    if is_same_in_order(codes.each_ref()) {
        return Similarity::Same;
    }
    if is_overwritten {
        for code in codes.iter_mut().filter(|code| code.is_overwritten()) {
            *code = Disassembly::running(code.build, code.body);
        }
    } else if codes[0].fingerprint() != codes[1].fingerprint() {
        return Similarity::Different;
    }
    if walk(codes.each_ref()).is_some() { Similarity::Reordered } else { Similarity::Different }
}

fn has_same_shape(bodies: [&FunctionBody; 2]) -> bool {
    let [first, second] = bodies.map(|body| body.regions.iter().map(|code| code.size()));
    first.eq(second)
}

/// The address in the second function that is as far into it as `address` is into the first, which has its shape.
fn counterpart([first, second]: [&FunctionBody; 2], address: OldAddr) -> Option<OldAddr> {
    let region = first.regions.iter().position(|code| code.contains(&address))?;
    Some(second.regions[region].start + (address - first.regions[region].start))
}

/// Most functions differ only where they name something that has moved. Finding that out takes a quick scan of one.
fn differs_only_in_targets(builds: [&Build; 2], bodies: [&FunctionBody; 2]) -> bool {
    let (isa, mut scanned, mut decoded) = (builds[0].program.isa, Scanned::default(), Decoded::default());
    let is_same_region = |(first, second): (&Range<OldAddr>, &Range<OldAddr>)| {
        let bytes = [builds[0].program.bytes(first.clone()), builds[1].program.bytes(second.clone())];
        if first == second && is_only_patched(builds, bytes, first.start, &mut decoded) {
            return true;
        }
        isa.scan(bytes[0], first.start, &Range::default(), &mut scanned);
        let mut done = 0;
        let is_same_site = |site: &Inst| {
            let own = (site.address - first.start) as usize..(site.end() - first.start) as usize;
            let [Some(old), Some(new)] = bytes.map(|bytes| bytes.get(own.clone())) else { return false };
            if old == new && (first == second || !site.flow.is_direct() || first.contains(&site.target)) {
                return true;
            }
            decoded.insts.clear();
            decoded.hashes.clear();
            isa.decode(old, site.address, &Range::default(), &mut decoded);
            isa.decode(new, second.start + own.start as u64, &Range::default(), &mut decoded);
            let ([old, new], [old_hash, new_hash]) = (&decoded.insts[..], &decoded.hashes[..]) else { return false };
            let is_same_target = || match counterpart(bodies, old.target) {
                Some(target) => target == new.target,
                None => is_same_place(builds, bodies, [old.target, new.target]),
            };
            let between = std::mem::replace(&mut done, own.end)..own.start;
            bytes[0].get(between.clone()) == bytes[1].get(between)
                && (old.flow, old_hash.strict) == (new.flow, new_hash.strict)
                && if old.flow.is_direct() { is_same_target() } else { old.reference != Reference::None }
        };
        scanned.insts.iter().all(is_same_site) && bytes[0].get(done..) == bytes[1].get(done..)
    };
    has_same_shape(bodies) && bodies[0].regions.iter().zip(&bodies[1].regions).all(is_same_region)
}

/// Whether every difference between two pieces of code at `address` lies in an instruction that names the entry of
/// the same function on both sides. Other bytes do not do that by chance, so no boundaries need to be known.
fn is_only_patched(builds: [&Build; 2], bytes: [&[u8]; 2], address: OldAddr, decoded: &mut Decoded) -> bool {
    const LONGEST: usize = 7;
    let mut names_entry = |side: usize, at: usize| {
        decoded.insts.clear();
        decoded.hashes.clear();
        let code = &bytes[side][at..bytes[side].len().min(at + LONGEST)];
        builds[side].program.isa.decode(code, address + at as u64, &Range::default(), decoded);
        let inst = decoded.insts.first().filter(|inst| inst.flow.is_direct())?;
        Some((builds[side].name_of_entry(inst.target)?, inst.flow, usize::from(inst.len)))
    };
    let mut done = 0;
    while let Some(offset) = bytes[0][done..].iter().zip(&bytes[1][done..]).position(|(old, new)| old != new) {
        let differing = done + offset;
        // The opcode usually comes just before the first byte that differs.
        let starts = (differing.saturating_sub(LONGEST).max(done)..differing).rev().chain([differing]);
        let mut ends =
            starts.filter_map(|at| Some(at + names_entry(0, at).filter(|&old| Some(old) == names_entry(1, at))?.2));
        let Some(end) = ends.find(|&end| end > differing) else { return false };
        done = end;
    }
    bytes[0].len() == bytes[1].len()
}

fn is_same_in_order(codes: [&Disassembly; 2]) -> bool {
    let bodies = codes.map(|code| code.body);
    if !has_same_shape(bodies) {
        return false;
    }
    let counterpart = |address| counterpart(bodies, address);
    let is_hole = |code: &Disassembly, at| code.is_overwritten() && code.build.map.overwritten.at(at).is_some();
    let mut guess = 0;
    codes[0].insts().iter().enumerate().all(|(index, inst)| {
        let Some(address) = counterpart(inst.address) else { return false };
        let is_restored = is_hole(codes[0], inst.address) || is_hole(codes[1], address);
        let found = codes[1].insts().get(guess).filter(|other| other.address == address).map(|_| guess);
        let Some(found) = found.or_else(|| codes[1].index_at(address)) else { return is_restored };
        guess = found + 1;
        let other = &codes[1].insts()[found];
        match inst.flow {
            _ if (inst.flow, inst.len) != (other.flow, other.len) => false,
            flow if flow.is_direct() && is_restored => true,
            Flow::Jump | Flow::Branch(_) => match counterpart(inst.target) {
                Some(target) => target == other.target,
                None => is_same_callee(codes, [inst.target, other.target]),
            },
            _ => is_same_instruction(codes, [index, found]),
        }
    })
}

/// Whether two addresses outside the functions are those of the same callee, as far as names show.
fn is_same_place(builds: [&Build; 2], bodies: [&FunctionBody; 2], addresses: [OldAddr; 2]) -> bool {
    // Compilers send what cannot happen to the end of the function.
    let is_end = |side: usize| bodies[side].regions.iter().any(|code| code.end == addresses[side]);
    let [first, second] = [0, 1].map(|side| builds[side].name_at(addresses[side]));
    first == second
        || first.is_empty()
        || second.is_empty()
        || (is_end(0) && is_end(1))
        || names::canonical(first) == names::canonical(second)
}

fn is_same_callee(codes: [&Disassembly; 2], addresses: [OldAddr; 2]) -> bool {
    is_same_place(codes.map(|code| code.build), codes.map(|code| code.body), addresses)
}

fn is_same_instruction(codes: [&Disassembly; 2], indices: [usize; 2]) -> bool {
    let [first, second] = [0, 1].map(|side| &codes[side].insts()[indices[side]]);
    let both = |holds: &dyn Fn(&Disassembly, &Inst) -> bool| holds(codes[0], first) && holds(codes[1], second);
    let text = |code: &Disassembly, inst: &Inst| code.build.program.isa.disassemble(code.bytes(inst), 0).0;
    match first.flow {
        _ if first.flow != second.flow => false,
        Flow::Nop => true,
        Flow::Call => is_same_callee(codes, [first.target, second.target]),
        _ if codes[0].decoded.hashes[indices[0]].strict != codes[1].decoded.hashes[indices[1]].strict => false,
        // The hash is blind to registers and stack offsets.
        _ => {
            codes[0].bytes(first) == codes[1].bytes(second)
                || first.len != second.len
                || both(&|_, inst| inst.reference != Reference::None)
                || both(&|code, inst| !code.addresses_in(inst).is_empty())
                || text(codes[0], first) == text(codes[1], second)
        }
    }
}

/// For each instruction of the second function, the address of the same one in the first. Jumps, padding and what
/// the walk did not reach have none. `None` if the functions differ.
pub fn walk(codes: [&Disassembly; 2]) -> Option<Vec<Option<OldAddr>>> {
    let entry = |code: &Disassembly| {
        if code.is_overwritten() { code.body.live_code()[0].start } else { code.body.entry() }
    };
    let mut walk = Lockstep {
        codes,
        origins: vec![None; codes[1].insts().len()],
        is_reached: vec![false; codes[0].insts().len()],
        pending: vec![codes.map(entry)],
        seen: FxHashSet::default(),
        named: Vec::new(),
        steps_left: 8 * (codes[0].insts().len() + codes[1].insts().len()),
    };
    while !walk.pending.is_empty() {
        while let Some(addresses) = walk.pending.pop() {
            walk.follow(addresses)?;
        }
        walk.follow_tables();
    }
    let is_doubled = codes.iter().any(|code| code.is_overwritten());
    let rest = codes[0].fingerprint_of(|index| !walk.is_reached[index]);
    (is_doubled || rest == codes[1].fingerprint_of(|index| walk.origins[index].is_none())).then_some(walk.origins)
}

struct Lockstep<'w> {
    codes: [&'w Disassembly<'w>; 2],
    origins: Vec<Option<OldAddr>>,
    is_reached: Vec<bool>,
    pending: Vec<[OldAddr; 2]>,
    seen: FxHashSet<[usize; 2]>,
    /// Addresses that paired instructions name, each of which may be that of a jump table.
    named: Vec<[OldAddr; 2]>,
    /// Keeps the time linear when many places of one function pair with many of the other.
    steps_left: usize,
}

impl Lockstep<'_> {
    /// Compares from a pair of addresses until control leaves the straight way.
    fn follow(&mut self, addresses: [OldAddr; 2]) -> Option<()> {
        let codes = self.codes;
        let mut positions = [0, 1].map(|side| codes[side].settle(codes[side].position(addresses[side])));
        let mut follows_call = false;
        loop {
            let indices = match positions {
                [Reached::Inside(first), Reached::Inside(second)] => [first, second],
                [Reached::Nowhere, _] | [_, Reached::Nowhere] => return Some(()),
                [Reached::Outside(first), Reached::Outside(second)] if is_same_callee(codes, [first, second]) => {
                    return Some(());
                }
                // After a call that does not return comes whatever the layout put there.
                _ => return follows_call.then_some(()),
            };
            let insts = [0, 1].map(|side| &codes[side].insts()[indices[side]]);
            let is_new = self.origins[indices[1]].is_none() || !self.is_reached[indices[0]];
            if !is_new && (self.origins[indices[1]] == Some(insts[0].address) || !self.seen.insert(indices)) {
                return Some(());
            }
            self.steps_left = self.steps_left.checked_sub(1)?;
            let (is_branch, is_flipped) = (insts[0].flow.is_branch(), insts[0].flow != insts[1].flow);
            let is_alike = match insts.map(|inst| inst.flow) {
                [Flow::Branch(old), Flow::Branch(new)] => {
                    old == new || codes[0].build.program.isa.opposite(old) == Some(new)
                }
                _ => is_same_instruction(codes, indices),
            };
            if !is_alike {
                return follows_call.then_some(());
            }
            self.is_reached[indices[0]] = true;
            self.origins[indices[1]].get_or_insert(insts[0].address);
            if is_branch {
                let [taken, next] = [insts[1].target, insts[1].end()];
                let [taken, next] = if is_flipped { [next, taken] } else { [taken, next] };
                self.pending.extend([[insts[0].target, taken], [insts[0].end(), next]]);
                return Some(());
            }
            let named = |side: usize| codes[side].addresses_in(insts[side]).first().copied();
            self.named.extend(named(0).and_then(|first| Some([first, named(1)?])));
            if !insts[0].flow.falls_through() {
                return Some(());
            }
            follows_call = insts[0].flow.is_call();
            positions = [0, 1].map(|side| codes[side].settle(codes[side].after(indices[side])));
        }
    }

    /// A table is taken to go on for as long as its entries name instructions of the function on both sides.
    fn follow_tables(&mut self) {
        let mut named = std::mem::take(&mut self.named);
        if !self.codes[0].insts().iter().any(|inst| inst.flow == Flow::IndirectJump) {
            return;
        }
        named.sort_unstable();
        named.dedup();
        let formed = self.codes[0].insts().iter().filter(|inst| inst.reference == Reference::Address);
        let starts: RangeMap<_> = formed.map(|inst| inst.target).chain(named.iter().map(|pair| pair[0])).collect();
        for tables in named {
            let end = starts.from(tables[0].saturating_add(1)).first().map_or(OldAddr::MAX, |&end| end);
            for kind in [TableKind::Relative, TableKind::Absolute] {
                let offsets = (0..end - tables[0]).step_by(kind.entry_size() as usize);
                let entry = |side: usize, offset| table_entry(self.codes[side], kind, tables[side], offset);
                self.pending.extend(offsets.map_while(|offset| Some([entry(0, offset)?, entry(1, offset)?])));
            }
        }
    }
}

fn table_entry(code: &Disassembly, kind: TableKind, table: OldAddr, offset: u64) -> Option<OldAddr> {
    let (program, place) = (code.build.program, table.saturating_add(offset));
    let target = match kind {
        TableKind::Relative => program.elf.relative_at(place, table)?,
        TableKind::Absolute => {
            program.relocation_at(place).and_then(|own| own.pointer()).or(program.elf.address_at(place))?
        }
        TableKind::Offsets(_) => return None,
    };
    (!matches!(code.position(target), Reached::Outside(_))).then_some(target)
}
