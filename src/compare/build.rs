//! One build's functions, as a person would count them.
//!
//! A rewritten file holds most hot functions twice, and to [`Program`] those are two functions. Here the new code and
//! what is left of the old are one [`FunctionBody`]. Both files are inputs here, so all addresses are [`OldAddr`].

use std::ops::Range;

use object::elf as abi;
use oxc_index::{IndexVec, define_nonmax_u32_index_type};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::address::{AddrRange, OldAddr, RangeMap};
use crate::arch::Flow;
use crate::elf::{Elf, Section};
use crate::map::{AddressMap, Part, PartKind};
use crate::names;
use crate::program::{Program, RegionId};

/// What BOLT calls the section that it has copied functions out of.
const BOLT_OLD_CODE: &str = ".bolt.org.text";

/// The tool that wrote the file, unless a linker did.
pub fn optimizer(elf: &Elf) -> Option<&'static str> {
    let ours = elf.new_code().or(elf.section(crate::map::SECTION)).map(|_| "relayout");
    ours.or(elf.section(".note.bolt_info").or(elf.section(BOLT_OLD_CODE)).map(|_| "BOLT"))
}

define_nonmax_u32_index_type! { pub struct BodyId; }

pub struct FunctionBody<'a> {
    /// Empty if no symbol names the function.
    pub name: &'a str,
    /// The least of its names. Which alias a symbol table lists first is chance.
    pub key: &'a str,
    pub file: &'a str,
    /// The region with the entry, then the fragments. Where there are `parts`, this is the old code.
    pub regions: SmallVec<[Range<OldAddr>; 2]>,
    /// Its new code according to the address map, the part with the entry first.
    pub parts: Vec<&'a Part>,
    /// Whether an optimizer has written the function in a new place.
    pub is_copy: bool,
    /// Nameless code among BOLT's originals, which may be what a copied function has left behind.
    pub may_be_dead: bool,
    /// Where the linker put the function, if that is known.
    pub home: OldAddr,
}

impl FunctionBody<'_> {
    pub fn entry(&self) -> OldAddr {
        self.regions[0].start
    }

    pub fn holds(&self, address: OldAddr) -> bool {
        self.regions.iter().any(|region| region.contains(&address))
    }

    /// The code that runs when the function is called, the entry first.
    pub fn live_code(&self) -> SmallVec<[Range<OldAddr>; 2]> {
        let code = |part: &&Part| part.code.start.in_input()..part.code.end.in_input();
        if self.parts.is_empty() { self.regions.clone() } else { self.parts.iter().map(code).collect() }
    }
}

pub struct Build<'a> {
    pub elf: &'a Elf<'a>,
    /// For our own output this is the original if that is at hand, whose code has nothing overwritten.
    pub program: &'a Program<'a>,
    /// Empty unless the file is our own output.
    pub map: &'a AddressMap,
    /// By entry.
    pub bodies: IndexVec<BodyId, FunctionBody<'a>>,
    pub has_symbols: bool,
    /// Of each region and part.
    owners: RangeMap<(Range<OldAddr>, BodyId)>,
    /// The key of the body at each entry, which spares millions of searches.
    entries: FxHashMap<OldAddr, &'a str>,
}

impl<'a> Build<'a> {
    pub fn new(elf: &'a Elf<'a>, program: &'a Program<'a>, map: &'a AddressMap) -> Self {
        // The table that we give a stripped file names only what it exports.
        let has_symbols = program.elf.symbols(abi::SHT_SYMTAB).iter().any(|symbol| symbol.kind() == abi::STT_FILE);
        let (bodies, owners, entries) = Default::default();
        let mut build = Self { elf, program, map, bodies, has_symbols, owners, entries };
        build.bodies = build.find_bodies().into();
        if let Some(old_code) = elf.section(BOLT_OLD_CODE) {
            build.sort_out_bolt(old_code.addresses());
            build.join_split_parts();
        }
        let owners = build.bodies.iter_enumerated().flat_map(|(id, body)| {
            let old = body.regions.iter().filter(|_| !body.parts.is_empty()).cloned();
            old.chain(body.live_code()).map(move |code| (code, id))
        });
        let entries = build.bodies.iter().map(|body| (body.entry(), body.key)).collect();
        Self { owners: owners.collect(), entries, ..build }
    }

