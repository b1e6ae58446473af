//! The phase as a job sees it: it edits an output, and then makes the debug file that belongs to the written bytes.
//! Faults in the debug information are warnings, not errors.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::copies::Copies;
use super::files::{Companion, Paths};
use super::rewrite::rewrite;
use super::sections::{SectionEdit, has_dwarf};
use super::{frames, separate};
use crate::address::{FileOffset, New};
use crate::elf::debug_sections::read_unloaded;
use crate::elf::{Elf, FoundFile, Output, Section};
use crate::map::AddressMap;
use crate::program::Program;

/// Sections that are keyed by old addresses, or lead to a file that is, and that cannot be brought up to date.
const STALE: [&str; 3] = [".llvm_bb_addr_map", separate::LINK, ".gnu_debugdata"];

#[derive(Default)]
pub struct DebugOutput {
    /// What a debugger will not know about the new code, and why.
    pub warnings: Vec<String>,
    pub companions: Vec<Companion>,
    /// The input's separate debug file, and the path of its successor, until that has been made.
    separate: Option<(FoundFile, PathBuf)>,
}

/// Bytes that complete the debug link of a written output.
pub struct LinkChecksum {
    pub offset: FileOffset,
    pub bytes: [u8; 4],
}

/// Drops what would mislead a debugger about an optimized output.
pub fn drop_stale_sections(elf: &Elf, output: &mut Output) {
    for (index, _) in elf.sections.iter().enumerate().filter(|(_, section)| STALE.contains(&section.name)) {
        output.remove_section(index);
    }
}

/// Brings the debug information of an optimized output up to date.
pub fn update<'a>(
    program: &Program<'a>,
    map: &AddressMap,
    paths: Paths,
    output: &mut Output<'a>,
) -> Result<DebugOutput> {
    let (elf, mut debug, mut has_lines) = (program.elf, DebugOutput::default(), has_dwarf(&program.elf.sections));
    drop_stale_sections(elf, output);
    if elf.section(".gnu_debugdata").is_some() {
        debug.warnings.push("dropped .gnu_debugdata, whose symbols name only the old code".into());
    }
    if !output.is_code_in_step() {
        let warning =
            "the file gets no hole for this much zero-filled data, so Abseil and pprof will misname the new code";
        debug.warnings.push(warning.into());
    }
    if has_lines {
        for edit in debug.rewrite(&elf.sections, program, map, paths) {
            match edit {
                SectionEdit::Replace(index, pieces) => {
                    output.replace_section(index, elf.sections[index].in_output(), pieces)
                }
                SectionEdit::Remove(index) => output.remove_section(index),
                SectionEdit::Add(header, pieces) => _ = output.add_section(header, pieces),
            }
        }
    } else if let Some(old) = separate::find(elf, paths.input, paths.given) {
        has_lines = has_dwarf(&read_unloaded(&old.data)?.1);
        let path = separate::add_link(&old, paths, output);
        debug.separate = Some((old, path));
    } else if let Some((name, _)) = separate::link(elf) {
        debug.warnings.push(format!("cannot find the debug file {}, which will not fit the output", name.display()));
    } else if paths.given.input.is_some() || paths.given.output.is_some() {
        debug.warnings.push(format!("found no debug information for {}", paths.input.display()));
    }
    if has_lines && !map.parts.is_empty() {
        output.name_new_code_text();
    }
    Ok(debug)
}

impl DebugOutput {
    /// Makes the output's separate debug file, if the input has one or a folder is given for it. That repeats the
    /// headers and build id of the `written` output, whose link in turn holds its checksum. So the checksum comes last.
    pub fn make_debug_file(
        &mut self,
        program: &Program,
        map: &AddressMap,
        paths: Paths,
        written: &[u8],
    ) -> Result<Option<LinkChecksum>> {
        if self.separate.is_none() && (paths.given.output.is_none() || !has_dwarf(&program.elf.sections)) {
            return Ok(None);
        }
        let new = Elf::<New>::parse(written)?;
        let filed = paths.given.output.as_deref().and_then(|folder| self.path_in(folder, &new, paths));
        let Some((old, beside)) = self.separate.take() else {
            if let Some(path) = filed {
                self.companions.push(Companion { path, source: paths.input.into(), bytes: separate::extract(&new)? });
            }
            return Ok(None);
        };
        let (path, headers) = (filed.unwrap_or(beside), read_unloaded(&old.data)?.1);
        let stale = (0..headers.len()).filter(|&index| STALE.contains(&headers[index].name)).map(SectionEdit::Remove);
        let edits = stale.chain(self.rewrite(&headers, program, map, paths));
        let bytes = separate::successor(program, map, &new, &old, &headers, edits)?;
        let checksum = LinkChecksum { offset: separate::checksum_offset(&new)?, bytes: separate::checksum(&bytes) };
        self.companions.push(Companion { path, source: old.path, bytes });
        Ok(Some(checksum))
    }

    fn path_in(&mut self, folder: &Path, new: &Elf<New>, paths: Paths) -> Option<PathBuf> {
        let path = new.build_id().and_then(|id| separate::by_build_id(folder, id));
        if path.is_none() {
            let (input, folder) = (paths.input.display(), folder.display());
            self.warnings.push(format!("{input} has no build id, so nothing is written to {folder}"));
        }
        path
    }

    fn rewrite<'a>(
        &mut self,
        headers: &[Section<'a>],
        program: &Program,
        map: &AddressMap,
        paths: Paths,
    ) -> Vec<SectionEdit<'a>> {
        let describe = |error| format!("the debug information describes only the old code: {error:#}");
        let new = rewrite(headers, &Copies::new(program, map), paths)
            .map_err(|error| self.warnings.push(describe(error)))
            .unwrap_or_default();
        self.warnings.extend(new.warnings);
        self.companions.extend(new.companions);
        let frames = frames::update(headers, program, map).map_err(|error| self.warnings.push(describe(error)));
        new.edits.into_iter().chain(frames.unwrap_or_default()).collect()
    }
}
