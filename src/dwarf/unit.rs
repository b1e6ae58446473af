//! Reads units and their entries. Entries are copied and patched as bytes, so each attribute keeps its place in the
//! section, and an abbreviation keeps its encoding.

use std::ops::{Index, IndexMut, Range};

use anyhow::{Context, Result, bail, ensure};
use gimli::constants::{self as dw, DwAt, DwForm, DwTag};
use gimli::{Encoding, Format, Reader};

use crate::unwind::encoding::{Bytes, bytes};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Id {
    Info,
    Types,
    Abbrev,
    Line,
    Ranges,
    RngLists,
    Loc,
    LocLists,
    Addr,
    Str,
    StrOffsets,
    Macro,
    Aranges,
    LineStr,
}

impl Id {
    pub const ALL: [(Self, &str); 14] = [
        (Self::Info, ".debug_info"),
        (Self::Types, ".debug_types"),
        (Self::Abbrev, ".debug_abbrev"),
        (Self::Line, ".debug_line"),
        (Self::Ranges, ".debug_ranges"),
        (Self::RngLists, ".debug_rnglists"),
        (Self::Loc, ".debug_loc"),
        (Self::LocLists, ".debug_loclists"),
        (Self::Addr, ".debug_addr"),
        (Self::Str, ".debug_str"),
        (Self::StrOffsets, ".debug_str_offsets"),
        (Self::Macro, ".debug_macro"),
        (Self::Aranges, ".debug_aranges"),
        (Self::LineStr, ".debug_line_str"),
    ];

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }
}

/// One value for each debug section.
#[derive(Clone, Copy, Default)]
pub struct PerSection<T>(pub [T; Id::ALL.len()]);

pub type Sections<'a> = PerSection<&'a [u8]>;

impl<T> PerSection<T> {
    pub fn from_fn(mut value: impl FnMut(Id) -> T) -> Self {
        Self(Id::ALL.map(|(id, _)| value(id)))
    }
}

impl<T> Index<Id> for PerSection<T> {
    type Output = T;

    fn index(&self, id: Id) -> &T {
        &self.0[id as usize]
    }
}

impl<T> IndexMut<Id> for PerSection<T> {
    fn index_mut(&mut self, id: Id) -> &mut T {
        &mut self.0[id as usize]
    }
}

/// Linkers leave such addresses where they have dropped the code.
pub fn is_discarded(address: u64) -> bool {
    address <= 1 || address >= u64::MAX - 1
}

pub fn bytes_at(section: &[u8], offset: u64) -> Result<Bytes<'_>> {
    Ok(bytes(section.get(offset as usize..).context("an offset is out of bounds")?))
}

/// A stretch of a section that starts with its own length.
#[derive(Clone, Copy, Debug)]
pub struct Contribution {
    pub start: usize,
    pub end: usize,
    /// 8 in 64-bit DWARF, or else 4.
    pub offset_size: u8,
}

impl Contribution {
    /// Returns also the bytes after the length.
    pub fn read(section: &[u8], start: usize) -> Result<(Self, Bytes<'_>)> {
        let mut rest = bytes_at(section, start as u64)?;
        let (len, format) = rest.read_initial_length()?;
        let body = rest.split(len)?;
        Ok((Self { start, end: section.len() - rest.len(), offset_size: format.word_size() }, body))
    }

    /// The contributions of a section, up to the first that is damaged.
    pub fn all(section: &[u8]) -> impl Iterator<Item = (Self, Bytes<'_>)> {
        std::iter::successors(Self::read(section, 0).ok(), |(last, _)| Self::read(section, last.end).ok())
    }

    /// The header of a contribution of `size` bytes in all, for lists with a table of `count` offsets.
    pub fn list_header(&self, size: usize, count: u32) -> Vec<u8> {
        [&self.length_field(size)[..], &[5, 0, 8, 0], &count.to_le_bytes()].concat()
    }

