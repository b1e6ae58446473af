//! perf recordings and pre-aggregated records: finding the binary among all that ran, and undoing its optimization.

use std::path::Path;

use anyhow::Result;

use super::addresses::{INSTRUCTIONS_PER_BRANCH, Observations, Tolerance, is_outside};
use super::counts::{Entry, Outcome};
use super::inference::SAMPLE_WEIGHT;
use super::odds::Lore;
use super::target::Target;
use super::{Stage, callees};
use crate::elf::{Elf, MappedFile};
use crate::map::{AddressMap, SpanKind};
use crate::profile::{OUTSIDE, Recording, Sample, Span};

/// What was recorded of one binary: branches, and plain samples, which are on another scale.
#[derive(Default)]
pub struct Recorded {
    branches: Observations,
    samples: Observations,
}

/// Sorts the recordings onto the binaries that they belong to, and drops those of other programs and libraries.
/// The last target is the one that records without any identity are meant for.
pub fn sort(recordings: &[Recording], targets: &[&Target]) -> Result<Vec<Recorded>> {
    let mut sorted: Vec<Recorded> = targets.iter().map(|_| Recorded::default()).collect();
    for recording in recordings {
        let file = MappedFile::open(Path::new(&recording.path)).ok();
        let on_disk = file.as_deref().and_then(|file| Elf::parse(file).ok());
        let on_disk = on_disk.filter(|elf| recording.build_id.is_empty() || has_id(elf, &recording.build_id));
        let own = targets.iter().rposition(|target| is_of(recording, on_disk.as_ref(), target));
        let ran = own.map(|index| targets[index].program.elf).or(on_disk.as_ref());
        let map = ran.map(AddressMap::read).transpose()?.flatten();
        let original = map.as_ref().and_then(|map| targets.iter().position(|target| is_original(map, target)));
        match (ran, original, own) {
            (Some(ran), Some(index), _) => sorted[index].add(recording, ran, map.as_ref()),
            (Some(ran), None, Some(index)) => sorted[index].add(recording, ran, None),
            _ => {}
        }
    }
    Ok(sorted)
}

/// perf pads short ids with zeros and cuts long ones.
fn has_id(elf: &Elf, id: &[u8]) -> bool {
    elf.build_id().is_some_and(|own| {
        id.starts_with(own) && id[own.len()..].iter().all(|&byte| byte == 0) || (id.len() == 20 && own.starts_with(id))
    })
}

fn is_original(map: &AddressMap, target: &Target) -> bool {
    let program = target.program;
    program.elf.build_id().unwrap_or_default() == map.original_build_id
        && program.elf.section(crate::map::SECTION).is_none()
        && map.parts.iter().all(|part| {
            program.region_at(part.function).is_some_and(|region| program.region(region).code.start == part.function)
        })
}

fn is_of(recording: &Recording, on_disk: Option<&Elf>, target: &Target) -> bool {
    /// With fewer positions than this, the wrong binary could fit by chance.
    const CONVINCING: usize = 16;
    let elf = target.program.elf;
    if !recording.build_id.is_empty() {
        return has_id(elf, &recording.build_id);
    }
    if !recording.file_offsets {
        return true;
    }
    // Without an id, the file may have been replaced since. In the right code every sample is at an instruction.
    let positions =
        recording.samples.iter().map(|sample| sample.at).chain(recording.branches.iter().map(|branch| branch.from));
    let positions: Vec<u64> = positions.filter(|&position| !is_outside(position)).collect();
    let tried =
        positions.iter().step_by(positions.len() / 100 + 1).map(|&position| address_of(recording, elf, position));
    let is_instruction = |address: u64| match target.program.region_at(address) {
        Some(region) => target.instructions(region).binary_search_by_key(&address, |inst| inst.address).is_ok(),
        None => elf
            .sections
            .iter()
            .any(|section| section.name.starts_with(".plt") && section.addresses().contains(&address)),
    };
    let fits: Vec<bool> = tried.map(is_instruction).collect();
    let is_same_file =
        on_disk.map(|other| other.data == elf.data || other.build_id().is_some_and(|id| has_id(elf, id)));
    let is_convincing = fits.len() >= CONVINCING && target.program.isa.abi().instruction_align == 1;
    10 * fits.iter().filter(|&&fits| fits).count() >= 9 * fits.len() && (is_convincing || is_same_file.unwrap_or(true))
}

