//! Reads an exception table the way a personality routine does: what happens if each instruction throws.

use anyhow::{Context, Result, bail, ensure};
use gimli::{DwEhPe, Reader};
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::Xxh3Default;

use super::frames::{FrameRecord, pointer_size};
use crate::address::{Addr, Cursor, RangeMap, Space};
use crate::elf::Elf;

/// More catch clauses than any function has; a longer chain is a cycle.
const MOST_ACTIONS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handling<S: Space> {
    /// The table does not list the instruction. C++ ends the program then.
    Unlisted,
    /// The exception goes on to the caller.
    Pass,
    /// `actions` is a digest of the types that are caught or allowed, and of the numbers that the pad gets for them.
    Pad { address: Addr<S>, actions: u64 },
}

fn read_encoding<S: Space>(place: &mut Cursor<S>) -> Result<Option<DwEhPe>> {
    Ok(Some(DwEhPe(place.read_u8()?)).filter(|encoding| !encoding.is_absent()))
}

fn read_value<S: Space>(place: &mut Cursor<S>, encoding: DwEhPe) -> Result<u64> {
    let field = place.position();
    let value = match (encoding.format(), pointer_size(encoding.0)) {
        (gimli::DW_EH_PE_uleb128, _) => place.read_uleb128()?,
        (gimli::DW_EH_PE_sleb128, _) => place.read_sleb128()? as u64,
        (gimli::DW_EH_PE_sdata2 | gimli::DW_EH_PE_sdata4, Some(size)) => {
            ((place.read_uint(size)? << (64 - 8 * size)) as i64 >> (64 - 8 * size)) as u64
        }
        (_, size) => place.read_uint(size.context("unknown encoding")?)?,
    };
    match encoding.application() {
        gimli::DW_EH_PE_absptr => Ok(value),
        gimli::DW_EH_PE_pcrel => Ok(if value == 0 { 0 } else { field.get().wrapping_add(value) }),
        _ => bail!("unknown encoding"),
    }
}

struct SiteRecord<S: Space> {
    start: Addr<S>,
    end: Addr<S>,
    pad: Option<Addr<S>>,
    action: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TableForm {
    pub has_base: bool,
    pub sites: DwEhPe,
    pub types: Option<DwEhPe>,
}

pub struct ExceptionTable<'a, S: Space> {
    elf: &'a Elf<'a, S>,
    record: FrameRecord<S>,
    has_base: bool,
    pad_base: Addr<S>,
    /// The encoding of the types, and the address that they are counted back from.
    types: Option<(DwEhPe, Addr<S>)>,
    site_encoding: DwEhPe,
    sites: Cursor<'a, S>,
    actions: Addr<S>,
}

impl<'a, S: Space> ExceptionTable<'a, S> {
    pub fn new(elf: &'a Elf<'a, S>, record: &FrameRecord<S>, address: Addr<S>) -> Result<Self> {
        let mut place = elf.cursor(address)?;
        let base_encoding = read_encoding(&mut place)?;
        let pad_base = match base_encoding {
            Some(encoding) if encoding.is_indirect() => bail!("an indirect base"),
            Some(encoding) => Addr::new(portable(elf, encoding, read_value(&mut place, encoding)?)?),
            None => record.start,
        };
        let types = match read_encoding(&mut place)? {
            Some(encoding) => {
                Some((encoding, place.read_uleb128().map(|distance| place.position().offset(distance as i64))?))
            }
            None => None,
        };
        let site_encoding = read_encoding(&mut place)?.context("no call sites")?;
        let actions = place.read_uleb128().map(|len| place.position().saturating_add(len))?;
        Ok(Self {
            elf,
            record: *record,
            has_base: base_encoding.is_some(),
            pad_base,
            types,
            site_encoding,
            sites: place,
            actions,
        })
    }

    fn next_site(&mut self) -> Result<SiteRecord<S>> {
        let mut value = || read_value(&mut self.sites, self.site_encoding);
        let start = self.record.start.saturating_add(value()?);
        let end = start.saturating_add(value()?);
        let pad = Some(value()?).filter(|&offset| offset != 0).map(|offset| self.pad_base.offset(offset as i64));
        Ok(SiteRecord { start, end, pad, action: self.sites.read_uleb128()? })
    }

