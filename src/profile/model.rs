//! What a profile says, whatever file it came from.

/// A block's content, in parts that survive ever larger edits. No part depends on an address or a register name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockHash {
    /// Operations, operand kinds and constants, in order.
    pub strict: u32,
    /// Operations alone, in any order.
    pub loose: u16,
    /// Callee names and telling constants; 0 if the block has none.
    pub anchor: u16,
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
    /// An index into [`Profile::functions`].
    pub callee: u32,
    pub count: u64,
}

/// Counts on a function's own control-flow graph, fragments included. Block 0 is the entry.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FunctionProfile {
    pub identity: Identity,
    pub entries: u64,
    /// Every block, also those that never ran.
    pub blocks: Vec<BlockProfile>,
    /// Every direct edge, also those never taken, and the indirect ones that were.
    pub edges: Vec<EdgeProfile>,
    pub calls: Vec<CallProfile>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Profile {
    pub functions: Vec<FunctionProfile>,
}
