//! Proves the routines that hand old addresses to `dladdr` and `backtrace_symbols`, and the jumps that lead to them.

use std::ops::Range;

use super::claims::Claims;
use super::findings::{Finding, Flaw, require};
use super::frames::{FrameRecord, FrameRecords};
use super::{rows, sealed};
use crate::address::{New, NewAddr, Old};
use crate::arch::Wrapper;
use crate::arch::check::{Action, Step};

pub struct Wrappers<'w> {
    claims: &'w Claims<'w>,
    found: Vec<(Range<NewAddr>, Wrapper)>,
}

impl<'w> Wrappers<'w> {
    /// Takes the records of wrappers off the end of `records`, and checks what they describe.
    pub fn find(
        claims: &'w Claims<'w>,
        frames: &FrameRecords<New>,
        records: &mut &[FrameRecord<New>],
        findings: &mut Vec<Finding>,
    ) -> Self {
        let mut this = Self { claims, found: Vec::new() };
        while let Some((record, rest)) =
            records.split_last().filter(|(record, _)| claims.span_at(record.start).is_none())
            && let Some((wrapper, routine)) =
                claims.checker.wrapper(claims.after.bytes_from(record.start), record.start)
            && routine.end == record.end()
        {
            let is_described = rows::follow_depths(claims.abi, frames, record, &routine.depths);
            findings.extend((!is_described).then(|| Flaw::UnwindRow.at(record.start)));
            findings.extend(this.check_table(wrapper.table).err());
            this.found.push((record.code(), wrapper));
            *records = rest;
        }
        this
    }

    pub fn code(&self) -> impl Iterator<Item = Range<NewAddr>> {
        self.found.iter().map(|found| found.0.clone())
    }

    /// Each pair has to stay within one function, and a return address has to lead to its own original.
    fn check_table(&self, table: NewAddr) -> Result<(), Finding> {
        let (claims, after) = (self.claims, self.claims.after.elf);
        let mut floor = NewAddr::ZERO;
        for place in table.steps(8) {
            let at = |place| after.relative_at(place, table).filter(|_| sealed::is_read_only(after, place));
            let (limit, old) = at(place)
                .zip(at(place + 4))
                .filter(|pair| floor < pair.0 && pair.0 <= table)
                .ok_or(Flaw::Names.at(place))?;
            let is_sound = old == table
                || claims.map.parts.floor(limit).is_some_and(|part| {
                    let old = old.in_input();
                    let site = claims.span_at(limit - 1).map(|span| claims.origin_in(span, limit - 1).outer());
                    let is_return = site.is_some_and(|site| old == site + 1 || old == claims.before.step(site).end);
                    part.code.start <= floor + 1 && limit < part.code.end && (old == part.function + 1 || is_return)
                });
            require(is_sound, Flaw::Names).map_err(|flaw| flaw.at(place))?;
            if limit == table {
                break;
            }
            floor = limit;
        }
        Ok(())
    }

    /// If `new` enters a wrapper: whether that is a right one for `old`, which goes through a slot.
    pub fn check_diversion(&self, old: &Step<Old>, new: &Step<New>) -> Option<Result<(), Flaw>> {
        let &(_, wrapper) = self.found.iter().find(|found| found.0.start == new.target)?;
        let (claims, end) = (self.claims, old.end.in_output());
        let slot = match (old.action, new.action) {
            (Action::CallThrough, Action::Call) if new.end == end => Some(old.target),
            (Action::JumpThrough, Action::Jump) if new.end <= end => Some(old.target),
            (Action::Leave, Action::Jump) => claims.checker.slot_of_stub(claims.before.elf, old.address),
            _ => None,
        };
        let slot = slot.filter(|&slot| wrapper.slot.is_none_or(|own| own == slot));
        let name = slot.and_then(|slot| claims.import_at(slot));
        let takes_list = match name {
            Some(b"dladdr" | b"dladdr1") => Some(false),
            Some(b"backtrace_symbols" | b"backtrace_symbols_fd") => Some(true),
            _ => None,
        };
        Some(require(takes_list == Some(wrapper.takes_list), Flaw::Names))
    }
}
