//! BOLT's fdata: a line per branch or sample, keyed by symbol and offset.
//!
//! ```text
//! 1 run 1d 1 step/1 0 0 1000000      from, to, mispredictions, count
//! 1 run 22 17                        a sample, after a `no_lbr` header
//! 4 run 8 4 table 10 3               a memory read
//! ```
//!
//! A profile of a C++ compiler is 100 MB, nearly all of it the same long names again and again. So the reader first
//! compares a name with the one before it, and only searches for its end and looks it up when that fails.

use std::io::Write;

use anyhow::{Result, bail, ensure};
use rustc_hash::FxHashMap;

use super::sum::{Record, tidy_table};
use super::text::{self, decimal, hex};
use super::{Collection, Load, OffsetBranch, OffsetProfile, Profile, Sample, SymbolProfile, scaled};

pub(super) fn recognises(line: &[u8]) -> bool {
    let first = text::words(line).next();
    matches!(first, Some(b"boltedcollection" | b"no_lbr" | [b'0'..=b'5']))
}

pub(super) fn parse(bytes: &[u8]) -> Result<Profile> {
    let mut reader = Reader::default();
    text::each_line(bytes, |line| reader.line(line.trim_ascii_start()))?;
    let Reader { mut profile, .. } = reader;
    // Counters cannot see mispredictions, and nothing else in the file says how it was made.
    let mut branches = profile.symbols.iter().flat_map(|symbol| &symbol.branches);
    if profile.collection == Collection::Counters && (profile.translated || branches.any(|b| b.mispredicted > 0)) {
        profile.collection = Collection::BranchStacks;
    }
    let offsets = if profile.symbols.is_empty() { Vec::new() } else { vec![profile] };
    Ok(Profile { offsets, ..Profile::default() })
}

#[derive(Default)]
struct Reader<'a> {
    profile: OffsetProfile,
    /// Symbols by their spelling in the file.
    indices: FxHashMap<&'a [u8], u32>,
    /// The last line's source.
    recent: Option<(&'a [u8], u32)>,
}

struct Location<'a> {
    is_memory: bool,
    spelling: &'a [u8],
    symbol: u32,
    offset: u64,
}

impl<'a> Reader<'a> {
    fn line(&mut self, mut line: &'a [u8]) -> Result<()> {
        if !line.first().is_some_and(u8::is_ascii_digit) {
            return self.header(line);
        }
        let from = self.location(&mut line)?;
        self.recent = Some((from.spelling, from.symbol));
        let source = from.symbol as usize;
        if from.is_memory {
            let Location { symbol, offset, .. } = self.location(&mut line)?;
            let count = decimal(field(&mut line))?;
            self.profile.symbols[source].loads.push(Load { at: from.offset, symbol, offset, count });
        } else if self.profile.collection == Collection::Samples {
            self.profile.symbols[source].samples.push(Sample { at: from.offset, count: decimal(field(&mut line))? });
        } else {
            let Location { symbol, offset: to, .. } = self.location(&mut line)?;
            let (mispredicted, count) = (decimal(field(&mut line))?, decimal(field(&mut line))?);
            let branch = OffsetBranch { from: from.offset, symbol, to, count, mispredicted };
            self.profile.symbols[source].branches.push(branch);
        }
        ensure!(line.is_empty(), "unexpected {} at the end of the line", text::quoted(line));
        Ok(())
    }

    fn header(&mut self, mut line: &[u8]) -> Result<()> {
        match field(&mut line) {
            b"boltedcollection" => self.profile.translated = true,
            b"no_lbr" => {
                let is_first = self.profile.symbols.is_empty() || self.profile.collection == Collection::Samples;
                ensure!(is_first, "no_lbr comes after branch lines");
                self.profile.collection = Collection::Samples;
                self.profile.events.extend(text::words(line).map(text::string));
            }
            word => bail!("expected a symbol kind from 0 to 5, found {}", text::quoted(word)),
        }
        Ok(())
    }

    fn location(&mut self, line: &mut &'a [u8]) -> Result<Location<'a>> {
        let kind = match field(line) {
            &[kind @ b'0'..=b'5'] => kind - b'0',
            [] => bail!("the line ends early; sample lines need a no_lbr header"),
            word => bail!("expected a symbol kind from 0 to 5, found {}", text::quoted(word)),
        };
        let is_symbol = kind % 3 != 0;
        let repeats = |name: &[u8]| is_symbol && line.get(name.len()) == Some(&b' ') && line.starts_with(name);
        let (length, spelling, symbol) = match self.recent {
            Some((name, symbol)) if repeats(name) => (name.len(), name, symbol),
            _ => {
                let length = name_length(line);
                let spelling = if is_symbol { &line[..length] } else { &[] };
                (length, spelling, self.intern(spelling))
            }
        };
        *line = line[length..].trim_ascii_start();
        Ok(Location { is_memory: kind >= 3, spelling, symbol, offset: hex(field(line))? })
    }

    fn intern(&mut self, spelling: &'a [u8]) -> u32 {
        let symbols = &mut self.profile.symbols;
        *self.indices.entry(spelling).or_insert_with(|| {
            symbols.push(SymbolProfile { name: unescape(spelling), ..SymbolProfile::default() });
            symbols.len() as u32 - 1
        })
    }
}

fn field<'a>(line: &mut &'a [u8]) -> &'a [u8] {
    let (field, rest) = line.split_at(line.iter().position(u8::is_ascii_whitespace).unwrap_or(line.len()));
    *line = rest.trim_ascii_start();
    field
}

