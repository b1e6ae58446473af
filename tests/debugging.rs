//! Debuggers, symbolizers and profilers see in an optimized program what they saw in the original.

#[macro_use]
mod common;

use std::fs;
use std::path::{Path, PathBuf};

use common::*;
use regex::Regex;

const GCC: Toolchain = Toolchain::DEFAULT;
const CLANG: Toolchain = Toolchain { compiler: Compiler::Clang, linker: Linker::Lld, ..GCC };
const GOLD: Toolchain = Toolchain { linker: Linker::Gold, pie: false, ..GCC };

fn llvm(tool: &str) -> PathBuf {
    Path::new(LLVM_BIN).join(tool)
}

struct Pair {
    original: PathBuf,
    optimized: PathBuf,
    /// What the tool said while it optimized.
    messages: String,
    is_split: bool,
    dir: Scratch,
}

impl Pair {
    fn new(case: &str, toolchain: Toolchain, flags: &str) -> Pair {
        Pair::prepared(case, toolchain, flags, |_| {})
    }

    /// `prepare` gets the original before it is trained.
    fn prepared(case: &str, toolchain: Toolchain, flags: &str, prepare: impl Fn(&Path)) -> Pair {
        let case = Case::named(case).with_flags(flags);
        Pair::built(
            |program| prepare(&case.build(toolchain, program.parent().unwrap())),
            flags.contains("-gsplit-dwarf"),
        )
    }

    /// `build` makes the original at the path that it gets.
    fn built(build: impl Fn(&Path), is_split: bool) -> Pair {
        let dir = Scratch::new();
        let original = dir.folder("original").join("prog");
        build(&original);
        let optimized = dir.folder("optimized").join("prog");
        let outcome = relayout!["optimize", original, "-o", optimized, "-p", train(&original, &[])].outcome();
        assert!(outcome.status.success(), "{outcome}");
        assert_new_code_runs(&optimized, |copy| command![copy]);
        Pair { original, optimized, messages: outcome.stderr, is_split, dir }
    }

    /// Requires that a session prints the same for both programs, and returns that.
    #[track_caller]
    fn same_session(&self, script: &str) -> String {
        let [before, after] = [&self.original, &self.optimized].map(|program| session(program, script));
        // gdb 13 misreads some lists of split units, and then knows less about the original than about the copy.
        let is_unknown = |line: &str| self.is_split && line.ends_with("<optimized out>");
        // A callee that is inlined from another unit has no values if that is split, or beside type units.
        let is_isolated = self.is_split || Image::read(&self.original).section(".debug_types").is_some();
        let is_foreign = |line: &str| is_isolated && line.ends_with("<optimized out>") && script.contains("other.c");
        let differs = |&(old, new): &(&str, &str)| old != new && !is_unknown(old) && !is_foreign(new);
        let difference = before.lines().zip(after.lines()).find(differs);
        let is_same = before.lines().count() == after.lines().count() && difference.is_none();
        assert!(is_same, "{difference:?} in\n{script}\nwhich printed\n{before}\nand now prints\n{after}");
        after
    }
}

/// The line of a test program that ends in this comment, as `file:line`.
fn marked(file: &str, word: &str) -> String {
    let text = fs::read_to_string(testbin("debug").join(file)).unwrap();
    let line = text.lines().position(|line| line.ends_with(&format!("// {word}"))).unwrap();
    format!("{}:{}", Path::new(file).file_name().unwrap().display(), line + 1)
}

