//! Profiles of every format put onto real binaries, of the same build and of others.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;
mod binary;
#[path = "../native/mod.rs"]
mod native;
mod recordings;
mod source;
mod thin;

use std::fs;
use std::path::Path;

use binary::*;
use common::*;
use iced_x86::FlowControl;
use native::Function;
use relayout::{Format, Input};
use serde_json::json;

fn stages(matching: &Matching) -> Vec<&str> {
    matching.report["stages"].as_array().unwrap().iter().map(|share| share["stage"].as_str().unwrap()).collect()
}

#[test]
fn bolts_counts_equal_ours_once_its_cold_parts_are_repaired() {
    let dir = Scratch::new();
    let binary = Binary::sample(dir.join("a"), GCC, SOURCES);
    let (ours, fdata) = (binary.matched(&binary.train()), binary.train_with_bolt());
    assert!(fs::read_to_string(&fdata).unwrap().contains(".cold/"));
    assert_eq!(binary.steps(&ours), [1_000_000, 500_000]);
    binary.assert_same_counts(&binary.matched(&fdata), &ours);
    assert_eq!(binary.calls(&binary.matched(&fdata), "main", "_Z8run_leftj"), 1);

    let yaml = dir.join("yaml");
    for order in ["-profile-use-dfs=0", "-profile-use-dfs=1"] {
        binary.bolt(&["-data", fdata.to_str().unwrap(), "-w", yaml.to_str().unwrap(), order, "-o", "/dev/null"]);
        // BOLT has worked its two wrong returns from each cold part into the edges by now.
        let matching = binary.matched(&yaml);
        assert_eq!(binary.steps(&matching), [1_000_002, 500_002]);
        let edges = |matching: &Matching| binary.counts(matching, "_Z4spinjj").unwrap().edges.clone();
        assert_eq!(edges(&matching), edges(&ours));
    }
    // BOLT's hashes carry the edited function's loop over.
    let edited = Binary::edited_sample(dir.join("b"), GCC);
    let stale = edited.matched(&yaml);
    assert_eq!(stale.report["functions_changed"], 1);
    assert_eq!(edited.calls(&stale, "_Z8run_leftj", &format!("left.cpp:{STEP}")), 1_000_000);
}

#[test]
fn bolt_accepts_what_we_export_and_we_read_it_back() {
    let dir = Scratch::new();
    let binary = Binary::sample(dir.join("a"), GCC, SOURCES);
    let profile = binary.train();
    for format in [Format::Native, Format::Fdata, Format::Yaml] {
        let path = binary.convert(&profile, format);
        binary.assert_same_counts(&binary.matched(&path), &binary.matched(&profile));
        if format != Format::Native {
            let echo = dir.join("echo");
            let log = binary.bolt(&["-data", path.to_str().unwrap(), "-w", echo.to_str().unwrap(), "-o", "/dev/null"]);
            assert!(!log.contains("stale"), "{log}");
            binary.assert_same_counts(&binary.matched(&echo), &binary.matched(&profile));
            command![Path::new(LLVM_BIN).join("merge-fdata"), &path, &path].ok();
        }
    }
}

#[test]
fn relinking_leaves_every_count_on_its_function() {
    let dir = Scratch::new();
    let (binary, relinked) =
        (Binary::sample(dir.join("a"), GCC, SOURCES), Binary::sample(dir.join("b"), GCC, RELINKED));
    let (profile, expected) = (binary.train(), relinked.matched(&relinked.train()));
    let converted = [Format::Fdata, Format::Yaml].map(|format| binary.convert(&profile, format));
    for profile in converted.iter().chain([&profile, &binary.train_with_bolt()]) {
        let matching = relinked.matched(profile);
        relinked.assert_same_counts(&matching, &expected);
        assert_eq!(matching.share_matched, 1.0);
    }
}

