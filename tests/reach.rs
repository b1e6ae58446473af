//! Hot code that is hard to reach moves too: the C library, code without unwind entries, cgo, and unusual files.

#[macro_use]
mod common;

use std::fs;
use std::path::Path;

use common::*;
use serde_json::Value;

fn share_moved(summary: &Value) -> f64 {
    assert_is_verified(summary);
    summary["executed_share_moved"].as_f64().unwrap()
}

/// Trains `original` with no argument, and requires the same output with `full`, from new code.
fn rewritten(original: &Path, toolchain: Toolchain) -> Value {
    let (output, training) = (with_suffix(original, ".optimized"), toolchain.run("{}".as_ref()));
    let mut job = relayout!["optimize", original, "-o", output, "--json", "--no-check", "--", training.get_program()];
    let summary = job.args(training.get_args()).json();
    assert_eq!(toolchain.run(&output).arg("full").ok(), toolchain.run(original).arg("full").ok());
    assert_new_code_runs(&output, |copy| toolchain.run(copy));
    summary
}

#[test]
fn the_allocator_and_printf_of_the_c_library_move() {
    let libraries = [("x86", "/usr/lib/x86_64-linux-gnu/libc.so.6"), ("arm", "/usr/aarch64-linux-gnu/lib/libc.so.6")];
    for_each_in_parallel(
        &libraries,
        |library| library.0.into(),
        |&(machine, library)| {
            let (dir, toolchain) = (Scratch::new(), Toolchain::named(machine));
            let (program, profile) = (Case::named("reach/c-library").build(toolchain, &dir), dir.join("profile"));
            let [counting, optimized] = ["counting", "optimized"].map(|name| dir.folder(name).join("libc.so.6"));
            let with = |library: &Path| {
                let mut command = toolchain.run(&program);
                command.env(if machine == "arm" { "QEMU_SET_ENV" } else { "LD_LIBRARY_PATH" }, {
                    let prefix = if machine == "arm" { "LD_LIBRARY_PATH=" } else { "" };
                    format!("{prefix}{}", library.parent().unwrap().display())
                });
                command
            };
            instrument(library.as_ref(), &counting, &profile);
            with(&counting).ok();
            let summary = optimize(library.as_ref(), &profile, &optimized);
            assert!(share_moved(&summary) > 0.99, "{}", summary["pinned"]);
            let expected = toolchain.run(&program).arg("full").ok();
            assert_eq!(with(&optimized).arg("full").ok(), expected);
            assert_eq!(with(&counting).arg("full").ok(), expected);
            assert_new_code_runs(&optimized, with);
        },
    );
}

#[test]
fn functions_with_a_system_call_or_differences_of_labels_move() {
    let cases = ["hazards/system-call-address", "reach/label-table"];
    let builds: Vec<_> =
        cases.iter().flat_map(|&case| ["pie", "nopie", "clang", "arm"].map(|words| (case, words))).collect();
    for_each_in_parallel(
        &builds,
        |build| format!("{build:?}"),
        |&(case, words)| {
            let (dir, toolchain) = (Scratch::new(), Toolchain::named(words));
            let summary = rewritten(&Case::named(case).build(toolchain, &dir), toolchain);
            assert!(share_moved(&summary) > 0.99, "{}", summary["pinned"]);
        },
    );
}

#[test]
fn debug_information_gives_bounds_where_symbols_do_not() {
    let dir = Scratch::new();
    let original = Case::named("hazards/built-without-unwind").with_flags("-g").build(Toolchain::DEFAULT, &dir);
    command!["objcopy", "--strip-all", "--keep-section=.debug_*", original].ok();
    assert!(Image::read(&original).section(".symtab").is_none());
    assert!(rewritten(&original, Toolchain::DEFAULT)["functions_moved"].as_u64().unwrap() >= 3);

    command!["strip", original].ok();
    let summary = relayout!["optimize", original, "-o", dir.join("bare"), "--assume-hot", "--json"].json();
    assert!(summary["functions_moved"].as_u64().unwrap() <= 1, "code without bounds has moved");
}

