//! What a profile says, whatever file it came from.
//!
//! Formats differ in what they hang their counts on: blocks with hashes, symbol offsets, addresses, the compiler's
//! block ids or source lines. Only a binary can turn one into another, so a [`Profile`] has a part for each, and
//! merging needs no binary and loses nothing.

use std::collections::BTreeMap;

/// In place of a function's index: code that the profile does not list.
pub const UNKNOWN_FUNCTION: u32 = u32::MAX;
/// In place of an address: somewhere outside the binary.
pub const OUTSIDE: u64 = u64::MAX;

/// A block's content, in parts that survive ever larger edits. No part depends on an address or a register name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockHash {
    /// Operations, operand kinds and constants, in order.
    pub strict: u16,
    /// Operations alone, in any order, less those that only move values about.
    pub loose: u16,
    /// The comparison that decides the block's branch; 0 if it has none.
    pub test: u16,
    /// Callee names, strings and telling constants; 0 if the block has none.
    pub anchor: u16,
}

impl BlockHash {
    pub fn bits(self) -> u64 {
        u64::from(self.strict) << 48 | self.loose_bits()
    }

    /// All but the strict part.
    pub fn loose_bits(self) -> u64 {
        u64::from(self.loose) << 32 | u64::from(self.test) << 16 | u64::from(self.anchor)
    }

    pub fn from_bits(bits: u64) -> Self {
        let [strict, loose, test, anchor] = [48, 32, 16, 0].map(|shift| (bits >> shift) as u16);
        BlockHash { strict, loose, test, anchor }
    }
}

/// Who a function is: never its rank among functions of the same name.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Identity {
    /// The symbol name; empty in a stripped binary.
    pub name: String,
    /// The source file of a local symbol; otherwise empty.
    pub file: String,
    /// A hash of all blocks; 0 if unknown.
    pub hash: u64,
    /// The entry address in the profiled build; 0 if unknown.
    pub address: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockProfile {
    /// Bytes from the entry, counting the function's fragments as if they followed it without gaps.
    pub offset: u32,
    pub instructions: u32,
    pub hash: BlockHash,
    pub count: u64,
}

/// A transfer between two blocks of one function, named by index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EdgeProfile {
    pub from: u32,
    pub to: u32,
    pub count: u64,
}

/// A call or tail call, direct or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallProfile {
    pub block: u32,
    /// Bytes from the start of the block to the instruction.
    pub offset: u32,
    /// An index into [`Profile::functions`], or [`UNKNOWN_FUNCTION`].
    pub callee: u32,
    pub count: u64,
}

/// Counts on a function's own control-flow graph, fragments included. Block 0 is the entry.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FunctionProfile {
    pub identity: Identity,
    /// The same for all functions of one binary, and different for any other build or binary; 0 if unknown.
    pub build: u64,
    /// Whether the counts were estimated from samples, and so are on another scale than exact ones.
    pub sampled: bool,
    pub entries: u64,
    /// Every block, also those that never ran.
    pub blocks: Vec<BlockProfile>,
    /// Every direct edge, also those never taken, and the indirect ones that were.
    pub edges: Vec<EdgeProfile>,
    pub calls: Vec<CallProfile>,
}

/// How the counts of a BOLT profile were collected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Collection {
    #[default]
    Counters,
    BranchStacks,
    Samples,
}

/// Counts keyed by symbol and offset, as in BOLT's fdata.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OffsetProfile {
    pub collection: Collection,
    /// Recorded on BOLT's output and translated back, so a branch's source may be the start of its block.
    pub translated: bool,
    /// The sampled events, as perf names them.
    pub events: Vec<String>,
    pub symbols: Vec<SymbolProfile>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SymbolProfile {
    /// As BOLT writes it: `name`, `name/RANK` or `name/FILE/RANK`. Empty for everything outside the binary.
    pub name: String,
    /// The transfers that start in this symbol.
    pub branches: Vec<OffsetBranch>,
    pub samples: Vec<Sample>,
    pub loads: Vec<Load>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OffsetBranch {
    /// The offset of the branching instruction.
    pub from: u64,
    /// An index into [`OffsetProfile::symbols`].
    pub symbol: u32,
    pub to: u64,
    pub count: u64,
    pub mispredicted: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    pub at: u64,
    pub count: u64,
}

/// A sampled memory read. Layout has no use for it, but BOLT does, so merging keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Load {
    pub at: u64,
    /// An index into [`OffsetProfile::symbols`].
    pub symbol: u32,
    pub offset: u64,
    pub count: u64,
}

