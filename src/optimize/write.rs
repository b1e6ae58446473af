//! Writes ordered nodes as a body.
//!
//! On the way, calls take the shortest road to the same place: through the slot instead of the linker's stub that
//! jumps through it, which keeps lazy binding and interposition as they are; and directly instead of through a slot
//! that cannot change.

use super::Context;
use super::graph::{End, Graph, Node, NodeId, Selection, To};
use crate::arch::{Code, Expected, Flow, Inst, Shortcuts, Space};
use crate::link::{Body, Destination, Label};
use crate::program::{Callee, Cfg};

const CACHE_LINE: u8 = 64;
/// Jump targets that run this often in a billion instructions may be aligned.
const ALIGNED_RATE: f64 = 10_000.0;

pub fn body<'a>(
    context: &'a Context<'a>,
    cfg: &'a Cfg,
    graph: &Graph,
    hot: &[NodeId],
    cold: &[NodeId],
    is_cold_part: bool,
) -> Body<'a> {
    let mut writer = Writer { context, body: Body::new(context.program, cfg) };
    for node in &graph.nodes[cfg.blocks.len()..] {
        writer.body.inlined_label(node.code.start, node.call);
    }
    for (at, &id) in hot.iter().enumerate() {
        if at > 0 && deserves_padding(context, graph, hot[at - 1], id) {
            writer.body.align(CACHE_LINE, context.settings.loop_padding, Label(id));
        }
        writer.write(id, graph.node(id));
    }
    if is_cold_part {
        writer.body.start_cold_part();
    }
    cold.iter().for_each(|&id| writer.write(id, graph.node(id)));
    writer.body
}

/// Whether a node is hot and mostly jumped to, so that padding before it is seldom run.
fn deserves_padding(context: &Context, graph: &Graph, previous: NodeId, id: NodeId) -> bool {
    let (previous, count) = (graph.node(previous), graph.node(id).count);
    context.settings.loop_padding > 0
        && context.is_frequent(count as f64, ALIGNED_RATE)
        && previous.end.ways(previous.count).all(|way| way.to != To::Node(id) || way.count < count / 5)
}

fn destination(to: To) -> Destination {
    match to {
        To::Node(node) => Destination::Label(Label(node)),
        To::Old(address) => Destination::Old(address),
    }
}

struct Writer<'a> {
    context: &'a Context<'a>,
    body: Body<'a>,
}

impl Context<'_> {
    /// The slot that the code at `target` does nothing but jump through.
    fn slot_behind(&self, target: u64) -> Option<(&'static dyn Shortcuts, u64)> {
        match self.program.callee_at(target) {
            Callee::Import(import) if import.is_pure => Some((self.shortcuts?, import.slot)),
            _ => None,
        }
    }

    fn write_call(&self, code: &mut Code, target: u64) {
        match self.slot_behind(target) {
            Some((shortcuts, slot)) => shortcuts.transfer_through(code, slot, true),
            None => self.program.isa.call(code, Space::Code.at(target)),
        }
    }

    /// Where a call goes, if there is a shorter way to get there.
    fn shorter_call(&self, site: &Inst) -> Option<u64> {
        match site.flow {
            Flow::Call => self.slot_behind(site.target).map(|_| site.target),
            Flow::IndirectCall if let Callee::Known(target) = self.program.callee(site) => Some(target),
            _ => None,
        }
    }
}

impl Writer<'_> {
    fn write(&mut self, id: NodeId, node: &Node) {
        let context = self.context;
        self.body.place(Label(id));
        let (mut done, mut first) = (node.code.start, 0);
        for (index, site) in node.sites.iter().enumerate() {
            if let Some(target) = context.shorter_call(site) {
                self.body.copy(done..site.address, &node.sites[first..index]);
                self.body.recode(site.address, |code| context.write_call(code, target));
                (done, first) = (site.end(), index + 1);
            }
        }
        self.body.copy(done..node.code.end, &node.sites[first..]);
        self.write_end(node.end, node.code.start);
    }

    /// `old` is what the node stands for.
    fn write_end(&mut self, end: End, old: u64) {
        let (context, body) = (self.context, &mut self.body);
        let (isa, bytes) = (context.program.isa, |inst: &Inst| context.program.bytes(inst.address..inst.end()));
        let shortcuts = || context.shortcuts.expect("only passes that need them make such nodes");
        match end {
            End::Final(block) => body.resume_after_trap(block),
            End::Jump { to: To::Old(target), original: Some(jump) }
                if let Some((shortcuts, slot)) = context.slot_behind(target) =>
            {
                body.recode(jump.address, |code| shortcuts.transfer_through(code, slot, false));
            }
            End::Jump { to: To::Old(target), original: Some(jump) } if jump.flow == Flow::IndirectJump => {
                body.recode(jump.address, |code| {
                    isa.branch(code, None, isa.abi().jump_size as u8, Space::Code.at(target))
                });
            }
            End::Jump { to, original } => body.jump(destination(to), original),
            End::Branch { original, ways } => {
                let place = (original.address, original.len);
                body.branch(
                    place,
                    original.condition(),
                    ways.map(|way| destination(way.to)),
                    ways[1].count > ways[0].count,
                );
            }
            End::Guard { site, expected, ways } => {
                let absolute = i32::try_from(expected).ok().filter(|_| !context.program.elf.is_position_independent());
                let expected =
                    absolute.map_or(Expected::Relative(expected), |address| Expected::Absolute(address as u32));
                let equal =
                    body.add(site.address, |code| shortcuts().compare_target(code, site, bytes(site), expected));
                body.branch(
                    (site.address, 0),
                    equal,
                    ways.map(|way| destination(way.to)),
                    ways[1].count > ways[0].count,
                );
            }
            End::Call { target, original, then } => {
                match original {
                    Some(site) => body.recode(site.address, |code| context.write_call(code, target)),
                    None => body.add(target, |code| context.write_call(code, target)),
                }
                body.jump(destination(then), None);
            }
            End::Select { selection, then } => {
                let is_fixed = context.program.has_low_addresses();
                match selection {
                    Selection::Code(target) if is_fixed => {
                        body.add(target, |code| shortcuts().select_fixed(code, Space::Code.at(target)))
                    }
                    Selection::Code(target) => {
                        body.add(target, |code| shortcuts().select(code, Space::Code.at(target)))
                    }
                    Selection::Operand(transfer) => {
                        body.add(transfer.address, |code| shortcuts().select_operand(code, transfer, bytes(transfer)));
                    }
                }
                body.jump(destination(then), None);
            }
            End::CallSelected { then } => {
                body.add(old, |code| shortcuts().call_selected(code));
                body.jump(destination(then), None);
            }
            End::CallIndirect { transfer, then } => {
                if transfer.flow == Flow::IndirectCall {
                    body.copy(transfer.address..transfer.end(), std::slice::from_ref(transfer));
                } else {
                    body.add(transfer.address, |code| {
                        shortcuts().call_instead_of_jump(code, transfer, bytes(transfer))
                    });
                }
                body.jump(destination(then), None);
            }
        }
    }
}
