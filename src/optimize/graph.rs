//! The code of one function as the passes reshape it: nodes with counts, before they have an order.
//!
//! A node that stands for a block and has a count of 0 may be left out, and then means the old code.

use std::ops::Range;

use crate::arch::Inst;
use crate::matching::Annotated;
use crate::profile::EdgeProfile;
use crate::program::{BlockId, Callee, Exit, FunctionId, OUTSIDE, Program};

/// The first nodes stand for the function's blocks, and have their numbers.
pub type NodeId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum To {
    Node(NodeId),
    /// Whatever does what this old address does.
    Old(u64),
}

#[derive(Clone, Copy, Debug)]
pub struct Way {
    pub to: To,
    pub count: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum End<'a> {
    /// The node's code ends with the return, trap or indirect jump of this block.
    Final(BlockId),
    Jump {
        to: To,
        original: Option<&'a Inst>,
    },
    /// The way that is taken, then the other.
    Branch {
        original: &'a Inst,
        ways: [Way; 2],
    },
    /// Takes the first way if the indirect transfer `site` would go to `expected`.
    Guard {
        site: &'a Inst,
        expected: u64,
        ways: [Way; 2],
    },
    /// Calls the code for an old address: for the indirect call `original`, or to run the rest of an inlined callee.
    Call {
        target: u64,
        original: Option<&'a Inst>,
        then: To,
    },
    /// Leaves a target for the [`End::CallSelected`] that follows.
    Select {
        selection: Selection<'a>,
        then: To,
    },
    CallSelected {
        then: To,
    },
    /// Runs an indirect call that no guard has caught, or the indirect jump of an inlined callee as a call.
    CallIndirect {
        transfer: &'a Inst,
        then: To,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum Selection<'a> {
    /// The code for this old address.
    Code(u64),
    /// Wherever this indirect call or jump would go.
    Operand(&'a Inst),
}

#[derive(Clone, Debug)]
pub struct Node<'a> {
    /// Old instructions to copy. The node stands for their start even if there are none.
    pub code: Range<u64>,
    pub sites: &'a [Inst],
    /// The address of the call that the node is an inlined part of, or 0.
    pub call: u64,
    pub count: u64,
    pub end: End<'a>,
}

pub struct Graph<'a> {
    pub nodes: Vec<Node<'a>>,
    /// The edges of indirect jumps, sorted.
    pub indirect: Vec<EdgeProfile>,
    /// The site, the callee and the count of each inlined call.
    pub inlined: Vec<(u64, FunctionId, u64)>,
}

impl End<'_> {
    /// The direct ways on, for a node that runs `count` times.
    pub fn ways(&self, count: u64) -> impl Iterator<Item = Way> + use<> {
        let ways = match *self {
            End::Final(_) => [None, None],
            End::Jump { to, .. }
            | End::Call { then: to, .. }
            | End::Select { then: to, .. }
            | End::CallSelected { then: to }
            | End::CallIndirect { then: to, .. } => [Some(Way { to, count }), None],
            End::Branch { ways, .. } | End::Guard { ways, .. } => ways.map(Some),
        };
        ways.into_iter().flatten()
    }

    pub fn redirect(&mut self, mut change: impl FnMut(To) -> To) {
        match self {
            End::Final(_) => {}
            End::Jump { to, .. }
            | End::Call { then: to, .. }
            | End::Select { then: to, .. }
            | End::CallSelected { then: to }
            | End::CallIndirect { then: to, .. } => *to = change(*to),
            End::Branch { ways, .. } | End::Guard { ways, .. } => {
                ways.iter_mut().for_each(|way| way.to = change(way.to))
            }
        }
    }
}

