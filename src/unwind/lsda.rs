//! Exception tables (LSDAs): which landing pad and which handlers cover each instruction.
//!
//! A table has call sites, chains of actions, a list of types and lists of allowed types. It stores no length,
//! so what exists is found by following references from the call sites. Landing pads compare the numbers of
//! types, which therefore never change.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use gimli::Reader;
use rustc_hash::FxHashMap;

use super::encoding::{self, INDIRECT, OMIT, SLEB128, ULEB128, read_number, read_pointer};
use super::frames::Fde;
use crate::address::{
    Addr, AddrRange, Cursor, New, NewAddr, Old, OldAddr, RangeMap, Space, located, push_sleb, push_uleb,
};
use crate::elf::Elf;

/// More types than any real function catches.
const MAX_TYPES: u64 = 1 << 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallSite<S: Space = Old> {
    pub code: Range<Addr<S>>,
    /// The landing pad; without one, unwinding goes on.
    pub pad: Option<Addr<S>>,
    /// One more than an offset into [`Handlers::actions`], or 0 for none.
    pub action: u32,
}
located!(CallSite, OldAddr, |site| site.code.clone());

/// The handlers of all fragments of one function.
#[derive(Clone, Debug, Default)]
pub struct Handlers {
    /// An exception from an instruction outside them all ends the program.
    pub call_sites: RangeMap<CallSite>,
    actions: Vec<u8>,
    types: BTreeMap<u64, Option<OldAddr>>,
    /// The bytes of the lists of allowed types, by offset.
    specifications: BTreeMap<u64, u8>,
    type_encoding: Option<u8>,
    call_site_encoding: Option<u8>,
}

struct Lsda<'a> {
    call_sites: Cursor<'a, Old>,
    call_site_encoding: u8,
    pad_base: OldAddr,
    actions: OldAddr,
    type_encoding: u8,
    types_end: OldAddr,
}

impl<'a> Lsda<'a> {
    fn parse(elf: &Elf<'a>, fde: &Fde) -> Result<Self> {
        let mut cursor = elf.cursor(fde.lsda.context("no exception table")?)?;
        let pad_base = match cursor.read_u8()? {
            OMIT => fde.code.start,
            encoding => {
                ensure_portable(elf, encoding)?;
                ensure!(encoding & INDIRECT == 0, "an indirect landing pad base");
                read_pointer(&mut cursor, encoding)?.unwrap_or_default()
            }
        };
        let type_encoding = cursor.read_u8()?;
        let distance = if type_encoding == OMIT { 0 } else { cursor.read_uleb128()? };
        let types_end = cursor.position().offset(distance as i64);
        let call_site_encoding = cursor.read_u8()?;
        ensure!(call_site_encoding & 0xf0 == 0, "relative call sites");
        let len = cursor.read_uleb128()?;
        let call_sites = cursor.take(len)?;
        Ok(Self { call_sites, call_site_encoding, pad_base, actions: cursor.position(), type_encoding, types_end })
    }

    /// The next call site of `fde`, with its action as this table numbers it.
    fn next_call_site(&mut self, fde: &Fde) -> Result<Option<CallSite>> {
        if self.call_sites.is_empty() {
            return Ok(None);
        }
        let mut number = || read_number(&mut self.call_sites, self.call_site_encoding);
        let start = fde.code.start.saturating_add(number()?);
        let end = start.saturating_add(number()?);
        let pad = Some(number()?).filter(|&pad| pad != 0).map(|pad| self.pad_base.offset(pad as i64));
        let action = self.call_sites.read_uleb128()?.try_into()?;
        Ok(Some(CallSite { code: start..end, pad, action }))
    }

    /// The call sites that an unwinder can reach. With basic-block sections, Clang lets a fragment's table run on
    /// over those of later fragments, so reading ends where the sites stop ascending inside the fragment.
    fn read_call_sites(&mut self, fde: &Fde) -> Result<Vec<CallSite>> {
        let mut sites: Vec<CallSite> = Vec::new();
        let is_shared = self.pad_base != fde.code.start;
        loop {
            let floor = sites.last().map_or(fde.code.start, |last| last.code.end);
            match self.next_call_site(fde) {
                Ok(Some(site)) if site.code.start >= floor && site.code.end <= fde.code.end => sites.push(site),
                Ok(None) => return Ok(sites),
                _ if is_shared => return Ok(sites),
                other => {
                    other?;
                    anyhow::bail!("call sites are out of order or outside their function");
                }
            }
        }
    }
}

/// An absolute pointer in a file that can load anywhere would need a relocation of its own.
fn ensure_portable(elf: &Elf, encoding: u8) -> Result<()> {
    ensure!(encoding::is_pc_relative(encoding) || !elf.is_position_independent(), "a relocated pointer");
    Ok(())
}

/// The landing pads that the table of `fde` names.
pub fn landing_pads(elf: &Elf, fde: &Fde) -> Result<impl Iterator<Item = OldAddr> + use<>> {
    Ok(Lsda::parse(elf, fde)?.read_call_sites(fde)?.into_iter().filter_map(|site| site.pad))
}

