//! A fragment is joined to its parent by four rules: `unique`, `file`, `last-local` and `control-flow`.

#[macro_use]
mod common;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use common::*;
use serde_json::Value;

/// For the address of each fragment, its parent's address and the rule that decided.
type Parents = BTreeMap<u64, (u64, String)>;

fn inspect(binary: &Path) -> Value {
    relayout!["inspect", binary, "--json"].json()
}

fn parents(binary: &Path) -> Parents {
    let address = |item: &Value| item["address"].as_u64().unwrap();
    let mut parents = Parents::new();
    for function in inspect(binary)["functions"].as_array().unwrap() {
        for fragment in function["fragments"].as_array().unwrap() {
            parents.insert(address(fragment), (address(function), fragment["rule"].as_str().unwrap().into()));
        }
    }
    parents
}

/// A built test program.
struct Sample {
    _dir: Scratch,
    path: PathBuf,
    image: Image,
}

impl Sample {
    fn build(case: &str, flags: &str, toolchain: Toolchain) -> Sample {
        let dir = Scratch::new();
        let path = Case::named(case).with_flags(flags).build(toolchain, &dir);
        Sample { _dir: dir, image: Image::read(&path), path }
    }

    fn new(flags: &str) -> Sample {
        Sample::build("programs/fragments", flags, Toolchain::DEFAULT)
    }

    /// The addresses of the symbols with this name, lowest first.
    fn starts(&self, name: &str) -> Vec<u64> {
        self.image.symbols(name).iter().map(|symbol| symbol.start).collect()
    }

    fn stripped(&self, option: &str) -> PathBuf {
        let path = with_suffix(&self.path, option);
        command!["strip", option, self.path, "-o", path].ok();
        path
    }

    /// The parents of the two fragments called `work.cold`, as ranks by address among the functions called `work`.
    fn work_parents(&self, binary: &Path) -> Vec<(usize, String)> {
        let (parents, candidates) = (parents(binary), self.starts("work"));
        let ranked = |(parent, rule): &(u64, String)| (candidates.binary_search(parent).unwrap(), rule.clone());
        self.starts("work.cold").iter().map(|fragment| ranked(&parents[fragment])).collect()
    }
}

#[test]
fn a_unique_name_decides_for_every_suffix() {
    let sample = Sample::new("");
    let parents = parents(&sample.path);
    for fragment in ["cold.cold", "numbered.cold.0", "warm.warm", "part.__part.1", "pads.eh"] {
        let parent = sample.starts(fragment.split('.').next().unwrap())[0];
        assert_eq!(parents[&sample.starts(fragment)[0]], (parent, "unique".into()), "{fragment}");
    }
}

#[test]
fn the_file_tells_locals_of_one_name_apart() {
    let sample = Sample::new("");
    assert_eq!(sample.work_parents(&sample.path), [(0, "file".into()), (1, "file".into())]);
    let inspection = inspect(&sample.path);
    let files: Vec<_> = functions_named(&inspection, "work").iter().map(|work| work["file"].as_str()).collect();
    assert_eq!(files[..2], [Some("one.S"), Some("two.S")]);
}

#[test]
fn without_files_the_last_local_wins_unless_control_flow_objects() {
    let sample = Sample::new("");
    let found = sample.work_parents(&sample.stripped("--strip-debug"));
    assert_eq!(found, [(0, "control-flow".into()), (1, "last-local".into())]);
}

#[test]
fn locals_register_by_address_not_by_their_place_in_the_table() {
    let sample = Sample::new("-DEARLY");
    let found = sample.work_parents(&sample.stripped("--strip-debug"));
    assert_eq!(found, [(1, "last-local".into()), (0, "control-flow".into())]);
}

#[test]
fn control_flow_overrules_a_misleading_name() {
    let sample = Sample::new("");
    let parents = parents(&sample.path);
    assert_eq!(parents[&sample.starts("caller.cold")[0]], (sample.starts("real_parent")[0], "control-flow".into()));
    assert!(!parents.contains_key(&sample.starts("caller.cold.1")[0]), "a function that is called is no fragment");
}

#[test]
fn branches_tables_and_landing_pads_find_the_same_parents_as_names() {
    let cases = [
        ("programs/fragments", 8),
        ("hazards/cold-same-name", 3),
        ("hazards/jump-table-cold", 2),
        ("hazards/exceptions-split", 3),
    ];
    let mut builds = Vec::new();
    for linker in [Linker::Bfd, Linker::Gold, Linker::Lld, Linker::Mold] {
        builds.extend(cases.map(|case| (case, Toolchain { linker, ..Toolchain::DEFAULT })));
    }
    for_each_in_parallel(
        &builds,
        |((case, _), toolchain)| format!("{case} with {toolchain}"),
        |&((case, at_least), toolchain)| {
            let sample = Sample::build(case, "", toolchain);
            let mut named = parents(&sample.path);
            assert!(named.len() >= at_least, "too few fragments: {named:x?}");
            named.values_mut().for_each(|(_, rule)| *rule = "control-flow".into());
            assert_eq!(parents(&sample.stripped("--strip-all")), named);
        },
    );
}

#[test]
fn a_parent_and_its_fragments_move_as_one() {
    let sample = Sample::new("");
    let expected = command![sample.path, "full"].ok();
    for input in [sample.path.clone(), sample.stripped("--strip-debug"), sample.stripped("--strip-all")] {
        let output = with_suffix(&input, ".optimized");
        optimize(&input, &train(&input, &["full"]), &output);
        assert_eq!(command![output, "full"].ok(), expected);
        let moved = ["work.cold", "cold.cold", "caller.cold", "real_parent"];
        assert_old_code_is_idle(&sample.path, &output, &moved, |program| command![program, "full"]);
    }
}
