//! Rewritten binaries go through the tools that packagers run, and are well-formed to readers other than ours.

#[macro_use]
mod common;

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use common::*;
use goblin::elf::program_header::{PF_W, PF_X, PT_GNU_RELRO, PT_GNU_STACK, PT_LOAD, PT_PHDR, PT_TLS};
use goblin::elf::{Elf, ProgramHeader, note, section_header};

/// Each of these changes the file `$1` in place.
const TOOLS: [&str; 10] = [
    "strip $1",
    "strip --strip-debug --remove-section=.comment $1",
    "objcopy $1",
    "objcopy --only-keep-debug $1 $1.debug && strip $1 && objcopy --add-gnu-debuglink=$1.debug $1",
    "llvm-strip-22 $1",
    "llvm-objcopy-22 --only-keep-debug $1 $1.debug && llvm-objcopy-22 -g --add-gnu-debuglink=$1.debug $1",
    "eu-strip -f $1.debug $1",
    "patchelf --set-rpath '$ORIGIN:/a/path/that/is/longer/than/any/that/was/there/before' $1",
    "patchelf --add-needed libm.so.6 $1",
    "strip $1 && patchelf --set-rpath '$ORIGIN:$ORIGIN/../lib' $1",
];

/// Each prints only what it finds wrong with a file. Location lists are not dumped: readelf warns of those that
/// nothing refers to any more, which DWARF allows.
const READERS: [&[&str]; 2] =
    [&["eu-elflint", "--gnu-ld"], &["sh", "-c", "readelf -aW --debug-dump=info,rawline,aranges,frames $0 >/dev/null"]];

/// Cases, and the file of each to rewrite. Between them they have exceptions, TLS and a large `.bss`.
const INPUTS: [(&str, &str); 6] = [
    ("hazards/exceptions-split", "prog"),
    ("hazards/image-layout", "prog"),
    ("hazards/library-exceptions", "libthrower.so"),
    ("hazards/static-exe", "prog"),
    ("hazards/static-pie", "prog"),
    ("hazards/musl", "prog"),
];

/// A built case, in which versions of one file take turns.
struct Package {
    dir: Scratch,
    file: PathBuf,
    original: Image,
    /// The instrumented and the optimized file.
    rewritten: [Image; 2],
}

impl Package {
    fn build(case: &str, file: &str, toolchain: Toolchain) -> Package {
        let dir = Scratch::new();
        let program = Case::named(case).with_flags("-g -Wl,--build-id").build(toolchain, &dir);
        let file = dir.join(file);
        let [original, counting, optimized, profile] =
            [".original", ".counting", ".optimized", ".profile"].map(|suffix| with_suffix(&file, suffix));
        fs::rename(&file, &original).unwrap();
        instrument(&original, &counting, &profile);
        command!["cp", counting, file].ok();
        command![program].ok();
        optimize(&original, &profile, &optimized);
        let rewritten = [Image::read(&counting), Image::read(&optimized)];
        Package { dir, file, original: Image::read(&original), rewritten }
    }

    /// What the tool said, and then what the program did.
    fn run_after(&self, tool: &str, version: &Image) -> (Outcome, Outcome) {
        command!["install", version.path, self.file].ok();
        (command!["sh", "-c", tool, "sh", self.file].outcome(), command![self.dir.join("prog"), "full"].outcome())
    }
}

fn for_each_package(check: impl Fn(&Package) + Sync) {
    let mut builds = Vec::new();
    // The compiler makes no difference to the shape of the file.
    for toolchain in Toolchain::chosen().into_iter().filter(|toolchain| toolchain.compiler == Compiler::Gcc) {
        let inputs = INPUTS.into_iter().filter(|(case, _)| !Case::named(case).has("skip", toolchain));
        builds.extend(inputs.map(|(case, file)| (case, file, toolchain)));
    }
    for_each_in_parallel(
        &builds,
        |(case, file, toolchain)| format!("{case}/{file} with {toolchain}"),
        |&(case, file, toolchain)| check(&Package::build(case, file, toolchain)),
    );
}

