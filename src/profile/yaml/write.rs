//! Writing BOLT's YAML.

use std::io::Write;

use anyhow::Result;

use crate::profile::{BoltFunction, BoltProfile, Collection, Profile};

/// Whether the parts fit in one file, which has one header and one build of each function.
pub fn can_hold(parts: &[BoltProfile]) -> bool {
    parts.len() <= 1 && parts.iter().all(|part| part.functions.is_sorted_by(|a, b| a.name < b.name))
}

pub fn write(profile: &Profile, out: &mut impl Write) -> Result<()> {
    let empty = BoltProfile { xxh3: true, ..BoltProfile::default() };
    let part = profile.bolt.first().unwrap_or(&empty);
    writeln!(out, "---\nheader:\n  profile-version: 1\n  binary-name: ''\n  binary-build-id: '<unknown>'")?;
    writeln!(out, "  profile-flags: [ {} ]", if part.collection == Collection::Samples { "sample" } else { "lbr" })?;
    writeln!(out, "  profile-origin: relayout")?;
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

fn write_function(id: u32, function: &BoltFunction, out: &mut impl Write) -> Result<()> {
    writeln!(out, "  - name: {}\n    fid: {id}\n    hash: {:#X}", quoted(&function.name), function.hash)?;
    writeln!(out, "    exec: {}", function.entries)?;
    optional(out, "    extern: ", function.external_entries, "\n")?;
    writeln!(out, "    nblocks: {}", function.block_count)?;
    if !function.blocks.is_empty() {
        writeln!(out, "    blocks:")?;
    }
    let (mut calls, mut edges) = (&function.calls[..], &function.edges[..]);
    for block in &function.blocks {
        writeln!(out, "      - bid: {}\n        insns: {}", block.id, block.instructions)?;
        writeln!(out, "        hash: {:#X}", block.hash)?;
        optional(out, "        exec: ", block.entries, "\n")?;
        optional(out, "        events: ", block.samples, "\n")?;
        write_list(
            out,
            "calls",
            &mut calls,
            |call| call.block <= block.id,
            |out, call| {
                // The id of an unknown function wraps to BOLT's 0.
                write!(out, "off: {:#X}, fid: {}", call.offset, call.callee.wrapping_add(1))?;
                optional(out, ", disc: ", call.entry.into(), "")?;
                write!(out, ", cnt: {}", call.count)?;
                optional(out, ", mis: ", call.mispredicted, "")
            },
        )?;
        write_list(
            out,
            "succ",
            &mut edges,
            |edge| edge.from <= block.id,
            |out, edge| {
                write!(out, "bid: {}, cnt: {}", edge.to, edge.count)?;
                optional(out, ", mis: ", edge.mispredicted, "")
            },
        )?;
    }
    Ok(())
}

/// Writes, and takes off the list, the leading items that belong to the block.
fn write_list<W: Write, T>(
    out: &mut W,
    key: &str,
    items: &mut &[T],
    belongs: impl Fn(&T) -> bool,
    write_item: impl Fn(&mut W, &T) -> Result<()>,
) -> Result<()> {
    let own;
    (own, *items) = items.split_at(items.iter().take_while(|item| belongs(item)).count());
    for (index, item) in own.iter().enumerate() {
        match index {
            0 => write!(out, "        {key}: [ {{ ")?,
            _ => write!(out, " }}, {{ ")?,
        }
        write_item(out, item)?;
    }
    if !own.is_empty() {
        writeln!(out, " }} ]")?;
    }
    Ok(())
}

fn optional(out: &mut impl Write, before: &str, value: u64, after: &str) -> Result<()> {
    if value != 0 {
        write!(out, "{before}{value}{after}")?;
    }
    Ok(())
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''").replace('\n', " "))
}
