//! Where the sections of the original are now, and whether the loader maps and protects them as before.
//!
//! Strip tools rebuild a file from its sections: they change offsets, padding and the bounds of segments. So the
//! comparison goes by sections and addresses, and asks of segments only what they mean for each section.

use std::ops::Range;

use anyhow::{Result, bail};
use object::LittleEndian as LE;
use object::elf as abi;

use super::findings::{Failure, Finding, Flaw};
use crate::elf::{Elf, OLD_TEXT_SECTION, Section, Segment};

/// A loaded section of the original, and its counterpart.
pub struct Pair<'a> {
    pub old: &'a Section<'a>,
    pub new: &'a Section<'a>,
}

pub struct Layout<'a> {
    pub(super) before: &'a Elf<'a>,
    pub(super) after: &'a Elf<'a>,
    /// By old address.
    pub pairs: Vec<Pair<'a>>,
    /// The old addresses of each section that has moved, and its new start.
    moved: Vec<(Range<u64>, u64)>,
}

/// Thread-local zeros have addresses that belong to the sections after them.
fn takes_addresses(section: &Section) -> bool {
    section.is_loaded() && section.size > 0 && !(section.kind == abi::SHT_NOBITS && section.has(abi::SHF_TLS))
}

fn load_around<'e>(elf: &'e Elf, addresses: &Range<u64>) -> Option<&'e Segment> {
    elf.loads().iter().find(|load| load.address <= addresses.start && addresses.end <= load.addresses().end)
}

impl<'a> Layout<'a> {
    pub fn new(before: &'a Elf<'a>, after: &'a Elf<'a>) -> Result<Self> {
        let mut by_address: Vec<_> = after.sections.iter().filter(|section| takes_addresses(section)).collect();
        by_address.sort_by_key(|section| section.address);
        let mut pairs = Vec::new();
        for old in before.sections.iter().filter(|section| takes_addresses(section)) {
            let is_superseded = matches!(old.name, ".eh_frame" | ".eh_frame_hdr");
            let here = by_address[by_address.partition_point(|new| new.address < old.address)..].iter();
            let mut here = here.copied().take_while(|new| new.address == old.address);
            let new = match here.find(|new| new.name == old.name || is_superseded || new.name == OLD_TEXT_SECTION) {
                None if is_superseded => return Err(Failure::new(vec![Flaw::OldImage.at(old.address)], before).into()),
                None => by_address.iter().copied().find(|new| new.name == old.name && is_movable(before, old)),
                found => found,
            };
            match new {
                Some(new) if (new.size, new.data.len()) == (old.size, old.data.len()) => pairs.push(Pair { old, new }),
                _ => {
                    bail!("the second file was not made from the first: section {} differs in place or size", old.name)
                }
            }
        }
        pairs.sort_by_key(|pair| pair.old.address);
        let moved = pairs.iter().filter(|pair| pair.old.address != pair.new.address);
        let moved = moved.map(|pair| (pair.old.addresses(), pair.new.address)).collect();
        Ok(Self { before, after, pairs, moved })
    }

    /// Where the byte that was at `address` is now.
    pub fn follow(&self, address: u64) -> u64 {
        let moved = self.moved.iter().find(|moved| moved.0.contains(&address));
        moved.map_or(address, |(old, new)| new + (address - old.start))
    }

    /// The word that stands for the one at `address` of the original.
    pub fn new_word(&self, address: u64) -> Option<u64> {
        self.after.u64_at(self.follow(address))
    }

    pub fn check(&self, new_code: &Range<u64>, findings: &mut Vec<Finding>) {
        let identity = |elf: &Elf| {
            let header = elf.header;
            (header.e_ident.os_abi, header.e_type.get(LE), header.e_flags.get(LE))
        };
        if identity(self.before) != identity(self.after) {
            findings.push(Flaw::Header.at(self.after.image().start));
        }
        findings.extend(self.pairs.iter().filter_map(|pair| self.check_section(pair).err()));
        findings.extend(self.after.loads().iter().filter_map(|load| self.check_load(load, new_code).err()));
        if !load_around(self.after, new_code).is_some_and(|load| load.has(abi::PF_X)) {
            findings.push(Flaw::Segment.at(new_code.start));
        }
        self.check_descriptions(findings);
        self.check_front(findings);
    }

