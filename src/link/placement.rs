//! Gives the new code its addresses, and turns targets into those.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;

use super::assembled::{Assembled, PartCode};
use super::veneers;
use crate::address::{AddrRange, NewAddr, OldAddr, RangeMap};
use crate::arch::{Code, Local, Target};
use crate::map::{AddressMap, Part, PartKind, Span};
use crate::program::Program;

/// What the targets of one function count from.
#[derive(Clone, Copy, Default)]
pub struct Home {
    /// By [`PartKind`].
    parts: [NewAddr; 2],
    /// The index of the veneers that it can reach.
    island: Option<usize>,
    /// Its offsets among all mirrors, and among all variables.
    pub mirrors: u64,
    variables: u64,
}

impl Home {
    pub fn address_of(&self, local: Local) -> NewAddr {
        self.parts[local.part as usize] + u64::from(local.offset)
    }

    pub fn entry(&self) -> NewAddr {
        self.parts[PartKind::Hot as usize]
    }
}

#[derive(Default)]
pub struct PlacedCode {
    pub address: NewAddr,
    pub code: Code,
}

impl PlacedCode {
    pub fn addresses(&self) -> Range<NewAddr> {
        self.address.span(self.code.offset())
    }
}

pub struct PlacedPart<'p> {
    pub function: &'p Assembled,
    pub home: &'p Home,
    pub part: &'p PartCode,
    pub code: Range<NewAddr>,
}

pub struct Placement<'a> {
    pub program: &'a Program<'a>,
    pub functions: Vec<(Assembled, Home)>,
    pub islands: Vec<PlacedCode>,
    /// Of the functions and islands.
    pub code: Range<NewAddr>,
}

/// The address of everything that a [`Target`] can name.
#[derive(Default)]
pub struct Resolver {
    /// By old address: the copy.
    entrances: FxHashMap<OldAddr, NewAddr>,
    /// By island.
    veneers: Vec<(NewAddr, FxHashMap<Target, u32>)>,
    pub runtime: NewAddr,
    pub constants: NewAddr,
    pub mirrors: NewAddr,
    pub variables: NewAddr,
}

impl<'a> Placement<'a> {
    /// Places the hot parts of `functions` in this order from `start` on, and then their cold parts. The resolver knows
    /// only code as yet.
    pub fn new(program: &'a Program<'a>, functions: Vec<Assembled>, start: NewAddr) -> Result<(Self, Resolver)> {
        let groups = veneers::groups(program, &functions, start)?;
        let mut functions: Vec<_> = functions.into_iter().map(|function| (function, Home::default())).collect();
        let (mut next, mut islands, mut resolver) = (start, Vec::new(), Resolver::default());
        for (group, island) in groups {
            for kind in [PartKind::Hot, PartKind::Cold] {
                for (function, home) in &mut functions[group.clone()] {
                    let Some(part) = function.parts.get(kind as usize) else { continue };
                    // A cold part starts behind a trap, so that no debugger joins it to the part before.
                    let address = first_place(program, function, part, next + u64::from(kind == PartKind::Cold))?;
                    (home.parts[kind as usize], home.island) = (address, Some(islands.len()));
                    next = address + u64::from(part.code.offset());
                }
            }
            resolver.veneers.push((next, island.offsets));
            islands.push(PlacedCode { address: next, code: island.code });
            next = islands[islands.len() - 1].addresses().end;
        }
        let mut mirrors = 0;
        for (function, home) in &mut functions {
            (home.mirrors, home.variables) = (mirrors, function.variables);
            mirrors += function.mirrors.iter().map(|mirror| u64::from(mirror.plan.size())).sum::<u64>();
            resolver.entrances.extend(function.entrances.iter().map(|&(old, new)| (old, home.address_of(new))));
        }
        Ok((Self { program, functions, islands, code: start..next }, resolver))
    }

