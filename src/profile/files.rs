//! Telling formats apart by their content, and choosing one to write.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::*;

/// The most that is read from a pipe or a device, which may have no end.
const MAX_STREAM: u64 = 2 << 30;

/// Reads a profile of any format. An empty file is an empty profile, since a process may die before it writes one.
pub fn read(path: &Path) -> Result<Profile> {
    with_content(path, parse)
}

pub(super) fn with_content<T>(path: &Path, consume: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let read = || {
        let file = File::open(path)?;
        if file.metadata()?.is_file() {
            // SAFETY: like a linker, we rely on nobody cutting an input short while it is being read.
            return consume(&unsafe { memmap2::Mmap::map(&file) }?);
        }
        let mut bytes = Vec::new();
        file.take(MAX_STREAM).read_to_end(&mut bytes)?;
        ensure!((bytes.len() as u64) < MAX_STREAM, "a profile of over {} GiB must be a file", MAX_STREAM >> 30);
        consume(&bytes)
    };
    read().with_context(|| format!("cannot read the profile {}", path.display()))
}

/// Parses the content of a profile file of any format. The result is tidy.
pub fn parse(bytes: &[u8]) -> Result<Profile> {
    let mut profile = parser_for(bytes)?(bytes)?;
    profile.tidy();
    let (is_exact, is_sampled) = (profile.has_exact_counts(), profile.has_sampled_counts());
    for (emphasis, is_present) in [(&mut profile.exact_emphasis, is_exact), (&mut profile.sampled_emphasis, is_sampled)]
    {
        if is_present && emphasis.inputs == 0 {
            *emphasis = Emphasis { inputs: 1, weight: 1 };
        }
    }
    Ok(profile)
}

fn first_line(bytes: &[u8]) -> Option<(usize, &[u8])> {
    text::lines(bytes).find(|(_, line)| !text::is_comment(line))
}

/// With a bare CR for a line end, the whole file would pass for one header or comment.
fn has_bare_cr(bytes: &[u8]) -> bool {
    text::lines(bytes).next().is_some_and(|(_, line)| line.contains(&b'\r'))
}

pub(super) fn is_fdata(bytes: &[u8]) -> bool {
    !has_bare_cr(bytes) && first_line(bytes).is_some_and(|(_, line)| fdata::recognises(line))
}

fn parse_counters(bytes: &[u8]) -> Result<Profile> {
    let mut sum = Profile::default();
    counters::read(bytes)?.into_iter().for_each(|profile| sum.append(profile));
    Ok(sum)
}

type Parser = fn(&[u8]) -> Result<Profile>;

fn parser_for(bytes: &[u8]) -> Result<Parser> {
    Ok(match bytes {
        _ if bytes.starts_with(native::MAGIC) => native::parse,
        _ if counters::is_counter_file(bytes) => parse_counters,
        _ if bytes.starts_with(perf::MAGIC) => perf::parse,
        _ if gcov::recognises(bytes) => gcov::parse,
        _ if llvm_samples::is_binary(bytes) => {
            bail!("this is a binary LLVM profile; convert it with `llvm-profdata merge --sample --text`")
        }
        [0x7f, b'E', b'L', b'F', ..] => bail!("this is a program, not a profile"),
        _ if has_bare_cr(bytes) => bail!("line 1: this is not text with LF or CRLF line ends"),
        _ => match first_line(bytes) {
            None => |_| Ok(Profile::default()),
            Some((_, line)) if fdata::recognises(line) => fdata::parse,
            Some((_, line)) if preaggregated::recognises(line) => preaggregated::parse,
            Some((_, line)) if llvm_samples::recognises(line) => llvm_samples::parse,
            Some((_, line)) if yaml::recognises(line) => yaml::parse,
            Some((_, line)) if propeller::recognises(line) => propeller::parse,
            Some((number, line)) => {
                bail!("line {number}: {} does not start any known kind of profile", text::quoted(line))
            }
        },
    })
}

/// A format that can be written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Native,
    Fdata,
    Yaml,
    Propeller,
}

impl Format {
    /// Whether a tidy profile can be written in this format as it is, with no binary to convert it.
    pub fn can_hold(self, profile: &Profile) -> bool {
        let Profile { functions, offsets, bolt, recordings, propeller, source, .. } = profile;
        let records = functions.len() + offsets.len() + bolt.len() + recordings.len() + propeller.len() + source.len();
        match self {
            Format::Native => true,
            Format::Fdata => records == offsets.len() && fdata::can_hold(offsets),
            Format::Yaml => records == bolt.len() && yaml::can_hold(bolt),
            Format::Propeller => records == propeller.len() && propeller::can_hold(propeller),
        }
    }

    /// The text format that a profile's inputs were all in, or else the native one, which holds anything.
    pub fn natural(profile: &Profile) -> Format {
        let mut formats = [Format::Fdata, Format::Yaml, Format::Propeller].into_iter();
        formats.find(|format| format.can_hold(profile)).unwrap_or(Format::Native)
    }
}

impl std::fmt::Display for Format {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(match self {
            Format::Native => "native",
            Format::Fdata => "fdata",
            Format::Yaml => "yaml",
            Format::Propeller => "propeller",
        })
    }
}

/// Writes a tidy profile. Fails before the first byte if the format cannot hold it.
pub fn write(profile: &Profile, format: Format, out: impl Write) -> Result<()> {
    ensure!(
        format.can_hold(profile),
        "these profiles are of other kinds or of several builds; only a binary can turn them into {format}: give --binary"
    );
    let mut out = BufWriter::with_capacity(1 << 20, out);
    match format {
        Format::Native => native::write(profile, &mut out),
        Format::Fdata => fdata::write(profile, &mut out),
        Format::Yaml => yaml::write(profile, &mut out),
        Format::Propeller => propeller::write(profile, &mut out),
    }?;
    Ok(out.flush()?)
}
