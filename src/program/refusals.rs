//! What keeps a whole file from being rewritten.

use anyhow::{Result, bail, ensure};
use object::elf as abi;

use super::loaded::Loaded;
use super::pin::Pin;
use crate::elf::Elf;
use crate::map;

impl Loaded<'_> {
    /// Refuses files that no rewrite would leave intact.
    pub fn ensure_rewritable(&self) -> Result<()> {
        let elf = self.elf;
        let has = |name| elf.section(name).is_some();
        ensure!(
            !has(map::SECTION) && elf.new_code().is_none(),
            "already rewritten by relayout; start from the original binary"
        );
        ensure!(!self.code.sections.is_empty(), "it holds no code; is it a separate debug file?");
        ensure!(!elf.has_unknown_relocations(), "it has dynamic relocations in an unsupported format");
        if let trailing @ 1.. = elf.trailing_bytes() {
            bail!("{trailing} unexplained bytes follow the ELF data; optimize before appending a payload or signature");
        }
        ensure!(
            !exports(elf, &["_rtld_global", "_dl_debug_state", "__dls2b"]),
            "the dynamic loader cannot be rewritten"
        );
        let self_checks = [
            "BORINGSSL_bcm_text_start",
            "BORINGSSL_bcm_text_hash",
            "BORINGSSL_integrity_test",
            "FIPS_signature",
            "FIPS_text_start",
        ];
        let is_fips_provider = exports(elf, &["OSSL_provider_init"]) && has_text(elf, b"module-mac");
        let named_check = self.code.names.iter().any(|name| self_checks.contains(&name.text.as_ref()));
        ensure!(
            !named_check && !is_fips_provider && !has(".note.fdo.integrity") && !exports(elf, &self_checks),
            "it checks a hash of its own code (FIPS), which any rewrite would break"
        );
        Ok(())
    }

    /// A reason that holds for every function of the file.
    pub fn pin_for_all(&self) -> Option<Pin> {
        let has = |name| self.elf.section(name).is_some();
        if !self.elf.needs_libraries() && has_text(self.elf, b"\0GMON_OUT_PREFIX\0") {
            // The C library's profiling code is linked in, perhaps with no symbol to show who calls it.
            Some(Pin::Profiled)
        } else {
            has(".llvm_stackmaps").then_some(Pin::FrameTables)
        }
    }
}

fn has_text(elf: &Elf, text: &[u8]) -> bool {
    elf.section(".rodata").is_some_and(|data| memchr::memmem::find(data.data, text).is_some())
}

fn exports(elf: &Elf, names: &[&str]) -> bool {
    let table = elf.symbols(abi::SHT_DYNSYM);
    let mut defined = table.iter().filter(|symbol| symbol.section_index().is_some());
    defined.any(|symbol| names.iter().any(|name| name.as_bytes() == table.name(&symbol)))
}
