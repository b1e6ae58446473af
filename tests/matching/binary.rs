//! A test program, and the counts that profiles put on it.

use std::fs;
use std::path::{Path, PathBuf};

use iced_x86::Decoder;
use relayout::{Format, Input, Merge, Monitor};
use serde_json::Value;

use crate::common::*;
use crate::native::{self, Function};

pub const SOURCES: [&str; 3] = ["main.cpp", "left.cpp", "right.cpp"];
pub const RELINKED: [&str; 3] = ["main.cpp", "right.cpp", "left.cpp"];
pub const GCC: &str = "g++ -O2 -g -Wl,--emit-relocs,--build-id";
pub const CLANG: &str = "clang++-22 -O2 -g -ffunction-sections -fuse-ld=lld";
pub const BLOCK_MAP: &str = "-fbasic-block-address-map -mllvm -emit-bb-hash";
pub const STEP: &str = "_ZL4stepjj";

pub struct Binary {
    pub path: PathBuf,
    /// As `inspect` lists them.
    pub functions: Vec<Value>,
}

/// The counts that profiles put on a binary, and what `inspect` reports of that.
pub struct Matching {
    pub functions: Vec<Function>,
    pub report: Value,
    pub share_matched: f64,
}

impl Binary {
    pub fn open(path: PathBuf) -> Binary {
        let functions = relayout!["inspect", &path, "--json"].json()["functions"].as_array().unwrap().clone();
        Binary { path, functions }
    }

