//! The binary that counts are put on, with the look-ups that matching needs, each made on first use.

use std::borrow::Cow;
use std::sync::OnceLock;

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use crate::arch::{Decoded, Flow, Inst};
use crate::names;
use crate::program::{Callee, Cfg, FunctionId, Name, Pin, Program, RegionId};

type Index = FxHashMap<u64, SmallVec<[RegionId; 2]>>;

pub struct Target<'a> {
    pub program: &'a Program<'a>,
    pub build: u64,
    cfgs: Vec<OnceLock<Result<Box<Cfg>, Pin>>>,
    /// Regions in address order, by a hash of each of their canonical names.
    by_canonical_name: OnceLock<Index>,
}

impl<'a> Target<'a> {
    pub fn new(program: &'a Program<'a>) -> Self {
        let cfgs = program.function_ids().map(|_| OnceLock::new()).collect();
        Target { program, build: program.build(), cfgs, by_canonical_name: OnceLock::new() }
    }

    pub fn cfg(&self, id: FunctionId) -> Result<&Cfg, Pin> {
        self.cfgs[id.0 as usize].get_or_init(|| self.program.cfg(id).map(Box::new)).as_deref().map_err(|&pin| pin)
    }

    /// For a function that probably never ran: its graph is not kept.
    pub fn passing_cfg(&self, id: FunctionId) -> Option<Cow<'_, Cfg>> {
        match self.cfgs[id.0 as usize].get() {
            Some(cfg) => cfg.as_deref().ok().map(Cow::Borrowed),
            None => self.program.cfg(id).ok().map(Cow::Owned),
        }
    }

    pub fn take_cfg(&mut self, id: FunctionId) -> Result<Cfg, Pin> {
        self.cfgs[id.0 as usize].take().map_or_else(|| self.program.cfg(id), |cfg| cfg.map(|cfg| *cfg))
    }

    /// Every region, fragments too, with a symbol of this canonical name, and that symbol; by address.
    pub fn family<'s>(&'s self, canonical: &'s str) -> impl Iterator<Item = (RegionId, &'a Name<'a>)> + 's {
        let regions = self.index().get(&xxh3_64(canonical.as_bytes())).into_iter().flatten();
        let named = regions.flat_map(|&region| self.program.names(region).iter().map(move |name| (region, name)));
        named.filter(move |(_, name)| names::canonical(&name.text) == canonical)
    }

    /// Must first be called outside parallel work, which could otherwise wait for itself.
    pub fn index(&self) -> &Index {
        self.by_canonical_name.get_or_init(|| {
            let keys = |region: RegionId| {
                let key = move |name: &Name| (region, xxh3_64(names::canonical(&name.text).as_bytes()));
                self.program.names(region).iter().map(key)
            };
            let regions = self.program.functions.par_iter().flat_map_iter(|function| function.regions.iter().copied());
            let mut keys: Vec<(RegionId, u64)> = regions.flat_map_iter(keys).collect();
            keys.sort();
            keys.dedup();
            let mut index = Index::with_capacity_and_hasher(keys.len(), Default::default());
            keys.into_iter().for_each(|(region, key)| index.entry(key).or_default().push(region));
            index
        })
    }

    /// The function whose entry is the region's start.
    pub fn function_of(&self, region: RegionId) -> Option<FunctionId> {
        Some(self.program.owner(region)).filter(|&id| self.program.function(id).regions[0] == region)
    }

    pub fn instructions(&self, region: RegionId) -> Vec<Inst> {
        let (code, mut decoded) = (&self.program.region(region).code, Decoded::default());
        self.program.isa.decode(self.program.bytes(code.clone()), code.start, &(0..0), &mut decoded);
        decoded.insts
    }

    /// The function that a call or jump is known to enter.
    pub fn callee(&self, site: &Inst) -> Option<FunctionId> {
        match self.program.callee(site) {
            Callee::Known(address) => self.program.function_at(address),
            _ => None,
        }
    }

    /// The name of what a call or jump goes to; empty if it is unknown.
    pub fn callee_name(&self, site: &Inst) -> &'a [u8] {
        match self.program.callee(site) {
            Callee::Known(address) => self.program.name_at(address),
            Callee::Import(import) => import.name,
            Callee::Unknown => &[],
        }
    }
}

pub fn is_call(inst: &Inst) -> bool {
    matches!(inst.flow, Flow::Call | Flow::IndirectCall)
}

pub fn is_transfer(inst: &Inst) -> bool {
    inst.flow.is_direct() || matches!(inst.flow, Flow::IndirectCall | Flow::IndirectJump)
}