/// Runs gdb, and keeps the frames, the values and the program's end, without addresses.
fn session(program: &Path, script: &str) -> String {
    let path = with_suffix(program, ".gdb");
    fs::write(&path, format!("set print frame-arguments none\nset print address off\n{script}")).unwrap();
    let outcome = command!["gdb", "-nx", "-batch", "-iex", "set debuginfod enabled off", "-x", path, program].outcome();
    assert!(outcome.status.success(), "{script}\n{outcome}");
    let kept = Regex::new(r"(?m)^(#\d+ |\$\d+ = ).*|exited normally").unwrap();
    // gdb ends a backtrace at `main` only in the copy that has the symbol.
    let is_start_up = |line: &&str| line.contains("__libc_start") || line.contains(" _start ");
    let lines = kept.find_iter(&outcome.stdout).map(|found| found.as_str());
    // How much of a path gdb shows depends on the unit that names it.
    let folders = Regex::new(r" at \S*/").unwrap();
    lines.filter(|line| !is_start_up(line)).map(|line| format!("{}\n", folders.replace(line, " at "))).collect()
}

/// A session that shows the backtrace and some values at each stop.
fn at_each_stop(place: &str, values: &[&str]) -> String {
    let prints: String = values.iter().map(|value| format!("print {value}\n")).collect();
    format!("break {place}\ncommands\nbt\n{prints}continue\nend\nrun rare\n")
}

fn stops(session: &str) -> usize {
    assert!(session.ends_with("exited normally\n"), "{session}");
    session.lines().filter(|line| line.starts_with("#0 ")).count()
}

/// Breakpoints are hit once in whichever copy runs, and show the same frames and values.
fn check_breakpoints(pair: &Pair) {
    let line = |word| marked("steps/main.c", word);
    for (place, values, count) in [
        ("mix".into(), &["first", "is_rare", "factor"][..], 7),
        (line("LATE"), &["local", "first"], 7),
        (line("RARE"), &["local"], 1),
        (line("TWICE"), &[], 7),
        ("twice".into(), &[], 7),
        ("leaf".into(), &["bias", "*pair"], 3),
        (line("LEAF"), &["bias"], 3),
        (marked("steps/other.c", "BOX"), &["factor"], 34),
    ] {
        assert_eq!(stops(&pair.same_session(&at_each_stop(&place, values))), count, "at {place}");
    }
    // Where a line starts with a call that was inlined, gdb shows the callee's frame on top.
    let shown = session(&pair.optimized, &at_each_stop(&line("CALL"), &[]));
    assert_eq!((stops(&shown), shown.matches(&line("CALL")).count()), (3, 3), "{shown}");
}

/// What a symbolizer says of each address.
fn frames(tool: &Path, program: &Path, addresses: Vec<u64>) -> Vec<String> {
    let list = with_suffix(program, ".addresses");
    fs::write(&list, addresses.iter().map(|address| format!("{address:#x}\n")).collect::<String>()).unwrap();
    let answers = command![tool, "-a", "-f", "-i", "-e", program].stdin(fs::File::open(list).unwrap()).ok();
    Regex::new(r"(?m)^0x[0-9a-f]+$").unwrap().split(&answers).skip(1).map(String::from).collect()
}

/// Each copied byte has the frames and lines of its original, and so has each old byte that can still run.
fn check_symbolizer(pair: &Pair, tool: &Path) {
    let map = StoredMap::read(&pair.optimized);
    let mut addresses: Vec<_> = map.copies.iter().flat_map(|(old, new)| old.clone().zip(*new..)).collect();
    let can_run = |old: &u64| !map.overwritten.iter().any(|jump| (jump.start - 4..jump.end).contains(old));
    addresses.extend(addresses.clone().into_iter().map(|(old, _)| old).filter(can_run).map(|old| (old, old)));
    let (old, new): (Vec<_>, Vec<_>) = addresses.iter().copied().unzip();
    let (before, after) = (frames(tool, &pair.original, old), frames(tool, &pair.optimized, new));
    let has_line = Regex::new(r":[1-9]").unwrap();
    assert!(before.iter().filter(|frames| has_line.is_match(frames)).count() > 100, "{before:?}");
    for ((before, after), addresses) in before.iter().zip(&after).zip(addresses) {
        // Some tools prefer a symbol's name, and the old code has that of a fragment.
        let after = after.replace(".cold", "");
        let before = before.replace(".cold", "");
        assert!(before == after || !has_line.is_match(&before), "{addresses:x?}: {before} became {after}");
    }
}

