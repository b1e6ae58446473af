//! A function's exception tables, if its personality routine is one that would accept a copy of them.
//!
//! A routine of the program's own may keep anything in its table, or know frames by their address. So only those
//! count that the tests throw through. Where no symbol names one, its code has to show what it is.

use rayon::prelude::*;
use smallvec::SmallVec;

use super::{Function, FunctionId, Pin, Program, RegionId};
use crate::unwind::encoding::INDIRECT;
use crate::unwind::frames::PointerField;
use crate::unwind::lsda::Handlers;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Personality {
    Absent,
    Tested,
    /// It takes two exceptions to be in one frame only if they meet the same table, as D's routines do.
    ComparesTables,
    Untested,
}

/// The numbers that mark a language's exceptions. The C++ libraries may compare only the first seven bytes.
const CXX_CLASSES: [&[u8; 8]; 4] = [b"GNUCC++\0", b"CLNGC++\0", b"\0GNUCC++", b"\0CLNGC++"];
const RUST_CLASSES: [&[u8; 8]; 2] = [b"MOZ\0RUST", b"TSUR\0ZOM"];

fn by_name(name: &[u8]) -> Personality {
    match name {
        b"__gxx_personality_v0" | b"__gcc_personality_v0" | b"__gnat_personality_v0" | b"rust_eh_personality" => {
            Personality::Tested
        }
        b"__gdc_personality_v0" | b"_d_eh_personality" => Personality::ComparesTables,
        _ => Personality::Untested,
    }
}

impl Program<'_> {
    /// By CIE.
    pub(super) fn find_personalities(&self) -> Vec<Personality> {
        let rust = std::cell::LazyCell::new(|| self.routines_of_rust_panics());
        let classify = |routine: PointerField| {
            let is_direct = routine.encoding & INDIRECT == 0;
            match if is_direct { self.name_at(routine.value) } else { self.name_behind(routine.value) } {
                [] => {}
                name => return by_name(name),
            }
            let address = if is_direct { Some(routine.value) } else { self.pointer_at(routine.value) };
            let is_cxx = address.and_then(|address| self.code.starting_at(address)).is_some_and(|region| {
                let classes = self.exception_classes_in(region);
                !classes.is_empty() && classes.iter().all(|class| CXX_CLASSES.contains(&class))
            });
            if is_cxx || rust.contains(&routine.value) { Personality::Tested } else { Personality::Untested }
        };
        self.frames.cies.iter().map(|cie| cie.personality.map_or(Personality::Absent, classify)).collect()
    }

    /// The constants in a region that look like the class of an exception. Code may add the negative to compare.
    fn exception_classes_in(&self, region: RegionId) -> Vec<[u8; 8]> {
        let numbers = self.isa.wide_constants(self.bytes(self.region(region).code.clone()));
        let forms = numbers.into_iter().flat_map(|number| [number, number.wrapping_neg()]).map(u64::to_be_bytes);
        let is_text = |bytes: &[u8; 8]| {
            bytes.iter().all(|&byte| byte == 0 || byte.is_ascii_graphic())
                && bytes.iter().filter(|byte| byte.is_ascii_uppercase()).count() >= 4
        };
        forms.filter(is_text).collect()
    }

    /// Rust's routine holds no such constant, but it serves the small function that raises a panic, which does.
    fn routines_of_rust_panics(&self) -> Vec<u64> {
        const SMALL: u64 = 2048;
        let routine = |region: RegionId| {
            let code = &self.region(region).code;
            let fde = self.fde(region).filter(|fde| fde.lsda != 0 && code.end - code.start <= SMALL)?;
            let is_rust = self.exception_classes_in(region).iter().any(|class| RUST_CLASSES.contains(&class));
            self.frames.cie(fde).personality.filter(|_| is_rust).map(|routine| routine.value)
        };
        (0..self.code.regions.len() as u32).into_par_iter().map(RegionId).filter_map(routine).collect()
    }

    fn has_personality(&self, function: &Function, wanted: Personality) -> bool {
        let mut fdes = function.regions.iter().filter_map(|&region| self.fde(region));
        fdes.any(|fde| self.personalities[fde.cie as usize] == wanted)
    }

    /// Whether all of the function has to run under one exception table.
    pub fn needs_one_table(&self, id: FunctionId) -> bool {
        self.has_personality(self.function(id), Personality::ComparesTables)
    }

    pub(super) fn handlers(&self, function: &Function) -> Result<Option<Box<Handlers>>, Pin> {
        if self.has_personality(function, Personality::Untested) {
            return Err(Pin::UnknownPersonality);
        }
        let mut fdes: SmallVec<[_; 2]> = function.regions.iter().filter_map(|&region| self.fde(region)).collect();
        if fdes.iter().all(|fde| fde.lsda == 0) {
            return Ok(None);
        }
        if fdes.len() > 1 && self.has_personality(function, Personality::ComparesTables) {
            return Err(Pin::OddExceptionTable);
        }
        fdes.sort_by_key(|fde| fde.code.start);
        let mut handlers = Box::<Handlers>::default();
        for fde in fdes {
            handlers.add(self.elf, fde).map_err(|_| Pin::OddExceptionTable)?;
        }
        Ok(Some(handlers))
    }
}
