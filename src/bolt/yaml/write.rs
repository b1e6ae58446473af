//! Writing BOLT's YAML.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::iter::from_fn;

use anyhow::Result;

use crate::bolt::model::{Collection, YamlFunction, YamlProfile};

pub const SAMPLED_ORIGIN: &str = "relayout from samples";

/// Whether the parts fit in one file, which has one header and one build of each function.
pub fn can_hold(parts: &[YamlProfile]) -> bool {
    parts.len() <= 1 && parts.iter().all(|part| part.functions.raw.is_sorted_by(|a, b| a.name < b.name))
}

pub fn write(parts: &[YamlProfile], out: &mut impl Write) -> Result<()> {
    let empty = YamlProfile { xxh3: true, ..YamlProfile::default() };
    let part = parts.first().unwrap_or(&empty);
    writeln!(out, "---\nheader:\n  profile-version: 1\n  binary-name: ''\n  binary-build-id: '<unknown>'")?;
    writeln!(out, "  profile-flags: [ {} ]", if part.collection == Collection::Samples { "sample" } else { "lbr" })?;
    let origin = if part.collection == Collection::Counters { "relayout" } else { SAMPLED_ORIGIN };
    writeln!(out, "  profile-origin: {origin}")?;
    // BOLT refuses a profile of more than one event.
    writeln!(out, "  profile-events: {}", quoted(part.events.first().map_or("", String::as_str)))?;
    writeln!(out, "  dfs-order: {}", part.depth_first)?;
    writeln!(out, "  hash-func: {}", if part.xxh3 { "xxh3" } else { "std-hash" })?;
    writeln!(out, "functions:{}", if part.functions.is_empty() { " []" } else { "" })?;
    for (id, function) in (1..).zip(&part.functions) {
        write_function(id, function, out)?;
    }
    Ok(writeln!(out, "...")?)
}

fn write_function(id: u32, function: &YamlFunction, out: &mut impl Write) -> Result<()> {
    writeln!(out, "  - name: {}\n    fid: {id}\n    hash: {:#X}", quoted(&function.name), function.hash)?;
    writeln!(out, "    exec: {}{}", function.entries, optional("\n    extern: ", function.external_entries))?;
    writeln!(out, "    nblocks: {}", function.block_count)?;
    if !function.blocks.is_empty() {
        writeln!(out, "    blocks:")?;
    }
    let (mut calls, mut edges) = (function.calls.iter().peekable(), function.edges.iter().peekable());
    for block in &function.blocks {
        writeln!(out, "      - bid: {}\n        insns: {}", block.id, block.instructions)?;
        let (entries, samples) =
            (optional("\n        exec: ", block.entries), optional("\n        events: ", block.samples));
        writeln!(out, "        hash: {:#X}{entries}{samples}", block.hash)?;
        write_list(out, "calls", from_fn(|| calls.next_if(|call| call.block <= block.id)), |out, call| {
            let (callee, entry) = (call.callee.map_or(0, |id| id.index() + 1), optional(", disc: ", call.entry.into()));
            let mispredicted = optional(", mis: ", call.mispredicted);
            write!(out, "off: {:#X}, fid: {callee}{entry}, cnt: {}{mispredicted}", call.offset, call.count)
        })?;
        write_list(out, "succ", from_fn(|| edges.next_if(|edge| edge.from <= block.id)), |out, edge| {
            write!(out, "bid: {}, cnt: {}{}", edge.to, edge.count, optional(", mis: ", edge.mispredicted))
        })?;
    }
    Ok(())
}

/// Writes a list of mappings on one line, unless it is empty.
fn write_list<W: Write, T>(
    out: &mut W,
    key: &str,
    mut items: impl Iterator<Item = T>,
    write_item: impl Fn(&mut W, T) -> io::Result<()>,
) -> io::Result<()> {
    let Some(first) = items.next() else { return Ok(()) };
    write!(out, "        {key}: [ {{ ")?;
    write_item(out, first)?;
    items.try_for_each(|item| write!(out, " }}, {{ ").and_then(|()| write_item(out, item)))?;
    writeln!(out, " }} ]")
}

/// A key with its value, or nothing for 0.
fn optional(key: &str, value: u64) -> impl Display {
    fmt::from_fn(move |out| if value == 0 { Ok(()) } else { write!(out, "{key}{value}") })
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''").replace('\n', " "))
}