/// The kinds of complaint in a tool's output, without the numbers that tell one instance from another.
fn complaints(outcome: &Outcome) -> BTreeSet<String> {
    let numbers = regex::Regex::new(r"0x[0-9a-f]+|\[ *\d+\]|\d+|/tmp\S*").unwrap();
    let lines = outcome.stdout.lines().chain(outcome.stderr.lines()).filter(|line| *line != "No errors");
    lines.map(|line| numbers.replace_all(line, "_").into_owned()).collect()
}

#[test]
fn packaging_tools_work_wherever_they_work_on_the_input() {
    for_each_package(|package| {
        let (mut tried, mut failures) = (0, Vec::new());
        for tool in TOOLS {
            let (said_before, expected) = package.run_after(tool, &package.original);
            assert_ne!(said_before.status.code(), Some(127), "{said_before}");
            if !said_before.status.success() || !expected.status.success() {
                continue;
            }
            tried += 1;
            for version in &package.rewritten {
                let (said, outcome) = package.run_after(tool, version);
                if said.status.success()
                    && complaints(&said).is_subset(&complaints(&said_before))
                    && outcome == expected
                {
                    assert_new_code_runs(&package.file, |_| command![package.dir.join("prog")]);
                } else {
                    failures.push(format!("`{tool}` on {}: {said}then {outcome}", version.path.display()));
                }
            }
        }
        assert!(failures.is_empty(), "{}", failures.concat());
        assert!(tried >= 4, "only {tried} tools work on the input");
    });
}

#[test]
fn other_readers_find_nothing_wrong() {
    for_each_package(|package| {
        for version in &package.rewritten {
            for reader in READERS {
                let read =
                    |image: &Image| complaints(&command![reader[0]].args(&reader[1..]).arg(&image.path).outcome());
                let new = &read(version) - &read(&package.original);
                assert!(new.is_empty(), "{reader:?} on {}: {new:#?}", version.path.display());
            }
            check_segments(&package.original.elf(), &version.elf());
            let (before, after) = (build_id(&package.original), build_id(version));
            assert!(before != after && before.len() == after.len(), "build ids {before:x?} and {after:x?}");
        }
    });
}

fn segments<'a>(elf: &'a Elf, kind: u32) -> Vec<&'a ProgramHeader> {
    elf.program_headers.iter().filter(|segment| segment.p_type == kind).collect()
}

fn check_segments(before: &Elf, after: &Elf) {
    let loads = segments(after, PT_LOAD);
    assert!(loads.windows(2).all(|pair| pair[0].p_vaddr + pair[0].p_memsz <= pair[1].p_vaddr), "{loads:#x?}");
    for load in &loads {
        assert_eq!(load.p_vaddr % load.p_align, load.p_offset % load.p_align, "{load:x?}");
        assert_ne!(load.p_flags & (PF_W | PF_X), PF_W | PF_X, "writable code: {load:x?}");
    }
    for kind in [PT_GNU_STACK, PT_GNU_RELRO, PT_TLS] {
        let essence =
            |elf| segments(elf, kind).iter().map(|it| (it.p_vaddr, it.p_memsz, it.p_flags)).collect::<Vec<_>>();
        assert_eq!(essence(before), essence(after), "segment type {kind:#x}");
    }
    // Before version 5.18, Linux tells the program that its headers are at the base address plus their file offset.
    let (offset, size) = (after.header.e_phoff, u64::from(after.header.e_phnum * after.header.e_phentsize));
    assert!(loads[0].p_offset == 0 && offset + size <= loads[0].p_filesz, "the headers are not in the first segment");
    for table in segments(after, PT_PHDR) {
        assert_eq!((table.p_vaddr, table.p_filesz), (loads[0].p_vaddr + offset, size));
    }
    let has_bytes =
        |section: &&goblin::elf::SectionHeader| section.is_alloc() && section.sh_type != section_header::SHT_NOBITS;
    for section in after.section_headers.iter().filter(has_bytes) {
        let maps = |load: &&ProgramHeader| {
            let start = section.sh_addr.wrapping_sub(load.p_vaddr);
            start <= load.p_filesz
                && start + section.sh_size <= load.p_filesz
                && section.sh_offset == load.p_offset + start
        };
        assert!(loads.iter().any(maps), "no segment loads {section:x?}");
    }
}

