//! BOLT's names for functions and fragments.
//!
//! BOLT calls the second local `step` in address order `step/2`. That rank changes with the link order, so here it is
//! only the last resort: a call from a function that is already placed shows which `step` it reaches, and otherwise
//! the offsets have to fit the code.

use oxc_index::index_vec;
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::model::FdataSymbol;
use crate::address::{OldAddr, RangeMap};
use crate::arch::{Flow, Inst};
use crate::matching::code::{NameIndex, callee_name, instructions};
use crate::matching::{MatchStage, MatchTarget};
use crate::names;
use crate::profile::{ByRecord, RecordId};
use crate::program::{CodeSymbol, Program, RegionId};

const UNNAMED: &str = "__BOLT_FDE_FUNCat";

pub struct Spelling<'a> {
    pub name: &'a str,
    pub file: &'a str,
    /// From 1; `None` for a global symbol.
    rank: Option<usize>,
}

impl<'a> Spelling<'a> {
    pub fn parse(text: &'a str) -> Self {
        let ranked = text.rsplit_once('/').and_then(|(rest, rank)| Some((rest, rank.parse().ok()?)));
        let Some((rest, rank)) = ranked else { return Spelling { name: text, file: "", rank: None } };
        let (name, file) = rest.split_once('/').unwrap_or((rest, ""));
        Spelling { name, file, rank: Some(rank) }
    }

    pub fn is_foreign(&self) -> bool {
        self.name.is_empty() || self.name.ends_with("@PLT") || self.name.starts_with("__BOLT_PSEUDO")
    }
}

/// What BOLT calls a region.
pub fn spell(program: &Program, index: &NameIndex, region: RegionId) -> String {
    match program.names(region).first() {
        None => format!("{UNNAMED}{:x}", program.region(region).code.start.get()),
        Some(name) if !name.is_local => name.text.to_string(),
        Some(name) => {
            let canonical = names::canonical(&name.text);
            let namesakes = index.family(program, &canonical).filter(|(_, it)| it.is_local && it.text == name.text);
            format!("{}/{}", name.text, 1 + namesakes.take_while(|&(other, _)| other != region).count())
        }
    }
}

/// A region that a symbol stands for, or may.
#[derive(Clone, Copy)]
pub struct Resolved {
    pub region: RegionId,
    pub stage: MatchStage,
    has_rank: bool,
}

pub fn resolve(target: &MatchTarget, symbols: &ByRecord<FdataSymbol>) -> ByRecord<Option<Resolved>> {
    let index = target.name_index();
    let choices = symbols.raw.par_iter().map(|symbol| choices(target, index, &Spelling::parse(&symbol.name)));
    let (choices, found) = (choices.collect::<Vec<_>>().into(), index_vec![None; symbols.len()]);
    let mut resolver = SymbolResolver { program: target, symbols, choices, found, taken: FxHashSet::default() };
    let mut placed = Vec::new();
    for symbol in symbols.indices() {
        if let [only @ Resolved { stage: MatchStage::Exact, .. }] = resolver.choices[symbol][..] {
            resolver.place(symbol, only);
            placed.push(symbol);
        }
    }
    resolver.follow_calls(placed);
    resolver.place_by_fit();
    resolver.found
}

struct SymbolResolver<'a> {
    program: &'a Program<'a>,
    symbols: &'a ByRecord<FdataSymbol>,
    choices: ByRecord<SmallVec<[Resolved; 1]>>,
    found: ByRecord<Option<Resolved>>,
    taken: FxHashSet<RegionId>,
}

