//! Bad files and bad luck: one clear message, no panic, no file left behind, and the old output untouched.

#[macro_use]
mod common;

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use common::*;

const OLD_OUTPUT: &str = "the old output";

struct Fixture {
    dir: Scratch,
    program: PathBuf,
    profile: PathBuf,
    /// Alone in its folder, which is also that for temporary files.
    output: PathBuf,
}

impl Fixture {
    fn new() -> Fixture {
        let dir = Scratch::new();
        let program = Case::named("pipelines/app").with_flags("-Wl,--emit-relocs").build(Toolchain::DEFAULT, &dir);
        let output = dir.folder("out").join("prog");
        fs::write(&output, OLD_OUTPUT).unwrap();
        Fixture { profile: train(&program, &[]), dir, program, output }
    }

    fn file(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.dir.join(name), bytes).unwrap();
        self.dir.join(name)
    }

    fn optimize(&self, binary: &Path) -> Command {
        relayout!["optimize", binary, "-o", self.output, "-p", self.profile]
    }

    #[track_caller]
    fn assert_refused(&self, command: &mut Command, words: &[&str]) {
        let outcome = command.env("TMPDIR", self.dir.join("out")).outcome();
        let shape = (outcome.status.code(), outcome.stdout.as_str(), outcome.stderr.lines().count());
        assert_eq!(shape, (Some(1), "", 1), "{command:?}: {outcome}");
        assert!(words.iter().all(|word| outcome.stderr.contains(word)), "not all of {words:?} in: {outcome}");
        self.assert_untouched();
    }

    #[track_caller]
    fn assert_untouched(&self) {
        assert_eq!(fs::read_dir(self.dir.join("out")).unwrap().count(), 1, "a file was left behind");
        assert_eq!(fs::read_to_string(&self.output).unwrap(), OLD_OUTPUT);
    }
}

#[test]
fn files_that_cannot_be_rewritten_are_refused_by_name() {
    let it = Fixture::new();
    let bytes = fs::read(&it.program).unwrap();
    let with = |at: usize, new: &[u8]| [&bytes[..at], new, &bytes[at + new.len()..]].concat();
    let place = |name| it.dir.join(name);
    command!["gcc", "-c", testbin("pipelines/app/libwork.c"), "-o", place("object")].ok();
    command!["mkfifo", place("pipe")].ok();
    command!["objcopy", "--only-keep-debug", it.program, place("debug")].ok();
    optimize(&it.program, &it.profile, &place("optimized"));
    let bad = [
        (place("missing"), "No such file"),
        (it.dir.folder("folder"), "holds no program"),
        (place("pipe"), "not a regular file"),
        (it.file("empty", ""), "not an ELF file"),
        (it.file("script", "#!/bin/sh\n"), "script"),
        (it.file("stub", &bytes[..40]), "truncated"),
        (it.file("half", &bytes[..bytes.len() / 2]), "truncated"),
        (it.file("narrow", with(4, &[1])), "64-bit"),
        (it.file("riscv", with(18, &[243, 0])), "x86-64"),
        (it.file("wild", with(32, &[0xff; 8])), "corrupt"),
        (it.file("signed", [&bytes[..], b"signature"].concat()), "follow the ELF data"),
        (place("object"), "relocatable"),
        (place("debug"), "debug file"),
        (place("optimized"), "already rewritten"),
        (place("prog.counting"), "already rewritten"),
    ];
    for (binary, reason) in &bad {
        let (words, new_profile) = ([binary.to_str().unwrap(), reason], place("out/profile"));
        it.assert_refused(&mut it.optimize(binary), &words);
        it.assert_refused(&mut relayout!["optimize", binary, "-o", it.output, "--", "{}"], &words);
        it.assert_refused(&mut relayout!["instrument", binary, "-o", it.output, "--profile", new_profile], &words);
        it.assert_refused(&mut relayout!["verify", binary, it.program], &words[..1]);
    }
}

