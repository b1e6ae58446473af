//! Programs in other languages throw and collect garbage on paths that training never took, and behave as before.

#[macro_use]
mod common;

use std::fs;
use std::path::Path;

use common::*;

/// A compiler, for a source in `testbins/languages`. Its command makes `main` in the current folder.
struct Language {
    source: &'static str,
    command: &'static str,
    /// What the command gets besides, to link dynamically and statically.
    linking: [&'static str; 2],
    /// Whether the compiler writes the unwind entries that a function needs in order to move.
    moves: bool,
}

const LANGUAGES: [Language; 9] = [
    Language {
        source: "main.d",
        command: "ldc2 -O2 main.d",
        linking: ["", "-static -link-defaultlib-shared=false -defaultlib=phobos2-ldc,druntime-ldc,z"],
        moves: true,
    },
    Language { source: "main.d", command: "gdc -O2 main.d -o main", linking: ["", "-static tls.c"], moves: true },
    Language {
        source: "main.adb",
        command: "gnatmake -q -O2 main.adb",
        linking: ["-bargs -shared", "-bargs -static -largs -static"],
        moves: true,
    },
    Language { source: "main.f90", command: "gfortran -O2 main.f90 -o main", linking: ["", "-static"], moves: true },
    Language { source: "main.ml", command: "ocamlopt main.ml -o main", linking: ["", "-ccopt -static"], moves: true },
    Language {
        source: "main.hs",
        command: "ghc -O main.hs -o main",
        linking: ["", "-optl-static -optl-pthread"],
        moves: true,
    },
    Language {
        source: "main.pas",
        command: "fpc -O2 main.pas",
        linking: ["-k-lc -k--dynamic-linker=/lib64/ld-linux-x86-64.so.2", ""],
        moves: false,
    },
    Language {
        source: "main.go",
        command: "go build -o main",
        linking: ["-ldflags=-linkmode=external main.go", "main.go"],
        moves: false,
    },
    Language {
        source: "main.rs",
        command: "rustc -O main.rs",
        linking: ["", "-Ctarget-feature=+crt-static"],
        moves: true,
    },
];

fn check(original: &Path, moves: bool) {
    let expected = command![original, "full"].ok();
    assert_ne!(expected, command![original].ok(), "the rare paths make no difference");
    let (trained, all_hot) = (with_suffix(original, ".trained"), with_suffix(original, ".all-hot"));
    for summary in [
        relayout!["optimize", original, "-o", trained, "--json", "--no-check", "--", "{}"].json(),
        relayout!["optimize", original, "-o", all_hot, "--json", "--assume-hot"].json(),
    ] {
        assert_is_verified(&summary);
    }
    for optimized in [trained, all_hot] {
        assert_eq!(command![optimized, "full"].ok(), expected, "the output of {}", optimized.display());
        if moves {
            assert_new_code_runs(&optimized, |copy| command![copy]);
        }
    }
}

#[test]
fn each_language_behaves_as_before() {
    let builds: Vec<_> = LANGUAGES.iter().flat_map(|language| [(language, false), (language, true)]).collect();
    let name = |&(language, is_static): &(&Language, bool)| {
        format!("{} {}", language.command, language.linking[usize::from(is_static)])
    };
    for_each_in_parallel(&builds, name, |build @ &(language, is_static)| {
        let dir = Scratch::new();
        let (program, stripped) = (dir.join("main"), dir.join("stripped"));
        for source in [language.source, "tls.c"] {
            fs::copy(testbin("languages").join(source), dir.join(source)).unwrap();
        }
        command!["sh", "-c", name(build)].current_dir(&*dir).env("GOCACHE", dir.join("cache")).ok();
        assert_eq!(Image::read(&program).elf().interpreter.is_none(), is_static);
        command!["strip", program, "-o", stripped].ok();
        check(&program, language.moves);
        check(&stripped, language.moves);
    });
}

/// Without a name, a personality routine is trusted only for what its code shows.
#[test]
fn the_routines_of_cxx_and_rust_are_recognised_without_symbols() {
    let builds = [
        ("hazards/exceptions-split", "static"),
        ("hazards/exceptions-split", "clang+lld+static+libunwind"),
        ("hazards/exceptions-split", "arm+static"),
        ("hazards/exceptions-split", "arm+clang+lld+static+libunwind"),
        ("hazards/rust-panic", "dynamic"),
        ("hazards/rust-panic", "arm"),
    ];
    let unknown = |program: &Path| {
        let summary = relayout!["optimize", program, "-o", "/dev/null", "--assume-hot", "--json"].json();
        summary["pinned_by_reason"]["uses an unknown exception personality"].as_u64().unwrap_or(0)
    };
    for_each_in_parallel(
        &builds,
        |build| format!("{build:?}"),
        |&(case, words)| {
            let (dir, toolchain) = (Scratch::new(), Toolchain::named(words));
            let program = Case::named(case).build(toolchain, &dir);
            assert_eq!(unknown(&program), 0);
            command![toolchain.strip(), program].ok();
            // The C library's own routine, which some of its functions have, shows nothing.
            let of_c_library = if toolchain.linking == Linking::Static { 1..60 } else { 0..1 };
            assert!(of_c_library.contains(&unknown(&program)), "{} functions are pinned", unknown(&program));
        },
    );
}
