//! Reading, writing and merging profiles, with no binary at hand.

#[macro_use]
mod common;
mod native;

use std::fs;

use common::*;
use relayout::{Format, Input, Merge, Monitor};
use serde_json::{Value, json};

const OUTSIDE: u64 = u64::MAX;

const TEXT_FILES: [&str; 7] = [
    "branches.fdata",
    "samples.fdata",
    "blocks.yaml",
    "records.preagg",
    "clusters-v0.propeller",
    "clusters-v1.propeller",
    "lines.txt",
];

fn fixture(name: &str) -> Vec<u8> {
    fs::read(testbin("profiles/formats").join(name)).unwrap()
}

fn merge(inputs: Vec<Input>, format: Format) -> Result<Vec<u8>, String> {
    let dir = Scratch::new();
    let mut job = Merge::new(inputs, dir.join("sum"));
    job.format = format;
    job.run(&Monitor::default()).map(|()| fs::read(dir.join("sum")).unwrap()).map_err(|error| format!("{error:#}"))
}

/// Sums the contents of some files, each with its weight.
fn try_sum(inputs: &[(&[u8], u64)], format: Format) -> Result<Vec<u8>, String> {
    let dir = Scratch::new();
    let input = |(index, &(bytes, weight)): (usize, &(&[u8], u64))| {
        let path = dir.join(index.to_string());
        fs::write(&path, bytes).unwrap();
        Input { path, weight }
    };
    merge(inputs.iter().enumerate().map(input).collect(), format)
}

fn sum(inputs: &[(&[u8], u64)]) -> Vec<u8> {
    try_sum(inputs, Format::Native).unwrap()
}

fn text(inputs: &[(&[u8], u64)], format: Format) -> String {
    String::from_utf8(try_sum(inputs, format).unwrap()).unwrap()
}

fn rewritten(name: &str, format: Format) -> String {
    text(&[(&fixture(name), 1)], format)
}

/// All that relayout reads from a file, as the native format holds it.
fn parse(bytes: &[u8]) -> Value {
    native::decode(&sum(&[(bytes, 1)]))
}

fn error(bytes: &[u8]) -> String {
    try_sum(&[(bytes, 1)], Format::Native).unwrap_err()
}

/// Two functions, of which `run` calls `step`, the first of the list from `first` on.
fn functions(build: u64, count: u64, first: u64) -> [Value; 2] {
    let hash = |offset: u64| (0xd000 + offset) << 48 | 7 << 32 | 9 << 16 | build;
    let blocks = json!([[0, 3, hash(0), count], [2 * 9, 3, hash(9), 0], [2 * 291, 3, hash(300), count]]);
    let edges = json!([[0, 2, 0], [0, 4, count]]);
    [("step", "left.c", 0x1000, json!([])), ("run", "", 0x2000, json!([[2, 4, first, count]]))].map(
        |(name, file, address, calls)| {
            json!([name, file, address * build, address, build, 0, count, blocks, edges, calls])
        },
    )
}

fn graphs(build: u64, count: u64) -> Vec<u8> {
    native::encode(json!({"graphs": functions(build, count, 0), "inputs": [1, 1, 0, 0]}))
}

/// One input of every kind.
fn all_inputs() -> Vec<Vec<u8>> {
    TEXT_FILES.map(fixture).into_iter().chain([graphs(1, 5), gcov(2), perf::recording(false)]).collect()
}

