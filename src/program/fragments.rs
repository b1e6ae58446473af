//! Joins split-off fragments such as `f.cold` to their parents.
//!
//! Names propose a parent and control flow has the last word. Without names, control flow alone decides.
//! A fragment that stays single is treated as a function that nothing calls, which is as correct and a little slower.

use std::borrow::Cow;
use std::fmt;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::{Function, FunctionId, Name, Program, RegionId};
use crate::names;
use crate::unwind::rows::{self, Rows};

/// What decided a fragment's parent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Only one function has the parent's name.
    Unique,
    /// One of several is in the fragment's own `STT_FILE` group.
    File,
    /// A local fragment takes the last local of that name, in address order.
    LastLocal,
    /// Branches, table entries and landing pads.
    ControlFlow,
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Unique => "unique",
            Self::File => "file",
            Self::LastLocal => "last-local",
            Self::ControlFlow => "control-flow",
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Fragment {
    pub region: RegionId,
    pub rule: Rule,
}

impl Program<'_> {
    /// Whether the region's first unwind row is that of a function that has just been called.
    pub fn starts_like_function(&self, region: RegionId) -> bool {
        let Some(fde) = self.fde(region) else { return false };
        let (abi, mut rows) = (self.isa.abi(), Rows::default());
        let Ok(initial) = rows.add(self.frames.cie(fde), fde, fde.code.start + 1) else { return false };
        let row = &rows.rows[0].1;
        let frame = (row.cfa_expression, row.cfa_register, row.cfa_offset);
        frame == (None, abi.stack_pointer, abi.entry_frame_size)
            && rows.rules(row) == rows.rules(&initial)
            && rows.rules(row).iter().all(|rule| rule.1 != rows::Rule::Undefined)
    }

    /// The name of the parent that the region's own name proposes.
    fn proposed_parent(&self, region: RegionId) -> Option<(&Name<'_>, &str)> {
        self.names(region).iter().find_map(|name| Some((name, names::fragment_parent(&name.text)?)))
    }

    pub(super) fn has_function_name(&self, region: RegionId) -> bool {
        self.names(region).first().is_some_and(|name| name.is_function) && self.proposed_parent(region).is_none()
    }

    /// Whether a jump table may lead into the region although no direct jump does.
    pub(super) fn could_be_fragment(&self, region: RegionId, at_start: bool) -> bool {
        !self.references.called.contains(self.region(region).code.start)
            && !self.has_function_name(region)
            && (at_start || self.proposed_parent(region).is_some() || !self.starts_like_function(region))
    }

    fn is_fragment(&self, region: RegionId) -> bool {
        let start = self.region(region).code.start;
        if self.references.called.contains(start) || self.has_function_name(region) {
            return false;
        }
        if self.proposed_parent(region).is_some() {
            return true;
        }
        if self.references.links_into(&self.region(region).code).is_empty() {
            return false;
        }
        let at_start = self.references.links_into(&(start..start + 1));
        let is_used_as_function = !self.references.holders(&(start..start + 1)).is_empty()
            || (!at_start.is_empty() && at_start.iter().all(|link| link.is_jump));
        self.fde(region).is_some() && !(is_used_as_function && self.starts_like_function(region))
    }
}