fn check_structure(before: &Path, after: &Path) {
    // The verifier of LLVM 22 never returns from a call site in a lexical block, which is where GCC puts them.
    let Outcome { stdout: dump, stderr: complaints, .. } = command![llvm("llvm-dwarfdump"), before].outcome();
    if dump.contains("GNU C") && dump.contains("call_site") {
        return assert_eq!(command![llvm("llvm-dwarfdump"), after].outcome().stderr, complaints);
    }
    let errors = |file: &Path| {
        let report = command![llvm("llvm-dwarfdump"), "--verify", file].outcome().stdout;
        let kinds = Regex::new(r"(?m)^error: (.*) occurred \d+ time").unwrap();
        (kinds.captures_iter(&report).map(|found| found[1].to_owned()).collect::<Vec<_>>(), report)
    };
    let (known, (found, report)) = (errors(before).0, errors(after));
    assert!(found.iter().all(|kind| known.contains(kind)), "{report}");
}

fn check_all(pair: &Pair) {
    assert!(!pair.messages.contains("debug information"), "{}", pair.messages);
    check_structure(&pair.original, &pair.optimized);
    check_symbolizer(pair, &llvm("llvm-addr2line"));
    check_breakpoints(pair);
}

fn for_each_build(builds: &[(Toolchain, &str)], check: impl Fn(Toolchain, &str) + Sync) {
    for_each_in_parallel(builds, |(toolchain, flags)| format!("{toolchain} {flags}"), |build| check(build.0, build.1));
}

#[test]
fn every_version_and_form_of_dwarf_describes_both_copies() {
    let builds = [
        (GCC, "-g"),
        (GCC, "-g -O0"),
        (GCC, "-gdwarf-4 -fcf-protection -fdebug-types-section"),
        (GCC, "-gdwarf-2"),
        (GCC, "-gdwarf-4 -gstrict-dwarf"),
        (GCC, "-g -gdwarf64 -ffunction-sections -Wl,--gc-sections"),
        (GOLD, "-gdwarf-4 -Wl,--gdb-index"),
        (CLANG, "-g -gpubnames"),
        (CLANG, "-gdwarf-4 -ffunction-sections"),
    ];
    for_each_build(&builds, |toolchain, flags| check_all(&Pair::new("debug/steps", toolchain, flags)));
}

#[test]
fn other_symbolizers_agree() {
    let pair = Pair::new("debug/steps", GCC, "-g");
    check_symbolizer(&pair, Path::new("addr2line"));
    check_symbolizer(&pair, Path::new("eu-addr2line"));
}

#[test]
fn values_that_lean_on_other_entries_are_right() {
    let pair = Pair::new("debug/steps", GCC, "-g3");
    // Such values need a frame, which an inlined callee lacks.
    relayout![
        "optimize",
        pair.original,
        "-o",
        pair.optimized,
        "--no-inline",
        "-p",
        with_suffix(&pair.original, ".profile")
    ]
    .ok();
    let show = |place: &str, commands: &str| pair.same_session(&format!("break {place}\nrun rare\n{commands}\n"));
    assert_eq!(show(&marked("steps/main.c", "ARRAY"), "print values\nprint SCALE"), "$1 = {30, 27, 24, 6}\n$2 = 3\n");
    assert_eq!(show(&marked("steps/other.c", "BOX"), "print box->content"), "$1 = 8\n");
    assert_eq!(show("other if value == 1235", "up\nprint gone").lines().last(), Some("$1 = 1234"));
    assert_eq!(show("main", "delete\nprint mix(2, 0)"), "$1 = 20\n");
}

