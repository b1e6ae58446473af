//! Debug sections, which may be compressed, and files that hold nothing else.
//!
//! A compressed section starts with a header that names the method and the full size. The older GNU style has a
//! header of its own, and renames `.debug_x` to `.zdebug_x`.

use std::borrow::Cow;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use flate2::{Compress, FlushCompress};
use object::LittleEndian as LE;
use object::elf as abi;
use object::read::elf::FileHeader;
use rayon::prelude::*;

use super::file::Elf;
use super::headers::{Header, Section, read_sections};
use crate::address::{FileOffset, New, Space};

type CompressionHeader = abi::CompressionHeader64<LE>;

/// Bytes that are to be stored one after another.
pub type Pieces<'a> = Vec<Cow<'a, [u8]>>;

/// Stretches of this size are compressed side by side.
const CHUNK_SIZE: usize = 1 << 20;

/// No section may inflate to more than this.
const MAX_SIZE: u64 = 1 << 35;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Method {
    Zlib,
    GnuZlib,
    Zstd,
}

impl<'a> Elf<'a> {
    /// The content of a section such as `.debug_line`; empty if there is none.
    pub(crate) fn debug_section(&self, name: &str) -> Result<Cow<'a, [u8]>> {
        self.sections.iter().find(|section| section.is_called(name)).map_or(Ok(Cow::default()), Section::content)
    }
}

/// The header and sections of a file that holds only debug information, and so need not be fit to run.
pub fn read_unloaded(data: &[u8]) -> Result<(&Header, Vec<Section<'_>>)> {
    let header = Header::parse(data).ok().filter(|header| header.is_little_endian());
    let header = header.context("not a 64-bit little-endian ELF file")?;
    Ok((header, read_sections(header, data)?))
}

/// The bytes of such a file. The null section and the section names are added here.
pub fn write_unloaded(
    mut header: Header,
    segments: &[abi::ProgramHeader64<LE>],
    sections: Vec<(Section<New>, Pieces)>,
) -> Vec<u8> {
    const HEADER_SIZE: usize = size_of::<Header>();
    let size: usize = sections.iter().flat_map(|section| &section.1).map(|piece| piece.len()).sum();
    let mut out = Vec::with_capacity(size + (1 << 16));
    out.resize(HEADER_SIZE, 0);
    out.extend(object::bytes_of_slice(segments));
    let name_table = Section { name: ".shstrtab", kind: abi::SHT_STRTAB, align: 1, ..Section::default() };
    let all = sections.iter().map(|section| section.0.name).chain([name_table.name]);
    let names: Vec<u8> = [""].into_iter().chain(all).flat_map(|name| name.bytes().chain([0])).collect();
    let (mut table, mut name) = (vec![0; size_of::<abi::SectionHeader64<LE>>()], 1);
    header.e_shnum.set(LE, sections.len() as u16 + 2);
    header.e_shstrndx.set(LE, abi::SymbolSection(sections.len() as u16 + 1));
    for (mut section, pieces) in sections.into_iter().chain([(name_table, vec![names.into()])]) {
        out.resize(out.len().next_multiple_of(section.align.clamp(1, 64) as usize), 0);
        section.offset = FileOffset::new(out.len() as u64);
        pieces.into_iter().for_each(|piece| out.extend_from_slice(&piece));
        if section.kind != abi::SHT_NOBITS {
            section.size = out.len() as u64 - section.offset.get();
        }
        table.extend(object::bytes_of(&section.to_raw(name)));
        name += section.name.len() as u32 + 1;
    }
    out.resize(out.len().next_multiple_of(8), 0);
    header.e_shoff.set(LE, out.len() as u64);
    header.e_phoff.set(LE, if segments.is_empty() { 0 } else { HEADER_SIZE as u64 });
    header.e_phnum.set(LE, segments.len() as u16);
    out[..HEADER_SIZE].copy_from_slice(object::bytes_of(&header));
    out.extend(table);
    out
}

impl<'a, S: Space> Section<'a, S> {
    /// Whether the section has this name, compressed or not.
    pub fn is_called(&self, name: &str) -> bool {
        self.name == name
            || self.name.strip_prefix(".zdebug").is_some_and(|rest| name.strip_prefix(".debug") == Some(rest))
    }

