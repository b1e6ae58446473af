//! Each check of `scripts/shape` passes a sound tree, and finds the fault that it is for. `.ci/run` runs it on ours.

#[macro_use]
mod common;

use std::fs;
use std::path::Path;

use common::*;

const SOUND: [(&str, &str); 8] = [
    ("README.md", "# Title\n[a](docs/architecture.md#the-folders) [b](#title) [c](https://example.org) `[d](e)`"),
    ("docs/architecture.md", "## The `folders`\n| Folder | Job |\n|---|---|\n| `low` | `high` |\n| `high` | |\n"),
    ("src/lib.rs", "mod low; mod high; pub use high::*;"),
    ("src/low/mod.rs", "mod one; mod two; pub use one::One; pub use two::{Two, make};"),
    (
        "src/low/one.rs",
        "pub struct One;\n// super::Two\n#[cfg(test)]\nmod tests { use super::super::Two; struct One; }",
    ),
    ("src/low/two.rs", "use super::One;\npub enum Two {}\npub fn make() -> One { \"crate::high::Top\" }"),
    ("src/high/mod.rs", "mod top; pub use top::Top;\nconst SIZE: u8 = 1;"),
    ("src/high/top.rs", "use crate::low::{self, One as Other};\npub struct Top([low::Two; super::SIZE]);"),
];

/// Checks the sound tree with `text` added to one file.
fn check(file: &str, text: &str) -> Outcome {
    let dir = Scratch::new();
    for (path, content) in SOUND.into_iter().chain([(file, text)]) {
        let path = dir.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, fs::read_to_string(&path).unwrap_or_default() + "\n" + content).unwrap();
    }
    command![Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts/shape"), *dir].outcome()
}

#[track_caller]
fn assert_finds(file: &str, text: &str, fault: &str) {
    let outcome = check(file, text);
    assert!(outcome.status.code() == Some(1) && outcome.stdout.contains(fault), "{text}: {outcome}");
}

#[test]
fn a_sound_tree_passes() {
    let outcome = check("README.md", "");
    assert!(outcome.status.success() && outcome.stdout.is_empty(), "{outcome}");
}

#[test]
fn a_folder_may_not_use_a_later_one() {
    for text in ["use crate::high::Top;", "fn f(_: crate::Top) {}", "pub use crate::{high::Top};"] {
        assert_finds("src/low/one.rs", text, "of `high`, which comes after `low`");
    }
    assert_finds("src/other/mod.rs", "", "the table of folders lacks `other`");
}

#[test]
fn files_may_not_form_a_circle() {
    for text in
        ["use super::Two;", "use super::two::Two;", "fn f() { crate::low::make(); }", "use super::*; type T = Two;"]
    {
        assert_finds("src/low/one.rs", text, "a circle through");
    }
    assert_finds("src/high/mod.rs", "fn f(_: Top) {}", "a circle through");
}

#[test]
fn types_may_not_share_a_name() {
    for text in ["struct One;", "pub(crate) trait One {}", "type One = u8;", "bitflags! { pub struct One: u8 {} }"] {
        assert_finds("src/high/top.rs", text, "the type One shares its name");
    }
}

#[test]
fn links_have_to_resolve() {
    assert_finds("CHANGELOG.md", "[a](docs/gone.md)", "leads to no file");
    assert_finds("docs/page.md", "![a](images/gone.png)", "leads to no file");
    assert_finds("docs/page.md", "[a](../README.md#folders)", "leads to no heading");
}
