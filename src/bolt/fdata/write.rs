//! Writing BOLT's fdata.

use std::io::Write;

use anyhow::Result;

use crate::bolt::model::{BoltCounts, Collection, FdataProfile};
use crate::profile::{Accuracy, ByRecord, Profile, RecordId, Sum, scaled};

/// Whether the parts fit in one file, which holds either branches or samples.
pub fn can_hold(parts: &[FdataProfile]) -> bool {
    let samples = parts.iter().filter(|part| part.collection == Collection::Samples).count();
    samples == 0 || samples == parts.len()
}

pub fn write(profile: &Profile<BoltCounts>, out: &mut impl Write) -> Result<()> {
    let part = if let [part] = &profile.extension.fdata[..] { part } else { &join(profile) };
    // llvm-bolt and merge-fdata want the two headers in opposite orders, and samples mean the same without this one.
    if part.collection == Collection::Samples {
        let events: String = part.events.iter().flat_map(|event| [" ", event]).collect();
        writeln!(out, "no_lbr{events}")?;
    } else if part.translated {
        writeln!(out, "boltedcollection")?;
    }
    let names: ByRecord<String> = part.symbols.iter().map(|symbol| spelled(&symbol.name)).collect();
    let mut line = |kinds: [&[u8]; 2], locations: &[(RecordId, u64)], counts: &[u64]| {
        for &(symbol, offset) in locations {
            out.write_all(kinds[usize::from(!names[symbol].is_empty())])?;
            out.write_all(names[symbol].as_bytes())?;
            write!(out, " {offset:x} ")?;
        }
        for (index, &count) in counts.iter().enumerate() {
            // BOLT reads counts as signed.
            out.write_all(itoa::Buffer::new().format(count.min(i64::MAX as u64)).as_bytes())?;
            out.write_all(if index + 1 == counts.len() { b"\n" } else { b" " })?;
        }
        std::io::Result::Ok(())
    };
    for (from, symbol) in part.symbols.iter_enumerated() {
        for branch in &symbol.branches {
            line(CODE, &[(from, branch.from), (branch.symbol, branch.to)], &[branch.mispredicted, branch.count])?;
        }
        symbol.samples.iter().try_for_each(|(&at, &count)| line(CODE, &[(from, at)], &[count]))?;
    }
    // BOLT stops reading at a branch that follows a memory line.
    for (from, symbol) in part.symbols.iter_enumerated() {
        for load in &symbol.loads {
            line(MEMORY, &[(from, load.at), (load.symbol, load.offset)], &[load.count])?;
        }
    }
    Ok(())
}

/// How a location starts, without and with a symbol.
const CODE: [&[u8]; 2] = [b"0 [unknown]", b"1 "];
const MEMORY: [&[u8]; 2] = [b"3 [unknown]", b"4 "];

fn spelled(name: &str) -> String {
    if memchr::memchr3(b' ', b'\\', b'\n', name.as_bytes()).is_none() {
        return name.to_owned();
    }
    name.replace('\\', "\\\\").replace([' ', '\n'], "\\ ")
}

/// One part with the counts of all, exact and sampled ones brought to one scale.
fn join(profile: &Profile<BoltCounts>) -> FdataProfile {
    let mut parts = profile.extension.fdata.clone();
    let total = |accuracy| {
        let parts = parts.iter().filter(|part| part.collection.accuracy() == accuracy);
        parts.flat_map(|part| &part.symbols).flat_map(|symbol| &symbol.branches).map(|b| b.count as f64).sum()
    };
    let (exact, sampled) = profile.balance(total(Accuracy::Exact), total(Accuracy::Sampled));
    let mut sum = FdataProfile::default();
    for part in &mut parts {
        let factor = if part.collection == Collection::Counters { exact } else { sampled };
        part.each_count(&mut |count| *count = scaled(*count, factor));
        (sum.collection, sum.translated) = (sum.collection.max(part.collection), sum.translated || part.translated);
        sum.absorb(part);
    }
    sum.tidy();
    sum
}
