//! Doing the same to each of an application's files, of which there may be hundreds.

use rayon::prelude::*;

/// A larger file keeps all cores busy by itself, and two of them would need too much memory.
const SMALL: usize = 4 << 20;

/// Calls `work` with the index of each file. Small ones are done side by side.
pub fn map_files<R: Send>(sizes: impl Iterator<Item = usize>, work: impl Fn(usize) -> R + Sync) -> Vec<R> {
    let files = Vec::from_iter(sizes.enumerate());
    let batches = files.chunk_by(|one, next| one.1.max(next.1) <= SMALL);
    batches.flat_map(|batch| batch.par_iter().map(|&(index, _)| work(index)).collect::<Vec<_>>()).collect()
}
