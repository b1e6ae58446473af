//! Which of the loader's own tables the program refers to.

use std::ops::Range;

use super::Program;

impl Program<'_> {
    /// Whether the program itself, rather than the loader, may read this table of the linker's. A static
    /// program hands `.eh_frame` to its unwinder by an address inside it.
    pub fn reads_linker_table(&self, table: Range<u64>) -> bool {
        self.elf.dynamic_value(object::elf::DT_NEEDED).is_none()
            || self.references.address_formed.binary_search(&table.start).is_ok()
            || self
                .relocations
                .iter()
                .any(|relocation| table.contains(&relocation.addend) || table.contains(&relocation.place))
    }
}
