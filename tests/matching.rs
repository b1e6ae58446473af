//! Profiles of every format put onto real binaries, of the same build and of others.

#[macro_use]
mod common;

use std::fs;
use std::path::{Path, PathBuf};

use common::*;
use relayout::elf::{Elf, MappedFile};
use relayout::map::AddressMap;
use relayout::matching::{Annotated, Matching, Stage};
use relayout::profile::{self, Format, Profile, Recording, Sample, Span};
use relayout::program::Program;

const SOURCES: [&str; 3] = ["main.cpp", "left.cpp", "right.cpp"];
const RELINKED: [&str; 3] = ["main.cpp", "right.cpp", "left.cpp"];
const GCC: &str = "g++ -O2 -g -Wl,--emit-relocs,--build-id";
const CLANG: &str = "clang++-22 -O2 -g -ffunction-sections -fuse-ld=lld";
const BLOCK_MAP: &str = "-fbasic-block-address-map -mllvm -emit-bb-hash";
const STEP: &str = "_ZL4stepjj";

struct Binary {
    path: PathBuf,
    program: &'static Program<'static>,
}

impl Binary {
    fn open(path: PathBuf) -> Binary {
        let file = Box::leak(Box::new(MappedFile::open(&path).unwrap()));
        let elf = Box::leak(Box::new(Elf::parse(file).unwrap()));
        Binary { path, program: Box::leak(Box::new(Program::load(elf).unwrap())) }
    }

    /// Runs `compiler` in a copy of `testbins/profiles/CASE`, with a statement added to the sample if `is_edited`.
    fn build(folder: PathBuf, case: &str, compiler: &str, is_edited: bool) -> Binary {
        command!["cp", "-r", testbin("profiles").join(case), &folder].ok();
        if is_edited {
            let text = fs::read_to_string(folder.join("left.cpp")).unwrap();
            let edited = text.replace("// Tests put a statement here", "if (rounds == 77) complain(rounds); //");
            assert_ne!(edited, text);
            fs::write(folder.join("left.cpp"), edited).unwrap();
        }
        command!["sh", "-c", format!("{compiler} -o prog")].current_dir(&folder).ok();
        Binary::open(folder.join("prog"))
    }

    fn sample(folder: PathBuf, compiler: &str, sources: [&str; 3]) -> Binary {
        Binary::build(folder, "sample", &format!("{compiler} {}", sources.join(" ")), false)
    }

    fn edited_sample(folder: PathBuf, compiler: &str) -> Binary {
        Binary::build(folder, "sample", &format!("{compiler} {}", SOURCES.join(" ")), true)
    }

    fn stripped(&self) -> Binary {
        let path = with_suffix(&self.path, ".stripped");
        command!["strip", &self.path, "-o", &path].ok();
        Binary::open(path)
    }

    fn train(&self) -> Profile {
        profile::read(&train(&self.path, &[])).unwrap()
    }

    /// The path of BOLT's own counts.
    fn train_with_bolt(&self) -> PathBuf {
        let (counting, fdata) = (with_suffix(&self.path, ".bolt"), with_suffix(&self.path, ".fdata"));
        self.bolt(&["-instrument", "-instrumentation-file", fdata.to_str().unwrap(), "-o", counting.to_str().unwrap()]);
        command![counting].ok();
        fdata
    }

    /// All that BOLT printed.
    fn bolt(&self, arguments: &[&str]) -> String {
        let outcome = command![Path::new(LLVM_BIN).join("llvm-bolt"), &self.path].args(arguments).outcome();
        assert!(outcome.status.success(), "{outcome}");
        outcome.to_string()
    }

    fn matched(&self, profile: &Profile) -> Matching {
        Matching::new(self.program, profile, None).unwrap()
    }

    /// The profile converted to a format by way of this binary, and written to a file.
    fn convert(&self, profile: &Profile, format: Format) -> PathBuf {
        let path = with_suffix(&self.path, &format!(".our-{format}"));
        let converted = self.matched(profile).export(self.program, format).unwrap();
        profile::write(&converted, format, fs::File::create(&path).unwrap()).unwrap();
        path
    }

