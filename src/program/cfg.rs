//! The control-flow graph of a function and its fragments.
//!
//! A call does not end a block, and we never assume that one does not return. A block holds a range of old bytes
//! and a list of the few instructions in it that cannot simply be copied.

use std::ops::Range;

use oxc_index::{IndexVec, define_nonmax_u32_index_type};
use smallvec::SmallVec;

use super::functions::FunctionId;
use crate::address::{OldAddr, RangeMap, located};
use crate::arch::{Condition, Flags, Inst, Mirror, TableKind};
use crate::unwind::lsda::Handlers;

define_nonmax_u32_index_type! { pub struct BlockId; }
define_nonmax_u32_index_type! { pub struct TableId; }

located!(BlockId, BlockId, |&id| at id);

impl BlockId {
    pub const ENTRY: Self = Self::new(0);
}

/// How a block ends. A jump or branch with no `to` leaves the function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// Runs on into [`Block::next`].
    Fall,
    Jump {
        to: Option<BlockId>,
    },
    Branch {
        to: Option<BlockId>,
        condition: Condition,
    },
    /// The only jump through this table.
    Table(TableId),
    /// Any other indirect jump: to a label of this function, or a tail call.
    Indirect,
    Return,
    Stop,
}

bitflags::bitflags! {
    /// The ways into a block other than the graph's edges.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Arrivals: u8 {
        /// Other functions jump here or call here. True of the entry.
        const ENTERED = 1;
        const LANDING_PAD = 2;
        /// Any [`Exit::Indirect`] of the function may come here.
        const LABEL = 4;
        /// The address is held outside the function's tables, so it has to keep its value.
        const HELD = 8;
    }
}

/// A block's content, in parts that survive ever larger edits. No part depends on an address or a register name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockHash {
    /// Operations, operand kinds and constants, in order.
    pub strict: u16,
    /// Operations alone, in any order, less those that only move values about.
    pub loose: u16,
    /// The comparison that decides the block's branch; 0 if it has none.
    pub test: u16,
    /// Callee names, strings and telling constants; 0 if the block has none.
    pub anchor: u16,
}

impl BlockHash {
    pub fn bits(self) -> u64 {
        u64::from(self.strict) << 48 | self.loose_bits()
    }

    /// All but the strict part.
    pub fn loose_bits(self) -> u64 {
        u64::from(self.loose) << 32 | u64::from(self.test) << 16 | u64::from(self.anchor)
    }

    pub fn from_bits(bits: u64) -> Self {
        let [strict, loose, test, anchor] = [48, 32, 16, 0].map(|shift| (bits >> shift) as u16);
        BlockHash { strict, loose, test, anchor }
    }
}

#[derive(Clone, Debug)]
pub struct Block {
    pub address: OldAddr,
    /// Without the padding that follows.
    pub len: u32,
    /// Bytes from the entry, counting the fragments as if they followed the function without gaps.
    pub offset: u32,
    pub instructions: u32,
    pub(super) first_site: u32,
    /// The block of the function that control can run on into.
    pub next: Option<BlockId>,
    pub hash: BlockHash,
    pub exit: Exit,
    pub arrivals: Arrivals,
    /// The flags whose values on entry may be read.
    pub live_flags: Flags,
    /// Whether anything but running on from the block before leads here.
    pub is_target: bool,
}
located!(Block, u32, |block| at block.offset);

impl Block {
    pub fn end(&self) -> OldAddr {
        self.address + u64::from(self.len)
    }

    pub fn code(&self) -> Range<OldAddr> {
        self.address..self.end()
    }

    /// The block of the function that its jump or branch goes to.
    pub fn taken(&self) -> Option<BlockId> {
        if let Exit::Jump { to } | Exit::Branch { to, .. } = self.exit { to } else { None }
    }

    pub fn is_branch(&self) -> bool {
        matches!(self.exit, Exit::Branch { .. })
    }

    /// Whether its jump or branch leaves the function.
    pub fn jumps_out(&self) -> bool {
        matches!(self.exit, Exit::Jump { to: None } | Exit::Branch { to: None, .. })
    }

    /// Whether control can run on past the end of its region.
    pub fn runs_off(&self) -> bool {
        (self.exit == Exit::Fall || self.is_branch()) && self.next.is_none()
    }
}

#[derive(Clone, Debug)]
pub struct JumpTable {
    pub address: OldAddr,
    pub kind: TableKind,
    /// The label that the entries count from, if they are differences of labels.
    pub base: Option<OldAddr>,
    /// The block of each entry that names one.
    pub entries: Vec<Option<BlockId>>,
    /// The distinct blocks among the entries, sorted.
    pub targets: Vec<BlockId>,
    /// Whether an [`Exit::Table`] is the only jump through it. Otherwise its targets are labels.
    pub has_one_jump: bool,
    pub mirror: Option<Box<Mirror>>,
}

