//! Proves that an optimized file behaves like its original.
//!
//! Both files are read afresh. The address map in the optimized one says what is claimed and is trusted in nothing,
//! and no logic is shared with the code that wrote the file. [`claims`] states what is proven; the other modules
//! each discharge one part of it.

mod changes;
mod claims;
mod findings;
mod frames;
mod front;
mod guards;
mod handlers;
mod identity;
mod image;
mod layout;
mod new_code;
mod old_code;
mod pointers;
mod returns;
mod rows;
mod sealed;
mod slots;
mod start_up;
mod steps;
mod symbols;
mod tables;
mod unwind;
mod wrappers;

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use crate::arch::check::{Sighting, Watched};
use crate::arch::{self, Abi};
use crate::elf::{Elf, MappedFile, Relocation, RelocationKind};
use crate::map::AddressMap;
use changes::Changes;
use claims::Claims;
pub use findings::{Failure, Finding, Flaw};
use frames::{Frames, Record};
use image::Image;
use layout::Layout;
use new_code::NewCode;
use old_code::OldCode;
use pointers::Pointers;
use returns::Returns;
use start_up::StartUp;
use tables::Tables;
use unwind::Unwinding;
use wrappers::Wrappers;

/// The most bytes of the original that one task compares.
const SLICE: u64 = 1 << 20;

/// How much of each kind was proven.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Report {
    pub functions: u64,
    /// In new code.
    pub instructions: u64,
    /// Of new code that stands for a callee.
    pub inlined_bytes: u64,
    /// Comparisons in front of indirect calls and jumps.
    pub guards: u64,
    /// Jumps from old code to new code.
    pub jumps: u64,
    /// Instructions of old code that name new code.
    pub operands: u64,
    /// Changed entries of jump tables that have no relocations.
    pub table_entries: u64,
    /// Changed relocations.
    pub pointers: u64,
    /// Functions whose slots in virtual tables or initializer arrays hold the address of their copy.
    pub addresses_moved: u64,
    pub unwind_rows: u64,
    /// Stretches of new code that have a landing pad.
    pub landing_pads: u64,
    /// Loaded bytes of the original.
    pub bytes_compared: u64,
}

/// If the files differ in behaviour, the error is a [`Failure`]. Any other says why they cannot be compared.
pub fn verify(before: &Elf, after: &Elf) -> Result<Report> {
    run(before, after, false)
}

/// Like [`verify`], but holds only a small part of the files in memory at a time.
pub fn verify_files(before: &MappedFile, after: &MappedFile) -> Result<Report> {
    run(&Elf::parse(before).context("the first file")?, &Elf::parse(after).context("the second file")?, true)
}

/// A place that holds an address of code as a value, in both files.
#[derive(Clone, Copy)]
struct Holder {
    at: u64,
    old: u64,
    new: u64,
}

/// What the checks have gathered.
#[derive(Default)]
struct Tally {
    report: Report,
    findings: Vec<Finding>,
    holders: Vec<Holder>,
    /// Addresses that old code seems to form.
    formed: Vec<Sighting>,
    /// Pages whose addresses old code seems to form.
    pages: Vec<u64>,
    /// The old addresses of the calls that have copies.
    calls: Vec<u64>,
}

impl Tally {
    /// Checks that the address `new` can be followed like `old`. Whether it compares alike is checked in the end.
    fn hold(&mut self, claims: &Claims, at: u64, old: u64, new: u64, flaw: Flaw) -> Result<(), Flaw> {
        if old != new {
            claims.check_landing(new, old, flaw)?;
        } else if claims.tails.contains(old) {
            return Err(Flaw::EntersJump);
        }
        self.holders.push(Holder { at, old, new });
        Ok(())
    }

    fn absorb(&mut self, other: Self) {
        let (sum, more) = (&mut self.report, other.report);
        sum.instructions += more.instructions;
        sum.inlined_bytes += more.inlined_bytes;
        sum.guards += more.guards;
        sum.jumps += more.jumps;
        sum.operands += more.operands;
        sum.unwind_rows += more.unwind_rows;
        sum.landing_pads += more.landing_pads;
        self.findings.extend(other.findings);
        self.holders.extend(other.holders);
        self.formed.extend(other.formed);
        self.pages.extend(other.pages);
        self.calls.extend(other.calls);
    }
}