    /// The function called `NAME` or `FILE:NAME`.
    fn address(&self, name: &str) -> u64 {
        let is_it = |function: &&relayout::program::Function| {
            function.name == name || format!("{}:{}", function.file, function.name) == name
        };
        let found: Vec<_> = self.program.functions.iter().filter(is_it).collect();
        assert_eq!(found.len(), 1, "{name}");
        found[0].address
    }

    fn counts<'a>(&self, matching: &'a Matching, name: &str) -> Option<&'a Annotated> {
        matching.functions.iter().find(|function| function.cfg.blocks[0].address == self.address(name))
    }

    fn entries(&self, matching: &Matching, name: &str) -> u64 {
        self.counts(matching, name).map_or(0, |function| function.entries)
    }

    fn calls(&self, matching: &Matching, caller: &str, callee: &str) -> u64 {
        let calls = self.counts(matching, caller).unwrap().calls.iter();
        calls
            .filter(|call| self.program.function(call.callee).address == self.address(callee))
            .map(|call| call.count)
            .sum()
    }

    /// The entries of the sample's two functions called `step`.
    fn steps(&self, matching: &Matching) -> [u64; 2] {
        ["left.cpp", "right.cpp"].map(|file| self.entries(matching, &format!("{file}:{STEP}")))
    }

    /// Requires the same counts in the sample's hot functions.
    #[track_caller]
    fn assert_same_counts(&self, found: &Matching, expected: &Matching) {
        for name in [&format!("left.cpp:{STEP}"), &format!("right.cpp:{STEP}"), "_Z8run_leftj", "_Z4spinjj", "main"] {
            let counts = |matching| self.counts(matching, name).map(|own| (own.entries, &own.blocks, &own.edges));
            assert!(counts(expected).is_some());
            assert_eq!(counts(found), counts(expected), "{name}");
        }
    }
}

fn read(path: &Path) -> Profile {
    profile::read(path).unwrap()
}

fn text(text: &str) -> Profile {
    profile::parse(text.as_bytes()).unwrap()
}

fn stages(matching: &Matching) -> Vec<Stage> {
    matching.report.stages.iter().map(|share| share.stage).collect()
}

#[test]
fn bolts_counts_equal_ours_once_its_cold_parts_are_repaired() {
    let dir = Scratch::new();
    let binary = Binary::sample(dir.join("a"), GCC, SOURCES);
    let (ours, fdata) = (binary.matched(&binary.train()), binary.train_with_bolt());
    assert!(fs::read_to_string(&fdata).unwrap().contains(".cold/"));
    assert_eq!(binary.steps(&ours), [1_000_000, 500_000]);
    binary.assert_same_counts(&binary.matched(&read(&fdata)), &ours);
    assert_eq!(binary.calls(&binary.matched(&read(&fdata)), "main", "_Z8run_leftj"), 1);

    let yaml = dir.join("yaml");
    for order in ["-profile-use-dfs=0", "-profile-use-dfs=1"] {
        binary.bolt(&["-data", fdata.to_str().unwrap(), "-w", yaml.to_str().unwrap(), order, "-o", "/dev/null"]);
        // BOLT has worked its two wrong returns from each cold part into the edges by now.
        let matching = binary.matched(&read(&yaml));
        assert_eq!(binary.steps(&matching), [1_000_002, 500_002]);
        let edges = |matching: &Matching| binary.counts(matching, "_Z4spinjj").unwrap().edges.clone();
        assert_eq!(edges(&matching), edges(&ours));
    }
    // BOLT's hashes carry the edited function's loop over.
    let edited = Binary::edited_sample(dir.join("b"), GCC);
    let stale = edited.matched(&read(&yaml));
    assert_eq!(stale.report.functions_changed, 1);
    assert_eq!(edited.calls(&stale, "_Z8run_leftj", &format!("left.cpp:{STEP}")), 1_000_000);
}

