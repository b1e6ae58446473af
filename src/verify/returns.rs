//! Proves that each call of the original has one return address: it has one copy at most, and then its old
//! instruction is out of the reach of whatever leaves the new code.

use rustc_hash::FxHashSet;

use super::claims::Claims;
use super::findings::{Finding, Flaw};
use crate::address::{New, NewAddr, Old, OldAddr, RangeMap};
use crate::arch::check::{Action, Sweep};

/// Gathers what the parts of one function do, and then checks it.
#[derive(Default)]
pub struct Returns {
    /// The old address of each call that has a copy, and the new one.
    calls: Vec<(OldAddr, NewAddr)>,
    /// The old code that the copy jumps to.
    exits: Vec<OldAddr>,
    sweep: Sweep<Old>,
}

impl Returns {
    /// `sweep` holds the instructions of a part.
    pub fn note_part(&mut self, claims: &Claims, sweep: &Sweep<New>) {
        let site = |address| Some((claims.origin_in(claims.span_at(address)?, address).outer(), address));
        self.calls.extend(sweep.computed_calls.iter().copied().filter_map(site));
        for step in sweep.steps.iter() {
            match step.action {
                Action::Call | Action::CallThrough => self.calls.extend(site(step.address)),
                Action::Jump | Action::Branch if !sweep.is_start(step.target) => {
                    let behind_veneer = || claims.after.veneer(step.target).map(|veneer| veneer.target);
                    let is_new = claims.new_code.contains(&step.target);
                    let is_veneer = is_new && claims.span_at(step.target).is_none();
                    let exit = if is_veneer { behind_veneer() } else { (!is_new).then_some(step.target) };
                    self.exits.extend(exit.map(NewAddr::in_input));
                }
                _ => {}
            }
        }
    }

    /// Checks the function with this old entry, and hands the old addresses of its copied calls over to `copied`.
    pub fn check(&mut self, claims: &Claims, entry: OldAddr, copied: &mut Vec<OldAddr>) -> Result<(), Finding> {
        let calls = RangeMap::new(std::mem::take(&mut self.calls));
        self.exits.push(entry);
        let twice = calls.windows(2).find(|pair| pair[0].0 == pair[1].0).map(|pair| pair[1]);
        let doubled = twice.or_else(|| self.reachable_call(claims, &calls));
        copied.extend(calls.iter().map(|call| call.0));
        self.exits.clear();
        doubled.map_or(Ok(()), |(old, new)| Err(Flaw::ReturnAddress.at(new).of(old)))
    }

    /// Follows direct jumps through the stretches of old code that hold copied calls, up to the jumps to new code.
    fn reachable_call(&mut self, claims: &Claims, calls: &RangeMap<(OldAddr, NewAddr)>) -> Option<(OldAddr, NewAddr)> {
        let (mut rest, exits) = (&calls[..], RangeMap::new(self.exits.clone()));
        while let Some(code) = rest.first().map(|call| claims.stretch_around(call.0)) {
            rest = calls.from(code.end);
            let mut pending: Vec<_> =
                exits.within(&code).iter().copied().filter(|&exit| !claims.is_overwritten(exit)).collect();
            let mut seen = FxHashSet::default();
            while let Some(start) = pending.pop() {
                if !code.contains(&start) || !seen.insert(start) {
                    continue;
                }
                let end = claims.map.overwritten.from(start).first().map_or(code.end, |jump| jump.start.min(code.end));
                let end = run_from(claims, start..end, &mut self.sweep, &mut pending);
                if let Some(&call) = calls.within(&(start..end.min(code.end))).first() {
                    return Some(call);
                }
            }
        }
        None
    }
}

/// Returns how far control runs straight on in `code`, or goes on behind a branch. Adds where else it goes to `pending`.
fn run_from(
    claims: &Claims,
    code: std::ops::Range<OldAddr>,
    sweep: &mut Sweep<Old>,
    pending: &mut Vec<OldAddr>,
) -> OldAddr {
    /// Most blocks end within so many bytes.
    const STRETCH: u64 = 48;
    claims.before.sweep(code.start..code.end.min(code.start + STRETCH), sweep);
    for step in sweep.steps.iter() {
        match step.action {
            Action::Branch => pending.extend([step.target, step.end]),
            Action::Jump => pending.push(step.target),
            Action::Return | Action::Leave | Action::JumpThrough | Action::Unknown => {}
            _ => continue,
        }
        return step.end;
    }
    pending.extend((sweep.end < code.end).then_some(sweep.end));
    sweep.end.min(code.end)
}
