//! A matching without its graphs, which are most of its size and can be built again.

use rayon::prelude::*;

use super::{Annotated, FunctionCounts, MatchTarget, Matching};
use crate::profile::Accuracy;
use crate::program::{Pins, Program};

pub struct BareMatching {
    counts: Vec<FunctionCounts>,
    /// It has no functions.
    rest: Matching,
}

impl BareMatching {
    pub fn of(matching: &Matching) -> Self {
        let counts = |own: &Annotated| FunctionCounts {
            blocks: own.blocks.clone(),
            edges: own.edges.clone(),
            calls: own.calls.clone(),
            ..FunctionCounts::pinned(own.cfg.function, own.entries, own.executed_instructions())
        };
        let (pinned, report) = (matching.pinned.clone(), matching.report.clone());
        let rest = Matching { functions: Vec::new(), pinned, report, ..*matching };
        Self { counts: matching.functions.par_iter().map(counts).collect(), rest }
    }

    /// `pins` may have grown.
    pub fn with_graphs(&self, program: &Program, pins: &Pins) -> Matching {
        let mut target = MatchTarget::new(program, pins.clone());
        let Matching { functions, mut pinned, .. } =
            Matching::from_counts(&mut target, self.counts.clone(), Accuracy::Exact);
        pinned.extend(&self.rest.pinned);
        Matching { functions, pinned, ..self.rest.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::program::tests::Sample;
    use crate::program::{FunctionId, Pin};

    #[test]
    fn the_counts_come_back_and_a_new_pin_keeps_its_weight() {
        let code = "test %edi,%edi; jz 1f; inc %eax; 1: ret";
        let Sample { program, mut pins } = Sample::new(&[("f", code), ("g", code)], "");
        let matching = Matching { is_sampled: true, ..Matching::assume_hot(program, &pins) };
        let bare = BareMatching::of(&matching);
        assert_eq!(format!("{:?}", bare.with_graphs(program, &pins)), format!("{matching:?}"));

        pins[FunctionId::new(1)] = Some(Pin::Unverified);
        let Matching { functions, pinned, .. } = bare.with_graphs(program, &pins);
        assert_eq!(format!("{functions:?}"), format!("{:?}", &matching.functions[..1]));
        assert_eq!(Vec::from_iter(pinned.iter().map(|own| (own.pin, own.instructions))), [(Pin::Unverified, 4)]);
    }
}