    fn find_bodies(&self) -> Vec<FunctionBody<'a>> {
        let program = self.program;
        let mut parts: FxHashMap<OldAddr, Vec<&Part>> = FxHashMap::default();
        for part in self.map.parts.iter() {
            let own = parts.entry(part.function).or_default();
            own.insert(if part.kind == PartKind::Hot { 0 } else { own.len() }, part);
        }
        let new_code = self.elf.new_code().map(Section::addresses).unwrap_or_default();
        // Each region of old code goes with the entry that it belongs to.
        let mut regions = Vec::with_capacity(program.functions.len());
        for function in &program.functions {
            let owner = self.map.parts.at(function.address.in_output()).map_or(function.address, |part| part.function);
            for &region in &function.regions {
                let start = program.region(region).code.start;
                if !new_code.contains(&start) {
                    let entry = if parts.contains_key(&start) { start } else { owner };
                    regions.push((entry, start != entry, region));
                }
            }
        }
        regions.par_sort_unstable();
        let body = |group: &[(OldAddr, bool, RegionId)]| {
            let parts = parts.get(&group[0].0).cloned().unwrap_or_default();
            // Symbols move to the copy.
            let copy = parts.first().and_then(|part| program.region_at(part.code.start.in_input()));
            let named = copy.unwrap_or(group[0].2);
            let (names, function) = (program.names(named), program.function(program.owner(named)));
            let name = names.first().map_or("", |name| &name.text);
            FunctionBody {
                name,
                key: names.iter().filter(|name| name.is_function).map(|name| &*name.text).fold(name, Ord::min),
                file: &function.file,
                regions: group.iter().map(|region| program.region(region.2).code.clone()).collect(),
                is_copy: !parts.is_empty(),
                parts,
                may_be_dead: false,
                home: group[0].0,
            }
        };
        regions.par_chunk_by(|first, second| first.0 == second.0).map(body).collect()
    }

    /// BOLT leaves a jump named `f.org.0` where `f` was, or the old code without a name.
    fn sort_out_bolt(&mut self, old_code: Range<OldAddr>) {
        let new_code = self.elf.section(".text").map_or(OldAddr::MAX, |section| section.address);
        let (program, has_names) = (self.program, self.has_symbols);
        let copy_of = |body: &FunctionBody| {
            let jump =
                program.inst_at(body.entry() + program.isa.landing_marker(program.bytes(body.regions[0].clone())))?;
            (jump.flow == Flow::Jump && jump.target >= new_code).then_some(jump.target)
        };
        let mut homes = FxHashMap::default();
        self.bodies.raw.retain_mut(|body| {
            body.is_copy = body.entry() >= new_code;
            body.may_be_dead = body.name.is_empty() && old_code.contains(&body.entry());
            let is_stub = body.name.rsplit('.').nth(1) == Some("org");
            let copy = (body.may_be_dead && !has_names).then(|| copy_of(body)).flatten();
            if let Some(copy) = copy {
                // A function that is only a tail call looks the same, but is smaller than most.
                let home = homes.entry(copy).or_default();
                *home = (body.regions[0].size(), body.entry()).max(*home);
            }
            !is_stub && copy.is_none() && !(body.may_be_dead && has_names)
        });
        for body in &mut self.bodies {
            body.home = homes.get(&body.entry()).map_or(body.home, |home| home.1);
        }
    }

    /// BOLT also splits a compiler's `f.cold`, and its `f.cold.cold.0` has only a fragment for a parent.
    fn join_split_parts(&mut self) {
        let parent = |body: &FunctionBody<'a>| names::fragment_parent(body.name).filter(|_| body.name.ends_with(".0"));
        let mut hosts: FxHashMap<_, _> = self.bodies.iter().filter_map(|body| Some((parent(body)?, None))).collect();
        for (index, body) in self.bodies.iter_enumerated() {
            for region in body.regions.iter().filter_map(|code| self.program.region_at(code.start)) {
                let name = self.program.names(region).first().map_or("", |name| &name.text);
                hosts.entry(name).and_modify(|host| *host = Some(index));
            }
        }
        for index in self.bodies.indices() {
            let host = parent(&self.bodies[index]).and_then(|name| hosts[name]);
            if let Some(host) = host.filter(|&host| host != index && !self.bodies[host].regions.is_empty()) {
                let regions = std::mem::take(&mut self.bodies[index].regions);
                self.bodies[host].regions.extend(regions);
            }
        }
        self.bodies.retain(|body| !body.regions.is_empty());
    }

    pub fn par_ids(&self) -> impl IndexedParallelIterator<Item = BodyId> {
        (0..self.bodies.len()).into_par_iter().map(BodyId::new)
    }

    pub fn code_sections(&self) -> impl Iterator<Item = &'a Section<'a>> {
        self.elf.sections.iter().filter(|section| section.is_code())
    }

    pub fn shares_program_with(&self, other: &Build) -> bool {
        std::ptr::eq(self.program, other.program)
    }

    /// Whether the function would still show if the file were stripped.
    pub fn survives_stripping(&self, body: &FunctionBody) -> bool {
        self.program.region_at(body.entry()).is_some_and(|region| self.program.fde(region).is_some())
    }

    /// Whether the old code is read from a file in which jumps to new code have overwritten some of it.
    pub fn is_overwritten(&self, body: &FunctionBody) -> bool {
        !body.parts.is_empty() && !self.has_original()
    }

    pub fn has_original(&self) -> bool {
        !std::ptr::eq(self.elf, self.program.elf)
    }

    pub fn body_at(&self, address: OldAddr) -> Option<BodyId> {
        self.owners.at(address).map(|owner| owner.1)
    }

    pub fn name_of_entry(&self, address: OldAddr) -> Option<&'a str> {
        self.entries.get(&address).copied().filter(|name| !name.is_empty())
    }

    /// The name of the function or stub that a transfer to `address` enters; empty if there is none.
    pub fn name_at(&self, address: OldAddr) -> &'a str {
        let key = self.name_of_entry(address).or_else(|| Some(self.bodies[self.body_at(address)?].key));
        key.unwrap_or_else(|| str::from_utf8(self.program.name_at(address)).unwrap_or_default())
    }
}
