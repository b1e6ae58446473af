//! Writing the result until it passes verification. A function that does not is left alone.

use anyhow::Result;
use object::elf as abi;

use super::Work;
use crate::elf::Section;
use crate::job::binary::Binary;
use crate::map::AddressMap;
use crate::matching::Matching;
use crate::optimize::{Summary, optimize};
use crate::program::Pin;
use crate::verify::{Failure, verify_files};

/// Each round mends all findings that have shown so far, so further ones are rare.
const MOST_ROUNDS: usize = 8;
/// More functions than this are only counted.
const MOST_NAMED: usize = 5;

impl Work<'_, '_> {
    /// Writes the file that the user gets.
    pub(super) fn write(&mut self, mut matching: Matching) -> Result<Summary> {
        for round in 1.. {
            let layout = self.write_unverified(matching)?;
            self.monitor.step("verifying");
            let written = Binary::open(self.draft.path())?;
            self.summary.file_size_after = written.metadata.len();
            let Err(error) = verify_files(&self.binary.file, &written.file) else { return Ok(layout) };
            let map = written.elf().ok().and_then(|elf| AddressMap::read(&elf).ok().flatten()).unwrap_or_default();
            if !error.downcast_ref().is_some_and(|failure| round < MOST_ROUNDS && self.pin_findings(failure, &map)) {
                let binary = self.job.binary.display();
                return Err(
                    error.context(format!("{binary}: nothing was written, since the rewrite failed its verification"))
                );
            }
            // Matching anew, this seldom, is cheaper than keeping a copy every time.
            matching = self.matching()?;
        }
        unreachable!("the last round returns")
    }

    fn write_unverified(&mut self, matching: Matching) -> Result<Summary> {
        self.monitor.step("optimizing");
        let mut optimized = self.binary.blame(optimize(&self.program, matching, &self.settings))?;
        self.binary.file.release();
        if let Some(name) = self.job.marker {
            optimized.output.add_section(Section { name, kind: abi::SHT_PROGBITS, ..Section::default() }, Vec::new());
        }
        let paths = crate::dwarf::Paths {
            input: &self.job.binary,
            output: &self.job.output,
            is_just_linked: self.job.is_just_linked,
        };
        self.debug = self.draft.write(|file| crate::dwarf::write(&self.program, optimized.output, paths, file))?;
        self.binary.file.release();
        Ok(optimized.summary)
    }

    /// Returns whether any function is newly pinned.
    fn pin_findings(&mut self, failure: &Failure, map: &AddressMap) -> bool {
        let mut count = 0;
        for finding in &failure.findings {
            // What a finding in new code names of the original may be a callee.
            let copied = map.parts.iter().find(|part| part.code.contains(&finding.address)).map(|part| part.function);
            let Some(id) = copied.or(finding.original).and_then(|address| self.program.function_containing(address))
            else {
                continue;
            };
            let function = &mut self.program.functions[id.0 as usize];
            if function.pinned.replace(Pin::Unverified) != Some(Pin::Unverified) {
                count += 1;
                let warning =
                    || format!("{} stays, since its copy failed verification: {}", function.label(), finding.flaw);
                self.summary.warnings.extend((count <= MOST_NAMED).then(warning));
            }
        }
        if count > MOST_NAMED {
            self.summary.warnings.push(format!("{} more functions stay for that reason", count - MOST_NAMED));
        }
        count > 0
    }
}
