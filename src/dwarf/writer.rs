//! Writes entries: new ones for the end of a unit, and others in the place of old ones.
//!
//! Nothing inside a unit may shift, or every reference within it would have to follow. So an old entry that changes
//! gets another abbreviation and exactly its old size, and the unit gets its own copy of the abbreviations.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::{Result, ensure};
use gimli::Reader;
use gimli::constants::{self as dw, DwAt, DwForm, DwTag};
use gimli::leb128::write::Leb128;
use rustc_hash::FxHashMap;

use super::changes::{Changes, Site, Target};
use super::unit::{Abbreviation, Attribute, Id, Unit, bytes_at};
use crate::unwind::encoding::{push_sleb, push_uleb};

/// A field whose value is not known yet.
#[derive(Clone, Copy)]
enum Pending {
    Link(u8, Target),
    /// Four bytes that refer to the entry at this offset of the same unit, or to its copy if it gets one.
    Copy(u64),
}

pub struct Writer<'u> {
    pub unit: Unit<'u>,
    pub changes: Changes,
    /// The abbreviation, values and pending fields of the entry that is being written.
    abbreviation: Vec<u8>,
    values: Vec<u8>,
    pending: Vec<(usize, Pending)>,
    near_references: Vec<(Site, u64)>,
    codes: FxHashMap<Cow<'u, [u8]>, u64>,
    next_code: u64,
    new_abbreviations: Vec<u8>,
    new_root: Option<(u64, Vec<u8>)>,
}

impl<'u> Writer<'u> {
    pub fn new(unit: Unit<'u>) -> Self {
        Self {
            unit,
            changes: Changes::default(),
            abbreviation: Vec::new(),
            values: Vec::new(),
            pending: Vec::new(),
            near_references: Vec::new(),
            codes: FxHashMap::default(),
            next_code: unit.abbreviations.all.last().map_or(0, |last| last.code) + 1,
            new_abbreviations: Vec::new(),
            new_root: None,
        }
    }

    /// Gives this half of a split unit the id in [`Changes::split_id`]. That is the last field of the header, or before
    /// DWARF 5 an attribute of the root.
    pub fn renew_id(&mut self) {
        self.unit.gets_new_id = true;
        if self.unit.header.dwo_id.is_some() {
            self.changes.link(Site::Old(Id::Info, self.unit.header.root_at - size_of::<u64>()), 8, Target::SplitId);
        }
    }

    /// Finds the fields of an attribute that depend on where things end up. With `wants_copies`, references to
    /// entries go to their copies.
    fn for_each_pending(unit: &Unit, attribute: &Attribute, wants_copies: bool, mut visit: impl FnMut(usize, Pending)) {
        let entry = |offset| if wants_copies { Target::Copy(offset) } else { Target::Old(Id::Info, offset) };
        match attribute.spec.form {
            dw::DW_FORM_ref_addr => visit(0, Pending::Link(attribute.width(), entry(attribute.value))),
            dw::DW_FORM_strp if unit.renamed_at == Some(attribute.start) => {
                visit(0, Pending::Link(attribute.width(), Target::Added(Id::Str, 0)));
            }
            dw::DW_FORM_data8 if unit.gets_new_id && attribute.spec.name == dw::DW_AT_GNU_dwo_id => {
                visit(0, Pending::Link(attribute.width(), Target::SplitId));
            }
            dw::DW_FORM_ref4 if wants_copies => visit(0, Pending::Copy(attribute.value)),
            dw::DW_FORM_sec_offset | dw::DW_FORM_data4 | dw::DW_FORM_data8
                if attribute.spec.name == dw::DW_AT_stmt_list && !unit.is_split =>
            {
                visit(0, Pending::Link(attribute.width(), Target::Old(Id::Line, attribute.value)));
            }
            _ => {
                let Some(expression) = attribute.expression(unit.version()) else { return };
                unit.for_each_reference(unit.bytes(expression.clone()), |at, width, offset| {
                    visit(expression.start - attribute.start + at, Pending::Link(width, entry(offset)));
                });
            }
        }
    }

    fn defer(changes: &mut Changes, near_references: &mut Vec<(Site, u64)>, site: Site, pending: Pending) {
        match pending {
            Pending::Link(width, target) => changes.link(site, width, target),
            Pending::Copy(entry) => near_references.push((site, entry)),
        }
    }

    /// Keeps an attribute that stays where it is pointing at the right things.
    #[inline]
    pub fn follow(&mut self, attribute: &Attribute, wants_copies: bool) {
        let section = self.unit.header.section;
        Self::for_each_pending(&self.unit, attribute, wants_copies, |at, pending| {
            Self::defer(
                &mut self.changes,
                &mut self.near_references,
                Site::Old(section, attribute.start + at),
                pending,
            );
        });
    }

    /// Does the same for the expressions of an old location list.
    pub fn follow_list(&mut self, list: &Attribute) -> Result<()> {
        let (unit, id) = (&self.unit, self.unit.location_section());
        unit.for_each_location(list, |location| {
            let start = location.expression.as_ptr().addr() - unit.sections[id].as_ptr().addr();
            unit.for_each_reference(location.expression, |at, width, entry| {
                self.changes.link(Site::Old(id, start + at), width, Target::Old(Id::Info, entry));
            });
        })
    }

