//! What the passes know about the whole program.

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::settings::Settings;
use crate::address::OldAddr;
use crate::arch::{Carrier, Selectable, Shortcuts};
use crate::matching::Matching;
use crate::program::{CalledSlots, FunctionId, Pins, Program, SpareRegister};

pub struct Context<'a> {
    pub program: &'a Program<'a>,
    pub pins: &'a Pins,
    pub settings: &'a Settings,
    pub shortcuts: &'static dyn Shortcuts,
    /// By function: the slots that are to hold the address of its copy, and are all that holds its address.
    pub slots: FxHashMap<FunctionId, Vec<OldAddr>>,
    /// Whether functions may get a second part, whose symbol has another name.
    pub splits: bool,
    /// Whether plain jumps reach between old and new code.
    pub is_near: bool,
    pub selectable: Selectable,
    spare: Option<SpareRegister<'a>>,
    /// The instructions that the whole program ran.
    pub instructions: f64,
    pub is_sampled: bool,
}

impl<'a> Context<'a> {
    pub fn new(program: &'a Program<'a>, pins: &'a Pins, settings: &'a Settings, matching: &Matching) -> Self {
        let functions = &matching.functions;
        let shortcuts = program.isa.shortcuts();
        let find_slots = || {
            let (called, ids) =
                (CalledSlots::find(program), functions.par_iter().map(|function| function.cfg.function));
            ids.filter_map(|id| Some((id, called.holding(id)?))).collect()
        };
        let (slots, spare) = rayon::join(|| settings.moves_addresses.then(find_slots), || SpareRegister::find(program));
        Self {
            program,
            pins,
            settings,
            shortcuts,
            slots: slots.unwrap_or_default(),
            splits: !program.may_read_symbol_table(),
            is_near: program.is_near_copies(functions.iter().map(|function| function.cfg.function)),
            selectable: shortcuts.selectable(program.elf),
            spare,
            instructions: matching.executed_instructions(),
            is_sampled: matching.is_sampled,
        }
    }

    /// Where the call at `site` keeps its target, if the code at the `inlined` addresses may have run before.
    pub fn carrier(&self, site: OldAddr, inlined: impl IntoIterator<Item = OldAddr>) -> Carrier {
        let is_free = self.spare.as_ref().is_some_and(|spare| spare.is_free(site, inlined));
        if is_free { Carrier::Spare } else { Carrier::Overwritten }
    }

    /// Whether something that ran `count` times did so at least `rate` times in a billion instructions.
    /// A handful of runs never counts, however short the training was. One sample stands for many.
    pub fn is_frequent(&self, count: f64, rate: f64) -> bool {
        let least = if self.is_sampled { 2.0 } else { 50.0 };
        count >= (self.instructions * 1e-9 * rate).max(least)
    }
}