#[test]
fn the_c_of_a_cgo_program_moves_and_its_go_stays() {
    let dir = Scratch::new();
    for name in ["main.go", "work.c"] {
        fs::copy(testbin("reach/cgo").join(name), dir.join(name)).unwrap();
    }
    fs::write(dir.join("go.mod"), "module example\ngo 1.19\n").unwrap();
    let build = ["build", "-buildvcs=false", "-ldflags=-w", "-o", "prog", "."];
    command!["go"].args(build).current_dir(&*dir).env("GOCACHE", dir.join("cache")).ok();
    let (program, stripped) = (dir.join("prog"), dir.join("stripped"));
    command!["strip", program, "-o", stripped].ok();
    let inspection = relayout!["inspect", program, "--json"].json();
    assert!(functions_named(&inspection, "main.main")[0]["pinned"].as_str().unwrap().contains("Go"));
    assert!(functions_named(&inspection, "work")[0]["pinned"].is_null());
    for original in [program, stripped] {
        assert!(rewritten(&original, Toolchain::DEFAULT)["functions_moved"].as_u64().unwrap() >= 2);
    }
}

#[test]
fn outputs_of_bolt_are_optimized_further() {
    let builds = [("pie", "-use-old-text=0"), ("nopie", "-use-old-text=0"), ("pie", "-use-gnu-stack")];
    for_each_in_parallel(
        &builds,
        |build| format!("{build:?}"),
        |&(words, option)| {
            let (dir, toolchain) = (Scratch::new(), Toolchain::named(words));
            let linked = Case::named("hazards/exceptions-split").with_flags("-Wl,-q").build(toolchain, &dir);
            let (bolt, bolted) = (format!("{LLVM_BIN}/llvm-bolt"), dir.join("bolted"));
            command![bolt, linked, "-o", bolted, "-reorder-blocks=reverse", option].ok();
            assert!(share_moved(&rewritten(&bolted, toolchain)) > 0.95);
        },
    );
}

#[test]
fn packed_relocations_are_read_and_left_as_they_are() {
    let (dir, sources) = (Scratch::new(), testbin("reach/packed"));
    let [loader, library, output] = ["loader", "library.so", "output.so"].map(|name| dir.join(name));
    Toolchain::DEFAULT.command(false).arg(sources.join("loader.c")).arg("-o").arg(&loader).ok();
    let flags = ["-O2", "-fPIC", "-shared", "-nostdlib", "-fuse-ld=lld", "-Wl,--pack-dyn-relocs=android,-e,start"];
    command!["clang-22", sources.join("library.c"), "-o", library].args(flags).ok();
    let summary = relayout!["optimize", library, "-o", output, "--assume-hot", "--json"].json();
    assert!(share_moved(&summary) > 0.99, "{summary}");
    assert_eq!(command![loader, output].ok(), command![loader, library].ok());
    assert_new_code_runs(&output, |copy| command![loader, copy]);

    let mut image = Image::read(&library);
    let table = image.section(".rela.dyn").unwrap().file_range().unwrap();
    image.bytes[table.start + 4..table.end].fill(0xff);
    fs::write(&library, image.bytes).unwrap();
    let outcome = relayout!["optimize", library, "-o", output, "--assume-hot"].outcome();
    assert!(outcome.status.code() == Some(1) && outcome.stderr.contains("relocations"), "{outcome}");
}

#[test]
fn a_library_with_a_tiny_first_segment_gets_its_headers() {
    let dir = Scratch::new();
    let [source, library, program, output] = ["f.c", "libf.so", "prog", "fast.so"].map(|name| dir.join(name));
    fs::write(&source, "int main(int n) { int s = 0; for (n += 999; n; n--) s += n % 3 ? n : s / 3; return !s; }")
        .unwrap();
    command!["gcc", "-O1", "-fPIC", "-shared", "-nostdlib", source, "-o", library].ok();
    command!["gcc", library, "-o", program].ok();
    relayout!["optimize", library, "-o", output, "--", "env", "LD_PRELOAD={}", program].ok();
    assert_new_code_runs(&output, |copy| command!["env", format!("LD_PRELOAD={}", copy.display()), program]);
}