/// Counts on BOLT's blocks, as in its YAML. A compiler's `.cold` part is a function of its own here.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BoltProfile {
    pub collection: Collection,
    /// Block ids follow a depth-first walk instead of the addresses.
    pub depth_first: bool,
    /// Hashes are XXH3, which can be recomputed; otherwise only their offset bits are of use.
    pub xxh3: bool,
    pub events: Vec<String>,
    pub functions: Vec<BoltFunction>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BoltFunction {
    /// Spelled as [`SymbolProfile::name`].
    pub name: String,
    pub hash: u64,
    /// All blocks, listed or not.
    pub block_count: u32,
    pub entries: u64,
    pub external_entries: u64,
    pub blocks: Vec<BoltBlock>,
    pub edges: Vec<BoltEdge>,
    pub calls: Vec<BoltCall>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BoltBlock {
    pub id: u32,
    pub instructions: u32,
    /// The low 16 bits are the block's offset.
    pub hash: u64,
    /// Arrivals from outside the function.
    pub entries: u64,
    pub samples: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BoltEdge {
    pub from: u32,
    pub to: u32,
    pub count: u64,
    pub mispredicted: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BoltCall {
    pub block: u32,
    /// Bytes from the start of the block.
    pub offset: u32,
    /// An index into [`BoltProfile::functions`], or [`UNKNOWN_FUNCTION`].
    pub callee: u32,
    /// 0 for the callee's main entry, n for its n-th other one.
    pub entry: u32,
    pub count: u64,
    pub mispredicted: u64,
}

/// Counts keyed by position in one binary: a module of a perf recording, or pre-aggregated records.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recording {
    /// Where the binary ran from; empty if unknown.
    pub path: String,
    /// Possibly padded with zeros; empty if unknown.
    pub build_id: Vec<u8>,
    /// Positions are file offsets, not link-time addresses.
    pub file_offsets: bool,
    pub samples: Vec<Sample>,
    /// Taken branches. Either end may be [`OUTSIDE`].
    pub branches: Vec<Span>,
    /// Straight-line execution, up to the instruction at `to`.
    pub runs: Vec<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub from: u64,
    pub to: u64,
    pub count: u64,
}

/// One of the compiler's blocks, or a clone of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PropellerId {
    pub base: u32,
    /// 0 for the block itself.
    pub clone: u32,
}

/// Counts and layout keyed by the compiler's block ids, which `.llvm_bb_addr_map` ties to addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PropellerFunction {
    /// The name and its aliases.
    pub names: Vec<String>,
    /// The compile unit of a local function; otherwise empty.
    pub module: String,
    /// By base id.
    pub hashes: BTreeMap<u32, u64>,
    pub blocks: BTreeMap<PropellerId, u64>,
    pub edges: BTreeMap<(PropellerId, PropellerId), u64>,
    /// Layouts cannot be added up, so each is kept with the weight of the inputs that proposed it.
    pub plans: BTreeMap<PropellerPlan, u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PropellerPlan {
    pub clusters: Vec<Vec<PropellerId>>,
    pub clone_paths: Vec<Vec<u32>>,
    /// A block, and how many of its calls come before the target.
    pub prefetch_targets: Vec<(PropellerId, u32)>,
}

impl PropellerFunction {
    /// The layout with the most weight behind it.
    pub fn plan(&self) -> Option<&PropellerPlan> {
        self.plans.iter().max_by_key(|&(_, weight)| weight).map(|(plan, _)| plan)
    }
}

/// A source position within a function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    /// Lines after the function's declaration, modulo 65536.
    pub line: u16,
    pub discriminator: u32,
}

/// Counts keyed by source position, as in AutoFDO.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SourceFunction {
    pub name: String,
    /// Empty if unknown.
    pub file: String,
    pub entries: u64,
    pub body: SourceBody,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SourceBody {
    /// All samples, those of inlined callees included.
    pub total: u64,
    pub counts: BTreeMap<Place, u64>,
    /// Calls by place and callee.
    pub targets: BTreeMap<(Place, String), u64>,
    pub inlined: BTreeMap<(Place, String), SourceBody>,
}

impl SourceBody {
    /// The deepest inline stack that readers accept, since everything that walks a body recurses.
    pub const MAX_DEPTH: usize = 500;
}

/// The weights given to the inputs of one kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Emphasis {
    pub inputs: u64,
    pub weight: u64,
}

impl Emphasis {
    fn mean(self) -> f64 {
        if self.inputs == 0 { 1.0 } else { self.weight as f64 / self.inputs as f64 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Profile {
    pub functions: Vec<FunctionProfile>,
    pub offsets: Vec<OffsetProfile>,
    pub bolt: Vec<BoltProfile>,
    pub recordings: Vec<Recording>,
    pub propeller: Vec<PropellerFunction>,
    pub source: Vec<SourceFunction>,
    pub exact_emphasis: Emphasis,
    pub sampled_emphasis: Emphasis,
}

impl Profile {
    pub fn is_empty(&self) -> bool {
        !self.has_exact_counts() && !self.has_sampled_counts()
    }

    pub(super) fn has_exact_counts(&self) -> bool {
        self.functions.iter().any(|function| !function.sampled)
            || self.collections().any(|collection| collection == Collection::Counters)
    }

    pub(super) fn has_sampled_counts(&self) -> bool {
        self.functions.iter().any(|function| function.sampled)
            || self.collections().any(|collection| collection != Collection::Counters)
            || !(self.recordings.is_empty() && self.propeller.is_empty() && self.source.is_empty())
    }

    fn collections(&self) -> impl Iterator<Item = Collection> {
        self.offsets.iter().map(|part| part.collection).chain(self.bolt.iter().map(|part| part.collection))
    }

    /// The factors for exact and for sampled counts that give the two kinds an equal say, or the say that their
    /// inputs' mean weights ask for. Counters see billions of events where a sampler sees thousands.
    ///
    /// Merging keeps the kinds apart and this is applied last, which is why grouping cannot change a merge. Neither
    /// factor is below 1, so that no count is rounded away.
    pub fn balance(&self, exact_total: f64, sampled_total: f64) -> (f64, f64) {
        let ratio = exact_total * self.sampled_emphasis.mean() / (sampled_total * self.exact_emphasis.mean());
        if ratio.is_normal() { ((1.0 / ratio).max(1.0), ratio.max(1.0)) } else { (1.0, 1.0) }
    }
}

/// `count * factor`, saturating, and exact for a factor of 1.
pub fn scaled(count: u64, factor: f64) -> u64 {
    if factor == 1.0 { count } else { (count as f64 * factor).round() as u64 }
}

/// Adds to a count; sums saturate everywhere.
pub fn add(sum: &mut u64, count: u64) {
    *sum = sum.saturating_add(count);
}
