//! One build's functions, as a person would count them.
//!
//! A rewritten file holds most hot functions twice, and to [`Program`] those are two functions. Here the new code and
//! what is left of the old are one [`Body`].

use std::ops::Range;

use object::elf as abi;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::arch::Flow;
use crate::elf::{Elf, Section};
use crate::map::{AddressMap, Part};
use crate::names;
use crate::program::{Program, RegionId};

/// What BOLT calls the section that it has copied functions out of.
const BOLT_OLD_CODE: &str = ".bolt.org.text";

pub fn is_from_bolt(elf: &Elf) -> bool {
    elf.section(".note.bolt_info").or(elf.section(BOLT_OLD_CODE)).is_some()
}

#[derive(Default)]
pub struct Body<'a> {
    /// Empty if no symbol names the function.
    pub name: &'a str,
    /// The least of its names. Which alias a symbol table lists first is chance.
    pub key: &'a str,
    pub file: &'a str,
    /// The region with the entry, then the fragments. Where there are `parts`, this is the old code.
    pub regions: SmallVec<[Range<u64>; 2]>,
    /// Indices of the parts of the address map, the one with the entry first.
    pub parts: SmallVec<[u32; 2]>,
    /// Whether an optimizer has written the function in a new place.
    pub is_copy: bool,
    /// Nameless code among BOLT's originals, which may be what a copied function has left behind.
    pub may_be_dead: bool,
    /// Where the linker put the function, if that is known.
    pub home: u64,
}

impl Body<'_> {
    pub fn entry(&self) -> u64 {
        self.regions[0].start
    }

    pub fn holds(&self, address: u64) -> bool {
        self.regions.iter().any(|region| region.contains(&address))
    }
}

pub struct Build<'a> {
    pub elf: &'a Elf<'a>,
    /// For our own output this is the original if that is at hand, whose code has nothing overwritten.
    pub program: &'a Program<'a>,
    /// Empty unless the file is our own output.
    pub map: &'a AddressMap,
    /// By entry.
    pub bodies: Vec<Body<'a>>,
    /// Each region and part with the index of its body; by address.
    owners: Vec<(Range<u64>, usize)>,
    /// The key of the body at each entry, which spares millions of searches.
    entries: FxHashMap<u64, &'a str>,
}

impl<'a> Build<'a> {
    pub fn new(elf: &'a Elf<'a>, program: &'a Program<'a>, map: &'a AddressMap) -> Self {
        let mut build =
            Self { elf, program, map, bodies: Vec::new(), owners: Vec::new(), entries: FxHashMap::default() };
        build.bodies = build.find_bodies();
        if let Some(old_code) = elf.section(BOLT_OLD_CODE) {
            build.sort_out_bolt(old_code.addresses());
            build.join_split_parts();
        }
        let places = build.bodies.iter().enumerate().flat_map(|(index, body)| {
            let parts = build.parts(body).map(|part| part.code.clone());
            body.regions.iter().cloned().chain(parts).map(move |code| (code, index))
        });
        let mut owners: Vec<_> = places.collect();
        owners.par_sort_by_key(|owner| owner.0.start);
        let entries = build.bodies.iter().map(|body| (body.entry(), body.key)).collect();
        Self { owners, entries, ..build }
    }