    /// Runs `compiler` in a copy of `testbins/profiles/CASE`, with a statement added to the sample if `is_edited`.
    pub fn build(folder: PathBuf, case: &str, compiler: &str, is_edited: bool) -> Binary {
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

    pub fn sample(folder: PathBuf, compiler: &str, sources: [&str; 3]) -> Binary {
        Binary::build(folder, "sample", &format!("{compiler} {}", sources.join(" ")), false)
    }

    pub fn edited_sample(folder: PathBuf, compiler: &str) -> Binary {
        Binary::build(folder, "sample", &format!("{compiler} {}", SOURCES.join(" ")), true)
    }

    pub fn stripped(&self) -> Binary {
        let path = with_suffix(&self.path, ".stripped");
        command!["strip", &self.path, "-o", &path].ok();
        Binary::open(path)
    }

    pub fn train(&self) -> PathBuf {
        train(&self.path, &[])
    }

    /// The path of BOLT's own counts.
    pub fn train_with_bolt(&self) -> PathBuf {
        let (counting, fdata) = (with_suffix(&self.path, ".bolt"), with_suffix(&self.path, ".fdata"));
        self.bolt(&["-instrument", "-instrumentation-file", fdata.to_str().unwrap(), "-o", counting.to_str().unwrap()]);
        command![counting].ok();
        fdata
    }

    /// All that BOLT printed.
    pub fn bolt(&self, arguments: &[&str]) -> String {
        let outcome = command![Path::new(LLVM_BIN).join("llvm-bolt"), &self.path].args(arguments).outcome();
        assert!(outcome.status.success(), "{outcome}");
        outcome.to_string()
    }

    /// Writes a file beside the binary.
    pub fn file(&self, suffix: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = with_suffix(&self.path, suffix);
        fs::write(&path, content).unwrap();
        path
    }

    /// The sum of the inputs, converted to a format by way of this binary.
    pub fn export(&self, inputs: Vec<Input>, profiled: Option<&Binary>, format: Format) -> Result<Vec<u8>, String> {
        let mut job = Merge::new(inputs, with_suffix(&self.path, ".exported"));
        (job.binary, job.format) = (Some(self.path.clone()), format);
        job.profiled = profiled.map(|profiled| profiled.path.clone());
        job.run(&Monitor::default()).map(|_| fs::read(&job.output).unwrap()).map_err(|error| format!("{error:#}"))
    }

    pub fn convert(&self, profile: &Path, format: Format) -> PathBuf {
        self.file(&format!(".our-{format}"), self.export(vec![Input::new(profile)], None, format).unwrap())
    }

    pub fn error(&self, profile: impl AsRef<[u8]>) -> String {
        self.export(vec![Input::new(self.file(".bad", profile))], None, Format::Native).unwrap_err()
    }

    pub fn matched(&self, profile: &Path) -> Matching {
        self.matched_from(&[profile], None)
    }

    pub fn matched_from(&self, profiles: &[&Path], profiled: Option<&Binary>) -> Matching {
        let exported = self.export(profiles.iter().map(Input::new).collect(), profiled, Format::Native).unwrap();
        let mut inspect = relayout!["inspect", &self.path, "--json"];
        inspect.args(profiles.iter().flat_map(|profile| [Path::new("-p"), profile]));
        inspect.args(profiled.iter().flat_map(|profiled| [Path::new("--profiled"), &profiled.path]));
        let mut inspection = inspect.json();
        let share_matched = inspection["profile_share_matched"].as_f64().unwrap();
        Matching { functions: native::graphs(&exported), report: inspection["matching"].take(), share_matched }
    }

    /// The function called `NAME` or `FILE:NAME`.
    pub fn address(&self, name: &str) -> u64 {
        let (file, name) = name.split_once(':').map_or((None, name), |(file, name)| (Some(file), name));
        let is_it = |function: &&Value| function["name"] == name && file.is_none_or(|file| function["file"] == file);
        let [found] = self.functions.iter().filter(is_it).collect::<Vec<_>>()[..] else { panic!("not one {name}") };
        found["address"].as_u64().unwrap()
    }

    /// The instructions of each block.
    pub fn code(&self, function: &Function) -> Vec<Vec<iced_x86::Instruction>> {
        let own = self.functions.iter().find(|own| own["address"] == function.address).unwrap();
        let regions = [own].into_iter().chain(own["fragments"].as_array().unwrap());
        let addresses =
            regions.flat_map(|it| (it["address"].as_u64().unwrap()..).take(it["size"].as_u64().unwrap() as _));
        let (addresses, image) = (addresses.collect::<Vec<_>>(), Image::read(&self.path));
        let decode = |block: &native::Block| {
            let address = addresses[block.offset as usize];
            let code = &image.bytes[image.offsets(&(address..address + 1)).start..];
            Decoder::with_ip(64, code, address, 0).into_iter().take(block.instructions as usize).collect()
        };
        function.blocks.iter().map(decode).collect()
    }

    pub fn counts<'a>(&self, matching: &'a Matching, name: &str) -> Option<&'a Function> {
        matching.functions.iter().find(|function| function.address == self.address(name))
    }

    pub fn entries(&self, matching: &Matching, name: &str) -> u64 {
        self.counts(matching, name).map_or(0, |function| function.entries)
    }

    pub fn calls(&self, matching: &Matching, caller: &str, callee: &str) -> u64 {
        let calls = self.counts(matching, caller).unwrap().calls.iter();
        calls
            .filter(|call| matching.functions.get(call.2).is_some_and(|it| it.address == self.address(callee)))
            .map(|call| call.3)
            .sum()
    }

    /// The entries of the sample's two functions called `step`.
    pub fn steps(&self, matching: &Matching) -> [u64; 2] {
        ["left.cpp", "right.cpp"].map(|file| self.entries(matching, &format!("{file}:{STEP}")))
    }

    /// Requires the same counts in the sample's hot functions.
    #[track_caller]
    pub fn assert_same_counts(&self, found: &Matching, expected: &Matching) {
        for name in [&format!("left.cpp:{STEP}"), &format!("right.cpp:{STEP}"), "_Z8run_leftj", "_Z4spinjj", "main"] {
            let counts = |matching| self.counts(matching, name).map(|own| (own.entries, &own.blocks, &own.edges));
            assert!(counts(expected).is_some());
            assert_eq!(counts(found), counts(expected), "{name}");
        }
    }
}
