//! Writes entries: new ones for the end of a unit, and others in the place of old ones.
//!
//! Nothing inside a unit may shift, or every reference within it would have to follow. So an old entry that changes
//! gets another abbreviation and exactly its old size, and the unit gets its own copy of the abbreviations.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::{Result, ensure};
use gimli::constants::{self as dw, DwAt, DwForm, DwTag};
use gimli::leb128::write::Leb128;
use rustc_hash::FxHashMap;

use super::changes::{FieldSite, Referent, UnitChanges};
use super::entries::{Attribute, Die};
use super::sections::Sect;
use super::unit::{CodeRanges, DebugUnit};
use crate::address::{New, NewAddr, push_sleb, push_uleb};

/// Where a reference to an entry that has a copy is to lead.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Refer {
    ToOriginal,
    ToCopy,
}

pub struct DieWriter<'u> {
    pub unit: &'u DebugUnit<'u>,
    pub changes: UnitChanges,
    /// The address that new lists count from.
    pub base: NewAddr,
    /// The attributes of the root that get other values, by where they are stored.
    pub renewed: Vec<(usize, Referent)>,
    /// The last list of ranges and its offset among the added ones. Nested inlined calls often have the same code.
    pub last_ranges: Option<(CodeRanges<New>, usize)>,
    draft: DraftDie,
    /// The code of each abbreviation.
    codes: FxHashMap<Cow<'u, [u8]>, u64>,
    next_code: u64,
    new_abbreviations: Vec<u8>,
    /// What takes the place of the root's abbreviation.
    new_root: Option<Vec<u8>>,
}

/// The entry that is being written.
#[derive(Default)]
struct DraftDie {
    abbreviation: Vec<u8>,
    values: Vec<u8>,
    /// Fields by their offset among the values, with their width.
    deferred: Vec<(usize, usize, Referent)>,
}

impl<'u> DieWriter<'u> {
    pub fn new(unit: &'u DebugUnit<'u>) -> Self {
        Self {
            unit,
            changes: UnitChanges::default(),
            base: unit.base.in_output(),
            renewed: Vec::new(),
            last_ranges: None,
            draft: DraftDie::default(),
            codes: FxHashMap::default(),
            next_code: unit.abbreviations.all.last().map_or(0, |last| last.code) + 1,
            new_abbreviations: Vec::new(),
            new_root: None,
        }
    }

    /// Gives this half of a split unit the id in [`UnitChanges::dwo_id`].
    pub fn renew_id(&mut self) {
        match self.unit.dwo_id {
            Some((_, at)) if at < self.unit.root.extent.start => {
                self.changes.defer(FieldSite::Old(Sect::Info, at), 8, Referent::DwoId);
            }
            in_root => self.renewed.extend(in_root.map(|(_, at)| (at, Referent::DwoId))),
        }
    }

    /// Finds the fields of an attribute that depend on where things end up: their offset in it, width and referent.
    fn for_each_deferred(
        &mut self,
        attribute: &Attribute,
        refer: Refer,
        mut visit: impl FnMut(&mut Self, usize, usize, Referent),
    ) {
        let (unit, Range { start, end }, offset) = (self.unit, attribute.field.clone(), attribute.offset());
        let entry = if refer == Refer::ToCopy { Referent::Copy } else { Referent::Entry };
        let referent = match attribute.form {
            dw::DW_FORM_ref_addr => entry(offset),
            dw::DW_FORM_ref4 if refer == Refer::ToCopy => Referent::CopyInUnit(offset),
            dw::DW_FORM_strp | dw::DW_FORM_data8 if let Some(new) = self.renewed.iter().find(|new| new.0 == start) => {
                new.1
            }
            dw::DW_FORM_sec_offset | dw::DW_FORM_data4 | dw::DW_FORM_data8
                if attribute.name == dw::DW_AT_stmt_list && !unit.is_split =>
            {
                Referent::Lines(offset)
            }
            _ => {
                let Some(expression) = unit.expression(attribute) else { return };
                let first = end - start - expression.len();
                return unit.for_each_reference(expression, |at, width, to| visit(self, first + at, width, entry(to)));
            }
        };
        visit(self, 0, end - start, referent);
    }