#[test]
fn fdata_lines_add_up_and_names_are_unescaped() {
    let profile = parse(&fixture("branches.fdata"));
    assert_eq!(profile["inputs"], json!([1, 1, 0, 0]), "the counts are exact");
    assert_eq!(profile["fdata"][0][3][1][0], "a b\\c/1");
    let expected = "0 [unknown] 0 1 run 0 0 1\n1 a\\ b\\\\c/1 8 1 run 0 0 7\n1 run 1d 1 step/1 0 0 1024\n\
                    1 step/1 4 1 step/1 6 0 600\n1 step/1 4 1 step/1 21 0 400\n4 run 8 3 [unknown] 7f00 5\n";
    assert_eq!(rewritten("branches.fdata", Format::Fdata), expected);
    let samples = "no_lbr cpu-clock:u:\n1 run 1c 5\n1 step/left.c/1 15 6\n";
    assert_eq!(rewritten("samples.fdata", Format::Fdata), samples);
    let other_order = parse(b"no_lbr\nboltedcollection\n1 f 0 1\n");
    assert_eq!(other_order["fdata"], json!([[2, 1, [], [["f", [], [[0, 1]], []]]]]));
}

#[test]
fn yaml_keeps_blocks_edges_and_callees() {
    let blocks = json!([[0, 8, 0xAE00A1499F070000u64, 4, 0], [2, 1, 0x6716F5F3AF003Bu64, 0, 0]]);
    let (edges, calls) = ([[0, 1, 1, 0], [0, 2, 3, 0]], [[0, 8, 0, 0, 4, 0], [0, 0x1b, u32::MAX, 1, 1, 0]]);
    let caller = json!(["it's/1", 0x1E65C75134F5EA9Cu64, 3, 4, 1, blocks, edges, calls]);
    let callee = json!(["callee", 1, 1, 4, 0, [], [], []]);
    assert_eq!(parse(&fixture("blocks.yaml"))["yaml"], json!([[0, 0, 1, [], [callee, caller]]]));
}

#[test]
fn yaml_survives_a_general_parser_and_its_style() {
    let documents = yaml_rust2::YamlLoader::load_from_str(&rewritten("blocks.yaml", Format::Yaml)).unwrap();
    assert_eq!(documents[0]["functions"][1]["blocks"][0]["succ"][1]["cnt"].as_i64(), Some(3));
    let mut restyled = String::new();
    yaml_rust2::YamlEmitter::new(&mut restyled).dump(&documents[0]).unwrap();
    assert_eq!(parse(restyled.as_bytes()), parse(&fixture("blocks.yaml")));

    let unindented = b"functions:\n- blocks:\n  - succ:\n    - {bid: 1, cnt: 2}\n    bid: 5\n  name: f\nheader: {}\n";
    assert_eq!(parse(unindented)["yaml"][0][4], json!([["f", 0, 0, 0, 0, [[5, 0, 0, 0, 0]], [[5, 1, 2, 0]], []]]));
}

#[test]
fn preaggregated_records_stay_with_their_binary() {
    let branches = [[0x1010, 0x1040, 9], [0x1020, OUTSIDE, 4], [0x1050, 0x1000, 3], [OUTSIDE, 0x1000, 1]];
    let runs = [[0x1000, 0x1010, 3], [0x1015, 0x1020, 2], [0x1040, 0x1050, 8]];
    let program = json!(["", [], 0, [[0x1044, 6]], branches, runs]);
    let library = json!(["", [0xbe, 0xef], 0, [], [[OUTSIDE, 0x500, 4]], []]);
    assert_eq!(parse(&fixture("records.preagg"))["recordings"], json!([program, library]));
}

#[test]
fn preaggregated_traces_may_lack_a_range_or_touch_the_kernel() {
    for end in ["-1", "ffffffffffffffff", "0xFFFFFFFFFFFFFFFF"] {
        let records = format!("T 10 20 {end} 5\nT ffffffff81000000 24 30 2\nB 28 ffffffff81000000 2 0\n");
        assert_eq!(
            parse(records.as_bytes())["recordings"],
            json!([["", [], 0, [], [[0x10, 0x20, 5]], [[0x24, 0x30, 2]]]])
        );
    }
}

