//! Puts a profile's counts onto a program's functions and blocks. `docs/matching.md` gives the overview.
//!
//! Each part of a profile has a module that ties its keys to code. What names no code of its own build, such as an
//! address, is tied to the profiled binary first and so becomes a graph with hashes, which `graphs` matches to any
//! other build.

mod acyclic;
mod attach;
mod attached;
mod bare;
mod block_map;
mod blocks;
pub mod callees;
mod circulation;
pub mod code;
mod counts;
mod divide;
mod export;
mod functions;
mod graph;
mod graphs;
mod inference;
mod kinship;
mod learning;
mod observations;
mod odds;
mod propeller;
mod recordings;
mod report;
mod result;
mod retrace;
mod samples;
mod source;
mod stale;
mod tally;
mod target;
mod thin;
mod thinness;

pub use attach::Attach;
pub use attached::{Attached, INSTRUCTIONS_PER_BRANCH, MatchStage, RecordMatch, SAMPLE_WEIGHT};
pub use bare::BareMatching;
pub use counts::{CallCount, FunctionCounts};
pub use divide::{Claimant, OwnPart, divide};
pub use export::{export_graphs, export_propeller};
pub use graphs::GraphMatcher;
pub use observations::Observations;
pub use odds::static_odds;
pub use report::{MatchReport, StageShare, Unmatched};
pub use result::{Annotated, Matching, PinnedHot};
pub use tally::{EdgeTally, Precision};
pub use target::MatchTarget;