fn run(before: &Elf, after: &Elf, is_mapped: bool) -> Result<Report> {
    let isa = arch::for_machine(before.machine())?;
    let (abi, checker) = (isa.abi(), isa.checker().context("files of this architecture cannot be verified")?);
    let (map, new_code) = read_map(before, after, abi)?;
    let layout = Layout::new(before, after)?;
    let mut tally = Tally::default();
    layout.check(&new_code, &mut tally.findings);

    let (vendor, [old_bytes, new_bytes]) = (checker.unwind_vendor(), [before, after].map(frames::for_gimli));
    let ((old_frames, relocations), new_frames) = rayon::join(
        || (Frames::read(before, &old_bytes, vendor), read_relocations(before, abi)),
        || Frames::read(after, &new_bytes, vendor),
    );
    let (old_frames, mut new_frames) = (old_frames.context("the first file")?, new_frames.context("the second file")?);
    tally.findings.extend(new_frames.check_index(after).err());
    tally.findings.extend(new_frames.check_old_records(&old_frames, new_code.start).err());

    let old_slots = pointers::constant_slots(before, &relocations, |address| before.u64_at(address));
    let new_slots = pointers::constant_slots(before, &relocations, |address| layout.new_word(address));
    let images = [Image::new(before, checker, old_slots, is_mapped), Image::new(after, checker, new_slots, is_mapped)];
    let claims = Claims::new(abi, images, &old_frames, &map, new_code);

    let (start_up, mut records) = (StartUp::find(&claims), new_frames.records());
    if let Some(routine) = &start_up {
        let record = records.last().filter(|record| routine.code == (record.start..record.end()));
        records = &records[..records.len() - usize::from(record.is_some())];
        tally.findings.extend(routine.check(&claims, &new_frames, record).err());
    }
    let wrappers = Wrappers::find(&claims, &relocations, &new_frames, &mut records, &mut tally.findings);
    let sections = layout.pairs.iter().filter(|pair| pair.old.is_code()).map(|pair| pair.old.addresses()).collect();
    let lost = layout.lost();
    let watched = Watched::new([&lost, claims.tails.touching(0..u64::MAX)].concat());
    let code = OldCode { claims: &claims, frames: &old_frames, sections, wrappers: &wrappers, lost, watched };
    claims.release(None);
    check_code(&code, &new_frames, records, &identity::untested_personalities(&claims, &relocations), &mut tally);
    let routines: Vec<_> = wrappers.code().chain(start_up.as_ref().map(|routine| routine.code.clone())).collect();
    tally.findings.extend(new_code::check_padding(&claims, &routines).err());
    let mut calls = std::mem::take(&mut tally.calls);
    calls.par_sort_unstable();
    identity::check_stored_returns(&code, &relocations, &calls, &mut tally);
    tally.findings.extend(identity::check_profiling(&claims, &relocations, &calls));
    tally.findings.extend(symbols::check(before, after, &map));
    claims.release(None);
    check_data(
        &Pointers { code: &code, layout: &layout, relocations: &relocations, start_up: start_up.as_ref() },
        &mut tally,
    );
    tally.findings.extend(claims.false_starts());

    if !tally.findings.is_empty() {
        return Err(Failure::new(tally.findings, before).into());
    }
    let functions = map.parts.iter().filter(|part| part.is_entry).count() as u64;
    let bytes_compared = layout.pairs.iter().map(|pair| pair.old.data.len() as u64).sum();
    Ok(Report { functions, bytes_compared, ..tally.report })
}

/// The address map, and the addresses of the new code, if the files can belong together.
fn read_map(before: &Elf, after: &Elf, abi: &Abi) -> Result<(AddressMap, Range<u64>)> {
    ensure!(
        before.section(crate::map::SECTION).is_none(),
        "the first file is itself optimized; name the original first"
    );
    let map = AddressMap::read(after)?
        .context("the second file was not made by `relayout optimize`: it has no address map")?;
    ensure!(
        before.machine() == after.machine() && map.original_build_id == before.build_id().unwrap_or_default(),
        "the second file was not made from the first: it names another build id as its original"
    );
    let section = after.new_code().filter(|section| section.is_code());
    let new_code = section.context("the second file has an address map but no new code")?.addresses();
    let is_inside =
        |code: &Range<u64>| new_code.start <= code.start && code.start < code.end && code.end <= new_code.end;
    let is_apart = |one: &Range<u64>, next: &Range<u64>| one.end.max(one.start + abi.jump_size as u64) <= next.start;
    ensure!(
        map.parts.iter().all(|part| is_inside(&part.code)) && map.overwritten.is_sorted_by(is_apart),
        "corrupt address map: it does not fit the code"
    );
    ensure!(
        before.loads().iter().all(|load| load.addresses().end <= new_code.start),
        "the second file was not made from the first: its new code lies inside the original"
    );
    Ok((map, new_code))
}

fn read_relocations(elf: &Elf, abi: &Abi) -> Vec<Relocation> {
    elf.relocations(|kind| match kind {
        _ if kind == abi.relative_relocation => Some(RelocationKind::Relative),
        _ if kind == abi.indirect_relocation => Some(RelocationKind::Indirect),
        _ => None,
    })
}