#[test]
fn branches_without_mispredictions_are_exact_only_if_they_add_up() {
    for (left, inputs) in [(900, [1, 1, 0, 0]), (893, [0, 0, 1, 1])] {
        let fdata = format!("1 f 4 1 f 10 0 900\n1 f 18 1 f 20 0 {}\n1 f 18 1 f 1a 0 100\n", left - 100);
        let yaml = format!(
            "header: {{}}\nfunctions:\n- name: f\n  blocks:\n  - {{bid: 0, succ: [{{bid: 1, cnt: 900}}]}}\n  \
             - {{bid: 1, succ: [{{bid: 2, cnt: {left}}}]}}\n"
        );
        assert_eq!(parse(fdata.as_bytes())["inputs"], json!(inputs));
        assert_eq!(parse(yaml.as_bytes())["inputs"], json!(inputs));
    }
}

#[test]
fn propeller_is_written_as_clang_wants_it() {
    let expected = "v1\nf run\nc 0\nm left.c\nf step alias\np 0 2\nc 0 2.1 1\nc 2\nt 1,0\n\
                    g 0:9,1:1,2:8 1:1 2:8\nh 0:9cbd18e3de400000 1:c403c48d95ab0046\n";
    assert_eq!(rewritten("clusters-v1.propeller", Format::Propeller), expected);
    let upgraded = "v1\nf run\nc 0\nm left.c\nf step alias\nc 0 1\nc 2\n";
    assert_eq!(rewritten("clusters-v0.propeller", Format::Propeller), upgraded);
    let votes = [b"v1\nf f\nc 0 1 2\n", b"v1\nf f\nc 0 2 1\n", b"v1\nf f\nc 0 1 2\n"].map(|text| (&text[..], 1));
    assert_eq!(text(&votes, Format::Propeller), "v1\nf f\nc 0 1 2\n");
}

#[test]
fn llvm_samples_nest_by_indentation() {
    let mix = json!([6, [[1, 0, 4]], [], [[2, 0, "inner", [2, [[0, 0, 2]], [], []]]]]);
    let targets = json!([[6, 0, "foo", 30], [6, 0, "operator new", 10]]);
    let body = json!([130, [[5, 1, 25], [6, 0, 40], [65524, 0, 1]], targets, [[9, 0, "mix", mix]]]);
    assert_eq!(parse(&fixture("lines.txt"))["source"], json!([["ns::step", "", 4, body]]));
}

/// `step` has 3 entries, 20 samples that call `mix`, and 6 in an inlined `mix`.
fn gcov(version: u32) -> Vec<u8> {
    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>();
    let string = |text: &str| match version {
        2 | 3 => [&words(&[text.len() as u32 + 1]), text.as_bytes(), b"\0"].concat(),
        _ => [&words(&[text.len() as u32 / 4 + 1]), text.as_bytes(), &[0; 4][text.len() % 4..]].concat(),
    };
    let in_version_3 = |bytes: Vec<u8>| if version == 3 { bytes } else { Vec::new() };
    let name = |text| [string(text), in_version_3(words(&[0]))].concat();
    [
        words(&[0x67636461, version, 0]),
        in_version_3([words(&[0xa8000000]), vec![0; 40], words(&[1, 0]), vec![0; 20]].concat()),
        words(&[0xaa000000, 0]),
        in_version_3([words(&[1]), string("left.c")].concat()),
        [words(&[3]), name(""), name("step"), name("mix")].concat(),
        words(&[0xac000000, 0, 1, 3, 0]),
        in_version_3(vec![0; 8]),
        words(&[1, 1, 1, 5 << 16 | 2, 1, 20, 0, 7, 2, 0, 19, 0]),
        words(&[9 << 16, 2, 1, 0, 1 << 16, 0, 6, 0]),
    ]
    .concat()
}

#[test]
fn every_gcov_version_reads_the_same() {
    let mut renumbered = gcov(1);
    renumbered[4] = 2;
    for (bytes, file) in [(gcov(1), ""), (gcov(0x3430372a), ""), (gcov(2), ""), (gcov(3), "left.c"), (renumbered, "")] {
        let mut expected = parse(b"step:26:3\n 5.2: 20 mix:19\n 9: mix:6\n  1: 6\n");
        expected["source"][0][1] = file.into();
        assert_eq!(parse(&bytes), expected);
    }
}

