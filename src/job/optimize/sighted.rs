//! Which of the files that a command was seen to run are the job's binaries.
//!
//! The command runs copies, and may make more of its own under any name, while an unrelated file may have the very name
//! of a binary. So the content decides, which it can only do until the copies are rewritten.

use std::path::Path;

use crate::package::has_same_content;
use crate::run::SampledPlaces;

/// Of a file that is gone, only the name is left to go by.
pub fn is_binary(seen: &Path, binary: &Path) -> bool {
    let Ok(real) = binary.canonicalize() else { return false };
    match seen.exists() {
        true => has_same_content(seen, &real).unwrap_or(false),
        false => [binary, &real].iter().any(|own| own.file_name() == seen.file_name()),
    }
}

/// The same samples by the paths of `binaries`. Each is listed, unless there are no samples at all.
pub fn by_binary<'p>(places: &SampledPlaces, binaries: impl Iterator<Item = &'p Path>) -> SampledPlaces {
    let own = |binary: &Path| {
        let seen = places.iter().filter(|(seen, _)| is_binary(seen, binary));
        (binary.to_owned(), seen.flat_map(|(_, offsets)| offsets).copied().collect())
    };
    binaries.filter(|_| !places.is_empty()).map(own).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::address::FileOffset;

    #[test]
    fn copies_count_under_any_name_and_namesakes_do_not() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        fs::create_dir(path("other")).unwrap();
        for (name, content) in [("tool", "ours"), ("renamed", "ours"), ("other/tool", "else")] {
            fs::write(path(name), content).unwrap();
        }
        let seen = ["gone/tool", "gone/another", "other/tool", "renamed"].into_iter().zip(0..);
        let places = seen.map(|(name, offset)| (path(name), vec![FileOffset::new(offset)])).collect();
        let found = by_binary(&places, [&*path("tool")].into_iter());
        assert_eq!(found[&path("tool")], [0, 3].map(FileOffset::new));
    }
}
