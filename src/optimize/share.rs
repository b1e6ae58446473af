//! Gives each call one return address, where promotion and inlining have made several calls of it.
//!
//! Each of them leaves its target below the stack pointer instead, and all go on to one call of that:
//!
//! ```text
//!     call f                    movq $f,-8(%rsp)
//!     ...                 call: call *-8(%rsp)
//!     call *%rax                ...
//!                               mov %rax,-8(%rsp); jmp call
//! ```

use super::graph::{End, Graph, NodeId, Selection, To};
use crate::map::selected;

pub fn run(graph: &mut Graph, blocks: usize) {
    let site_of = |id: NodeId| match graph.node(id).end {
        End::Call { original: Some(site), .. } => Some((site.address, id)),
        End::CallIndirect { transfer, .. } if graph.node(id).call == 0 => Some((transfer.address, id)),
        End::Call { .. } | End::CallIndirect { .. } => Some((graph.node(id).call, id)),
        _ => None,
    };
    let mut calls: Vec<_> = graph.ids().skip(blocks).filter_map(site_of).collect();
    calls.sort_unstable();
    for calls in calls.chunk_by(|one, other| one.0 == other.0).filter(|calls| calls.len() > 1) {
        let (site, shared) = (calls[0].0, To::Node(graph.ids().end));
        let (mut count, mut after) = (0u64, shared);
        for &(_, id) in calls {
            let node = graph.node_mut(id);
            let (selection, then) = match node.end {
                End::Call { target, then, .. } => {
                    (node.code, node.call) = (target..target, site);
                    (Selection::Code(target), then)
                }
                End::CallIndirect { transfer, then } => (Selection::Operand(transfer), then),
                _ => continue,
            };
            node.end = End::Select { selection, then: shared };
            (count, after) = (count.saturating_add(node.count), then);
        }
        graph.add_empty(selected(site), site, count, End::CallSelected { then: after });
    }
}