impl<'a> Graph<'a> {
    pub fn new(program: &Program, function: &'a Annotated) -> Self {
        let cfg = &function.cfg;
        let mut edges = &function.edges[..];
        let mut indirect = Vec::new();
        let nodes = cfg.ids().map(|id| {
            let (block, sites, count) = (cfg.block(id), cfg.sites(id), function.blocks[id as usize]);
            let own = edges.split_off(..edges.iter().take_while(|edge| edge.from == id).count()).unwrap_or_default();
            let way = |to, address| Way {
                to: if to == OUTSIDE { To::Old(address) } else { To::Node(to) },
                count: own.iter().find(|edge| edge.to == to).map_or(0, |edge| edge.count),
            };
            let next = || way(block.next, block.end());
            let (end, stop, sites) = match (block.exit, sites.split_last()) {
                (Exit::Fall, _) => (End::Jump { to: next().to, original: None }, block.end(), sites),
                (Exit::Jump, Some((jump, rest))) => {
                    (End::Jump { to: way(block.taken, jump.target).to, original: Some(jump) }, jump.address, rest)
                }
                (Exit::Branch, Some((original, rest))) => {
                    let mut taken = way(block.taken, original.target);
                    if block.taken == OUTSIDE {
                        taken.count = count.saturating_sub(next().count);
                    }
                    (End::Branch { original, ways: [taken, next()] }, original.address, rest)
                }
                (Exit::Indirect, Some((jump, rest))) if let Callee::Known(target) = program.callee(jump) => {
                    (End::Jump { to: To::Old(target), original: Some(jump) }, jump.address, rest)
                }
                _ => {
                    indirect.extend(own);
                    (End::Final(id), block.end(), sites)
                }
            };
            Node { code: block.address..stop, sites, call: 0, count: count.max((id == 0).into()), end }
        });
        Self { nodes: nodes.collect(), indirect, inlined: Vec::new() }
    }

    pub fn node(&self, id: NodeId) -> &Node<'a> {
        &self.nodes[id as usize]
    }

    pub fn node_mut(&mut self, id: NodeId) -> &mut Node<'a> {
        &mut self.nodes[id as usize]
    }

    pub fn ids(&self) -> Range<NodeId> {
        0..self.nodes.len() as NodeId
    }

    /// New nodes have no old copy to fall back on, so they always count as having run.
    pub fn add(&mut self, node: Node<'a>) -> NodeId {
        self.nodes.push(Node { count: node.count.max(1), ..node });
        self.nodes.len() as NodeId - 1
    }

    /// Adds a node with no code of its own, which stands for `old`.
    pub fn add_empty(&mut self, old: u64, call: u64, count: u64, end: End<'a>) -> NodeId {
        self.add(Node { code: old..old, sites: &[], call, count, end })
    }

    /// Ends the node just before its site with this index, and returns a new node with all that follows the site.
    /// The caller gives the first its new end.
    pub fn split(&mut self, id: NodeId, site: usize) -> NodeId {
        let node = self.node_mut(id);
        let (before, from_site) = node.sites.split_at(site);
        let rest = Node { code: from_site[0].end()..node.code.end, sites: &from_site[1..], ..node.clone() };
        (node.code.end, node.sites) = (from_site[0].address, before);
        self.add(rest)
    }

    pub fn indirect_from(&self, block: BlockId) -> &[EdgeProfile] {
        let later = &self.indirect[self.indirect.partition_point(|edge| edge.from < block)..];
        &later[..later.partition_point(|edge| edge.from == block)]
    }

    /// Sends every way into a new node that only jumps on straight to where it goes, and drops the node.
    /// `blocks` is the number of nodes that are not new.
    pub fn thread_jumps(&mut self, blocks: usize) {
        let onward = |node: &Node| match node.end {
            End::Jump { to: to @ To::Node(_), original: None } if node.code.is_empty() => Some(to),
            _ => None,
        };
        let shortcuts: Vec<_> = self.nodes[blocks..].iter().map(onward).collect();
        let step = |to: To| match to {
            To::Node(id) => *shortcuts.get((id as usize).checked_sub(blocks)?)?,
            To::Old(_) => None,
        };
        if shortcuts.iter().all(Option::is_none) {
            return;
        }
        for (node, id) in self.nodes.iter_mut().zip(0..) {
            // New nodes form no cycle of their own, so the walk ends.
            node.end.redirect(|to| std::iter::successors(Some(to), |&to| step(to)).last().unwrap_or(to));
            if step(To::Node(id)).is_some() {
                node.count = 0;
            }
        }
    }
}

/// `count * part / whole`.
pub fn scale(count: u64, part: u64, whole: u64) -> u64 {
    (u128::from(count) * u128::from(part) / u128::from(whole.max(1))).try_into().unwrap_or(u64::MAX)
}
