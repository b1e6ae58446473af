//! Proves the routine that may run before the program's entry point, or before a library's initializer.

use std::ops::Range;

use object::elf as abi;

use super::claims::Claims;
use super::findings::{Finding, Flaw, require};
use super::frames::{FrameRecord, FrameRecords};
use super::rows;
use crate::address::{New, NewAddr, OldAddr};
use crate::arch::check::Routine;
use crate::elf::Elf;
use crate::map::Origin;

pub struct StartUp {
    pub code: Range<NewAddr>,
    /// The address that the header or the dynamic tag held before.
    pub replaced: OldAddr,
    /// Where it goes on.
    then: NewAddr,
    routine: Routine,
}

impl StartUp {
    pub fn find(claims: &Claims) -> Option<Self> {
        let (before, after) = (claims.before.elf, claims.after.elf);
        let initializers = before.dynamic_address(abi::DT_INIT).zip(after.dynamic_address(abi::DT_INIT));
        let mut hooks = [(before.entry(), after.entry())].into_iter().chain(initializers);
        let (replaced, start) =
            hooks.find(|&(_, new)| claims.new_code.contains(&new) && claims.span_at(new).is_none())?;
        let (routine, then) = claims.checker.start_up_routine(claims.after.bytes_from(start), start)?;
        Some(Self { code: start..routine.end, replaced, then, routine })
    }

    /// `record` is the one that describes the routine, if there is any.
    pub fn check(
        &self,
        claims: &Claims,
        frames: &FrameRecords<New>,
        record: Option<&FrameRecord<New>>,
    ) -> Result<(), Finding> {
        let located = |flaw: Flaw| flaw.at(self.code.start).of(self.replaced);
        require(claims.matches(self.then, Origin::at(self.replaced)), Flaw::Target).map_err(located)?;
        require(claims.map.is_advice_requested || imports_advice(claims.before.elf), Flaw::SystemCall)
            .map_err(|flaw| flaw.at(self.code.start))?;
        let is_described =
            record.is_none_or(|record| rows::follow_depths(claims.abi, frames, record, &self.routine.depths));
        require(is_described, Flaw::UnwindRow).map_err(located)
    }
}

fn imports_advice(elf: &Elf) -> bool {
    let table = elf.symbols(abi::SHT_DYNSYM);
    let mut undefined = table.iter().filter(|symbol| symbol.section == abi::SHN_UNDEF.0);
    undefined.any(|symbol| matches!(table.name(&symbol), b"madvise" | b"posix_madvise"))
}
