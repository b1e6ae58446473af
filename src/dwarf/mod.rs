//! Debug information for the new code.
//!
//! Both copies of a function run, so both are described, in the unit that described the original:
//!
//! ```text
//! .debug_info    | unit: root, old entries, entries of the copies | next unit, shifted ...
//! .debug_line    | header, old sequences, sequences of the copies | next table, shifted ...
//! lists          | all old lists                                  | lists of the copies
//! ```
//!
//! Staying in the unit keeps file-scope names, types, macros and the meaning of each copied attribute. Appending
//! keeps every reference within the unit, so that only offsets from one unit to another have to follow. Nothing is
//! converted: old bytes stay borrowed from the input, and a unit that cannot be read stays as it is.

mod changes;
mod copies;
mod functions;
mod indexes;
mod lines;
mod lists;
mod package;
mod rules;
mod sections;
mod separate;
mod splice;
mod split;
mod survey;
mod unit;
mod units;
mod writer;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::elf::Output;
use crate::map::AddressMap;
use crate::program::Program;
use copies::Copies;
pub use rules::InlineRules;
use sections::{Edit, Source};

/// Sections that are keyed by old addresses, or lead to a file that is, and that cannot be brought up to date.
const STALE: [&str; 3] = [".llvm_bb_addr_map", ".gnu_debuglink", ".gnu_debugdata"];

/// A file of debug information that belongs with the output.
pub struct Companion {
    pub path: PathBuf,
    /// The input's file that it is made from.
    pub source: PathBuf,
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Written {
    /// What a debugger will not know about the new code, and why.
    pub warnings: Vec<String>,
    pub companions: Vec<Companion>,
}

/// Where the input is, and where the output is going to be.
#[derive(Clone, Copy)]
pub struct Paths<'a> {
    pub input: &'a Path,
    pub output: &'a Path,
    /// Whether the input has only just been linked, so that a package beside it is of an earlier build.
    pub is_just_linked: bool,
}

/// Drops what would mislead a debugger about any output.
pub fn update<'a>(program: &Program<'a>, _map: &AddressMap, output: &mut Output<'a>) -> Result<()> {
    for (index, section) in program.elf.sections.iter().enumerate() {
        if STALE.contains(&section.name) {
            output.remove_section(index);
        }
    }
    Ok(())
}

/// Writes an optimized output to `file`, with its debug information brought up to date. The file is empty and
/// can also be read. Faults in the debug information are warnings, not errors.
pub fn write(program: &Program, output: Output, paths: Paths, file: &mut File) -> Result<Written> {
    let (elf, mut written) = (program.elf, Written::default());
    if elf.section(".gnu_debugdata").is_some() {
        written.warnings.push("dropped .gnu_debugdata, whose symbols name only the old code".into());
    }
    if !output.is_code_in_step() {
        let warning =
            "the file gets no hole for this much zero-filled data, so Abseil and pprof will misname the new code";
        written.warnings.push(warning.into());
    }
    if !Source::is_in(&elf.sections) {
        match separate::find(elf, paths.input) {
            Some(found) => separate::write(program, output, &found, paths, file, &mut written)?,
            None => {
                let missing = separate::linked_name(elf).map(|name| name.display());
                written.warnings.extend(
                    missing.map(|name| format!("cannot find the debug file {name}, which will not fit the output")),
                );
                output.write(file)?;
            }
        }
        return Ok(written);
    }
    let source = Source::new(&elf.sections);
    let (map, mut output) = (output.address_map()?, output);
    if !map.parts.is_empty() {
        output.name_new_code_text();
    }
    for edit in source.update(&Copies::new(program, &map), paths, &mut written) {
        match edit {
            Edit::Replace(index, pieces) => output.replace_section(index, elf.sections[index], pieces),
            Edit::Remove(index) => output.remove_section(index),
            Edit::Add(header, pieces) => _ = output.add_section(header, pieces),
        }
    }
    output.write(file)?;
    Ok(written)
}
