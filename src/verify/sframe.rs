//! Proves a new SFrame table: it keeps the old functions, and gives new code the rows of its origins.

use std::ops::Range;

use object::elf as abi;

use super::claims::Claims;
use super::findings::{Finding, Flaw};
use crate::address::{Addr, AddrRange, NewAddr, RangeMap, Space};
use crate::arch::check::Functions;
use crate::elf::Section;
use crate::map::SpanKind;

/// The flags of the function and of the row, without those for sizes, and the row's offsets.
type FrameRule = (u8, u8, Vec<i64>);
/// Each function's code, and its rows by their start.
type FrameRules<S> = RangeMap<(Range<Addr<S>>, Vec<(u64, FrameRule)>)>;

fn read<S: Space>(section: &Section<S>) -> Option<FrameRules<S>> {
    let data = section.data;
    let number = |at: usize, size: usize| {
        Some(data.get(at..at + size)?.iter().rfold(0, |high, &low| high << 8 | u64::from(low)))
    };
    let signed = |at, size| Some((number(at, size)? << (64 - 8 * size)) as i64 >> (64 - 8 * size));
    let word = |at| Some(number(at, 4)? as usize);
    let (body, stride) = (28 + usize::from(*data.get(7)?), if data[2] == 1 { 17 } else { 20 });
    let (mut functions, mut budget) = (Vec::new(), data.len());
    for at in (body + word(20)?..).step_by(stride).take(word(8)?) {
        let start = (section.address + if data[3] & 4 == 0 { 0 } else { at as u64 }).offset(signed(at, 4)?);
        let (kind, mut next, mut rows) = (*data.get(at + 16)?, body + word(24)? + word(at + 8)?, Vec::new());
        budget = budget.checked_sub(word(at + 12)?)?;
        for _ in 0..word(at + 12)? {
            let width = 1 << (kind & 3);
            let flags = *data.get(next + width)?;
            let (size, count) = (1 << (flags >> 5 & 3), usize::from(flags >> 1 & 15));
            let offsets = (0..count).map(|index| signed(next + width + 1 + index * size, size));
            rows.push((number(next, width)?, (kind & 0xf0, flags & 0x9f, offsets.collect::<Option<_>>()?)));
            next += width + 1 + count * size;
        }
        functions.push((start.span(word(at + 4)? as u64), rows));
    }
    (data[3] & 1 == 0 || functions.is_sorted_by_key(|function| function.0.start)).then(|| RangeMap::new(functions))
}

fn rule_at<S: Space>(table: &FrameRules<S>, address: Addr<S>) -> Option<&FrameRule> {
    let (code, rows) = table.at(address)?;
    rows[..rows.partition_point(|row| row.0 <= address - code.start)].last().map(|row| &row.1)
}

pub fn check(claims: &Claims) -> Result<(), Finding> {
    let (before, after) = (claims.before.elf, claims.after.elf);
    let Some((old, new)) = before.section(".sframe").zip(after.section(".sframe")) else { return Ok(()) };
    let unsound = || Flaw::UnwindRecord.at(new.address);
    if after.segment(abi::PT_GNU_SFRAME).is_some_and(|segment| segment.address != new.address) {
        return Err(unsound());
    } else if old.address.in_output() == new.address {
        return Ok(());
    }
    let has_same_header = [0..3, 4..8].into_iter().all(|bytes| old.data.get(bytes.clone()) == new.data.get(bytes));
    let (old, new) = read(old).zip(read(new)).filter(|_| has_same_header).ok_or_else(unsound)?;
    let (kept, added) = new.split(claims.new_code.start);
    let listed = old.iter().map(|(code, rows)| (code.start.in_output()..code.end.in_output(), rows));
    if !listed.eq(kept.iter().map(|(code, rows)| (code.clone(), rows))) {
        return Err(unsound());
    }
    for (code, _) in added {
        let part = claims.map.parts.at(code.start).filter(|part| part.code == *code).ok_or_else(unsound)?;
        for span in claims.map.spans_of(part) {
            let is_copy = span.kind == SpanKind::Copy && span.old.call.is_none();
            let origin = |address: NewAddr| if is_copy { span.origin_of(address).at } else { span.old.outer() };
            // A jump that leaves keeps the row before it, and a sequence may have pushed: neither has one to compare.
            let may_leave =
                span.kind == SpanKind::Added && claims.around(origin(span.new)) != claims.around(part.function);
            let may_push = span.kind == SpanKind::Recoded && span.len > 4 * claims.abi.instruction_align.max(4);
            let mut addresses = (span.new..span.end()).every(1).filter(|_| !may_leave && !may_push);
            if let Some(address) = addresses.find(|&at| rule_at(&new, at) != rule_at(&old, origin(at))) {
                return Err(Flaw::UnwindRow.at(address).of(origin(address)));
            }
        }
    }
    Ok(())
}
