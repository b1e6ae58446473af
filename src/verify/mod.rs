//! Proves that an optimized file behaves like its original.
//!
//! Both files are read afresh. The address map in the optimized one says what is claimed and is trusted in nothing,
//! and no logic is shared with the code that wrote the file. `claims` states what is proven; the other modules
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
mod sframe;
mod slots;
mod spare;
mod start_up;
mod steps;
mod symbols;
mod tables;
mod tally;
mod unwind;
mod wrappers;

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use crate::address::{AddrRange, New, NewAddr, OldAddr, RangeMap};
use crate::arch::{self, Abi};
use crate::elf::{Elf, MappedFile};
use crate::map::{self, AddressMap};
use changes::Changes;
use claims::Claims;
use frames::{FrameRecord, FrameRecords};
use image::Image;
use layout::SectionPairs;
use new_code::NewCode;
use old_code::OldCode;
use pointers::Pointers;
use returns::Returns;
use start_up::StartUp;
use tables::TableCheck;
pub use tally::Report;
use tally::Tally;
use unwind::Unwinding;
use wrappers::Wrappers;

pub use findings::{Failure, Finding, Flaw};
/// The most bytes of the original that one task compares.
const SLICE: u64 = 1 << 20;

/// If the files differ in behaviour, the error is a [`Failure`]. Any other says why they cannot be compared.
pub fn verify(before: &Elf, after: &Elf) -> Result<Report> {
    run(before, &Elf::parse(after.data)?)
}

/// Like [`verify`], but holds only a small part of the files in memory at a time.
pub fn verify_files(before: &MappedFile, after: &MappedFile) -> Result<Report> {
    run(&Elf::of_file(before).context("the first file")?, &Elf::of_file(after).context("the second file")?)
}

fn run(before: &Elf, after: &Elf<New>) -> Result<Report> {
    let isa = arch::for_machine(before.machine())?;
    let (abi, checker) = (isa.abi(), isa.checker());
    let (vendor, old_bytes, new_bytes) = (checker.unwind_vendor(), frames::for_gimli(before), frames::for_gimli(after));
    let ((map, relocations), (old_frames, new_frames)) = rayon::join(
        || (read_map(before, after, abi), before.relocations(abi.relocation_types)),
        || {
            rayon::join(
                || FrameRecords::read(before, &old_bytes, vendor),
                || FrameRecords::read(after, &new_bytes, vendor),
            )
        },
    );
    let (map, new_code) = map?;
    let layout = SectionPairs::new(before, after)?;
    let mut tally = Tally::default();
    layout.check(&new_code, &mut tally.findings);
    front::check(&layout, &mut tally.findings);

    let (old_frames, mut new_frames) = (old_frames.context("the first file")?, new_frames.context("the second file")?);
    tally.findings.extend(new_frames.check_index(after).err());
    tally.findings.extend(new_frames.check_old_records(&old_frames, new_code.start).err());

    let old_slots = image::constant_slots(before, &relocations, |place| before.address_at(place));
    let new_slots = image::constant_slots(before, &relocations, |place| layout.new_address(place));
    let new_slots = new_slots.map(|(slot, target)| (slot.in_output(), target));
    let images = (Image::new(before, checker, old_slots.collect()), Image::new(after, checker, new_slots.collect()));
    let claims = Claims::new(isa, images, &old_frames, &relocations, &map, new_code);
    let stronger = guards::strengthen(&claims);
    let claims = claims.strengthened(stronger);

    let (start_up, mut records) = (StartUp::find(&claims), &new_frames.records[..]);
    if let Some(routine) = &start_up {
        let record = records.last().filter(|record| routine.code == record.code());
        records = &records[..records.len() - usize::from(record.is_some())];
        tally.findings.extend(routine.check(&claims, &new_frames, record).err());
    }
    let wrappers = Wrappers::find(&claims, &new_frames, &mut records, &mut tally.findings);
    let code = OldCode::new(&claims, &layout, &wrappers);
    claims.release(None);
    check_code(&code, &new_frames, records, &identity::untested_personalities(&claims), &mut tally);
    let routines: Vec<_> = wrappers.code().chain(start_up.as_ref().map(|routine| routine.code.clone())).collect();
    let mut of_copies = Tally::default();
    let mut calls = std::mem::take(&mut tally.calls);
    let check_copies = || {
        of_copies.findings.extend(new_code::check_padding(&claims, &routines).err());
        calls.par_sort_unstable();
        let calls = RangeMap::new(calls);
        identity::check_stored_returns(&code, &calls, &mut of_copies);
        of_copies.findings.extend(identity::check_profiling(&claims, &calls));
        of_copies.findings.extend(sframe::check(&claims).err());
        of_copies.findings.extend(symbols::check(before, after, &map));
    };
    claims.release(None);
    let pointers = Pointers { code: &code, layout: &layout, start_up: start_up.as_ref() };
    rayon::join(check_copies, || check_data(&pointers, &mut tally));
    tally.absorb(of_copies);
    tally.findings.extend(claims.false_starts());

    if !tally.findings.is_empty() {
        return Err(Failure::new(tally.findings, before).into());
    }
    let functions = map.entries().count() as u64;
    let bytes_compared = layout.pairs.iter().map(|pair| pair.old.data.len() as u64).sum();
    Ok(Report { functions, bytes_compared, ..tally.report })
}