fn address_of(recording: &Recording, elf: &Elf, position: u64) -> u64 {
    if !recording.file_offsets {
        return position;
    }
    let load = elf.loads().iter().find(|load| position.wrapping_sub(load.offset) < load.file_size);
    load.map_or(OUTSIDE, |load| load.address + (position - load.offset))
}

impl Recorded {
    fn add(&mut self, recording: &Recording, ran: &Elf, map: Option<&AddressMap>) {
        let address = |position| address_of(recording, ran, position);
        let span = |span: &Span| Span { from: address(span.from), to: address(span.to), count: span.count };
        let old = |address| map.and_then(|map| map.to_old(address)).unwrap_or(address);
        // A recording with branch stacks has a few samples whose stack was empty.
        if recording.branches.len() <= recording.samples.len() || !recording.file_offsets {
            let samples =
                recording.samples.iter().map(|sample| Sample { at: old(address(sample.at)), count: sample.count });
            self.samples.samples.extend(samples);
        }
        let Some(map) = map else {
            self.branches.branches.extend(recording.branches.iter().map(span));
            self.branches.runs.extend(recording.runs.iter().map(span));
            return;
        };
        (self.branches.tolerance, self.branches.is_vague) = (Tolerance::Any, true);
        for Span { from, to, count } in recording.branches.iter().map(span) {
            // An added jump only completes a transfer that was counted on the way into it, and so does the jump at an
            // old entry.
            let is_added = map.span_at(from).map_or(old(to) == from, |span| span.kind == SpanKind::Added);
            if !is_added {
                self.branches.branches.push(Span { from: old(from), to: old(to), count });
            }
        }
        recording.runs.iter().for_each(|run| self.add_new_run(map, span(run)));
    }

    /// A straight run through new code is, in the old, a row of runs with transfers between them.
    fn add_new_run(&mut self, map: &AddressMap, Span { mut from, to, count }: Span) {
        if map.span_at(from).is_none() {
            return self.branches.runs.push(Span { from, to, count });
        }
        while let Some(span) = map.span_at(from) {
            let end = span.new + u64::from(span.len);
            let old = |address| map.to_old(address).unwrap_or(OUTSIDE);
            if span.kind != SpanKind::Added {
                let last = old(to.min(end - 1).max(from));
                self.branches.runs.push(Span { from: old(from), to: last, count });
                // Leaving an inlined callee is a return.
                let returns = span.call != 0 && map.span_at(end).is_some_and(|next| next.call != span.call);
                self.branches.branches.extend((to >= end && !returns).then(|| Span {
                    from: last,
                    to: old(end),
                    count,
                }));
            }
            if to < end {
                break;
            }
            from = end;
        }
    }

    pub fn attach<'a>(&self, target: &Target) -> [Outcome<'a>; 2] {
        [&self.branches, &self.samples].map(|observations| {
            let mut outcome = Outcome { is_sampled: true, ..Outcome::default() };
            for placed in observations.place(target) {
                let name = target.program.function(placed.counts.function).label().into_owned().into();
                let stage = placed.fits.then_some(Stage::Exact);
                let weight = placed.counts.instructions(target).max(1.0);
                outcome.entries.push(Entry { name, weight, stage, has_changed: !placed.fits });
                outcome.counts.push(placed.counts);
            }
            let is_stray = |address: u64| {
                !is_outside(address)
                    && target.program.region_at(address).is_none()
                    && matches!(
                        target.program.callee_at(address),
                        crate::program::Callee::Unknown | crate::program::Callee::Known(_)
                    )
            };
            let samples = observations
                .samples
                .iter()
                .filter(|sample| is_stray(sample.at))
                .map(|sample| sample.count as f64 * SAMPLE_WEIGHT as f64);
            let branches = observations
                .branches
                .iter()
                .filter(|branch| is_stray(branch.from))
                .map(|branch| branch.count as f64 * INSTRUCTIONS_PER_BRANCH);
            let weight: f64 = samples.chain(branches).sum();
            if weight > 0.0 {
                outcome.entries.push(Entry {
                    name: "[addresses in no function]".into(),
                    weight,
                    stage: None,
                    has_changed: false,
                });
            }
            callees::warm(target, &mut outcome, &[], &Lore::default(), |_| Vec::new());
            outcome
        })
    }
}
