//! Hashes of blocks and functions, by which a profile finds its code in another build.

use xxhash_rust::xxh3::xxh3_64;

use super::{Block, Callee, Program};
use crate::arch::{Flow, Inst, InstHash};
use crate::profile::BlockHash;

fn mix(hash: u64, value: u64) -> u64 {
    (hash.rotate_left(23) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub fn of_block(program: &Program, insts: &[InstHash], sites: &[Inst]) -> BlockHash {
    let (mut strict, mut loose, mut anchor) = (0, 0u16, 0u16);
    for inst in insts.iter().filter(|inst| inst.strict != 0) {
        strict = mix(strict, inst.strict.into());
        loose = loose.wrapping_add(inst.operation);
        anchor = anchor.wrapping_add(inst.constant);
    }
    for call in sites.iter().filter(|site| matches!(site.flow, Flow::Call | Flow::IndirectCall)) {
        let name = match program.callee(call) {
            Callee::Known(address) => program.name_at(address),
            Callee::Import(import) => import.name,
            Callee::Unknown => &[],
        };
        if !name.is_empty() {
            anchor = anchor.wrapping_add(xxh3_64(name) as u16);
        }
    }
    BlockHash { strict: (strict >> 32) as u32, loose, anchor }
}

/// Never 0. Names play no part, so stripping a binary changes nothing.
pub fn of_function(blocks: &[Block]) -> u64 {
    blocks
        .iter()
        .fold(1, |hash, block| {
            mix(mix(hash, block.hash.strict.into()), u64::from(block.taken) << 32 | u64::from(block.next))
        })
        .max(1)
}
