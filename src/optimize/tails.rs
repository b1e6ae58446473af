//! Replaces hot jumps with copies of the small nodes that they go to.
//!
//! Where paths join, only one of them can run straight on. A copy of the join for each of the others saves a taken
//! jump, and gives the branch that ends it a history of its own. This duplicates epilogues and an interpreter's
//! dispatch, and rotates loops that test at the top. A call is never duplicated, as it would get two return addresses.

use super::context::Context;
use super::graph::{End, Graph, NodeId, To, Way, scale};
use crate::address::AddrRange;

/// The usual size of what ends a node.
const END_BYTES: u64 = 2;

/// Returns whether the graph has changed, and needs a new order.
pub fn run(context: &Context, graph: &mut Graph, order: &[NodeId]) -> bool {
    let before = graph.nodes.len();
    for (at, &start) in order.iter().enumerate() {
        let follower = order.get(at + 1).copied();
        let (mut id, mut budget) = (start, context.settings.tail_bytes);
        while let End::Jump { to: To::Node(to), .. } = graph.nodes[id].end {
            let (count, target) = (graph.nodes[id].count, &graph.nodes[to]);
            let size = target.code.size() + END_BYTES;
            let pays = size <= budget
                && Some(to) != follower
                && to != id
                && target.count > 0
                && !target.sites.iter().any(|site| site.flow.is_call())
                && matches!(target.end, End::Final(_) | End::Jump { .. } | End::Branch { .. })
                && context.is_frequent(count as f64, context.settings.price_of_byte * size as f64);
            if !pays {
                break;
            }
            budget -= size;
            let copy = duplicate(graph, to, count);
            graph.nodes[id].end = End::jump(To::Node(copy));
            id = copy;
        }
    }
    graph.nodes.len() > before
}

/// Moves `count` of a node's runs to a copy of it.
fn duplicate(graph: &mut Graph, id: NodeId, count: u64) -> NodeId {
    let node = &mut graph.nodes[id];
    let mut copy = node.clone();
    copy.count = count.min(node.count);
    if let (End::Branch { ways: own, .. }, End::Branch { ways: moved, .. }) = (&mut node.end, &mut copy.end) {
        for (own, moved) in own.iter_mut().zip(moved) {
            *moved = Way { count: scale(own.count, copy.count, node.count), ..*own };
            own.count -= moved.count;
        }
    }
    node.count = (node.count - copy.count).max(1);
    graph.add(copy)
}