mod perf {
    use crate::native::perf::*;

    /// Process 1 forks 2, which executes another program; 3 runs the first one elsewhere. Records are out of order.
    pub fn recording(is_piped: bool) -> Vec<u8> {
        let data = [
            sample(9, 2, 0x50010, &[]),
            sample(4, 2, 0x50020, &[]),
            map(1, 1, [0x50000, 0x2000], "/prog"),
            record(7, 0, &words(&[2 | 1 << 32, 2 | 1 << 32, 2, 2, 2])),
            record(3, 1 << 13, &words(&[2, 0, 2, 5])),
            sample(6, 2, 0x50030, &[]),
            map(7, 2, [0x50000, 0x2000], "/other"),
            map(1, 3, [0x90000, 0x2000], "/prog"),
            map(2, 3, [0x90000, 0x2000], "//anon"),
            sample(8, 3, 0x90020, &[]),
            sample(8, 3, 0x90000, &[[0x90048, 0x777, 0], [0x90008, 0x90040, 0], [0x777, 0x90000, 0]]),
        ]
        .concat();
        let event = event(0);
        if is_piped {
            let compressed = zstd::bulk::compress(&data, 1).unwrap();
            let (first, second) = compressed.split_at(20);
            return piped(&event, &[record(81, 0, first), record(81, 0, second)].concat());
        }
        let size = data.len() as u64;
        let header = words(&[104, 96, 104, 96, 200, size, 0, 0, 1 << 2, 0, 0, 0]);
        let build_id = record(0, 1 << 15, &[&[0; 4][..], &[0xab; 20], &[2, 0, 0, 0], b"/prog\0\0\0"].concat());
        let features = words(&[200 + size + 16, build_id.len() as u64]);
        [&b"PERFILE2"[..], &header, &event, &[0; 16], &data, &features, &build_id].concat()
    }
}

#[test]
fn perf_samples_follow_each_process_through_fork_and_exec() {
    for is_piped in [false, true] {
        let build_id = if is_piped { &[][..] } else { &[0xab; 2] };
        let branches = [[0x2008, 0x2040, 1], [0x2048, OUTSIDE, 1], [OUTSIDE, 0x2000, 1]];
        let program =
            json!(["/prog", build_id, 1, [[0x2020, 2]], branches, [[0x2000, 0x2008, 1], [0x2040, 0x2048, 1]]]);
        let other = json!(["/other", [], 1, [[0x2010, 1]], [], []]);
        assert_eq!(parse(&perf::recording(is_piped))["recordings"], json!([other, program]));
    }
}

#[test]
fn text_reads_the_same_however_it_was_saved() {
    for name in TEXT_FILES {
        let clean = String::from_utf8(fixture(name)).unwrap();
        let variants = [
            clean.replace('\n', "\r\n"),
            format!("\u{feff}{clean}"),
            format!("\n{}", clean.replace('\n', "\n  \n\n")),
            clean.replace('\n', " \n"),
            clean.trim_end().into(),
        ];
        for variant in variants {
            assert_eq!(parse(variant.as_bytes()), parse(clean.as_bytes()), "{variant:?}");
        }
    }
}

