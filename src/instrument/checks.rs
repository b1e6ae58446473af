//! What a counting copy does besides counting edges: making sure of its slot, and reporting indirect targets.
//!
//! Where a check can be made on the spot, the call of its routine lies out of the way, behind the function.

use super::callees::{CallEffects, Callees, Handover};
use super::runtime;
use crate::address::OldAddr;
use crate::arch::count::{CounterChange, DistanceHome, IndirectSite, PairTable, QuickChecks, Spot, Technique};
use crate::arch::{Code, Condition, Flags, Flow, Inst, Target};
use crate::link::{Body, Destination, Label, Likelier};
use crate::map::Origin;
use crate::profile::counters::FAVOURITE_WORDS;
use crate::program::{BlockId, Cfg, Program};

/// An indirect call or jump that reports its targets.
pub struct Reporter {
    pub block: BlockId,
    pub offset: u32,
    /// The place by which it reports, unless its target cannot be had.
    pub label: Option<Label>,
}

/// What is to be done when a check has failed.
enum Remedy<'p> {
    Call(u32),
    /// For the reporter with this index, which has tried so many favourites.
    Report {
        reporter: usize,
        tried: u32,
        site: IndirectSite<'p>,
    },
}

struct SlowPath<'p> {
    start: Label,
    remedy: Remedy<'p>,
    back: Label,
}

pub struct Checks<'p> {
    program: &'p Program<'p>,
    cfg: &'p Cfg,
    callees: &'p Callees<'p>,
    technique: Technique,
    /// The first counter for favourite targets.
    first_favourite: u32,
    slow_paths: Vec<SlowPath<'p>>,
    pub reporters: Vec<Reporter>,
}

impl<'p> Checks<'p> {
    /// The function has `counters` others.
    pub fn new(callees: &'p Callees<'p>, cfg: &'p Cfg, technique: Technique, counters: u32) -> Self {
        let (program, slow_paths, reporters) = (callees.program, Vec::new(), Vec::new());
        Self { program, cfg, callees, technique, first_favourite: counters, slow_paths, reporters }
    }