    /// The method, the full size and the compressed bytes.
    fn compression(&self) -> Result<Option<(Method, u64, &'a [u8])>> {
        if self.has(abi::SHF_COMPRESSED) {
            let (header, rest) = object::from_bytes::<CompressionHeader>(self.data).ok().context("it is truncated")?;
            let method = match header.ch_type.get(LE) {
                abi::ELFCOMPRESS_ZLIB => Method::Zlib,
                abi::ELFCOMPRESS_ZSTD => Method::Zstd,
                _ => bail!("the method is unknown"),
            };
            return Ok(Some((method, header.ch_size.get(LE), rest)));
        }
        let marked = self.data.strip_prefix(b"ZLIB").filter(|_| self.name.starts_with(".zdebug"));
        let parts = marked.and_then(<[u8]>::split_first_chunk);
        Ok(parts.map(|(size, rest)| (Method::GnuZlib, u64::from_be_bytes(*size), rest)))
    }

    /// The bytes, decompressed if need be.
    pub fn content(&self) -> Result<Cow<'a, [u8]>> {
        let inflate = || {
            let Some((method, size, packed)) = self.compression()? else { return Ok(self.data.into()) };
            ensure!(size <= MAX_SIZE, "it holds {size} bytes; the limit is 32 GiB");
            // The stated size is not trusted with memory beyond what a usual ratio gives.
            let mut data = Vec::with_capacity((size as usize).min(packed.len() * 16));
            match method {
                Method::Zstd => zstd::Decoder::with_buffer(packed)?.take(size).read_to_end(&mut data)?,
                _ => flate2::bufread::ZlibDecoder::new(packed).take(size).read_to_end(&mut data)?,
            };
            ensure!(data.len() as u64 == size, "it is truncated");
            Ok(data.into())
        };
        inflate().with_context(|| format!("cannot decompress {}", self.name))
    }

    /// Stores new content the way that this section stores its own.
    pub fn in_kind<'p>(&self, pieces: Pieces<'p>) -> Result<Pieces<'p>> {
        let Some((method, ..)) = self.compression()? else { return Ok(pieces) };
        let data = pieces.concat();
        drop(pieces);
        let size = data.len() as u64;
        let header = if method == Method::GnuZlib {
            [&b"ZLIB"[..], &size.to_be_bytes()].concat()
        } else {
            [&self.data[..8], &size.to_le_bytes(), &self.data[16..24]].concat()
        };
        let packed = if method == Method::Zstd { zstd_frames(&data)? } else { zlib_stream(&data)? };
        Ok([header].into_iter().chain(packed).map(Cow::Owned).collect())
    }
}

fn zstd_frames(data: &[u8]) -> Result<Vec<Vec<u8>>> {
    data.par_chunks(CHUNK_SIZE).map(|chunk| Ok(zstd::bulk::compress(chunk, 1)?)).collect()
}

/// Deflated chunks that end on a byte boundary make one stream, given a header, a last block and a checksum.
fn zlib_stream(data: &[u8]) -> Result<Vec<Vec<u8>>> {
    const HEADER: [u8; 2] = [0x78, 0x01];
    const LAST_BLOCK: [u8; 2] = [0x03, 0x00];
    let deflate = |chunk: &[u8]| {
        let mut out = Vec::with_capacity(chunk.len() + chunk.len() / 4 + 1024);
        let mut state = Compress::new(flate2::Compression::new(2), false);
        state.compress_vec(chunk, &mut out, FlushCompress::Sync)?;
        ensure!(state.total_in() == chunk.len() as u64 && out.len() < out.capacity(), "compression stopped early");
        out.shrink_to_fit();
        Ok(out)
    };
    let (chunks, sum) = rayon::join(
        || data.par_chunks(CHUNK_SIZE).map(deflate).collect::<Result<Vec<_>>>(),
        || adler2::adler32_slice(data),
    );
    Ok([HEADER.to_vec()].into_iter().chain(chunks?).chain([LAST_BLOCK.to_vec(), sum.to_be_bytes().to_vec()]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn content_of_several_chunks_survives_each_method() {
        let mut random = fastrand::Rng::with_seed(1);
        let data: Vec<u8> =
            (0..CHUNK_SIZE * 2 + 17).map(|at| if at < CHUNK_SIZE { random.u8(..) } else { 7 }).collect();
        let header = |method: u8| [&[method][..], &[0; 23]].concat();
        for (name, flags, old) in [
            (".debug_info", abi::SHF_COMPRESSED, header(1)),
            (".debug_info", abi::SHF_COMPRESSED, header(2)),
            (".zdebug_info", abi::SectionFlags(0), b"ZLIB\0\0\0\0\0\0\0\0".to_vec()),
        ] {
            let section: Section = Section { name, flags, data: &old, ..Section::default() };
            let packed = section.in_kind(vec![data[..5].into(), data[5..].into()]).unwrap().concat();
            assert!(packed.len() < CHUNK_SIZE * 3 / 2);
            assert!(*Section { data: &packed, ..section }.content().unwrap() == data);
            assert!(Section { data: &packed[..1000], ..section }.content().is_err());
        }
    }
}