#[test]
fn stepping_visits_the_same_lines() {
    for_each_build(&[(GCC, "-g -O0"), (CLANG, "-g -O0")], |toolchain, flags| {
        let pair = Pair::new("debug/steps", toolchain, flags);
        let steps = format!("break main\nrun rare\n{}", "step\nbt 1\n".repeat(30));
        let [before, after] = [&pair.original, &pair.optimized].map(|program| session(program, &steps));
        // The jump at the old entry is one more step, on the function's opening line.
        let after: Vec<_> = after.lines().filter(|line| !line.ends_with("main.c:20")).collect();
        assert!(after.len() > 25 && before.contains("#0  other"));
        assert_eq!(before.lines().take(after.len()).collect::<Vec<_>>(), after);
    });
}

#[test]
fn no_line_leads_a_breakpoint_into_a_jump() {
    for_each_build(&[(GCC, "-g"), (CLANG, "-g")], |toolchain, flags| {
        let pair = Pair::new("debug/steps", toolchain, flags);
        let lines = (1..70).map(|line| format!("main.c:{line}")).chain((1..16).map(|line| format!("other.c:{line}")));
        let places =
            lines.chain(["main", "mix", "twice", "total", "leaf", "forget", "other", "open_box"].map(String::from));
        let mut gdb = command!["gdb", "-nx", "-batch", pair.optimized];
        places.for_each(|place| _ = gdb.args(["-ex", &format!("break {place}")]));
        let listing = gdb.args(["-ex", "info breakpoints"]).ok();
        let addresses = Regex::new(r" y +0x([0-9a-f]+)").unwrap();
        let addresses: Vec<_> =
            addresses.captures_iter(&listing).map(|found| u64::from_str_radix(&found[1], 16).unwrap()).collect();
        let map = StoredMap::read(&pair.optimized);
        assert!(addresses.len() > 60 && !map.overwritten.is_empty());
        for address in addresses {
            assert!(!map.overwritten.iter().any(|jump| jump.contains(&address)), "{address:#x} in\n{listing}");
        }
    });
}

#[test]
fn compressed_sections_stay_compressed_in_kind() {
    for_each_build(&[(GCC, "zlib"), (GCC, "zlib-gnu"), (GCC, "zstd")], |toolchain, method| {
        let compress =
            |program: &Path| _ = command!["objcopy", format!("--compress-debug-sections={method}"), program].ok();
        let pair = Pair::prepared("debug/steps", toolchain, "-g", compress);
        let [before, after] = [&pair.original, &pair.optimized].map(|program| {
            let image = Image::read(program);
            let section = image.section(".debug_info").or(image.section(".zdebug_info")).unwrap();
            (section.sh_flags, image.bytes[section.sh_offset as usize..][..4].to_vec())
        });
        assert_eq!(before, after);
        // Not every debugger reads every method.
        for program in [&pair.original, &pair.optimized] {
            command!["objcopy", "--decompress-debug-sections", program].ok();
        }
        check_symbolizer(&pair, &llvm("llvm-addr2line"));
    });
}

#[test]
fn split_units_get_new_files() {
    let builds = [(GCC, "-gdwarf-4"), (GCC, "-gdwarf-5"), (CLANG, "-gdwarf-4"), (CLANG, "-gdwarf-5")];
    for_each_build(&builds, |toolchain, flags| {
        let pair = Pair::new("debug/steps", toolchain, &format!("{flags} -gsplit-dwarf"));
        assert_eq!(fs::read_dir(with_suffix(&pair.optimized, ".dwos")).unwrap().count(), 2);
        check_all(&pair);
    });
}

