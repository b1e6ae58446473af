//! Reading fdata.
//!
//! A profile of a C++ compiler is 100 MB, nearly all of it the same long names again and again, and the files of a
//! merge repeat each other's lines. So one reader takes many files and parses a line only the first time. After
//! that it knows the line by a 128-bit hash of the text before its counts.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_128;

use super::fields::{field, is_memory, last_field, name_length, unescape};
use super::header::header;
use crate::bolt::model::{BoltCounts, Collection, FdataBranch, FdataLoad, FdataProfile, FdataSymbol};
use crate::profile::text::{self, decimal, hex};
use crate::profile::{InputWeights, Profile, RecordId, Sum, add};

pub fn recognises(data: &[u8]) -> bool {
    matches!(text::words(text::first_line(data)).next(), Some(b"boltedcollection" | b"no_lbr" | [b'0'..=b'5']))
}

pub fn parse(data: &[u8]) -> Result<Profile<BoltCounts>> {
    let mut sum = FdataSum::default();
    sum.add(data, 1)?;
    Ok(sum.finish())
}

/// The sum of any number of files.
#[derive(Default)]
pub struct FdataSum {
    parts: BTreeMap<(Collection, bool), SeenLines>,
    /// Only the weights of the inputs are filled in.
    profile: Profile<BoltCounts>,
}

impl FdataSum {
    pub fn add(&mut self, data: &[u8], weight: u64) -> Result<()> {
        let Some(FdataProfile { collection, translated, events, .. }) = header(data) else { return Ok(()) };
        self.profile.inputs(collection.accuracy()).absorb(&mut InputWeights { files: 1, weight });
        let part = self.parts.entry((collection, translated)).or_default();
        (part.profile.collection, part.profile.translated) = (collection, translated);
        part.profile.events.extend(events);
        part.index_lines();
        text::each_line(data, |line| part.add_line(line.trim_ascii_start(), weight))
    }

    pub fn finish(mut self) -> Profile<BoltCounts> {
        self.profile.extension.fdata = self.parts.into_values().map(SeenLines::finish).collect();
        self.profile
    }
}

/// The lines of all files with one kind of header.
#[derive(Default)]
struct SeenLines {
    /// The symbols have only their names yet.
    profile: FdataProfile,
    /// Symbols by their spelling in the file.
    symbols: FxHashMap<Box<[u8]>, RecordId>,
    /// The last parsed line's source.
    recent: Option<RecordId>,
    recent_spelling: Vec<u8>,
    /// Each line's hash and counts, in the order first seen. Apart from `ends`, which a repeated line does not touch.
    counts: Vec<LineCounts>,
    ends: Vec<LineEnds>,
    /// The counts of the earlier files, by part of their hash.
    index: FxHashMap<u64, u32>,
    indexed: usize,
    /// The line after the last one: files of one program list their lines in the same order.
    expected: usize,
}

struct LineCounts {
    hash: u128,
    count: u64,
    mispredicted: u64,
}

struct LineEnds {
    is_memory: bool,
    symbols: [RecordId; 2],
    offsets: [u64; 2],
}

impl SeenLines {
    fn index_lines(&mut self) {
        let new = self.counts.iter().zip(0..).skip(self.indexed);
        self.index.extend(new.map(|(tally, index)| (tally.hash as u64, index)));
        self.indexed = self.counts.len();
    }

    fn add_line(&mut self, mut line: &[u8], weight: u64) -> Result<()> {
        if !line.first().is_some_and(u8::is_ascii_digit) {
            return self.check_header(line);
        }
        let is_branch = self.profile.collection != Collection::Samples && !is_memory(line);
        let count = decimal::<u64>(last_field(&mut line))?.saturating_mul(weight);
        let mispredicted = if is_branch { last_field(&mut line) } else { b"0" };
        let hash = xxh3_128(line);
        let is_it = |&index: &usize| self.counts.get(index).is_some_and(|tally| tally.hash == hash);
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
                self.counts.push(LineCounts { hash, count: 0, mispredicted: 0 });
                self.counts.len() - 1
            }
        };
        let tally = &mut self.counts[index];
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

    fn parse_ends(&mut self, mut line: &[u8]) -> Result<LineEnds> {
        let is_memory = is_memory(line);
        let (from, spelling) = self.location(&mut line)?;
        if !spelling.is_empty() && self.recent.replace(from.0) != Some(from.0) {
            spelling.clone_into(&mut self.recent_spelling);
        }
        let is_sample = self.profile.collection == Collection::Samples && !is_memory;
        let to = if is_sample { from } else { self.location(&mut line)?.0 };
        ensure!(line.is_empty(), "the line has too many fields");
        Ok(LineEnds { is_memory, symbols: [from.0, to.0], offsets: [from.1, to.1] })
    }

    /// A symbol with an offset, and its spelling.
    fn location<'a>(&mut self, line: &mut &'a [u8]) -> Result<((RecordId, u64), &'a [u8])> {
        let is_symbol = match field(line) {
            b"0" | b"3" => false,
            b"1" | b"2" | b"4" | b"5" => true,
            [] => bail!("the line has too few fields"),
            word => bail!("expected a symbol kind from 0 to 5, found {}", text::quoted(word)),
        };
        // Most names repeat the last source, which saves finding their end and looking them up.
        let repeats = line.get(self.recent_spelling.len()) == Some(&b' ') && line.starts_with(&self.recent_spelling);
        let recent = self.recent.filter(|_| is_symbol && repeats);
        let (name, rest) = line.split_at(if recent.is_some() { self.recent_spelling.len() } else { name_length(line) });
        let spelling = if is_symbol { name } else { &[] };
        *line = rest.trim_ascii_start();
        ensure!(!line.is_empty(), "the line has too few fields; samples need a no_lbr header");
        Ok(((recent.unwrap_or_else(|| self.intern(spelling)), hex(field(line))?), spelling))
    }

    fn intern(&mut self, spelling: &[u8]) -> RecordId {
        if let Some(&symbol) = self.symbols.get(spelling) {
            return symbol;
        }
        let symbol = self.profile.symbols.push(FdataSymbol { name: unescape(spelling), ..FdataSymbol::default() });
        self.symbols.insert(spelling.into(), symbol);
        symbol
    }

    fn finish(mut self) -> FdataProfile {
        for (LineCounts { count, mispredicted, .. }, ends) in self.counts.into_iter().zip(self.ends) {
            let LineEnds { is_memory, symbols: [source, symbol], offsets: [from, to] } = ends;
            let source = &mut self.profile.symbols[source];
            if is_memory {
                source.loads.push(FdataLoad { at: from, symbol, offset: to, count });
            } else if self.profile.collection == Collection::Samples {
                add(source.samples.entry(from).or_default(), count);
            } else {
                source.branches.push(FdataBranch { from, symbol, to, count, mispredicted });
            }
        }
        self.profile
    }
}