    /// If they may name the thread's own counters.
    fn quick_checks(&self) -> Option<&'p dyn QuickChecks> {
        self.program.isa.quick_checks().filter(|_| matches!(self.technique.home, DistanceHome::Register { .. }))
    }

    /// How many reporters have counters for favourites: all or none.
    pub fn favourites(&self) -> u32 {
        self.quick_checks().map_or(0, |_| self.reporters.len() as u32)
    }

    fn call_routine(&self, body: &mut Body, routine: u32, old: OldAddr, live: Flags) {
        if !live.contains(Flags::RESERVATION) {
            body.add(old, |code| self.program.isa.call_routine(code, Target::Runtime(routine), live));
        }
    }

    /// Branches to a remedy, in the state before `old`.
    fn branch_to(&mut self, body: &mut Body, remedy: Remedy<'p>, failed: Condition, old: OldAddr, back: Label) {
        let [start, passed] = [(); 2].map(|()| body.label(Origin::at(old)));
        let added = Inst::new(old, 0, Flow::Next);
        body.branch(&added, failed, [start, passed].map(Destination::Label), Likelier::Taken);
        body.place(passed);
        self.slow_paths.push(SlowPath { start, remedy, back });
    }

    /// Calls a routine before the instruction at `old`: unless a test passes, or else always.
    fn call_unless(
        &mut self,
        body: &mut Body,
        routine: u32,
        old: OldAddr,
        test: Option<impl FnOnce(&mut Code) -> Condition>,
    ) {
        // A slow path takes its unwind row from where it goes back to.
        let Some(test) = test.filter(|_| self.cfg.offset_of(old).is_some()) else {
            return self.call_routine(body, routine, old, Flags::empty());
        };
        let (failed, back) = (body.add(old, test), body.label(Origin::at(old)));
        self.branch_to(body, Remedy::Call(routine), failed, old, back);
        body.place(back);
    }

    /// Whatever comes from old code or another binary first makes sure that the thread has its counters.
    pub fn enter(&mut self, body: &mut Body) {
        let (entry, ownership) = (self.cfg.block(BlockId::ENTRY), runtime::ownership(self.technique.home));
        if !entry.live_flags.is_empty() {
            return self.call_routine(body, runtime::ENTER, entry.address, entry.live_flags);
        }
        let quick = self.quick_checks().filter(|_| self.program.is_held(entry.address));
        let test = quick.map(|quick| move |code: &mut Code| quick.test_owner(code, &ownership));
        self.call_unless(body, runtime::ENTER, entry.address, test);
    }

    /// `live` gives the flags that are needed behind the call or jump.
    pub fn before(&mut self, body: &mut Body, handover: Handover, live: impl Fn() -> Flags) {
        if handover.effects.contains(CallEffects::SETS_SIGNAL_ACTION) {
            self.call_routine(body, runtime::STEP_ASIDE, handover.inst.address, live());
        }
        if handover.effects.contains(CallEffects::SETS_SIGNAL_MASK) {
            self.call_routine(body, runtime::RESTORE_MASK, handover.inst.address, live());
        }
    }

    pub fn after_call(&mut self, body: &mut Body, Handover { inst: call, effects, .. }: Handover) {
        if !effects.intersects(CallEffects::MAY_FORK | CallEffects::SETS_SIGNAL_MASK)
            || !self.callees.has_room_behind(call)
        {
            return;
        }
        if effects.contains(CallEffects::SETS_SIGNAL_MASK) {
            self.call_routine(body, runtime::LIFT_MASK, call.end(), Flags::empty());
        }
        // Beside what a library has to do, the call of a routine hardly counts.
        let quick = self.program.isa.quick_checks().filter(|_| call.flow == Flow::IndirectCall);
        let test = quick.map(|quick| |code: &mut Code| quick.test_guard(code, runtime::SETTLED_AT));
        self.call_unless(body, runtime::RESUME, call.end(), test);
    }

    /// Makes an indirect call or jump report where it goes.
    pub fn report(&mut self, body: &mut Body, reporter: Reporter, inst: &'p Inst, live: Flags) {
        self.reporters.push(reporter);
        let site = IndirectSite { inst, bytes: self.program.bytes(inst.code()), live, favourites: None };
        let back = body.label(Origin::at(inst.address));
        self.go_on_reporting(body, self.reporters.len() - 1, 0, site, back);
        body.place(back);
    }

    /// Counts the target if it is the next favourite, and leaves others to a slow path. Without one, it calls the routine.
    fn go_on_reporting(&mut self, body: &mut Body, reporter: usize, tried: u32, site: IndirectSite<'p>, back: Label) {
        let (isa, old) = (self.program.isa, site.inst.address);
        let first = 8 * (self.first_favourite + FAVOURITE_WORDS * reporter as u32);
        let [key, count] = [0, 8].map(|word| Target::Variables(first + PairTable::ENTRY_SIZE * tried + word));
        let pairs = runtime::pairs_address(self.technique.home);
        let test = |quick: &dyn QuickChecks| body.add(old, |code| quick.test_favourite(code, site, key, pairs));
        let quick = self.quick_checks().filter(|_| (tried as usize) < PairTable::FAVOURITE_COUNTS.len());
        if let Some(failed) = quick.and_then(test) {
            let next = IndirectSite { favourites: Some(Target::Variables(first)), ..site };
            self.branch_to(body, Remedy::Report { reporter, tried: tried + 1, site: next }, failed, old, back);
            let spot =
                Spot { elf: self.program.elf, next: old, live: site.live, has_handlers: self.cfg.handlers.is_some() };
            body.add(old, |code| isa.count(code, count, CounterChange::AddOne, spot, self.technique));
        } else if let Some(place) = body.add(old, |code| isa.record(code, site, Target::Runtime(runtime::RECORD))) {
            self.reporters[reporter].label = Some(body.label_inside_added(place));
        }
    }

    pub fn write_slow_paths(&mut self, body: &mut Body) {
        while let Some(SlowPath { start, remedy, back }) = self.slow_paths.pop() {
            body.place(start);
            match remedy {
                Remedy::Call(routine) => {
                    self.call_routine(body, routine, body.origin(Destination::Label(back)).at, Flags::empty())
                }
                Remedy::Report { reporter, tried, site } => self.go_on_reporting(body, reporter, tried, site, back),
            }
            body.jump(Destination::Label(back), None);
        }
    }
}
