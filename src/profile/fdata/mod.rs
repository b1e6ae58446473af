//! BOLT's fdata: a line per branch or sample, keyed by symbol and offset.
//!
//! ```text
//! 1 run 1d 1 step/1 0 0 1000000      from, to, mispredictions, count
//! 1 run 22 17                        a sample, after a `no_lbr` header
//! 4 run 8 4 table 10 3               a memory read
//! ```
//!
//! A profile of a C++ compiler is 100 MB, nearly all of it the same long names again and again, and the files of a
//! merge repeat each other's lines. So one reader takes many files and parses a line only the first time. After
//! that it knows the line by a 128-bit hash of the text before its counts.

mod write;

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_128;

use super::text::{self, decimal, hex};
use super::{Collection, Load, OffsetBranch, OffsetProfile, Profile, Sample, SymbolProfile, add};
pub(super) use write::{can_hold, write};

pub(super) fn recognises(line: &[u8]) -> bool {
    let first = text::words(line).next();
    matches!(first, Some(b"boltedcollection" | b"no_lbr" | [b'0'..=b'5']))
}

pub(super) fn parse(bytes: &[u8]) -> Result<Profile> {
    let mut reader = Reader::default();
    reader.add(bytes, 1)?;
    Ok(reader.finish())
}

/// The sum of any number of files.
#[derive(Default)]
pub(super) struct Reader {
    parts: BTreeMap<(Collection, bool), Part>,
    /// Only the emphasis is filled in.
    profile: Profile,
}

impl Reader {
    pub fn add(&mut self, bytes: &[u8], weight: u64) -> Result<()> {
        let Some(header) = header(bytes) else { return Ok(()) };
        let is_exact = header.collection == Collection::Counters;
        let emphasis = if is_exact { &mut self.profile.exact_emphasis } else { &mut self.profile.sampled_emphasis };
        add(&mut emphasis.inputs, 1);
        add(&mut emphasis.weight, weight);

        let part = self.parts.entry((header.collection, header.translated)).or_default();
        part.profile.collection = header.collection;
        part.profile.translated = header.translated;
        part.profile.events.extend(header.events);
        part.index_lines();
        text::each_line(bytes, |line| part.add_line(line.trim_ascii_start(), weight))
    }

    pub fn finish(self) -> Profile {
        Profile { offsets: self.parts.into_values().map(Part::finish).collect(), ..self.profile }
    }
}

/// What kind of file this is; `None` if it has no counts.
fn header(bytes: &[u8]) -> Option<OffsetProfile> {
    /// Counters cannot see mispredictions, and nothing else in a file says how it was made. A sampler sees one long
    /// before this many lines.
    const TELLING_LINES: usize = 2000;

    let mut header = OffsetProfile::default();
    let mut lines = text::lines(bytes).map(|(_, line)| line).filter(|line| !text::is_comment(line)).peekable();
    loop {
        let mut words = text::words(lines.peek()?);
        match words.next() {
            Some(b"boltedcollection") => header.translated = true,
            Some(b"no_lbr") => {
                header.collection = Collection::Samples;
                header.events.extend(words.map(text::string));
            }
            _ => break,
        }
        lines.next();
    }
    let has_mispredictions = |mut line: &[u8]| {
        last_field(&mut line);
        !is_memory(line) && last_field(&mut line) != b"0"
    };
    if header.collection == Collection::Counters
        && (header.translated || lines.take(TELLING_LINES).any(has_mispredictions))
    {
        header.collection = Collection::BranchStacks;
    }
    Some(header)
}

fn is_memory(line: &[u8]) -> bool {
    matches!(line, [b'3'..=b'5', ..])
}

#[derive(Default)]
struct Part {
    /// The symbols have only their names yet.
    profile: OffsetProfile,
    /// Symbols by their spelling in the file.
    symbols: FxHashMap<Box<[u8]>, u32>,
    /// The last parsed line's source.
    recent: (Vec<u8>, u32),
    /// Each line's hash and counts, in the order first seen. Apart from `ends`, which a repeated line does not touch.
    tallies: Vec<Tally>,
    ends: Vec<Ends>,
    /// The tallies of the earlier files, by part of their hash.
    index: FxHashMap<u64, u32>,
    indexed: usize,
    /// The tally after the last line's: files of one program list their lines in the same order.
    expected: usize,
}

struct Tally {
    hash: u128,
    count: u64,
    mispredicted: u64,
}

struct Ends {
    is_memory: bool,
    symbols: [u32; 2],
    offsets: [u64; 2],
}

impl Part {
    fn index_lines(&mut self) {
        let new = self.tallies.iter().zip(0..).skip(self.indexed);
        self.index.extend(new.map(|(tally, index)| (tally.hash as u64, index)));
        self.indexed = self.tallies.len();
    }

