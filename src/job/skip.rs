//! Choosing the functions to leave alone, by name.

use anyhow::Result;
use rayon::prelude::*;
use regex::Regex;

use crate::names;
use crate::program::{FunctionId, Program};

/// Regular expressions for the functions to leave alone.
///
/// One may match anywhere in any name of a function or its fragments, mangled or not. A function without a name goes
/// by its address, such as `0x4011d0`, which has to match from its start.
#[derive(Clone, Debug, Default)]
pub struct Skip {
    patterns: Vec<Regex>,
}

impl From<Vec<Regex>> for Skip {
    fn from(patterns: Vec<Regex>) -> Self {
        Self { patterns }
    }
}

impl Skip {
    pub fn add(&mut self, pattern: &str) -> Result<()> {
        self.patterns.push(Regex::new(pattern)?);
        Ok(())
    }

    pub(super) fn apply(&self, program: &mut Program) {
        if self.patterns.is_empty() {
            return;
        }
        let ids = (0..program.functions.len() as u32).into_par_iter().map(FunctionId);
        let is_skipped: Vec<_> = ids.map(|id| self.matches(program, id)).collect();
        program.skip(|_, id| is_skipped[id.0 as usize]);
    }

    fn matches(&self, program: &Program, id: FunctionId) -> bool {
        let function = program.function(id);
        let is_match = |text: &str| self.patterns.iter().any(|pattern| pattern.is_match(text));
        let starts_label = |pattern: &Regex| pattern.find(&function.label()).is_some_and(|found| found.start() == 0);
        let mut all_names = function.regions.iter().flat_map(|&region| program.names(region));
        all_names.any(|name| is_match(&name.text) || is_match(&names::demangle(&name.text)))
            || function.name.is_empty() && self.patterns.iter().any(starts_label)
    }
}
