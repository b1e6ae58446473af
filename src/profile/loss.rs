//! Why the counts in a counter file may be too low.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Loss {
    /// Threads have shared counters, since all of so many slots were taken.
    SharedSlot { slots: usize },
    /// So many indirect transfers found no room in a table.
    Targets(u64),
}

/// A sentence for the user.
impl fmt::Display for Loss {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::SharedSlot { slots } => write!(
                out,
                "some counts may be too low: more than {slots} threads were alive at once, and the others shared their \
                 counters; instrument with --atomic to lose none"
            ),
            Self::Targets(lost) => {
                write!(
                    out,
                    "the targets of {lost} indirect calls and jumps are missing: there were too many different ones"
                )
            }
        }
    }
}