    /// The length field for when the contribution has `size` bytes in all.
    pub fn length_field(&self, size: usize) -> Vec<u8> {
        match self.offset_size {
            4 => (size.saturating_sub(4) as u32).to_le_bytes().to_vec(),
            _ => [&[0xff; 4][..], &(size.saturating_sub(12) as u64).to_le_bytes()].concat(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub section: Id,
    pub extent: Contribution,
    pub encoding: Encoding,
    pub abbreviations: u64,
    /// Where `abbreviations` is stored.
    pub abbreviations_at: usize,
    pub dwo_id: Option<u64>,
    pub root_at: usize,
}

impl Header {
    pub fn read(section: Id, extent: Contribution, mut body: Bytes) -> Result<Self> {
        let (version, offset_size) = (body.read_u16()?, usize::from(extent.offset_size));
        ensure!((2..=5).contains(&version), "DWARF version {version} is not supported");
        let mut kind = if section == Id::Types { dw::DW_UT_type } else { dw::DW_UT_compile };
        let mut address_size = 0;
        if version == 5 {
            (kind, address_size) = (dw::DwUt(body.read_u8()?), body.read_u8()?);
        }
        let (abbreviations_at, abbreviations) = (extent.end - body.len(), body.read_uint(offset_size)?);
        if version < 5 {
            address_size = body.read_u8()?;
        }
        ensure!(address_size == 8, "its addresses have {address_size} bytes");
        let mut dwo_id = None;
        match kind {
            dw::DW_UT_skeleton | dw::DW_UT_split_compile => dwo_id = Some(body.read_u64()?),
            dw::DW_UT_type | dw::DW_UT_split_type => body.skip(8 + offset_size)?,
            _ => {}
        }
        let format = if offset_size == 4 { Format::Dwarf32 } else { Format::Dwarf64 };
        let (encoding, root_at) = (Encoding { address_size, format, version }, extent.end - body.len());
        Ok(Self { section, extent, encoding, abbreviations, abbreviations_at, dwo_id, root_at })
    }

    /// The size of a reference to an entry of any unit.
    pub fn reference_size(&self) -> u8 {
        if self.encoding.version == 2 { 8 } else { self.extent.offset_size }
    }

    fn fixed_size(&self, form: DwForm) -> Option<u8> {
        Some(match form {
            dw::DW_FORM_flag_present | dw::DW_FORM_implicit_const => 0,
            dw::DW_FORM_data1 | dw::DW_FORM_ref1 | dw::DW_FORM_flag | dw::DW_FORM_strx1 | dw::DW_FORM_addrx1 => 1,
            dw::DW_FORM_data2 | dw::DW_FORM_ref2 | dw::DW_FORM_strx2 | dw::DW_FORM_addrx2 => 2,
            dw::DW_FORM_strx3 | dw::DW_FORM_addrx3 => 3,
            dw::DW_FORM_data4 | dw::DW_FORM_ref4 | dw::DW_FORM_strx4 | dw::DW_FORM_addrx4 | dw::DW_FORM_ref_sup4 => 4,
            dw::DW_FORM_addr | dw::DW_FORM_data8 | dw::DW_FORM_ref8 | dw::DW_FORM_ref_sig8 | dw::DW_FORM_ref_sup8 => 8,
            dw::DW_FORM_ref_addr => self.reference_size(),
            dw::DW_FORM_sec_offset
            | dw::DW_FORM_strp
            | dw::DW_FORM_line_strp
            | dw::DW_FORM_strp_sup
            | dw::DW_FORM_GNU_ref_alt
            | dw::DW_FORM_GNU_strp_alt => self.extent.offset_size,
            _ => return None,
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Spec {
    pub name: DwAt,
    pub form: DwForm,
    /// The value of an implicit constant.
    pub constant: i64,
    size: Option<u8>,
}

pub struct Abbreviation<'a> {
    pub code: u64,
    pub tag: DwTag,
    pub has_children: bool,
    /// The encoding, from the tag on.
    pub bytes: &'a [u8],
    specs: Range<usize>,
    /// The size of an entry's values, if that is fixed and they hold no address and no offset into a section
    /// that shifts.
    pub plain_size: Option<usize>,
}

pub struct Abbreviations<'a> {
    /// By code.
    pub all: Vec<Abbreviation<'a>>,
    specs: Vec<Spec>,
}

impl<'a> Abbreviations<'a> {
    pub fn read(section: &'a [u8], header: &Header) -> Result<Self> {
        let mut rest = bytes_at(section, header.abbreviations)?;
        let (mut all, mut specs) = (Vec::new(), Vec::new());
        while let code @ 1.. = if rest.is_empty() { 0 } else { rest.read_uleb128_u32()?.into() } {
            let (start, first) = (rest.slice(), specs.len());
            let (tag, has_children) = (DwTag(rest.read_uleb128_u16()?), rest.read_u8()? != 0);
            let mut plain_size = Some(0);
            while let (name, form @ DwForm(1..)) = (DwAt(rest.read_uleb128_u16()?), DwForm(rest.read_uleb128_u16()?)) {
                let constant = if form == dw::DW_FORM_implicit_const { rest.read_sleb128()? } else { 0 };
                let size = header.fixed_size(form);
                let is_plain = !matches!(form, dw::DW_FORM_ref_addr | dw::DW_FORM_sec_offset | dw::DW_FORM_addr)
                    && !matches!(name, dw::DW_AT_low_pc | dw::DW_AT_ranges | dw::DW_AT_call_origin)
                    && !takes_locations(name);
                plain_size = plain_size.zip(size.filter(|_| is_plain)).map(|(sum, size)| sum + usize::from(size));
                specs.push(Spec { name, form, constant, size });
            }
            let bytes = &start[..start.len() - rest.len()];
            all.push(Abbreviation { code, tag, has_children, bytes, specs: first..specs.len(), plain_size });
        }
        all.sort_by_key(|abbreviation| abbreviation.code);
        Ok(Self { all, specs })
    }

    fn get(&self, code: u64) -> Option<&Abbreviation<'a>> {
        let usual = self.all.get(code as usize - 1).filter(|found| found.code == code);
        usual.or_else(|| Some(&self.all[self.all.binary_search_by_key(&code, |found| found.code).ok()?]))
    }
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

#[derive(Clone, Copy, Debug)]
pub struct Attribute {
    pub spec: Spec,
    /// The number, or the length of a block.
    pub value: u64,
    /// Where the value is stored.
    pub start: usize,
    pub end: usize,
}

impl Attribute {
    pub fn width(&self) -> u8 {
        (self.end - self.start) as u8
    }

    pub fn is_location_list(&self, version: u16) -> bool {
        takes_locations(self.spec.name)
            && match self.spec.form {
                dw::DW_FORM_sec_offset | dw::DW_FORM_loclistx => true,
                dw::DW_FORM_data4 | dw::DW_FORM_data8 => version < 4,
                _ => false,
            }
    }

    /// Where the expression is, if the value is one.
    pub fn expression(&self, version: u16) -> Option<Range<usize>> {
        let is_expression = match self.spec.form {
            dw::DW_FORM_exprloc => true,
            dw::DW_FORM_block | dw::DW_FORM_block1 | dw::DW_FORM_block2 | dw::DW_FORM_block4 => {
                version < 4 && !matches!(self.spec.name, dw::DW_AT_const_value | dw::DW_AT_discr_list)
            }
            _ => false,
        };
        is_expression.then(|| self.end - self.value as usize..self.end)
    }
}

/// The attributes of one entry.
#[derive(Clone, Default)]
pub struct Attributes(pub Vec<Attribute>);

impl Attributes {
    pub fn get(&self, name: DwAt) -> Option<&Attribute> {
        self.0.iter().find(|attribute| attribute.spec.name == name)
    }

    /// For a root: whether an assembler made the unit.
    pub fn is_assembly(&self) -> bool {
        self.value(dw::DW_AT_language) == Some(dw::DW_LANG_Mips_Assembler.0.into())
    }

    pub fn value(&self, name: DwAt) -> Option<u64> {
        self.get(name).map(|attribute| attribute.value)
    }
}

/// What the root entry says about how to read the others.
#[derive(Clone, Copy, Default)]
pub struct Bases {
    pub address: u64,
    /// Of the unit's tables in `.debug_addr`, `.debug_str_offsets` and the sections of lists.
    pub tables: PerSection<u64>,
}

#[derive(Clone, Copy)]
pub struct Unit<'u> {
    pub header: Header,
    pub sections: &'u Sections<'u>,
    pub abbreviations: &'u Abbreviations<'u>,
    pub bases: Bases,
    /// Whether the unit lies in a `.dwo` or `.dwp` file.
    pub is_split: bool,
    /// Where an offset is stored that is to name the string which the unit adds.
    pub renamed_at: Option<usize>,
    pub gets_new_id: bool,
}

impl<'u> Unit<'u> {
    /// Returns also the attributes of the root.
    pub fn new(header: Header, sections: &'u Sections, abbreviations: &'u Abbreviations) -> Result<(Self, Attributes)> {
        let mut unit = Self {
            header,
            sections,
            abbreviations,
            bases: Bases::default(),
            is_split: false,
            renamed_at: None,
            gets_new_id: false,
        };
        let (mut cursor, mut root) = (unit.cursor(header.root_at), Attributes::default());
        let abbreviation = cursor.next()?.context("it has no entries")?;
        cursor.read(abbreviation, &mut root)?;
        for attribute in &root.0 {
            let id = match attribute.spec.name {
                dw::DW_AT_addr_base | dw::DW_AT_GNU_addr_base => Id::Addr,
                dw::DW_AT_str_offsets_base => Id::StrOffsets,
                dw::DW_AT_rnglists_base => Id::RngLists,
                dw::DW_AT_loclists_base => Id::LocLists,
                _ => continue,
            };
            unit.bases.tables[id] = attribute.value;
        }
        unit.bases.address = root.get(dw::DW_AT_low_pc).map_or(Ok(0), |low| unit.address(low))?;
        Ok((unit, root))
    }

    pub fn version(&self) -> u16 {
        self.header.encoding.version
    }

    pub fn offset_size(&self) -> u8 {
        self.header.extent.offset_size
    }

    pub fn bytes(&self, range: Range<usize>) -> &'u [u8] {
        &self.sections[self.header.section][range]
    }

    pub fn cursor(&self, at: usize) -> Cursor<'u> {
        let end = self.header.extent.end;
        Cursor { rest: bytes(self.bytes(at..end)), end, abbreviations: self.abbreviations }
    }

    /// Where entry `index` of the unit's table in a section is.
    pub fn table_slot(&self, id: Id, index: u64) -> u64 {
        let size = if id == Id::Addr { 8 } else { self.offset_size().into() };
        self.bases.tables[id].saturating_add(index.saturating_mul(size))
    }

    pub fn table_entry(&self, id: Id, index: u64) -> Result<u64> {
        let size = if id == Id::Addr { 8 } else { self.offset_size().into() };
        Ok(bytes_at(self.sections[id], self.table_slot(id, index))?.read_uint(size)?)
    }

    pub fn address(&self, attribute: &Attribute) -> Result<u64> {
        match attribute.spec.form {
            dw::DW_FORM_addr => Ok(attribute.value),
            form if is_address(form) => self.table_entry(Id::Addr, attribute.value),
            form => bail!("an address has the form {form}"),
        }
    }

    pub fn string(&self, attribute: &Attribute) -> Option<&'u [u8]> {
        let (id, offset) = match attribute.spec.form {
            dw::DW_FORM_string => return Some(self.bytes(attribute.start..attribute.end - 1)),
            dw::DW_FORM_strp => (Id::Str, attribute.value),
            dw::DW_FORM_line_strp => (Id::LineStr, attribute.value),
            form if is_string_index(form) => (Id::Str, self.table_entry(Id::StrOffsets, attribute.value).ok()?),
            _ => return None,
        };
        Some(bytes_at(self.sections[id], offset).ok()?.read_null_terminated_slice().ok()?.slice())
    }
}

pub fn is_address(form: DwForm) -> bool {
    matches!(form, dw::DW_FORM_addr | dw::DW_FORM_addrx | dw::DW_FORM_GNU_addr_index)
        || (dw::DW_FORM_addrx1..=dw::DW_FORM_addrx4).contains(&form)
}

pub fn is_string_index(form: DwForm) -> bool {
    matches!(form, dw::DW_FORM_strx | dw::DW_FORM_GNU_str_index)
        || (dw::DW_FORM_strx1..=dw::DW_FORM_strx4).contains(&form)
}

#[derive(Clone, Copy)]
pub struct Cursor<'u> {
    rest: Bytes<'u>,
    end: usize,
    abbreviations: &'u Abbreviations<'u>,
}