#[test]
fn identical_namesakes_of_one_file_are_told_apart_by_their_callers() {
    let dir = Scratch::new();
    let build = |folder, objects| {
        let compile = "for f in first second; do gcc -O2 -c -DCALLER=$f twin.c -o $f.o; done";
        Binary::build(dir.join(folder), "twins", &format!("{compile}; gcc -O2 main.c {objects}"), false)
    };
    let (binary, relinked) = (build("a", "first.o second.o"), build("b", "second.o first.o"));
    let profile = binary.train();
    for profile in [&binary.convert(&profile, Format::Fdata), &profile] {
        let matching = relinked.matched(profile);
        for (caller, calls) in [("first", 300), ("second", 20)] {
            let callee = relinked.counts(&matching, caller).unwrap().calls[0].2;
            assert_eq!(matching.functions[callee].entries, calls);
        }
    }
}

fn versions(dir: &Scratch) -> [Binary; 2] {
    [("a", ""), ("b", "-DNEXT")]
        .map(|(folder, flag)| Binary::build(dir.join(folder), "versions", &format!("{GCC} {flag} main.cpp"), false))
}

#[test]
fn last_releases_profile_finds_its_functions_and_blocks() {
    let dir = Scratch::new();
    let [old, new] = versions(&dir);
    let profile = old.train();
    let by_offset = old.convert(&profile, Format::Fdata);
    for matching in [new.matched(&profile), new.matched_from(&[&by_offset], Some(&old))] {
        let entries = |name| new.entries(&matching, name);
        assert_eq!([entries("edited"), entries("new_name"), entries("promoted.llvm.456")], [1000, 1000, 250]);
        assert_eq!(entries("cloned"), 1250, "no count of a clone is doubled or lost");
        assert_eq!([entries("private.lto_priv.1"), entries("private.lto_priv.0")], [1000, 250]);
        assert_eq!(entries("_ZN5after8tokenizeEl"), 1000);
        assert_eq!([entries("_ZN5after3getEl"), entries("_ZN5other3getEl"), entries("never")], [0; 3]);
        assert_eq!(entries("added"), 1000, "a new function called from hot code is not cold");
        assert_eq!(["rare", "usual", "never"].map(|callee| new.calls(&matching, "edited", callee)), [10, 990, 0]);

        assert_eq!(stages(&matching), ["exact", "canonical", "clone", "call-graph", "base-name"]);
        assert_eq!(matching.report["hottest_unmatched"][0]["name"], "_ZN6before3getEi");
        assert!((0.9..1.0).contains(&matching.share_matched));
    }
    let without_old_binary = new.matched(&by_offset);
    assert!(without_old_binary.report["warnings"][0].to_string().contains("--profiled"));
}

#[test]
fn one_function_is_shared_among_its_new_clones() {
    let dir = Scratch::new();
    let [with_clones, without] = versions(&dir);
    let matching = with_clones.matched(&without.train());
    assert_eq!(["cloned.constprop.0", "cloned.isra.0"].map(|name| with_clones.entries(&matching, name)), [625; 2]);
}

#[test]
fn stripped_binaries_match_by_content() {
    let dir = Scratch::new();
    let [old, new] = versions(&dir);
    let matching = new.stripped().matched(&old.stripped().train());
    assert_eq!(["edited", "new_name", "rare", "never"].map(|name| new.entries(&matching, name)), [1000, 1000, 10, 0]);
    assert_eq!(stages(&matching), ["content", "call-graph"]);
}

#[test]
fn profiles_of_several_builds_and_kinds_add_up() {
    let dir = Scratch::new();
    let [old, new] = versions(&dir);
    let fresh = new.train();
    assert_eq!(new.entries(&new.matched_from(&[&old.train(), &fresh], None), "edited"), 2000);

    let matching = new.matched_from(&[&fresh, &new.file(".samples", "no_lbr\n1 never 0 1\n")], None);
    let executed = |function: &Function| function.blocks.iter().map(|it| it.count * it.instructions).sum::<u64>();
    let all: u64 = matching.functions.iter().map(executed).sum();
    let sampled = executed(new.counts(&matching, "never").unwrap());
    assert!((0.49..0.51).contains(&(sampled as f64 / all as f64)), "{sampled} of {all}");
}

