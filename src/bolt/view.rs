//! A function or fragment as BOLT sees it: its blocks, its edges and its hashes.

use smallvec::SmallVec;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::arch::x86::hash::llvm;
use crate::arch::{Flow, Inst};
use crate::matching::target::Target;
use crate::program::{BlockId, Cfg, Exit, OUTSIDE, RegionId};

pub struct ViewBlock {
    pub address: u64,
    /// Padding included.
    pub instructions: u32,
    /// BOLT's hash, less the part that needs LLVM's register numbers.
    pub hash: u64,
    loose: u64,
}

pub struct ViewEdge {
    pub from: u32,
    pub to: u32,
    /// The instruction that branches, or after which the block runs on.
    pub site: u64,
    /// The same edge in our graph, unless it starts in dead padding.
    pub own: Option<(BlockId, BlockId)>,
}

pub struct View {
    pub hash: u64,
    pub blocks: Vec<ViewBlock>,
    /// The taken ones by source and target, then those that run on.
    pub edges: Vec<ViewEdge>,
}

/// The loose hash of a block that only jumps or pads.
pub fn blank_hash() -> u16 {
    xxh3_64(b"") as u16
}

impl View {
    pub fn new(target: &Target, cfg: &Cfg, region: RegionId) -> View {
        let code = target.program.region(region).code.clone();
        let insts = target.instructions(region);
        let is_local_jump = |inst: &Inst| inst.flow == Flow::Jump && code.contains(&inst.target);
        let mut starts =
            cfg.blocks.iter().filter(|block| block.is_target).map(|block| block.address).collect::<Vec<_>>();
        starts.sort_unstable();
        let mut starts = starts.into_iter().peekable();
        let cut = |before: &Inst, inst: &Inst| {
            while starts.next_if(|&start| start < inst.address).is_some() {}
            let joins_branch = before.flow == Flow::Branch && code.contains(&before.target) && is_local_jump(inst);
            (joins_branch || !before.flow.ends_block()) && starts.peek() != Some(&inst.address)
        };
        let blocks: Vec<&[Inst]> = insts.chunk_by(cut).collect();

        let is_x86 = target.program.elf.machine() == object::elf::EM_X86_64;
        let mut names = llvm::names(if is_x86 { target.program.bytes(code.clone()) } else { &[] });
        let mut strict = Xxh3::new();
        let mut view = View { hash: 0, blocks: Vec::with_capacity(blocks.len()), edges: Vec::new() };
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
                for (opcode, mnemonic) in
                    prefix.map(|names| (&names.opcode[..], &names.mnemonic[..])).into_iter().chain([own])
                {
                    strict.update(opcode.as_bytes());
                    mnemonics.extend((inst.flow != Flow::Nop).then_some(mnemonic));
                }
            }
            mnemonics.sort_unstable();
            mnemonics.dedup();
            view.blocks.push(ViewBlock {
                address: block[0].address,
                instructions,
                hash: 0,
                loose: xxh3_64(mnemonics.concat().as_bytes()),
            });
        }
        view.hash = strict.digest();
        view.connect(cfg, &blocks);
        view.hash_blocks(code.start);
        view
    }

    /// The block that holds an address of the region.
    pub fn block_containing(&self, address: u64) -> u32 {
        self.blocks.partition_point(|block| block.address <= address).saturating_sub(1) as u32
    }

    fn connect(&mut self, cfg: &Cfg, blocks: &[&[Inst]]) {
        let block_at = |address: u64| self.blocks.binary_search_by_key(&address, |block| block.address).ok();
        let (mut taken, mut running_on) = (Vec::new(), Vec::new());
        for (from, insts) in (0..).zip(blocks) {
            for inst in insts.iter().filter(|inst| inst.flow.ends_block()) {
                let Some(id) = cfg.block_containing(inst.address) else { continue };
                let block = cfg.block(id);
                let targets = if block.exit == Exit::Table {
                    &cfg.tables[block.taken as usize].targets[..]
                } else {
                    std::slice::from_ref(&block.taken)
                };
                for &own in targets.iter().filter(|&&own| own != OUTSIDE) {
                    taken.extend(block_at(cfg.block(own).address).map(|to| ViewEdge {
                        from,
                        to: to as u32,
                        site: inst.address,
                        own: Some((id, own)),
                    }));
                }
            }
            if let Some(last) =
                insts.last().filter(|last| last.flow.falls_through() && from as usize + 1 < blocks.len())
            {
                let own = cfg.block_containing(last.address).map(|id| (id, cfg.block(id).next));
                let own = own.filter(|&(id, next)| {
                    next != OUTSIDE && (next != cfg.block(id).taken || last.flow != Flow::Branch)
                });
                running_on.push(ViewEdge { from, to: from + 1, site: last.address, own });
            }
        }
        taken.append(&mut running_on);
        self.edges = taken;
    }

    fn hash_blocks(&mut self, start: u64) {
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
