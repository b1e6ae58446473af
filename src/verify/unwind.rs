//! Proves that unwinding from each new instruction does what unwinding from its origin does.
//!
//! The unwind rules and the handling of exceptions of a function are step functions of the address. Along a span it is
//! enough to compare them wherever either side steps.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use gimli::Pointer;
use rustc_hash::FxHashMap;

use super::claims::Claims;
use super::findings::{Finding, Flaw, require};
use super::frames::{FrameKind, FrameRecord, FrameRecords};
use super::handlers::{ExceptionTable, Handling, TableForm};
use super::rows::{self, RowDigest};
use super::tally::Tally;
use crate::address::{Addr, Located, New, NewAddr, Old, OldAddr, RangeMap, Space};
use crate::arch::check::Action;
use crate::elf::Elf;
use crate::map::{Part, Span, SpanKind};

/// What one record says.
#[derive(Default)]
struct Description<S: Space> {
    code: Range<Addr<S>>,
    kind: FrameKind,
    personality: Option<Pointer>,
    /// Of its exception table, if it has one.
    form: Option<TableForm>,
    rows: RangeMap<(Addr<S>, RowDigest)>,
    handling: RangeMap<(Addr<S>, Handling<S>)>,
}

impl<S: Space> Description<S> {
    fn read(&mut self, elf: &Elf<S>, frames: &FrameRecords<S>, record: &FrameRecord<S>) -> Result<()> {
        let fde = frames.fde(record).context("unreadable")?;
        (self.code, self.personality) = (record.code(), fde.personality());
        self.kind = frames.kind(fde.cie());
        rows::read(frames, &fde, &mut self.rows)?;
        self.handling.clear();
        self.form = None;
        let Some(lsda) = frames.lsda(&fde) else {
            self.handling.push((record.start, Handling::Pass));
            return Ok(());
        };
        let mut table = ExceptionTable::new(elf, record, lsda)?;
        self.form = Some(table.form());
        table.read_handling(&mut self.handling)?;
        ensure!(table.is_read_to_its_end() || elf.section(crate::map::SECTION).is_none(), "out of order");
        Ok(())
    }
}

/// The steps from the one that holds at `address` on.
fn steps_from<T: Located>(steps: &RangeMap<T>, address: T::Key) -> &[T] {
    &steps[steps.up_to(address).len().saturating_sub(1)..]
}

/// New code, and old code that all has one record.
#[derive(Clone, Copy)]
struct Correspondence {
    new: NewAddr,
    old: OldAddr,
    len: u64,
    /// Whether the old address advances with the new one.
    is_copy: bool,
}

impl Correspondence {
    fn compare<N, O>(
        &self,
        new: &RangeMap<(NewAddr, N)>,
        old: &RangeMap<(OldAddr, O)>,
        mut check: impl FnMut(&N, &O) -> Result<(), Flaw>,
    ) -> Result<(), Finding> {
        let (mut new, mut old, mut offset) = (steps_from(new, self.new), steps_from(old, self.old), 0);
        while offset < self.len {
            let origin = self.old + if self.is_copy { offset } else { 0 };
            check(&new[0].1, &old[0].1).map_err(|flaw| flaw.at(self.new + offset).of(origin))?;
            let next_new = new.get(1).map_or(u64::MAX, |step| step.0 - self.new);
            let next_old = old.get(1).filter(|_| self.is_copy).map_or(u64::MAX, |step| step.0 - self.old);
            offset = next_new.min(next_old);
            new = &new[usize::from(next_new == offset)..];
            old = &old[usize::from(next_old == offset)..];
        }
        Ok(())
    }
}

/// Checks parts one after another. It keeps the old descriptions while the parts belong to the same function.
pub struct Unwinding<'c> {
    claims: &'c Claims<'c>,
    new_frames: &'c FrameRecords<'c, New>,
    /// The personality routines whose functions must not have copies.
    untested: &'c [Pointer],
    new: Description<New>,
    /// The first are those of `function`; the others are kept for their memory.
    old: Vec<Description<Old>>,
    /// The index of each of the former, by its start.
    known: FxHashMap<OldAddr, usize>,
    function: OldAddr,
}

impl<'c> Unwinding<'c> {
    pub fn new(claims: &'c Claims<'c>, new_frames: &'c FrameRecords<'c, New>, untested: &'c [Pointer]) -> Self {
        Self {
            claims,
            new_frames,
            untested,
            new: Description::default(),
            old: Vec::new(),
            known: FxHashMap::default(),
            function: OldAddr::ZERO,
        }
    }

    /// `record` is the one for `part`, and `depths` say where its code has pushed more than the original.
    pub fn check_part(
        &mut self,
        part: &Part,
        record: &FrameRecord<New>,
        depths: &RangeMap<(NewAddr, u32)>,
        tally: &mut Tally,
    ) -> Result<(), Finding> {
        if std::mem::replace(&mut self.function, part.function) != part.function {
            self.known.clear();
        }
        let read = self.new.read(self.claims.after.elf, self.new_frames, record);
        read.map_err(|_| Flaw::UnwindRecord.at(part.code.start).of(part.function))?;
        tally.report.unwind_rows += self.new.rows.len() as u64;
        tally.report.landing_pads +=
            self.new.handling.iter().filter(|step| matches!(step.1, Handling::Pad { .. })).count() as u64;
        let mut previous = None;
        for span in self.claims.map.spans_of(part) {
            match (span.kind, previous) {
                (SpanKind::Added, Some(previous)) if span.old.call.is_none() && self.keeps_rules_of(previous, span) => {
                }
                _ => {
                    let depth = depths.floor(span.new);
                    previous = Some(self.check_span(span, depth.map_or(0, |depth| depth.1))?);
                }
            }
        }
        Ok(())
    }

