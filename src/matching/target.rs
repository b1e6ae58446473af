//! The binary that counts are put on, with its graphs and its index of names, each made on first use.

use std::borrow::Cow;
use std::ops::Deref;
use std::path::Path;
use std::sync::OnceLock;

use oxc_index::IndexVec;

use super::code::NameIndex;
use crate::program::{Cfg, FunctionId, Pin, Pins, Program};

pub struct MatchTarget<'a> {
    program: &'a Program<'a>,
    pins: Pins,
    pub build: u64,
    /// Of its file, beside which debug information may lie.
    pub path: Option<&'a Path>,
    cfgs: IndexVec<FunctionId, OnceLock<Result<Box<Cfg>, Pin>>>,
    names: OnceLock<NameIndex>,
}

impl<'a> Deref for MatchTarget<'a> {
    type Target = Program<'a>;

    fn deref(&self) -> &Program<'a> {
        self.program
    }
}

impl<'a> MatchTarget<'a> {
    pub fn new(program: &'a Program<'a>, pins: Pins) -> Self {
        let cfgs = program.function_ids().map(|_| OnceLock::new()).collect();
        MatchTarget { program, pins, build: program.build(), path: None, cfgs, names: OnceLock::new() }
    }

    pub fn at(self, path: &'a Path) -> Self {
        Self { path: Some(path), ..self }
    }

    pub fn cfg(&self, id: FunctionId) -> Result<&Cfg, Pin> {
        self.cfgs[id].get_or_init(|| self.program.cfg(id, &self.pins).map(Box::new)).as_deref().map_err(|&pin| pin)
    }

    /// For a function that probably never ran: its graph is not kept.
    pub fn passing_cfg(&self, id: FunctionId) -> Option<Cow<'_, Cfg>> {
        match self.cfgs[id].get() {
            Some(cfg) => cfg.as_deref().ok().map(Cow::Borrowed),
            None => self.program.cfg(id, &self.pins).ok().map(Cow::Owned),
        }
    }

    pub fn take_cfg(&mut self, id: FunctionId) -> Result<Cfg, Pin> {
        self.cfgs[id].take().map_or_else(|| self.program.cfg(id, &self.pins), |cfg| cfg.map(|cfg| *cfg))
    }

    /// Must first be called outside parallel work, which could otherwise wait for itself.
    pub fn name_index(&self) -> &NameIndex {
        self.names.get_or_init(|| NameIndex::new(self.program))
    }
}
