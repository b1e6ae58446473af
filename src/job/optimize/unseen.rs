//! The time that a binary spends in code which cannot move. Counters see none of it, and only samples do.

use std::collections::BTreeMap;
use std::path::Path;

use crate::program::{Pin, Pins, Program};
use crate::run::SampledPlaces;

/// Below this share of understood code, a run without samples may have missed much.
const MOSTLY_UNDERSTOOD: f64 = 0.8;

/// A share of a binary's own time.
pub struct Unmovable {
    pub share: f64,
    /// The share that the samples make all but certain.
    pub least_share: f64,
    /// The reason for most of it; none if that is code without bounds.
    pin: Option<Pin>,
}

impl Unmovable {
    /// None if no sample fell in such code.
    pub fn find(program: &Program, pins: &Pins, binary: &Path, places: &SampledPlaces) -> Option<Self> {
        let offsets = places.get(binary)?;
        let mut by_function = BTreeMap::<_, usize>::new();
        let addresses = offsets.iter().filter_map(|&offset| program.elf.address_of(offset));
        for address in addresses.filter(|&address| program.is_own_code(address)) {
            *by_function.entry(program.function_containing(address)).or_default() += 1;
        }
        let mut by_pin = BTreeMap::<_, usize>::new();
        for (&function, &count) in &by_function {
            if let Err(pin) = function.map_or(Err(None), |id| program.cfg(id, pins).map_err(Some)) {
                *by_pin.entry(pin).or_default() += count;
            }
        }
        let (hits, all) = (by_pin.values().sum::<usize>() as f64, by_function.values().sum::<usize>() as f64);
        let pin = by_pin.into_iter().max_by_key(|&(_, count)| count)?.0;
        Some(Self { share: hits / all, least_share: (hits - 2.0 * hits.sqrt()).max(0.0) / all, pin })
    }

    /// A sentence that goes on from the name of the binary.
    pub fn explain(&self) -> String {
        let (share, advice) = (100.0 * self.share, advice(self.pin));
        match self.pin {
            Some(pin) => {
                format!("spends {share:.0}% of its time in code that cannot move, mostly as this: {pin}{advice}")
            }
            None => format!("spends {share:.0}% of its time in code that has no unwind entries or symbols{advice}"),
        }
    }
}

/// What the user can do about a pin, or about code without bounds, as the end of a sentence.
pub fn advice(pin: Option<Pin>) -> &'static str {
    match pin {
        None | Some(Pin::NoUnwindEntry) => {
            "; if it is C, C++ or Rust, optimize before stripping, or build with -fasynchronous-unwind-tables"
        }
        Some(Pin::GoCode) => "; Go's compiler takes a profile itself, with -pgo",
        Some(Pin::Profiled) => "; build without -pg",
        Some(Pin::PatchedAtRunTime) => "; build without patchable entries or text relocations",
        Some(Pin::Skipped) => "; narrow --skip",
        Some(_) => "",
    }
}

/// For a job without samples.
pub fn warn_of_unknown_code(program: &Program) -> Option<String> {
    let understood = program.share_understood();
    (understood < MOSTLY_UNDERSTOOD).then(|| {
        let share = 100.0 * (1.0 - understood);
        format!("{share:.0}% of the code has no known bounds, and any time spent there is not counted{}", advice(None))
    })
}
