//! The code that start files add to every binary. It has no unwind entries, but runs only once.

use std::ops::Range;

use object::elf as abi;

use super::loaded::Loaded;
use crate::address::{AddrRange, OldAddr, RangeMap};
use crate::arch::Flow;

/// None of their routines is longer.
const LONGEST: u64 = 160;

impl Loaded<'_> {
    /// `.init`, `.fini`, and the short routines without loops that the loader calls, with such callees.
    pub(super) fn start_up_code(&self) -> RangeMap<Range<OldAddr>> {
        let kinds = [abi::SHT_INIT_ARRAY, abi::SHT_FINI_ARRAY];
        let arrays = self.elf.sections.iter().filter(|section| kinds.contains(&section.kind));
        let slots = arrays.flat_map(|array| array.address.span(array.data.len() as u64).every(8));
        let pieced = [".init", ".fini"].into_iter().filter_map(|name| self.elf.section(name));
        let mut code: Vec<_> = pieced.filter(|section| section.is_code()).map(|section| section.addresses()).collect();
        let hooks = slots.filter_map(|slot| self.pointer_at(slot)).chain([self.elf.entry()]);
        code.extend(hooks.filter_map(|hook| self.short_routine(hook)));
        let transfers = code.iter().flat_map(|own| {
            self.scan(own).insts.into_iter().filter(|inst| inst.flow.is_direct() && !own.contains(&inst.target))
        });
        let callees: Vec<_> = transfers.filter_map(|inst| self.short_routine(inst.target)).collect();
        code.extend(callees);
        code.sort_by_key(|code| code.start);
        code.dedup_by(|next, kept| next.start < kept.end);
        RangeMap::new(code)
    }

    /// The code from `start` to the padding behind its last way out, unless it has bounds or a loop.
    fn short_routine(&self, start: OldAddr) -> Option<Range<OldAddr>> {
        let is_unknown =
            |at: OldAddr| self.code.contains(at) && self.region_at(at).is_none_or(|id| !self.is_bounded(id));
        let unknown_at = |at: OldAddr| (at - start < LONGEST && is_unknown(at)).then(|| self.inst_at(at)).flatten();
        let mut insts = std::iter::successors(unknown_at(start), |inst| unknown_at(inst.end()));
        let mut furthest = start;
        let last = loop {
            let inst = insts.next().filter(|inst| inst.flow != Flow::Invalid)?;
            if inst.flow.is_direct_jump() && (start..=inst.address).contains(&inst.target) {
                return None;
            } else if inst.flow.is_branch() {
                furthest = furthest.max(inst.target);
            } else if !inst.flow.falls_through() && inst.address >= furthest {
                break inst;
            }
        };
        // mold fills gaps with zeros.
        let is_filler = |bytes: &[u8]| self.isa.is_padding(bytes) || bytes.iter().all(|&byte| byte == 0);
        Some(start..insts.take_while(|inst| is_filler(self.bytes(inst.code()))).last().unwrap_or(last).end())
    }

    /// The share of the code that lies in regions with true bounds, or in the short gaps that follow them. The linker's
    /// stubs and the code of start files do not count.
    pub fn share_understood(&self) -> f64 {
        const LONGEST_PADDING: u64 = 64;
        let start_up = self.start_up_code();
        let size = |id| {
            let (code, gap) = (&self.region(id).code, self.code.gap_after(id));
            let padding = gap.start..start_up.from(gap.start).first().map_or(gap.end, |next| next.start.min(gap.end));
            code.size() + if padding.size() < LONGEST_PADDING { padding.size() } else { 0 }
        };
        let bounded =
            self.code.ids().filter(|&id| self.is_bounded(id) && start_up.at(self.region(id).code.start).is_none());
        let total = |all: &[Range<OldAddr>]| all.iter().map(AddrRange::size).sum::<u64>();
        let own = total(&self.code.sections).saturating_sub(total(&start_up));
        if own == 0 { 1.0 } else { (bounded.map(size).sum::<u64>() as f64 / own as f64).min(1.0) }
    }
}