/// lld leaves no room, so the note and the tables have to move.
#[test]
fn a_number_that_leads_behind_the_headers_by_chance_keeps_nothing_there() {
    let dir = Scratch::new();
    let [source, library, program, output] = ["f.c", "libf.so", "prog", "fast.so"].map(|name| dir.join(name));
    let main = "int main(int n) { int s = 0; for (n += 999; n; n--) s += n % 3 ? n : s / 3; return !s; }";
    fs::write(&source, format!("const int words[2048] = {{1}}; {main}")).unwrap();
    command!["clang-22", "-O1", "-fPIC", "-shared", "-fuse-ld=lld", "-Wl,--build-id", source, "-o", library].ok();
    command!["gcc", library, "-o", program].ok();
    for (section, offset, is_chance) in
        [(".dynsym", 34, true), (".note.gnu.build-id", 3, true), (".note.gnu.build-id", 16, false)]
    {
        let mut image = Image::read(&library);
        let word = image.symbols("words").iter().map(|words| words.end - 4..words.end).next().unwrap();
        let (distance, offsets) =
            ((image.section(section).unwrap().sh_addr + offset).wrapping_sub(word.start), image.offsets(&word));
        image.bytes[offsets].copy_from_slice(&(distance as i32).to_le_bytes());
        fs::write(&library, &image.bytes).unwrap();
        let mut job = relayout!["optimize", library, "-o", output, "--", "env", "LD_PRELOAD={}", program];
        if is_chance {
            job.ok();
            assert_new_code_runs(&output, |copy| command!["env", format!("LD_PRELOAD={}", copy.display()), program]);
        } else {
            assert!(job.outcome().stderr.contains("no room"));
        }
    }
}

/// The rows that readelf shows, by the address from which they hold.
fn sframe_rows(binary: &Path) -> std::collections::BTreeMap<u64, String> {
    let row = |line: &str| {
        let (address, rules) = line.trim().split_once(' ').filter(|words| words.0.len() == 16)?;
        Some((u64::from_str_radix(address, 16).ok()?, rules.trim().to_owned()))
    };
    command!["readelf", "--sframe=.sframe", binary].ok().lines().filter_map(row).collect()
}

#[test]
fn copies_get_the_rows_of_their_originals_in_sframe() {
    let dir = Scratch::new();
    let original = Case::named("programs/mixed").with_flags("-Wa,--gsframe").build(Toolchain::DEFAULT, &dir);
    rewritten(&original, Toolchain::DEFAULT);
    let output = with_suffix(&original, ".optimized");
    let (before, after, mut image) = (sframe_rows(&original), sframe_rows(&output), Image::read(&output));
    assert!(before.iter().all(|(address, row)| after.get(address) == Some(row)));
    assert!(after.range(image.new_code()).count() > 10);
    for (old, new) in StoredMap::read(&output).copies.into_iter().flat_map(|(old, new)| old.zip(new..)) {
        let [old_row, new_row] =
            [(&before, old), (&after, new)].map(|(rows, at)| rows.range(..=at).next_back().unwrap().1);
        assert_eq!(new_row, old_row, "at {new:#x}");
    }
    let table = image.section(".sframe").unwrap();
    assert!(image.elf().program_headers.iter().any(|it| it.p_type == 0x6474_e554 && it.p_vaddr == table.sh_addr));

    image.bytes[table.file_range().unwrap().end - 1] ^= 8;
    fs::write(&output, image.bytes).unwrap();
    assert!(relayout!["verify", original, output].outcome().stderr.contains("unwind rules"));
}

