//! What kind of counts a file of fdata holds.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::fields::{field, is_memory, last_field, name_length};
use crate::bolt::model::{Collection, FdataProfile};
use crate::bolt::sampling::is_unbalanced;
use crate::profile::add;
use crate::profile::text::{self, decimal, hex};

/// A profile with no symbols yet; `None` if the file has no counts.
pub fn header(bytes: &[u8]) -> Option<FdataProfile> {
    let mut header = FdataProfile::default();
    let mut lines = text::lines(bytes).map(|(_, line)| line.trim_ascii_start()).peekable();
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
    if header.collection == Collection::Counters && (header.translated || are_sampled(lines, bytes.len())) {
        header.collection = Collection::BranchStacks;
    }
    Some(header)
}

/// What arrives at each offset of a symbol from within it, and what leaves from each.
#[derive(Default)]
struct SymbolFlow {
    arriving: BTreeMap<u64, u64>,
    leaving: BTreeMap<u64, u64>,
}

/// Of a large file only some symbols are looked into. They are chosen by the length of their names, which is quick
/// and does not depend on the order of the lines.
fn are_sampled<'a>(lines: impl Iterator<Item = &'a [u8]>, size: usize) -> bool {
    let (stride, mut symbols) = ((size >> 20).clamp(1, 16), FxHashMap::<_, SymbolFlow>::default());
    for mut line in lines.filter(|line| line.first().is_some_and(u8::is_ascii_digit) && !is_memory(line)) {
        let count = last_field(&mut line);
        if last_field(&mut line) != b"0" {
            return true;
        }
        let source = name(&mut line);
        if source.len().is_multiple_of(stride)
            && let (Ok(from), target, Ok(to)) = (hex(field(&mut line)), name(&mut line), hex(line))
            && let Ok(count) = decimal(count)
        {
            let flow = symbols.entry(source).or_default();
            add(flow.leaving.entry(from).or_default(), count);
            if target == source && to > 0 {
                add(flow.arriving.entry(to).or_default(), count);
            }
        }
    }
    is_unbalanced(symbols.values().flat_map(SymbolFlow::blocks))
}

/// Takes a kind and a name off the line.
fn name<'a>(line: &mut &'a [u8]) -> &'a [u8] {
    field(line);
    let (name, rest) = line.split_at(name_length(line));
    *line = rest.trim_ascii_start();
    name
}

impl SymbolFlow {
    /// What enters each block, and what its first call or branch passes on.
    fn blocks(&self) -> impl Iterator<Item = (u64, u64)> {
        let ends = self.arriving.keys().skip(1).copied().chain([u64::MAX]);
        let blocks = self.arriving.iter().zip(ends);
        blocks.filter_map(|((&start, &entered), end)| Some((entered, *self.leaving.range(start..end).next()?.1)))
    }
}
