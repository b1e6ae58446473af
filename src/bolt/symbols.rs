//! BOLT's names for functions and fragments.
//!
//! BOLT calls the second local `step` in address order `step/2`. That rank changes with the link order, so here it is
//! only the last resort: a call from a function that is already placed shows which `step` it reaches, and otherwise
//! the offsets have to fit the code.

use rayon::prelude::*;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use crate::arch::{Flow, Inst};
use crate::matching::Stage;
use crate::matching::target::Target;
use crate::names;
use crate::profile::FdataSymbol;
use crate::program::{Name, RegionId};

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
pub fn spell(target: &Target, region: RegionId) -> String {
    let program = target.program;
    match program.names(region).first() {
        None => format!("{UNNAMED}{:x}", program.region(region).code.start),
        Some(name) if !name.is_local => name.text.to_string(),
        Some(name) => {
            let canonical = names::canonical(&name.text);
            let namesakes = target.family(&canonical).filter(|(_, other)| other.is_local && other.text == name.text);
            format!("{}/{}", name.text, 1 + namesakes.take_while(|&(other, _)| other != region).count())
        }
    }
}

#[derive(Clone, Copy)]
struct Choice {
    region: RegionId,
    stage: Stage,
    has_rank: bool,
}

pub struct Resolver<'a> {
    target: &'a Target<'a>,
    symbols: &'a [FdataSymbol],
    choices: Vec<SmallVec<[Choice; 1]>>,
    found: Vec<Option<(RegionId, Stage)>>,
    taken: FxHashSet<RegionId>,
}

impl<'a> Resolver<'a> {
    /// The region of each symbol.
    pub fn resolve(target: &'a Target<'a>, symbols: &'a [FdataSymbol]) -> Vec<Option<(RegionId, Stage)>> {
        target.index();
        let choices = symbols.par_iter().map(|symbol| choices(target, &Spelling::parse(&symbol.name))).collect();
        let mut resolver =
            Resolver { target, symbols, choices, found: vec![None; symbols.len()], taken: FxHashSet::default() };
        let mut placed = Vec::new();
        for symbol in 0..symbols.len() {
            if let [Choice { region, stage: Stage::Exact, .. }] = resolver.choices[symbol][..] {
                resolver.place(symbol, region, Stage::Exact);
                placed.push(symbol);
            }
        }
        resolver.follow_calls(placed);
        resolver.place_by_fit();
        resolver.found
    }

    fn place(&mut self, symbol: usize, region: RegionId, stage: Stage) {
        self.found[symbol] = Some((region, stage));
        self.taken.insert(region);
    }

    fn follow_calls(&mut self, mut pending: Vec<usize>) {
        let program = self.target.program;
        while let Some(caller) = pending.pop() {
            let Some((region, _)) = self.found[caller] else { continue };
            let mut code = None;
            for branch in &self.symbols[caller].branches {
                let callee = branch.symbol as usize;
                if self.found[callee].is_some() || Spelling::parse(&self.symbols[callee].name).is_foreign() {
                    continue;
                }
                let code = code.get_or_insert_with(|| self.target.instructions(region));
                let Some(site) = at_offset(code, branch.from).filter(|site| site.flow.is_direct()) else { continue };
                let Some(reached) = program.region_at(site.target).filter(|&reached| reached != region) else {
                    continue;
                };
                let stage = match self.choices[callee].iter().find(|choice| choice.region == reached) {
                    Some(choice) => choice.stage,
                    None if self.choices[callee].is_empty()
                        && !self.taken.contains(&reached)
                        && self.fit(callee, reached) >= 1.0 =>
                    {
                        Stage::CallGraph
                    }
                    None => continue,
                };
                self.place(callee, reached, stage);
                pending.push(callee);
            }
        }
    }

