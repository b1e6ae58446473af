//! Turns what ran in an optimized binary into what would have run in its original.
//!
//! The address map gives the state of the original at both ends of each transfer. Between the two, the original may have
//! run instructions that the new code lacks: jumps, padding, and the calls and returns of inlined functions. None of
//! those decides anything, so they are found by following the old code from the one state to the other. An indirect jump
//! is lacking only where a test has named its target.

use smallvec::SmallVec;

use super::Observations;
use crate::address::{NewAddr, OldAddr};
use crate::arch::{Flow, Inst};
use crate::map::{AddressMap, Origin, Span, SpanKind};
use crate::program::Callee;

/// The most instructions in a row that new code is taken to lack.
const LONGEST_GAP: usize = 12;

/// Adds something that was seen `count` times.
pub struct Retrace<'a, 'b> {
    pub map: &'b AddressMap,
    pub seen: &'b mut Observations<'a>,
    pub count: u64,
}

impl Retrace<'_, '_> {
    fn origin(&self, new: NewAddr) -> Origin {
        self.map.spans.at(new).map_or(Origin::at(new.in_input()), |span| span.origin_of(new))
    }

    fn is_transfer(&self, at: OldAddr) -> bool {
        self.seen.target.inst_at(at).is_some_and(|inst| inst.flow.is_direct() || inst.flow.is_call())
    }

    /// An end is `None` where it lies outside the binary.
    pub fn branch(&mut self, from: Option<NewAddr>, to: Option<NewAddr>) {
        let (source, goal) = (from.map(|from| self.origin(from)), to.map(|to| self.origin(to)));
        let (target, span) = (self.seen.target, from.and_then(|from| self.map.spans.at(from)));
        if let Some(span) = span.filter(|span| span.kind == SpanKind::Added) {
            return self.leave_added(span, goal);
        }
        let inst = source.and_then(|source| target.inst_at(source.at));
        if let (Some(_), Some(source), Some(inst), Some(goal)) = (span, source, inst, goal)
            && inst.flow.is_direct_jump()
            && self.leave_either_way(source, &inst, goal)
        {
            return;
        }
        // The jump at an old entry only completes a transfer that was counted on the way into it.
        let arrival = goal.map(Origin::outer);
        if span.is_some() || source.map(|source| source.at) != arrival {
            self.seen.add_branch(source.map(|source| source.at), arrival, self.count);
        }
        // What follows a return is counted at its call, which alone tells where it goes in the original.
        let is_return = match inst {
            Some(inst) => inst.flow == Flow::Return,
            None => arrival.is_none_or(|at| target.function_at(at).is_none()),
        };
        if !is_return {
            self.enter(goal);
        }
        if let Some((span, call)) = span.zip(inst.filter(|inst| inst.flow.is_call()))
            && (span.kind == SpanKind::Recoded || call.end() == span.old_end())
        {
            self.return_behind(span, call.address);
        }
    }

    /// A straight run through new code is, in the old, a row of runs with transfers between them.
    pub fn run(&mut self, mut from: NewAddr, to: NewAddr) {
        while let Some(span) = self.map.spans.at(from) {
            let last = span.origin_of(to.clamp(from, span.end() - 1));
            if span.kind != SpanKind::Added {
                self.seen.add_run(span.origin_of(from).at, Some(last.at), self.count);
            }
            from = span.end();
            let Some(goal) = self.map.spans.at(from).filter(|_| to >= from).map(|next| next.old) else { return };
            let is_found = match span.kind {
                SpanKind::Copy => self.follow_or_hit(last.at, span.origin_of(from), goal),
                // The comparison of a switch's index changes nothing.
                SpanKind::Recoded if last == goal && !self.is_transfer(last.at) => true,
                SpanKind::Recoded => {
                    self.seen.target.inst_at(last.at).is_some_and(|inst| self.leave_either_way(last, &inst, goal))
                }
                SpanKind::Added => self.follow_or_hit(last.at, last, goal),
            };
            if !is_found && span.kind != SpanKind::Added && last.call == goal.call {
                self.seen.add_branch(Some(last.at), Some(goal.at), self.count);
            }
        }
    }