/// The functions by address, and the function of each region.
pub fn join<'a>(program: &Program<'a>) -> (Vec<Function<'a>>, Vec<FunctionId>) {
    let is_fragment: Vec<_> = program.code.ids().map(|region| program.is_fragment(region)).collect();
    let by_flow = parents_by_flow(program, &is_fragment);
    let by_name = parents_by_name(program, &is_fragment);
    let parent_of = |region: RegionId| {
        let sources = by_flow.get(&region).map_or(&[][..], |sources| sources);
        match (by_name.get(&region), sources) {
            (Some(&(parent, rule)), _) if sources.is_empty() || sources.contains(&parent) => Some((parent, rule)),
            (_, &[parent]) => Some((parent, Rule::ControlFlow)),
            _ => None,
        }
    };
    let parents: Vec<_> =
        program.code.ids().map(|id| is_fragment[id.0 as usize].then(|| parent_of(id)).flatten()).collect();

    let mut functions = Vec::with_capacity(parents.len());
    let mut owners = vec![FunctionId(0); parents.len()];
    for region in program.code.ids().filter(|region| parents[region.0 as usize].is_none()) {
        owners[region.0 as usize] = FunctionId(functions.len() as u32);
        let (code, name) = (&program.region(region).code, program.names(region).first());
        functions.push(Function {
            name: name.map_or(Cow::Borrowed(""), |name| name.text.clone()),
            file: String::from_utf8_lossy(name.map_or(&[], |name| name.file)),
            address: code.start,
            size: code.end - code.start,
            regions: smallvec![region],
            fragments: Vec::new(),
            pinned: None,
        });
    }
    for (region, parent) in program.code.ids().zip(parents) {
        let Some((parent, rule)) = parent else { continue };
        let owner = owners[parent.0 as usize];
        owners[region.0 as usize] = owner;
        functions[owner.0 as usize].regions.push(region);
        functions[owner.0 as usize].fragments.push(Fragment { region, rule });
    }
    (functions, owners)
}

/// For each fragment, the functions that enter it, directly or through other fragments.
fn parents_by_flow(program: &Program, is_fragment: &[bool]) -> FxHashMap<RegionId, SmallVec<[RegionId; 2]>> {
    /// With more sources than this, a fragment is shared anyway.
    const ENOUGH: usize = 8;
    let mut onward: FxHashMap<RegionId, Vec<RegionId>> = FxHashMap::default();
    let mut pending = Vec::new();
    for (from, to) in program.jumps_between_regions() {
        match to.filter(|to| is_fragment[to.0 as usize]) {
            Some(to) if is_fragment[from.0 as usize] => onward.entry(from).or_default().push(to),
            Some(to) => pending.push((to, from)),
            None => {}
        }
    }
    let mut sources: FxHashMap<RegionId, SmallVec<[RegionId; 2]>> = FxHashMap::default();
    while let Some((fragment, source)) = pending.pop() {
        let known = sources.entry(fragment).or_default();
        if known.len() < ENOUGH && !known.contains(&source) {
            known.push(source);
            pending.extend(onward.get(&fragment).into_iter().flatten().map(|&next| (next, source)));
        }
    }
    sources
}

fn parents_by_name(program: &Program, is_fragment: &[bool]) -> FxHashMap<RegionId, (RegionId, Rule)> {
    let (fragments, others): (Vec<_>, Vec<_>) = program.code.ids().partition(|region| is_fragment[region.0 as usize]);
    let proposals: Vec<_> = fragments.iter().filter_map(|&id| Some((id, program.proposed_parent(id)?))).collect();
    let mut bearers: FxHashMap<&str, Vec<(RegionId, &Name)>> = proposals.iter().map(|p| (p.1.1, Vec::new())).collect();
    for region in others {
        for name in program.names(region) {
            if let Some(bearers) = bearers.get_mut(name.text.as_ref()) {
                bearers.push((region, name));
            }
        }
    }
    let choose = |own: &Name, candidates: &[(RegionId, &Name)]| {
        let mut in_file = candidates.iter().filter(|(_, name)| own.group != 0 && name.group == own.group);
        match (candidates, in_file.next(), in_file.next()) {
            ([only], ..) => Some((only.0, Rule::Unique)),
            (_, Some(only), None) => Some((only.0, Rule::File)),
            _ if own.is_local => {
                candidates.iter().rfind(|(_, name)| name.is_local).map(|last| (last.0, Rule::LastLocal))
            }
            _ => None,
        }
    };
    proposals.into_iter().filter_map(|(id, (own, parent))| Some((id, choose(own, &bearers[parent])?))).collect()
}