impl SymbolResolver<'_> {
    fn place(&mut self, symbol: RecordId, found: Resolved) {
        self.found[symbol] = Some(found);
        self.taken.insert(found.region);
    }

    fn follow_calls(&mut self, mut pending: Vec<RecordId>) {
        while let Some(caller) = pending.pop() {
            let Some(Resolved { region: own, .. }) = self.found[caller] else { continue };
            let mut code = None;
            for branch in &self.symbols[caller].branches {
                let callee = branch.symbol;
                if self.found[callee].is_some() || Spelling::parse(&self.symbols[callee].name).is_foreign() {
                    continue;
                }
                let code = code.get_or_insert_with(|| instructions(self.program, own));
                let Some(site) = at_offset(code, branch.from).filter(|site| site.flow.is_direct()) else { continue };
                let Some(region) = self.program.region_at(site.target).filter(|&it| it != own) else { continue };
                let choices = &self.choices[callee];
                let is_renamed =
                    || choices.is_empty() && !self.taken.contains(&region) && self.fit(callee, region) >= 1.0;
                let renamed =
                    || is_renamed().then_some(Resolved { region, stage: MatchStage::CallGraph, has_rank: false });
                if let Some(found) = choices.iter().copied().find(|choice| choice.region == region).or_else(renamed) {
                    self.place(callee, found);
                    pending.push(callee);
                }
            }
        }
    }

    fn place_by_fit(&mut self) {
        /// Among more namesakes than this, only the one with the right rank and the first few are tried.
        const MANY: usize = 16;
        let open = self.symbols.indices().filter(|&symbol| self.found[symbol].is_none());
        let candidates = open.flat_map(|symbol| {
            let free = self.choices[symbol].iter().filter(|choice| !self.taken.contains(&choice.region)).enumerate();
            free.filter(|(index, choice)| *index < MANY || choice.has_rank).map(move |(_, &choice)| (symbol, choice))
        });
        let score = |(symbol, choice): (RecordId, Resolved)| {
            let hint = 0.002 * f32::from(choice.stage == MatchStage::Exact) + 0.001 * f32::from(choice.has_rank);
            (self.fit(symbol, choice.region) + hint, symbol, choice)
        };
        let mut scored: Vec<_> = candidates.collect::<Vec<_>>().into_par_iter().map(score).collect();
        scored.sort_by(|a, b| b.0.total_cmp(&a.0));
        for (_, symbol, choice) in scored {
            if self.found[symbol].is_none() && !self.taken.contains(&choice.region) {
                self.place(symbol, choice);
                self.follow_calls(vec![symbol]);
            }
        }
    }

    /// The share of a symbol's lines that the region's instructions could have produced.
    fn fit(&self, symbol: RecordId, region: RegionId) -> f32 {
        let (code, own) = (instructions(self.program, region), &self.symbols[symbol]);
        let branches = own.branches.iter().filter(|branch| match at_offset(&code, branch.from) {
            Some(_) if branch.symbol == symbol => at_offset(&code, branch.to).is_some(),
            Some(site) => site.flow != Flow::Call || self.may_call(site, branch.symbol),
            None => false,
        });
        let fitting = branches.count() + own.samples.keys().filter_map(|&at| at_offset(&code, at)).count();
        let all = own.branches.len() + own.samples.len();
        if all == 0 { 1.0 } else { fitting as f32 / all as f32 }
    }

    fn may_call(&self, site: &Inst, callee: RecordId) -> bool {
        if let Some(found) = self.found[callee] {
            return self.program.region(found.region).code.start == site.target;
        }
        let wanted = Spelling::parse(&self.symbols[callee].name).name.trim_end_matches("@PLT");
        let name = String::from_utf8_lossy(callee_name(self.program, site));
        name.is_empty() || names::canonical(&name) == names::canonical(wanted)
    }
}

pub fn at_offset(code: &RangeMap<Inst>, offset: u64) -> Option<&Inst> {
    code.starting_at(code.first()?.address.saturating_add(offset)).first()
}

fn choices(program: &Program, index: &NameIndex, spelling: &Spelling) -> SmallVec<[Resolved; 1]> {
    let address = spelling.name.strip_prefix(UNNAMED).and_then(|hex| u64::from_str_radix(hex, 16).ok());
    if let Some(address) = address.map(OldAddr::new) {
        let region = program.region_at(address).filter(|&region| program.region(region).code.start == address);
        return region
            .map(|region| Resolved { region, stage: MatchStage::Exact, has_rank: true })
            .into_iter()
            .collect();
    }
    let mut family: SmallVec<[_; 2]> = index.family(program, &names::canonical(spelling.name)).collect();
    let is_fragment = |name: &str| names::fragment_parent(name).is_some();
    family.retain(|(_, name)| is_fragment(&name.text) == is_fragment(spelling.name));
    let mut narrow = |keep: &dyn Fn(&CodeSymbol) -> bool| {
        if family.iter().any(|(_, name)| keep(name)) {
            family.retain(|(_, name)| keep(name));
        }
    };
    narrow(&|name| !spelling.file.is_empty() && name.file == spelling.file.as_bytes());
    // Renaming suffixes change places just as ranks do.
    let is_renamed = |name: &str| !names::lineage(names::fragment_parent(name).unwrap_or(name)).renaming.is_empty();
    narrow(&|name| name.text == spelling.name && !is_renamed(spelling.name));
    narrow(&|name| name.is_local == spelling.rank.is_some());
    let mut rank = 0;
    let choice = |(region, name): (RegionId, &CodeSymbol)| {
        let is_exact = name.text == spelling.name;
        rank += usize::from(is_exact);
        let stage = if is_exact { MatchStage::Exact } else { MatchStage::Canonical };
        Resolved { region, stage, has_rank: is_exact && spelling.rank.unwrap_or(1) == rank }
    };
    family.into_iter().map(choice).collect()
}
