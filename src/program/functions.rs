//! Functions, and how split-off fragments such as `f.cold` are joined to them.
//!
//! Names propose a parent and control flow has the last word. Without names, control flow alone decides.
//! A fragment that stays single is treated as a function that nothing calls, which is as correct and a little slower.

use std::borrow::Cow;
use std::fmt;

use oxc_index::{IndexVec, define_nonmax_u32_index_type, index_vec};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::loaded::Loaded;
use super::references::References;
use super::regions::{CodeSymbol, RegionId};
use crate::address::{AddrRange, OldAddr, located};

define_nonmax_u32_index_type! { pub struct FunctionId; }
located!(FunctionId, FunctionId, |&id| at id);

#[derive(Clone, Debug)]
pub struct Function<'a> {
    /// Empty if no symbol names the function.
    pub name: Cow<'a, str>,
    /// The source file of a local symbol; otherwise empty.
    pub file: Cow<'a, str>,
    pub address: OldAddr,
    /// Without the fragments.
    pub size: u64,
    /// The region that starts at `address`, then those of the fragments in address order.
    pub regions: SmallVec<[RegionId; 2]>,
    pub fragments: Vec<Fragment>,
}

impl Function<'_> {
    /// The symbol name, or the address for a function without one.
    pub fn label(&self) -> Cow<'_, str> {
        if self.name.is_empty() { self.address.to_string().into() } else { self.name.as_ref().into() }
    }
}

/// What decided a fragment's parent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParentRule {
    /// Only one function has the parent's name.
    Unique,
    /// One of several is in the fragment's own `STT_FILE` group.
    File,
    /// A local fragment takes the last local of that name, in address order.
    LastLocal,
    /// Branches, table entries and landing pads.
    ControlFlow,
}

impl fmt::Display for ParentRule {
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
    pub rule: ParentRule,
}

type ByRegion<T> = IndexVec<RegionId, T>;

fn is_fragment(file: &Loaded, references: &References, region: RegionId) -> bool {
    let start = file.region(region).code.start;
    if references.called.contains(start) || file.has_function_name(region) {
        return false;
    }
    if file.proposed_parent(region).is_some() {
        return true;
    }
    if references.links.within(&file.region(region).code).is_empty() {
        return false;
    }
    let at_start = references.links.starting_at(start);
    let is_used_as_function = !references.held.starting_at(start).is_empty()
        || (!at_start.is_empty() && at_start.iter().all(|link| link.is_jump));
    file.is_bounded(region) && !(is_used_as_function && file.starts_like_function(region))
}

/// The functions by address, and the function of each region.
pub fn join<'a>(
    file: &Loaded<'a>,
    references: &References,
) -> (IndexVec<FunctionId, Function<'a>>, ByRegion<FunctionId>) {
    let is_fragment = file.code.par_ids().map(|region| is_fragment(file, references, region));
    let is_fragment = ByRegion::from(is_fragment.collect::<Vec<_>>());
    let (by_flow, by_name) =
        rayon::join(|| parents_by_flow(file, references, &is_fragment), || parents_by_name(file, &is_fragment));
    let parent_of = |region: RegionId| {
        let sources = by_flow.get(&region).map_or(&[][..], |sources| sources);
        match (by_name.get(&region), sources) {
            (Some(&(parent, rule)), _) if sources.is_empty() || sources.contains(&parent) => Some((parent, rule)),
            (_, &[parent]) => Some((parent, ParentRule::ControlFlow)),
            _ => None,
        }
    };
    let parents: ByRegion<_> = file.code.ids().map(|id| is_fragment[id].then(|| parent_of(id)).flatten()).collect();

    let mut functions = IndexVec::with_capacity(parents.len());
    let mut owners: ByRegion<_> = index_vec![FunctionId::new(0); parents.len()];
    for region in file.code.ids().filter(|&region| parents[region].is_none()) {
        let (code, name) = (&file.region(region).code, file.names(region).first());
        owners[region] = functions.push(Function {
            name: name.map_or(Cow::Borrowed(""), |name| name.text.clone()),
            file: String::from_utf8_lossy(name.map_or(&[], |name| name.file)),
            address: code.start,
            size: code.size(),
            regions: smallvec![region],
            fragments: Vec::new(),
        });
    }
    for (region, parent) in file.code.ids().zip(parents) {
        let Some((parent, rule)) = parent else { continue };
        let owner = owners[parent];
        owners[region] = owner;
        functions[owner].regions.push(region);
        functions[owner].fragments.push(Fragment { region, rule });
    }
    (functions, owners)
}

/// For each fragment, the functions that enter it, directly or through other fragments.
fn parents_by_flow(
    file: &Loaded,
    references: &References,
    is_fragment: &ByRegion<bool>,
) -> FxHashMap<RegionId, SmallVec<[RegionId; 2]>> {
    /// With more sources than this, a fragment is shared anyway.
    const ENOUGH: usize = 8;
    let mut onward: FxHashMap<RegionId, Vec<RegionId>> = FxHashMap::default();
    let mut pending = Vec::new();
    for (from, to) in references.links.iter().map(|link| (link.from, file.region_at(link.to))) {
        match to.filter(|&to| is_fragment[to]) {
            Some(to) if is_fragment[from] => onward.entry(from).or_default().push(to),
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

/// The functions of one name.
#[derive(Default)]
struct Bearers {
    /// Each with its `STT_FILE` group.
    by_group: Vec<(u32, RegionId)>,
    last_local: Option<RegionId>,
}

fn parents_by_name(file: &Loaded, is_fragment: &ByRegion<bool>) -> FxHashMap<RegionId, (RegionId, ParentRule)> {
    let (fragments, others): (Vec<_>, Vec<_>) = file.code.ids().partition(|&region| is_fragment[region]);
    let proposals: Vec<_> = fragments.iter().filter_map(|&id| Some((id, file.proposed_parent(id)?))).collect();
    let mut bearers: FxHashMap<&str, Bearers> = proposals.iter().map(|p| (p.1.1, Bearers::default())).collect();
    for region in others.into_iter().take_while(|_| !proposals.is_empty()) {
        for name in file.names(region) {
            if let Some(bearers) = bearers.get_mut(name.text.as_ref()) {
                bearers.by_group.push((name.group, region));
                bearers.last_local = name.is_local.then_some(region).or(bearers.last_local);
            }
        }
    }
    bearers.values_mut().for_each(|bearers| bearers.by_group.sort_unstable());
    let choose = |own: &CodeSymbol, Bearers { by_group, last_local }: &Bearers| {
        let later = &by_group[by_group.partition_point(|bearer| bearer.0 < own.group)..];
        let mut in_file = later.iter().take_while(|bearer| own.group != 0 && bearer.0 == own.group);
        match (&by_group[..], in_file.next(), in_file.next()) {
            ([only], ..) => Some((only.1, ParentRule::Unique)),
            (_, Some(only), None) => Some((only.1, ParentRule::File)),
            _ => last_local.filter(|_| own.is_local).map(|last| (last, ParentRule::LastLocal)),
        }
    };
    proposals.into_iter().filter_map(|(id, (own, parent))| Some((id, choose(own, &bearers[parent])?))).collect()
}
