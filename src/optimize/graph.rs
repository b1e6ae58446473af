//! The code of one function as the passes reshape it: nodes with counts, before they have an order.
//!
//! A node that stands for a block and has a count of 0 may be left out, and then means the old code.

use std::ops::Range;

use oxc_index::{IndexVec, define_nonmax_u32_index_type};

use crate::address::{OldAddr, RangeMap};
use crate::arch::{Carrier, Condition, Inst};
use crate::link::Label;
use crate::map::Origin;
use crate::matching::Annotated;
use crate::program::{BlockId, Callee, Exit, FunctionId, Program};

define_nonmax_u32_index_type! {
    /// The first nodes stand for the function's blocks, and have their numbers.
    pub struct NodeId;
}

impl From<BlockId> for NodeId {
    fn from(block: BlockId) -> Self {
        Self::from_foreign(block)
    }
}

/// A body has a label for each node.
impl From<NodeId> for Label {
    fn from(node: NodeId) -> Self {
        Self::from_foreign(node)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum To {
    Node(NodeId),
    /// Whatever does what this old address does.
    Old(OldAddr),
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
        condition: Condition,
        ways: [Way; 2],
    },
    /// Takes the first way if the indirect transfer `site` would go to `expected`.
    Guard {
        site: &'a Inst,
        expected: OldAddr,
        ways: [Way; 2],
    },
    /// Takes the first way if the lookup that follows the node's code has the index `key`.
    Case {
        /// The jump that ends the lookup.
        jump: &'a Inst,
        key: u16,
        /// A relative table that the lookup has to read too. The first way then runs all of the lookup but its jump.
        table: Option<OldAddr>,
        ways: [Way; 2],
    },
    /// Calls the code for an old address: for the indirect call `original`, or to run the rest of an inlined callee.
    Call {
        target: OldAddr,
        original: Option<&'a Inst>,
        then: To,
    },
    /// Leaves a target for the [`End::CallSelected`] that follows.
    Select {
        selection: Selection<'a>,
        carrier: Carrier,
        then: To,
    },
    CallSelected {
        carrier: Carrier,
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
    Code(OldAddr),
    /// Wherever this indirect call or jump would go.
    Operand(&'a Inst),
}

#[derive(Clone, Debug)]
pub struct Node<'a> {
    /// Old instructions to copy. The node stands for their start even if there are none.
    pub code: Range<OldAddr>,
    pub sites: &'a [Inst],
    /// The address of the call that the node is an inlined part of.
    pub call: Option<OldAddr>,
    pub count: u64,
    pub end: End<'a>,
}

impl Node<'_> {
    /// A node with no code of its own.
    pub fn empty(old: Origin, count: u64, end: End) -> Node {
        Node { code: old.at..old.at, sites: &[], call: old.call, count, end }
    }

    pub fn origin(&self) -> Origin {
        Origin { at: self.code.start, call: self.call }
    }
}

pub struct Graph<'a> {
    pub nodes: IndexVec<NodeId, Node<'a>>,
    /// The first node that stands for no block.
    pub first_added: NodeId,
    /// Where the indirect jump of each block has gone.
    pub indirect: RangeMap<(BlockId, Way)>,
    /// The site, the callee and the count of each inlined call.
    pub inlined: Vec<(OldAddr, FunctionId, u64)>,
}

impl End<'_> {
    /// A jump that the original does not have.
    pub fn jump(to: To) -> Self {
        End::Jump { to, original: None }
    }

    /// The direct ways on, for a node that runs `count` times.
    pub fn ways(&self, count: u64) -> impl Iterator<Item = Way> + use<> {
        let ways = match *self {
            End::Final(_) => [None, None],
            End::Jump { to, .. }
            | End::Call { then: to, .. }
            | End::Select { then: to, .. }
            | End::CallSelected { then: to, .. }
            | End::CallIndirect { then: to, .. } => [Some(Way { to, count }), None],
            End::Branch { ways, .. } | End::Guard { ways, .. } | End::Case { ways, .. } => ways.map(Some),
        };
        ways.into_iter().flatten()
    }

    pub fn redirect(&mut self, mut change: impl FnMut(To) -> To) {
        match self {
            End::Final(_) => {}
            End::Jump { to, .. }
            | End::Call { then: to, .. }
            | End::Select { then: to, .. }
            | End::CallSelected { then: to, .. }
            | End::CallIndirect { then: to, .. } => *to = change(*to),
            End::Branch { ways, .. } | End::Guard { ways, .. } | End::Case { ways, .. } => {
                ways.iter_mut().for_each(|way| way.to = change(way.to))
            }
        }
    }
}