    /// A jump that was added to leave the function has no origin inside it, and what follows a call that never
    /// returns may be anything. Such a jump may keep the rules of the old instruction at `previous`, which it follows.
    fn keeps_rules_of(&self, previous: (usize, OldAddr), span: &Span) -> bool {
        let (old, stretch) = (
            &self.old[previous.0],
            Correspondence { new: span.new, old: previous.1, len: span.len.into(), is_copy: false },
        );
        !old.code.contains(&span.old.at)
            && matches!(self.claims.after.step(span.new).action, Action::Jump | Action::JumpThrough | Action::Nop)
            && stretch.compare(&self.new.rows, &old.rows, |new, old| require(new == old, Flaw::UnwindRow)).is_ok()
    }

    /// Returns the description and the old address that were last compared.
    fn check_span(&mut self, span: &Span, depth: u32) -> Result<(usize, OldAddr), Finding> {
        // An inlined callee has no frame, so its caller's is the innermost.
        let (old, is_copy) = (span.old.outer(), span.old.call.is_none() && span.kind == SpanKind::Copy);
        let mut rest = Correspondence { new: span.new, old, len: span.len.into(), is_copy };
        loop {
            let index = self.describe(rest.old).ok_or(Flaw::UnwindRecord.at(rest.new).of(rest.old))?;
            let len = if is_copy { rest.len.min(self.old[index].code.end - rest.old) } else { rest.len };
            self.check_stretch(Correspondence { len, ..rest }, &self.old[index], depth)?;
            if len == rest.len {
                return Ok((index, if is_copy { rest.old + len - 1 } else { rest.old }));
            }
            rest = Correspondence { new: rest.new + len, old: rest.old + len, len: rest.len - len, is_copy };
        }
    }

    /// The index of the description of the old code at `address`.
    fn describe(&mut self, address: OldAddr) -> Option<usize> {
        let next = self.known.len();
        if next > 0 && self.old[0].code.contains(&address) {
            return Some(0);
        }
        let record = self.claims.old_frames.records.at(address)?;
        self.known.get(&record.start).copied().or_else(|| {
            self.old.resize_with(self.old.len().max(next + 1), Description::default);
            self.old[next].read(self.claims.before.elf, self.claims.old_frames, record).ok()?;
            self.known.insert(record.start, next);
            Some(next)
        })
    }

    fn check_stretch(&self, stretch: Correspondence, old: &Description<Old>, depth: u32) -> Result<(), Finding> {
        let new = &self.new;
        // A function may have a routine for the sake of another of its fragments. Without a table it does nothing.
        let needs_same_routine = old.form.is_some() || (old.personality.is_some() && old.code.start == self.function);
        if new.kind != old.kind {
            return Err(Flaw::UnwindRow.at(stretch.new).of(stretch.old));
        } else if (needs_same_routine && new.personality != old.personality)
            || old.personality.is_some_and(|routine| self.untested.contains(&routine))
        {
            return Err(Flaw::Personality.at(stretch.new).of(stretch.old));
        } else if new.form.zip(old.form).is_some_and(|(new, old)| {
            let types_differ = new.types.zip(old.types).is_some_and(|(new, old)| new != old);
            new.has_base || new.sites != old.sites || types_differ
        }) {
            return Err(Flaw::TableForm.at(stretch.new).of(stretch.old));
        }
        let stack_pointer = self.claims.abi.stack_pointer;
        stretch.compare(&new.rows, &old.rows, |new, old| {
            require(*new == old.pushed(depth, stack_pointer), Flaw::UnwindRow)
        })?;
        if new.form.is_none() && old.form.is_none() {
            return Ok(());
        }
        stretch.compare(&new.handling, &old.handling, |new, old| match (*new, *old) {
            (Handling::Pad { address: new, actions }, Handling::Pad { address: old, actions: old_actions }) => {
                self.claims.check_landing(new, old, Flaw::LandingPad)?;
                require(self.new.code.contains(&new), Flaw::TableForm)?;
                require(actions == old_actions, Flaw::Actions)
            }
            (Handling::Unlisted, Handling::Unlisted) | (Handling::Pass, Handling::Pass) => Ok(()),
            _ => Err(Flaw::CallSite),
        })
    }
}

/// New code may lack a record only if the old code that it stands for has none.
pub fn check_undescribed(claims: &Claims, part: &Part) -> Result<(), Finding> {
    let own = claims.map.spans_of(part).iter().filter(|span| span.kind != SpanKind::Added || span.old.call.is_some());
    let old = own.map(|span| span.old.call.map_or(span.old.at..span.old_end().max(span.old.at + 1), OldAddr::byte));
    let is_described =
        old.chain([part.function.byte()]).any(|code| !claims.old_frames.records.touching(&code).is_empty());
    if is_described { Err(Flaw::UnwindRecord.at(part.code.start).of(part.function)) } else { Ok(()) }
}

/// Old exception tables stay in use, so their landing pads must not have been overwritten.
pub fn check_old_pads(claims: &Claims, record: &FrameRecord<Old>) -> Result<(), Finding> {
    let lsda = claims.old_frames.fde(record).and_then(|fde| claims.old_frames.lsda(&fde));
    let table = lsda.and_then(|lsda| ExceptionTable::new(claims.before.elf, record, lsda).ok());
    let damaged = table.and_then(|table| table.landing_pads().find(|&pad| claims.tails.contains(pad)));
    damaged.map_or(Ok(()), |pad| Err(Flaw::EntersJump.at(pad).of(pad)))
}