/// The address map, and the addresses of the new code, if the files can belong together.
fn read_map(before: &Elf, after: &Elf<New>, abi: &Abi) -> Result<(AddressMap, Range<NewAddr>)> {
    ensure!(before.section(map::SECTION).is_none(), "the first file is itself optimized; name the original first");
    let map = AddressMap::read(after)?
        .context("the second file was not made by `relayout optimize`: it has no address map")?;
    ensure!(
        before.machine() == after.machine() && map.original_build_id == before.build_id().unwrap_or_default(),
        "the second file was not made from the first: it names another build id as its original"
    );
    let section = after.new_code().filter(|section| section.is_code());
    let new_code = section.context("the second file has an address map but no new code")?.addresses();
    let is_inside =
        |code: &Range<NewAddr>| new_code.start <= code.start && code.start < code.end && code.end <= new_code.end;
    let is_apart =
        |one: &Range<OldAddr>, next: &Range<OldAddr>| one.end.max(one.start + u64::from(abi.jump_size)) <= next.start;
    ensure!(
        map.parts.iter().all(|part| is_inside(&part.code)) && map.overwritten.is_sorted_by(is_apart),
        "corrupt address map: it does not fit the code"
    );
    ensure!(
        before.end().in_output() <= new_code.start,
        "the second file was not made from the first: its new code lies inside the original"
    );
    Ok((map, new_code))
}

/// Goes through the old code once. Each slice is checked together with the copies of its functions, while its
/// pages are at hand.
fn check_code(
    code: &OldCode,
    new_frames: &FrameRecords<New>,
    records: &[FrameRecord<New>],
    untested: &[gimli::Pointer],
    tally: &mut Tally,
) {
    let (claims, parts) = (code.claims, &code.claims.map.parts);
    let mut unused = records.iter().peekable();
    let records: Vec<_> = parts.iter().map(|part| unused.next_if(|record| record.code() == part.code)).collect();
    tally.findings.extend(unused.next().map(|record| Flaw::UnwindRecord.at(record.start)));
    let outside = parts.iter().map(|part| part.function).chain(claims.map.overwritten.iter().map(|jump| jump.start));
    tally.findings.extend(outside.filter(|&old| !code.contains(old)).map(|old| Flaw::AddressMap.at(old)));

    let by_function: RangeMap<_> = parts.iter().map(|part| part.function).zip(0usize..).collect();
    let size: u64 = code.sections.iter().map(AddrRange::size).sum();
    let slices = code.slices((size / 32).clamp(SLICE / 16, SLICE));
    let check_slice = |slice: Range<OldAddr>| {
        let (mut tally, mut new_code) = (Tally::default(), NewCode::default());
        let (mut unwinding, mut returns) = (Unwinding::new(claims, new_frames, untested), Returns::default());
        code.check(slice.clone(), &mut tally);
        for own in by_function.within(&slice).chunk_by(|one, other| one.0 == other.0) {
            for &(_, index) in own {
                let part = &parts[index];
                let outcome = new_code.check_part(claims, part, &mut tally).and_then(|()| match records[index] {
                    Some(record) => unwinding.check_part(part, record, &new_code.depths, &mut tally),
                    None => unwind::check_undescribed(claims, part),
                });
                tally.findings.extend(outcome.err());
                returns.note_part(claims, &new_code.sweep);
            }
            let outcome = returns.check(claims, own[0].0, &mut tally.calls);
            tally.findings.extend(outcome.err());
        }
        tally.holders.retain(|holder| holder.has_moved() || code.contains(holder.old));
        claims.release(Some(slice));
        tally
    };
    let tallies: Vec<_> = slices.into_par_iter().with_max_len(1).map(check_slice).collect();
    tallies.into_iter().for_each(|part| tally.absorb(part));
    let pads = claims.old_frames.with_handlers[..].par_iter().with_min_len(1024);
    tally.findings.par_extend(pads.filter_map(|record| unwind::check_old_pads(claims, record).err()));
}

fn check_data(pointers: &Pointers, tally: &mut Tally) {
    let (code, claims) = (pointers.code, pointers.code.claims);
    let before = claims.before.elf;
    let sections = pointers.layout.pairs.iter().filter(|pair| !pair.old.is_code());
    let slices: Vec<_> =
        sections.flat_map(|pair| (0..pair.old.data.len()).step_by(SLICE as usize).map(move |at| (pair, at))).collect();
    let compare = |(pair, start): (&layout::SectionPair, usize)| {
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
    for routine in claims.old_frames.personalities().filter_map(|pointer| pointer.direct().ok()).map(OldAddr::new) {
        let outcome = tally.hold(claims, routine.in_output(), routine, routine.in_output(), Flaw::Personality);
        tally.findings.extend(outcome.err().map(|flaw| flaw.at(routine).of(routine)));
    }
    let mut formed = std::mem::take(&mut tally.formed);
    formed.par_sort_unstable();
    let formed = RangeMap::new(formed);
    claims.release(None);
    let tables = TableCheck::new(code, &formed);
    let mut of_unchanged = Tally::default();
    rayon::join(|| tables.check_changes(&changes, tally), || tables.check_unchanged(&mut of_unchanged));
    tally.absorb(of_unchanged);
    claims.release(None);
    pointers.check_identity(&formed, tally);
}
