//! The steps from assembled functions to a finished output.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::Result;
use object::elf as abi;
use rayon::prelude::*;

use super::assembled::Assembled;
use super::placement::{Home, PlacedCode, Placement, Resolver};
use super::redirect::{self, OldCalls};
use super::wrappers::{self, PlannedWrapper};
use super::{frames, mirrors, probes, symbols};
use crate::address::{AddrRange, NewAddr};
use crate::arch::Code;
use crate::elf::{NEW_CODE_SECTION, Needs, Output, Section};
use crate::map::AddressMap;
use crate::program::{Pins, Program};

/// What the new segments have to provide.
#[derive(Default)]
pub struct Segments {
    /// The least alignment of the code.
    pub code_align: u64,
    /// The size of the zero-filled, writable data, if there is to be any.
    pub variables: Option<u64>,
}

/// What the tool adds besides the functions.
#[derive(Default)]
pub struct Extras<'a> {
    /// Of the size that was reserved.
    pub runtime: Code,
    /// Stored one after another.
    pub constants: Vec<Cow<'a, [u8]>>,
}

pub struct Placed<'a> {
    placement: Placement<'a>,
    resolver: Resolver,
    wrappers: Vec<PlannedWrapper>,
    pins: &'a Pins,
    variables: Option<u64>,
    output: Output<'a>,
}

pub struct Reserved<'a> {
    placed: Placed<'a>,
    /// The output's index of the section with the new code.
    section: usize,
}

pub struct Finished<'a> {
    pub output: Output<'a>,
    /// Not stored in the output. It has no spans for the functions that have forgotten their origins.
    pub map: AddressMap,
}

impl<'a> Placed<'a> {
    /// Places the hot parts of `functions` in this order, and then their cold parts.
    pub fn new(
        program: &'a Program<'a>,
        pins: &'a Pins,
        functions: Vec<Assembled>,
        segments: Segments,
    ) -> Result<Self> {
        let aligns = functions.iter().map(|function| u64::from(function.parts[0].align));
        let needs = Needs {
            segments: 2 + usize::from(segments.variables.is_some()),
            code_align: aligns.fold(segments.code_align, u64::max),
            is_named: &|addresses| program.names_any(addresses),
        };
        let output = Output::new(program.elf, &needs)?;
        let (placement, mut resolver) = Placement::new(program, functions, output.next_address(1))?;
        let (wrappers, end) = wrappers::plan(&placement, pins);
        resolver.runtime = (end + 1).align_up(64);
        Ok(Self { placement, resolver, wrappers, pins, variables: segments.variables, output })
    }

    /// The addresses of the new code. The runtime code will follow.
    pub fn code(&self) -> Range<NewAddr> {
        self.placement.code.start..self.resolver.runtime
    }

    /// The start of each function's hot part, in their order.
    pub fn entries(&self) -> impl Iterator<Item = NewAddr> {
        self.placement.functions.iter().map(|(_, home)| home.entry())
    }

    /// Makes room for runtime code of this size, and behind it for the variables.
    pub fn reserve(mut self, runtime_size: u32) -> Reserved<'a> {
        let header = |name, flag: abi::SectionFlags| Section {
            name,
            kind: abi::SHT_PROGBITS,
            flags: abi::SectionFlags(abi::SHF_ALLOC.0 | flag.0),
            ..Section::default()
        };
        let size = self.code().size() + u64::from(runtime_size);
        let section =
            self.output.reserve_section(Section { size, align: 64, ..header(NEW_CODE_SECTION, abi::SHF_EXECINSTR) });
        if let Some(size) = self.variables {
            self.output.start_segment(abi::ProgramFlags(abi::PF_R.0 | abi::PF_W.0));
            // elfutils takes a writable segment with no stored bytes for a mistake.
            self.output.add_section(header(".data.relayout", abi::SHF_WRITE), vec![[0; 8][..].into()]);
            let (kind, align) = (abi::SHT_NOBITS, self.placement.program.isa.abi().page_size);
            let zeros =
                self.output.reserve_section(Section { kind, size, align, ..header(".bss.relayout", abi::SHF_WRITE) });
            self.resolver.variables = self.output.section(zeros).address;
        }
        Reserved { placed: self, section }
    }
}

impl<'a> Reserved<'a> {
    pub fn variables(&self) -> NewAddr {
        self.placed.resolver.variables
    }

    pub fn link(self, extras: Extras<'a>, old_calls: OldCalls) -> Result<Finished<'a>> {
        let Placed { placement, mut resolver, wrappers, pins, mut output, .. } = self.placed;
        let (program, runtime) = (placement.program, PlacedCode { address: resolver.runtime, code: extras.runtime });
        output.start_read_only_segment();
        resolver.mirrors = mirrors::add(&placement, &mut output);
        let wrappers = wrappers::add(wrappers, &placement, &resolver, &mut output)?;
        let (added, redirected) = rayon::join(
            || frames::add_tables(&placement, &wrappers, &runtime, &mut output).map(|()| placement.address_map()),
            || redirect::apply(&placement, &resolver, pins, old_calls),
        );
        let (map, (patches, overwritten)) = (added?, redirected?);
        let map = AddressMap { overwritten, ..map };
        output.patch(patches);
        // These come last, since only their start has to be within reach of the code.
        if !extras.constants.is_empty() {
            resolver.constants = output.add_data(".rodata.relayout", 8, extras.constants);
        }

        // Static relocations describe bytes that are no longer the whole truth.
        for (index, section) in program.elf.sections.iter().enumerate() {
            if matches!(section.kind, abi::SHT_RELA | abi::SHT_REL | abi::SHT_CREL) {
                output.remove_section(index);
            }
        }
        let (code, ()) = rayon::join(
            || finish_code(placement, wrappers, runtime, &resolver),
            || symbols::update(program, &map, self.section, &mut output),
        );
        output.fill_section(self.section, code?);
        probes::update(program.elf, &map, &mut output);
        Ok(Finished { output, map })
    }
}

/// The content of the section with the new code. What lies between its parts traps.
fn finish_code<'a>(
    placement: Placement,
    wrappers: Vec<PlacedCode>,
    runtime: PlacedCode,
    resolver: &Resolver,
) -> Result<Vec<Cow<'a, [u8]>>> {
    let (program, start, end) = (
        placement.program,
        PlacedCode { address: placement.code.start, code: Code::default() },
        runtime.addresses().end,
    );
    let others = wrappers.into_iter().chain([runtime]).map(|routine| (routine, Home::default()));
    let mut parts: Vec<_> = [(start, Home::default())].into_iter().chain(placement.into_code()).chain(others).collect();
    parts.sort_by_key(|(part, _)| (part.address, part.code.offset()));
    let ends: Vec<_> = parts.iter().skip(1).map(|(part, _)| part.address).chain([end]).collect();
    let finish = |((part, home), end): ((PlacedCode, Home), NewAddr)| {
        let (size, mut bytes) = ((end - part.address) as usize, resolver.fill(program, part, &home)?);
        bytes.reserve_exact(size - bytes.len());
        bytes.resize(size, program.isa.abi().trap);
        Ok(bytes.into())
    };
    parts.into_par_iter().zip(ends).map(finish).collect()
}