fn name_length(line: &[u8]) -> usize {
    let mut length = 0;
    while let Some(found) = line.get(length..).and_then(|rest| memchr::memchr3(b' ', b'\t', b'\\', rest)) {
        if line[length + found] != b'\\' {
            return length + found;
        }
        length += found + 2;
    }
    line.len()
}

fn unescape(spelling: &[u8]) -> String {
    if memchr::memchr(b'\\', spelling).is_none() {
        return text::string(spelling);
    }
    let mut bytes = spelling.iter().copied();
    let plain =
        std::iter::from_fn(|| bytes.next().map(|byte| if byte == b'\\' { bytes.next().unwrap_or(byte) } else { byte }));
    text::string(&plain.collect::<Vec<u8>>())
}

/// Whether the parts fit in one file, which holds either branches or samples.
pub(super) fn can_hold(parts: &[OffsetProfile]) -> bool {
    let samples = parts.iter().filter(|part| part.collection == Collection::Samples).count();
    samples == 0 || samples == parts.len()
}

pub(super) fn write(profile: &Profile, out: &mut impl Write) -> Result<()> {
    let joined;
    let part = match &profile.offsets[..] {
        [part] => part,
        _ => {
            joined = join(profile);
            &joined
        }
    };
    // llvm-bolt and merge-fdata want the two headers in opposite orders, and samples mean the same without this one.
    if part.collection == Collection::Samples {
        let events: String = part.events.iter().flat_map(|event| [" ", event]).collect();
        writeln!(out, "no_lbr{events}")?;
    } else if part.translated {
        writeln!(out, "boltedcollection")?;
    }
    let names: Vec<String> = part.symbols.iter().map(|symbol| spelled(&symbol.name)).collect();
    let location = |out: &mut dyn Write, kind: u8, symbol: usize, offset: u64| match names.get(symbol) {
        Some(name) if !name.is_empty() => write!(out, "{} {name} {offset:x} ", kind + 1),
        _ => write!(out, "{kind} [unknown] {offset:x} "),
    };
    // BOLT reads counts as signed.
    let signed = |count: u64| count.min(i64::MAX as u64);
    for (index, symbol) in part.symbols.iter().enumerate() {
        for branch in &symbol.branches {
            location(out, 0, index, branch.from)?;
            location(out, 0, branch.symbol as usize, branch.to)?;
            writeln!(out, "{} {}", signed(branch.mispredicted), signed(branch.count))?;
        }
        for sample in &symbol.samples {
            location(out, 0, index, sample.at)?;
            writeln!(out, "{}", signed(sample.count))?;
        }
    }
    // BOLT stops reading at a branch that follows a memory line.
    for (index, symbol) in part.symbols.iter().enumerate() {
        for load in &symbol.loads {
            location(out, 3, index, load.at)?;
            location(out, 3, load.symbol as usize, load.offset)?;
            writeln!(out, "{}", signed(load.count))?;
        }
    }
    Ok(())
}

fn spelled(name: &str) -> String {
    if memchr::memchr3(b' ', b'\\', b'\n', name.as_bytes()).is_none() {
        return name.to_owned();
    }
    name.replace('\\', "\\\\").replace([' ', '\n'], "\\ ")
}

/// One part with the counts of all, exact and sampled ones brought to one scale.
fn join(profile: &Profile) -> OffsetProfile {
    let total = |exact: bool| {
        let parts = profile.offsets.iter().filter(|part| (part.collection == Collection::Counters) == exact);
        parts.flat_map(|part| &part.symbols).flat_map(|symbol| &symbol.branches).map(|b| b.count as f64).sum()
    };
    let (exact, sampled) = profile.balance(total(true), total(false));
    let translated = profile.offsets.iter().any(|part| part.translated);
    let collection = profile.offsets.iter().map(|part| part.collection).max().unwrap_or_default();
    let mut parts = profile.offsets.clone();
    for part in &mut parts {
        let factor = if part.collection == Collection::Counters { exact } else { sampled };
        part.each_count(&|count| *count = scaled(*count, factor));
        (part.collection, part.translated) = (collection, translated);
    }
    tidy_table(&mut parts);
    parts.pop().unwrap_or_default()
}