    /// Keeps an attribute that stays where it is pointing at the right things.
    #[inline]
    pub fn follow(&mut self, attribute: &Attribute, refer: Refer) {
        self.for_each_deferred(attribute, refer, |writer, at, width, referent| {
            writer.changes.defer(FieldSite::Old(writer.unit.section, attribute.field.start + at), width, referent);
        });
    }

    pub fn begin(&mut self, tag: DwTag, has_children: bool) {
        self.draft.abbreviation.clear();
        self.draft.values.clear();
        self.draft.deferred.clear();
        push_uleb(&mut self.draft.abbreviation, tag.0.into());
        self.draft.abbreviation.push(has_children.into());
    }

    pub fn put(&mut self, name: DwAt, form: DwForm, value: &[u8]) {
        for number in [name.0, form.0] {
            match u8::try_from(number) {
                Ok(small @ ..0x80) => self.draft.abbreviation.push(small),
                _ => push_uleb(&mut self.draft.abbreviation, number.into()),
            }
        }
        self.draft.values.extend_from_slice(value);
    }

    /// `value` serves until the field is filled in.
    pub fn put_deferred(&mut self, name: DwAt, form: DwForm, value: &[u8], referent: Referent) {
        self.draft.deferred.push((self.draft.values.len(), value.len(), referent));
        self.put(name, form, value);
    }

    pub fn put_address(&mut self, name: DwAt, address: NewAddr) {
        self.put(name, dw::DW_FORM_addr, &address.to_le_bytes());
    }

    /// Repeats an attribute of an old entry.
    pub fn keep(&mut self, attribute: &Attribute, refer: Refer) {
        let Attribute { name, form, value, .. } = *attribute;
        // A short reference could not reach a copy.
        if refer == Refer::ToCopy && matches!(form, dw::DW_FORM_ref1 | dw::DW_FORM_ref2 | dw::DW_FORM_ref_udata) {
            let copy = Referent::CopyInUnit(attribute.offset());
            return self.put_deferred(name, dw::DW_FORM_ref4, &(value as u32).to_le_bytes(), copy);
        }
        self.for_each_deferred(attribute, refer, |Self { draft, .. }, at, width, referent| {
            draft.deferred.push((draft.values.len() + at, width, referent));
        });
        self.put(name, form, self.unit.bytes(&attribute.field));
        if form == dw::DW_FORM_implicit_const {
            push_sleb(&mut self.draft.abbreviation, value as i64);
        }
    }

    /// Repeats the attributes of an old entry that `is_kept` chooses.
    pub fn keep_all(&mut self, old: &Die, is_kept: impl Fn(DwAt) -> bool) {
        for attribute in old.attributes.iter().filter(|attribute| is_kept(attribute.name)) {
            self.keep(attribute, Refer::ToOriginal);
        }
    }

    /// Ends the draft's abbreviation, and finds or makes its code.
    fn code(&mut self) -> u64 {
        if self.codes.is_empty() {
            self.codes.extend(self.unit.abbreviations.all.iter().map(|old| (old.bytes.into(), old.code)));
        }
        self.draft.abbreviation.extend([0, 0]);
        if let Some(&code) = self.codes.get(&self.draft.abbreviation[..]) {
            return code;
        }
        push_uleb(&mut self.new_abbreviations, self.next_code);
        self.new_abbreviations.extend(&self.draft.abbreviation);
        self.codes.insert(self.draft.abbreviation.clone().into(), self.next_code);
        self.next_code += 1;
        self.next_code - 1
    }

    /// Adds the entry to the new ones, and returns its offset among them.
    pub fn append(&mut self) -> usize {
        let (code, out) = (self.code(), &mut self.changes.added[Sect::Info]);
        let offset = out.len();
        push_uleb(out, code);
        let start = out.len();
        out.extend(&self.draft.values);
        for &(at, width, referent) in &self.draft.deferred {
            self.changes.defer(FieldSite::Added(Sect::Info, start + at), width, referent);
        }
        offset
    }

    /// Adds the entry of a function as one that inlined calls take their name from, and returns its offset in the unit.
    pub fn append_origin(&mut self) -> Result<u32> {
        self.put(dw::DW_AT_inline, dw::DW_FORM_data1, &[dw::DW_INL_inlined.0]);
        Ok((self.append() + self.changes.insertion - self.unit.extent.start).try_into()?)
    }

