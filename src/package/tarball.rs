//! Tar archives. A new one is the old stream with some contents exchanged, so that every header that a writer has
//! chosen stays as it is, and so does the order.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use tar::{Archive, Entry, EntryType, Header};

use super::change::{FileChange, by_name};
use super::compression::{Compression, decompress};
use super::unpack::{EntryFacts, Unpacker};

const BLOCK: u64 = 512;

/// Where the files that can be exchanged lie in the uncompressed stream.
#[derive(Default)]
pub struct TarIndex(BTreeMap<PathBuf, TarPlace>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct TarPlace {
    /// Of the header, which the content follows.
    offset: u64,
    size: u64,
}

impl TarIndex {
    pub fn unpack(source: &mut dyn Read, unpacker: &mut Unpacker) -> Result<Self> {
        let limit = unpacker.limit;
        let mut archive = Archive::new(decompress(source)?.1.take(limit.0.saturating_add(1)));
        let mut index = Self::default();
        let mut unpack_all = || {
            for entry in archive.entries()? {
                // The error would quote whatever bytes stand in the place of a header.
                let mut entry = entry.ok().context("it is no tar archive, or a truncated or corrupt one")?;
                let name = entry.path()?.into_owned();
                index.add(&name, &mut entry, unpacker).with_context(|| name.display().to_string())?;
            }
            anyhow::Ok(())
        };
        let unpacked = unpack_all();
        // The compression's checksum comes last.
        let mut rest = archive.into_inner();
        let ended = unpacked.and_then(|()| Ok(io::copy(&mut rest, &mut io::sink())?));
        limit.check(limit.0.saturating_add(1) - rest.limit())?;
        ended.map(|_| index)
    }

    fn add(&mut self, name: &Path, entry: &mut Entry<impl Read>, unpacker: &mut Unpacker) -> Result<()> {
        let (kind, target) = (entry.header().entry_type(), entry.link_name()?.unwrap_or_default().into_owned());
        let is_folder = kind.is_dir() || kind.is_file() && entry.path_bytes().ends_with(b"/");
        let landed = match kind {
            _ if is_folder => return unpacker.folder(name, entry.header().mode()?),
            EntryType::Symlink => unpacker.symbolic_link(name, &target)?,
            EntryType::Link => unpacker.hard_link(name, &target)?,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let (size, mode) = (entry.size(), entry.header().mode()?);
                let modified = entry.header().mtime().ok().map(Duration::from_secs);
                let modified = modified.and_then(|time| SystemTime::UNIX_EPOCH.checked_add(time));
                let landed = unpacker.file(name, EntryFacts { size, mode, modified }, entry)?;
                let mut records = entry.pax_extensions()?.into_iter().flatten().flatten();
                if !kind.is_gnu_sparse() && !records.any(|record| record.key_bytes() == b"size") {
                    self.0.insert(landed, TarPlace { offset: entry.raw_header_position(), size });
                    return Ok(());
                }
                landed
            }
            // These are not made, and reach the output all the same.
            EntryType::Char | EntryType::Block | EntryType::Fifo => unpacker.vacate(name)?.1,
            _ => return Ok(()),
        };
        self.0.remove(&landed);
        Ok(())
    }

    pub fn can_replace(&self, names: &[PathBuf]) -> bool {
        names.iter().any(|name| self.0.contains_key(name))
    }

    /// `source` is the archive that was unpacked. By default the new one is compressed in the same way.
    pub fn rewrite(
        &self,
        source: &mut dyn Read,
        changes: &[FileChange],
        compression: Option<Compression>,
        out: &mut dyn Write,
    ) -> Result<()> {
        let placed = by_name(changes).into_iter().filter_map(|(name, content)| Some((*self.0.get(name)?, content)));
        let placed: BTreeMap<_, _> = placed.collect();
        let (own, mut old) = decompress(source)?;
        compression.unwrap_or(own).compress(out, &mut |out| {
            let mut position = 0;
            for (place, content) in &placed {
                pass_on(&mut old, place.offset - position, out)?;
                let mut header = Header::new_old();
                old.read_exact(header.as_mut_bytes())?;
                pass_on(&mut old, place.size.next_multiple_of(BLOCK), &mut io::sink())?;
                position = place.offset + BLOCK + place.size.next_multiple_of(BLOCK);

                let size = content.len() as u64;
                header.set_size(size);
                header.set_cksum();
                out.write_all(header.as_bytes())?;
                out.write_all(content)?;
                pass_on(&mut io::repeat(0), size.next_multiple_of(BLOCK) - size, out)?;
            }
            Ok(io::copy(&mut old, out).map(drop)?)
        })
    }
}

fn pass_on(source: &mut dyn Read, bytes: u64, out: &mut dyn Write) -> Result<()> {
    ensure!(
        io::copy(&mut source.take(bytes), out)? == bytes,
        "the input is truncated, or has changed since it was read"
    );
    Ok(())
}
