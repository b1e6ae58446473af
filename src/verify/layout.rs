//! Where the sections of the original are now, and whether the loader maps and protects them as before.
//!
//! Strip tools rebuild a file from its sections: they change offsets, padding and the bounds of segments. So the
//! comparison goes by sections and addresses, and asks of segments only what they mean for each section.

use std::ops::Range;

use anyhow::{Result, bail};
use object::LittleEndian as LE;
use object::elf as abi;

use super::findings::{Failure, Finding, Flaw};
use crate::address::{Addr, New, NewAddr, OldAddr, RangeMap, Space};
use crate::elf::{Elf, OLD_TEXT_SECTION, Section, Segment};

/// A loaded section of the original, and its counterpart.
pub struct SectionPair<'a> {
    pub old: &'a Section<'a>,
    pub new: &'a Section<'a, New>,
}

impl SectionPair<'_> {
    pub fn shift(&self) -> i64 {
        self.new.address.distance_from(self.old.address.in_output())
    }
}

pub struct SectionPairs<'a> {
    pub before: &'a Elf<'a>,
    pub after: &'a Elf<'a, New>,
    /// By old address.
    pub pairs: Vec<SectionPair<'a>>,
    /// The old addresses of each section that has moved, and its new start.
    moved: RangeMap<(Range<OldAddr>, NewAddr)>,
}

/// Thread-local zeros have addresses that belong to the sections after them.
fn takes_addresses<S: Space>(section: &Section<S>) -> bool {
    section.is_loaded() && section.size > 0 && !(section.kind == abi::SHT_NOBITS && section.has(abi::SHF_TLS))
}

fn load_around<'e, S: Space>(elf: &'e Elf<S>, addresses: &Range<Addr<S>>) -> Option<&'e Segment<S>> {
    elf.loads().iter().find(|load| load.address <= addresses.start && addresses.end <= load.addresses().end)
}

impl<'a> SectionPairs<'a> {
    pub fn new(before: &'a Elf<'a>, after: &'a Elf<'a, New>) -> Result<Self> {
        let loaded = after.sections.iter().filter(|section| takes_addresses(section));
        let by_address: RangeMap<_> = loaded.map(|section| (section.address, section)).collect();
        let mut pairs = Vec::new();
        for old in before.sections.iter().filter(|section| takes_addresses(section)) {
            let is_superseded = matches!(old.name, ".eh_frame" | ".eh_frame_hdr" | ".sframe");
            let mut here = by_address.starting_at(old.address.in_output()).iter().map(|found| found.1);
            let new = match here.find(|new| new.name == old.name || is_superseded || new.name == OLD_TEXT_SECTION) {
                None if is_superseded => return Err(Failure::new(vec![Flaw::OldImage.at(old.address)], before).into()),
                None => {
                    by_address.iter().map(|found| found.1).find(|new| new.name == old.name && is_movable(before, old))
                }
                found => found,
            };
            match new {
                Some(new) if (new.size, new.data.len()) == (old.size, old.data.len()) => {
                    pairs.push(SectionPair { old, new })
                }
                _ => {
                    bail!("the second file was not made from the first: section {} differs in place or size", old.name)
                }
            }
        }
        pairs.sort_by_key(|pair| pair.old.address);
        let moved = pairs.iter().filter(|pair| pair.shift() != 0);
        let moved = moved.map(|pair| (pair.old.addresses(), pair.new.address)).collect();
        Ok(Self { before, after, pairs, moved })
    }

    /// Where the byte that was at `address` is now.
    pub fn follow(&self, address: OldAddr) -> NewAddr {
        self.moved.at(address).map_or(address.in_output(), |(old, new)| *new + (address - old.start))
    }

    /// What the word holds that stands for the one at `place` of the original.
    pub fn new_address(&self, place: OldAddr) -> Option<NewAddr> {
        self.after.address_at(self.follow(place))
    }