    pub fn end_children(&mut self) {
        self.changes.added[Sect::Info].push(0);
    }

    /// Puts the entry in the place of an old one, if it fits. A description of blanks takes up spare bytes; a code
    /// padded to that end would do for most readers, but not for LLVM.
    pub fn overwrite(&mut self, old: &Die) -> Result<()> {
        let spare = old.extent.len().saturating_sub(self.draft.values.len());
        let is_root = old.extent == self.unit.root.extent;
        // Only the root uses its abbreviation, which can therefore change and keep its short code.
        let code = |writer: &mut Self| Leb128::unsigned(if is_root { old.code } else { writer.code() });
        let (plain, mut chosen) = (self.draft.abbreviation.len(), code(self));
        self.draft.abbreviation.truncate(plain);
        if chosen.len() < spare {
            self.put(dw::DW_AT_description, dw::DW_FORM_string, &[]);
            chosen = code(self);
            if let Some(blanks) = spare.checked_sub(chosen.len() + 1) {
                self.draft.values.extend(std::iter::repeat_n(b' ', blanks).chain([0]));
            } else {
                // New codes are a byte longer, which is just what the plain abbreviation lacked.
                self.draft.abbreviation.truncate(plain);
                self.codes.remove(&[&self.draft.abbreviation[..], &[0, 0]].concat()[..]);
                chosen = code(self);
            }
        }
        let (section, new) = (self.unit.section, [chosen.bytes(), &self.draft.values].concat());
        ensure!(new.len() == old.extent.len(), "an entry has no room for its new description");
        if is_root {
            self.new_root = Some([&self.draft.abbreviation[..], &[0, 0]].concat());
        }
        self.changes.patches.push((section, old.extent.start, new));
        for &(at, width, referent) in &self.draft.deferred {
            self.changes.defer(FieldSite::Old(section, old.extent.start + chosen.len() + at), width, referent);
        }
        Ok(())
    }

    /// Takes back all new entries.
    pub fn discard_new_entries(&mut self) {
        self.changes.added[Sect::Info].clear();
        self.changes.copied.clear();
        self.changes.calls.clear();
        self.changes.deferred.retain(|field| !matches!(field.site, FieldSite::Added(Sect::Info, _)));
    }

    /// Lets a root without children have the new entries.
    fn open_root(&mut self) {
        let old = self.unit.abbreviations.all.starting_at(self.unit.root.code).last();
        let root = self.new_root.get_or_insert_with(|| old.map(|old| old.bytes.into()).unwrap_or_default());
        // The flag follows the tag.
        root.iter_mut().skip_while(|byte| **byte >= 0x80).skip(1).take(1).for_each(|flag| *flag = 1);
        self.end_children();
    }

    pub fn finish(mut self) -> UnitChanges {
        if !self.unit.root.has_children && !self.changes.added[Sect::Info].is_empty() {
            self.open_root();
        }
        let (unit, extent, mut changes) = (self.unit, self.unit.extent, self.changes);
        changes.resolve_within_unit(extent.start);
        if let added @ 1.. = changes.added[Sect::Info].len() {
            changes.patches.push((Sect::Info, extent.start, extent.length_field(extent.size() + added)));
        }
        for id in [Sect::Rnglists, Sect::Loclists].into_iter().filter(|_| !unit.is_split) {
            extent.set_length(&mut changes.added[id]);
        }
        if self.new_root.is_some() || !self.new_abbreviations.is_empty() {
            let out = &mut changes.added[Sect::Abbrev];
            for old in unit.abbreviations.all.iter() {
                push_uleb(out, old.code);
                out.extend(self.new_root.as_deref().filter(|_| old.code == unit.root.code).unwrap_or(old.bytes));
            }
            out.extend(self.new_abbreviations.into_iter().chain([0]));
            // The offset of the abbreviations follows the version, and in DWARF 5 the unit's type and address size.
            let at = extent.start + extent.length_size() + if unit.version() == 5 { 4 } else { 2 };
            changes.defer(FieldSite::Old(unit.section, at), extent.offset_size, Referent::Added(Sect::Abbrev, 0));
        }
        changes
    }
}
