//! Gives each call one return address, where promotion and inlining have made several calls of it.
//!
//! Each of them leaves its target in a carrier instead, and all go on to one call of that:
//!
//! ```text
//!     call f                    lea f,%r11
//!     ...                 call: call *%r11
//!     call *%rax                ...
//!                               mov %rax,%r11; jmp call
//! ```

use super::context::Context;
use super::graph::{End, Graph, Node, NodeId, Selection, To};
use crate::map::Origin;

pub fn run(context: &Context, graph: &mut Graph) {
    let site_of = |id: NodeId| match graph.nodes[id].end {
        End::Call { original: Some(site), .. } => Some((site.address, id)),
        End::CallIndirect { transfer, .. } if graph.nodes[id].call.is_none() => Some((transfer.address, id)),
        End::Call { .. } | End::CallIndirect { .. } => Some((graph.nodes[id].call?, id)),
        _ => None,
    };
    let mut calls: Vec<_> = graph.nodes.indices().skip(graph.first_added.index()).filter_map(site_of).collect();
    calls.sort_unstable();
    for calls in calls.chunk_by(|one, other| one.0 == other.0).filter(|calls| calls.len() > 1) {
        let (site, shared) = (calls[0].0, To::Node(graph.nodes.next_idx()));
        let inlined = calls.iter().map(|call| &graph.nodes[call.1]).filter(|node| node.call.is_some());
        let carrier = context.carrier(site, inlined.map(|node| node.code.start));
        let (mut count, mut after) = (0u64, shared);
        for &(_, id) in calls {
            let node = &mut graph.nodes[id];
            let (selection, then) = match node.end {
                End::Call { target, then, .. } => {
                    (node.code, node.call) = (target..target, Some(site));
                    (Selection::Code(target), then)
                }
                End::CallIndirect { transfer, then } => (Selection::Operand(transfer), then),
                _ => continue,
            };
            node.end = End::Select { selection, carrier, then: shared };
            (count, after) = (count.saturating_add(node.count), then);
        }
        graph.add(Node::empty(Origin::selected(site), count, End::CallSelected { carrier, then: after }));
    }
}
