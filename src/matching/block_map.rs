//! Clang's `.llvm_bb_addr_map`, which gives the address and hash of each of the compiler's blocks.
//!
//! Propeller names blocks by the compiler's ids, and its hashes are of the compiler's instructions, so neither can be
//! had from the machine code.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use gimli::Reader;
use oxc_index::IndexVec;

use crate::address::{Bytes, OldAddr, RangeMap, bytes};
use crate::elf::Elf;
use crate::profile::ByBlock;
use crate::profile::wire::in_plain_words;
use crate::program::{BlockId, Cfg};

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

pub struct CompilerBlock {
    /// A clone repeats its base's id.
    pub id: u32,
    pub code: Range<OldAddr>,
    pub hash: Option<u64>,
    pub can_fall_through: bool,
}

/// Each function's entry address and blocks, the entry first.
pub type BlockMap = RangeMap<(OldAddr, ByBlock<CompilerBlock>)>;

/// A function in the compiler's blocks.
///
/// They are not ours: it ends one after a call that may throw, and not between a `jcc` and a `jmp`. So its graph is
/// derived from ours, and counts pass along the edges that both have.
pub struct CompilerGraph<'a> {
    pub blocks: &'a ByBlock<CompilerBlock>,
    pub edges: Vec<CompilerEdge>,
}

pub struct CompilerEdge {
    pub from: BlockId,
    pub to: BlockId,
    /// The same edge in our graph, unless it lies within one of our blocks.
    pub own: Option<(BlockId, BlockId)>,
}

impl<'a> CompilerGraph<'a> {
    pub fn new(map: &'a BlockMap, cfg: &Cfg) -> Option<Self> {
        let (_, blocks) = map.starting_at(cfg.entry()).last()?;
        let starts: RangeMap<_> = blocks.iter_enumerated().map(|(id, block)| (block.code.start, id)).collect();
        // An empty block shares its address with the next, and comes first.
        let at = |own: BlockId| starts.starting_at(cfg.block(own).address).first().map(|&(_, id)| id);
        let mut edges = Vec::new();
        for (from, CompilerBlock { code, can_fall_through, .. }) in blocks.iter_enumerated() {
            let ends = cfg.block_containing(code.start).zip(cfg.block_containing(code.end.saturating_sub(1)));
            let own = ends.filter(|_| !code.is_empty()).map_or(0..0, |(first, last)| first.index()..last.index() + 1);
            let own = own.map(BlockId::new);
            let ends_inside = own.clone().next_back().is_none_or(|last| code.end < cfg.block(last).end());
            if ends_inside && *can_fall_through && from + 1 < blocks.len() {
                edges.push(CompilerEdge { from, to: from + 1, own: None });
            }
            for source in own.filter(|&own| cfg.block(own).end() <= code.end) {
                let edge = |target| Some(CompilerEdge { from, to: at(target)?, own: Some((source, target)) });
                edges.extend(cfg.successors(source).filter_map(edge));
            }
        }
        (!blocks.is_empty()).then_some(Self { blocks, edges })
    }

    /// By the compiler's ids.
    pub fn hashes(&self) -> BTreeMap<u32, u64> {
        self.blocks.iter().rev().filter_map(|block| Some((block.id, block.hash?))).collect()
    }
}

pub fn is_present(elf: &Elf) -> bool {
    elf.sections.iter().any(|section| section.kind.0 == SECTION_TYPE)
}

pub fn read(elf: &Elf) -> Result<BlockMap> {
    let mut functions = Vec::new();
    for section in elf.sections.iter().filter(|section| section.kind.0 == SECTION_TYPE) {
        let mut input = bytes(section.data);
        while !input.is_empty() {
            let function = function(&mut input).map_err(in_plain_words);
            functions.push(function.with_context(|| format!("cannot read {}", section.name))?);
        }
    }
    let advice = "build with -fbasic-block-address-map";
    ensure!(!functions.is_empty(), "a Propeller profile needs the block address map; {advice}");
    Ok(RangeMap::new(functions))
}

fn function(input: &mut Bytes) -> Result<(OldAddr, ByBlock<CompilerBlock>)> {
    let version = input.read_u8()?;
    ensure!((2..=5).contains(&version), "version {version} is unknown; 2 to 5 can be read");
    let features = if version < 5 { input.read_u8()?.into() } else { input.read_u16()? };
    ensure!(features < PROFILE_COUNTS << 1, "the features {features:#x} are unknown");
    let (mut entry, mut blocks, mut block_count) = (None, IndexVec::new(), 0u64);
    for _ in 0..if features & SEVERAL_RANGES != 0 { input.read_uleb128()? } else { 1 } {
        let (mut end, count) = (OldAddr::new(input.read_u64()?), input.read_uleb128()?);
        entry.get_or_insert(end);
        block_count = block_count.saturating_add(count);
        for _ in 0..if features & NO_BLOCKS != 0 { 0 } else { count } {
            let block = block(input, features, end)?;
            end = block.code.end;
            blocks.push(block);
        }
    }
    skip_profile(input, features, block_count)?;
    Ok((entry.unwrap_or_default(), blocks))
}

fn block(input: &mut Bytes, features: u16, previous_end: OldAddr) -> Result<CompilerBlock> {
    const CAN_FALL_THROUGH: u64 = 8;
    let id = input.read_uleb128()?.try_into()?;
    let start = previous_end.saturating_add(input.read_uleb128()?);
    let calls = if features & CALL_SITES != 0 { input.read_uleb128()? } else { 0 };
    let end = (0..=calls).try_fold(start, |end, _| input.read_uleb128().map(|length| end.saturating_add(length)))?;
    let can_fall_through = input.read_uleb128()? & CAN_FALL_THROUGH != 0;
    let hash = (features & HASHES != 0).then(|| input.read_u64()).transpose()?;
    Ok(CompilerBlock { id, code: start..end, hash, can_fall_through })
}

/// The compiler's own idea of the counts.
fn skip_profile(input: &mut Bytes, features: u16, blocks: u64) -> Result<()> {
    let skip = |input: &mut Bytes, numbers: u64| (0..numbers).try_for_each(|_| input.read_uleb128().map(drop));
    let has = |feature: u16| u64::from(features & feature != 0);
    skip(input, has(ENTRY_COUNT))?;
    for _ in 0..blocks * has(FREQUENCIES | PROBABILITIES) {
        skip(input, has(FREQUENCIES) * (1 + has(PROFILE_COUNTS)))?;
        if features & PROBABILITIES != 0 {
            let successors = input.read_uleb128()?;
            skip(input, successors.saturating_mul(2 + has(PROFILE_COUNTS)))?;
        }
    }
    Ok(())
}