fn build_id(image: &Image) -> Vec<u8> {
    let mut notes = image.elf().iter_note_headers(&image.bytes).expect("the file has notes").map(Result::unwrap);
    notes.find(|note| note.n_type == note::NT_GNU_BUILD_ID).expect("the file has a build id").desc.to_vec()
}

fn rewrite_all(input: &Path, output: &Path) -> Outcome {
    relayout!["optimize", input, "-o", output, "--assume-hot"].outcome()
}

#[test]
fn the_file_mode_is_kept() {
    let dir = Scratch::new();
    let (program, output) = (Case::named("programs/mixed").build(Toolchain::DEFAULT, &dir), dir.join("output"));
    for mode in [0o700, 0o555, 0o775, 0o644] {
        fs::set_permissions(&program, Permissions::from_mode(mode)).unwrap();
        assert!(rewrite_all(&program, &output).status.success());
        assert_eq!(fs::metadata(&output).unwrap().permissions().mode() & 0o7777, mode);
    }
}

#[test]
fn the_largest_unloaded_sections_that_fit_fill_the_hole_for_zero_filled_data() {
    let dir = Scratch::new();
    let (source, output) = (dir.join("sections.s"), dir.join("output"));
    let sizes = [(".first", 400 << 10), (".second", 700 << 10), (".third", 300 << 10), (".fourth", 2 << 20)];
    let sections = sizes.map(|(name, size)| format!(".section {name}\n.fill {size}, 1, {}\n", name.as_bytes()[2]));
    fs::write(&source, sections.concat() + ".bss\n.zero 1 << 20\n.section .note.GNU-stack\n").unwrap();
    let program = Case::named("programs/mixed").with_flags(source.to_str().unwrap()).build(Toolchain::DEFAULT, &dir);
    assert!(rewrite_all(&program, &output).status.success());
    assert_eq!(command![output].outcome(), command![program].outcome());
    assert_new_code_runs(&output, |program| command![program]);

    let (before, after) = (Image::read(&program), Image::read(&output));
    let place = |image: &Image, name| image.section(name).unwrap().file_range().unwrap();
    let code = after.offsets(&after.new_code());
    assert_eq!(sizes.map(|(name, _)| place(&after, name).end <= code.start), [false, true, true, false]);
    assert!(sizes.iter().all(|(name, _)| before.bytes[place(&before, name)] == after.bytes[place(&after, name)]));
}

#[test]
fn files_that_depend_on_their_own_layout_are_refused() {
    let dir = Scratch::new();
    let program = Case::named("programs/mixed").build(Toolchain::DEFAULT, &dir);
    let (with_payload, rewritten, output) = (dir.join("payload"), dir.join("rewritten"), dir.join("output"));
    write_executable(&with_payload, &[fs::read(&program).unwrap(), b"an archive or a signature".repeat(50)].concat());
    assert!(rewrite_all(&program, &rewritten).status.success());
    command!["strip", rewritten].ok();
    for input in [&with_payload, &rewritten, Path::new("/lib64/ld-linux-x86-64.so.2")] {
        let outcome = rewrite_all(input, &output);
        assert!(outcome.status.code() == Some(1) && !output.exists(), "{}: {outcome}", input.display());
        assert!(outcome.stderr.contains(input.to_str().unwrap()), "the message does not name the file: {outcome}");
    }
}