#[test]
fn a_package_gets_a_new_package() {
    for_each_build(&[(GCC, "-gdwarf-4"), (CLANG, "-gdwarf-5")], |toolchain, flags| {
        let pack = |program: &Path| {
            command![llvm("llvm-dwp"), "-e", program, "-o", with_suffix(program, ".dwp")].ok();
            command!["find", program.parent().unwrap(), "-name", "*.dwo", "-delete"].ok();
        };
        let pair = Pair::prepared("debug/steps", toolchain, &format!("{flags} -gsplit-dwarf"), pack);
        check_symbolizer(&pair, &llvm("llvm-addr2line"));
        // gdb 13 crashes on any package of version 5.
        if flags == "-gdwarf-4" {
            check_breakpoints(&pair);
        } else {
            check_structure(&with_suffix(&pair.original, ".dwp"), &with_suffix(&pair.optimized, ".dwp"));
        }
    });
}

fn separate(program: &Path) {
    let debug = with_suffix(program, ".debug");
    command!["objcopy", "--only-keep-debug", program, debug].ok();
    command!["objcopy", "--strip-all", format!("--add-gnu-debuglink={}", debug.display()), program].ok();
}

#[test]
fn a_separate_debug_file_gets_a_successor() {
    let share_and_separate = |program: &Path| {
        let (folder, twin) = (program.parent().unwrap(), with_suffix(program, ".twin"));
        fs::copy(program, &twin).unwrap();
        command!["dwz", "-m", "shared.debug", program, twin].current_dir(folder).ok();
        separate(program);
    };
    for prepare in [separate, share_and_separate] {
        let pair = Pair::prepared("debug/steps", GCC, "-g", prepare);
        check_symbolizer(&pair, Path::new("eu-addr2line"));
        assert_eq!(stops(&pair.same_session(&at_each_stop("mix", &["first", "factor"]))), 7);
        assert_eq!(stops(&pair.same_session(&at_each_stop(&marked("steps/main.c", "LATE"), &["local"]))), 7);
        let new_code = Image::read(&pair.optimized).new_code();
        let symbols = Image::read(&with_suffix(&pair.optimized, ".debug")).symbols("mix");
        assert!(symbols.iter().any(|symbol| new_code.contains(&symbol.start)));
    }
}

/// Each byte of an inlined callee has its own frames and then those of its call. Returns how many bytes there are.
fn check_inlined_frames(pair: &Pair, tool: &Path) -> usize {
    let addresses = Image::read(&pair.optimized).new_code().map(|address| format!("{address:x}"));
    let found = relayout!["locate", pair.optimized, "--json"].args(addresses).json();
    let inlined: Vec<_> =
        found["addresses"].as_array().unwrap().iter().filter(|at| at["inlined_at"].is_u64()).collect();
    let ask = |program, field| frames(tool, program, inlined.iter().map(|at| at[field].as_u64().unwrap()).collect());
    let discriminator = Regex::new(r" \(discriminator \d+\)").unwrap();
    let (callees, calls) = (ask(&pair.original, "original"), ask(&pair.original, "inlined_at"));
    for ((callee, call), new) in callees.iter().zip(calls).zip(ask(&pair.optimized, "address")) {
        // An entry for a call has no discriminator.
        let plain = |frames: &str| discriminator.replace_all(frames, "").into_owned();
        assert_eq!(plain(&new), plain(&format!("{}{call}", callee.trim_end())));
    }
    inlined.len()
}

/// A session stops as often and in the same frames, in callees that are inlined from other units.
fn check_stops_across_units(pair: &Pair, has_variables: bool) {
    let line = |file: &str, word| marked(&format!("across/parts/{file}"), word);
    for (place, values, count) in [
        ("tools::Meter::read".into(), &["amount", "this->scale"][..], 4),
        (line("clamp.h", "CLAMP"), &[], 4),
        ("limits::clamp".into(), &[], 4),
        ("plain".into(), &["value"], 3),
    ] {
        let script = at_each_stop(&place, if has_variables { values } else { &[] });
        let shown = pair.same_session(&script);
        assert!(stops(&shown) == count && !shown.contains("optimized out"), "at {place}: {shown}");
    }
}

