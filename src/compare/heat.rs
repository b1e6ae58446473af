//! Puts one profile onto both builds, so that their figures differ only by what their code does.
//!
//! The profile is matched once, to a build that no optimizer has touched. From there counts reach the other builds by
//! the most exact way that is open to each function: our address map, then a walk beside the same code in another
//! order, and for edited functions the matching of a stale profile.

use std::collections::BTreeMap;
use std::ops::Range;

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::build::Build;
use super::code::{Code, holes};
use super::flow::{self, Graph, Key, Origin, Profiled, Stretch};
use super::likeness::{self, Likeness};
use super::pairing::Pairing;
use crate::elf::Elf;
use crate::map::{Span, SpanKind};
use crate::matching::{Annotated, PinnedHot};
use crate::program::{CalledSlots, Program};

/// By body; `None` for one that ran but whose counts could not be carried over.
pub struct Heat(pub Vec<Option<Vec<Stretch>>>);

/// A walk may miss this share of a function's executed instructions, as it does those of landing pads.
const TOLERATED_LOSS: f64 = 0.01;

fn executed(stretches: impl Iterator<Item = Stretch>) -> f64 {
    stretches.map(|stretch| stretch.executed()).sum()
}

fn in_place(function: &Annotated) -> impl Iterator<Item = Stretch> {
    function.cfg.ids().filter(|&id| function.blocks[id as usize] > 0).map(|id| flow::in_place(function, id))
}

/// All of a function without counts inside it is taken to have run.
fn whole(pinned: &PinnedHot, code: &Range<u64>) -> Stretch {
    let instructions = (pinned.instructions / pinned.entries.max(1)).try_into().unwrap_or(u32::MAX);
    let len = (code.end - code.start) as u32;
    Stretch { address: code.start, count: pinned.entries as f64, len, instructions, ..Stretch::default() }
}

impl Heat {
    /// `profiled` has counts for the build's own program.
    pub fn own(build: &Build, profiled: Profiled) -> Self {
        if build.has_original() {
            return Self::carried(build, profiled, build, &Pairing::new([build, build])).0;
        }
        let mut heat = Self::cold(build);
        let functions = profiled.matching.functions.par_iter();
        let found: Vec<(_, Vec<_>)> = functions.map(|own| (own.cfg.function, in_place(own).collect())).collect();
        let pinned = profiled.matching.pinned.iter().map(|pinned| {
            let code = &profiled.program.region(profiled.program.function(pinned.function).regions[0]).code;
            (pinned.function, vec![whole(pinned, code)])
        });
        for (function, mut stretches) in found.into_iter().chain(pinned) {
            if let Some(body) = build.body_at(profiled.program.function(function).address) {
                heat.0[body].get_or_insert_default().append(&mut stretches);
            }
        }
        heat
    }

    fn cold(build: &Build) -> Self {
        Self(vec![Some(Vec::new()); build.bodies.len()])
    }

    /// `pairing` is of `source`, whose program has the counts, with `build`. Also returns the share of the executed
    /// instructions that did not arrive.
    pub fn carried(source: &Build, profiled: Profiled, build: &Build, pairing: &Pairing) -> (Self, f64) {
        let pair = |function| {
            let from = source.body_at(profiled.program.function(function).address)?;
            Some([from, pairing.0[0][from]?])
        };
        let functions = &profiled.matching.functions;
        let mut graphs: Vec<_> = (functions.par_iter().enumerate())
            .filter_map(|(index, function)| {
                let bodies = pair(function.cfg.function)?;
                Some((index, bodies[1], graph(profiled, index, [source, build], bodies)))
            })
            .collect();

        let mut inlined: FxHashMap<Key, f64> = FxHashMap::default();
        for (key, count) in graphs.iter().filter_map(|entry| entry.2.as_ref()).flat_map(Graph::inlined) {
            *inlined.entry(key).or_default() += count;
        }
        let finish = |(index, body, graph): &mut (usize, usize, Option<Graph>)| {
            let (graph, body) = (graph.as_mut()?, &build.bodies[*body]);
            if inlined.contains_key(&(*index, 0)) {
                graph.solve(build.live_code(body)[0].start, &inlined);
            }
            // What we did not copy runs where it always was.
            let old = graph.absent().filter(|_| !body.parts.is_empty());
            Some(graph.stretches().chain(old).collect::<Vec<_>>())
        };
        let found: Vec<_> = graphs.par_iter_mut().map(|entry| (entry.0, entry.1, finish(entry))).collect();

        let (mut heat, mut arrived) = (Self::cold(build), 0.0);
        for (index, body, stretches) in found {
            arrived += stretches.as_ref().map_or(0.0, |_| functions[index].executed_instructions() as f64);
            heat.0[body] = stretches;
        }
        heat.add_detours(build, profiled, graphs.iter().filter_map(|entry| entry.2.as_ref()));
        for pinned in &profiled.matching.pinned {
            let Some([from, to]) = pair(pinned.function) else { continue };
            let is_same = likeness::judge([source, build], [&source.bodies[from], &build.bodies[to]]) == Likeness::Same;
            heat.0[to] = is_same.then(|| vec![whole(pinned, &build.live_code(&build.bodies[to])[0])]);
        }
        let total: f64 = functions.iter().map(|function| function.executed_instructions() as f64).sum();
        (heat, 1.0 - arrived / total.max(1.0))
    }

