//! Telling formats apart by their content, and choosing one to write.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::perf_folder;
use crate::bolt::{self, BoltCounts, fdata, preaggregated, yaml};
use crate::matching::{self, Matching};
use crate::profile::{Accuracy, InputWeights, Sum, counters, gcov, llvm_samples, native, perf, propeller, text, wire};
use crate::program::Program;

pub type Profile = crate::profile::Profile<BoltCounts>;

/// Whether a file's content is of some format, and how to parse it.
type FormatReader = (fn(&[u8]) -> bool, fn(&[u8]) -> Result<Profile>);

/// Every format that can be read, and those that are refused with advice. The first that recognises a file gets it.
const READERS: &[FormatReader] = &[
    (native::recognises, native::parse),
    (counters::is_counter_file, counters::parse),
    (perf::recognises, perf::parse),
    (gcov::recognises, gcov::parse),
    (llvm_samples::is_binary, |_| {
        bail!("this is a binary LLVM profile; convert it with `llvm-profdata merge --sample --text`")
    }),
    (|data| data.starts_with(b"\x7fELF"), |_| bail!("this is a program, not a profile")),
    (text::has_bare_cr, |_| bail!("line 1: this is not text with LF or CRLF line ends")),
    (fdata::recognises, fdata::parse),
    (preaggregated::recognises, preaggregated::parse),
    (llvm_samples::recognises, llvm_samples::parse),
    (yaml::recognises, yaml::parse),
    (propeller::recognises, propeller::parse),
];

/// The most that is read from a pipe or a device, which may have no end.
const MAX_STREAM: u64 = 2 << 30;

/// Reads a profile of any format. An empty file is an empty profile, since a process may die before it writes one.
pub fn read(path: &Path) -> Result<Profile> {
    with_content(path, |data| parse(data, path))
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
pub(super) fn parse(data: &[u8], path: &Path) -> Result<Profile> {
    let parsed = match READERS.iter().find(|(recognises, _)| recognises(data)) {
        _ if perf::has_shards(data) => {
            let shards = perf_folder::shards_beside(path)?;
            perf::parse_with_shards(data, &shards.iter().map(|shard| &**shard).collect::<Vec<_>>())
        }
        Some((_, parse)) => parse(data),
        None => {
            let Some((number, line)) = text::lines(data).next() else { return Ok(Profile::default()) };
            bail!("line {number}: {} does not start any known kind of profile", text::quoted(line));
        }
    };
    let mut profile = parsed.map_err(wire::in_plain_words)?;
    profile.tidy();
    for accuracy in [Accuracy::Exact, Accuracy::Sampled] {
        if profile.inputs(accuracy).files == 0 && profile.accuracies().any(|own| own == accuracy) {
            *profile.inputs(accuracy) = InputWeights { files: 1, weight: 1 };
        }
    }
    Ok(profile)
}

/// A format in which profiles can be written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// relayout's own, which holds anything
    #[default]
    Native,
    /// BOLT's counts by symbol and offset
    Fdata,
    /// BOLT's counts by block
    Yaml,
    /// Propeller's clusters, for clang
    Propeller,
}

impl Format {
    /// Whether a tidy profile can be written in this format as it is, with no binary to convert it.
    fn can_hold(self, profile: &Profile) -> bool {
        let Profile { functions, extension: bolt, recordings, propeller, source, .. } = profile;
        let others = functions.len() + recordings.len() + source.len();
        let records = others + bolt.fdata.len() + bolt.yaml.len() + propeller.len();
        match self {
            Format::Native => true,
            Format::Fdata => records == bolt.fdata.len() && fdata::can_hold(&bolt.fdata),
            Format::Yaml => records == bolt.yaml.len() && yaml::can_hold(&bolt.yaml),
            Format::Propeller => records == propeller.len() && propeller::can_hold(propeller),
        }
    }

    /// The text format that a profile's inputs were all in, or else the native one, which holds anything.
    pub(crate) fn natural(profile: &Profile) -> Format {
        let mut formats = [Format::Fdata, Format::Yaml, Format::Propeller].into_iter();
        formats.find(|format| format.can_hold(profile)).unwrap_or(Format::Native)
    }
}

impl std::fmt::Display for Format {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// The counts on a program, as a tidy profile that `format` can hold.
pub fn export(matching: &Matching, program: &Program, format: Format) -> Result<Profile> {
    let mut profile = Profile::default();
    match format {
        Format::Native => profile.functions = matching::export_graphs(program, matching),
        Format::Fdata => profile.extension.fdata.push(bolt::export::fdata(program, matching)),
        Format::Yaml => profile.extension.yaml.push(bolt::export::yaml(program, matching)),
        Format::Propeller => profile.propeller = matching::export_propeller(program, matching)?,
    }
    profile.tidy();
    Ok(profile)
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
        Format::Yaml => yaml::write(&profile.extension.yaml, &mut out),
        Format::Propeller => propeller::write(&profile.propeller, &mut out),
    }?;
    Ok(out.flush()?)
}
