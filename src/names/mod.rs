//! Canonical names, clone and fragment suffixes, and base names.
//!
//! One source function goes by many symbol names. Compilers append suffixes as they clone, split and rename it
//! (`parse.isra.0.cold`), and rustc mixes in hashes of the build's settings. Almost none of that is stable from one
//! build to the next, so a profile finds its function by what is left when those parts are taken away.

mod readable;
mod suffix;

use std::borrow::Cow;

use xxhash_rust::xxh3::xxh3_64;

pub use readable::{base_name, demangle, identifiers};
pub use suffix::{Lineage, fragment_parent, lineage};

/// The name that stays the same from build to build: no clone, fragment or renaming suffix and no Rust hash.
///
/// `.__uniq.N` is part of a function's identity and stays. The result is a key, not always a valid symbol.
pub fn canonical(name: &str) -> Cow<'_, str> {
    without_rust_hashes(suffix::stem(name))
}

/// A short hash of a callee's name, less what changes from build to build; 0 for none.
pub fn anchor(name: &[u8]) -> u16 {
    /// The rest of a long C++ name is parameters, which change more often than the function.
    const TELLING: usize = 64;
    let name = match name {
        [] => return 0,
        [b'_', b'R', ..] | [.., b'E' | b'0'..=b'9'] if let Ok(name) = str::from_utf8(name) => canonical(name),
        _ => return xxh3_64(&name[..name.len().min(TELLING)]) as u16,
    };
    xxh3_64(&name.as_bytes()[..name.len().min(TELLING)]) as u16
}

/// Whether a name is mangled C++ with external linkage, so that it means one function in every file.
pub fn is_external(name: &str) -> bool {
    // An `L` before the length of an identifier marks a static function. Other `L`s only cause a cautious answer.
    let marks_static = |at: usize| name.as_bytes().get(at + 1).is_some_and(u8::is_ascii_digit);
    name.starts_with("_Z")
        && legacy_rust_path(name).is_none()
        && memchr::memchr2(b'.', b'$', name.as_bytes()).is_none()
        && !name.contains("_GLOBAL__N")
        && !memchr::memchr_iter(b'L', name.as_bytes()).any(marks_static)
}

/// Whether having a function of this name says anything about a binary: the start-up files give some to all.
pub fn is_telling(name: &str) -> bool {
    const START_UP: [&str; 8] = [
        "_start",
        "_init",
        "_fini",
        "call_weak_fn",
        "frame_dummy",
        "register_tm_clones",
        "deregister_tm_clones",
        "__do_global_dtors_aux",
    ];
    !name.is_empty() && !START_UP.contains(&name)
}

/// Whether Python, Lua, Ruby, Perl or R would look a module's entry up by this name, which then holds the module's.
pub fn is_module_entry(name: &str) -> bool {
    ["PyInit_", "PyModExport_", "luaopen_", "Init_", "boot_", "R_init_"].iter().any(|start| name.starts_with(start))
}

fn without_rust_hashes(stem: &str) -> Cow<'_, str> {
    if stem.starts_with("_R") {
        // Back-references in v0 names are byte positions, which shift with the length of a crate's hash.
        if let Ok(name) = rustc_demangle::try_demangle(stem) {
            return Cow::Owned(format!("{name:#}"));
        }
    }
    Cow::Borrowed(legacy_rust_path(stem).unwrap_or(stem))
}

/// A legacy Rust symbol up to its final `17h<16 hex digits>E`.
fn legacy_rust_path(name: &str) -> Option<&str> {
    let (path, hash) = name.split_at_checked(name.len().checked_sub(20)?)?;
    let digits = hash.strip_prefix("17h")?.strip_suffix('E')?;
    (path.starts_with("_ZN") && digits.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unstable_suffixes_are_peeled() {
        for name in [
            "f",
            "f.llvm.1234567890",
            "f.lto_priv.1.cold",
            "f.isra.0.cold",
            "f.constprop.0.isra.0",
            "f.part.3.constprop.12",
            "f.specialized.2",
            "f.memprof.1",
            "f.localalias",
            "f.org.0",
            "f.17",
            "f.llvm.9A3F00C1",
        ] {
            assert_eq!(canonical(name), "f", "{name}");
        }
    }

    #[test]
    fn suffixes_that_name_other_code_stay() {
        for name in ["f._omp_fn.0", "f.omp_outlined.2", "f.resume", "f.avx2", "f.cfi", "f.__uniq.123", ".cold", ".5"] {
            assert_eq!(canonical(name), name);
        }
        assert_eq!(canonical("f.__uniq.123.llvm.456"), "f.__uniq.123");
        assert_eq!(canonical("f.avx2.0"), "f.avx2");
    }

    #[test]
    fn rust_names_lose_their_hashes() {
        let legacy = |hash| format!("_ZN3app28_$LT$impl$u20$a..b..C$GT$3run17h{hash}E.llvm.77");
        assert_eq!(canonical(&legacy("0123456789abcdef")), canonical(&legacy("fedcba9876543210")));
        assert!(canonical(&legacy("0123456789abcdef")).ends_with("a..b..C$GT$3run"));
        assert_eq!(canonical("_RNvCs15kBYyAo9fc_7mycrate7example"), "mycrate::example");
        assert_eq!(canonical("_RNvCs1234_7mycrate7example.cold"), "mycrate::example");
        assert_eq!(canonical("_Rather_C"), "_Rather_C");
    }
}