    fn add_line(&mut self, mut line: &[u8], weight: u64) -> Result<()> {
        if !line.first().is_some_and(u8::is_ascii_digit) {
            return self.check_header(line);
        }
        let is_branch = self.profile.collection != Collection::Samples && !is_memory(line);
        let count = decimal::<u64>(last_field(&mut line))?.saturating_mul(weight);
        let mispredicted = if is_branch { last_field(&mut line) } else { b"0" };
        let hash = xxh3_128(line);
        let is_it = |&index: &usize| self.tallies.get(index).is_some_and(|tally| tally.hash == hash);
        let known =
            Some(self.expected).filter(is_it).or_else(|| Some(*self.index.get(&(hash as u64))? as usize).filter(is_it));
        let index = match known {
            Some(index) => {
                self.expected = index + 1;
                index
            }
            None => {
                let ends = self.parse_ends(line)?;
                self.ends.push(ends);
                self.tallies.push(Tally { hash, count: 0, mispredicted: 0 });
                self.tallies.len() - 1
            }
        };
        let tally = &mut self.tallies[index];
        add(&mut tally.count, count);
        add(&mut tally.mispredicted, decimal::<u64>(mispredicted)?.saturating_mul(weight));
        Ok(())
    }

    /// Headers may come again, as in files that were joined end to end.
    fn check_header(&self, mut line: &[u8]) -> Result<()> {
        match field(&mut line) {
            b"boltedcollection" => {}
            b"no_lbr" => ensure!(self.profile.collection == Collection::Samples, "no_lbr comes after branch lines"),
            word => bail!("expected a symbol kind from 0 to 5, found {}", text::quoted(word)),
        }
        Ok(())
    }

    fn parse_ends(&mut self, mut line: &[u8]) -> Result<Ends> {
        let is_memory = is_memory(line);
        let from = self.location(&mut line, true)?;
        let is_sample = self.profile.collection == Collection::Samples && !is_memory;
        let to = if is_sample { from } else { self.location(&mut line, false)? };
        ensure!(line.is_empty(), "the line has too many fields");
        Ok(Ends { is_memory, symbols: [from.0, to.0], offsets: [from.1, to.1] })
    }

    /// A symbol and an offset. Most names repeat the last source, which saves finding their end and looking them up.
    fn location(&mut self, line: &mut &[u8], is_source: bool) -> Result<(u32, u64)> {
        let is_symbol = match field(line) {
            b"0" | b"3" => false,
            b"1" | b"2" | b"4" | b"5" => true,
            [] => bail!("the line has too few fields"),
            word => bail!("expected a symbol kind from 0 to 5, found {}", text::quoted(word)),
        };
        let (recent, mut symbol) = (&self.recent.0[..], self.recent.1);
        let mut length = recent.len();
        if !(is_symbol && line.get(length) == Some(&b' ') && line.starts_with(recent)) {
            length = name_length(line);
            symbol = self.intern(if is_symbol { &line[..length] } else { &[] });
            if is_source && is_symbol {
                line[..length].clone_into(&mut self.recent.0);
                self.recent.1 = symbol;
            }
        }
        *line = line[length..].trim_ascii_start();
        ensure!(!line.is_empty(), "the line has too few fields; samples need a no_lbr header");
        Ok((symbol, hex(field(line))?))
    }

    fn intern(&mut self, spelling: &[u8]) -> u32 {
        if let Some(&symbol) = self.symbols.get(spelling) {
            return symbol;
        }
        let symbol = self.profile.symbols.len() as u32;
        self.profile.symbols.push(SymbolProfile { name: unescape(spelling), ..SymbolProfile::default() });
        self.symbols.insert(spelling.into(), symbol);
        symbol
    }

    fn finish(mut self) -> OffsetProfile {
        for (Tally { count, mispredicted, .. }, ends) in self.tallies.into_iter().zip(self.ends) {
            let Ends { is_memory, symbols: [source, symbol], offsets: [from, to] } = ends;
            let source = &mut self.profile.symbols[source as usize];
            if is_memory {
                source.loads.push(Load { at: from, symbol, offset: to, count });
            } else if self.profile.collection == Collection::Samples {
                source.samples.push(Sample { at: from, count });
            } else {
                source.branches.push(OffsetBranch { from, symbol, to, count, mispredicted });
            }
        }
        self.profile
    }
}

fn last_field<'a>(line: &mut &'a [u8]) -> &'a [u8] {
    let (rest, field) = line.split_at(line.iter().rposition(u8::is_ascii_whitespace).map_or(0, |space| space + 1));
    *line = rest.trim_ascii_end();
    field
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
