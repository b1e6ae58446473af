//! Proves that symbols added to `.dynsym` change no look-up by name.
//!
//! `dladdr` knows only that table, so it may get a second symbol of the same name for a function's copy. The loader
//! takes the first match along a hash chain. An added symbol is therefore harmless if it matches no more than the
//! symbol that it repeats, and comes behind all old ones.

use object::elf as abi;
use rustc_hash::FxHashSet;

use super::changes::Changes;
use super::findings::{Finding, Flaw, require};
use super::layout::{Layout, Pair};
use crate::elf::Elf;

/// The tables that have an entry for each dynamic symbol.
pub const GROWING: [abi::SectionType; 4] = [abi::SHT_DYNSYM, abi::SHT_GNU_VERSYM, abi::SHT_GNU_HASH, abi::SHT_HASH];

pub fn check(elf: &Elf, layout: &Layout, changes: &mut Changes) -> Result<(), Finding> {
    let [symbols, versions, gnu_hash, hash] =
        GROWING.map(|kind| layout.pairs.iter().find(|pair| pair.old.kind == kind));
    let counts = symbols.map_or([0; 2], |pair| [pair.old, pair.new].map(|table| elf.symbols(table).len()));
    let added = counts[1] - counts[0];
    for (pair, entry_size) in [(versions, 2), (gnu_hash, 4), (hash, 4)] {
        if let Some(pair) = pair.filter(|pair| pair.new.data.len() != pair.old.data.len() + added * entry_size) {
            return Err(Flaw::Header.at(pair.new.address));
        }
    }
    let Some(symbols) = symbols.filter(|_| added > 0) else { return Ok(()) };
    check_symbols(elf, symbols, versions, counts[0]).map_err(|flaw| flaw.at(symbols.new.address))?;
    for (pair, check) in [(gnu_hash, check_gnu_hash as fn(_, _, _) -> _), (hash, check_hash)] {
        let Some(pair) = pair else { continue };
        let words = |data: &[u8]| data.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect::<Vec<_>>();
        require(check(words(pair.old.data), words(pair.new.data), counts), Flaw::Header)
            .map_err(|flaw| flaw.at(pair.new.address))?;
        changes.explain(pair.old.addresses());
    }
    Ok(())
}

fn check_symbols(elf: &Elf, symbols: &Pair, versions: Option<&Pair>, old_count: usize) -> Result<(), Flaw> {
    const HIDDEN: u16 = 0x8000;
    let version = |index: usize| {
        let entry = versions.and_then(|pair| pair.new.data.as_chunks().0.get(index));
        entry.map_or(0, |&entry| u16::from_le_bytes(entry))
    };
    // A hidden version matches fewer references than the default one.
    let hidden = |version: u16| if version < 2 { version } else { version | HIDDEN };
    let exported =
        elf.symbols(symbols.old).enumerate().filter(|(_, symbol)| symbol.is_function() && !symbol.is_local());
    let exported: FxHashSet<_> = exported.map(|(index, symbol)| (symbol.name, hidden(version(index)))).collect();
    let mut added = elf.symbols(symbols.new).enumerate().skip(old_count);
    require(
        added.all(|(index, symbol)| symbol.is_function() && exported.contains(&(symbol.name, version(index)))),
        Flaw::Header,
    )
}

/// The lowest bit of a word ends a chain. The last chain has to run on over the added symbols.
fn check_gnu_hash(mut old: Vec<u32>, new: Vec<u32>, _counts: [usize; 2]) -> bool {
    old.last_mut().into_iter().for_each(|last| *last &= !1);
    new.starts_with(&old) && new.last().is_some_and(|last| last & 1 == 1)
}

/// After the counts and the buckets, each symbol has the index of the next in its chain, or 0. Only the end of a
/// chain may change, and only to lead on to a later, added symbol.
fn check_hash(old: Vec<u32>, new: Vec<u32>, [old_count, new_count]: [usize; 2]) -> bool {
    let Some(links) = old.len().checked_sub(old_count).filter(|&links| links >= 2) else { return false };
    let is_sound = |(index, &next): (usize, &u32)| {
        let before = old.get(links + index).copied().unwrap_or(0);
        next == before || (before == 0 && (old_count.max(index + 1)..new_count).contains(&(next as usize)))
    };
    (new[0], new[1] as usize, &new[2..links]) == (old[0], new_count, &old[2..links])
        && new[links..].iter().enumerate().all(is_sound)
}
