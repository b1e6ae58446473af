//! Proves that each call of the original has one return address: it has one copy at most, and then its old
//! instruction is out of the reach of whatever leaves the new code.

use rustc_hash::FxHashSet;

use super::claims::Claims;
use super::findings::{Finding, Flaw};
use crate::arch::check::{Action, Sweep};

/// Gathers what the parts of one function do, and then checks it.
#[derive(Default)]
pub struct Returns {
    /// The old address of each call that has a copy, and the new one.
    calls: Vec<(u64, u64)>,
    /// The old code that the copy jumps to.
    exits: Vec<u64>,
    sweep: Sweep,
}

impl Returns {
    /// `sweep` holds the instructions of a part.
    pub fn note_part(&mut self, claims: &Claims, sweep: &Sweep) {
        let site = |address: u64| {
            let origin = claims.origin_in(claims.span_at(address)?, address);
            Some((if origin.call == 0 { origin.at } else { origin.call }, address))
        };
        self.calls.extend(sweep.computed_calls.iter().copied().filter_map(site));
        for step in &sweep.steps {
            match step.action {
                Action::Call | Action::CallThrough => self.calls.extend(site(step.address)),
                Action::Jump | Action::Branch => {
                    let behind_veneer = || claims.after.veneer(step.target).map(|veneer| veneer.target);
                    let is_new = claims.new_code.contains(&step.target);
                    self.exits.extend(if is_new && claims.span_at(step.target).is_none() {
                        behind_veneer()
                    } else {
                        (!is_new).then_some(step.target)
                    });
                }
                _ => {}
            }
        }
    }

    /// Checks the function with this old entry, and hands the old addresses of its copied calls over to `copied`.
    pub fn check(&mut self, claims: &Claims, entry: u64, copied: &mut Vec<u64>) -> Result<(), Finding> {
        self.calls.sort_unstable();
        self.exits.push(entry);
        let twice = self.calls.windows(2).find(|pair| pair[0].0 == pair[1].0).map(|pair| pair[1]);
        let doubled = twice.or_else(|| self.reachable_call(claims));
        copied.extend(self.calls.drain(..).map(|call| call.0));
        self.exits.clear();
        doubled.map_or(Ok(()), |(old, new)| Err(Flaw::ReturnAddress.at(new).of(old)))
    }

    /// Follows direct jumps through the stretches of old code that hold copied calls, up to the jumps to new code.
    fn reachable_call(&mut self, claims: &Claims) -> Option<(u64, u64)> {
        let mut rest = &self.calls[..];
        while let Some(record) = rest.first().and_then(|call| claims.old_frames.covering(call.0)) {
            let (code, calls) =
                (record.start..record.end(), rest.split_off(..rest.partition_point(|call| call.0 < record.end()))?);
            let mut pending: Vec<_> = self
                .exits
                .iter()
                .copied()
                .filter(|exit| code.contains(exit) && !claims.is_overwritten(*exit))
                .collect();
            let mut seen = FxHashSet::default();
            while let Some(start) = pending.pop() {
                if !code.contains(&start) || !seen.insert(start) {
                    continue;
                }
                let jumps = &claims.map.overwritten;
                let end = jumps
                    .get(jumps.partition_point(|jump| jump.start < start))
                    .map_or(code.end, |jump| jump.start.min(code.end));
                let end = run_from(claims, start..end, &mut self.sweep, &mut pending);
                if let Some(&call) = calls.get(calls.partition_point(|call| call.0 < start)).filter(|call| call.0 < end)
                {
                    return Some(call);
                }
            }
        }
        None
    }
}

/// Returns how far control runs straight on in `code`, or goes on behind a branch. Adds where else it goes to `pending`.
fn run_from(claims: &Claims, code: std::ops::Range<u64>, sweep: &mut Sweep, pending: &mut Vec<u64>) -> u64 {
    /// Most blocks end within so many bytes.
    const STRETCH: u64 = 48;
    let (before, len) = (&claims.before, (code.end - code.start).min(STRETCH));
    before.checker.sweep(before.bytes_from(code.start), len as usize, code.start, sweep);
    for step in &sweep.steps {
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
