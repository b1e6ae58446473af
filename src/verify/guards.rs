//! Proves the comparisons that turn an indirect call or jump into a direct one.
//!
//! ```text
//!     call *%rax          cmp $f,%rax
//!                         jne miss
//!                         call f
//! ```
//!
//! The address map gives the indirect call as the origin of all three instructions. That is too weak a claim for the
//! last, which may run only if the comparison held. So before the proof starts it gets a stronger one: the original
//! is already on its way into `f`. Only the equal side of a matching comparison can then be shown to lead there.

use rustc_hash::FxHashMap;

use super::claims::Claims;
use super::findings::{Flaw, require};
use super::image::Rest;
use super::spare;
use crate::address::{NewAddr, OldAddr};
use crate::arch::Carrier;
use crate::arch::check::{Action, Guard};
use crate::map::{Origin, Span, SpanKind};

/// More guards, or more added jumps, in a row than any call has.
const LONGEST_CHAIN: usize = 64;

/// The guard that these spans start with.
pub fn find(claims: &Claims, spans: &[Span]) -> Option<Guard> {
    let [first, second, ..] = spans else { return None };
    let is_pair = (first.kind, second.kind, first.old) == (SpanKind::Added, SpanKind::Added, Origin::at(second.old.at));
    is_pair.then(|| claims.checker.guard(claims.after.bytes_from(first.new), first.new))?
}

/// The state of the original once the indirect transfer at `site` has gone to the expected address.
fn state_if_equal(claims: &Claims, guard: &Guard, site: OldAddr) -> Option<Origin> {
    let transfer = claims.indirect_at(site)?;
    let call = transfer.is_call.then_some(site);
    (transfer.operand == guard.operand && (transfer.is_call || !guard.needs_call))
        .then_some(Origin { at: guard.expected.in_input(), call })
}

/// The stronger claims, by the address of their span. Like the address map they are guesses, and proven later.
pub fn strengthen(claims: &Claims) -> FxHashMap<NewAddr, Origin> {
    let (spans, mut stronger) = (&claims.map.spans, FxHashMap::default());
    for (index, first) in spans.iter().enumerate() {
        let Some(guard) = find(claims, &spans[index..]) else { continue };
        let Some(state) = state_if_equal(claims, &guard, first.old.at) else { continue };
        let mut address = guard.if_equal;
        for _ in 0..LONGEST_CHAIN {
            let is_for_site = |span: &&Span| span.old == first.old && span.kind != SpanKind::Copy;
            let Some(span) = claims.span_at(address).filter(is_for_site) else { break };
            stronger.insert(span.new, state);
            let step = claims.after.step(address);
            address = match step.action {
                Action::Jump => step.target,
                Action::Nop => span.end(),
                _ => break,
            };
        }
    }
    stronger
}

/// Checks a guard in front of the transfer at `site`. It changes the flags, which mean nothing to a callee.
pub fn check(claims: &Claims, guard: &Guard, site: Origin) -> Result<(), Flaw> {
    let if_equal = state_if_equal(claims, guard, site.at).filter(|_| site.call.is_none()).ok_or(Flaw::Instruction)?;
    if (guard.is_absolute && claims.before.elf.is_position_independent()) || claims.new_code.contains(&guard.expected) {
        return Err(Flaw::Operand);
    }
    require(guard.carrier == Carrier::Overwritten || spare::is_free_at(claims, site.at), Flaw::Instruction)?;
    let next_guard = |guard: &Guard| match claims.after.rest_from(Origin::at(guard.otherwise)) {
        Rest::At(Origin { at, call: None }) => claims.checker.guard(claims.after.bytes_from(at), at),
        _ => None,
    };
    let ends = std::iter::successors(Some(*guard), next_guard).nth(LONGEST_CHAIN).is_none();
    let is_sound = ends && claims.matches(guard.if_equal, if_equal) && claims.matches(guard.otherwise, site);
    if is_sound { Ok(()) } else { Err(Flaw::Target) }
}
