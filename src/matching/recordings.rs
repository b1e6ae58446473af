//! Recordings by address: finding the binary among all that ran, and putting the counts on its code.

use std::path::Path;

use anyhow::Result;

use super::code::instructions;
use super::observations::Fitted;
use super::retrace::Retrace;
use super::{
    Attached, INSTRUCTIONS_PER_BRANCH, MatchStage, MatchTarget, Observations, Precision, RecordMatch, SAMPLE_WEIGHT,
    callees, static_odds,
};
use crate::address::{FileOffset, NewAddr, OldAddr};
use crate::elf::{Elf, MappedFile};
use crate::map::AddressMap;
use crate::profile::{Accuracy, Position, Recording, total};
use crate::program::Callee;

/// What was recorded of one binary: branches, and plain samples, which are on another scale.
pub struct Recorded<'a> {
    branches: Observations<'a>,
    samples: Observations<'a>,
    /// The weight of those that lie in no function.
    stray_branches: f64,
    stray_samples: f64,
}

/// Sorts the recordings onto the binaries that they belong to, and drops those of other programs and libraries.
/// The last target is the one that records without any identity are meant for.
pub fn sort<'a>(recordings: &[Recording], targets: &[&'a MatchTarget]) -> Result<Vec<Recorded<'a>>> {
    let mut sorted: Vec<Recorded> = targets.iter().map(|target| Recorded::new(target)).collect();
    for recording in recordings {
        let file = OnDisk::open(recording);
        let on_disk = file.elf(recording);
        let own = targets.iter().rposition(|target| is_of(recording, on_disk.as_ref(), target));
        let ran = own.map(|index| targets[index].elf).or(on_disk.as_ref());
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

/// Whatever lies at the path of a recording now.
pub struct OnDisk(Option<MappedFile>);

impl OnDisk {
    pub fn open(recording: &Recording) -> Self {
        Self(MappedFile::open(Path::new(&recording.path)).ok())
    }

    /// The binary that ran, unless it is known to have been replaced.
    pub fn elf(&self, recording: &Recording) -> Option<Elf<'_>> {
        let elf = Elf::parse(self.0.as_deref()?).ok()?;
        (recording.build_id.is_empty() || has_id(&elf, &recording.build_id)).then_some(elf)
    }
}

/// About how many instructions it stands for.
pub fn weight(recording: &Recording) -> f64 {
    let branches = recording.branches.iter().filter(|((from, _), _)| *from != Position::OUTSIDE);
    let branches = total(branches.map(|(_, &count)| count)) as f64 * INSTRUCTIONS_PER_BRANCH;
    if has_plain_samples(recording) {
        total(recording.samples.values().copied()) as f64 * SAMPLE_WEIGHT
    } else {
        branches
    }
}

/// A recording with whole branch stacks has a few samples too, whose stack was empty.
fn has_plain_samples(recording: &Recording) -> bool {
    let is_mostly_plain = recording.runs.is_empty() || recording.branches.len() <= recording.samples.len();
    !recording.samples.is_empty() && (is_mostly_plain || !recording.file_offsets)
}

/// perf pads short ids with zeros and cuts long ones.
pub fn has_id(elf: &Elf, id: &[u8]) -> bool {
    elf.build_id().is_some_and(|own| {
        id.starts_with(own) && id[own.len()..].iter().all(|&byte| byte == 0) || (id.len() == 20 && own.starts_with(id))
    })
}

fn is_original(map: &AddressMap, target: &MatchTarget) -> bool {
    let starts_region = |address| target.region_at(address).is_some_and(|id| target.region(id).code.start == address);
    target.elf.build_id().unwrap_or_default() == map.original_build_id
        && target.elf.section(crate::map::SECTION).is_none()
        && map.parts.iter().all(|part| starts_region(part.function))
}

fn is_of(recording: &Recording, on_disk: Option<&Elf>, target: &MatchTarget) -> bool {
    /// With fewer positions than this, the wrong binary could fit by chance.
    const CONVINCING: usize = 16;
    let elf = target.elf;
    if !recording.build_id.is_empty() {
        return has_id(elf, &recording.build_id);
    }
    if !recording.file_offsets {
        return true;
    }
    // Without an id, the file may have been replaced since. In the right code every sample is at an instruction.
    let positions = recording.samples.keys().chain(recording.branches.keys().map(|(from, _)| from));
    let positions: Vec<_> = positions.filter(|&&position| position != Position::OUTSIDE).collect();
    let tried = positions.iter().step_by(positions.len() / 100 + 1).map(|&&at| address_of(recording, elf, at));
    let is_instruction = |address: OldAddr| match target.region_at(address) {
        Some(region) => instructions(target, region).has_start(address),
        None => elf.sections.iter().any(|it| it.name.starts_with(".plt") && it.addresses().contains(&address)),
    };
    let fits: Vec<bool> = tried.map(|address| address.map(NewAddr::in_input).is_some_and(is_instruction)).collect();
    let is_same_file = |other: &Elf| other.data == elf.data || other.build_id().is_some_and(|id| has_id(elf, id));
    let is_convincing = fits.len() >= CONVINCING && target.isa.are_starts_telling();
    10 * fits.iter().filter(|&&fits| fits).count() >= 9 * fits.len()
        && (is_convincing || on_disk.is_none_or(is_same_file))
}

