//! Telling sampled branches from counted ones, which BOLT's formats write alike.
//!
//! Counters see no mispredictions, but neither do some samplers. What tells those apart is that a trace starts and ends
//! anywhere, so that hardly a block is left as often as it was entered.

/// `flows` has what entered and what left each of some blocks.
pub fn is_unbalanced(flows: impl Iterator<Item = (u64, u64)>) -> bool {
    let (mut unbalanced, mut all) = (0u64, 0u64);
    for (entered, left) in flows.filter(|&(entered, left)| entered > 0 && left > 0) {
        // Small counts agree by chance.
        let weight = u64::from(entered.max(left).ilog2());
        (unbalanced, all) = (unbalanced + if entered == left { 0 } else { weight }, all + weight);
    }
    // Counted flow is lost too: in exceptions, and where a fragment rejoins its parent.
    2 * unbalanced > all
}
