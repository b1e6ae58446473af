//! Choosing the functions to leave alone, by name.

use anyhow::Result;
use rayon::prelude::*;
use regex::{Regex, RegexSet};
use rustc_hash::FxHashMap;

use crate::names;
use crate::program::{FunctionId, Name, Program};

/// Regular expressions for the functions to leave alone.
///
/// One may match anywhere in any name of a function or its fragments, mangled or not. A function without a name goes
/// by its address, such as `0x4011d0`, which has to match from its start.
#[derive(Clone, Debug, Default)]
pub struct Skip {
    patterns: Vec<Regex>,
    bolt_skipped: RegexSet,
    bolt_chosen: RegexSet,
}

impl From<Vec<Regex>> for Skip {
    fn from(patterns: Vec<Regex>) -> Self {
        Self { patterns, ..Self::default() }
    }
}

impl Skip {
    /// Patterns in BOLT's manner: each matches a whole symbol name, and the Nth local `f` is also `f/N` and `f/FILE/N`.
    /// If any are `chosen`, all other functions are left alone too.
    pub fn like_bolt(skipped: &[String], chosen: &[String]) -> Result<Self> {
        let anchored = |patterns: &[String]| RegexSet::new(patterns.iter().map(|pattern| format!("^(?:{pattern})$")));
        Ok(Self { patterns: Vec::new(), bolt_skipped: anchored(skipped)?, bolt_chosen: anchored(chosen)? })
    }

    pub fn add(&mut self, pattern: &str) -> Result<()> {
        self.patterns.push(Regex::new(pattern)?);
        Ok(())
    }

    pub(super) fn apply(&self, program: &mut Program) {
        if !self.patterns.is_empty() {
            let ids = (0..program.functions.len() as u32).into_par_iter().map(FunctionId);
            let is_skipped: Vec<_> = ids.map(|id| self.matches(program, id)).collect();
            program.skip(|_, id| is_skipped[id.0 as usize]);
        }
        for (patterns, skips_matches) in [(&self.bolt_skipped, true), (&self.bolt_chosen, false)] {
            if !patterns.is_empty() {
                let is_match = bolt_matches(program, patterns);
                program.skip(|_, id| is_match[id.0 as usize] == skips_matches);
            }
        }
    }

    fn matches(&self, program: &Program, id: FunctionId) -> bool {
        let function = program.function(id);
        let is_match = |text: &str| self.patterns.iter().any(|pattern| pattern.is_match(text));
        let starts_label = |pattern: &Regex| pattern.find(&function.label()).is_some_and(|found| found.start() == 0);
        all_names(program, id).any(|name| is_match(&name.text) || is_match(&names::demangle(&name.text)))
            || function.name.is_empty() && self.patterns.iter().any(starts_label)
    }
}

fn all_names<'p>(program: &'p Program, id: FunctionId) -> impl Iterator<Item = &'p Name<'p>> {
    program.function(id).regions.iter().flat_map(|&region| program.names(region))
}

/// By function.
fn bolt_matches(program: &Program, patterns: &RegexSet) -> Vec<bool> {
    let mut ranks = FxHashMap::<(&str, Option<&[u8]>), u32>::default();
    let mut is_match = vec![false; program.functions.len()];
    for (id, name) in program.function_ids().flat_map(|id| all_names(program, id).map(move |name| (id, name))) {
        let mut spellings = vec![name.text.to_string()];
        for file in [None, Some(name.file)].into_iter().filter(|_| name.is_local) {
            let rank = ranks.entry((&name.text, file)).or_default();
            *rank += 1;
            let file = file.map_or(String::new(), |file| format!("/{}", String::from_utf8_lossy(file)));
            spellings.push(format!("{}{file}/{rank}", name.text));
        }
        is_match[id.0 as usize] |= spellings.iter().any(|spelling| patterns.is_match(spelling));
    }
    is_match
}
