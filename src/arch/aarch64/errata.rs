//! Two faults of the Cortex-A53 that compilers and linkers work around, and that new code must not bring back.

use super::AArch64;
use super::word::{PAGE, Word, Words, only};
use crate::address::NewAddr;
use crate::arch::{Errata, Flow, Inst};

fn starts_sequence(words: Words, index: usize) -> bool {
    let (page, later) = (words.at(index), |distance: usize| words.get(index + distance));
    let uses_page = |word: Word| word.unsigned_offset().is_some() && word.rn() == page.rd();
    let is_other_access = |word: Word| word.is_memory_access() && word.effects().writes & only(page.rd()) == 0;
    let runs_on = |word: Word| matches!(word.flow(), Flow::Next | Flow::Nop);
    page.is_adrp()
        && later(1).is_some_and(is_other_access)
        && (later(2).is_some_and(uses_page) || (later(2).is_some_and(runs_on) && later(3).is_some_and(uses_page)))
}

impl Errata for AArch64 {
    /// Erratum 843419: an `adrp` in the last two words of a page, then a load or store, at most one more instruction,
    /// and a load or store from the page, may access the wrong address.
    fn is_misplaced(&self, code: &[u8], address: NewAddr) -> bool {
        let (words, first_page_end) = (Words::of(code), (PAGE - address.get() % PAGE) as usize / 4);
        let ends = (first_page_end..words.len()).step_by(PAGE as usize / 4);
        ends.flat_map(|end| [end.checked_sub(2), end.checked_sub(1)])
            .flatten()
            .any(|index| starts_sequence(words, index))
    }

    /// Erratum 835769: a 64-bit multiply-accumulate right after a load or store may give a wrong result.
    fn must_not_follow(&self, before: &[u8], code: &[u8]) -> bool {
        let (first, second) = (Word::first(&before[before.len().saturating_sub(4)..]), Word::first(code));
        let accumulates = second.is(0xff00_0000, 0x9b00_0000) && matches!(second.bits(21, 3), 0 | 1 | 5);
        first.is_memory_access() && accumulates && second.ra() != 31
    }

    fn may_replace_instruction(&self, jump: &Inst) -> bool {
        jump.flow.is_direct_jump()
    }
}