    fn find_bodies(&self) -> Vec<Body<'a>> {
        let program = self.program;
        let mut parts: FxHashMap<u64, SmallVec<[u32; 2]>> = FxHashMap::default();
        for (part, index) in self.map.parts.iter().zip(0..) {
            let own = parts.entry(part.function).or_default();
            own.insert(if part.is_entry { 0 } else { own.len() }, index);
        }
        let new_code = self.elf.new_code().map_or(0..0, Section::addresses);
        // Each region of old code goes with the entry that it belongs to.
        let mut regions = Vec::with_capacity(program.functions.len());
        for function in &program.functions {
            let owner = self.part_at(function.address).map_or(function.address, |part| part.function);
            for &region in &function.regions {
                let start = program.region(region).code.start;
                if !new_code.contains(&start) {
                    let entry = if parts.contains_key(&start) { start } else { owner };
                    regions.push((entry, start != entry, region));
                }
            }
        }
        regions.par_sort_unstable();
        let body = |group: &[(u64, bool, RegionId)]| {
            let parts = parts.get(&group[0].0).cloned().unwrap_or_default();
            // Symbols move to the copy.
            let copy = parts.first().and_then(|&part| program.region_at(self.map.parts[part as usize].code.start));
            let named = copy.unwrap_or(group[0].2);
            let (names, function) = (program.names(named), program.function(program.owner(named)));
            let name = names.first().map_or("", |name| &name.text);
            Body {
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
    fn sort_out_bolt(&mut self, old_code: Range<u64>) {
        let new_code = self.elf.section(".text").map_or(u64::MAX, |section| section.address);
        let (program, has_names) = (self.program, self.has_symbols());
        let copy_of = |body: &Body| {
            let (mut start, code) = (Default::default(), program.bytes(body.regions[0].clone()));
            program.isa.decode(&code[..code.len().min(16)], body.entry(), &(0..0), &mut start);
            let marker = program.isa.landing_marker(code).min(1);
            let jump = start.insts.get(marker).filter(|inst| inst.flow == Flow::Jump && inst.target >= new_code);
            jump.map(|jump| jump.target)
        };
        let mut homes = FxHashMap::default();
        self.bodies.retain_mut(|body| {
            body.is_copy = body.entry() >= new_code;
            body.may_be_dead = body.name.is_empty() && old_code.contains(&body.entry());
            let is_stub = body.name.rsplit('.').nth(1) == Some("org");
            let copy = (body.may_be_dead && !has_names).then(|| copy_of(body)).flatten();
            if let Some(copy) = copy {
                // A function that is only a tail call looks the same, but is smaller than most.
                let size = body.regions[0].end - body.entry();
                let home = homes.entry(copy).or_insert((0, 0));
                *home = (size, body.entry()).max(*home);
            }
            !is_stub && copy.is_none() && !(body.may_be_dead && has_names)
        });
        for body in &mut self.bodies {
            body.home = homes.get(&body.entry()).map_or(body.home, |home| home.1);
        }
    }

    /// BOLT also splits a compiler's `f.cold`, and its `f.cold.cold.0` has only a fragment for a parent.
    fn join_split_parts(&mut self) {
        let parent = |body: &Body<'a>| names::fragment_parent(body.name).filter(|_| body.name.ends_with(".0"));
        let mut hosts: FxHashMap<_, _> = self.bodies.iter().filter_map(|body| Some((parent(body)?, None))).collect();
        for (index, body) in self.bodies.iter().enumerate() {
            for region in body.regions.iter().filter_map(|code| self.program.region_at(code.start)) {
                let name = self.program.names(region).first().map_or("", |name| &name.text);
                hosts.entry(name).and_modify(|host| *host = Some(index));
            }
        }
        for index in 0..self.bodies.len() {
            let host = parent(&self.bodies[index]).and_then(|name| hosts[name]);
            if let Some(host) = host.filter(|&host| host != index && !self.bodies[host].regions.is_empty()) {
                let regions = std::mem::take(&mut self.bodies[index].regions);
                self.bodies[host].regions.extend(regions);
            }
        }
        self.bodies.retain(|body| !body.regions.is_empty());
    }

    pub fn has_symbols(&self) -> bool {
        let table = self.program.elf.symbol_table(abi::SHT_SYMTAB).map(|index| &self.program.elf.sections[index]);
        // The table that we give a stripped file names only what it exports.
        table.is_some_and(|table| self.program.elf.symbols(table).any(|symbol| symbol.kind() == abi::STT_FILE))
    }

    /// Whether the function would still show if the file were stripped.
    pub fn survives_stripping(&self, body: &Body) -> bool {
        self.program.region_at(body.entry()).is_some_and(|region| self.program.fde(region).is_some())
    }

    /// Whether the old code is read from a file in which jumps to new code have overwritten some of it.
    pub fn is_overwritten(&self, body: &Body) -> bool {
        !body.parts.is_empty() && !self.has_original()
    }

    pub fn has_original(&self) -> bool {
        !std::ptr::eq(self.elf, self.program.elf)
    }

    pub fn parts(&self, body: &Body) -> impl Iterator<Item = &'a Part> {
        let map = self.map;
        body.parts.iter().map(move |&index| &map.parts[index as usize])
    }

    fn part_at(&self, address: u64) -> Option<&'a Part> {
        let parts = &self.map.parts;
        parts.get(parts.partition_point(|part| part.code.end <= address)).filter(|part| part.code.start <= address)
    }

    /// The code that runs when the function is called, the entry first.
    pub fn live_code(&self, body: &Body) -> SmallVec<[Range<u64>; 2]> {
        if body.parts.is_empty() { body.regions.clone() } else { self.parts(body).map(|p| p.code.clone()).collect() }
    }

    /// The index of the body that holds `address`.
    pub fn body_at(&self, address: u64) -> Option<usize> {
        let (code, index) =
            &self.owners[self.owners.partition_point(|owner| owner.0.start <= address).checked_sub(1)?];
        code.contains(&address).then_some(*index)
    }

    pub fn name_of_entry(&self, address: u64) -> Option<&'a str> {
        self.entries.get(&address).copied().filter(|name| !name.is_empty())
    }

    /// The name of the function or stub that a transfer to `address` enters; empty if there is none.
    pub fn name_at(&self, address: u64) -> &'a str {
        let key = self.name_of_entry(address).or_else(|| Some(self.bodies[self.body_at(address)?].key));
        key.unwrap_or_else(|| str::from_utf8(self.program.name_at(address)).unwrap_or_default())
    }
}