    /// Makes an old attribute name the list at this offset among those added to a section.
    pub fn repoint(&mut self, list: &Attribute, id: Id, offset: u64) {
        if matches!(list.spec.form, dw::DW_FORM_rnglistx | dw::DW_FORM_loclistx) {
            let slot = Site::Old(id, self.unit.table_slot(id, list.value) as usize);
            let target = Target::Added(id, offset.wrapping_sub(self.unit.bases.tables[id]));
            self.changes.link(slot, self.unit.offset_size(), target);
        } else {
            self.changes.link(Site::Old(self.unit.header.section, list.start), list.width(), self.list(id, offset));
        }
    }

    fn list(&self, id: Id, offset: u64) -> Target {
        Target::Added(id, offset.wrapping_sub(if id == Id::Ranges { self.unit.bases.tables[id] } else { 0 }))
    }

    pub fn begin(&mut self, tag: DwTag, has_children: bool) {
        self.abbreviation.clear();
        self.values.clear();
        self.pending.clear();
        push_uleb(&mut self.abbreviation, tag.0.into());
        self.abbreviation.push(has_children.into());
    }

    pub fn put(&mut self, name: DwAt, form: DwForm, value: &[u8]) {
        for number in [name.0, form.0] {
            match u8::try_from(number) {
                Ok(small @ ..0x80) => self.abbreviation.push(small),
                _ => push_uleb(&mut self.abbreviation, number.into()),
            }
        }
        self.values.extend_from_slice(value);
    }

    pub fn keep(&mut self, attribute: &Attribute, wants_copies: bool) {
        let start = self.values.len();
        Self::for_each_pending(&self.unit, attribute, wants_copies, |at, pending| {
            self.pending.push((start + at, pending))
        });
        self.put(attribute.spec.name, attribute.spec.form, self.unit.bytes(attribute.start..attribute.end));
        if attribute.spec.form == dw::DW_FORM_implicit_const {
            push_sleb(&mut self.abbreviation, attribute.spec.constant);
        }
    }

    /// Refers to the copy of what `attribute` refers to. A short reference could not reach that.
    pub fn keep_for_copy(&mut self, attribute: &Attribute) {
        if matches!(attribute.spec.form, dw::DW_FORM_ref1 | dw::DW_FORM_ref2 | dw::DW_FORM_ref_udata) {
            self.pending.push((self.values.len(), Pending::Copy(attribute.value)));
            self.put(attribute.spec.name, dw::DW_FORM_ref4, &(attribute.value as u32).to_le_bytes());
        } else {
            self.keep(attribute, true);
        }
    }

    pub fn put_address(&mut self, name: DwAt, address: u64) {
        self.put(name, dw::DW_FORM_addr, &address.to_le_bytes());
    }

    /// Names the list at this offset among those added to a section.
    pub fn put_list(&mut self, name: DwAt, id: Id, offset: u64) {
        let width = self.unit.offset_size();
        let form = match (self.unit.version(), width) {
            (4.., _) => dw::DW_FORM_sec_offset,
            (_, 4) => dw::DW_FORM_data4,
            _ => dw::DW_FORM_data8,
        };
        self.pending.push((self.values.len(), Pending::Link(width, self.list(id, offset))));
        self.put(name, form, &[0; 8][..width.into()]);
    }

    pub fn put_bounds(&mut self, code: &Range<u64>) {
        self.put_address(dw::DW_AT_low_pc, code.start);
        match u32::try_from(code.end - code.start) {
            Ok(len) if self.unit.version() >= 4 => self.put(dw::DW_AT_high_pc, dw::DW_FORM_data4, &len.to_le_bytes()),
            _ => self.put_address(dw::DW_AT_high_pc, code.end),
        }
    }

    pub fn put_ranges(&mut self, ranges: &[Range<u64>]) {
        let (id, offset) = (self.unit.range_section(), self.unit.add_ranges(ranges, &mut self.changes));
        if id != Id::RngLists || !self.unit.is_split {
            return self.put_list(dw::DW_AT_ranges, id, offset);
        }
        // Readers disagree about what an offset means in a package, but not about an index.
        let index = u64::from(indexed_count(&self.unit)) + self.changes.indexed_ranges.len() as u64;
        self.changes.indexed_ranges.push(offset);
        self.put(dw::DW_AT_ranges, dw::DW_FORM_rnglistx, Leb128::unsigned(index).bytes());
    }

    fn code(&mut self) -> u64 {
        if self.codes.is_empty() {
            self.codes.extend(self.unit.abbreviations.all.iter().map(|old| (old.bytes.into(), old.code)));
        }
        self.abbreviation.extend([0, 0]);
        if let Some(&code) = self.codes.get(&self.abbreviation[..]) {
            return code;
        }
        push_uleb(&mut self.new_abbreviations, self.next_code);
        self.new_abbreviations.extend(&self.abbreviation);
        self.codes.insert(self.abbreviation.clone().into(), self.next_code);
        self.next_code += 1;
        self.next_code - 1
    }