/// Goes through the old code once. Each slice is checked together with the copies of its functions, while its
/// pages are at hand.
fn check_code(code: &OldCode, new_frames: &Frames, records: &[Record], untested: &[gimli::Pointer], tally: &mut Tally) {
    let (claims, parts) = (code.claims, &code.claims.map.parts);
    let described =
        parts.iter().zip(records).take_while(|(part, record)| part.code == (record.start..record.end())).count();
    let stray = parts.get(described).map(|part| part.code.start).or(records.get(described).map(|record| record.start));
    tally.findings.extend(stray.map(|address| Flaw::UnwindRecord.at(address)));
    let outside = parts.iter().map(|part| part.function).chain(claims.map.overwritten.iter().map(|jump| jump.start));
    tally.findings.extend(outside.filter(|&old| !code.contains(old)).map(|old| Flaw::AddressMap.at(old)));

    let mut by_function: Vec<_> = parts.iter().map(|part| part.function).zip(0..).collect();
    by_function.sort_unstable();
    let size: u64 = code.sections.iter().map(|section| section.end - section.start).sum();
    let slices = code.slices((size / 32).clamp(SLICE / 16, SLICE));
    let check_slice = |slice: Range<u64>| {
        let (mut tally, mut new_code) = (Tally::default(), NewCode::default());
        let (mut unwinding, mut returns) = (Unwinding::new(claims, new_frames, untested), Returns::default());
        code.check(slice.clone(), &mut new_code.sweep, &mut tally);
        let later = &by_function[by_function.partition_point(|part| part.0 < slice.start)..];
        for own in later.chunk_by(|one, other| one.0 == other.0).take_while(|own| own[0].0 < slice.end) {
            for &(_, index) in own {
                let mut outcome = new_code.check_part(claims, &parts[index], &mut tally);
                if index < described {
                    outcome = outcome.and_then(|()| {
                        unwinding.check_part(&parts[index], &records[index], &new_code.depths, &mut tally)
                    });
                }
                tally.findings.extend(outcome.err());
                returns.note_part(claims, &new_code.sweep);
            }
            let outcome = returns.check(claims, own[0].0, &mut tally.calls);
            tally.findings.extend(outcome.err());
        }
        tally.holders.retain(|holder| holder.old != holder.new || code.contains(holder.old));
        claims.release(Some(slice));
        tally
    };
    let tallies: Vec<_> = slices.into_par_iter().with_max_len(1).map(check_slice).collect();
    tallies.into_iter().for_each(|part| tally.absorb(part));
    let pads = code.frames.with_handlers.par_iter().with_min_len(1024);
    tally.findings.par_extend(pads.filter_map(|record| unwind::check_old_pads(claims, code.frames, record).err()));
}

fn check_data(pointers: &Pointers, tally: &mut Tally) {
    let (code, claims) = (pointers.code, pointers.code.claims);
    let before = claims.before.elf;
    let sections = pointers.layout.pairs.iter().filter(|pair| !pair.old.is_code());
    let slices: Vec<_> =
        sections.flat_map(|pair| (0..pair.old.data.len()).step_by(SLICE as usize).map(move |at| (pair, at))).collect();
    let compare = |(pair, start): (&layout::Pair, usize)| {
        let offsets = start..pair.old.data.len().min(start + SLICE as usize);
        let addresses = pair.old.address + start as u64..pair.old.address + offsets.end as u64;
        let changes = Changes::between(&pair.old.data[offsets.clone()], &pair.new.data[offsets], addresses.start);
        claims.release(Some(addresses));
        changes
    };
    let mut changes = Changes::join(slices.into_par_iter().map(compare).collect::<Vec<_>>());

    // The build id has to change, so that debuggers do not take one file for the other.
    for (id, pair) in before.build_id().iter().flat_map(|id| pointers.layout.pairs.iter().map(move |pair| (id, pair))) {
        if pair.old.data.as_ptr_range().contains(&id.as_ptr()) {
            let start = pair.old.address + (before.offset_of(id) - pair.old.offset);
            changes.explain(start..start + id.len() as u64);
        }
    }
    pointers.check(&mut changes, tally);
    for routine in code.frames.personalities().filter_map(|pointer| pointer.direct().ok()) {
        let outcome = tally.hold(claims, routine, routine, routine, Flaw::Personality);
        tally.findings.extend(outcome.err().map(|flaw| flaw.at(routine).of(routine)));
    }
    let mut formed = std::mem::take(&mut tally.formed);
    formed.par_sort_unstable();
    let tables = Tables { code, formed: &formed };
    tables.check_changes(&changes, tally);
    tables.check_unchanged(tally);
    tally.formed = formed;
    pointers.check_identity(tally);
}
