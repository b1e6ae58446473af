//! What a profile says, whatever file it came from.
//!
//! Formats differ in what they hang their counts on: blocks with hashes, addresses, the compiler's block ids or source
//! lines. Only a binary can turn one into another, so a [`Profile`] has a part for each, and merging needs no binary
//! and loses nothing. Below each type, `summed!` names the fields that add up, and the key under which they do.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use super::loss::Loss;
use super::sum::{ByBlock, ByRecord, Keyed, Listed, RecordId, Sum, add, summed};
use super::wire::Wire;
use crate::address::OldAddr;
use crate::program::{Block, BlockHash, BlockId, Function};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Profile<X> {
    pub functions: ByRecord<FunctionProfile>,
    pub extension: X,
    pub recordings: Vec<Recording>,
    pub propeller: Vec<PropellerFunction>,
    pub source: Vec<SourceFunction>,
    pub exact_inputs: InputWeights,
    pub sampled_inputs: InputWeights,
    /// Of the counter files that were read. They are not stored.
    pub losses: BTreeSet<Loss>,
}
summed!(Profile<X> { functions, extension, recordings, propeller, source, exact_inputs, sampled_inputs, losses });

/// The parts of a profile that only another tool has. They are defined beside the rest of what exists for that tool.
pub trait Extension: Sum + Wire + Default + Sync {
    /// That of each part which holds counts.
    fn accuracies(&self) -> impl Iterator<Item = Accuracy>;
}

/// Counters see billions of events where a sampler sees thousands, so the two are on different scales.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Accuracy {
    #[default]
    Exact,
    Sampled,
}

impl<X: Extension> Profile<X> {
    /// Sentences for the user.
    pub fn warnings(&self) -> Vec<String> {
        self.losses.iter().map(Loss::to_string).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.accuracies().next().is_none()
    }

    pub fn accuracies(&self) -> impl Iterator<Item = Accuracy> {
        let has_samples = !(self.recordings.is_empty() && self.propeller.is_empty() && self.source.is_empty());
        let graphs = self.functions.iter().map(|function| function.accuracy);
        graphs.chain(self.extension.accuracies()).chain(has_samples.then_some(Accuracy::Sampled))
    }

    pub fn inputs(&mut self, accuracy: Accuracy) -> &mut InputWeights {
        if accuracy == Accuracy::Exact { &mut self.exact_inputs } else { &mut self.sampled_inputs }
    }

    /// The factors for exact and for sampled counts that give the two kinds an equal say, or the say that their
    /// inputs' mean weights ask for.
    ///
    /// Merging keeps the kinds apart and this is applied last, which is why grouping cannot change a merge. Neither
    /// factor is below 1, so that no count is rounded away.
    pub fn balance(&self, exact_total: f64, sampled_total: f64) -> (f64, f64) {
        let mean =
            |inputs: InputWeights| if inputs.files == 0 { 1.0 } else { inputs.weight as f64 / inputs.files as f64 };
        let ratio = exact_total * mean(self.sampled_inputs) / (sampled_total * mean(self.exact_inputs));
        if ratio.is_normal() { ((1.0 / ratio).max(1.0), ratio.max(1.0)) } else { (1.0, 1.0) }
    }
}

/// How many inputs of one accuracy were merged, and the sum of their weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct InputWeights {
    pub files: u64,
    pub weight: u64,
}

impl Sum for InputWeights {
    fn absorb(&mut self, other: &mut Self) {
        add(&mut self.files, other.files);
        add(&mut self.weight, other.weight);
    }

    fn each_count(&mut self, visit: &mut impl FnMut(&mut u64)) {
        visit(&mut self.weight);
    }
}

/// Counts on a function's own control-flow graph, fragments included. Block 0 is the entry.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FunctionProfile {
    pub identity: Identity,
    /// The same for all functions of one binary, and different for any other build or binary; 0 if unknown.
    pub build: u64,
    pub accuracy: Accuracy,
    pub entries: u64,
    /// Every block, also those that never ran.
    pub blocks: ByBlock<BlockProfile>,
    /// Every direct edge, also those never taken, and the indirect ones that were.
    pub edges: Vec<EdgeProfile>,
    pub calls: Vec<CallProfile>,
}
summed!(FunctionProfile { entries, blocks, edges, calls });

impl Keyed for FunctionProfile {
    fn compare_keys(&self, other: &Self) -> Ordering {
        let shape = |block: &BlockProfile| (block.offset, block.instructions, block.hash);
        let [own, others] = [self, other].map(|it| (it.build, it.accuracy, it.identity.address, &it.identity));
        own.cmp(&others).then_with(|| self.blocks.iter().map(shape).cmp(other.blocks.iter().map(shape)))
    }
}

impl Listed for FunctionProfile {
    fn references(&mut self) -> impl Iterator<Item = &mut RecordId> {
        self.calls.iter_mut().flat_map(|call| &mut call.callee)
    }
}

/// Who a function is: never its rank among functions of the same name.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    /// The symbol name; empty in a stripped binary.
    pub name: String,
    /// The source file of a local symbol; otherwise empty.
    pub file: String,
    /// A hash of all blocks; 0 if unknown.
    pub hash: u64,
    /// The entry in the profiled build.
    pub address: OldAddr,
}