impl JumpTable {
    /// Whether its entries cannot reach new code, so that old code comes back through jumps at their targets.
    pub fn keeps_entries(&self) -> bool {
        matches!(self.kind, TableKind::Offsets(_))
    }
}

#[derive(Clone, Debug)]
pub struct Cfg {
    pub function: FunctionId,
    /// Region by region, in address order within each.
    pub blocks: RangeMap<Block>,
    pub tables: IndexVec<TableId, JumpTable>,
    pub handlers: Option<Box<Handlers>>,
    pub hash: u64,
    /// The flags that may be read after an [`Exit::Indirect`].
    pub live_after_indirect: Flags,
    pub(super) sites: Vec<Inst>,
    /// The code of each region, and the offset of its start. The fragments follow the first in address order.
    pub(super) regions: SmallVec<[(Range<OldAddr>, u32); 2]>,
}

impl Cfg {
    pub fn block(&self, id: BlockId) -> &Block {
        &self.blocks[id.index()]
    }

    pub fn ids(&self) -> impl DoubleEndedIterator<Item = BlockId> + ExactSizeIterator + Clone + use<> {
        (0..self.blocks.len()).map(BlockId::new)
    }

    /// A value for each block.
    pub fn map<T>(&self, value: impl FnMut(BlockId) -> T) -> IndexVec<BlockId, T> {
        self.ids().map(value).collect()
    }

    pub fn entry(&self) -> OldAddr {
        self.blocks[0].address
    }

    /// The block's calls, its instructions with a pc-relative operand, and the jump or return that ends it.
    pub fn sites(&self, id: BlockId) -> &[Inst] {
        let end = self.blocks.get(id.index() + 1).map_or(self.sites.len(), |next| next.first_site as usize);
        &self.sites[self.block(id).first_site as usize..end]
    }

    /// The instruction that ends the block, unless it runs on.
    pub fn terminator(&self, id: BlockId) -> Option<&Inst> {
        self.sites(id).last().filter(|_| self.block(id).exit != Exit::Fall)
    }

    /// The distinct blocks that the block's own edges lead to, the fall-through last.
    pub fn successors(&self, id: BlockId) -> impl Iterator<Item = BlockId> + Clone {
        let block = self.block(id);
        let table = if let Exit::Table(table) = block.exit { &self.tables[table].targets[..] } else { &[] };
        table.iter().copied().chain(block.taken().filter(|_| block.taken() != block.next)).chain(block.next)
    }

    /// Its sites without the instruction that ends it, and their code.
    pub fn body(&self, id: BlockId) -> (&[Inst], Range<OldAddr>) {
        let (block, sites) = (self.block(id), self.sites(id));
        self.terminator(id)
            .map_or((sites, block.code()), |last| (&sites[..sites.len() - 1], block.address..last.address))
    }

    /// The address of the system call that ends the block, and that stays in old code.
    pub fn system_call(&self, id: BlockId) -> Option<OldAddr> {
        let last = self.terminator(id).filter(|_| self.block(id).jumps_out())?;
        (last.target == last.address).then_some(last.address)
    }

    pub fn has_call(&self, id: BlockId) -> bool {
        self.sites(id).iter().any(|site| site.flow.is_call())
    }

    /// The offset of an address of the function, as [`Block::offset`] counts.
    pub fn offset_of(&self, address: OldAddr) -> Option<u32> {
        let (own, fragments) = self.regions.split_first()?;
        let fragment = || fragments.get(fragments.partition_point(|(code, _)| code.end <= address));
        let (code, offset) =
            if own.0.contains(&address) { own } else { fragment().filter(|found| found.0.start <= address)? };
        Some(offset + (address - code.start) as u32)
    }

    /// The block that holds `address`, or that the padding there follows.
    pub fn block_containing(&self, address: OldAddr) -> Option<BlockId> {
        self.blocks.up_to(self.offset_of(address)?).len().checked_sub(1).map(BlockId::new)
    }

    pub fn block_at(&self, address: OldAddr) -> Option<BlockId> {
        self.block_containing(address).filter(|&id| self.block(id).address == address)
    }

    /// `first`, and the blocks behind it that start before `end`.
    pub fn blocks_in(&self, first: BlockId, end: OldAddr) -> impl Iterator<Item = BlockId> {
        (first.index()..self.blocks.len())
            .map(BlockId::new)
            .take_while(move |&id| (self.block(first).address..end).contains(&self.block(id).address))
    }

    /// The addresses of the landing pads that exceptions in this old code go to.
    pub fn pads_of(&self, code: Range<OldAddr>) -> impl Iterator<Item = OldAddr> {
        self.handlers.iter().flat_map(move |handlers| handlers.call_sites.touching(&code)).filter_map(|site| site.pad)
    }

    /// The landing pads that exceptions in the block go to.
    pub fn landing_pads(&self, id: BlockId) -> impl Iterator<Item = BlockId> {
        self.pads_of(self.block(id).code()).filter_map(|pad| self.block_at(pad))
    }
}
