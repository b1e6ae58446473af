//! Lays the code that ran out anew.

mod blocks;
mod function;

use anyhow::Result;
use rayon::prelude::*;

use crate::elf::Output;
use crate::emit::{Assembled, Extras, Linker, Purpose};
use crate::layout;
use crate::matching::{Matching, PinnedHot};
use crate::program::{FunctionId, Program};
use function::Rewritten;

/// The defaults are the fastest safe settings.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Whether `&f` may yield the copy of `f`, where every holder of the address is known.
    pub moves_addresses: bool,
    pub weights: layout::Weights,
}

impl Default for Settings {
    fn default() -> Self {
        Self { moves_addresses: true, weights: layout::Weights::default() }
    }
}

/// Counts are those that the profile predicts.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub moved: Vec<FunctionId>,
    /// The functions that ran and were left alone, hottest first.
    pub pinned: Vec<PinnedHot>,
    /// Of the instructions that ran in matched functions.
    pub executed_share_moved: f64,
    /// Jumps and branches within moved functions.
    pub taken_branches_before: u64,
    pub taken_branches_after: u64,
    pub hot_bytes: u64,
}

pub struct Optimized<'a> {
    pub output: Output<'a>,
    pub summary: Summary,
}

pub fn optimize<'a>(program: &'a Program<'a>, matching: Matching, settings: &Settings) -> Result<Optimized<'a>> {
    program.ensure_rewritable()?;
    let mut summary = Summary { pinned: matching.pinned, ..Summary::default() };
    let results = matching.functions.into_par_iter().map(|function| {
        let (id, entries, instructions) = (function.cfg.function, function.entries, function.executed_instructions());
        let pin = program.function(id).pinned.map_or(Ok(()), Err);
        let rewritten = pin.and_then(|()| function::rewrite(program, &function, settings));
        rewritten.map_err(|pin| PinnedHot { function: id, pin, entries, instructions })
    });
    let mut rewritten = Vec::new();
    for result in results.collect::<Vec<_>>() {
        match result {
            Ok(function) => rewritten.push(function),
            Err(pinned) => summary.pinned.push(pinned),
        }
    }
    summary.add(&rewritten);
    let ordered = order_functions(program, rewritten);
    let linker = Linker::new(program, ordered, Purpose::Release { moves_addresses: settings.moves_addresses })?;
    Ok(Optimized { output: linker.finish(Extras::default())?, summary })
}

impl Summary {
    fn add(&mut self, functions: &[Rewritten]) {
        let sum = |of: fn(&Rewritten) -> u64| functions.iter().map(of).fold(0, u64::saturating_add);
        self.moved = functions.iter().map(|function| function.code.function).collect();
        self.taken_branches_before = sum(|function| function.taken_before);
        self.taken_branches_after = sum(|function| function.taken_after);
        self.hot_bytes = sum(|function| function.code.hot_size().into());
        self.pinned.sort_by_key(|pinned| (std::cmp::Reverse(pinned.instructions), pinned.function));
        let moved = sum(|function| function.instructions) as f64;
        let total = moved + self.pinned.iter().map(|pinned| pinned.instructions as f64).sum::<f64>();
        self.executed_share_moved = if total > 0.0 { moved / total } else { 0.0 };
    }
}

fn order_functions(program: &Program, functions: Vec<Rewritten>) -> Vec<Assembled> {
    let mut indices = vec![None; program.functions.len()];
    for (function, index) in functions.iter().zip(0..) {
        indices[function.code.function.0 as usize] = Some(index);
    }
    let nodes: Vec<_> = functions
        .iter()
        .map(|function| layout::Node { size: function.code.hot_size(), count: function.entries })
        .collect();
    let mut calls = Vec::new();
    for (function, from) in functions.iter().zip(0..) {
        calls.extend(function.calls.iter().filter_map(|&(callee, offset, count)| {
            Some(layout::Call { from, to: indices[callee.0 as usize]?, offset, count })
        }));
    }
    let mut functions: Vec<_> = functions.into_iter().map(|function| Some(function.code)).collect();
    layout::order_functions(&nodes, &calls).into_iter().filter_map(|index| functions[index as usize].take()).collect()
}
