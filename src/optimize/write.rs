//! Writes ordered nodes as a body.
//!
//! On the way, calls take the shortest road to the same place: through the slot instead of the linker's stub that
//! jumps through it, which keeps lazy binding and interposition as they are; and directly instead of through a slot
//! that cannot change.

use super::context::Context;
use super::graph::{End, Graph, Node, NodeId, Selection, To, Way};
use super::order::ColdBlocks;
use crate::address::OldAddr;
use crate::arch::{Carrier, Code, Flow, Inst, Target};
use crate::link::{Body, Destination, Likelier};
use crate::map::Origin;
use crate::program::{Callee, Cfg};

const CACHE_LINE: u8 = 64;
/// Jump targets that run this often in a billion instructions may be aligned.
const ALIGNED_RATE: f64 = 10_000.0;

pub fn body<'a>(context: &Context<'a>, cfg: &'a Cfg, graph: &Graph, hot: &[NodeId], cold: &ColdBlocks) -> Body<'a> {
    let mut body = Body::optimized(context.program, cfg, context.is_near);
    for node in &graph.nodes[graph.first_added..] {
        body.label(node.origin());
    }
    for (at, &id) in hot.iter().enumerate() {
        if at > 0 && deserves_padding(context, graph, hot[at - 1], id) {
            body.align(CACHE_LINE, context.settings.loop_padding, id.into());
        }
        write_node(context, &mut body, id, &graph.nodes[id]);
    }
    if cold.is_part {
        body.start_cold_part();
    }
    cold.blocks.iter().map(|&id| NodeId::from(id)).for_each(|id| write_node(context, &mut body, id, &graph.nodes[id]));
    body
}

/// Whether a node is hot and mostly jumped to, so that padding before it is seldom run.
fn deserves_padding(context: &Context, graph: &Graph, previous: NodeId, id: NodeId) -> bool {
    let (previous, count) = (&graph.nodes[previous], graph.nodes[id].count);
    context.settings.loop_padding > 0
        && context.is_frequent(count as f64, ALIGNED_RATE)
        && previous.end.ways(previous.count).all(|way| way.to != To::Node(id) || way.count < count / 5)
}

fn destination(to: To) -> Destination {
    match to {
        To::Node(node) => Destination::Label(node.into()),
        To::Old(address) => Destination::Old(address),
    }
}

fn likelier([taken, next]: [Way; 2]) -> Likelier {
    if next.count > taken.count { Likelier::Next } else { Likelier::Taken }
}

impl Context<'_> {
    /// The slot that the code at `target` does nothing but jump through, if it pays for `node` to go there itself.
    fn slot_behind(&self, target: OldAddr, node: &Node) -> Option<OldAddr> {
        // The verifier proves a longer form only for a call or jump of the function itself.
        let price = self.settings.price_of_byte * f64::from(self.shortcuts.bypass_bytes());
        let pays = || {
            self.shortcuts.bypass_bytes() == 0 || (node.call.is_none() && self.is_frequent(node.count as f64, price))
        };
        match self.program.callee_at(target) {
            Callee::Import(import) if import.is_pure && pays() => Some(import.slot),
            _ => None,
        }
    }

    fn write_call(&self, code: &mut Code, target: OldAddr, node: &Node) {
        match self.slot_behind(target, node) {
            Some(slot) => self.shortcuts.call_through(code, slot),
            None => self.program.isa.call(code, Target::Code(target)),
        }
    }

    /// Where a call goes, if there is a shorter way to get there.
    fn shorter_call(&self, site: &Inst, node: &Node) -> Option<OldAddr> {
        match site.flow {
            Flow::Call => self.slot_behind(site.target, node).map(|_| site.target),
            Flow::IndirectCall if let Callee::Known(target) = self.program.callee(site) => Some(target),
            _ => None,
        }
    }
}

