//! Puts one profile onto both builds, so that their figures differ only by what their code does.
//!
//! The profile is matched once, to a build that no optimizer has touched. From there counts reach the other builds by
//! the most exact way that is open to each function: our address map, then a walk beside the same code in another
//! order, and for edited functions the matching of a stale profile.

use std::collections::BTreeMap;
use std::ops::Range;

use oxc_index::{IndexVec, index_vec};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::build::{BodyId, Build};
use super::disassembly::Disassembly;
use super::flow::{CountedBlock, NewFunction, Profiled, StandsFor, in_place};
use super::pairing::Pairing;
use super::similarity::{self, Similarity};
use crate::address::{AddrRange, OldAddr};
use crate::arch::Inst;
use crate::elf::Elf;
use crate::map::{Origin, Span, SpanKind};
use crate::matching::{Annotated, PinnedHot};
use crate::program::{CalledSlots, Program};

/// The blocks that ran in each body; `None` for one whose counts could not be carried over.
pub struct Execution(pub IndexVec<BodyId, Option<Vec<CountedBlock>>>);

/// A walk may miss this share of a function's executed instructions, as it does those of landing pads.
const TOLERATED_LOSS: f64 = 0.01;

/// All of a function without counts inside it is taken to have run.
fn whole(pinned: &PinnedHot, code: &Range<OldAddr>) -> CountedBlock {
    let instructions = (pinned.instructions / pinned.entries.max(1)).try_into().unwrap_or(u32::MAX);
    let len = code.size() as u32;
    CountedBlock { address: code.start, count: pinned.entries as f64, len, instructions, ..CountedBlock::default() }
}

impl Execution {
    /// `profiled` has counts for the build's own program.
    pub fn own(build: &Build, profiled: Profiled) -> Self {
        if build.has_original() {
            return Self::carried(build, profiled, build, &Pairing::new([build, build])).0;
        }
        let mut execution = Self::cold(build);
        let functions = profiled.matching.functions.par_iter();
        let found: Vec<(_, Vec<_>)> = functions.map(|own| (own.cfg.function, in_place(own).collect())).collect();
        let pinned = profiled.matching.pinned.iter().map(|pinned| {
            let code = &profiled.program.region(profiled.program.function(pinned.function).regions[0]).code;
            (pinned.function, vec![whole(pinned, code)])
        });
        for (function, mut blocks) in found.into_iter().chain(pinned) {
            if let Some(body) = build.body_at(profiled.program.function(function).address) {
                execution.0[body].get_or_insert_default().append(&mut blocks);
            }
        }
        execution
    }

    fn cold(build: &Build) -> Self {
        Self(index_vec![Some(Vec::new()); build.bodies.len()])
    }

    /// `pairing` is of `source`, whose program has the counts, with `build`. Also returns the share of the executed
    /// instructions that did not arrive.
    pub fn carried<'p>(source: &Build, profiled: Profiled<'p>, build: &Build, pairing: &Pairing) -> (Self, f64) {
        let pair = |function| {
            let from = source.body_at(profiled.program.function(function).address)?;
            Some([from, pairing.0[0][from]?])
        };
        let functions = &profiled.matching.functions;
        let copy_of = |function: &'p Annotated| {
            let bodies = pair(function.cfg.function)?;
            Some((function, bodies[1], follow(profiled, function, [source, build], bodies)))
        };
        let mut copies: Vec<_> = functions.par_iter().filter_map(copy_of).collect();

        let mut inlined = FxHashMap::default();
        for (block, count) in copies.iter().flat_map(|(.., copy)| copy).flat_map(NewFunction::inlined) {
            *inlined.entry(block).or_default() += count;
        }
        let finish = |function: &Annotated, body: BodyId, copy: &mut NewFunction| -> Vec<_> {
            if inlined.contains_key(&function.cfg.entry()) {
                copy.solve(&inlined);
            }
            // What we did not copy runs where it always was.
            copy.counted().chain(copy.absent().filter(|_| !build.bodies[body].parts.is_empty())).collect()
        };
        let found = copies.par_iter_mut().map(|(function, body, copy)| Some(finish(function, *body, copy.as_mut()?)));
        let (mut execution, mut arrived) = (Self::cold(build), 0.0);
        for (blocks, (function, body, _)) in found.collect::<Vec<_>>().into_iter().zip(&copies) {
            arrived += blocks.as_ref().map_or(0.0, |_| function.executed_instructions() as f64);
            execution.0[*body] = blocks;
        }
        if !build.map.parts.is_empty() {
            let pointed_to = copies.iter().flat_map(|(.., copy)| copy).flat_map(NewFunction::pointed_to);
            execution.add_redirects(build, profiled.program, pointed_to);
        }
        for pinned in &profiled.matching.pinned {
            let Some([from, to]) = pair(pinned.function) else { continue };
            let is_same =
                similarity::judge([source, build], [&source.bodies[from], &build.bodies[to]]) == Similarity::Same;
            execution.0[to] = is_same.then(|| vec![whole(pinned, &build.bodies[to].live_code()[0])]);
        }
        let total: f64 = functions.iter().map(|function| function.executed_instructions() as f64).sum();
        (execution, 1.0 - arrived / total.max(1.0))
    }

    /// A function's address leads to the old code, and from there a jump leads to the new.
    fn add_redirects(&mut self, build: &Build, original: &Program, pointed_to: impl Iterator<Item = (OldAddr, f64)>) {
        let mut arrivals = BTreeMap::<_, f64>::new();
        pointed_to.for_each(|(address, count)| *arrivals.entry(address).or_default() += count);
        let slots = CalledSlots::find(original);
        for (address, count) in arrivals.into_iter().filter(|arrival| arrival.1 >= 0.5) {
            let marker = build.program.isa.landing_marker(build.elf.bytes_from(address).unwrap_or_default());
            let jump = build.map.overwritten.touching(&address.span(marker + 1)).first();
            let Some((jump, body)) = jump.zip(build.body_at(address)) else { continue };
            if let Some(blocks) = self.0[body].as_mut().filter(|_| !has_moved(original, &slots, build.elf, address)) {
                let len = (jump.end - address).min(marker + u64::from(build.program.isa.abi().jump_size)) as u32;
                let instructions = 1 + u32::from(marker > 0);
                blocks.push(CountedBlock {
                    address,
                    count,
                    taken_out: count,
                    len,
                    instructions,
                    ..CountedBlock::default()
                });
            }
        }
    }

    /// Takes from `other` the functions whose counts did not arrive, and those that `is_new` names.
    pub fn fill_from(&mut self, other: Self, is_new: impl Fn(BodyId) -> bool) {
        for ((body, own), other) in self.0.iter_mut_enumerated().zip(other.0) {
            if (own.is_none() || is_new(body)) && other.as_ref().is_some_and(|other| !other.is_empty()) {
                *own = other;
            }
        }
    }

    pub fn of(&self, body: BodyId) -> &[CountedBlock] {
        self.0[body].as_deref().unwrap_or_default()
    }

    pub fn blocks(&self) -> impl Iterator<Item = &CountedBlock> {
        self.0.iter().flatten().flatten()
    }

    pub fn instructions(&self) -> f64 {
        self.blocks().map(CountedBlock::executed).sum()
    }
}