    /// The sites of this code. Clang lets the table of one fragment run on over those of others, so reading ends
    /// at the first site that is out of order or out of bounds.
    fn sites(&mut self) -> Vec<SiteRecord<S>> {
        let (mut sites, mut floor) = (Vec::new(), self.record.start);
        while self.sites.position() < self.actions {
            let unread = self.sites;
            match self.next_site() {
                Ok(site) if floor <= site.start && site.end <= self.record.end() => {
                    floor = site.end;
                    sites.push(site);
                }
                _ => {
                    self.sites = unread;
                    break;
                }
            }
        }
        sites
    }

    /// Whether the table names a base for its landing pads, and how it encodes call sites and types.
    pub fn form(&self) -> TableForm {
        TableForm { has_base: self.has_base, sites: self.site_encoding, types: self.types.map(|types| types.0) }
    }

    pub fn is_read_to_its_end(&self) -> bool {
        self.sites.position() == self.actions
    }

    pub fn landing_pads(mut self) -> impl Iterator<Item = Addr<S>> {
        self.sites().into_iter().filter_map(|site| site.pad)
    }

    /// Appends each address at which the handling changes, from the start of the code on.
    pub fn read_handling(&mut self, out: &mut RangeMap<(Addr<S>, Handling<S>)>) -> Result<()> {
        let mut digests = FxHashMap::default();
        let mut floor = self.record.start;
        for SiteRecord { start, end, pad, action } in self.sites().into_iter().filter(|site| site.start < site.end) {
            if floor < start {
                out.push((floor, Handling::Unlisted));
            }
            let actions = match digests.get(&action) {
                _ if pad.is_none() || action == 0 => 0,
                Some(&known) => known,
                None => *digests.entry(action).or_insert(self.digest(action)?),
            };
            out.push((start, pad.map_or(Handling::Pass, |address| Handling::Pad { address, actions })));
            floor = end;
        }
        out.push((floor, Handling::Unlisted));
        Ok(())
    }

    fn digest(&self, action: u64) -> Result<u64> {
        let mut digest = Xxh3Default::new();
        let mut address = self.actions.offset((action - 1) as i64);
        for _ in 0..MOST_ACTIONS {
            let mut place = self.elf.cursor(address)?;
            let filter = place.read_sleb128()?;
            digest.update(&filter.to_le_bytes());
            if filter > 0 {
                self.add_type(filter.unsigned_abs(), &mut digest)?;
            } else if filter < 0 {
                let lists = self.types.context("no types")?.1;
                let mut allowed = self.elf.cursor(lists.offset(!filter))?;
                while let number @ 1.. = allowed.read_uleb128()? {
                    self.add_type(number, &mut digest)?;
                }
            }
            let link = place.position();
            match place.read_sleb128()? {
                0 => return Ok(digest.digest()),
                distance => address = link.offset(distance),
            }
        }
        bail!("an endless chain of actions")
    }

    fn add_type(&self, number: u64, digest: &mut Xxh3Default) -> Result<()> {
        let (encoding, end) = self.types.context("no types")?;
        let size = pointer_size(encoding.0).context("types of varying size")? as u64;
        let pointer =
            read_value(&mut self.elf.cursor(end.offset(number.wrapping_mul(size).wrapping_neg() as i64))?, encoding)?;
        digest.update(&portable(self.elf, encoding, pointer)?.to_le_bytes());
        digest.update(&[u8::from(encoding.is_indirect() && pointer != 0)]);
        Ok(())
    }
}

/// In a file that can load anywhere, an absolute pointer means nothing without a relocation.
fn portable<S: Space>(elf: &Elf<S>, encoding: DwEhPe, pointer: u64) -> Result<u64> {
    let is_absolute = encoding.application() == gimli::DW_EH_PE_absptr && pointer != 0;
    ensure!(!is_absolute || !elf.is_position_independent(), "an absolute pointer");
    Ok(pointer)
}
