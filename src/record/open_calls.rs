//! The calls that a trace is within, so that it can give one up and go on behind it.

use super::blocks::{TracedBlockId, TracedBlocks};
use super::files::FileId;
use crate::address::RunningAddr;
use crate::arch::interpret::SavedRegisters;

pub struct OpenCall {
    pub return_address: RunningAddr,
    /// The caller's file, and its registers just after the call.
    pub file: FileId,
    pub registers: SavedRegisters,
    pub callee: TracedBlockId,
}

/// The innermost is last.
#[derive(Default)]
pub struct OpenCalls(Vec<OpenCall>);

impl OpenCalls {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn enter(&mut self, call: OpenCall) {
        self.0.push(call);
    }

    /// Takes note of an indirect jump, which may be a return.
    pub fn arrive(&mut self, target: RunningAddr, blocks: &mut TracedBlocks) {
        if let Some(call) = self.0.pop_if(|call| call.return_address == target) {
            blocks.blocks[call.callee].has_returned = true;
        }
    }

    /// The call to give up for a failure in `file`: that into the file, such as one of `free`, or else the innermost.
    /// Its callee must be known to return, since anything may follow a call of `abort`.
    pub fn give_up(&mut self, file: FileId, blocks: &TracedBlocks) -> Option<OpenCall> {
        let returns = |call: &OpenCall| blocks.blocks[call.callee].has_returned;
        let into_file = self.0.iter().rposition(|call| call.file != file && returns(call));
        let at = into_file.or_else(|| self.0.iter().rposition(returns))?;
        self.0.drain(at..).next()
    }
}
