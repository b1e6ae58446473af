//! Telling an older build of a binary from a build of some other binary.
//!
//! The files of one application share much code: a runtime library, templates, what a generator puts into every module.
//! What they do not share is the way in.

use object::elf as abi;

use crate::elf::Elf;
use crate::names;
use crate::profile::{FunctionProfile, add};

/// A binary that has less of a build's code than this is another binary.
pub const LEAST_SHARE: f64 = 0.3;

/// The records of one build in a tidy profile.
#[derive(Clone, Copy)]
pub struct ProfiledBuild<'a> {
    pub functions: &'a [FunctionProfile],
    /// How many records of other builds come before them, which their calls count in.
    pub first: usize,
}

/// How much of a build's code a binary has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kinship {
    /// From 0 to 1. Heat plays no part, since the hottest code is often a library's.
    pub share: f64,
    /// Whether the two have the same `main`, edits aside; `None` if the build has none.
    pub has_same_main: Option<bool>,
}

/// The global functions through which a build was entered from outside.
pub struct WaysIn<'a>(Vec<&'a str>);

impl<'a> ProfiledBuild<'a> {
    /// Exact and sampled counts of one build come as two.
    pub fn all(functions: &'a [FunctionProfile]) -> Vec<Self> {
        let builds = functions.chunk_by(|a, b| (a.build, a.accuracy) == (b.build, b.accuracy));
        let next = |first: &mut usize, functions: &'a [FunctionProfile]| {
            Some(Self { functions, first: std::mem::replace(first, *first + functions.len()) })
        };
        builds.scan(0, next).collect()
    }

    pub fn id(self) -> u64 {
        self.functions[0].build
    }

    pub fn ways_in(self) -> WaysIn<'a> {
        let mut called = vec![0; self.functions.len()];
        for call in self.functions.iter().flat_map(|function| &function.calls) {
            let callee = call.callee.and_then(|callee| callee.index().checked_sub(self.first));
            callee.and_then(|index| called.get_mut(index)).into_iter().for_each(|sum| add(sum, call.count));
        }
        let entered = self.functions.iter().zip(called).filter(|(function, called)| function.entries > *called);
        let global = entered.map(|(function, _)| &function.identity).filter(|identity| identity.file.is_empty());
        WaysIn(global.map(|identity| identity.name.as_str()).filter(|name| names::is_telling(name)).collect())
    }
}

impl WaysIn<'_> {
    /// Whether the build was loaded as a module of an interpreter, and the binary is not that module.
    pub fn is_other_module(&self, elf: &Elf, has_name: impl Fn(&str) -> bool) -> bool {
        let mut modules = self.0.iter().filter(|name| names::is_module_entry(name)).peekable();
        shows_ways_in(elf) && modules.peek().is_some() && !modules.any(|name| has_name(name))
    }

    /// Whether the binary could not be used as the build was.
    pub fn are_missing(&self, elf: &Elf, has_name: impl Fn(&str) -> bool) -> bool {
        let found = self.0.iter().filter(|name| has_name(name)).count();
        (shows_ways_in(elf) && 10 * found < self.0.len()) || self.is_other_module(elf, has_name)
    }
}

/// A library has to, stripped or not.
fn shows_ways_in(elf: &Elf) -> bool {
    let is_library = elf.segment(abi::PT_INTERP).is_none() && elf.symbols(abi::SHT_DYNSYM).functions().next().is_some();
    is_library || !elf.symbols(abi::SHT_SYMTAB).is_empty()
}
