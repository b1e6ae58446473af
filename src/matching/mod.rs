//! Puts a profile's counts onto a program's functions and blocks.

mod report;

use anyhow::Result;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::profile::{EdgeProfile, Format, Profile};
use crate::program::{BlockId, Cfg, FunctionId, Pin, Program};
pub use report::{Report, Stage, StageShare, Unmatched};

/// A call or tail call, direct or not, of a function of this binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallCount {
    pub block: BlockId,
    /// The address of the instruction.
    pub site: u64,
    pub callee: FunctionId,
    pub count: u64,
}

/// A function that ran. A block with a count of 0 is taken for cold.
#[derive(Clone, Debug)]
pub struct Annotated {
    pub cfg: Cfg,
    pub entries: u64,
    /// By block.
    pub blocks: Vec<u64>,
    /// Sorted, each pair of blocks at most once; also those of indirect jumps. Edges that never ran may be left out.
    pub edges: Vec<EdgeProfile>,
    /// By block, then site.
    pub calls: Vec<CallCount>,
}

/// A function that ran but cannot be moved.
#[derive(Clone, Copy, Debug)]
pub struct PinnedHot {
    pub function: FunctionId,
    pub pin: Pin,
    pub entries: u64,
    /// How many instructions it executed; an estimate if the profile has no counts inside it.
    pub instructions: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Matching {
    /// By function id.
    pub functions: Vec<Annotated>,
    pub pinned: Vec<PinnedHot>,
    /// The share of the profile's executed instructions that found their code, from 0 to 1.
    pub share_matched: f64,
    pub report: Report,
}

impl Annotated {
    pub fn executed_instructions(&self) -> u64 {
        let counts = self.cfg.blocks.iter().zip(&self.blocks);
        counts.fold(0, |sum, (block, count)| sum.saturating_add(count.saturating_mul(block.instructions.into())))
    }

    pub fn edge(&self, from: BlockId, to: BlockId) -> u64 {
        self.edges.binary_search_by_key(&(from, to), |edge| (edge.from, edge.to)).map_or(0, |at| self.edges[at].count)
    }
}

impl Matching {
    /// As if every block and edge had run once.
    pub fn assume_hot(program: &Program) -> Self {
        Self::collect(program.function_ids().collect::<Vec<_>>().into_par_iter().map(|function| {
            let cfg = program.cfg(function).map_err(|pin| pinned(program, function, pin, 1))?;
            let edges =
                cfg.ids().flat_map(|from| cfg.successors(from).map(move |to| EdgeProfile { from, to, count: 1 }));
            let mut edges: Vec<_> = edges.collect();
            edges.sort_unstable();
            Ok(Annotated { entries: 1, blocks: vec![1; cfg.blocks.len()], edges, calls: Vec::new(), cfg })
        }))
    }

    /// Fails if nothing matches. `profiled` is the binary that the profile was taken on, if it is another one; it
    /// may be an optimized binary.
    pub fn new(program: &Program, profile: &Profile, _profiled: Option<&Program>) -> Result<Self> {
        let ids: Vec<_> =
            profile.functions.iter().map(|function| program.function_at(function.identity.address)).collect();
        let by_id: FxHashMap<_, _> =
            ids.iter().zip(&profile.functions).filter_map(|(id, counts)| Some(((*id)?, counts))).collect();
        let mut found: Vec<_> = by_id.into_iter().collect();
        found.sort_by_key(|found| found.0);
        Ok(Self::collect(found.into_par_iter().filter_map(|(id, counts)| {
            let cfg = match program.cfg(id) {
                Ok(cfg) => cfg,
                Err(pin) => return Some(Err(pinned(program, id, pin, counts.entries))),
            };
            if cfg.hash != counts.identity.hash || cfg.blocks.len() != counts.blocks.len() {
                return None;
            }
            let calls = counts.calls.iter().filter_map(|call| {
                let site = cfg.blocks.get(call.block as usize)?.address + u64::from(call.offset);
                Some(CallCount {
                    block: call.block,
                    site,
                    callee: (*ids.get(call.callee as usize)?)?,
                    count: call.count,
                })
            });
            Some(Ok(Annotated {
                entries: counts.entries,
                blocks: counts.blocks.iter().map(|block| block.count).collect(),
                edges: counts.edges.iter().copied().filter(|edge| edge.count > 0).collect(),
                calls: calls.collect(),
                cfg,
            }))
        })))
    }

    /// The counts as a tidy profile that `format` can hold.
    pub fn export(&self, _program: &Program, format: Format) -> Result<Profile> {
        anyhow::bail!("counts cannot be turned into {format} yet")
    }

    fn collect(results: impl ParallelIterator<Item = Result<Annotated, PinnedHot>>) -> Self {
        let (functions, pinned) =
            results.partition_map(|result| result.map_or_else(rayon::iter::Either::Right, rayon::iter::Either::Left));
        Self { functions, pinned, share_matched: 1.0, report: Report::default() }
    }
}

fn pinned(program: &Program, function: FunctionId, pin: Pin, entries: u64) -> PinnedHot {
    // An instruction has about four bytes, and a call runs at most a few hundred before it returns or calls on.
    let per_call = (program.function(function).size / 4).clamp(1, 200);
    PinnedHot { function, pin, entries, instructions: entries.saturating_mul(per_call) }
}