#[test]
fn a_bad_line_is_named() {
    for (bytes, message) in [
        (&b"1 f 0 1 g 0 0 1\n\n1 f 0 1 g zz 0 1\n"[..], "line 3: \"zz\" is not a hex number"),
        (b"1 f 0 1 g 0 0 99999999999999999999\n", "line 1: \"99999999999999999999\" is not a decimal number"),
        (b"1 f 10 4\n", "no_lbr"),
        (b"B 10 20 1 0\nB 10 20\n", "line 2:"),
        (b"v1\nf f\nc 0 1\nc 1\n", "line 4: block 1 is in the clusters twice"),
        (b"no_lbr\r1 f 10 4\r", "LF or CRLF"),
        (b"v2\n", "line 1: Propeller version 2"),
        (b"f main\nc 0\n", "starts with v1"),
        (b"f:1:1\n   1: 2\n", "line 2: the line is indented too far"),
        (b"f:1:1\n 1: 2\n !CFGChecksum: 5\n", "line 3: this profile counts pseudo-probes"),
        (b"---\nheader: {}\nfunctions:\n  - name: f\n    exec: many\n    fid: 1\n", "line 5: \"many\""),
        (b"---\nheader: {}\nfunctions:\n  - name: f\n     exec: 1\n", "line 5: unexpected text"),
        (b"---\nname: x\n", "not a BOLT profile"),
        (b"hello\n", "line 1: \"hello\" does not start any known kind of profile"),
        (&perf::recording(false)[..150], "the data is cut short"),
        (&gcov(2)[..60], "the data is cut short"),
    ] {
        assert!(error(bytes).contains(message), "{}", error(bytes));
    }
    let dir = Scratch::new();
    fs::write(dir.join("bad.fdata"), "1 f 0 1 g 0 0 1\n7\n").unwrap();
    let message = merge(vec![Input::new(&*dir)], Format::Native).unwrap_err();
    assert!(message.contains("bad.fdata: line 2"), "{message}");
}

#[test]
fn damaged_files_never_panic() {
    let mut random = fastrand::Rng::with_seed(4);
    let (fdata, propeller) = ([Format::Fdata; 2], [Format::Propeller; 2]);
    let formats = fdata.into_iter().chain([Format::Yaml, Format::Native]).chain(propeller).chain([Format::Native; 4]);
    for (input, format) in all_inputs().into_iter().zip(formats) {
        for _ in 0..1000 {
            let mut bytes = input.clone();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..bytes.len());
                match random.u8(..4) {
                    0 => bytes.truncate(at + 1),
                    1 => bytes[at] = random.u8(..),
                    2 => bytes[at] = 0xff,
                    _ => bytes.insert(at, random.choice(*b" \n:,[]{}-'\"\\#0").unwrap()),
                }
            }
            let _ = try_sum(&[(&bytes, 1)], format);
        }
    }
}

fn everything() -> Vec<u8> {
    sum(&all_inputs().iter().map(|bytes| (&bytes[..], 1)).collect::<Vec<_>>())
}

#[test]
fn the_native_format_holds_everything_and_notices_damage() {
    let bytes = everything();
    assert!(sum(&[(&bytes, 1)]) == bytes);
    for at in 12..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[at] ^= 1;
        assert!(error(&damaged).contains("checksum"));
    }
    assert!(try_sum(&[(&bytes, 1)], Format::Fdata).unwrap_err().contains("--binary"));
    let mut newer = bytes;
    newer[8] = 9;
    assert!(error(&newer).contains("needs a newer relayout"));
    assert!(error(&native::encode(json!({"graphs": functions(1, 1, 2)}))).contains("malformed"));
}

#[test]
fn the_first_releases_native_profile_opens_whole() {
    let stored = fixture("version-1.profile");
    assert_eq!(parse(&stored), native::decode(&stored));
    assert_eq!(parse(&stored), native::decode(&everything()));
}

/// It is of two runs of a program that calls `step` 300 times.
#[test]
fn the_first_releases_counter_file_opens_whole() {
    let stored = zstd::decode_all(&fixture("version-1.counters.zst")[..]).unwrap();
    // Its guests shared one file, at the very path of the guest record.
    let dir = Scratch::new();
    fs::write(dir.join("guest"), &stored).unwrap();
    let path = dir.join("guest").into_os_string().into_encoded_bytes();
    let header = [xxhash_rust::xxh3::xxh3_64(&path) & !3, 32 + path.len() as u64, path.len() as u64];
    let host = [b"RLYCNTR\x01", header.map(u64::to_le_bytes).as_flattened(), &path].concat();
    for file in [stored, host] {
        let [main, step] = &native::graphs(&sum(&[(&file, 1)]))[..] else { panic!("two functions ran") };
        assert_eq!((&*main.name, main.entries, &*step.name, step.entries), ("main", 2, "step", 600));
        assert_eq!(main.edges, [(0, 1, 2), (1, 1, 598), (1, 2, 2)]);
        assert_eq!(main.calls, [(1, 5, 1, 600)]);
        assert_eq!(step.blocks.iter().map(|block| block.count).collect::<Vec<_>>(), [600, 400, 200]);
        assert_eq!(step.edges, [(0, 1, 400), (0, 2, 200)]);
    }
}

