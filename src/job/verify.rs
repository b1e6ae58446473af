//! The job of proving an optimized file against its original.

use std::mem::discriminant;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use object::elf as abi;

use super::binary::Binary;
use crate::elf::MappedFile;
use crate::elf::debug_sections::read_unloaded;
use crate::package::{FileChange, Tree, TreeKind};
use crate::run::Monitor;
use crate::verify::{Report, verify_files};

/// Proves that an optimized binary behaves like its original. [`Optimize`](crate::Optimize) does this by itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verify {
    /// The original: a binary, or a tree of them.
    pub before: PathBuf,
    /// What was made of it, stripped or not.
    pub after: PathBuf,
}

impl Verify {
    /// A job for these two files.
    pub fn new(before: impl Into<PathBuf>, after: impl Into<PathBuf>) -> Self {
        Self { before: before.into(), after: after.into() }
    }

    /// If the files differ in behaviour, the error holds a [`Failure`](crate::verify::Failure).
    pub fn run(&self, monitor: &Monitor) -> Result<Report> {
        let unproven = || format!("{} is not proven against {}", self.after.display(), self.before.display());
        if TreeKind::of(&self.before).is_some() {
            let (before, after) = (Tree::open(&self.before, monitor)?, Tree::open(&self.after, monitor));
            monitor.step("verifying");
            return after.and_then(|after| verify_trees(&before, &after)).with_context(unproven);
        }
        monitor.step("verifying");
        let (before, after) = (Binary::open(&self.before)?, Binary::open(&self.after)?);
        before.elf().and(after.elf())?;
        verify_files(&before.file, &after.file).with_context(unproven)
    }
}

/// Each file is the same, or proven. The report has the sums.
fn verify_trees(before: &Tree, after: &Tree) -> Result<Report> {
    ensure!(discriminant(&before.kind) == discriminant(&after.kind), "it is {}, not {}", after.kind, before.kind);
    let (mut sum, mut changed) = (Report::default(), Vec::new());
    for binary in before.changed_binaries(after)? {
        let (old, new) = (MappedFile::open(&before.path_of(binary))?, MappedFile::open(&after.path_of(binary))?);
        if !(is_debug_file(&old) && is_debug_file(&new)) {
            add(&mut sum, verify_files(&old, &new).with_context(|| before.label(binary))?);
        }
        changed.push((binary, new));
    }
    let changes: Vec<_> =
        changed.iter().map(|(binary, content)| FileChange { names: &binary.names, content }).collect();
    before.ensure_lists_follow(after, &changes).map(|()| sum)
}

/// It describes code that it does not hold.
fn is_debug_file(data: &[u8]) -> bool {
    read_unloaded(data).is_ok_and(|(_, sections)| {
        let mut code = sections.iter().filter(|section| section.flags.0 & abi::SHF_EXECINSTR.0 != 0).peekable();
        code.peek().is_some() && code.all(|section| section.kind == abi::SHT_NOBITS)
    })
}

fn add(sum: &mut Report, own: Report) {
    sum.functions += own.functions;
    sum.instructions += own.instructions;
    sum.inlined_bytes += own.inlined_bytes;
    sum.guards += own.guards;
    sum.jumps += own.jumps;
    sum.operands += own.operands;
    sum.table_entries += own.table_entries;
    sum.pointers += own.pointers;
    sum.addresses_moved += own.addresses_moved;
    sum.unwind_rows += own.unwind_rows;
    sum.landing_pads += own.landing_pads;
    sum.bytes_compared += own.bytes_compared;
}
