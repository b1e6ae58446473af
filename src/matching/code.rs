//! What matching asks about a program's instructions and names.

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use crate::address::{OldAddr, RangeMap, located};
use crate::arch::{Decoded, Flow, Inst};
use crate::names;
use crate::program::{BlockId, Callee, Cfg, CodeSymbol, FunctionId, Program, RegionId};

located!(Inst, OldAddr, |inst| at inst.address);

pub fn instructions(program: &Program, region: RegionId) -> RangeMap<Inst> {
    let (start, mut decoded) = (program.region(region).code.start, Decoded::default());
    program.isa.decode(program.bytes_of(region), start, &Default::default(), &mut decoded);
    RangeMap::new(decoded.insts)
}

/// Whether it is a call or a jump.
pub fn is_transfer(inst: &Inst) -> bool {
    inst.flow.is_direct() || matches!(inst.flow, Flow::IndirectCall | Flow::IndirectJump)
}

/// The block's call or jump that lies nearest to `offset` bytes from its start.
pub fn transfer_near(cfg: &Cfg, block: BlockId, offset: u32) -> Option<&Inst> {
    let address = cfg.block(block).address.offset(offset);
    let (before, after) = cfg.sites(block).split_at(cfg.sites(block).partition_point(|site| site.address < address));
    let nearest = [before.iter().rfind(|site| is_transfer(site)), after.iter().find(|site| is_transfer(site))];
    nearest.into_iter().flatten().min_by_key(|site| site.address.distance_from(address).abs())
}

pub fn site_at(cfg: &Cfg, block: BlockId, address: OldAddr) -> Option<&Inst> {
    let sites = cfg.sites(block);
    sites.binary_search_by_key(&address, |site| site.address).ok().map(|index| &sites[index])
}

/// The calls and tail calls of known functions that run as often as their blocks, in order.
pub fn sure_calls(program: &Program, cfg: &Cfg) -> Vec<(BlockId, FunctionId)> {
    let sites = cfg.ids().flat_map(|block| cfg.sites(block).iter().map(move |site| (block, site)));
    let is_last = |block| cfg.successors(block).next().is_none();
    let leaving = sites.filter(|&(block, site)| site.flow.is_call() || (is_transfer(site) && is_last(block)));
    leaving.filter_map(|(block, site)| Some((block, callee(program, site)?))).collect()
}

/// The function that a call or jump is known to enter.
pub fn callee(program: &Program, site: &Inst) -> Option<FunctionId> {
    if let Callee::Known(address) = program.callee(site) { program.function_at(address) } else { None }
}

/// The name of what a call or jump goes to; empty if it is unknown.
pub fn callee_name<'a>(program: &'a Program, site: &Inst) -> &'a [u8] {
    match program.callee(site) {
        Callee::Known(address) => program.name_at(address),
        Callee::Import(import) => import.name,
        Callee::Unknown => &[],
    }
}

/// The function whose entry is the region's start.
pub fn function_of(program: &Program, region: RegionId) -> Option<FunctionId> {
    Some(program.owner(region)).filter(|&id| program.function(id).regions[0] == region)
}

/// Regions in address order, by a hash of each of their canonical names.
pub struct NameIndex(FxHashMap<u64, SmallVec<[RegionId; 2]>>);

impl NameIndex {
    pub fn new(program: &Program) -> Self {
        let key = |name: &CodeSymbol| xxh3_64(names::canonical(&name.text).as_bytes());
        let keys = |region: RegionId| program.names(region).iter().map(move |name| (region, key(name)));
        let regions = program.functions.raw.par_iter().flat_map_iter(|function| function.regions.iter().copied());
        let mut keys: Vec<(RegionId, u64)> = regions.flat_map_iter(keys).collect();
        keys.sort();
        keys.dedup();
        let mut index = Self(FxHashMap::with_capacity_and_hasher(keys.len(), Default::default()));
        keys.into_iter().for_each(|(region, key)| index.0.entry(key).or_default().push(region));
        index
    }

    /// Every region, fragments too, with a symbol of this canonical name, and that symbol; by address.
    pub fn family<'a>(
        &self,
        program: &'a Program,
        canonical: &str,
    ) -> impl Iterator<Item = (RegionId, &'a CodeSymbol<'a>)> {
        let regions = self.0.get(&xxh3_64(canonical.as_bytes())).into_iter().flatten();
        let named = regions.flat_map(|&region| program.names(region).iter().map(move |name| (region, name)));
        named.filter(move |(_, name)| names::canonical(&name.text) == canonical)
    }
}
