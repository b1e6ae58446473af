//! Hashes of blocks and functions, by which a profile finds its code in another build.
//!
//! Stored profiles depend on them: any change here makes every function of an old profile look edited.

use xxhash_rust::xxh3::xxh3_64;

use super::cfg::{Block, BlockHash, BlockId, Exit};
use super::imports::Callee;
use super::loaded::Loaded;
use crate::arch::{Flow, Inst, InstHash, Reference, mix};
use crate::names;

/// All zeros for a block that only jumps.
pub fn of_block(file: &Loaded, insts: &[InstHash], sites: &[Inst]) -> BlockHash {
    let (mut strict, mut hash) = (0, BlockHash::default());
    // The last two instructions that do more than move values.
    let mut last = [0; 2];
    for inst in insts.iter().filter(|inst| inst.strict != 0) {
        strict = mix(strict, inst.strict.into());
        hash.loose = hash.loose.wrapping_add(inst.operation);
        hash.anchor = hash.anchor.wrapping_add(inst.constant);
        if inst.operation != 0 {
            last = [last[1], inst.strict];
        }
    }
    hash.strict = (strict >> 48) as u16;
    if sites.last().is_some_and(|site| site.flow.is_branch()) {
        hash.test = (mix(last[0].into(), last[1].into()) >> 48) as u16;
    }
    hash.anchor = sites.iter().fold(hash.anchor, |sum, site| sum.wrapping_add(anchor(file, site)));
    hash
}

fn anchor(file: &Loaded, site: &Inst) -> u16 {
    match (site.flow, site.reference) {
        (Flow::Call | Flow::IndirectCall, _) => match file.callee(site) {
            Callee::Known(address) => names::anchor(file.name_at(address)),
            Callee::Import(import) => names::anchor(import.name),
            Callee::Unknown => 0,
        },
        (Flow::Next, Reference::Address) => of_string(file.elf.bytes_from(site.target).unwrap_or_default()),
        _ => 0,
    }
}

/// Of the text that `bytes` start with; 0 if they are other data. Strings are all that a stripped binary has to
/// recognise a place by.
fn of_string(bytes: &[u8]) -> u16 {
    const TELLING: usize = 32;
    let length = bytes.iter().take(TELLING).take_while(|byte| matches!(byte, b' '..=b'~' | b'\n' | b'\t')).count();
    let is_text = length >= 4 && (length == TELLING || bytes.get(length) == Some(&0));
    if is_text { xxh3_64(&bytes[..length]) as u16 } else { 0 }
}

/// Never 0. Names play no part, so stripping a binary changes nothing.
pub fn of_function(blocks: &[Block]) -> u64 {
    let number = |id: Option<BlockId>| id.map_or(u32::MAX.into(), |id| id.index() as u64);
    let add = |hash, block: &Block| {
        let taken = if let Exit::Table(table) = block.exit { table.index() as u64 } else { number(block.taken()) };
        mix(mix(hash, block.hash.bits() >> 16), taken << 32 | number(block.next))
    };
    blocks.iter().fold(1, add).max(1)
}
