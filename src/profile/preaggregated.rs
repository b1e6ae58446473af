//! BOLT's pre-aggregated records: branches, straight runs and samples by link-time address.
//!
//! An address may name its binary, as in `4f712a0c:1b30`. BOLT ignores that, so a library's offsets can land in the
//! program; here each binary gets a recording of its own.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use super::text::{self, decimal, hex};
use super::{OUTSIDE, Profile, Recording, Sample, Span};

pub(super) fn recognises(line: &[u8]) -> bool {
    matches!(text::words(line).next(), Some([b'E' | b'S' | b'B' | b'F' | b'f' | b'r' | b'T' | b'R']))
}

pub(super) fn parse(bytes: &[u8]) -> Result<Profile> {
    let mut reader = Reader::default();
    text::each_line(bytes, |line| reader.line(line))?;
    Ok(Profile { recordings: reader.recordings.into_values().collect(), ..Profile::default() })
}

#[derive(Default)]
struct Reader {
    recordings: BTreeMap<Vec<u8>, Recording>,
}

struct Address {
    /// A build id, empty if none is given; `None` for an unknown object.
    binary: Option<Vec<u8>>,
    value: u64,
}

impl Reader {
    fn line(&mut self, line: &[u8]) -> Result<()> {
        let words: Vec<&[u8]> = text::words(line).collect();
        match words[..] {
            [b"E", _, ..] => {}
            [b"S", at, count] => {
                let (at, count) = (address(at)?, decimal(count)?);
                if let Some(recording) = self.recording(&at) {
                    recording.samples.push(Sample { at: at.value, count });
                }
            }
            [b"B", from, to, count, mispredicted] => {
                decimal::<u64>(mispredicted)?;
                self.branch(&address(from)?, &address(to)?, decimal(count)?);
            }
            // Blocks do not end at calls here, so how a run was reached adds no edge.
            [b"F" | b"f" | b"r", start, end, count] => self.run(&address(start)?, &address(end)?, decimal(count)?),
            [kind @ (b"T" | b"R"), from, to, end, count] => {
                let (from, to, count) = (address(from)?, address(to)?, decimal(count)?);
                if kind == b"T" {
                    self.branch(&from, &to, count);
                }
                // A trace that is only a branch has -1 for its end.
                if end != b"-1" {
                    self.run(&to, &address(end)?, count);
                }
            }
            _ => bail!("{} is not a pre-aggregated record (a Propeller profile starts with v1)", text::quoted(line)),
        }
        Ok(())
    }

    fn recording(&mut self, address: &Address) -> Option<&mut Recording> {
        let build_id = address.binary.as_ref()?;
        let new = || Recording { build_id: build_id.clone(), ..Recording::default() };
        Some(self.recordings.entry(build_id.clone()).or_insert_with(new))
    }

    fn branch(&mut self, from: &Address, to: &Address, count: u64) {
        let mut record = |binary: &Address, from, to| {
            if let Some(recording) = self.recording(binary) {
                recording.branches.push(Span { from, to, count });
            }
        };
        if from.binary == to.binary {
            record(from, from.value, to.value);
        } else {
            record(from, from.value, OUTSIDE);
            record(to, OUTSIDE, to.value);
        }
    }

    fn run(&mut self, start: &Address, end: &Address, count: u64) {
        if let Some(recording) = self.recording(start).filter(|_| start.binary == end.binary) {
            recording.runs.push(Span { from: start.value, to: end.value, count });
        }
    }
}

fn address(word: &[u8]) -> Result<Address> {
    let (id, value) = text::split_once(word, b':').unwrap_or((b"", word));
    let binary = if id == b"X" {
        None
    } else {
        ensure!(id.len() % 2 == 0, "{} is not a build id", text::quoted(id));
        Some(id.chunks(2).map(hex::<u8>).collect::<Result<_>>()?)
    };
    Ok(Address { binary, value: hex(value)? })
}
