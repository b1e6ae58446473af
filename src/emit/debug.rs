//! Debug information for the new code.

use anyhow::Result;

use crate::elf::Output;
use crate::elf::address_map::AddressMap;
use crate::program::Program;

/// Drops the indexes that would be stale.
pub fn update<'a>(program: &Program<'a>, _map: &AddressMap, output: &mut Output<'a>) -> Result<()> {
    for (index, section) in program.elf.sections.iter().enumerate() {
        if section.name == ".llvm_bb_addr_map" {
            output.remove_section(index);
        }
    }
    Ok(())
}