/// Whether `output` has changed what holds the address of the function at `entry`.
fn has_moved(original: &Program, slots: &CalledSlots, output: &Elf, entry: OldAddr) -> bool {
    let slots = original.function_at(entry).and_then(|id| slots.holding(id)).unwrap_or_default();
    let place = slots.first().and_then(|&slot| original.relocation_at(slot)).and_then(|slot| slot.addend_place);
    place.is_some_and(|place| original.elf.u64_at(place) != output.u64_at(place))
}

/// Carries the counts of `function`, which is the first of `bodies`, to the second.
fn follow<'p>(
    profiled: Profiled<'p>,
    function: &'p Annotated,
    builds: [&Build; 2],
    bodies: [BodyId; 2],
) -> Option<NewFunction<'p>> {
    let bodies = [0, 1].map(|side| &builds[side].bodies[bodies[side]]);
    let code = Disassembly::live(builds[1], bodies[1]);
    // Without its original, a copied function has its counts in the copy, to which no address map leads.
    let is_in_place = bodies[0].regions == bodies[1].regions && !builds[0].is_overwritten(bodies[0]);
    let origins = if is_in_place && similarity::judge(builds, bodies) == Similarity::Same {
        origins_by_map(&code)
    } else if bodies.iter().all(|body| body.parts.is_empty()) {
        let origins = similarity::walk([&Disassembly::of(builds[0], bodies[0]), &code])?;
        origins.into_iter().map(|origin| origin.map_or(StandsFor::Nothing, StandsFor::Own)).collect()
    } else {
        return None;
    };
    let mut copy = NewFunction::new(profiled, function, &code, &origins);
    let tolerated = TOLERATED_LOSS * function.executed_instructions() as f64;
    if bodies[1].parts.is_empty() && copy.absent().map(|block| block.executed()).sum::<f64>() > tolerated {
        return None;
    }
    copy.solve(&FxHashMap::default());
    Some(copy)
}

fn origins_by_map(code: &Disassembly) -> Vec<StandsFor> {
    let (map, mut span) = (code.build.map, None);
    let origin = |inst: &Inst| {
        let address = inst.address.in_output();
        span = span.filter(|span: &&Span| address < span.end()).or_else(|| map.spans.at(address));
        let Some(span) = span else { return StandsFor::Own(inst.address) };
        match (span.kind, span.origin_of(address)) {
            (SpanKind::Added, Origin { at, call: None }) => StandsFor::Ahead(at),
            (SpanKind::Added, _) => StandsFor::Nothing,
            (SpanKind::Recoded, _) if address != span.new => StandsFor::Nothing,
            (_, Origin { at, call: None }) => StandsFor::Own(at),
            (_, Origin { at, .. }) => StandsFor::Inlined(at),
        }
    };
    code.insts().iter().map(origin).collect()
}