#[test]
fn bad_profiles_are_refused_by_name() {
    let it = Fixture::new();
    relayout!["merge", it.profile, "-o", it.dir.join("native")].ok();
    let mut damaged = fs::read(it.dir.join("native")).unwrap();
    damaged[40] ^= 1;
    let bad = [
        (it.dir.join("missing"), "No such file"),
        (it.program.clone(), "not a profile"),
        (it.file("damaged", damaged), "damaged"),
        (it.file("text", "1 main 0 1 main 4 0 1\nnonsense\n"), "line 2"),
    ];
    for (profile, reason) in &bad {
        let words = [profile.to_str().unwrap(), reason];
        it.assert_refused(&mut relayout!["optimize", it.program, "-o", it.output, "-p", profile], &words);
        it.assert_refused(&mut relayout!["merge", it.profile, profile, "-o", it.output], &words);
    }
    for profile in [it.file("empty", ""), it.file("foreign", "1 other 0 1 other 4 0 1\n")] {
        it.assert_refused(&mut relayout!["optimize", it.program, "-o", it.output, "-p", profile], &["matches nothing"]);
    }
    it.assert_refused(it.optimize(&it.program).arg("--save-profile").arg(&it.program), &["it is also"]);
    it.assert_refused(
        &mut relayout!["instrument", it.program, "-o", it.output, "--profile", it.output],
        &["it is also"],
    );
}

#[test]
fn an_output_that_cannot_be_written_is_refused_before_training() {
    let it = Fixture::new();
    symlink("loop", it.dir.join("loop")).unwrap();
    for (name, reason) in
        [("none/prog", "No such file"), ("none/", "no such folder"), ("out", "folder"), ("loop", "loop")]
    {
        let mut command = relayout!["optimize", it.program, "-o", it.dir.join(name), "--", "false", "{}"];
        it.assert_refused(&mut command, &["cannot write", name, reason]);
    }
}

#[test]
fn a_read_only_folder_is_refused() {
    let it = Fixture::new();
    command!["chmod", "a-w", it.dir.join("out")].ok();
    // Root may write anywhere, unless it gives that right up.
    let script =
        r#"[ "$(id -u)" = 0 ] && set -- setpriv --bounding-set=-dac_override --inh-caps=-dac_override "$@"; "$@""#;
    let mut command = command!["sh", "-c", script, "sh", relayout_path()];
    it.assert_refused(command.args(it.optimize(&it.program).get_args()), &["cannot write", "Permission denied"]);
    command!["chmod", "u+w", it.dir.join("out")].ok();
}

#[test]
fn running_out_of_room_loses_nothing() {
    let it = Fixture::new();
    let limited = |command: Command| {
        let mut limited = command!["prlimit", "--fsize=20000", relayout_path()];
        limited.args(command.get_args());
        limited
    };
    it.assert_refused(&mut limited(it.optimize(&it.program)), &["cannot write", "File too large"]);
    it.assert_refused(
        &mut limited(relayout!["optimize", it.program, "-o", it.output, "--", "{}"]),
        &["File too large"],
    );
    let instrument = relayout!["instrument", it.program, "-o", it.output, "--profile", it.dir.join("out/profile")];
    it.assert_refused(&mut limited(instrument), &["File too large"]);
    let mut to_full_device = relayout!["inspect", it.program];
    it.assert_refused(to_full_device.stdout(fs::File::create("/dev/full").unwrap()), &["No space left"]);
}