    /// In address order.
    pub fn parts(&self) -> Vec<PlacedPart<'_>> {
        let mut parts = Vec::with_capacity(self.functions.len());
        for (function, home) in &self.functions {
            let code = |part: &PartCode| home.parts[part.kind as usize].span(part.code.offset());
            parts.extend(function.parts.iter().map(|part| PlacedPart { function, home, part, code: code(part) }));
        }
        parts.sort_by_key(|part| part.code.start);
        parts
    }

    /// The parts and their spans.
    pub fn address_map(&self) -> AddressMap {
        let original_build_id = self.program.elf.build_id().unwrap_or_default().to_vec();
        let parts = self.parts();
        let spans = RangeMap::new(Vec::with_capacity(parts.iter().map(|placed| placed.part.spans.len()).sum()));
        let mut map = AddressMap { original_build_id, spans, ..AddressMap::default() };
        for PlacedPart { function, part, code, .. } in parts {
            let (first, function) = (map.spans.len(), self.program.function(function.function).address);
            for span in part.spans.iter() {
                map.spans.push(Span {
                    new: code.start + u64::from(span.offset),
                    old: span.old,
                    len: span.len,
                    kind: span.kind,
                });
            }
            map.parts.push(Part { code, function, kind: part.kind, spans: first..map.spans.len() });
        }
        map
    }

    /// Each stretch of code, in no order.
    pub fn into_code(self) -> impl Iterator<Item = (PlacedCode, Home)> {
        let parts = self.functions.into_iter().flat_map(|(function, home)| {
            let placed =
                move |part: PartCode| (PlacedCode { address: home.parts[part.kind as usize], code: part.code }, home);
            function.parts.into_iter().map(placed)
        });
        parts.chain(self.islands.into_iter().map(|island| (island, Home::default())))
    }
}

impl Resolver {
    fn resolve(&self, target: Target, home: &Home) -> NewAddr {
        match target {
            Target::Old(address) => address.in_output(),
            Target::Code(address) => self.entrances.get(&address).copied().unwrap_or(address.in_output()),
            Target::New(address) => address,
            Target::Local(local) => home.address_of(local),
            Target::Runtime(offset) => self.runtime + u64::from(offset),
            Target::Constants(offset) => self.constants + u64::from(offset),
            Target::Mirrors(offset) => self.mirrors + home.mirrors + u64::from(offset),
            Target::Variables(offset) => self.variables + home.variables + u64::from(offset),
            Target::Globals(offset) => self.variables + u64::from(offset),
        }
    }

    fn veneer(&self, target: Target, home: &Home) -> Option<NewAddr> {
        let (island, offsets) = &self.veneers[home.island?];
        Some(*island + u64::from(*offsets.get(&target)?))
    }

    /// Fills in the fields of `routine`, and returns its bytes.
    pub fn fill(
        &self,
        program: &Program,
        PlacedCode { address, mut code }: PlacedCode,
        home: &Home,
    ) -> Result<Vec<u8>> {
        for fixup in code.fixups {
            let (place, target) = (address + u64::from(fixup.offset), self.resolve(fixup.target, home));
            let mut fill =
                |target| program.isa.fill(fixup.field, &mut code.bytes[fixup.offset as usize..], place, target);
            ensure!(
                fill(target) || self.veneer(fixup.target, home).is_some_and(fill),
                "new code at {place} cannot reach {target}; the program and its zero-filled data span too much"
            );
        }
        Ok(code.bytes)
    }
}

/// Whether a plain jump gets from old code to this new address.
pub fn is_within_reach(program: &Program, from: OldAddr, to: NewAddr) -> bool {
    to.distance_from(from.in_output()).unsigned_abs() < program.isa.jump_reach()
}

/// The lowest address from `from` on that suits the part.
fn first_place(program: &Program, function: &Assembled, part: &PartCode, from: NewAddr) -> Result<NewAddr> {
    let (isa, align) = (program.isa, u64::from(part.align));
    let mut places = from.align_up(align).span(isa.abi().page_size).every(align);
    places.find(|&address| !isa.is_misplaced(&part.code.bytes, address)).with_context(|| {
        let name = program.function(function.function).label();
        format!("wherever it is put, {name} would meet an erratum of the processor; leave it out with --skip")
    })
}
