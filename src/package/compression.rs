//! The ways in which a tar archive is compressed.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::num::NonZeroU64;

use anyhow::Result;
use lzma_rust2::{XzOptions, XzReader, XzWriterMt};

/// Each thread compresses a block of this size, so the bytes do not depend on their number. It is that of the dictionary,
/// and costs under 1% against blocks three times as large, which would leave most packages to one thread.
const XZ_BLOCK: u64 = 8 << 20;
/// One of them takes about 150 MB.
const MOST_XZ_THREADS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Plain,
    Gzip,
    Xz,
    Zstd,
}

impl Compression {
    pub fn of(start: &[u8]) -> Self {
        match start {
            [0x1f, 0x8b, ..] => Self::Gzip,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Xz,
            // The second is a frame to skip, with which `pzstd` starts.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            _ => Self::Plain,
        }
    }

    /// Passes on what `write` writes.
    pub fn compress(self, out: &mut dyn Write, write: &mut dyn FnMut(&mut dyn Write) -> Result<()>) -> Result<()> {
        match self {
            Self::Plain => write(out)?,
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(out, flate2::Compression::default());
                write(&mut encoder)?;
                encoder.finish()?;
            }
            Self::Xz => {
                let mut options = XzOptions::with_preset(6);
                options.set_block_size(NonZeroU64::new(XZ_BLOCK));
                let mut encoder =
                    XzWriterMt::new(out, options, rayon::current_num_threads().min(MOST_XZ_THREADS) as u32)?;
                write(&mut encoder)?;
                encoder.finish()?;
            }
            Self::Zstd => {
                let mut encoder = zstd::Encoder::new(out, 9)?;
                encoder.include_checksum(true)?;
                write(&mut encoder)?;
                encoder.finish()?;
            }
        }
        Ok(())
    }
}

pub fn decompress<'r>(source: &'r mut dyn Read) -> io::Result<(Compression, Box<dyn Read + 'r>)> {
    let mut source = BufReader::with_capacity(1 << 16, source);
    let compression = Compression::of(source.fill_buf()?);
    let reader: Box<dyn Read> = match compression {
        Compression::Plain => Box::new(source),
        Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
        Compression::Xz => Box::new(XzReader::new(source, true)),
        Compression::Zstd => Box::new(zstd::Decoder::with_buffer(source)?),
    };
    Ok((compression, reader))
}