#[test]
fn a_profile_that_matches_nothing_is_an_error() {
    let dir = Scratch::new();
    let binary = Binary::sample(dir.join("a"), GCC, SOURCES);
    for (profile, reason) in [
        ("1 absent 4 1 absent 9 0 7\n", "its hottest function is absent"),
        ("S beef:1000 5\n", "matches nothing"),
        ("", "it holds no counts"),
        ("v1\nf main\nc 0\n", "-fbasic-block-address-map"),
    ] {
        let error = binary.error(profile);
        assert!(error.contains(reason), "{error}");
    }
    assert!(binary.stripped().error("main:1:1\n 1: 1\n").contains("-g"));
}

#[test]
fn propeller_counts_go_to_clang_and_come_back_by_hash() {
    let dir = Scratch::new();
    let compiler = format!("{CLANG} {BLOCK_MAP}");
    let binary = Binary::sample(dir.join("a"), &compiler, SOURCES);
    let profile = binary.train();
    let path = binary.convert(&profile, Format::Propeller);
    binary.assert_same_counts(&binary.matched(&path), &binary.matched(&profile));

    let split =
        Binary::sample(dir.join("b"), &format!("{CLANG} -fbasic-block-sections=list={}", path.display()), SOURCES);
    assert_eq!(command![&split.path].ok(), command![&binary.path].ok());
    assert_eq!(Image::read(&split.path).symbols("main.cold").len(), 1);

    let edited = Binary::edited_sample(dir.join("c"), &compiler);
    let stale = edited.matched(&path);
    assert_eq!((edited.steps(&stale), &stale.report["functions_changed"]), ([1_000_000, 500_000], &json!(1)));
    assert_eq!(edited.calls(&stale, "_Z8run_leftj", &format!("left.cpp:{STEP}")), 1_000_000);

    let listing = fs::read_to_string(&path).unwrap();
    let clusters: Vec<&str> = listing.lines().filter(|line| !line.starts_with(['g', 'h'])).collect();
    let hot = |matching: &Matching| {
        binary.counts(matching, "main").unwrap().blocks.iter().map(|block| block.count > 0).collect::<Vec<_>>()
    };
    let expected = hot(&binary.matched(&profile));
    assert!(expected.contains(&false));
    assert_eq!(hot(&binary.matched(&binary.file(".clusters", clusters.join("\n")))), expected);
}

/// What a perfect sampler of branches would see of the counts, as pre-aggregated records.
fn branch_records(binary: &Binary, matching: &Matching) -> String {
    let mut lines = Vec::new();
    for function in &matching.functions {
        let code = binary.code(function);
        for &(from, to, count) in function.edges.iter().filter(|edge| edge.2 > 0) {
            let (start, last, to) = (code[from][0].ip(), code[from].last().unwrap(), code[to][0].ip());
            lines.push(match last.near_branch_target() == to || last.flow_control() == FlowControl::IndirectBranch {
                true => format!("B {:x} {to:x} {count} 0", last.ip()),
                false => format!("F {start:x} {to:x} {count}"),
            });
        }
        for &(block, offset, callee, count) in &function.calls {
            let (site, callee) = (code[block][0].ip() + offset, matching.functions.get(callee));
            lines.extend(callee.map(|callee| format!("B {site:x} {:x} {count} 0", callee.address)));
        }
    }
    lines.join("\n")
}

/// Likewise one sample for 100 instructions.
fn sample_records(binary: &Binary, matching: &Matching) -> String {
    let blocks = matching.functions.iter().flat_map(|function| binary.code(function).into_iter().zip(&function.blocks));
    let samples = blocks.map(|(code, block)| (code[0].ip(), block.count * block.instructions / 100));
    samples.filter(|&(_, count)| count > 0).map(|(at, count)| format!("S {at:x} {count}\n")).collect()
}

