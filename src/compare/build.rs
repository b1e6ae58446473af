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
use crate::elf::Elf;
use crate::elf::address_map::{AddressMap, Part};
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
}

impl<'a> Build<'a> {
    pub fn new(elf: &'a Elf<'a>, program: &'a Program<'a>, map: &'a AddressMap) -> Self {
        let mut build = Self { elf, program, map, bodies: Vec::new(), owners: Vec::new() };
        build.bodies = build.find_bodies();
        if let Some(old_code) = elf.section(BOLT_OLD_CODE) {
            build.sort_out_bolt(old_code.addresses());
        }
        let places = build.bodies.iter().enumerate().flat_map(|(index, body)| {
            let parts = build.parts(body).map(|part| part.code.clone());
            body.regions.iter().cloned().chain(parts).map(move |code| (code, index))
        });
        let mut owners: Vec<_> = places.collect();
        owners.par_sort_by_key(|owner| owner.0.start);
        Self { owners, ..build }
    }

    fn find_bodies(&self) -> Vec<Body<'a>> {
        let program = self.program;
        let mut parts: FxHashMap<u64, SmallVec<[u32; 2]>> = FxHashMap::default();
        for (part, index) in self.map.parts.iter().zip(0..) {
            let own = parts.entry(part.function).or_default();
            own.insert(if part.is_entry { 0 } else { own.len() }, index);
        }
        // Each region of old code goes with the entry that it belongs to.
        let mut regions = Vec::with_capacity(program.functions.len());
        for function in &program.functions {
            let owner = self.part_at(function.address).map_or(function.address, |part| part.function);
            for &region in &function.regions {
                let start = program.region(region).code.start;
                if self.part_at(start).is_none() {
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
            }
        };
        regions.par_chunk_by(|first, second| first.0 == second.0).map(body).collect()
    }

    /// BOLT leaves a jump named `f.org.0` where `f` was, or the old code without a name.
    fn sort_out_bolt(&mut self, old_code: Range<u64>) {
        let new_code = self.elf.section(".text").map_or(u64::MAX, |section| section.address);
        let (program, has_names) = (self.program, self.has_symbols());
        let leads_to_new_code = |body: &Body| {
            let (mut start, code) = (Default::default(), program.bytes(body.regions[0].clone()));
            program.isa.decode(&code[..code.len().min(16)], body.entry(), &(0..0), &mut start);
            let marker = program.isa.landing_marker(code).min(1);
            start.insts.get(marker).is_some_and(|inst| inst.flow == Flow::Jump && inst.target >= new_code)
        };
        self.bodies.retain_mut(|body| {
            body.is_copy = body.entry() >= new_code;
            body.may_be_dead = body.name.is_empty() && old_code.contains(&body.entry());
            let is_stub = body.name.rsplit('.').nth(1) == Some("org");
            !is_stub && !(body.may_be_dead && (has_names || leads_to_new_code(body)))
        });
    }

    pub fn has_symbols(&self) -> bool {
        let table = self.program.elf.symbol_table(abi::SHT_SYMTAB).map(|index| &self.program.elf.sections[index]);
        // The table that we give a stripped file names only what it exports.
        table.is_some_and(|table| self.program.elf.symbols(table).any(|symbol| symbol.kind() == abi::STT_FILE))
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

    /// The name of the function or stub that a transfer to `address` enters; empty if there is none.
    pub fn name_at(&self, address: u64) -> &'a str {
        match self.body_at(address) {
            Some(index) => self.bodies[index].key,
            None => str::from_utf8(self.program.name_at(address)).unwrap_or_default(),
        }
    }
}
