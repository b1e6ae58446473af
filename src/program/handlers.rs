//! Which personality routines would accept a copy of an exception table.
//!
//! A routine of the program's own may keep anything in its table, or know frames by their address. So only those
//! count that the tests throw through. Where no symbol names one, its code has to show what it is.

use rayon::prelude::*;

use super::loaded::Loaded;
use super::regions::RegionId;
use crate::address::{AddrRange, OldAddr};
use crate::unwind::encoding::INDIRECT;
use crate::unwind::frames::PointerField;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Personality {
    Absent,
    Tested,
    /// It takes two exceptions to be in one frame only if they meet the same table, as D's routines do.
    ComparesTables,
    Untested,
}

/// The numbers that mark a language's exceptions. Those of C++ end in 1 for one that is thrown again, and its libraries
/// may compare only the first seven bytes.
const CXX_CLASSES: [&[u8; 8]; 6] =
    [b"GNUCC++\0", b"CLNGC++\0", b"GNUCC++\x01", b"CLNGC++\x01", b"\0GNUCC++", b"\0CLNGC++"];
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

/// By CIE.
pub fn personalities(file: &Loaded) -> Vec<Personality> {
    let rust = std::cell::LazyCell::new(|| routines_of_rust_panics(file));
    let classify = |routine: PointerField| {
        let (is_direct, value) = (routine.encoding & INDIRECT == 0, routine.value.unwrap_or_default());
        match if is_direct { file.name_at(value) } else { file.name_behind(value) } {
            [] => {}
            name => return by_name(name),
        }
        let address = if is_direct { Some(value) } else { file.pointer_at(value) };
        let is_cxx = address.and_then(|address| file.code.starting_at(address)).is_some_and(|region| {
            let classes = exception_classes_in(file, region);
            !classes.is_empty() && classes.iter().all(|class| CXX_CLASSES.contains(&class))
        });
        if is_cxx || rust.contains(&value) { Personality::Tested } else { Personality::Untested }
    };
    file.frames.cies.iter().map(|cie| cie.personality.map_or(Personality::Absent, classify)).collect()
}

/// The constants in a region that look like the class of an exception. Code may add the negative to compare.
fn exception_classes_in(file: &Loaded, region: RegionId) -> Vec<[u8; 8]> {
    let numbers = file.isa.wide_constants(file.bytes_of(region));
    let forms = numbers.into_iter().flat_map(|number| [number, number.wrapping_neg()]).map(u64::to_be_bytes);
    let is_text = |bytes: &[u8; 8]| {
        bytes.iter().all(|&byte| byte <= 1 || byte.is_ascii_graphic())
            && bytes.iter().filter(|byte| byte.is_ascii_uppercase()).count() >= 4
    };
    forms.filter(is_text).collect()
}

/// Rust's routine holds no such constant, but it serves the small function that raises a panic, which does.
fn routines_of_rust_panics(file: &Loaded) -> Vec<OldAddr> {
    const SMALL: u64 = 2048;
    let routine = |region: RegionId| {
        let code = &file.region(region).code;
        let fde = file.fde(region).filter(|fde| fde.lsda.is_some() && code.size() <= SMALL)?;
        let is_rust = exception_classes_in(file, region).iter().any(|class| RUST_CLASSES.contains(&class));
        file.frames.cie(fde).personality.filter(|_| is_rust)?.value
    };
    file.code.par_ids().filter_map(routine).collect()
}
