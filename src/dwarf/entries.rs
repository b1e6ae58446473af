//! Reads abbreviations and entries. Entries are copied and patched as bytes, so each attribute keeps its place in the
//! section, and an abbreviation keeps its encoding. gimli's `EntriesRaw` takes up to twice as long.

use std::ops::Range;

use anyhow::{Context, Result, bail};
use gimli::constants::{self as dw, DwAt, DwForm, DwTag};
use gimli::{AttributeSpecification, Encoding, Reader, UnitHeader};

use super::sections::bytes_at;
use crate::address::{Bytes, RangeMap, located};

/// Far more than any compiler nests scopes, and few enough for the stack.
pub const MAX_DEPTH: usize = 1000;

#[derive(Clone, Copy)]
struct AttributeSpec {
    name: DwAt,
    form: DwForm,
    /// The value of an implicit constant.
    constant: i64,
    size: Option<u8>,
}

pub struct Abbreviation<'a> {
    pub code: u64,
    /// The encoding, from the tag on.
    pub bytes: &'a [u8],
    tag: DwTag,
    has_children: bool,
    specs: Range<usize>,
    /// The size of an entry's values, if that is fixed and they hold no address and no offset into a section
    /// that shifts.
    plain_size: Option<usize>,
}

located!(Abbreviation<'_>, u64, |abbreviation| at abbreviation.code);

#[derive(Default)]
pub struct Abbreviations<'a> {
    pub all: RangeMap<Abbreviation<'a>>,
    specs: Vec<AttributeSpec>,
    /// Where the table was read, and for what kind of unit. Units often share one.
    source: Option<(usize, Encoding)>,
}

impl<'a> Abbreviations<'a> {
    /// Becomes the table of this unit.
    pub fn load(&mut self, section: &'a [u8], unit: &UnitHeader<Bytes>) -> Result<()> {
        let source = (unit.debug_abbrev_offset().0, unit.encoding());
        if self.source == Some(source) {
            return Ok(());
        }
        let (mut rest, mut all, mut specs) = (bytes_at(section, source.0)?, Vec::new(), Vec::new());
        while let code @ 1.. = if rest.is_empty() { 0 } else { rest.read_uleb128_u32()?.into() } {
            let (start, first) = (rest.slice(), specs.len());
            let (tag, has_children) = (DwTag(rest.read_uleb128_u16()?), rest.read_u8()? != 0);
            while let (name, form @ DwForm(1..)) = (DwAt(rest.read_uleb128_u16()?), DwForm(rest.read_uleb128_u16()?)) {
                let constant = (form == dw::DW_FORM_implicit_const).then(|| rest.read_sleb128()).transpose()?;
                let size = AttributeSpecification::new(name, form, constant).size(unit).map(|size| size as u8);
                specs.push(AttributeSpec { name, form, constant: constant.unwrap_or(0), size });
            }
            let plain_size = specs[first..].iter().map(|spec| is_plain(spec).then_some(usize::from(spec.size?))).sum();
            let bytes = &start[..start.len() - rest.len()];
            all.push(Abbreviation { code, bytes, tag, has_children, specs: first..specs.len(), plain_size });
        }
        *self = Self { all: RangeMap::new(all), specs, source: Some(source) };
        Ok(())
    }

    /// Whether the table lies at the start of its section.
    pub fn is_first(&self) -> bool {
        matches!(self.source, Some((0, _)))
    }

    fn get(&self, code: u64) -> Option<&Abbreviation<'a>> {
        let usual = self.all.get(code as usize - 1).filter(|found| found.code == code);
        usual.or_else(|| self.all.starting_at(code).last())
    }
}

fn is_plain(spec: &AttributeSpec) -> bool {
    !matches!(spec.form, dw::DW_FORM_ref_addr | dw::DW_FORM_sec_offset | dw::DW_FORM_addr)
        && !matches!(spec.name, dw::DW_AT_low_pc | dw::DW_AT_ranges | dw::DW_AT_call_origin)
        && !takes_locations(spec.name)
}

