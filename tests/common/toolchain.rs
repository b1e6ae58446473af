//! The compilers and linkers that test programs are built with.

use std::fmt;
use std::path::Path;
use std::process::Command;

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
pub struct Toolchain {
    pub machine: Machine,
    pub compiler: Compiler,
    pub linker: Linker,
    pub pie: bool,
}

impl Toolchain {
    /// What plain `cc` does on Debian.
    pub const DEFAULT: Toolchain =
        Toolchain { machine: Machine::X86_64, compiler: Compiler::Gcc, linker: Linker::Bfd, pie: true };

    /// Every combination for x86-64, or those that match `$TOOLCHAINS` if it is set.
    pub fn chosen() -> Vec<Toolchain> {
        let pattern = std::env::var("TOOLCHAINS").ok();
        let mut all = Vec::new();
        for compiler in [Compiler::Gcc, Compiler::Clang] {
            for linker in [Linker::Bfd, Linker::Gold, Linker::Lld, Linker::Mold] {
                all.extend([true, false].map(|pie| Toolchain { compiler, linker, pie, ..Toolchain::DEFAULT }));
            }
        }
        all.retain(|toolchain| pattern.as_ref().is_none_or(|pattern| toolchain.matches(pattern)));
        all
    }

    fn words(self) -> [&'static str; 4] {
        [
            ["gcc", "clang"][self.compiler as usize],
            ["bfd", "gold", "lld", "mold"][self.linker as usize],
            if self.pie { "pie" } else { "nopie" },
            ["x86", "arm"][self.machine as usize],
        ]
    }

    /// A pattern such as `gold,clang+pie` lists alternatives, each of which joins the words that must all apply.
    pub fn matches(self, pattern: &str) -> bool {
        pattern.split(',').any(|choice| choice.split('+').all(|word| self.words().contains(&word.trim())))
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
        search.into_iter().chain(target).chain([format!("-fuse-ld={}", self.words()[1])]).collect()
    }

    /// The driver's arguments that make an executable position-independent or not.
    pub fn pie_arguments(self) -> [&'static str; 2] {
        if self.pie { ["-fPIE", "-pie"] } else { ["-fno-pie", "-no-pie"] }
    }

    /// A command that compiles and links an executable at `-O2`, once it is given sources and `-o`.
    pub fn command(self, cxx: bool) -> Command {
        let mut command = command![self.driver(cxx), "-O2"];
        command.args(self.linker_arguments()).args(self.pie_arguments());
        command
    }
}

impl fmt::Display for Toolchain {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.words().join("+"))
    }
}
