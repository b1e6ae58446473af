//! Reads an exception table the way a personality routine does: what happens if each instruction throws.

use anyhow::{Context, Result, bail, ensure};
use gimli::{DwEhPe, EndianSlice, LittleEndian, Reader};
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::Xxh3Default;

use super::frames::{Bytes, Record};
use crate::elf::Elf;

/// More catch clauses than any function has; a longer chain is a cycle.
const MOST_ACTIONS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cover {
    /// The table does not list the instruction. C++ ends the program then.
    Unlisted,
    /// The exception goes on to the caller.
    Pass,
    /// `actions` is a digest of the types that are caught or allowed, and of the numbers that the pad gets for them.
    Pad { address: u64, actions: u64 },
}

pub fn pointer_size(encoding: u8) -> Option<usize> {
    match DwEhPe(encoding).format() {
        gimli::DW_EH_PE_udata2 | gimli::DW_EH_PE_sdata2 => Some(2),
        gimli::DW_EH_PE_udata4 | gimli::DW_EH_PE_sdata4 => Some(4),
        gimli::DW_EH_PE_absptr | gimli::DW_EH_PE_udata8 | gimli::DW_EH_PE_sdata8 => Some(8),
        _ => None,
    }
}

/// A position in the loaded image.
#[derive(Clone, Copy)]
struct Place<'a> {
    rest: Bytes<'a>,
    end: u64,
}

impl<'a> Place<'a> {
    fn new(elf: &Elf<'a>, address: u64) -> Result<Self> {
        let rest = elf.bytes_from(address).context("outside the file")?;
        Ok(Self { rest: EndianSlice::new(rest, LittleEndian), end: address + rest.len() as u64 })
    }

    fn address(&self) -> u64 {
        self.end - self.rest.len() as u64
    }

    fn encoding(&mut self) -> Result<Option<DwEhPe>> {
        Ok(Some(DwEhPe(self.rest.read_u8()?)).filter(|encoding| !encoding.is_absent()))
    }

