//! The suffixes that compilers and optimizers append to a function's name.
//!
//! They stack (`f.isra.0.cold`), so they are peeled from the right, and only known ones: legacy Rust names hold dots
//! of their own, and `f._omp_fn.0` or `f.resume` is different code from `f`.

#[derive(Clone, Copy, PartialEq, Eq)]
enum Suffix {
    /// A piece of the function that is entered by jumps.
    Fragment,
    /// A piece of the function that is called.
    Outlined,
    /// A copy of the function with other parameters.
    Clone,
    /// Tells apart different functions that had the same name.
    Renamed,
    /// A second name for the same code.
    Alias,
}

/// Splits off the last suffix. Reads only the end of the name, and most names are refused by their last few bytes.
fn peel(name: &str) -> Option<(&str, Suffix)> {
    const WORDS: [(&str, Suffix); 4] = [
        (".cold", Suffix::Fragment),
        (".warm", Suffix::Fragment),
        (".eh", Suffix::Fragment),
        (".localalias", Suffix::Alias),
    ];
    let peeled = WORDS.iter().find_map(|&(word, suffix)| Some((name.strip_suffix(word)?, suffix)));
    peeled.or_else(|| peel_numbered(name)).filter(|(rest, _)| !rest.is_empty())
}

fn peel_numbered(name: &str) -> Option<(&str, Suffix)> {
    const WORDS: [(&str, Suffix); 11] = [
        (".cold", Suffix::Fragment),
        (".__part", Suffix::Fragment),
        (".part", Suffix::Outlined),
        (".isra", Suffix::Clone),
        (".constprop", Suffix::Clone),
        (".specialized", Suffix::Clone),
        (".memprof", Suffix::Clone),
        (".lto_priv", Suffix::Renamed),
        (".localalias", Suffix::Alias),
        (".org", Suffix::Alias),
        (".icf", Suffix::Alias),
    ];
    const PART_OF_THE_NAME: [&str; 3] = [".__uniq", "._omp_fn", ".omp_outlined"];

    let length = name.bytes().rev().take_while(u8::is_ascii_hexdigit).count();
    let (rest, number) = name.split_at(name.len() - length);
    let rest = rest.strip_suffix('.').filter(|_| length > 0)?;
    // Only this number may be written in hex.
    if let Some(rest) = rest.strip_suffix(".llvm") {
        return Some((rest, Suffix::Renamed));
    }
    if !number.bytes().all(|byte| byte.is_ascii_digit()) || PART_OF_THE_NAME.iter().any(|word| rest.ends_with(word)) {
        return None;
    }
    let known = WORDS.iter().find_map(|&(word, suffix)| Some((rest.strip_suffix(word)?, suffix)));
    Some(known.unwrap_or((rest, Suffix::Renamed)))
}

/// The name without any known suffix.
pub(super) fn stem(mut name: &str) -> &str {
    while let Some((rest, _)) = peel(name) {
        name = rest;
    }
    name
}

/// The name of the function that `name` was split from, if it ends in `.cold`, `.cold.N`, `.warm`, `.__part.N` or
/// `.eh`.
pub fn fragment_parent(name: &str) -> Option<&str> {
    peel(name).filter(|&(_, suffix)| suffix == Suffix::Fragment).map(|(parent, _)| parent)
}

/// What a name's suffixes say about its relation to the source function.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lineage<'a> {
    /// The name without any known suffix; Rust hashes stay.
    pub stem: &'a str,
    /// The renaming suffixes (`.lto_priv.N`, `.llvm.N`, `.N`). Within one build, names with the same stem are the same
    /// source function only if these agree.
    pub renaming: String,
    /// A copy with other parameters, as in `f.constprop.0`.
    pub is_clone: bool,
    /// Only a piece of the function, as in `f.part.0` or `f.cold`: entering it is not a call of `f`.
    pub is_piece: bool,
}

pub fn lineage(name: &str) -> Lineage<'_> {
    let mut lineage = Lineage { stem: name, ..Lineage::default() };
    while let Some((rest, suffix)) = peel(lineage.stem) {
        match suffix {
            Suffix::Fragment | Suffix::Outlined => lineage.is_piece = true,
            Suffix::Clone => lineage.is_clone = true,
            Suffix::Renamed => lineage.renaming.push_str(&lineage.stem[rest.len()..]),
            Suffix::Alias => {}
        }
        lineage.stem = rest;
    }
    lineage
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fragments_name_their_parent() {
        for name in ["f.cold", "f.cold.12", "f.warm", "f.__part.3", "f.eh"] {
            assert_eq!(fragment_parent(name), Some("f"), "{name}");
        }
        assert_eq!(fragment_parent("f.isra.0.cold"), Some("f.isra.0"));
        for name in ["f", "f.part.0", "f.colder", "f.cold.x", "f.cold.", "f.cold_start.1", ".cold", "fcold", "é.1", ""]
        {
            assert_eq!(fragment_parent(name), None, "{name}");
        }
    }

    #[test]
    fn renamed_statics_are_told_from_clones() {
        let (first, second) = (lineage("f.lto_priv.0.isra.0"), lineage("f.lto_priv.1"));
        assert_eq!((first.stem, first.is_clone, first.is_piece), ("f", true, false));
        assert_eq!((second.stem, second.is_clone), ("f", false));
        assert_ne!(first.renaming, second.renaming);
        assert_eq!(first.renaming, lineage("f.constprop.2.lto_priv.0").renaming);
        assert!(lineage("f.part.0.constprop.1").is_piece);
    }
}