#[test]
fn branch_records_and_samples_become_edge_counts() {
    let dir = Scratch::new();
    let binary = Binary::sample(dir.join("a"), GCC, SOURCES);
    let exact = binary.matched(&binary.train());
    binary.assert_same_counts(&binary.matched(&binary.file(".branches", branch_records(&binary, &exact))), &exact);

    let sampled = binary.matched(&binary.file(".samples", sample_records(&binary, &exact)));
    let name = format!("right.cpp:{STEP}");
    let (found, expected) = (binary.counts(&sampled, &name).unwrap(), binary.counts(&exact, &name).unwrap());
    for edge in 0..expected.edges.len() {
        let share = |function: &Function| function.edges[edge].2 as f64 / function.blocks[0].count as f64;
        assert!((share(found) - share(expected)).abs() < 0.25, "{:?}: {:?}", expected.edges[edge], found.edges);
    }
}

#[test]
fn a_recording_of_the_optimized_binary_feeds_the_next_release() {
    let dir = Scratch::new();
    let [old, new] = versions(&dir);
    optimize(&old.path, &train(&old.path, &[]), &dir.join("optimized"));
    let (optimized, image) = (Binary::open(dir.join("optimized")), Image::read(&dir.join("optimized")));
    let offset = |name| {
        let copy = image.symbols(name).into_iter().find(|copy| image.new_code().contains(&copy.start));
        image.offsets(&copy.unwrap()).start
    };
    let note = image.section(".note.gnu.build-id").unwrap().file_range().unwrap();
    let recording_of = |path: &Path| {
        let samples = [[offset("edited"), 500], [offset("old_name"), 50]];
        native::encode(json!({"recordings": [[path, image.bytes[note.start + 16..note.end], 1, samples, [], []]]}))
    };
    let on_disk = old.file(".on-disk", recording_of(&optimized.path));
    let recording = old.file(".recording", recording_of(Path::new("")));
    assert!(old.error(recording_of(Path::new(""))).contains("matches nothing"));

    for (binary, profile, profiled, renamed) in [
        (&old, &on_disk, None, "old_name"),
        (&old, &recording, Some(&optimized), "old_name"),
        (&new, &on_disk, Some(&old), "new_name"),
        (&new, &recording, Some(&optimized), "new_name"),
    ] {
        let matching = binary.matched_from(&[profile], profiled);
        assert!(binary.entries(&matching, "edited") > binary.entries(&matching, renamed), "{}", matching.report);
        assert!(binary.entries(&matching, renamed) > 0, "{}", matching.report);
    }
}

#[test]
fn hashes_ignore_addresses_and_registers_and_never_change() {
    let dir = Scratch::new();
    let hashes = |padding: usize, [a, b]: [&str; 2]| {
        let code = format!(
            ".skip {padding}\n.globl main\n.type main,@function\nmain: .cfi_startproc\nmov data(%rip),%{a}\n\
             add 8(%{b}),%{a}\ncmp $1000,%{a}\njne 1f\ncall abort\n1: ret\n.cfi_endproc\n.size main,.-main\n\
             .data\n.skip {padding}\ndata: .quad 0\n"
        );
        let (source, path) = (dir.join("code.s"), dir.join(padding.to_string()));
        fs::write(&source, code).unwrap();
        command!["gcc", "-z", "noexecstack", source, "-o", &path].ok();
        let binary = Binary::open(path);
        let main = binary.matched(&binary.file(".samples", "no_lbr\n1 main 0 1\n")).functions.remove(0);
        (main.hash, main.blocks.iter().map(|block| block.hash).collect::<Vec<_>>())
    };
    assert_eq!(hashes(16, ["rax", "rdi"]), hashes(5000, ["r9", "rbp"]));
    // Stored profiles depend on these.
    assert_eq!(
        hashes(32, ["rax", "rdi"]),
        (8443728044263957421, vec![547678454316337331, 10629431389105213308, 3130001964360794112])
    );
}