#[test]
fn bolt_accepts_what_we_export_and_we_read_it_back() {
    let dir = Scratch::new();
    let binary = Binary::sample(dir.join("a"), GCC, SOURCES);
    let profile = binary.train();
    for format in [Format::Native, Format::Fdata, Format::Yaml] {
        let path = binary.convert(&profile, format);
        binary.assert_same_counts(&binary.matched(&read(&path)), &binary.matched(&profile));
        if format != Format::Native {
            let echo = dir.join("echo");
            let log = binary.bolt(&["-data", path.to_str().unwrap(), "-w", echo.to_str().unwrap(), "-o", "/dev/null"]);
            assert!(!log.contains("stale"), "{log}");
            binary.assert_same_counts(&binary.matched(&read(&echo)), &binary.matched(&profile));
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
    let converted = [Format::Fdata, Format::Yaml].map(|format| read(&binary.convert(&profile, format)));
    for profile in converted.iter().chain([&profile, &read(&binary.train_with_bolt())]) {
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
    for profile in [&read(&binary.convert(&profile, Format::Fdata)), &profile] {
        let matching = relinked.matched(profile);
        for (caller, calls) in [("first", 300), ("second", 20)] {
            let callee = relinked.counts(&matching, caller).unwrap().calls[0].callee;
            assert_eq!(matching.functions.iter().find(|twin| twin.cfg.function == callee).unwrap().entries, calls);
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
    let by_offset = read(&old.convert(&profile, Format::Fdata));
    for matching in [new.matched(&profile), Matching::new(new.program, &by_offset, Some(old.program)).unwrap()] {
        let entries = |name| new.entries(&matching, name);
        assert_eq!([entries("edited"), entries("new_name"), entries("promoted.llvm.456")], [1000, 1000, 250]);
        assert_eq!(entries("cloned"), 1250, "no count of a clone is doubled or lost");
        assert_eq!([entries("private.lto_priv.1"), entries("private.lto_priv.0")], [1000, 250]);
        assert_eq!(entries("_ZN5after8tokenizeEl"), 1000);
        assert_eq!([entries("_ZN5after3getEl"), entries("_ZN5other3getEl"), entries("never")], [0; 3]);
        assert_eq!(entries("added"), 1000, "a new function called from hot code is not cold");
        assert_eq!(["rare", "usual", "never"].map(|callee| new.calls(&matching, "edited", callee)), [10, 990, 0]);

        assert_eq!(
            stages(&matching),
            [Stage::Exact, Stage::Canonical, Stage::Clone, Stage::CallGraph, Stage::BaseName]
        );
        assert_eq!(matching.report.hottest_unmatched[0].name, "_ZN6before3getEi");
        assert!((0.9..1.0).contains(&matching.share_matched));
    }
    let without_old_binary = new.matched(&by_offset);
    assert!(without_old_binary.report.warnings[0].contains("--profiled"));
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
    assert_eq!(stages(&matching), [Stage::Content, Stage::CallGraph]);
}

#[test]
fn profiles_of_several_builds_and_kinds_add_up() {
    let dir = Scratch::new();
    let [old, new] = versions(&dir);
    let (mut both, mut mixed) = (old.train(), new.train());
    both.append(mixed.clone());
    both.tidy();
    assert_eq!(new.entries(&new.matched(&both), "edited"), 2000);

    mixed.append(text("no_lbr\n1 never 0 1\n"));
    let matching = new.matched(&mixed);
    let all: u64 = matching.functions.iter().map(Annotated::executed_instructions).sum();
    let sampled = new.counts(&matching, "never").unwrap().executed_instructions();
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
        let error = Matching::new(binary.program, &text(profile), None).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
    let error = Matching::new(binary.stripped().program, &text("main:1:1\n 1: 1\n"), None).unwrap_err();
    assert!(error.to_string().contains("-g"));
}

#[test]
fn propeller_counts_go_to_clang_and_come_back_by_hash() {
    let dir = Scratch::new();
    let compiler = format!("{CLANG} {BLOCK_MAP}");
    let binary = Binary::sample(dir.join("a"), &compiler, SOURCES);
    let profile = binary.train();
    let path = binary.convert(&profile, Format::Propeller);
    binary.assert_same_counts(&binary.matched(&read(&path)), &binary.matched(&profile));

    let split =
        Binary::sample(dir.join("b"), &format!("{CLANG} -fbasic-block-sections=list={}", path.display()), SOURCES);
    assert_eq!(command![&split.path].ok(), command![&binary.path].ok());
    assert_eq!(Image::read(&split.path).symbols("main.cold").len(), 1);

    let edited = Binary::edited_sample(dir.join("c"), &compiler);
    let stale = edited.matched(&read(&path));
    assert_eq!((edited.steps(&stale), stale.report.functions_changed), ([1_000_000, 500_000], 1));
    assert_eq!(edited.calls(&stale, "_Z8run_leftj", &format!("left.cpp:{STEP}")), 1_000_000);

    let listing = fs::read_to_string(&path).unwrap();
    let clusters: Vec<&str> = listing.lines().filter(|line| !line.starts_with(['g', 'h'])).collect();
    let hot = |matching: &Matching| {
        binary.counts(matching, "main").unwrap().blocks.iter().map(|&count| count > 0).collect::<Vec<_>>()
    };
    let expected = hot(&binary.matched(&profile));
    assert!(expected.contains(&false));
    assert_eq!(hot(&binary.matched(&text(&clusters.join("\n")))), expected);
}

/// Two clones of the left `step`, in which case 3, the inlined `mix`, is the hottest by far.
const BY_LINE: &str = "\
_ZL4stepjj.constprop.0:3000:600
 1: 600
 5: 600
 6: 60
 9: _ZL3mixj:1620
  1: 540
  2: 540
  3: 540
_ZL4stepjj.isra.0:2000:400
 1: 400
 5: 400
 6: 40
 9: _ZL3mixj:1080
  1: 360
  2: 360
  3: 360
";

#[test]
fn source_lines_of_clones_are_merged_and_follow_inline_stacks() {
    let dir = Scratch::new();
    for (folder, compiler) in [("a", GCC), ("b", CLANG), ("c", "g++ -O2 -gdwarf-4 -gz")] {
        let binary = Binary::sample(dir.join(folder), compiler, RELINKED);
        let matching = binary.matched(&text(BY_LINE));
        assert_eq!(binary.steps(&matching), [1000, 0], "{compiler}");
        let step = binary.counts(&matching, &format!("left.cpp:{STEP}")).unwrap();
        let is_mix = |block: &relayout::program::Block| {
            let code = binary.program.bytes(block.address..block.end());
            code.windows(4).any(|bytes| bytes == 0x2c1b3c6du32.to_le_bytes())
        };
        assert_eq!(step.blocks[step.cfg.blocks.iter().position(is_mix).unwrap()], 900, "{compiler}");
    }
}

/// What a perfect sampler would see of the counts: as branches and runs, or as one sample for 100 instructions.
fn recording_of(matching: &Matching, has_branches: bool) -> Recording {
    let mut recording = Recording::default();
    for function in &matching.functions {
        let cfg = &function.cfg;
        if !has_branches {
            let sample = |(block, count): (&relayout::program::Block, &u64)| Sample {
                at: block.address,
                count: count * u64::from(block.instructions) / 100,
            };
            recording
                .samples
                .extend(cfg.blocks.iter().zip(&function.blocks).map(sample).filter(|sample| sample.count > 0));
            continue;
        }
        for edge in &function.edges {
            let (from, to) = (cfg.block(edge.from), cfg.block(edge.to).address);
            match cfg.terminator(edge.from).filter(|_| edge.to != from.next) {
                Some(jump) => recording.branches.push(Span { from: jump.address, to, count: edge.count }),
                None => recording.runs.push(Span { from: from.address, to, count: edge.count }),
            }
        }
        let entry = |callee| {
            matching
                .functions
                .iter()
                .find(|other| other.cfg.function == callee)
                .map(|other| other.cfg.blocks[0].address)
        };
        let calls = function
            .calls
            .iter()
            .filter_map(|call| Some(Span { from: call.site, to: entry(call.callee)?, count: call.count }));
        recording.branches.extend(calls);
    }
    recording
}

fn only(recording: Recording) -> Profile {
    Profile { recordings: vec![recording], ..Profile::default() }
}

#[test]
fn branch_records_and_samples_become_edge_counts() {
    let dir = Scratch::new();
    let binary = Binary::sample(dir.join("a"), GCC, SOURCES);
    let exact = binary.matched(&binary.train());
    binary.assert_same_counts(&binary.matched(&only(recording_of(&exact, true))), &exact);

    let sampled = binary.matched(&only(recording_of(&exact, false)));
    let name = format!("right.cpp:{STEP}");
    let (found, expected) = (binary.counts(&sampled, &name).unwrap(), binary.counts(&exact, &name).unwrap());
    for edge in &expected.edges {
        let share = |function: &Annotated| function.edge(edge.from, edge.to) as f64 / function.blocks[0] as f64;
        assert!((share(found) - share(expected)).abs() < 0.25, "{edge:?}: {:?}", found.edges);
    }
}

#[test]
fn a_recording_of_the_optimized_binary_feeds_the_next_release() {
    let dir = Scratch::new();
    let [old, new] = versions(&dir);
    optimize(&old.path, &train(&old.path, &[]), &dir.join("optimized"));
    let optimized = Binary::open(dir.join("optimized"));
    let (elf, map) = (optimized.program.elf, AddressMap::read(optimized.program.elf).unwrap().unwrap());
    let sample = |name, count| {
        let part = map.parts.iter().find(|part| part.is_entry && part.function == old.address(name)).unwrap();
        Sample { at: elf.file_offset(part.code.start).unwrap(), count }
    };
    let samples = vec![sample("edited", 500), sample("old_name", 50)];
    let recording =
        Recording { build_id: elf.build_id().unwrap().into(), file_offsets: true, samples, ..Recording::default() };
    let on_disk = only(Recording { path: optimized.path.to_str().unwrap().into(), ..recording.clone() });
    let recording = only(recording);
    assert!(Matching::new(old.program, &recording, None).is_err());

    for (binary, profile, profiled, renamed) in [
        (&old, &on_disk, None, "old_name"),
        (&old, &recording, Some(optimized.program), "old_name"),
        (&new, &on_disk, Some(old.program), "new_name"),
        (&new, &recording, Some(optimized.program), "new_name"),
    ] {
        let matching = Matching::new(binary.program, profile, profiled).unwrap();
        assert!(binary.entries(&matching, "edited") > binary.entries(&matching, renamed), "{:?}", matching.report);
        assert!(binary.entries(&matching, renamed) > 0, "{:?}", matching.report);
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
        let cfg = binary.program.cfg(binary.program.function_at(binary.address("main")).unwrap()).unwrap();
        (cfg.hash, cfg.blocks.iter().map(|block| block.hash.bits()).collect::<Vec<_>>())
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
    texts.push(BY_LINE.into());
    let records = recording_of(&binary.matched(&profile), true);
    let lines = |kind, spans: &[Span], rest| {
        spans
            .iter()
            .map(|span| format!("{kind} {:x} {:x} {}{rest}\n", span.from, span.to, span.count))
            .collect::<String>()
    };
    texts.push(lines("B", &records.branches, " 0") + &lines("F", &records.runs, ""));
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
        let Ok(mut damaged) = profile::parse(damaged.as_bytes()) else { continue };
        damaged.append(profile.clone());
        damaged.multiply(if round % 7 == 0 { u64::MAX } else { 1 });
        let profiled = random.bool().then_some(binary.program);
        let matching = Matching::new(edited.program, &damaged, profiled).unwrap();
        for function in &matching.functions {
            assert!(function.blocks[0] > 0 && function.edges.is_sorted_by(|a, b| (a.from, a.to) < (b.from, b.to)));
            assert!(
                function.edges.iter().all(|edge| function.blocks[edge.from as usize]
                    .min(function.blocks[edge.to as usize])
                    >= edge.count)
            );
        }
        matching.export(edited.program, formats[round % 3]).unwrap();
        matched += 1;
    }
    assert!(matched > 200);
}