fn write_node(context: &Context, body: &mut Body, id: NodeId, node: &Node) {
    body.place(id.into());
    let (mut done, mut first) = (node.code.start, 0);
    for (index, site) in node.sites.iter().enumerate() {
        if let Some(target) = context.shorter_call(site, node) {
            body.copy(done..site.address, &node.sites[first..index]);
            body.recode(site.address, |code| context.write_call(code, target, node));
            (done, first) = (site.end(), index + 1);
        }
    }
    body.copy(done..node.code.end, &node.sites[first..]);
    write_end(context, body, node);
    if let End::Call { then, .. }
    | End::Select { then, .. }
    | End::CallSelected { then, .. }
    | End::CallIndirect { then, .. } = node.end
    {
        body.jump(destination(then), None);
    }
}

fn write_end(context: &Context, body: &mut Body, node: &Node) {
    let (elf, isa, bytes) =
        (context.program.elf, context.program.isa, |inst: &Inst| context.program.bytes(inst.code()));
    let shortcuts = context.shortcuts;
    match node.end {
        End::Final(block) => body.resume_after_trap(block),
        End::Jump { to: To::Old(target), original: Some(jump) }
            if let Some(slot) = context.slot_behind(target, node) =>
        {
            body.recode(jump.address, |code| shortcuts.jump_through(code, slot));
        }
        End::Jump { to: To::Old(target), original: Some(jump) } if jump.flow == Flow::IndirectJump => {
            body.recode(jump.address, |code| isa.branch(code, None, isa.abi().jump_size, Target::Code(target)));
        }
        End::Jump { to, original } => body.jump(destination(to), original),
        End::Branch { original, condition, ways } => {
            body.branch(original, condition, ways.map(|way| destination(way.to)), likelier(ways))
        }
        End::Guard { site, expected, ways } => {
            // A jump may be that of a trampoline, which passes on all registers.
            let carrier = if site.flow.is_call() { context.carrier(site.address, []) } else { Carrier::Overwritten };
            let equal = body.add(site.address, |code| shortcuts.compare_target(code, elf, carrier, site, expected));
            body.branch(site, equal, ways.map(|way| destination(way.to)), likelier(ways));
        }
        End::Case { jump, key, table, ways } => write_case(context, body, node.code.end, jump, (key, table), ways),
        End::Call { target, original: Some(site), .. } => {
            body.recode(site.address, |code| context.write_call(code, target, node))
        }
        End::Call { target, .. } => body.add(target, |code| context.write_call(code, target, node)),
        End::Select { selection: Selection::Code(target), carrier, .. } => {
            body.add(target, |code| shortcuts.select(code, elf, carrier, Target::Code(target)))
        }
        End::Select { selection: Selection::Operand(transfer), carrier, .. } => {
            body.add(transfer.address, |code| shortcuts.select_operand(code, carrier, transfer, bytes(transfer)));
        }
        End::CallSelected { carrier, .. } => body.add(node.code.start, |code| shortcuts.call_selected(code, carrier)),
        End::CallIndirect { transfer, .. } if transfer.flow == Flow::IndirectCall => {
            body.copy(transfer.code(), &[*transfer])
        }
        End::CallIndirect { transfer, .. } => {
            body.add(transfer.address, |code| shortcuts.call_instead_of_jump(code, transfer, bytes(transfer)))
        }
    }
}

/// `start` is that of the lookup.
fn write_case(
    context: &Context,
    body: &mut Body,
    start: OldAddr,
    jump: &Inst,
    (key, table): (u16, Option<OldAddr>),
    ways: [Way; 2],
) {
    let tests = context.program.isa.case_tests().expect("a case comes from these");
    let (lookup, [hit, miss]) = (context.program.bytes(start..jump.end()), ways.map(|way| destination(way.to)));
    let mut site = *jump;
    site.address = start;
    let equal = body.recode(start, |code| tests.compare_index(code, lookup, key));
    let Some(table) = table else { return body.branch(&site, equal, [hit, miss], likelier(ways)) };
    let go_on_if = |body: &mut Body, equal| {
        let next = body.label(Origin::at(start));
        body.branch(&site, equal, [Destination::Label(next), miss], Likelier::Taken);
        body.place(next);
    };
    go_on_if(body, equal);
    let equal = body.add(start, |code| tests.compare_table(code, lookup, key, table));
    go_on_if(body, equal);
    body.copy(start..jump.address, &[]);
    body.jump(hit, None);
}
