//! The order of the stages.

use super::by_content::{CLOSE, REMOTE};
use super::matcher::{FunctionMatcher, Pairs, RecordScope};
use crate::profile::ByRecord;

impl FunctionMatcher<'_> {
    pub fn run(mut self, scope: RecordScope) -> ByRecord<Pairs> {
        let families = self.families();
        self.pair_unique_names(&families);
        self.pair_namesakes_by_caller(&families);
        self.pair_namesakes(&families);
        self.pair_clones(&families, scope);
        self.pair_by_call_graph(CLOSE);
        self.pair_by_content();
        self.pair_by_call_graph(REMOTE);
        self.pair_by_base_name();
        self.pairs
    }
}