impl Handlers {
    /// Adds the table of one fragment. Fragments must be added in address order.
    pub fn add(&mut self, elf: &Elf, fde: &Fde) -> Result<()> {
        if fde.lsda.is_none() {
            self.call_sites.push(CallSite { code: fde.code.clone(), pad: None, action: 0 });
            return Ok(());
        }
        let mut table = Lsda::parse(elf, fde)?;
        self.call_site_encoding.get_or_insert(table.call_site_encoding);
        let mut renumbered = FxHashMap::from_iter([(0, 0)]);
        for mut site in table.read_call_sites(fde)? {
            site.action = self.add_chain(elf, &table, site.action, &mut renumbered)?;
            self.call_sites.push(site);
        }
        Ok(())
    }

    /// Copies a chain of actions, sharing what was copied before, and returns its new number.
    fn add_chain(&mut self, elf: &Elf, table: &Lsda, first: u32, known: &mut FxHashMap<u32, u32>) -> Result<u32> {
        let mut chain = Vec::new();
        let mut action = first;
        while !known.contains_key(&action) {
            ensure!((chain.len() as u64) < MAX_TYPES, "an endless chain of actions");
            let mut cursor = elf.cursor(table.actions + u64::from(action) - 1)?;
            chain.push((action, cursor.read_sleb128()?));
            let place = cursor.position();
            action = match cursor.read_sleb128()? {
                0 => 0,
                distance => (place + 1).offset(distance).distance_from(table.actions).try_into()?,
            };
        }
        let mut next = known[&action];
        for (action, filter) in chain.into_iter().rev() {
            self.add_filter(elf, table, filter)?;
            let number = self.actions.len() as u32 + 1;
            push_sleb(&mut self.actions, filter);
            let distance = if next == 0 { 0 } else { i64::from(next) - 1 - self.actions.len() as i64 };
            push_sleb(&mut self.actions, distance);
            known.insert(action, number);
            next = number;
        }
        Ok(next)
    }

    fn add_filter(&mut self, elf: &Elf, table: &Lsda, filter: i64) -> Result<()> {
        if filter == 0 {
            return Ok(());
        }
        ensure!(table.type_encoding != OMIT && filter.unsigned_abs() < MAX_TYPES, "an unknown type");
        ensure_portable(elf, table.type_encoding)?;
        let encoding = *self.type_encoding.get_or_insert(table.type_encoding);
        ensure!(encoding == table.type_encoding, "fragments encode types differently");
        if filter > 0 {
            return self.add_type(elf, table, filter as u64);
        }
        let offset = filter.unsigned_abs() - 1;
        let mut cursor = elf.cursor(table.types_end.offset(offset as i64))?;
        let list = cursor.slice();
        while let number @ 1.. = cursor.read_uleb128()? {
            self.add_type(elf, table, number)?;
        }
        for (at, &byte) in (offset..).zip(&list[..list.len() - cursor.len()]) {
            ensure!(*self.specifications.entry(at).or_insert(byte) == byte, "fragments allow different types");
        }
        Ok(())
    }

    fn add_type(&mut self, elf: &Elf, table: &Lsda, number: u64) -> Result<()> {
        let size =
            encoding::fixed_size(table.type_encoding).filter(|_| number < MAX_TYPES).context("an unknown type")?;
        let place = table.types_end.offset(-(number as i64) * size as i64);
        let pointer = read_pointer(&mut elf.cursor(place)?, table.type_encoding)?;
        ensure!(*self.types.entry(number).or_insert(pointer) == pointer, "fragments number their types differently");
        Ok(())
    }

    /// Appends to `section`, loaded at `address`, a table for the code at `start` with these call sites. Their pads
    /// lie behind `start`, and the encodings are those of the old table.
    pub fn push_table(
        &self,
        section: &mut Vec<u8>,
        address: NewAddr,
        start: NewAddr,
        sites: &[CallSite<New>],
    ) -> Result<()> {
        section.push(OMIT);
        let (site_encoding, mut rows) = (self.call_site_encoding.unwrap_or(ULEB128), Vec::new());
        for site in sites {
            let pad = site.pad.map_or(0, |pad| pad - start);
            for number in [site.code.start - start, site.code.size(), pad] {
                match site_encoding {
                    ULEB128 => push_uleb(&mut rows, number),
                    SLEB128 => push_sleb(&mut rows, number as i64),
                    _ => encoding::push_number(&mut rows, site_encoding, number)?,
                }
            }
            push_uleb(&mut rows, site.action.into());
        }
        let mut body = vec![site_encoding];
        push_uleb(&mut body, rows.len() as u64);
        body.extend(rows.iter().chain(&self.actions));
        let type_encoding = self.type_encoding.unwrap_or(OMIT);
        let count = self.types.last_key_value().map_or(0, |(&number, _)| number);
        section.push(type_encoding);
        if type_encoding != OMIT {
            push_uleb(section, body.len() as u64 + count * encoding::fixed_size(type_encoding).unwrap_or(0) as u64);
        }
        section.extend(body);
        for number in (1..=count).rev() {
            encoding::push_pointer(
                section,
                address,
                type_encoding,
                self.types.get(&number).copied().flatten().map(OldAddr::in_output),
            )?;
        }
        let len = self.specifications.last_key_value().map_or(0, |(&offset, _)| offset + 1);
        section.extend((0..len).map(|offset| self.specifications.get(&offset).copied().unwrap_or(0)));
        Ok(())
    }
}
