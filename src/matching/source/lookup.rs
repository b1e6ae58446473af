//! Finds a row of the line table in a function's profile.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::lines::{ScopeId, SourceMap, SourceRow};
use crate::names;
use crate::profile::{SourceBody, SourceLine};
use crate::program::Cfg;

/// What a profile keeps of DWARF's discriminators. Nothing in it says which.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Numbering {
    Whole,
    /// Clang packs three numbers into one, and LLVM's profiles have only the first.
    Base,
    /// Which is the low byte in a flow-sensitive build.
    LowByte,
}

impl Numbering {
    fn of(self, discriminator: u32) -> u32 {
        match self {
            Self::Whole => discriminator,
            Self::LowByte => discriminator & 0xff,
            Self::Base if discriminator & 1 == 1 => 0,
            Self::Base if discriminator & 0x40 == 0 => discriminator >> 1 & 0x1f,
            Self::Base => discriminator >> 1 & 0x1f | (discriminator >> 7 & 0x7f) << 5,
        }
    }

    /// The one under which the functions' code has most of their profiles' places.
    pub fn choose(lines: &SourceMap, functions: &[(&Cfg, &SourceBody)]) -> Self {
        let found = |numbering| -> usize {
            functions.iter().map(|(cfg, body)| LineLookup::new(lines, body, numbering).places_found(cfg)).sum()
        };
        // The last wins a tie. Only those who do not pack ever write a 1.
        let is_packed = !functions.iter().any(|(cfg, _)| rows_of(lines, cfg).any(|row| row.discriminator == 1));
        let all =
            if is_packed { [Self::LowByte, Self::Whole, Self::Base] } else { [Self::Base, Self::LowByte, Self::Whole] };
        all.into_iter().max_by_key(|&numbering| found(numbering)).unwrap_or(Self::Whole)
    }
}

fn rows_of<'a>(lines: &'a SourceMap, cfg: &Cfg) -> impl Iterator<Item = &'a SourceRow> {
    cfg.blocks.iter().flat_map(|block| lines.within(block.code()))
}

pub struct LineLookup<'a> {
    lines: &'a SourceMap,
    root: &'a SourceBody,
    numbering: Numbering,
    bodies: FxHashMap<ScopeId, Option<&'a SourceBody>>,
}

impl<'a> LineLookup<'a> {
    pub fn new(lines: &'a SourceMap, root: &'a SourceBody, numbering: Numbering) -> Self {
        LineLookup { lines, root, numbering, bodies: FxHashMap::default() }
    }

    /// How many of the profile's places with a discriminator the function has.
    fn places_found(&mut self, cfg: &Cfg) -> usize {
        let places = rows_of(self.lines, cfg).filter_map(|row| {
            let discriminator = Some(self.numbering.of(row.discriminator)).filter(|&number| number != 0)?;
            let (body, place) =
                (self.body(row.scope?)?, SourceLine { line: self.line(row.scope?, row.line), discriminator });
            body.counts.get(&place).map(std::ptr::from_ref)
        });
        places.collect::<FxHashSet<_>>().len()
    }

    fn line(&self, scope: ScopeId, line: u32) -> u16 {
        line.wrapping_sub(self.lines.scopes[scope].declared_at) as u16
    }

    /// `None` if the profiled build did not inline this call.
    fn body(&mut self, id: ScopeId) -> Option<&'a SourceBody> {
        let scope = &self.lines.scopes[id];
        let Some(parent) = scope.parent else { return Some(self.root) };
        if let Some(&body) = self.bodies.get(&id) {
            return body;
        }
        let line = self.line(parent, scope.call_line);
        let body = self.body(parent).and_then(|parent| {
            let callees = on_line(&parent.inlined, line).filter(|((_, name), _)| is_same_callee(name, &scope.name));
            let wanted = self.numbering.of(scope.call_discriminator);
            callees.min_by_key(|((place, _), _)| place.discriminator != wanted).map(|(_, body)| body)
        });
        *self.bodies.entry(id).or_insert(body)
    }

    /// `None` if the profile cannot know. A line that it could have seen and did not counts 0.
    pub fn count(&mut self, row: &SourceRow) -> Option<u64> {
        let scope = row.scope.filter(|_| row.line != 0)?;
        let line = self.line(scope, row.line);
        let Some(body) = self.body(scope) else {
            // The call stands for all that was inlined here.
            let scope = &self.lines.scopes[scope];
            let call = SourceRow {
                scope: scope.parent,
                line: scope.call_line,
                discriminator: scope.call_discriminator,
                ..*row
            };
            return self.count(&call).filter(|&count| count == 0);
        };
        let at = |discriminator| SourceLine { line, discriminator };
        let exact = body.counts.get(&at(self.numbering.of(row.discriminator)));
        // The profiled build may have had no discriminators.
        let whole_line =
            || body.counts.get(&at(0)).filter(|_| body.counts.range(at(1)..=at(u32::MAX)).next().is_none());
        // A call that the profiled build inlined ran as often as the callee's first line.
        let inlined = on_line(&body.inlined, line).filter_map(|(_, it)| it.counts.values().find(|&&count| count > 0));
        Some(exact.or_else(whole_line).or(inlined.max()).copied().unwrap_or(0))
    }

    pub fn targets(&mut self, row: &SourceRow) -> Vec<(&'a str, u64)> {
        let Some((scope, body)) = row.scope.and_then(|id| Some((id, self.body(id)?))) else { return Vec::new() };
        let targets = on_line(&body.targets, self.line(scope, row.line));
        let targets = targets.filter(|((place, _), _)| place.discriminator == self.numbering.of(row.discriminator));
        targets.map(|((_, name), &count)| (&name[..], count)).collect()
    }

    /// The share of the profile's own lines and inlined calls that the function has.
    pub fn coverage(&mut self, cfg: &Cfg) -> f32 {
        let (all, mut lines, mut calls) = (self.lines, FxHashSet::default(), FxHashSet::default());
        for (scope, line) in rows_of(all, cfg).filter_map(|row| Some((row.scope?, row.line))) {
            match all.scopes[scope].parent {
                None => drop(lines.insert(self.line(scope, line))),
                Some(parent) if all.scopes[parent].parent.is_none() => {
                    calls.extend(self.body(scope).map(std::ptr::from_ref))
                }
                Some(_) => {}
            }
        }
        let found = self.root.counts.keys().filter(|place| lines.contains(&place.line)).count() + calls.len();
        found as f32 / (self.root.counts.len() + self.root.inlined.len()).max(1) as f32
    }
}

/// GCC gives a static function no linkage name, so one side may have only the plain one.
fn is_same_callee(a: &str, b: &str) -> bool {
    let is_plain_form = |plain: &str, mangled: &str| {
        mangled.contains(plain) && names::base_name(mangled).is_some_and(|base| base == plain)
    };
    names::canonical(a) == names::canonical(b) || is_plain_form(a, b) || is_plain_form(b, a)
}

fn on_line<T>(
    sites: &BTreeMap<(SourceLine, String), T>,
    line: u16,
) -> impl Iterator<Item = (&(SourceLine, String), &T)> {
    let later = sites.range((SourceLine { line, discriminator: 0 }, String::new())..);
    later.take_while(move |((place, _), _)| place.line == line)
}
