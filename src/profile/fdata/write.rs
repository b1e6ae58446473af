//! Writing BOLT's fdata.

use std::io::Write;

use anyhow::Result;

use crate::profile::sum::{Record, tidy_table};
use crate::profile::{Collection, OffsetProfile, Profile, scaled};

/// Whether the parts fit in one file, which holds either branches or samples.
pub fn can_hold(parts: &[OffsetProfile]) -> bool {
    let samples = parts.iter().filter(|part| part.collection == Collection::Samples).count();
    samples == 0 || samples == parts.len()
}

pub fn write(profile: &Profile, out: &mut impl Write) -> Result<()> {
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
    let mut lines = Lines { names: &names, out };
    for (from, symbol) in (0..).zip(&part.symbols) {
        for branch in &symbol.branches {
            let ends = [(from, branch.from), (branch.symbol, branch.to)];
            lines.write(CODE, &ends, &[branch.mispredicted, branch.count])?;
        }
        symbol.samples.iter().try_for_each(|sample| lines.write(CODE, &[(from, sample.at)], &[sample.count]))?;
    }
    // BOLT stops reading at a branch that follows a memory line.
    for (from, symbol) in (0..).zip(&part.symbols) {
        for load in &symbol.loads {
            lines.write(MEMORY, &[(from, load.at), (load.symbol, load.offset)], &[load.count])?;
        }
    }
    Ok(())
}

/// How a location starts, without and with a symbol.
const CODE: [&[u8]; 2] = [b"0 [unknown]", b"1 "];
const MEMORY: [&[u8]; 2] = [b"3 [unknown]", b"4 "];

struct Lines<'a, W> {
    names: &'a [String],
    out: &'a mut W,
}

impl<W: Write> Lines<'_, W> {
    fn write(&mut self, kinds: [&[u8]; 2], locations: &[(u32, u64)], counts: &[u64]) -> std::io::Result<()> {
        for &(symbol, offset) in locations {
            let name = self.names.get(symbol as usize).map_or("", String::as_str);
            self.out.write_all(kinds[usize::from(!name.is_empty())])?;
            self.out.write_all(name.as_bytes())?;
            write!(self.out, " {offset:x} ")?;
        }
        for (index, &count) in counts.iter().enumerate() {
            // BOLT reads counts as signed.
            self.out.write_all(itoa::Buffer::new().format(count.min(i64::MAX as u64)).as_bytes())?;
            self.out.write_all(if index + 1 == counts.len() { b"\n" } else { b" " })?;
        }
        Ok(())
    }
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