    /// By a jump, by the test of an indirect call's target, or by a call that inlining or sharing has put off.
    fn leave_added(&mut self, span: &Span, goal: Option<Origin>) {
        if goal.is_some_and(|goal| goal.is_selected() || self.follow_or_hit(span.old.at, span.old, goal)) {
            return;
        }
        let Some(call) = span.old.call else { return };
        // A target that has code of its own at this call was counted on the way into that.
        let (map, arrival) = (self.map, goal.map(Origin::outer));
        let is_own = |other: &Span| other.old.call == Some(call) && Some(other.old.at) == arrival;
        if span.old.is_selected()
            && self.seen.target.inst_at(call).is_some_and(|inst| inst.flow == Flow::IndirectCall)
            && map.parts.at(span.new).is_some_and(|part| !map.spans_of(part).iter().any(is_own))
        {
            self.seen.add_branch(Some(call), arrival, self.count);
        }
        self.enter(goal);
        self.return_behind(span, call);
    }

    /// Like `follow`, for code that may be a test which spares an indirect jump.
    fn follow_or_hit(&mut self, start: OldAddr, state: Origin, goal: Origin) -> bool {
        if self.follow(start, state, goal) {
            return true;
        }
        let jump = self.seen.target.inst_at(state.at).filter(|inst| inst.flow == Flow::IndirectJump);
        let is_hit = state.call.is_none() && jump.is_some();
        if is_hit {
            self.seen.add_branch(Some(state.at), Some(goal.outer()), self.count);
            self.enter(Some(goal));
        }
        is_hit
    }

    /// Code may start with an inlined call.
    fn enter(&mut self, goal: Option<Origin>) {
        if let Some(goal @ Origin { call: Some(call), .. }) = goal {
            self.follow(call, Origin::at(call), goal);
        }
    }

    /// The span ends with a call that stands for the one at `call`.
    fn return_behind(&mut self, span: &Span, call: OldAddr) {
        if let Some((inst, next)) = self.seen.target.inst_at(call).zip(self.map.spans.at(span.end())) {
            self.follow(call, Origin::at(inst.end()), next.old);
        }
    }

    /// A branch may have been turned around, so its direction in new code says nothing.
    fn leave_either_way(&mut self, source: Origin, inst: &Inst, goal: Origin) -> bool {
        if inst.flow.is_direct_jump() && self.follow(inst.target, source.moved_to(inst.target), goal) {
            self.seen.add_branch(Some(inst.address), Some(inst.target), self.count);
            return true;
        }
        inst.flow != Flow::Jump && self.follow(inst.address, source.moved_to(inst.end()), goal)
    }

    /// Counts the way from `state` to `goal`, if new code may lack all of it. Control has run straight since `start`.
    fn follow(&mut self, mut start: OldAddr, mut state: Origin, goal: Origin) -> bool {
        let (mut runs, mut branches) = (SmallVec::<[_; 4]>::new(), SmallVec::<[_; 4]>::new());
        for _ in 0..LONGEST_GAP {
            if state == goal {
                let runs = runs.into_iter().chain([(start, goal.at)]);
                runs.for_each(|(from, to)| self.seen.add_run(from, Some(to), self.count));
                branches.into_iter().for_each(|(from, to)| self.seen.add_branch(Some(from), Some(to), self.count));
                return true;
            }
            let Some((flow, next)) = self.skip(state, goal) else { break };
            if !matches!(flow, Flow::Next | Flow::Nop) {
                runs.push((start, state.at));
                branches.extend((flow != Flow::Return).then_some((state.at, next.at)));
                start = state.call.filter(|_| flow == Flow::Return).unwrap_or(next.at);
            }
            state = next;
        }
        false
    }

    /// The state after one instruction, if new code may lack that.
    fn skip(&self, state: Origin, goal: Origin) -> Option<(Flow, Origin)> {
        let target = self.seen.target;
        let inst = target.inst_at(state.at)?;
        let next = match (inst.flow, state.call) {
            (Flow::Nop, _) => state.moved_to(inst.end()),
            (Flow::Next, _) if target.isa.landing_marker(target.bytes(inst.code())) > 0 => state.moved_to(inst.end()),
            (Flow::Jump, _) => state.moved_to(inst.target),
            (Flow::Return, Some(call)) => Origin::at(target.inst_at(call)?.end()),
            (Flow::Call | Flow::IndirectCall, None) => match target.callee(&inst) {
                Callee::Known(callee) => Origin::inlined(callee, state.at),
                _ if goal.call == Some(state.at) && !goal.is_selected() => {
                    Origin::inlined(target.function(target.function_containing(goal.at)?).address, state.at)
                }
                _ => return None,
            },
            _ => return None,
        };
        Some((inst.flow, next))
    }
}