#[test]
fn nonsense_counts_never_panic_and_leave_the_result_consistent() {
    let dir = Scratch::new();
    let binary = Binary::sample(dir.join("a"), &format!("{CLANG} {BLOCK_MAP}"), SOURCES);
    let edited = Binary::edited_sample(dir.join("b"), &format!("{CLANG} {BLOCK_MAP}"));
    let profile = binary.train();
    let formats = [Format::Fdata, Format::Yaml, Format::Propeller];
    let mut texts = formats.map(|format| fs::read_to_string(binary.convert(&profile, format)).unwrap()).to_vec();
    texts.push(source::BY_LINE.into());
    texts.push(branch_records(&binary, &binary.matched(&profile)));
    let numbers = regex::Regex::new(r"\b[0-9][0-9a-f]*\b").unwrap();
    let mut random = fastrand::Rng::with_seed(5);
    let mut matched = 0;
    for round in 0..500 {
        let clean = &texts[round % texts.len()];
        let odds = numbers.find_iter(clean).count() / 3;
        let damaged = numbers.replace_all(clean, |found: &regex::Captures| match random.usize(..odds) {
            0 => random.choice(["0", "1", "7", "33", "4294967295", "18446744073709551615"]).unwrap().to_owned(),
            _ => found[0].to_owned(),
        });
        let weight = if round % 7 == 0 { u64::MAX } else { 1 };
        let inputs = [binary.file(".damaged", &*damaged), profile.clone()].map(|path| Input { path, weight });
        let profiled = random.bool().then_some(&binary);
        let exported = match edited.export(inputs.to_vec(), profiled, Format::Native) {
            Err(error) if error.contains("cannot read the profile") => continue,
            exported => exported.unwrap(),
        };
        for Function { blocks, edges, .. } in native::graphs(&exported) {
            assert!(blocks.first().is_none_or(|entry| entry.count > 0));
            assert!(edges.iter().all(|&(from, to, count)| blocks[from].count.min(blocks[to].count) >= count));
        }
        edited.export(inputs.to_vec(), profiled, formats[round % 3]).unwrap();
        matched += 1;
    }
    assert!(matched > 200);
}

#[test]
fn a_fresh_profile_has_no_changed_functions() {
    let dir = Scratch::new();
    let binary = Binary::build(dir.join("a"), "exits", "gcc -O2 main.c", false);
    let matching = binary.matched(&binary.train());
    assert_eq!((matching.share_matched, &matching.report["functions_changed"]), (1.0, &json!(0)));
}

/// BOLT lists these in no help text.
#[test]
fn bolts_unlisted_options_are_known_and_take_the_same_words() {
    let dir = Scratch::new();
    relayout!["shims", &*dir].ok();
    let names = fs::read_to_string(testbin("profiles/unlisted-options.txt")).unwrap();
    let check = |name: &&str| {
        let [ours, theirs] =
            [&dir, Path::new(LLVM_BIN)].map(|it| command![it.join("llvm-bolt"), format!("-{name}")].outcome());
        assert!(!ours.stderr.contains("unknown option") && !theirs.stderr.contains("Unknown"), "{ours}{theirs}");
        assert_eq!(ours.stderr.contains("needs a value"), theirs.stderr.contains("requires a value"), "{ours}");
    };
    for_each_in_parallel(&names.lines().collect::<Vec<_>>(), |name| name.to_string(), check);
}

#[test]
fn a_quiet_merge_hides_only_yaml() {
    let dir = Scratch::new();
    relayout!["shims", &*dir].ok();
    let merged = |name| command![dir.join("merge-fdata"), "-q", testbin("profiles/formats").join(name)].ok();
    assert!(merged("branches.fdata").contains("step/1"));
    assert_eq!(merged("blocks.yaml"), "");
}