    fn settle(&mut self, site: impl Fn(usize) -> Site) {
        for (at, pending) in self.pending.drain(..) {
            Self::defer(&mut self.changes, &mut self.near_references, site(at), pending);
        }
    }

    /// Adds the entry to the new ones, and returns its offset among them.
    pub fn append(&mut self) -> usize {
        let (code, out) = (self.code(), &mut self.changes.added[Id::Info]);
        let offset = out.len();
        push_uleb(out, code);
        let start = out.len();
        out.extend(&self.values);
        self.settle(|at| Site::Added(Id::Info, start + at));
        offset
    }

    pub fn end_children(&mut self) {
        self.changes.added[Id::Info].push(0);
    }

    /// Puts the entry in the place of an old one, if it fits. A description of blanks takes up spare bytes; a code
    /// padded to that end would do for most readers, but not for LLVM.
    pub fn overwrite(&mut self, place: Range<usize>, old: &Abbreviation) -> Result<()> {
        let (spare, is_root) = (place.len().saturating_sub(self.values.len()), place.start == self.unit.header.root_at);
        // Only the root uses its abbreviation, which can therefore change and keep its short code.
        let code = |writer: &mut Self| Leb128::unsigned(if is_root { old.code } else { writer.code() });
        let (plain, mut chosen) = (self.abbreviation.len(), code(self));
        self.abbreviation.truncate(plain);
        if chosen.len() < spare {
            self.put(dw::DW_AT_description, dw::DW_FORM_string, &[]);
            let described = self.abbreviation.len();
            chosen = code(self);
            if let Some(blanks) = spare.checked_sub(chosen.len() + 1) {
                self.abbreviation.truncate(described);
                self.values.extend(std::iter::repeat_n(b' ', blanks).chain([0]));
            } else {
                // New codes are a byte longer, which is just what the plain abbreviation lacked.
                self.abbreviation.truncate(plain);
                self.codes.remove(&[&self.abbreviation[..], &[0, 0]].concat()[..]);
                chosen = code(self);
            }
        }
        ensure!(chosen.len() + self.values.len() == place.len(), "an entry has no room for its new description");
        if is_root {
            self.new_root = Some((old.code, [&self.abbreviation[..], &[0, 0]].concat()));
        }
        let section = self.unit.header.section;
        self.changes.patches.push((section, place.start, [chosen.bytes(), &self.values].concat()));
        self.settle(|at| Site::Old(section, place.start + chosen.len() + at));
        Ok(())
    }

    /// Takes back all new entries.
    pub fn discard_new_entries(&mut self) {
        let is_kept = |site: &Site| !matches!(site, Site::Added(Id::Info, _));
        self.changes.added[Id::Info].clear();
        self.changes.copied.clear();
        self.changes.calls.clear();
        self.changes.links.retain(|link| is_kept(&link.site));
        self.near_references.retain(|reference| is_kept(&reference.0));
    }

    pub fn finish(mut self) -> Changes {
        let (header, changes) = (self.unit.header, &mut self.changes);
        changes.copied.sort_unstable();
        for (site, entry) in std::mem::take(&mut self.near_references) {
            let Some(copy) = changes.copy_of(header.extent.start.wrapping_add(entry as usize)) else { continue };
            let bytes = ((changes.insertion - header.extent.start + copy) as u32).to_le_bytes();
            match site {
                Site::Old(id, at) => changes.patches.push((id, at, bytes.to_vec())),
                Site::Added(id, at) => changes.added[id][at..at + 4].copy_from_slice(&bytes),
            }
        }
        if let added @ 1.. = changes.added[Id::Info].len() {
            let length = header.extent.length_field(header.extent.end - header.extent.start + added);
            changes.patches.push((Id::Info, header.extent.start, length));
        }
        for id in [Id::RngLists, Id::LocLists] {
            if let lists @ [_, ..] = &mut changes.added[id][..]
                && self.unit.adds_header(id)
            {
                let header = header.extent.list_header(lists.len(), 0);
                lists[..header.len()].copy_from_slice(&header);
            }
        }
        if self.new_root.is_some() || !self.new_abbreviations.is_empty() {
            self.write_abbreviations();
        }
        self.changes
    }

    fn write_abbreviations(&mut self) {
        let out = &mut self.changes.added[Id::Abbrev];
        for old in &self.unit.abbreviations.all {
            push_uleb(out, old.code);
            out.extend(self.new_root.as_ref().filter(|root| root.0 == old.code).map_or(old.bytes, |root| &root.1));
        }
        out.extend(&self.new_abbreviations);
        out.push(0);
        let site = Site::Old(self.unit.header.section, self.unit.header.abbreviations_at);
        self.changes.link(site, self.unit.offset_size(), Target::Added(Id::Abbrev, 0));
    }
}

/// How many range lists of a split unit have an index. The count is the last field before the table.
fn indexed_count(unit: &Unit) -> u32 {
    let field = bytes_at(unit.sections[Id::RngLists], unit.bases.tables[Id::RngLists].wrapping_sub(4));
    field.ok().and_then(|mut field| field.read_u32().ok()).unwrap_or(0)
}