/// The address in the binary that ran, which may be an optimized one.
fn address_of(recording: &Recording, ran: &Elf, position: Position) -> Option<NewAddr> {
    if !recording.file_offsets {
        return position.inside().map(NewAddr::new);
    }
    ran.address_of(FileOffset::new(position.inside()?)).map(OldAddr::in_output)
}

impl<'a> Recorded<'a> {
    fn new(target: &'a MatchTarget) -> Self {
        let [branches, samples] = [(); 2].map(|()| Observations::new(target, Precision::Instruction));
        Self { branches, samples, stray_branches: 0.0, stray_samples: 0.0 }
    }

    fn is_stray(&self, address: OldAddr) -> bool {
        let target = self.samples.target;
        target.region_at(address).is_none() && !matches!(target.callee_at(address), Callee::Import(_))
    }

    fn add(&mut self, recording: &Recording, ran: &Elf, map: Option<&AddressMap>) {
        let address = |position| address_of(recording, ran, position);
        let old = |address: NewAddr| map.and_then(|map| map.to_old(address)).unwrap_or(address.in_input());
        if has_plain_samples(recording) {
            for (at, count) in recording.samples.iter().filter_map(|(&at, &count)| Some((old(address(at)?), count))) {
                self.samples.add_sample(at, count);
                self.stray_samples += if self.is_stray(at) { count as f64 * SAMPLE_WEIGHT } else { 0.0 };
            }
        }
        if map.is_some() {
            self.branches.precision = Precision::Translated;
        }
        for (&(from, to), &count) in &recording.branches {
            let (from, to) = (address(from), address(to));
            if from.is_some_and(|from| self.is_stray(old(from))) {
                self.stray_branches += count as f64 * INSTRUCTIONS_PER_BRANCH;
            }
            match map {
                Some(map) => Retrace { map, seen: &mut self.branches, count }.branch(from, to),
                None => self.branches.add_branch(from.map(old), to.map(old), count),
            }
        }
        for (&(from, to), &count) in &recording.runs {
            let Some(from) = address(from) else { continue };
            match map.filter(|map| map.spans.at(from).is_some()).zip(address(to)) {
                Some((map, to)) => Retrace { map, seen: &mut self.branches, count }.run(from, to),
                None => self.branches.add_run(from.in_input(), address(to).map(NewAddr::in_input), count),
            }
        }
    }

    pub fn attach(mut self) -> [Attached; 2] {
        self.branches.sight = self.branches.judge_sight();
        [(self.branches, self.stray_branches), (self.samples, self.stray_samples)].map(|(observations, weight)| {
            let target = observations.target;
            let with_record = |Fitted { counts, has_changed, weight }| {
                let name = target.function(counts.function).label().into_owned();
                let stage = (!has_changed).then_some(MatchStage::Exact);
                (counts, RecordMatch { name, weight, stage, has_changed })
            };
            let (counts, records) = observations.fit(|tally| tally.sampled()).into_iter().map(with_record).unzip();
            let mut part = Attached::new(Accuracy::Sampled, counts, records);
            part.inferred = part.records.iter().filter(|record| record.weight == 0.0).count();
            let strays = RecordMatch { name: "[addresses in no function]".into(), weight, ..RecordMatch::default() };
            part.records.extend((weight > 0.0).then_some(strays));
            callees::warm(target, &mut part, &[], &static_odds);
            part
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Recordings of binaries that it optimized go back through this.
    #[test]
    fn the_first_releases_address_map_opens_whole() {
        let stored = std::fs::read("testbins/profiles/formats/version-1.map").unwrap();
        let (map, content) = (AddressMap::decode(&stored).unwrap(), |map: &[u8]| zstd::decode_all(&map[8..]).unwrap());
        assert_eq!(content(&map.encode()), content(&stored));
        assert_eq!([0x5000, 0x502a].map(|new| map.to_old(NewAddr::new(new)).unwrap().get()), [0x1170, 0x1040]);
    }
}
