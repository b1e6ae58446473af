//! Clang's `.llvm_bb_addr_map`, which gives the address and hash of each of the compiler's blocks.
//!
//! Propeller names blocks by the compiler's ids, and its hashes are of the compiler's instructions, so neither can be
//! had from the machine code.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use crate::elf::Elf;
use crate::profile::cursor::Cursor;

const SECTION_TYPE: u32 = 0x6fff_4c0a;

// What a function's record holds.
const ENTRY_COUNT: u16 = 1 << 0;
const FREQUENCIES: u16 = 1 << 1;
const PROBABILITIES: u16 = 1 << 2;
const SEVERAL_RANGES: u16 = 1 << 3;
const NO_BLOCKS: u16 = 1 << 4;
const CALL_SITES: u16 = 1 << 5;
const HASHES: u16 = 1 << 6;
const PROFILE_COUNTS: u16 = 1 << 7;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CompilerBlock {
    /// A clone repeats its base's id.
    pub id: u32,
    pub code: Range<u64>,
    pub hash: Option<u64>,
    pub can_fall_through: bool,
}

pub fn is_present(elf: &Elf) -> bool {
    elf.sections.iter().any(|section| section.kind.0 == SECTION_TYPE)
}

/// Each function's entry address and blocks, the entry first; by address.
pub fn read(elf: &Elf) -> Result<Vec<(u64, Vec<CompilerBlock>)>> {
    let mut functions = Vec::new();
    for section in elf.sections.iter().filter(|section| section.kind.0 == SECTION_TYPE) {
        let mut input = Cursor(section.data);
        while !input.is_empty() {
            functions.push(function(&mut input).with_context(|| format!("cannot read {}", section.name))?);
        }
    }
    ensure!(
        !functions.is_empty(),
        "a Propeller profile needs the block address map; build with -fbasic-block-address-map"
    );
    functions.sort_by_key(|&(address, _)| address);
    Ok(functions)
}

fn function(input: &mut Cursor) -> Result<(u64, Vec<CompilerBlock>)> {
    let version = input.u8()?;
    ensure!((2..=5).contains(&version), "version {version} is unknown; 2 to 5 can be read");
    let features = if version < 5 { input.u8()?.into() } else { input.u16()? };
    ensure!(features < PROFILE_COUNTS << 1, "the features {features:#x} are unknown");
    let (mut entry, mut blocks, mut block_count) = (None, Vec::new(), 0u64);
    for _ in 0..if features & SEVERAL_RANGES != 0 { input.varint()? } else { 1 } {
        let (mut end, count) = (input.u64()?, input.varint()?);
        entry.get_or_insert(end);
        block_count = block_count.saturating_add(count);
        for _ in 0..if features & NO_BLOCKS != 0 { 0 } else { count } {
            let block = block(input, features, end)?;
            end = block.code.end;
            blocks.push(block);
        }
    }
    skip_profile(input, features, block_count)?;
    Ok((entry.unwrap_or(0), blocks))
}

fn block(input: &mut Cursor, features: u16, previous_end: u64) -> Result<CompilerBlock> {
    const CAN_FALL_THROUGH: u64 = 8;
    let id = input.varint()?.try_into()?;
    let start = previous_end.saturating_add(input.varint()?);
    let calls = if features & CALL_SITES != 0 { input.varint()? } else { 0 };
    let end = (0..=calls).try_fold(start, |end, _| input.varint().map(|length| end.saturating_add(length)))?;
    let can_fall_through = input.varint()? & CAN_FALL_THROUGH != 0;
    let hash = (features & HASHES != 0).then(|| input.u64()).transpose()?;
    Ok(CompilerBlock { id, code: start..end, hash, can_fall_through })
}

/// The compiler's own idea of the counts.
fn skip_profile(input: &mut Cursor, features: u16, blocks: u64) -> Result<()> {
    let skip = |input: &mut Cursor, numbers: u64| (0..numbers).try_for_each(|_| input.varint().map(drop));
    let has = |feature: u16| u64::from(features & feature != 0);
    skip(input, has(ENTRY_COUNT))?;
    for _ in 0..blocks * has(FREQUENCIES | PROBABILITIES) {
        skip(input, has(FREQUENCIES) * (1 + has(PROFILE_COUNTS)))?;
        if features & PROBABILITIES != 0 {
            let successors = input.varint()?;
            skip(input, successors.saturating_mul(2 + has(PROFILE_COUNTS)))?;
        }
    }
    Ok(())
}
