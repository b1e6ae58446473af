//! Choosing the functions to leave alone, by name.

use rayon::prelude::*;
use regex::Regex;

use crate::bolt::command::FunctionLists;
use crate::names;
use crate::program::{FunctionId, Pin, Pins, Program};

/// Regular expressions for the functions to leave alone; made from a `Vec` of them.
///
/// One may match anywhere in any name of a function or its fragments, mangled or not. A function without a name goes
/// by its address, such as `0x4011d0`, which has to match from its start.
#[derive(Clone, Debug, Default)]
pub struct Skip {
    pub(super) patterns: Vec<Regex>,
    pub(super) bolt: FunctionLists,
}

impl From<Vec<Regex>> for Skip {
    fn from(patterns: Vec<Regex>) -> Self {
        Self { patterns, ..Self::default() }
    }
}

impl Skip {
    /// Adds a regular expression.
    pub fn add(&mut self, pattern: &str) -> anyhow::Result<()> {
        self.patterns.push(Regex::new(pattern)?);
        Ok(())
    }

    /// The program's own pins, and those that the user asks for.
    pub(super) fn pins(&self, program: &Program) -> Pins {
        let candidates: Vec<_> = program.function_ids().take_while(|_| !self.patterns.is_empty()).collect();
        let matched: Vec<_> = candidates.into_par_iter().filter(|&id| self.matches(program, id)).collect();
        let mut pins = Pins::find(program);
        matched.into_iter().chain(self.bolt.left_alone(program)).for_each(|id| pins[id] = Some(Pin::Skipped));
        pins
    }

    fn matches(&self, program: &Program, id: FunctionId) -> bool {
        let function = program.function(id);
        let is_match = |text: &str| self.patterns.iter().any(|pattern| pattern.is_match(text));
        let starts_address =
            |pattern: &Regex| pattern.find(&function.address.to_string()).is_some_and(|found| found.start() == 0);
        // Whether a debug file is at hand to name it must not matter.
        let has_own_name = !function.name.is_empty() && !program.elf.symbols(object::elf::SHT_SYMTAB).is_empty();
        let mut names = function.regions.iter().flat_map(|&region| program.names(region));
        names.any(|name| is_match(&name.text) || is_match(&names::demangle(&name.text)))
            || !has_own_name && self.patterns.iter().any(starts_address)
    }
}
