//! BOLT's pre-aggregated records: branches, straight runs and samples by link-time address.
//!
//! An address may name its binary, as in `4f712a0c:1b30`. BOLT ignores that, so a library's offsets can land in the
//! program; here each binary gets a recording of its own.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use crate::profile::text::{self, decimal, hex};
use crate::profile::{Extension, Position, Profile, Recording, add, perf};

pub fn recognises(data: &[u8]) -> bool {
    matches!(text::words(text::first_line(data)).next(), Some([b'E' | b'S' | b'B' | b'F' | b'f' | b'r' | b'T' | b'R']))
}

pub fn parse<X: Extension>(data: &[u8]) -> Result<Profile<X>> {
    let mut recordings = ByBuildId::default();
    text::each_line(data, |line| recordings.add_line(line))?;
    Ok(Profile { recordings: recordings.0.into_values().collect(), ..Profile::default() })
}

#[derive(Default)]
struct ByBuildId(BTreeMap<Vec<u8>, Recording>);

struct QualifiedAddress {
    /// A build id, empty if none is given; `None` for an unknown object.
    binary: Option<Vec<u8>>,
    position: Position,
}

impl QualifiedAddress {
    /// Also true of the small negative numbers that stand for no address.
    fn is_in_kernel(&self) -> bool {
        self.position.inside().is_none_or(perf::is_in_kernel)
    }
}

impl ByBuildId {
    fn add_line(&mut self, line: &[u8]) -> Result<()> {
        let words: Vec<&[u8]> = text::words(line).collect();
        match words[..] {
            [b"E", _, ..] => {}
            [b"S", at, count] => {
                let (at, count) = (address(at)?, decimal(count)?);
                if let Some(recording) = self.recording(&at) {
                    add(recording.samples.entry(at.position).or_default(), count);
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
                // A trace that is only a branch has -1 for its end, or the same in hex, where no run can end.
                if end != b"-1" {
                    self.run(&to, &address(end)?, count);
                }
            }
            _ => bail!("{} is not a pre-aggregated record (a Propeller profile starts with v1)", text::quoted(line)),
        }
        Ok(())
    }

    fn recording(&mut self, address: &QualifiedAddress) -> Option<&mut Recording> {
        let build_id = address.binary.as_ref()?;
        let new = || Recording { build_id: build_id.clone(), ..Recording::default() };
        Some(self.0.entry(build_id.clone()).or_insert_with(new))
    }

    fn branch(&mut self, from: &QualifiedAddress, to: &QualifiedAddress, count: u64) {
        if from.is_in_kernel() || to.is_in_kernel() {
            return;
        }
        let mut record = |binary: &QualifiedAddress, from, to| {
            if let Some(recording) = self.recording(binary) {
                add(recording.branches.entry((from, to)).or_default(), count);
            }
        };
        if from.binary == to.binary {
            record(from, from.position, to.position);
        } else {
            record(from, from.position, Position::OUTSIDE);
            record(to, Position::OUTSIDE, to.position);
        }
    }

    fn run(&mut self, start: &QualifiedAddress, end: &QualifiedAddress, count: u64) {
        if start.binary == end.binary
            && !(start.is_in_kernel() || end.is_in_kernel())
            && let Some(recording) = self.recording(start)
        {
            add(recording.runs.entry((start.position, end.position)).or_default(), count);
        }
    }
}

fn address(word: &[u8]) -> Result<QualifiedAddress> {
    let (id, value) = text::split_once(word, b':').unwrap_or((b"", word));
    ensure!(id == b"X" || id.len() % 2 == 0, "{} is not a build id", text::quoted(id));
    let binary = (id != b"X").then(|| id.chunks(2).map(hex::<u8>).collect()).transpose()?;
    Ok(QualifiedAddress { binary, position: Position::new(hex(value)?) })
}
