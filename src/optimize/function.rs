//! Writes the new body of one function.

use super::{Settings, blocks};
use crate::emit::{Assembled, Body, Label};
use crate::matching::Annotated;
use crate::program::{BlockId, Exit, FunctionId, OUTSIDE, Pin, Program};

pub struct Rewritten {
    pub code: Assembled,
    pub entries: u64,
    pub instructions: u64,
    pub taken_before: u64,
    pub taken_after: u64,
    /// The callee, the offset in the new code and the count of each call.
    pub calls: Vec<(FunctionId, u32, u64)>,
}

pub fn rewrite(program: &Program, function: &Annotated, settings: &Settings) -> Result<Rewritten, Pin> {
    let cfg = &function.cfg;
    let (hot, cold) = (blocks::order_hot(function, &settings.weights), blocks::cold_worth_copying(function));
    let mut body = Body::new(program, cfg);
    hot.iter().for_each(|&id| write_block(&mut body, function, id));
    if !cold.is_empty() {
        body.start_cold_part();
        cold.iter().for_each(|&id| write_block(&mut body, function, id));
    }
    let (mut code, offsets) = body.assemble(|_, id| Label(id))?;
    code.align(16);
    let calls = function.calls.iter().map(|call| {
        let inside = call.site.saturating_sub(cfg.block(call.block).address);
        (call.callee, offsets[call.block as usize].map_or(0, |block| block.value + inside) as u32, call.count)
    });
    let mut followers = vec![OUTSIDE; cfg.blocks.len()];
    hot.windows(2).for_each(|pair| followers[pair[0] as usize] = pair[1]);
    Ok(Rewritten {
        code,
        entries: function.entries,
        instructions: function.executed_instructions(),
        taken_before: taken_branches(function, |id| cfg.block(id).next),
        taken_after: taken_branches(function, |id| followers[id as usize]),
        calls: calls.collect(),
    })
}

/// How many transfers between blocks are taken if `follower` gives the block that lies behind each.
fn taken_branches(function: &Annotated, follower: impl Fn(BlockId) -> BlockId) -> u64 {
    let is_indirect = |id| matches!(function.cfg.block(id).exit, Exit::Table | Exit::Indirect);
    let taken = function.edges.iter().filter(|edge| edge.to != follower(edge.from) || is_indirect(edge.from));
    taken.map(|edge| edge.count).fold(0, u64::saturating_add)
}

fn write_block(body: &mut Body, function: &Annotated, id: BlockId) {
    let (cfg, block) = (&function.cfg, function.cfg.block(id));
    body.place(Label(id));
    let sites = cfg.sites(id);
    match (block.exit, sites.split_last()) {
        (Exit::Jump, Some((jump, rest))) => {
            body.copy(block.address..jump.address, rest);
            body.jump(body.taken(id), Some(jump));
        }
        (Exit::Branch, Some((branch, rest))) => {
            body.copy(block.address..branch.address, rest);
            let is_next_likelier = function.edge(id, block.next) > function.blocks[id as usize] / 2;
            body.branch(branch, body.taken(id), body.next(id), is_next_likelier);
        }
        (exit, _) => {
            body.copy(block.address..block.end(), sites);
            if exit == Exit::Fall {
                body.jump(body.next(id), None);
            }
        }
    }
}