    /// A function's address leads to the old code, and from there a jump leads to the new.
    fn add_detours<'g>(&mut self, build: &Build, profiled: Profiled, graphs: impl Iterator<Item = &'g Graph<'g>>) {
        let mut arrivals: BTreeMap<u64, f64> = BTreeMap::new();
        for (address, count) in
            graphs.filter(|_| !build.map.parts.is_empty()).flat_map(|graph| graph.pointed_to(profiled))
        {
            *arrivals.entry(address).or_default() += count;
        }
        let slots = CalledSlots::find(profiled.program);
        for (address, count) in arrivals.into_iter().filter(|arrival| arrival.1 >= 0.5) {
            let marker = build.program.isa.landing_marker(build.elf.bytes_from(address).unwrap_or_default()) as u64;
            let jump = holes(build, &(address..address + marker + 1)).first();
            let Some((jump, body)) = jump.zip(build.body_at(address)) else { continue };
            if let Some(stretches) =
                self.0[body].as_mut().filter(|_| !has_moved(profiled.program, &slots, build.elf, address))
            {
                let len = (jump.end - address).min(marker + build.program.isa.abi().jump_size as u64) as u32;
                let instructions = 1 + u32::from(marker > 0);
                stretches.push(Stretch { address, count, taken: count, len, instructions, ..Stretch::default() });
            }
        }
    }

    /// Takes from `other` the functions whose counts did not arrive, and those that `is_new` names.
    pub fn fill_from(&mut self, other: Self, is_new: impl Fn(usize) -> bool) {
        for (body, (own, other)) in self.0.iter_mut().zip(other.0).enumerate() {
            if (own.is_none() || is_new(body)) && other.as_ref().is_some_and(|other| !other.is_empty()) {
                *own = other;
            }
        }
    }

    pub fn of(&self, body: usize) -> &[Stretch] {
        self.0[body].as_deref().unwrap_or_default()
    }

    pub fn executed_instructions(&self) -> f64 {
        executed(self.0.iter().flatten().flatten().copied())
    }
}

/// Whether `output` has changed what holds the address of the function at `entry`.
fn has_moved(original: &Program, slots: &CalledSlots, output: &Elf, entry: u64) -> bool {
    let slots = original.function_at(entry).and_then(|id| slots.holding(id)).unwrap_or_default();
    let place = slots.first().and_then(|&slot| original.relocation_at(slot)).map(|slot| slot.addend_place);
    place.is_some_and(|place| original.elf.u64_at(place) != output.u64_at(place))
}

fn graph<'p>(profiled: Profiled<'p>, index: usize, builds: [&Build; 2], bodies: [usize; 2]) -> Option<Graph<'p>> {
    let bodies = [0, 1].map(|side| &builds[side].bodies[bodies[side]]);
    let code = Code::live(builds[1], bodies[1]);
    let is_in_place = || bodies[0].regions == bodies[1].regions && likeness::judge(builds, bodies) == Likeness::Same;
    let origins: Vec<_> = if is_in_place() {
        origins_by_map(&code)
    } else if bodies.iter().all(|body| body.parts.is_empty()) {
        origins_by_walk(&Code::of(builds[0], bodies[0]), &code)?
    } else {
        return None;
    };
    let mut graph = Graph::new(profiled, index, &code, &origins);
    let tolerated = TOLERATED_LOSS * profiled.matching.functions[index].executed_instructions() as f64;
    if bodies[1].parts.is_empty() && executed(graph.absent()) > tolerated {
        return None;
    }
    graph.solve(builds[1].live_code(bodies[1])[0].start, &FxHashMap::default());
    Some(graph)
}

fn origins_by_map(code: &Code) -> Vec<Origin> {
    let (map, mut span) = (code.build.map, None);
    let origin = |address: u64| {
        span = span.filter(|span: &&Span| address < span.new + u64::from(span.len)).or_else(|| map.span_at(address));
        match span {
            None => Origin::Same(address),
            Some(span) if span.kind == SpanKind::Copy => Origin::Same(span.old + (address - span.new)),
            Some(span) if span.kind == SpanKind::Added || address != span.new => Origin::Ahead(span.old),
            Some(span) => Origin::Same(span.old),
        }
    };
    code.insts().iter().map(|inst| inst.address).map(origin).collect()
}

fn origins_by_walk(old: &Code, new: &Code) -> Option<Vec<Origin>> {
    let origins = likeness::walk([old, new])?;
    Some(origins.into_iter().map(|origin| origin.map_or(Origin::Unknown, Origin::Same)).collect())
}