/// Whether an attribute may name a location list.
pub fn takes_locations(name: DwAt) -> bool {
    matches!(
        name,
        dw::DW_AT_location
            | dw::DW_AT_frame_base
            | dw::DW_AT_string_length
            | dw::DW_AT_return_addr
            | dw::DW_AT_static_link
            | dw::DW_AT_use_location
    )
}

pub fn is_aggregate(tag: DwTag) -> bool {
    matches!(tag, dw::DW_TAG_structure_type | dw::DW_TAG_class_type | dw::DW_TAG_union_type)
}

pub struct Attribute {
    pub name: DwAt,
    pub form: DwForm,
    /// The number, or the length of a block.
    pub value: u64,
    /// Where the value is stored.
    pub field: Range<usize>,
}

impl Attribute {
    /// The value as an offset or index.
    pub fn offset(&self) -> usize {
        self.value as usize
    }

    pub fn is_address(&self) -> bool {
        matches!(self.form, dw::DW_FORM_addr | dw::DW_FORM_addrx | dw::DW_FORM_GNU_addr_index)
            || (dw::DW_FORM_addrx1..=dw::DW_FORM_addrx4).contains(&self.form)
    }

    pub fn is_string_index(&self) -> bool {
        matches!(self.form, dw::DW_FORM_strx | dw::DW_FORM_GNU_str_index)
            || (dw::DW_FORM_strx1..=dw::DW_FORM_strx4).contains(&self.form)
    }
}

/// A debugging information entry.
pub struct Die {
    /// Where it is stored, without its children.
    pub extent: Range<usize>,
    pub code: u64,
    pub tag: DwTag,
    pub has_children: bool,
    pub attributes: Vec<Attribute>,
}

impl Die {
    pub fn get(&self, name: DwAt) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.name == name)
    }

    /// The first of these attributes that the entry has.
    pub fn any_of(&self, names: &[DwAt]) -> Option<&Attribute> {
        names.iter().find_map(|&name| self.get(name))
    }

    /// If the entry qualifies the names of the functions in it, the tag of a new one that does the same. A type cannot
    /// be opened again, but a namespace of its name can.
    pub fn as_qualifier(&self) -> Option<DwTag> {
        let is_type = is_aggregate(self.tag) || self.tag == dw::DW_TAG_enumeration_type;
        match self.tag {
            dw::DW_TAG_namespace | dw::DW_TAG_module => Some(self.tag),
            _ => (is_type && self.get(dw::DW_AT_name).is_some()).then_some(dw::DW_TAG_namespace),
        }
    }

    /// For a root: whether an assembler made the unit.
    pub fn is_assembly(&self) -> bool {
        self.get(dw::DW_AT_language).is_some_and(|language| language.value == u64::from(dw::DW_LANG_Mips_Assembler.0))
    }

    /// A debugger trusts a call site's account of the arguments only if the site names the function that is running.
    pub fn names_callee(&self, attribute: &Attribute) -> bool {
        attribute.name == dw::DW_AT_call_origin
            || attribute.name == dw::DW_AT_abstract_origin && self.tag == dw::DW_TAG_GNU_call_site
    }
}

#[derive(Clone, Copy)]
pub struct DieReader<'u> {
    pub rest: Bytes<'u>,
    /// The offset of the end of `rest`.
    pub end: usize,
    pub abbreviations: &'u Abbreviations<'u>,
}

impl<'u> DieReader<'u> {
    pub fn position(&self) -> usize {
        self.end - self.rest.len()
    }

    /// The next entry. `None` ends a list of children.
    pub fn read(&mut self) -> Result<Option<Die>> {
        let start = self.position();
        self.abbreviation()?.map(|abbreviation| self.values(start, abbreviation, Vec::new())).transpose()
    }