impl<'u> Cursor<'u> {
    pub fn position(&self) -> usize {
        self.end - self.rest.len()
    }

    /// Starts the next entry. `None` ends a list of children.
    #[inline]
    pub fn next(&mut self) -> Result<Option<&'u Abbreviation<'u>>> {
        match self.rest.read_uleb128()? {
            0 => Ok(None),
            code => self.abbreviations.get(code).context("an entry has no abbreviation").map(Some),
        }
    }

    pub fn skip(&mut self, size: usize) -> Result<()> {
        Ok(self.rest.skip(size)?)
    }

    pub fn read(&mut self, abbreviation: &Abbreviation, attributes: &mut Attributes) -> Result<()> {
        attributes.0.clear();
        for &spec in &self.abbreviations.specs[abbreviation.specs.clone()] {
            let (start, value) = (self.position(), self.value(&spec)?);
            attributes.0.push(Attribute { spec, value, start, end: self.position() });
        }
        Ok(())
    }

    /// Passes the children of the entry that was just read.
    pub fn skip_children(&mut self) -> Result<()> {
        let mut depth = 1;
        while depth > 0 {
            let Some(abbreviation) = self.next()? else {
                depth -= 1;
                continue;
            };
            depth += usize::from(abbreviation.has_children);
            for spec in &self.abbreviations.specs[abbreviation.specs.clone()] {
                self.value(spec)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn value(&mut self, spec: &Spec) -> Result<u64> {
        let rest = &mut self.rest;
        let len = match (spec.size, spec.form) {
            (Some(0), _) => return Ok(spec.constant as u64),
            (Some(1), _) => return Ok(rest.read_u8()?.into()),
            (Some(2), _) => return Ok(rest.read_u16()?.into()),
            (Some(4), _) => return Ok(rest.read_u32()?.into()),
            (Some(8), _) => return Ok(rest.read_u64()?),
            (Some(size), _) => return Ok(rest.read_uint(size.into())?),
            (_, dw::DW_FORM_sdata) => return Ok(rest.read_sleb128()? as u64),
            (
                _,
                dw::DW_FORM_udata
                | dw::DW_FORM_ref_udata
                | dw::DW_FORM_strx
                | dw::DW_FORM_addrx
                | dw::DW_FORM_loclistx
                | dw::DW_FORM_rnglistx
                | dw::DW_FORM_GNU_addr_index
                | dw::DW_FORM_GNU_str_index,
            ) => return Ok(rest.read_uleb128()?),
            (_, dw::DW_FORM_string) => rest.find(0).context("a string has no end")? as u64 + 1,
            (_, dw::DW_FORM_exprloc | dw::DW_FORM_block) => rest.read_uleb128()?,
            (_, dw::DW_FORM_block1) => rest.read_u8()?.into(),
            (_, dw::DW_FORM_block2) => rest.read_u16()?.into(),
            (_, dw::DW_FORM_block4) => rest.read_u32()?.into(),
            (_, dw::DW_FORM_data16) => 16,
            (_, form) => bail!("the form {form} is not supported"),
        };
        rest.skip(len as usize)?;
        Ok(len)
    }
}