#[test]
fn a_signal_ends_the_command_and_leaves_nothing() {
    let it = Fixture::new();
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        let pid_file = it.dir.join(format!("pid-{signal}"));
        // Only the training run stays, and it does not go willingly.
        let script = r#"cmp -s "$0" "$1" && exit; trap '' TERM; echo $$ > "$2.new"; mv "$2.new" "$2"; exec sleep 600"#;
        let mut command = command!["env", "--default-signal", relayout_path(), "optimize", it.program, "-o", it.output];
        command.args(["--", "sh", "-c", script, "{}"]).args([&it.program, &pid_file]);
        let mut tool = command.env("TMPDIR", it.dir.join("out")).stdin(Stdio::null()).spawn().unwrap();
        while !pid_file.exists() {
            assert!(tool.try_wait().unwrap().is_none(), "relayout ended by itself");
            thread::sleep(Duration::from_millis(10));
        }
        command!["sh", "-c", format!("kill -{signal} {}", tool.id())].ok();
        assert_eq!(tool.wait().unwrap().signal(), Some(signal));
        it.assert_untouched();
        let command_line = format!("/proc/{}/cmdline", fs::read_to_string(pid_file).unwrap().trim());
        let is_gone = |_| {
            thread::sleep(Duration::from_millis(10));
            fs::read(&command_line).unwrap_or_default().is_empty()
        };
        assert!((0..3000).any(is_gone), "the command lives on");
    }
}

/// Overwrites a few places in the headers or in one section, so that small tables get as many hits as large ones.
fn mutate(image: &Image, random: &mut fastrand::Rng) -> Vec<u8> {
    let (elf, mut bytes) = (image.elf(), image.bytes.clone());
    let headers = [0..64, 64..64 + 56 * elf.program_headers.len(), elf.header.e_shoff as usize..bytes.len()];
    let sections = elf.section_headers.iter().filter_map(|section| section.file_range());
    let parts: Vec<_> =
        sections.chain(headers.iter().cycle().take(9).cloned()).filter(|part| part.len() >= 8).collect();
    let part = random.choice(parts).unwrap();
    for _ in 0..random.usize(1..6) {
        let width = 1 << random.usize(0..4);
        let at = part.start + random.usize(0..part.len() / width) * width;
        let old = u64::from(bytes[at]);
        let values =
            [0, old + 1, old ^ 0x80, u64::MAX, u64::MAX >> (65 - 8 * width), 1 << (8 * width - 1), random.u64(..)];
        bytes[at..at + width].copy_from_slice(&random.choice(values).unwrap().to_le_bytes()[..width]);
    }
    bytes
}

/// `MUTATIONS=5000` tries more.
#[test]
fn damaged_binaries_never_cause_a_panic() {
    let dir = Scratch::new();
    let with_lld = Toolchain { compiler: Compiler::Clang, linker: Linker::Lld, pie: false, ..Toolchain::DEFAULT };
    let builds = [("hazards/exceptions-split", Toolchain::DEFAULT), ("hazards/jump-table-cold", with_lld)];
    let originals = builds.map(|(case, toolchain)| {
        let program = Case::named(case).with_flags("-g").build(toolchain, &dir.join(case));
        let (profile, optimized) = (train(&program, &[]), with_suffix(&program, ".fast"));
        optimize(&program, &profile, &optimized);
        (Image::read(&program), profile, Image::read(&optimized))
    });
    let seeds: Vec<u64> = (0..std::env::var("MUTATIONS").map_or(200, |count| count.parse().unwrap())).collect();
    for_each_in_parallel(
        &seeds,
        |seed| format!("seed {seed}"),
        |&seed| {
            let (dir, mut random) = (Scratch::new(), fastrand::Rng::with_seed(seed));
            let (original, profile, optimized) = random.choice(&originals).unwrap();
            let (before, after, output) = (dir.join("before"), dir.join("after"), dir.join("output"));
            fs::write(&before, mutate(original, &mut random)).unwrap();
            fs::write(&after, mutate(optimized, &mut random)).unwrap();
            for mut command in [
                relayout!["optimize", before, "-o", output, "-p", profile],
                relayout!["optimize", before, "-o", output, "--assume-hot"],
                relayout!["instrument", before, "-o", output, "--profile", dir.join("counts")],
                relayout!["verify", original.path, after],
                relayout!["compare", before, after],
            ] {
                let outcome = command.env("RUST_BACKTRACE", "0").outcome();
                assert!(matches!(outcome.status.code(), Some(0 | 1)), "{command:?}: {outcome}");
            }
        },
    );
}
