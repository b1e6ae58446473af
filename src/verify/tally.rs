//! What the checks gather.

use std::ops::Range;

use super::claims::Claims;
use super::findings::{Finding, Flaw};
use crate::address::{NewAddr, OldAddr};
use crate::arch::check::Candidate;

/// How much of each kind was proven.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Report {
    /// That have a copy.
    pub functions: u64,
    /// Those in new code.
    pub instructions: u64,
    /// Of new code that stands for a callee.
    pub inlined_bytes: u64,
    /// Comparisons in front of indirect calls and jumps.
    pub guards: u64,
    /// Jumps from old code to new code.
    pub jumps: u64,
    /// Instructions of old code that name new code.
    pub operands: u64,
    /// Changed entries of jump tables that have no relocations.
    pub table_entries: u64,
    /// Changed relocations.
    pub pointers: u64,
    /// Functions whose slots in virtual tables or initializer arrays hold the address of their copy.
    pub addresses_moved: u64,
    /// Of new code.
    pub unwind_rows: u64,
    /// Stretches of new code that have a landing pad.
    pub landing_pads: u64,
    /// Loaded bytes of the original.
    pub bytes_compared: u64,
}

/// A place that holds an address of code as a value, in both files.
#[derive(Clone, Copy)]
pub struct Holder {
    pub at: NewAddr,
    pub old: OldAddr,
    pub new: NewAddr,
}

impl Holder {
    pub fn has_moved(&self) -> bool {
        self.old.in_output() != self.new
    }
}

/// What the checks have gathered.
#[derive(Default)]
pub struct Tally {
    pub report: Report,
    pub findings: Vec<Finding>,
    pub holders: Vec<Holder>,
    /// Addresses that old code seems to form.
    pub formed: Vec<Candidate>,
    /// Pages whose addresses old code seems to form.
    pub pages: Vec<Range<OldAddr>>,
    /// The old addresses of the calls that have copies.
    pub calls: Vec<OldAddr>,
}

impl Tally {
    /// Checks that the address `new` can be followed like `old`. Whether it compares alike is checked in the end.
    pub fn hold(&mut self, claims: &Claims, at: NewAddr, old: OldAddr, new: NewAddr, flaw: Flaw) -> Result<(), Flaw> {
        if old.in_output() != new {
            claims.check_landing(new, old, flaw)?;
        } else if claims.tails.contains(old) {
            return Err(Flaw::EntersJump);
        }
        self.holders.push(Holder { at, old, new });
        Ok(())
    }

    pub fn absorb(&mut self, other: Self) {
        let (sum, more) = (&mut self.report, other.report);
        sum.instructions += more.instructions;
        sum.inlined_bytes += more.inlined_bytes;
        sum.guards += more.guards;
        sum.jumps += more.jumps;
        sum.operands += more.operands;
        sum.unwind_rows += more.unwind_rows;
        sum.landing_pads += more.landing_pads;
        self.findings.extend(other.findings);
        self.holders.extend(other.holders);
        self.formed.extend(other.formed);
        self.pages.extend(other.pages);
        self.calls.extend(other.calls);
    }
}
