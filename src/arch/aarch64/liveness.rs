//! Where registers are written, and whether they are read again.

use rustc_hash::FxHashMap;

use super::word::{ALL_REGISTERS, CALLER_SAVED, LINKER_REGISTERS, Registers, Word, Words, only};
use crate::arch::Flow;

/// Whether the `blr` at `index` may end a TLS descriptor sequence, whose callee keeps nearly every register.
pub fn is_descriptor_call(words: Words, index: usize) -> bool {
    let sets_argument = |word: Word| word.added_constant().is_some() && word.rd() == 0;
    index.checked_sub(1).is_some_and(|before| sets_argument(words.at(before)))
}

/// The last instruction before `index` that writes `register`, if control runs straight from there.
pub fn last_write(words: Words, index: usize, register: u32) -> Option<usize> {
    const WINDOW: usize = 24;
    let earlier = (index.saturating_sub(WINDOW)..index).rev();
    let mut straight =
        earlier.take_while(|&at| matches!(words.at(at).flow(), Flow::Next | Flow::Nop | Flow::Branch(_)));
    straight.find(|&at| words.at(at).effects().writes & only(register) != 0)
}

/// What counts as read where control goes out of sight.
#[derive(Clone, Copy)]
pub enum Beyond {
    Nothing,
    /// Everything that the calling convention does not give to linkers, and behind a jump what any piece of the
    /// function reads.
    AllThatMayMatter {
        read_in_function: Registers,
    },
}

/// Those of `registers` that some path from one of `starts` may read before it writes them.
pub fn live(words: Words, starts: impl IntoIterator<Item = usize>, registers: Registers, beyond: Beyond) -> Registers {
    let outside = match beyond {
        Beyond::Nothing => 0,
        Beyond::AllThatMayMatter { .. } => ALL_REGISTERS & !LINKER_REGISTERS,
    };
    let mut open: Vec<_> = starts.into_iter().map(|index| (index, registers)).collect();
    let (mut seen, mut live) = (FxHashMap::<usize, Registers>::default(), 0);
    while let Some((mut index, mut unsettled)) = open.pop() {
        let known = seen.entry(index).or_default();
        unsettled &= !*known & !live;
        *known |= unsettled;
        while unsettled != 0 {
            let Some(word) = words.get(index) else {
                live |= unsettled & outside;
                break;
            };
            let (effects, flow) = (word.effects(), word.flow());
            live |= unsettled & effects.reads;
            unsettled &= !effects.reads & !effects.writes;
            let inside = flow.is_direct().then(|| words.index_of(words.target(index))).flatten();
            match (flow, inside, beyond) {
                (Flow::Next | Flow::Nop | Flow::System, ..) => {}
                (Flow::Jump | Flow::Branch(_), Some(target), _) => open.push((target, unsettled)),
                // A table, a fragment or a linker's stub may lead back anywhere.
                (
                    Flow::IndirectJump | Flow::Jump | Flow::Branch(_),
                    _,
                    Beyond::AllThatMayMatter { read_in_function },
                ) => {
                    live |= unsettled & (outside | read_in_function);
                }
                _ => live |= unsettled & outside,
            }
            if flow == Flow::Call || (flow == Flow::IndirectCall && !is_descriptor_call(words, index)) {
                unsettled &= !CALLER_SAVED;
            }
            index += 1;
            match flow {
                // Each stretch is walked once for each register.
                Flow::Branch(_) | Flow::Call | Flow::IndirectCall => open.push((index, unsettled)),
                _ if flow.falls_through() => continue,
                _ => {}
            }
            break;
        }
    }
    live
}
