//! Counts on a binary's blocks as a profile with graphs and hashes, which any build can use.

use rayon::prelude::*;

use super::counts::Counts;
use crate::profile::{
    BlockProfile, CallProfile, EdgeProfile, FunctionProfile, Identity, UNKNOWN_FUNCTION, add, fold_by_key,
};
use crate::program::{Cfg, FunctionId, Program};

/// `functions` are sorted by id; a pinned one has no graph. The result is tidy.
pub fn graphs(program: &Program, functions: &[(&Counts, Option<&Cfg>)], sampled: bool) -> Vec<FunctionProfile> {
    let build = program.build();
    let index = |id: FunctionId| {
        functions
            .binary_search_by_key(&id, |(counts, _)| counts.function)
            .map_or(UNKNOWN_FUNCTION, |index| index as u32)
    };
    let graph = |&(counts, cfg): &(&Counts, Option<&Cfg>)| {
        let function = program.function(counts.function);
        let (name, file) = (function.name.to_string(), function.file.to_string());
        let identity = Identity { name, file, hash: cfg.map_or(0, |cfg| cfg.hash), address: function.address };
        let mut profile =
            FunctionProfile { identity, build, sampled, entries: counts.entries, ..FunctionProfile::default() };
        let Some(cfg) = cfg else { return profile };
        let block = |(block, &count): (&crate::program::Block, &u64)| BlockProfile {
            offset: block.offset,
            instructions: block.instructions,
            hash: block.hash,
            count,
        };
        profile.blocks = cfg.blocks.iter().zip(&counts.blocks).map(block).collect();
        profile.edges =
            cfg.ids().flat_map(|from| cfg.successors(from).map(move |to| EdgeProfile { from, to, count: 0 })).collect();
        profile.edges.extend(&counts.edges);
        fold_by_key(&mut profile.edges, |edge| (edge.from, edge.to), |sum, edge| add(&mut sum.count, edge.count));
        for call in &counts.calls {
            let offset = call.site.saturating_sub(cfg.block(call.block).address) as u32;
            profile.calls.push(CallProfile {
                block: call.block,
                offset,
                callee: index(call.callee),
                count: call.count,
            });
        }
        profile
    };
    functions.par_iter().map(graph).collect()
}