    fn value(&mut self, encoding: DwEhPe) -> Result<u64> {
        let field = self.address();
        let value = match (encoding.format(), pointer_size(encoding.0)) {
            (gimli::DW_EH_PE_uleb128, _) => self.rest.read_uleb128()?,
            (gimli::DW_EH_PE_sleb128, _) => self.rest.read_sleb128()? as u64,
            (gimli::DW_EH_PE_sdata2 | gimli::DW_EH_PE_sdata4, Some(size)) => {
                ((self.rest.read_uint(size)? << (64 - 8 * size)) as i64 >> (64 - 8 * size)) as u64
            }
            (_, size) => self.rest.read_uint(size.context("unknown encoding")?)?,
        };
        match encoding.application() {
            gimli::DW_EH_PE_absptr => Ok(value),
            gimli::DW_EH_PE_pcrel => Ok(if value == 0 { 0 } else { field.wrapping_add(value) }),
            _ => bail!("unknown encoding"),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Form {
    pub has_base: bool,
    pub sites: DwEhPe,
    pub types: Option<DwEhPe>,
}

pub struct Table<'a> {
    elf: &'a Elf<'a>,
    record: Record,
    has_base: bool,
    pad_base: u64,
    /// The encoding of the types, and the address that they are counted back from.
    types: Option<(DwEhPe, u64)>,
    site_encoding: DwEhPe,
    sites: Place<'a>,
    actions: u64,
}

impl<'a> Table<'a> {
    pub fn new(elf: &'a Elf<'a>, record: &Record, address: u64) -> Result<Self> {
        let mut place = Place::new(elf, address)?;
        let base_encoding = place.encoding()?;
        let pad_base = match base_encoding {
            Some(encoding) if encoding.is_indirect() => bail!("an indirect base"),
            Some(encoding) => portable(elf, encoding, place.value(encoding)?)?,
            None => record.start,
        };
        let types = match place.encoding()? {
            Some(encoding) => Some((encoding, place.rest.read_uleb128()?.wrapping_add(place.address()))),
            None => None,
        };
        let site_encoding = place.encoding()?.context("no call sites")?;
        let actions = place.rest.read_uleb128()?.saturating_add(place.address());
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

    /// The next call site: its start, its end, its landing pad or 0, and its first action.
    fn next_site(&mut self) -> Result<[u64; 4]> {
        let start = self.record.start.saturating_add(self.sites.value(self.site_encoding)?);
        let end = start.saturating_add(self.sites.value(self.site_encoding)?);
        let pad = match self.sites.value(self.site_encoding)? {
            0 => 0,
            offset => self.pad_base.wrapping_add(offset),
        };
        Ok([start, end, pad, self.sites.rest.read_uleb128()?])
    }

    /// The sites of this code. Clang lets the table of one fragment run on over those of others, so reading ends
    /// at the first site that is out of order or out of bounds.
    fn sites(&mut self) -> Vec<[u64; 4]> {
        let (mut sites, mut floor) = (Vec::new(), self.record.start);
        while self.sites.address() < self.actions {
            let unread = self.sites;
            match self.next_site() {
                Ok(site) if floor <= site[0] && site[1] <= self.record.end() => {
                    floor = site[1];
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
    pub fn form(&self) -> Form {
        Form { has_base: self.has_base, sites: self.site_encoding, types: self.types.map(|types| types.0) }
    }

    pub fn is_read_to_its_end(&self) -> bool {
        self.sites.address() == self.actions
    }

    pub fn landing_pads(mut self) -> impl Iterator<Item = u64> {
        self.sites().into_iter().map(|site| site[2])
    }

    /// Appends each address at which the cover changes, from the start of the code on.
    pub fn read_covers(&mut self, out: &mut Vec<(u64, Cover)>) -> Result<()> {
        let mut digests = FxHashMap::default();
        let mut floor = self.record.start;
        for [start, end, pad, action] in self.sites().into_iter().filter(|site| site[0] < site[1]) {
            if floor < start {
                out.push((floor, Cover::Unlisted));
            }
            let actions = match digests.get(&action) {
                _ if pad == 0 || action == 0 => 0,
                Some(&known) => known,
                None => *digests.entry(action).or_insert(self.digest(action)?),
            };
            out.push((start, if pad == 0 { Cover::Pass } else { Cover::Pad { address: pad, actions } }));
            floor = end;
        }
        out.push((floor, Cover::Unlisted));
        Ok(())
    }

    fn digest(&self, action: u64) -> Result<u64> {
        let mut digest = Xxh3Default::new();
        let mut address = self.actions.wrapping_add(action - 1);
        for _ in 0..MOST_ACTIONS {
            let mut place = Place::new(self.elf, address)?;
            let filter = place.rest.read_sleb128()?;
            digest.update(&filter.to_le_bytes());
            if filter > 0 {
                self.add_type(filter.unsigned_abs(), &mut digest)?;
            } else if filter < 0 {
                let lists = self.types.context("no types")?.1;
                let mut allowed = Place::new(self.elf, lists.wrapping_add(filter.unsigned_abs() - 1))?;
                while let number @ 1.. = allowed.rest.read_uleb128()? {
                    self.add_type(number, &mut digest)?;
                }
            }
            let link = place.address();
            match place.rest.read_sleb128()? {
                0 => return Ok(digest.digest()),
                distance => address = link.wrapping_add_signed(distance),
            }
        }
        bail!("an endless chain of actions")
    }

    fn add_type(&self, number: u64, digest: &mut Xxh3Default) -> Result<()> {
        let (encoding, end) = self.types.context("no types")?;
        let size = pointer_size(encoding.0).context("types of varying size")? as u64;
        let pointer = Place::new(self.elf, end.wrapping_sub(number.wrapping_mul(size)))?.value(encoding)?;
        digest.update(&portable(self.elf, encoding, pointer)?.to_le_bytes());
        digest.update(&[u8::from(encoding.is_indirect() && pointer != 0)]);
        Ok(())
    }
}

/// In a file that can load anywhere, an absolute pointer means nothing without a relocation.
fn portable(elf: &Elf, encoding: DwEhPe, pointer: u64) -> Result<u64> {
    let is_absolute = encoding.application() == gimli::DW_EH_PE_absptr && pointer != 0;
    ensure!(!is_absolute || !elf.is_position_independent(), "an absolute pointer");
    Ok(pointer)
}
