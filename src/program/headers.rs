//! Which of the loader's own tables and notes the program refers to.

use std::ops::Range;

use super::Program;

impl Program<'_> {
    /// Whether code, data or a dynamic symbol may name one of these addresses.
    pub fn names_any(&self, addresses: Range<u64>) -> bool {
        self.references.named.contains_any(addresses)
    }

    /// The addresses in which sections may have to give way to more program headers.
    pub(super) fn first_page(&self) -> Range<u64> {
        let start = self.elf.image().start;
        start..start + 4096
    }
}