#[test]
fn a_debugger_unwinds_copies_by_debug_frame() {
    let dir = Scratch::new();
    let case = Case::named("hazards/built-without-unwind").with_flags("-g -gz");
    let original = case.build(Toolchain::DEFAULT, &dir);
    rewritten(&original, Toolchain::DEFAULT);
    let output = with_suffix(&original, ".optimized");
    let stack = |binary: &Path| {
        let steps = ["break seldom", "run", "backtrace 3"].into_iter().flat_map(|step| ["-ex", step]);
        let text = command!["gdb", "-nx", "-batch"].args(steps).arg("--args").arg(binary).arg("full").ok();
        let frames = text.lines().filter(|line| line.starts_with('#'));
        frames.map(|frame| frame.rsplit(' ').next().unwrap().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(stack(&original).len(), 3);
    assert_eq!(stack(&output), stack(&original));
    let entry = format!("pc={:016x}", Image::read(&output).symbols("run")[0].start);
    assert!(command!["readelf", "--debug-dump=frames", output].ok().contains(&entry));
}

#[test]
fn time_in_code_without_bounds_is_not_called_moved() {
    let (dir, sources) = (Scratch::new(), testbin("reach/unseen"));
    let [hot, program, output] = ["hot.o", "prog", "output"].map(|name| dir.join(name));
    let build = |flags: &[&str]| {
        Toolchain::DEFAULT.command(false).args(flags).arg(sources.join("main.c")).arg(&hot).arg("-o").arg(&program).ok()
    };
    command!["gcc", "-O2", "-fno-asynchronous-unwind-tables", "-c", sources.join("hot.c"), "-o", hot].ok();
    build(&["-s"]);
    let profile = dir.join("profile");
    let unsampled =
        || relayout!["optimize", program, "-o", output, "-p", profile, "--json"].json()["warnings"].to_string();
    let summary = relayout!["optimize", program, "-o", output, "--save-profile", profile, "--json", "--", "{}"].json();
    assert!(share_moved(&summary) < 0.1 && summary["code_share_understood"].as_f64().unwrap() < 0.5, "{summary}");
    assert!(summary["warnings"].to_string().contains("no unwind entries or symbols"), "{summary}");
    assert!(unsampled().contains("no known bounds"));

    let outcome = relayout!["optimize", program, "-o", output, "--skip", ".", "--", "{}"].outcome();
    assert!(outcome.stderr.contains("no function can move") && outcome.stderr.contains("--skip"), "{outcome}");
}

#[test]
fn start_files_do_not_count_as_unknown_code() {
    let dir = Scratch::new();
    let [source, program] = ["main.c", "prog"].map(|name| dir.join(name));
    fs::write(&source, "int main() { return 0; }").unwrap();
    for words in ["gcc+bfd+pie", "gcc+mold+nopie", "clang+lld+pie", "clang+bfd+pie+compiler-rt", "arm+gcc+bfd+pie"] {
        for flags in [&[][..], &["-s"]] {
            Toolchain::named(words).command(false).args(flags).arg(&source).arg("-o").arg(&program).ok();
            let inspection = relayout!["inspect", program, "--json"].json();
            assert!(inspection["code_share_understood"].as_f64().unwrap() > 0.95, "{words} {flags:?}: {inspection}");
            assert!(!inspection["pinned_by_reason"].to_string().contains("ordinary compiler"), "{words}: {inspection}");
        }
    }
}

#[test]
fn dead_code_in_a_stripped_file_stays_for_that_reason() {
    let dir = Scratch::new();
    let [source, program, output] = ["main.c", "prog", "output"].map(|name| dir.join(name));
    fs::write(&source, "int puts(); int dead() { return puts(\"dead\") + 1; } int main() { return !puts(\"\"); }")
        .unwrap();
    command!["gcc", "-O2", "-s", "-w", source, "-o", program].ok();
    let summary = relayout!["optimize", program, "-o", output, "--assume-hot", "--json"].json();
    assert_eq!(summary["pinned_by_reason"]["nothing calls it or holds its address"], 1, "{summary}");
    assert_new_code_runs(&output, |copy| command![copy]);
}

#[test]
fn the_personality_routine_of_llvm_is_known_without_its_name() {
    let (dir, toolchain) = (Scratch::new(), Toolchain::named("clang+lld+pie"));
    let case = Case::named("hazards/exceptions-split").with_flags("-s -stdlib=libc++ -static-libstdc++");
    let original = case.build(toolchain, &dir);
    assert!(!command!["readelf", "--dyn-syms", "-W", original].ok().contains("personality"));
    let summary = rewritten(&original, toolchain);
    assert!(!summary["pinned_by_reason"].to_string().contains("personality"), "{summary}");
}

/// How long it takes is for `scripts/scale` to show.
#[test]
fn a_block_with_very_many_calls_moves() {
    let dir = Scratch::new();
    let [source, program] = ["main.c", "prog"].map(|name| dir.join(name));
    let work = r#"__asm__(".rept 20000\n call leaf\n .endr" : : : "memory", "cc", "rax");"#;
    let leaf = "int v; __attribute__((noipa)) void leaf(void) { v++; }";
    fs::write(&source, format!("{leaf} int main() {{ for (int i = 0; i < 128; i++) {work} return v != 2560000; }}"))
        .unwrap();
    command!["gcc", "-O1", "-mno-red-zone", source, "-o", program].ok();
    assert!(share_moved(&rewritten(&program, Toolchain::DEFAULT)) > 0.99);
}

#[test]
fn a_debug_file_names_the_functions_of_a_stripped_binary() {
    let dir = Scratch::new();
    let program = Case::named("passes/fast-paths").with_flags("-g").build(Toolchain::DEFAULT, &dir);
    let (debug, named) =
        (dir.join("prog.debug"), || functions_named(&relayout!["inspect", program, "--json"].json(), "accessor").len());
    command!["objcopy", "--only-keep-debug", program, debug].ok();
    command!["objcopy", "--strip-all", format!("--add-gnu-debuglink={}", debug.display()), program].ok();
    assert_eq!(named(), 1);
    rewritten(&program, Toolchain::DEFAULT);
    fs::remove_file(debug).unwrap();
    assert_eq!(named(), 0);
}
