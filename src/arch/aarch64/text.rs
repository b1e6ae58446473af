//! Instructions as text.

use capstone::arch::arm64::ArchMode;
use capstone::prelude::{BuildsCapstone, Capstone};

pub fn disassembler() -> Capstone {
    Capstone::new().arm64().mode(ArchMode::Arm).detail(cfg!(test)).build().expect("capstone is built for AArch64")
}

pub fn of(word: u32, address: u64) -> String {
    thread_local!(static DISASSEMBLER: Capstone = disassembler());
    let text = DISASSEMBLER.with(|disassembler| {
        let found = disassembler.disasm_count(&word.to_le_bytes(), address, 1).ok()?;
        Some(format!("{} {}", found.first()?.mnemonic()?, found.first()?.op_str()?).trim_end().to_owned())
    });
    text.unwrap_or_else(|| format!(".inst {word:#010x}"))
}