#[test]
fn callees_of_other_units_are_inlined_and_keep_their_frames() {
    let builds = [
        (GCC, "-g -fdebug-types-section"),
        (GCC, "-gdwarf-3 -Wl,--compress-debug-sections=zlib"),
        (GOLD, "-gdwarf-4 -Wl,--gdb-index"),
        (GOLD, "-gdwarf-4 -fdebug-types-section -Wl,--gdb-index"),
        (CLANG, "-g"),
        (CLANG, "-gdwarf-4 -gsplit-dwarf"),
    ];
    for_each_build(&builds, |toolchain, flags| {
        let pair = Pair::new("debug/across", toolchain, flags);
        assert_eq!(pair.messages, "");
        check_structure(&pair.original, &pair.optimized);
        assert!(check_inlined_frames(&pair, &llvm("llvm-addr2line")) > 40);
        check_stops_across_units(&pair, !pair.is_split && !flags.contains("4 -fdebug-types"));
        assert_eq!(Image::read(&pair.optimized).section(".gdb_index").is_some(), flags.contains("4 -Wl,--gdb-index"));
    });
}

#[test]
fn units_of_any_kind_take_callees_from_each_other() {
    let mixes = [
        ["g++ -gdwarf-4", "clang++-22 -gdwarf-5"],
        ["clang++-22 -gdwarf-5", "g++ -gdwarf-2"],
        ["g++ -g -gdwarf64", "g++ -g"],
        ["clang++-22 -gline-tables-only", "g++ -g"],
        ["g++ -g", "clang++-22 -gline-tables-only"],
        ["g++ -g", "g++ -g -flto"],
    ];
    for_each_in_parallel(
        &mixes,
        |mix| mix.join(" calls "),
        |[caller, callees]| {
            // Each is compiled in its own folder, and names its files from there.
            let script = format!(
                r#"cp -r "$0"/* .; {caller} -O2 -c main.cpp; (cd parts; {callees} -O2 -c *.cpp)
            g++ -O2 -g main.o parts/*.o -o prog"#
            );
            let build = |program: &Path| {
                _ = command!["sh", "-ec", script, testbin("debug/across")].current_dir(program.parent().unwrap()).ok();
            };
            let pair = Pair::built(build, false);
            assert_eq!(pair.messages, "");
            assert!(check_inlined_frames(&pair, &llvm("llvm-addr2line")) > 40);
            let script = at_each_stop(&marked("across/parts/meter.cpp", "READ"), &[]);
            assert_eq!(stops(&session(&pair.optimized, &script)), 4);
            if !caller.contains("only") && !callees.contains("only") {
                assert_eq!(stops(&pair.same_session(&at_each_stop("plain", &["value"]))), 3);
            }
        },
    );
}

#[test]
fn a_build_gets_the_same_code_with_debug_information_and_without() {
    let pair = Pair::prepared("debug/across", GCC, "-g", |program| {
        command!["strip", "--strip-debug", program, "-o", with_suffix(program, ".bare")].ok();
    });
    let (bare, profile) = (with_suffix(&pair.original, ".bare"), with_suffix(&pair.original, ".profile"));
    assert!(optimize(&bare, &profile, &bare)["calls_inlined"].as_u64() >= Some(10_000));
    let [with, without] = [&pair.optimized, &bare].map(|program| {
        let image = Image::read(program);
        let section = image.section(NEW_CODE).or(image.section(".text")).unwrap();
        (image.new_code(), image.bytes[section.file_range().unwrap()].to_vec())
    });
    assert!(with == without);
}

#[test]
fn no_link_to_a_missing_debug_file_remains() {
    let lose = |program: &Path| {
        separate(program);
        fs::remove_file(with_suffix(program, ".debug")).unwrap();
    };
    let pair = Pair::prepared("debug/steps", GCC, "-g", lose);
    assert!(Image::read(&pair.original).section(".gnu_debuglink").is_some());
    assert!(Image::read(&pair.optimized).section(".gnu_debuglink").is_none());
}

#[test]
fn indexes_are_updated_or_dropped() {
    let flags = "-g -gpubnames -gdwarf-aranges -fbasic-block-address-map -Wl,--gdb-index";
    let pair = Pair::new("debug/steps", CLANG, flags);
    let (before, after) = (Image::read(&pair.original), Image::read(&pair.optimized));
    for name in [".debug_names", ".llvm_bb_addr_map"] {
        assert!(before.section(name).is_some() && after.section(name).is_none(), "{name}");
    }
    let entry = format!("{:x}", after.symbols("main").last().unwrap().start);
    let numbers = Regex::new(r"(?m)^ *([0-9a-f]{16}) ").unwrap();
    for table in ["--debug-dump=gdb_index", "--debug-dump=aranges"] {
        let starts = command!["readelf", table, pair.optimized].ok();
        let mut starts = numbers.captures_iter(&starts).map(|found| u64::from_str_radix(&found[1], 16).unwrap());
        assert!(starts.any(|start| after.new_code().contains(&start)), "{table} lacks {entry}");
    }
}

#[test]
fn damaged_debug_information_never_fails_a_run() {
    let pair = Pair::new("debug/steps", GCC, "-g");
    let (image, profile) = (Image::read(&pair.original), with_suffix(&pair.original, ".profile"));
    let names = [".debug_info", ".debug_abbrev", ".debug_line", ".debug_loclists", ".debug_rnglists", ".debug_aranges"];
    let (mut random, mut warnings) = (fastrand::Rng::with_seed(1), 0);
    let (damaged, output) = (pair.dir.join("damaged"), pair.dir.join("output"));
    let expected = command![pair.original].ok();
    for name in names.iter().cycle().take(90) {
        let (section, mut bytes) = (image.section(name).unwrap(), image.bytes.clone());
        for _ in 0..random.usize(1..12) {
            bytes[(section.sh_offset + random.u64(..section.sh_size)) as usize] =
                [0, 0xff, random.u8(..)][random.usize(..3)];
        }
        write_executable(&damaged, &bytes);
        let outcome = relayout!["optimize", damaged, "-o", output, "-p", profile].outcome();
        assert!(outcome.status.success(), "{name}: {outcome}");
        assert_eq!(command![output].ok(), expected);
        warnings += usize::from(outcome.stderr.contains("debug information"));
    }
    assert!(warnings > 10, "only {warnings} runs warned");
}

#[test]
fn members_templates_and_lambdas_keep_their_names() {
    for_each_build(&[(GCC, "-g"), (CLANG, "-g"), (CLANG, "-g -flto")], |toolchain, flags| {
        let pair = Pair::new("debug/frames", toolchain, flags);
        check_structure(&pair.original, &pair.optimized);
        check_symbolizer(&pair, &llvm("llvm-addr2line"));
        let place = format!("{} if side == 5", marked("frames/main.cpp", "AREA"));
        assert_eq!(stops(&pair.same_session(&at_each_stop(&place, &["side", "result"]))), 1);
        assert_eq!(stops(&pair.same_session(&at_each_stop("shapes::report", &[]))), 2);
    });
}

#[test]
fn rust_backtraces_keep_their_lines() {
    let pair = Pair::new("debug/panic", GCC, "-g");
    let [before, after] = [&pair.original, &pair.optimized].map(|program| {
        let outcome = command![program, "rare"].env("RUST_BACKTRACE", "1").outcome();
        (outcome.stdout, Regex::new(r"\(\d+\)").unwrap().replace(&outcome.stderr, "").into_owned())
    });
    assert!(after.0.contains("main.rs:8") && after.1.contains("main.rs:10"), "{after:?}");
    assert_eq!(before, after);
    assert_eq!(stops(&pair.same_session("break main::total\ncommands\nbt 2\ncontinue\nend\nrun\n")), 1);
}