impl<'a> Graph<'a> {
    pub fn new(program: &Program, function: &'a Annotated) -> Self {
        let cfg = &function.cfg;
        let mut edges = &function.edges[..];
        let mut indirect = RangeMap::default();
        let nodes = cfg.ids().map(|id| {
            let (block, count) = (cfg.block(id), function.blocks[id]);
            let own = edges.split_off(..edges.iter().take_while(|edge| edge.from == id).count()).unwrap_or_default();
            let way = |to: Option<BlockId>, address| Way {
                to: to.map_or(To::Old(address), |to| To::Node(to.into())),
                count: own.iter().find(|edge| Some(edge.to) == to).map_or(0, |edge| edge.count),
            };
            let next = || way(block.next, block.end());
            let end = match (block.exit, cfg.terminator(id)) {
                (Exit::Fall, _) => End::jump(next().to),
                (Exit::Jump { to }, Some(jump)) => End::Jump { to: way(to, jump.target).to, original: Some(jump) },
                (Exit::Branch { to, condition }, Some(original)) => {
                    let leaving = Way { to: To::Old(original.target), count: count.saturating_sub(next().count) };
                    End::Branch {
                        original,
                        condition,
                        ways: [to.map_or(leaving, |_| way(to, original.target)), next()],
                    }
                }
                (Exit::Indirect, Some(jump)) if let Callee::Known(target) = program.callee(jump) => {
                    End::Jump { to: To::Old(target), original: Some(jump) }
                }
                _ => {
                    own.iter()
                        .for_each(|edge| indirect.push((id, Way { to: To::Node(edge.to.into()), count: edge.count })));
                    End::Final(id)
                }
            };
            let (sites, code) = if matches!(end, End::Final(_)) { (cfg.sites(id), block.code()) } else { cfg.body(id) };
            Node { code, sites, call: None, count: count.max((id == BlockId::ENTRY).into()), end }
        });
        let nodes: IndexVec<_, _> = nodes.collect();
        Self { first_added: nodes.next_idx(), nodes, indirect, inlined: Vec::new() }
    }

    /// New nodes have no old copy to fall back on, so they always count as having run.
    pub fn add(&mut self, node: Node<'a>) -> NodeId {
        self.nodes.push(Node { count: node.count.max(1), ..node })
    }

    /// Ends the node just before its site with this index, and returns a new node with all that follows the site.
    /// The caller gives the first its new end.
    pub fn split(&mut self, id: NodeId, site: usize) -> NodeId {
        let node = &mut self.nodes[id];
        let (before, from_site) = node.sites.split_at(site);
        let rest = Node { code: from_site[0].end()..node.code.end, sites: &from_site[1..], ..node.clone() };
        (node.code.end, node.sites) = (from_site[0].address, before);
        self.add(rest)
    }

    /// Notes that the indirect jump of a block no longer goes there.
    pub fn forget_indirect(&mut self, block: BlockId, to: To) {
        let first = self.indirect.split(block).0.len();
        let own = self.indirect[first..].iter_mut().take_while(|edge| edge.0 == block);
        own.filter(|edge| edge.1.to == to).for_each(|edge| edge.1.count = 0);
    }

    /// Sends every way into a new node that only jumps on straight to where it goes, and drops the node.
    pub fn thread_jumps(&mut self) {
        let first = self.first_added;
        let onward = |node: &Node| match node.end {
            End::Jump { to: to @ To::Node(_), original: None } if node.code.is_empty() => Some(to),
            _ => None,
        };
        let shortcuts: Vec<_> = self.nodes[first..].iter().map(onward).collect();
        let step = |to: To| match to {
            To::Node(id) => *shortcuts.get(id.index().checked_sub(first.index())?)?,
            To::Old(_) => None,
        };
        if shortcuts.iter().all(Option::is_none) {
            return;
        }
        for (id, node) in self.nodes.iter_mut_enumerated() {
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