impl Identity {
    pub fn of(function: &Function, hash: u64) -> Self {
        Identity { name: function.name.to_string(), file: function.file.to_string(), hash, address: function.address }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockProfile {
    /// Bytes from the entry, counting the function's fragments as if they followed it without gaps.
    pub offset: u32,
    pub instructions: u32,
    pub hash: BlockHash,
    pub count: u64,
}
summed!(BlockProfile { count });

impl BlockProfile {
    pub fn of(block: &Block, count: u64) -> Self {
        BlockProfile { offset: block.offset, instructions: block.instructions, hash: block.hash, count }
    }

    pub fn executed_instructions(&self) -> f64 {
        self.count as f64 * f64::from(self.instructions)
    }
}

/// A transfer between two blocks of one function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EdgeProfile {
    pub from: BlockId,
    pub to: BlockId,
    pub count: u64,
}
summed!(EdgeProfile { count } by |edge| (edge.from, edge.to));

/// A call or tail call, direct or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallProfile {
    pub block: BlockId,
    /// Bytes from the start of the block to the instruction.
    pub offset: u32,
    /// `None` for code that the profile does not list.
    pub callee: Option<RecordId>,
    pub count: u64,
}
summed!(CallProfile { count } by |call| (call.block, call.offset, call.callee.is_none(), call.callee));

/// Counts keyed by position in one binary, such as a module of a perf recording.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recording {
    /// Where the binary ran from; empty if unknown.
    pub path: String,
    /// Possibly padded with zeros; empty if unknown.
    pub build_id: Vec<u8>,
    /// Positions are file offsets, not link-time addresses.
    pub file_offsets: bool,
    pub samples: BTreeMap<Position, u64>,
    /// Taken branches, by source and target.
    pub branches: BTreeMap<(Position, Position), u64>,
    /// Straight-line execution, by its first and last instruction.
    pub runs: BTreeMap<(Position, Position), u64>,
}
summed!(Recording { samples, branches, runs } by |it| (&it.build_id, &it.path, it.file_offsets));

/// A file offset or an address, as its [`Recording`] says, or else somewhere outside the binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position(pub(super) u64);

impl Position {
    pub const OUTSIDE: Self = Self(u64::MAX);

    pub fn new(number: u64) -> Self {
        Self(number)
    }

    pub fn inside(self) -> Option<u64> {
        (self != Self::OUTSIDE).then_some(self.0)
    }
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

impl PropellerFunction {
    /// The opcode and neighbour parts of a block's hash, which alone are the same in two builds of the same code.
    pub const STABLE_HASH_BITS: u64 = 0xffff_0000_ffff_0000;

    /// The layout with the most weight behind it.
    pub fn plan(&self) -> Option<&PropellerPlan> {
        self.plans.iter().max_by_key(|&(_, weight)| weight).map(|(plan, _)| plan)
    }
}

impl Sum for PropellerFunction {
    fn absorb(&mut self, other: &mut Self) {
        self.hashes = std::mem::take(&mut self.hashes).max(std::mem::take(&mut other.hashes));
        self.blocks.absorb(&mut other.blocks);
        self.edges.absorb(&mut other.edges);
        self.plans.absorb(&mut other.plans);
    }

    fn each_count(&mut self, visit: &mut impl FnMut(&mut u64)) {
        self.blocks.values_mut().chain(self.edges.values_mut()).chain(self.plans.values_mut()).for_each(visit);
    }
}

impl Keyed for PropellerFunction {
    fn compare_keys(&self, other: &Self) -> Ordering {
        let stable = |(&id, &hash): (&u32, &u64)| (id, hash & Self::STABLE_HASH_BITS);
        ((&self.names, &self.module).cmp(&(&other.names, &other.module)))
            .then_with(|| self.hashes.iter().map(stable).cmp(other.hashes.iter().map(stable)))
    }
}

/// One of the compiler's blocks, or a clone of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PropellerId {
    pub base: u32,
    /// 0 for the block itself.
    pub clone: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PropellerPlan {
    pub clusters: Vec<Vec<PropellerId>>,
    pub clone_paths: Vec<Vec<u32>>,
    /// A block, and how many of its calls come before the target.
    pub prefetch_targets: Vec<(PropellerId, u32)>,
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
summed!(SourceFunction { entries, body } by |function| (&function.name, &function.file));

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SourceBody {
    /// All samples, those of inlined callees included.
    pub total: u64,
    pub counts: BTreeMap<SourceLine, u64>,
    /// Calls by line and callee.
    pub targets: BTreeMap<(SourceLine, String), u64>,
    pub inlined: BTreeMap<(SourceLine, String), SourceBody>,
}
summed!(SourceBody { total, counts, targets, inlined });

impl SourceBody {
    /// The deepest inline stack that readers accept, since everything that walks a body recurses.
    pub const MAX_DEPTH: usize = 500;
}

/// A source position within a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceLine {
    /// Lines after the function's declaration, modulo 65536.
    pub line: u16,
    pub discriminator: u32,
}
