//! The compilers and linkers that test programs are built with.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::testbin;

/// Where Debian puts LLVM's tools under their plain names.
pub const LLVM_BIN: &str = "/usr/lib/llvm-22/bin";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compiler {
    Gcc,
    Clang,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Linker {
    Bfd,
    Gold,
    Lld,
    Mold,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Machine {
    X86_64,
    /// Cross-compiled, and run by an emulator.
    AArch64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Linking {
    Dynamic,
    Static,
}

/// Whose start files, helper routines, unwinder and C++ library a program gets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Runtime {
    Gnu,
    /// LLVM's start files and helper routines, with GCC's unwinder and libstdc++.
    CompilerRt,
    /// compiler-rt, LLVM's libunwind and libc++.
    Llvm,
}

/// The words of patterns. Each row is one choice, in the order of its values.
const WORDS: [&[&str]; 7] = [
    &["gcc", "clang"],
    &["bfd", "gold", "lld", "mold"],
    &["nopie", "pie"],
    &["x86", "arm"],
    &["dynamic", "static"],
    &["libgcc", "compiler-rt", "libunwind"],
    &["unprotected", "protected"],
];

/// A path in what `scripts/cross-tools` has unpacked.
fn cross(path: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/cross");
    assert!(root.join("stamp").exists(), "{} is missing (scripts/test installs every tool)", root.display());
    root.join(path)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Toolchain {
    pub machine: Machine,
    pub compiler: Compiler,
    pub linker: Linker,
    pub pie: bool,
    pub linking: Linking,
    pub runtime: Runtime,
    /// AArch64's landing pads and signed return addresses.
    pub is_protected: bool,
}

impl Toolchain {
    /// What plain `cc` does on Debian.
    pub const DEFAULT: Toolchain = Toolchain {
        machine: Machine::X86_64,
        compiler: Compiler::Gcc,
        linker: Linker::Bfd,
        pie: true,
        linking: Linking::Dynamic,
        runtime: Runtime::Gnu,
        is_protected: false,
    };

    /// The default, changed by words such as `clang+lld+static`.
    pub fn named(words: &str) -> Toolchain {
        let mut choices = Toolchain::DEFAULT.choices();
        for (row, value) in words.split('+').map(meaning) {
            choices[row] = value;
        }
        let [compiler, linker, pie, machine, linking, runtime, is_protected] = choices;
        Toolchain {
            compiler: [Compiler::Gcc, Compiler::Clang][compiler],
            linker: [Linker::Bfd, Linker::Gold, Linker::Lld, Linker::Mold][linker],
            pie: pie == 1,
            machine: [Machine::X86_64, Machine::AArch64][machine],
            linking: [Linking::Dynamic, Linking::Static][linking],
            runtime: [Runtime::Gnu, Runtime::CompilerRt, Runtime::Llvm][runtime],
            is_protected: is_protected == 1,
        }
    }

    /// The value of each row of [`WORDS`].
    fn choices(self) -> [usize; WORDS.len()] {
        [
            self.compiler as usize,
            self.linker as usize,
            self.pie.into(),
            self.machine as usize,
            self.linking as usize,
            self.runtime as usize,
            self.is_protected.into(),
        ]
    }

    /// Every combination of compiler, linker and PIE for x86-64, or those that match `$TOOLCHAINS` if it is set.
    pub fn chosen() -> Vec<Toolchain> {
        let mut all = Vec::new();
        for compiler in [Compiler::Gcc, Compiler::Clang] {
            for linker in [Linker::Bfd, Linker::Gold, Linker::Lld, Linker::Mold] {
                all.extend([true, false].map(|pie| Toolchain { compiler, linker, pie, ..Toolchain::DEFAULT }));
            }
        }
        all.retain(|toolchain| toolchain.is_chosen());
        all
    }

    /// Whether `$TOOLCHAINS` is unset, or matches.
    pub fn is_chosen(self) -> bool {
        std::env::var("TOOLCHAINS").ok().is_none_or(|pattern| self.matches(&pattern))
    }

    /// A pattern such as `gold,clang+pie` lists alternatives, each of which joins the words that must all apply.
    pub fn matches(self, pattern: &str) -> bool {
        let alternatives: Vec<Vec<_>> = pattern.split(',').map(|all| all.split('+').map(meaning).collect()).collect();
        alternatives.iter().any(|all| all.iter().all(|&(row, value)| self.choices()[row] == value))
    }

    /// The program that stands for one of the host's, such as `musl-gcc` or `rustc`, with this toolchain's machine.
    pub fn counterpart(self, driver: &str) -> PathBuf {
        match self.machine {
            Machine::X86_64 => driver.into(),
            Machine::AArch64 => cross("drivers").join(driver),
        }
    }

    pub fn driver(self, cxx: bool) -> &'static str {
        let gcc = [["gcc", "g++"], ["aarch64-linux-gnu-gcc", "aarch64-linux-gnu-g++"]][self.machine as usize];
        [gcc, ["clang-22", "clang++-22"]][self.compiler as usize][usize::from(cxx)]
    }

    pub fn strip(self) -> &'static str {
        ["strip", "aarch64-linux-gnu-strip"][self.machine as usize]
    }

    /// A command that runs a program for this toolchain's machine.
    pub fn run(self, program: &Path) -> Command {
        match self.machine {
            Machine::X86_64 => command![program],
            // The architected algorithm for signing pointers is slow to emulate.
            Machine::AArch64 => {
                command!["qemu-aarch64", "-cpu", "max,pauth-impdef=on", "-L", "/usr/aarch64-linux-gnu", program]
            }
        }
    }

    /// The driver's arguments that choose the linker and the machine.
    pub fn linker_arguments(self) -> Vec<String> {
        let search = (self.linker == Linker::Lld).then(|| format!("-B{LLVM_BIN}"));
        let is_cross = (self.machine, self.compiler) == (Machine::AArch64, Compiler::Clang);
        let target = is_cross.then(|| "--target=aarch64-linux-gnu".into());
        search.into_iter().chain(target).chain([format!("-fuse-ld={}", WORDS[1][self.linker as usize])]).collect()
    }

    /// The driver's arguments that make an executable position-independent or not, and static or not.
    pub fn pie_arguments(self) -> [&'static str; 2] {
        match (self.pie, self.linking) {
            (true, Linking::Dynamic) => ["-fPIE", "-pie"],
            (true, Linking::Static) => ["-fPIE", "-static-pie"],
            (false, Linking::Dynamic) => ["-fno-pie", "-no-pie"],
            (false, Linking::Static) => ["-fno-pie", "-static"],
        }
    }

    /// The driver's arguments that choose the run-time libraries.
    pub fn runtime_arguments(self, cxx: bool) -> Vec<String> {
        let own: &[&str] = match self.runtime {
            Runtime::Gnu => return Vec::new(),
            Runtime::CompilerRt => &["--unwindlib=libgcc"],
            Runtime::Llvm if cxx => &["--unwindlib=libunwind", "-stdlib=libc++"],
            Runtime::Llvm => &["--unwindlib=libunwind"],
        };
        let mut arguments: Vec<_> = ["--rtlib=compiler-rt"].iter().chain(own).map(ToString::to_string).collect();
        if self.machine == Machine::AArch64 {
            let libraries = cross("usr/lib/aarch64-linux-gnu");
            arguments.push(format!("-resource-dir={}", cross("usr/lib/llvm-22/lib/clang/22").display()));
            arguments.push(format!("-L{}", libraries.display()));
            // The start-up code of a static PIE aborts if the file has a search path.
            if self.linking == Linking::Dynamic {
                arguments.push(format!("-Wl,--disable-new-dtags,-rpath,{}", libraries.display()));
            }
        }
        arguments
    }

    /// The driver's arguments for branch protection. The start files are our own, so that the loader enforces it.
    /// A static C library has none to enforce.
    pub fn protection_arguments(self) -> Vec<String> {
        let mut arguments = Vec::new();
        if self.is_protected {
            arguments.push("-mbranch-protection=standard".into());
        }
        if self.is_protected && self.linking == Linking::Dynamic {
            let start = testbin("aarch64/support/start.S").display().to_string();
            arguments.extend(["-mno-outline-atomics".into(), "-nostartfiles".into(), start]);
        }
        arguments
    }

    /// A command that compiles and links an executable at `-O2`, once it is given sources and `-o`.
    pub fn command(self, cxx: bool) -> Command {
        let mut command = command![self.driver(cxx), "-O2"];
        command.args(self.linker_arguments()).args(self.pie_arguments()).args(self.runtime_arguments(cxx));
        command.arg("-I").arg(testbin("include")).args(self.protection_arguments());
        command
    }
}

/// The row of a word in [`WORDS`], and its place there.
fn meaning(word: &str) -> (usize, usize) {
    let place = |(row, words): (usize, &&[&str])| Some((row, words.iter().position(|known| *known == word.trim())?));
    WORDS.iter().enumerate().find_map(place).unwrap_or_else(|| panic!("{word:?} is none of the words {WORDS:?}"))
}

impl fmt::Display for Toolchain {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let words: Vec<_> = WORDS.iter().zip(self.choices()).map(|(row, value)| row[value]).collect();
        out.write_str(&words.join("+"))
    }
}
