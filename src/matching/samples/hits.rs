//! The samples of a block, and the time that would explain them.
//!
//! The timer interrupts once the instruction that holds the processor up has retired, so a sample names the one after.
//! After a jump it is the target that has to be waited for. So the second instruction of a block tells how the block is
//! reached: it is hit three times as often behind a taken branch.

use rayon::prelude::*;

use crate::address::OldAddr;
use crate::profile::ByBlock;
use crate::program::{BlockId, Cfg, Program};

/// In average instructions, as found by holding samples against exact counts.
mod time {
    /// What the first instruction of a block shows of the branch before it.
    pub const BRANCH: f32 = 0.25;
    pub const LOAD: f32 = 1.8;
    pub const OTHER: f32 = 0.5;
    /// What the second takes besides, however the block is reached.
    pub const HEAD: f32 = 0.3;
    /// Arriving by a jump or a call.
    pub const JUMP: f32 = 3.5;
    pub const RETURN: f32 = 2.0;
    /// What a block takes besides its instructions, where samples show no finer structure.
    pub const BLOCK: f32 = 0.5;
}

/// Each address with its count.
pub type Samples = [(OldAddr, u64)];

/// Which instruction the samples of a recording name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Skid {
    Next,
    /// Any of the block: precise events have no skid, and some formats keep only blocks.
    Unknown,
}

#[derive(Clone, Copy, Default)]
pub struct Exposure {
    pub hits: f32,
    pub time: f32,
}

#[derive(Clone, Copy, Default)]
pub struct BlockHits {
    /// The second instruction, if it tells anything.
    pub head: Exposure,
    pub rest: Exposure,
}

impl Skid {
    /// With skid, the first instructions of blocks are seldom hit.
    pub fn of(program: &Program, functions: &[(&Cfg, Vec<(OldAddr, u64)>)]) -> Self {
        let lead = |cfg: &Cfg, &(at, count): &(OldAddr, u64)| {
            let start = cfg.block(cfg.block_containing(at)?).address;
            let is_second = || program.inst_at(start).is_some_and(|first| first.end() == at);
            Some(i128::from(count) * if at == start { -2 } else { is_second().into() })
        };
        let leads = functions.par_iter().flat_map_iter(|(cfg, samples)| samples.iter().filter_map(|it| lead(cfg, it)));
        if leads.sum::<i128>() > 0 { Self::Next } else { Self::Unknown }
    }
}

impl BlockHits {
    pub fn all(self) -> f32 {
        self.head.hits + self.rest.hits
    }

    /// What arriving by a jump or call adds to the time of the head.
    pub fn jump_time(self) -> f32 {
        if self.head.time > 0.0 { time::JUMP } else { 0.0 }
    }
}

/// Whether control gets from one block to the other with no jump, and no return from a call.
pub fn runs_on(cfg: &Cfg, from: BlockId, to: BlockId) -> bool {
    let block = cfg.block(from);
    block.next == Some(to)
        && !cfg.sites(from).last().is_some_and(|site| site.flow.is_call() && site.end() == block.end())
}

pub fn by_block(program: &Program, cfg: &Cfg, samples: &Samples, skid: Skid) -> ByBlock<BlockHits> {
    /// Leaves room for sums and squares.
    const MOST_HITS: u64 = 1 << 40;
    let mut heads = cfg.map(|_| None);
    let mut blocks = cfg.map(|id| {
        let (block, mut own) = (cfg.block(id), BlockHits::default());
        if skid == Skid::Unknown {
            own.rest.time = block.instructions as f32 + time::BLOCK;
            return own;
        }
        let returns = cfg.sites(id).iter().filter(|site| site.flow.is_call() && site.end() < block.end());
        own.rest.time = time::RETURN * returns.count() as f32;
        let (mut index, mut address, mut wait) = (0, block.address, time::BRANCH);
        program.isa.find_loads(program.bytes(block.code()), &mut |len, is_load| {
            if index == 1 {
                (own.head.time, heads[id]) = (wait + time::HEAD, Some(address));
            } else {
                own.rest.time += wait;
            }
            (index, address) = (index + 1, address + u64::from(len));
            wait = if is_load { time::LOAD } else { time::OTHER };
        });
        own
    });
    for (id, at, count) in samples.iter().filter_map(|&(at, count)| Some((cfg.block_containing(at)?, at, count))) {
        let BlockHits { head, rest } = &mut blocks[id];
        (if heads[id] == Some(at) { head } else { rest }).hits += count.min(MOST_HITS) as f32;
    }
    blocks
}