    fn place_by_fit(&mut self) {
        /// Among more namesakes than this, only the one with the right rank and the first few are tried.
        const MANY: usize = 16;
        let open = (0..self.symbols.len()).filter(|&symbol| self.found[symbol].is_none());
        let candidates = open.flat_map(|symbol| {
            let free = self.choices[symbol].iter().filter(|choice| !self.taken.contains(&choice.region));
            free.enumerate()
                .filter(|(index, choice)| *index < MANY || choice.has_rank)
                .map(move |(_, &choice)| (symbol, choice))
        });
        let score = |(symbol, choice): (usize, Choice)| {
            let hint = 0.002 * f32::from(choice.stage == Stage::Exact) + 0.001 * f32::from(choice.has_rank);
            (self.fit(symbol, choice.region) + hint, symbol, choice)
        };
        let mut scored: Vec<_> = candidates.collect::<Vec<_>>().into_par_iter().map(score).collect();
        scored.sort_by(|a, b| b.0.total_cmp(&a.0));
        for (_, symbol, choice) in scored {
            if self.found[symbol].is_none() && !self.taken.contains(&choice.region) {
                self.place(symbol, choice.region, choice.stage);
                self.follow_calls(vec![symbol]);
            }
        }
    }

    /// The share of a symbol's lines that the region's instructions could have produced.
    fn fit(&self, symbol: usize, region: RegionId) -> f32 {
        let (code, own) = (self.target.instructions(region), &self.symbols[symbol]);
        let branches = own.branches.iter().map(|branch| {
            let Some(site) = at_offset(&code, branch.from) else { return false };
            match branch.symbol as usize {
                callee if callee == symbol => at_offset(&code, branch.to).is_some(),
                _ if site.flow != Flow::Call => true,
                callee => {
                    let wanted = Spelling::parse(&self.symbols[callee].name).name.trim_end_matches("@PLT");
                    let reached = self.found[callee].map(|(region, _)| self.target.program.region(region).code.start);
                    let name = self.target.callee_name(site);
                    reached.map_or(
                        name.is_empty() || names::canonical(&String::from_utf8_lossy(name)) == names::canonical(wanted),
                        |start| start == site.target,
                    )
                }
            }
        });
        let samples = own.samples.iter().map(|sample| at_offset(&code, sample.at).is_some());
        let (fitting, all) =
            branches.chain(samples).fold((0, 0), |(fitting, all), fits| (fitting + u32::from(fits), all + 1));
        if all == 0 { 1.0 } else { fitting as f32 / all as f32 }
    }
}

pub fn at_offset(code: &[Inst], offset: u64) -> Option<&Inst> {
    let address = code.first()?.address.checked_add(offset)?;
    code.binary_search_by_key(&address, |inst| inst.address).ok().map(|index| &code[index])
}

fn choices(target: &Target, spelling: &Spelling) -> SmallVec<[Choice; 1]> {
    if let Some(address) = spelling.name.strip_prefix(UNNAMED).and_then(|hex| u64::from_str_radix(hex, 16).ok()) {
        let region =
            target.program.region_at(address).filter(|&region| target.program.region(region).code.start == address);
        return region.map(|region| Choice { region, stage: Stage::Exact, has_rank: true }).into_iter().collect();
    }
    let canonical = names::canonical(spelling.name);
    let mut family: SmallVec<[(RegionId, &Name); 2]> = target.family(&canonical).collect();
    let is_fragment = |name: &str| names::fragment_parent(name).is_some();
    family.retain(|(_, name)| is_fragment(&name.text) == is_fragment(spelling.name));
    let mut narrow = |keep: &dyn Fn(&Name) -> bool| {
        if family.iter().any(|(_, name)| keep(name)) {
            family.retain(|(_, name)| keep(name));
        }
    };
    narrow(&|name| !spelling.file.is_empty() && name.file == spelling.file.as_bytes());
    // Renaming suffixes change places just as ranks do.
    narrow(&|name| {
        name.text == spelling.name
            && names::lineage(names::fragment_parent(&name.text).unwrap_or(&name.text)).renaming.is_empty()
    });
    narrow(&|name| name.is_local == spelling.rank.is_some());
    let mut rank = 0;
    let choice = |(region, name): (RegionId, &Name)| {
        let is_exact = name.text == spelling.name;
        rank += usize::from(is_exact);
        Choice {
            region,
            stage: if is_exact { Stage::Exact } else { Stage::Canonical },
            has_rank: is_exact && spelling.rank.unwrap_or(1) == rank,
        }
    };
    family.into_iter().map(choice).collect()
}