#[test]
fn merging_is_blind_to_order_and_grouping() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut pool = all_inputs();
    pool.extend([graphs(1, u64::MAX / 2), graphs(2, 3)]);
    pool.extend([b"1 run 1d 1 other 0 2 9\n".to_vec(), b"1 run 1d 1 other 0 0 9\n".to_vec(), Vec::new()]);
    for _ in 0..30 {
        let mut pick = || (&pool[random.usize(..pool.len())][..], random.u64(1..4));
        let mut inputs: Vec<_> = std::iter::repeat_with(&mut pick).take(20).collect();
        let at_once = sum(&inputs);
        random.shuffle(&mut inputs);
        let shards: Vec<_> = inputs.chunks(random.usize(1..9)).map(sum).collect();
        assert!(at_once == sum(&shards.iter().map(|bytes| (&bytes[..], 1)).collect::<Vec<_>>()));
    }
}

#[test]
fn a_weight_is_a_number_of_repeats_and_sums_saturate() {
    let counts = |inputs: &[(&[u8], u64)]| {
        let mut parts = native::decode(&sum(inputs));
        parts["inputs"].take();
        parts
    };
    for input in all_inputs() {
        assert_eq!(counts(&[(&input, 3)]), counts(&[(&input[..], 1); 3]));
        assert_ne!(counts(&[(&input, 3)]), counts(&[(&input, 1)]));
    }
    let big = graphs(1, u64::MAX - 1);
    assert_eq!(counts(&[(&big, 1), (&big, 1)])["graphs"], json!(functions(1, u64::MAX, 0)));
    let line = "1 f 0 1 g 0 0 9223372036854775807\n";
    assert_eq!(text(&[(line.as_bytes(), 5)], Format::Fdata), line);
}

#[test]
fn builds_are_kept_apart() {
    let profile = native::decode(&sum(&[(&graphs(1, 5), 1), (&graphs(2, 9), 1), (&graphs(1, 2), 1)]));
    assert_eq!(profile["graphs"], json!([functions(1, 7, 0), functions(2, 9, 2)].concat()));
}

#[test]
fn exact_counts_do_not_drown_samples() {
    let (exact, sampled) = (b"1 f 0 1 f 8 0 1000000\n", b"1 g 0 1 g 8 1 10\n");
    let equal = "1 f 0 1 f 8 0 1000000\n1 g 0 1 g 8 100000 1000000\n";
    assert_eq!(text(&[(exact, 1), (sampled, 1)], Format::Fdata), equal);
    let weighted = "1 f 0 1 f 8 0 1000000\n1 g 0 1 g 8 300000 3000000\n";
    assert_eq!(text(&[(exact, 1), (sampled, 3)], Format::Fdata), weighted);
}

#[test]
fn folders_are_walked() {
    let dir = Scratch::new();
    fs::write(dir.folder("a/b").join("one"), "1 f 0 1 g 0 0 1\n").unwrap();
    fs::write(dir.join("a/two"), "1 f 0 1 g 0 0 2\n").unwrap();
    fs::write(dir.join("a/cut-off"), "").unwrap();
    fs::write(dir.join("a/.gitignore"), "*\n").unwrap();
    assert_eq!(merge(vec![Input { path: dir.join("a"), weight: 2 }], Format::Fdata).unwrap(), b"1 f 0 1 g 0 0 6\n");
    assert!(merge(vec![Input::new(dir.folder("empty"))], Format::Native).unwrap_err().contains("holds no files"));
}