    /// Passes the children of `parent`, which was just read, and shows `visit` all entries below it that are not plain,
    /// each with the offsets of the entries between the two. Most entries describe types, and are plain.
    pub fn walk_children(&mut self, parent: &Die, visit: impl FnMut(&Die, &[usize])) -> Result<()> {
        self.walk(parent, |_, _, _| {}, visit)
    }

    /// The same, and `pass` gets the offset, the tag and the parents of every entry.
    pub fn walk(
        &mut self,
        parent: &Die,
        mut pass: impl FnMut(usize, DwTag, &[usize]),
        mut visit: impl FnMut(&Die, &[usize]),
    ) -> Result<()> {
        let (mut parents, mut buffer) =
            (Vec::from_iter(parent.has_children.then_some(parent.extent.start)), Vec::new());
        while !parents.is_empty() {
            let start = self.position();
            let Some(abbreviation) = self.abbreviation()? else {
                parents.pop();
                continue;
            };
            pass(start, abbreviation.tag, &parents[1..]);
            if let Some(size) = abbreviation.plain_size {
                self.rest.skip(size)?;
            } else {
                let entry = self.values(start, abbreviation, buffer)?;
                visit(&entry, &parents[1..]);
                buffer = entry.attributes;
            }
            if abbreviation.has_children {
                parents.push(start);
            }
        }
        Ok(())
    }

    #[inline]
    fn abbreviation(&mut self) -> Result<Option<&'u Abbreviation<'u>>> {
        match self.rest.read_uleb128()? {
            0 => Ok(None),
            code => self.abbreviations.get(code).context("an entry has no abbreviation").map(Some),
        }
    }

    #[inline(always)]
    fn values(&mut self, start: usize, abbreviation: &Abbreviation, mut attributes: Vec<Attribute>) -> Result<Die> {
        attributes.clear();
        attributes.reserve(abbreviation.specs.len());
        for spec in &self.abbreviations.specs[abbreviation.specs.clone()] {
            let (start, value) = (self.position(), self.value(spec)?);
            attributes.push(Attribute { name: spec.name, form: spec.form, value, field: start..self.position() });
        }
        let Abbreviation { code, tag, has_children, .. } = *abbreviation;
        Ok(Die { extent: start..self.position(), code, tag, has_children, attributes })
    }

    #[inline(always)]
    fn value(&mut self, spec: &AttributeSpec) -> Result<u64> {
        let rest = &mut self.rest;
        let len = match (spec.size, spec.form) {
            (Some(0), _) => return Ok(spec.constant as u64),
            (Some(1), _) => return Ok(rest.read_u8()?.into()),
            (Some(2), _) => return Ok(rest.read_u16()?.into()),
            (Some(3), _) => return Ok(rest.read_uint(3)?),
            (Some(4), _) => return Ok(rest.read_u32()?.into()),
            (Some(8), _) => return Ok(rest.read_u64()?),
            (Some(size), _) => size.into(),
            (_, dw::DW_FORM_sdata) => return Ok(rest.read_sleb128()? as u64),
            (_, dw::DW_FORM_udata | dw::DW_FORM_ref_udata | dw::DW_FORM_loclistx | dw::DW_FORM_rnglistx)
            | (_, dw::DW_FORM_strx | dw::DW_FORM_addrx | dw::DW_FORM_GNU_addr_index | dw::DW_FORM_GNU_str_index) => {
                return Ok(rest.read_uleb128()?);
            }
            (_, dw::DW_FORM_string) => rest.find(0).context("a string has no end")? as u64 + 1,
            (_, dw::DW_FORM_exprloc | dw::DW_FORM_block) => rest.read_uleb128()?,
            (_, dw::DW_FORM_block1) => rest.read_u8()?.into(),
            (_, dw::DW_FORM_block2) => rest.read_u16()?.into(),
            (_, dw::DW_FORM_block4) => rest.read_u32()?.into(),
            (_, form) => bail!("the form {form} is not supported"),
        };
        rest.skip(len as usize)?;
        Ok(len)
    }
}
