//! A function or fragment as BOLT sees it: its blocks, its edges and its hashes.

use smallvec::SmallVec;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::address::{OldAddr, RangeMap, located};
use crate::arch::{Flow, Inst};
use crate::matching::code::instructions;
use crate::program::{BlockId, Cfg, Exit, Program, RegionId};

pub struct ViewBlock {
    pub address: OldAddr,
    /// Padding included.
    pub instructions: u32,
    /// BOLT's hash, less the part that needs LLVM's register numbers.
    pub hash: u64,
    loose: u64,
}
located!(ViewBlock, OldAddr, |block| at block.address);

pub struct ViewEdge {
    pub from: u32,
    pub to: u32,
    /// The instruction that branches, or after which the block runs on.
    pub site: OldAddr,
    /// The same edge in our graph, unless it starts in dead padding.
    pub own: Option<(BlockId, BlockId)>,
}

pub struct BoltView {
    pub hash: u64,
    pub blocks: RangeMap<ViewBlock>,
    /// The taken ones by source and target, then those that run on.
    pub edges: Vec<ViewEdge>,
}

/// The loose hash of a block that only jumps or pads.
pub fn blank_hash() -> u16 {
    xxh3_64(b"") as u16
}

impl BoltView {
    pub fn new(program: &Program, cfg: &Cfg, region: RegionId) -> BoltView {
        let (code, insts) = (&program.region(region).code, instructions(program, region));
        let is_local_jump = |inst: &Inst| inst.flow == Flow::Jump && code.contains(&inst.target);
        let targets = cfg.blocks.iter().filter(|block| block.is_target && code.contains(&block.address));
        let mut targets = targets.map(|block| block.address).peekable();
        let is_same_block = |before: &Inst, inst: &Inst| {
            while targets.next_if(|&target| target < inst.address).is_some() {}
            let joins_branch = before.flow.is_branch() && code.contains(&before.target) && is_local_jump(inst);
            (joins_branch || !before.flow.ends_block()) && targets.peek() != Some(&inst.address)
        };
        let blocks: Vec<&[Inst]> = insts.chunk_by(is_same_block).collect();

        let (mut names, mut strict) = (program.isa.llvm_names(program.bytes_of(region)), Xxh3::new());
        let mut view = BoltView { hash: 0, blocks: RangeMap::default(), edges: Vec::new() };
        for block in &blocks {
            let (mut mnemonics, mut instructions) = (SmallVec::<[&str; 32]>::new(), block.len() as u32);
            for (inst, (prefix, names)) in block.iter().zip(names.by_ref()).filter(|(inst, _)| !is_local_jump(inst)) {
                instructions += u32::from(prefix.is_some());
                // BOLT takes an indirect jump for a tail call only after an epilogue.
                let is_tail_call = inst.flow == Flow::IndirectJump
                    && mnemonics.iter().any(|&name| name == "popq" || name == "leave")
                    && cfg.block_containing(inst.address).is_some_and(|id| cfg.block(id).exit == Exit::Indirect);
                let own = match &names.opcode[..] {
                    "JMP64r" if is_tail_call => ("JMP32r", "jmpl*"),
                    "JMP64m" if is_tail_call => ("JMP32m", "jmpl*"),
                    opcode => (opcode, &names.mnemonic[..]),
                };
                let prefix = prefix.map(|names| (&names.opcode[..], &names.mnemonic[..]));
                for (opcode, mnemonic) in prefix.into_iter().chain([own]) {
                    strict.update(opcode.as_bytes());
                    mnemonics.extend((inst.flow != Flow::Nop).then_some(mnemonic));
                }
            }
            mnemonics.sort_unstable();
            mnemonics.dedup();
            let loose = xxh3_64(mnemonics.concat().as_bytes());
            view.blocks.push(ViewBlock { address: block[0].address, instructions, hash: 0, loose });
        }
        view.hash = strict.digest();
        view.connect(cfg, &blocks);
        view.hash_blocks(code.start);
        view
    }

    /// The block that holds an address of the region.
    pub fn block_containing(&self, address: OldAddr) -> u32 {
        self.blocks.up_to(address).len().saturating_sub(1) as u32
    }

    fn connect(&mut self, cfg: &Cfg, blocks: &[&[Inst]]) {
        let (mut taken, mut running_on) = (Vec::new(), Vec::new());
        for (from, insts) in (0..).zip(blocks) {
            for inst in insts.iter().filter(|inst| inst.flow.ends_block()) {
                let Some(id) = cfg.block_containing(inst.address) else { continue };
                let table =
                    if let Exit::Table(table) = cfg.block(id).exit { &cfg.tables[table].targets[..] } else { &[] };
                for own in table.iter().copied().chain(cfg.block(id).taken()) {
                    let to = self.block_containing(cfg.block(own).address);
                    if self.blocks[to as usize].address == cfg.block(own).address {
                        taken.push(ViewEdge { from, to, site: inst.address, own: Some((id, own)) });
                    }
                }
            }
            let last = insts[insts.len() - 1];
            if last.flow.falls_through() && from as usize + 1 < blocks.len() {
                let own = cfg.block_containing(last.address).and_then(|id| Some((id, cfg.block(id).next?)));
                let own = own.filter(|&(id, next)| Some(next) != cfg.block(id).taken() || !last.flow.is_branch());
                running_on.push(ViewEdge { from, to: from + 1, site: last.address, own });
            }
        }
        taken.append(&mut running_on);
        self.edges = taken;
    }

    fn hash_blocks(&mut self, start: OldAddr) {
        let mut folds = vec![(0, 0); self.blocks.len()];
        for edge in &self.edges {
            let (from, to) = (edge.from as usize, edge.to as usize);
            folds[from].1 = fold(folds[from].1, self.blocks[to].loose);
            folds[to].0 = fold(folds[to].0, self.blocks[from].loose);
        }
        for (block, (before, after)) in self.blocks.iter_mut().zip(folds) {
            block.hash =
                (block.address - start) & 0xffff | (block.loose & 0xffff) << 16 | (before & 0xff) << 48 | after << 56;
        }
    }
}

fn fold(sum: u64, hash: u64) -> u64 {
    let stir = |value: u64| value.wrapping_mul(0x9ddf_ea08_eb38_2d69);
    let shift = |value: u64| value ^ (value >> 47);
    stir(shift(stir(hash ^ shift(stir(sum ^ hash)))))
}