    pub fn moved_pairs(&self) -> impl Iterator<Item = &SectionPair<'_>> {
        self.pairs.iter().filter(|pair| pair.shift() != 0)
    }

    /// Whether something that has stayed in place leaves no room for one more program header.
    fn has_no_room_for_header(&self) -> bool {
        let header = self.after.header;
        let end =
            header.e_phoff.get(LE) + (u64::from(header.e_phnum.get(LE)) + 1) * u64::from(header.e_phentsize.get(LE));
        let moved_notes = self.moved_pairs().filter(|pair| pair.old.kind == abi::SHT_NOTE);
        let needed = end + moved_notes.map(|pair| pair.new.size + pair.new.align).sum::<u64>();
        self.pairs.iter().any(|pair| pair.shift() == 0 && pair.new.offset.get() < needed)
    }

    pub fn check(&self, new_code: &Range<NewAddr>, findings: &mut Vec<Finding>) {
        let identity =
            |header: &abi::FileHeader64<LE>| (header.e_ident.os_abi, header.e_type.get(LE), header.e_flags.get(LE));
        if identity(self.before.header) != identity(self.after.header) {
            findings.push(Flaw::Header.at(self.after.image().start));
        }
        findings.extend(self.pairs.iter().filter_map(|pair| self.check_section(pair).err()));
        findings.extend(self.after.loads().iter().filter_map(|load| self.check_load(load, new_code).err()));
        if !load_around(self.after, new_code).is_some_and(|load| load.has(abi::PF_X)) {
            findings.push(Flaw::Segment.at(new_code.start));
        }
        self.check_descriptions(findings);
    }

    fn check_section(&self, &SectionPair { old, new }: &SectionPair) -> Result<(), Finding> {
        let Some(old_load) = load_around(self.before, &old.addresses()) else { return Ok(()) };
        let new_load = load_around(self.after, &new.addresses()).ok_or(Flaw::Segment.at(new.address))?;
        let is_in_place = old.address.in_output() == new.address;
        let seals = (is_sealed(self.before, old.address), is_sealed(self.after, new.address));
        // Zero-filled padding at the end of the sealed range holds nothing to protect.
        let has_content = !old.data.is_empty();
        let tolerated = if !is_in_place && self.has_no_room_for_header() { abi::PF_X.0 } else { 0 };
        if new_load.flags.0 & !old_load.flags.0 & !tolerated != 0 || (has_content && seals == (true, false)) {
            return Err(Flaw::Hardening.at(new.address));
        }
        let is_sound = if is_in_place { new_load.flags == old_load.flags } else { new_load.has(abi::PF_R) }
            && (seals != (false, true) || !new_load.has(abi::PF_W))
            && (has_content || !is_zeroed(self.before, old) || is_zeroed(self.after, new))
            && (is_in_place || new.address.is_aligned(old.align));
        if is_sound { Ok(()) } else { Err(Flaw::Segment.at(new.address)) }
    }

    fn check_load(&self, load: &Segment<New>, new_code: &Range<NewAddr>) -> Result<(), Finding> {
        let addresses = load.addresses();
        let overlaps = |other: Segment<New>| other.address < addresses.end && addresses.start < other.addresses().end;
        let is_congruent = load.bias().is_multiple_of(load.align.max(1));
        if load.file_size > 0 && !is_congruent {
            return Err(Flaw::Segment.at(load.address));
        }
        if load.memory_size == 0 || self.before.loads().iter().map(Segment::in_output).any(overlaps) {
            return Ok(());
        }
        let is_code_alone =
            addresses == *new_code || (addresses.start == new_code.start && self.has_no_room_for_header());
        if load.has(abi::PF_W) || (load.has(abi::PF_X) && !is_code_alone) {
            return Err(Flaw::Hardening.at(load.address));
        }
        let page_size = self.before.loads().iter().map(|old| old.align).min().unwrap_or(0).max(4096);
        // A page has one set of permissions and one content.
        let shares_page = |other: &Segment<New>| {
            other.address < load.address && other.addresses().end > load.address.align_down(page_size)
        };
        let is_sound = load.has(abi::PF_R) && load.align >= page_size && !self.after.loads().iter().any(shares_page);
        if is_sound { Ok(()) } else { Err(Flaw::Segment.at(load.address)) }
    }

    /// Checks the program headers that describe loaded bytes, or the process.
    fn check_descriptions(&self, findings: &mut Vec<Finding>) {
        let essence = |segment: &Segment<New>, address: NewAddr| match segment.kind {
            abi::PT_GNU_STACK => Some((segment.kind.0, segment.flags.0, NewAddr::ZERO, segment.memory_size)),
            // These are judged by their effect.
            abi::PT_GNU_SFRAME => Some((segment.kind.0, 0, NewAddr::ZERO, 0)),
            abi::PT_LOAD | abi::PT_NOTE | abi::PT_GNU_RELRO | abi::PT_GNU_EH_FRAME | abi::PT_PHDR | abi::PT_NULL => {
                None
            }
            _ => (segment.file_size > 0 || segment.memory_size > 0).then_some((
                segment.kind.0,
                0,
                address,
                segment.memory_size,
            )),
        };
        let old: Vec<_> =
            self.before.segments.iter().filter_map(|old| essence(&old.in_output(), self.follow(old.address))).collect();
        let new: Vec<_> = self.after.segments.iter().filter_map(|new| essence(new, new.address)).collect();
        let unmatched = old.iter().filter(|old| !new.contains(old)).chain(new.iter().filter(|new| !old.contains(new)));
        findings.extend(unmatched.map(|&(kind, _, address, _)| match abi::ProgramType(kind) {
            abi::PT_GNU_STACK | abi::PT_GNU_PROPERTY => Flaw::Hardening.at(address),
            _ => Flaw::Segment.at(address),
        }));
        let template = |tls: Segment<New>| (tls.memory_size > 0).then_some((tls.file_size, tls.align));
        let (old, new) =
            (self.before.segment(abi::PT_TLS).map(Segment::in_output), self.after.segment(abi::PT_TLS).copied());
        if old.and_then(template) != new.and_then(template) {
            findings.push(Flaw::Segment.at(new.unwrap_or_default().address));
        }
        let header = self.after.header;
        for segment in self.after.segments.iter().filter(|segment| segment.file_size > 0) {
            let is_in_place = self.after.file_offset(segment.address) == Some(segment.offset);
            let is_sound = match segment.kind {
                abi::PT_PHDR => {
                    let size = u64::from(header.e_phnum.get(LE)) * u64::from(header.e_phentsize.get(LE));
                    is_in_place && (segment.offset.get(), segment.file_size) == (header.e_phoff.get(LE), size)
                }
                // The kernel reads these from the file and not from memory.
                abi::PT_INTERP | abi::PT_GNU_PROPERTY => is_in_place,
                _ => true,
            };
            findings.extend((!is_sound).then(|| Flaw::Segment.at(segment.address)));
        }
    }
}

fn is_sealed<S: Space>(elf: &Elf<S>, address: Addr<S>) -> bool {
    elf.segment(abi::PT_GNU_RELRO).is_some_and(|relro| relro.addresses().contains(&address))
}

fn is_zeroed<S: Space>(elf: &Elf<S>, section: &Section<S>) -> bool {
    elf.bytes_from(section.address).unwrap_or_default().iter().take(section.size as usize).all(|&byte| byte == 0)
}

/// Whether programs find the section through headers and dynamic tags alone.
fn is_movable(elf: &Elf, section: &Section) -> bool {
    let is_named_by = |kind| elf.segments.iter().any(|by| by.kind == kind && by.addresses().contains(&section.address));
    section.kind == abi::SHT_NOTE || is_named_by(abi::PT_INTERP) || is_for_loader(elf, section)
}

pub fn is_for_loader(elf: &Elf, section: &Section) -> bool {
    let is_plain =
        matches!(section.kind, abi::SHT_PROGBITS | abi::SHT_NOBITS | abi::SHT_X86_64_UNWIND | abi::SHT_DYNAMIC);
    !is_plain && !section.has(abi::SHF_WRITE) && !elf.dynamic.is_empty()
}