    fn check_section(&self, &Pair { old, new }: &Pair) -> Result<(), Finding> {
        let Some(old_load) = load_around(self.before, &old.addresses()) else { return Ok(()) };
        let new_load = load_around(self.after, &new.addresses()).ok_or(Flaw::Segment.at(new.address))?;
        let is_sealed = |elf: &Elf, address| {
            elf.segment(abi::PT_GNU_RELRO).is_some_and(|relro| relro.addresses().contains(&address))
        };
        let is_zeroed = |elf: &Elf, section: &Section| {
            elf.bytes_from(section.address)
                .unwrap_or_default()
                .iter()
                .take(section.size as usize)
                .all(|&byte| byte == 0)
        };
        let is_in_place = old.address == new.address;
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
            && (is_in_place || new.address.is_multiple_of(old.align));
        if is_sound { Ok(()) } else { Err(Flaw::Segment.at(new.address)) }
    }

    fn check_load(&self, load: &Segment, new_code: &Range<u64>) -> Result<(), Finding> {
        let addresses = load.addresses();
        let overlaps = |other: &Segment| other.address < addresses.end && addresses.start < other.addresses().end;
        let is_congruent = load.address.wrapping_sub(load.offset).is_multiple_of(load.align.max(1));
        if load.file_size > 0 && !is_congruent {
            return Err(Flaw::Segment.at(load.address));
        }
        if load.memory_size == 0 || self.before.loads().iter().any(overlaps) {
            return Ok(());
        }
        let is_code_alone =
            addresses == *new_code || (addresses.start == new_code.start && self.has_no_room_for_header());
        if load.has(abi::PF_W) || (load.has(abi::PF_X) && !is_code_alone) {
            return Err(Flaw::Hardening.at(load.address));
        }
        let page_size = self.before.loads().iter().map(|old| old.align).min().unwrap_or(0).max(4096);
        // A page has one set of permissions and one content.
        let shares_page = |other: &Segment| {
            other.address < load.address && other.addresses().end > load.address / page_size * page_size
        };
        let is_sound = load.has(abi::PF_R) && load.align >= page_size && !self.after.loads().iter().any(shares_page);
        if is_sound { Ok(()) } else { Err(Flaw::Segment.at(load.address)) }
    }

    /// Checks the program headers that describe loaded bytes, or the process.
    fn check_descriptions(&self, findings: &mut Vec<Finding>) {
        let essence = |segment: &Segment, address: u64| match segment.kind {
            abi::PT_GNU_STACK => Some((segment.kind.0, segment.flags.0.into(), segment.memory_size)),
            // These are judged by their effect.
            abi::PT_LOAD | abi::PT_NOTE | abi::PT_GNU_RELRO | abi::PT_GNU_EH_FRAME | abi::PT_PHDR | abi::PT_NULL => {
                None
            }
            _ => (segment.file_size > 0 || segment.memory_size > 0).then_some((
                segment.kind.0,
                address,
                segment.memory_size,
            )),
        };
        let old: Vec<_> =
            self.before.segments.iter().filter_map(|old| essence(old, self.follow(old.address))).collect();
        let new: Vec<_> = self.after.segments.iter().filter_map(|new| essence(new, new.address)).collect();
        let unmatched = old.iter().filter(|old| !new.contains(old)).chain(new.iter().filter(|new| !old.contains(new)));
        findings.extend(unmatched.map(|&(kind, address, _)| match abi::ProgramType(kind) {
            abi::PT_GNU_STACK => Flaw::Hardening.at(0),
            abi::PT_GNU_PROPERTY => Flaw::Hardening.at(address),
            _ => Flaw::Segment.at(address),
        }));
        let template = |elf: &Elf| {
            elf.segment(abi::PT_TLS).filter(|tls| tls.memory_size > 0).map(|tls| (tls.file_size, tls.align))
        };
        if template(self.before) != template(self.after) {
            findings.push(Flaw::Segment.at(self.after.segment(abi::PT_TLS).map_or(0, |tls| tls.address)));
        }
        let header = self.after.header;
        for segment in self.after.segments.iter().filter(|segment| segment.file_size > 0) {
            let is_in_place = self.after.file_offset(segment.address) == Some(segment.offset);
            let is_sound = match segment.kind {
                abi::PT_PHDR => {
                    let size = u64::from(header.e_phnum.get(LE)) * u64::from(header.e_phentsize.get(LE));
                    is_in_place && (segment.offset, segment.file_size) == (header.e_phoff.get(LE), size)
                }
                // The kernel reads these from the file and not from memory.
                abi::PT_INTERP | abi::PT_GNU_PROPERTY => is_in_place,
                _ => true,
            };
            findings.extend((!is_sound).then(|| Flaw::Segment.at(segment.address)));
        }
    }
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
