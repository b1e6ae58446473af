//! `-skip-funcs` and `-funcs`.

use anyhow::Result;
use regex::RegexSet;
use rustc_hash::FxHashMap;

use crate::program::{FunctionId, Program};

/// Each pattern matches a whole symbol name, and the Nth local `f` is also `f/N` and `f/FILE/N`.
#[derive(Clone, Debug, Default)]
pub struct FunctionLists {
    skipped: RegexSet,
    /// If there are any, all other functions are left alone too.
    chosen: RegexSet,
}

impl FunctionLists {
    pub fn new(skipped: &[String], chosen: &[String]) -> Result<Self> {
        let anchored = |patterns: &[String]| RegexSet::new(patterns.iter().map(|pattern| format!("^(?:{pattern})$")));
        Ok(Self { skipped: anchored(skipped)?, chosen: anchored(chosen)? })
    }

    pub fn left_alone(&self, program: &Program) -> Vec<FunctionId> {
        if self.skipped.is_empty() && self.chosen.is_empty() {
            return Vec::new();
        }
        let mut ranks = FxHashMap::<(&str, Option<&[u8]>), u32>::default();
        let is_left_alone = |&id: &FunctionId| {
            let mut spellings = Vec::new();
            for name in program.function(id).regions.iter().flat_map(|&region| program.names(region)) {
                spellings.push(name.text.to_string());
                for file in [None, Some(name.file)].into_iter().filter(|_| name.is_local) {
                    let rank = ranks.entry((&name.text, file)).or_default();
                    *rank += 1;
                    let file = file.map_or(String::new(), |file| format!("/{}", String::from_utf8_lossy(file)));
                    spellings.push(format!("{}{file}/{rank}", name.text));
                }
            }
            let is_among = |patterns: &RegexSet| spellings.iter().any(|spelling| patterns.is_match(spelling));
            is_among(&self.skipped) || !(self.chosen.is_empty() || is_among(&self.chosen))
        };
        program.function_ids().filter(is_left_alone).collect()
    }
}
