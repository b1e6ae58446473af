//! Random programs from Csmith, laid out by random profiles, print the checksum that they printed before.
//!
//! `RANDOM_PROGRAMS=1000` tries more of them, and `RANDOM_SEED=N` starts at another seed.

#[macro_use]
mod common;

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use common::*;
use fastrand::Rng;
use goblin::elf::sym::STB_LOCAL;
use iced_x86::{Decoder, DecoderOptions, FlowControl};

const LEVELS: [&str; 6] = ["-O0", "-O1", "-O2", "-O3", "-Os", "-O2 -fno-inline"];

struct Function {
    /// As fdata spells it.
    name: String,
    start: u64,
    end: u64,
}

fn functions(image: &Image) -> Vec<Function> {
    let elf = image.elf();
    let defined = elf.syms.iter().filter(|symbol| symbol.is_function() && symbol.st_size > 0 && !symbol.is_import());
    let function = |symbol: goblin::elf::Sym| Function {
        name: format!("{}{}", &elf.strtab[symbol.st_name], if symbol.st_bind() == STB_LOCAL { "/1" } else { "" }),
        start: symbol.st_value,
        end: symbol.st_value + symbol.st_size,
    };
    defined.map(function).collect()
}

/// Each direct call, jump and side of a branch in some code: where it is, and where it goes.
type Transfers = fn(&[u8], u64) -> Vec<(u64, u64)>;

fn x86_transfers(code: &[u8], address: u64) -> Vec<(u64, u64)> {
    let targets = |instruction: iced_x86::Instruction| {
        let count = match instruction.flow_control() {
            FlowControl::ConditionalBranch => 2,
            FlowControl::UnconditionalBranch | FlowControl::Call => 1,
            _ => 0,
        };
        [instruction.near_branch64(), instruction.next_ip()].map(|to| (instruction.ip(), to)).into_iter().take(count)
    };
    Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter().flat_map(targets).collect()
}

fn arm_transfers(code: &[u8], address: u64) -> Vec<(u64, u64)> {
    let targets = |(word, at): (&[u8; 4], u64)| {
        let word = i32::from_le_bytes(*word);
        let (distance, count) = match word >> 24 & 0x7f {
            0x14..=0x17 => (word << 6 >> 6, 1),
            0x34 | 0x35 | 0x54 => (word << 8 >> 13, 2),
            0x36 | 0x37 => (word << 13 >> 18, 2),
            _ => (0, 0),
        };
        [distance, 1].map(|words| (at, at.wrapping_add_signed(4 * i64::from(words)))).into_iter().take(count)
    };
    code.as_chunks().0.iter().zip((address..).step_by(4)).flat_map(targets).collect()
}

/// An fdata profile that gives the branches and calls of the program counts that no run could produce.
fn random_profile(image: &Image, transfers: Transfers, rng: &mut Rng) -> String {
    let functions = functions(image);
    let place = |address: u64| {
        let function = functions.iter().find(|function| (function.start..function.end).contains(&address))?;
        Some(format!("1 {} {:x}", function.name, address - function.start))
    };
    let share_cold = rng.f32() * 0.7;
    let mut profile = String::from("0 [unknown] 0 1 main 0 0 1\n");
    for function in &functions {
        let code = &image.bytes[image.offsets(&(function.start..function.end))];
        for (from, to) in transfers(code, function.start) {
            if let Some(to) = place(to).filter(|_| rng.f32() > share_cold) {
                let magnitude = rng.u32(1..40);
                writeln!(profile, "{} {to} 0 {}", place(from).unwrap(), rng.u64(1..1 << magnitude)).unwrap();
            }
        }
    }
    profile
}

/// Builds a random program that ends soon, and returns it with its output. About one in ten never ends.
fn random_program(rng: &mut Rng, toolchain: Toolchain, dir: &Path) -> (PathBuf, String) {
    let (source, program) = (dir.join("random.c"), dir.join("prog"));
    for _ in 0..20 {
        let seed = rng.u32(..).to_string();
        command!["csmith", "--seed", seed, "--max-funcs", "6", "--output", source].current_dir(dir).ok();
        let mut compile = toolchain.command(false);
        compile.args(LEVELS[rng.usize(..LEVELS.len())].split(' ')).args(["-w", "-I/usr/include/csmith", "-o"]);
        compile.arg(&program).arg(&source).ok();
        let run = toolchain.run(&program);
        let outcome = command!["prlimit", "--cpu=1", run.get_program()].args(run.get_args()).outcome();
        if outcome.status.success() {
            return (program, outcome.stdout);
        }
    }
    panic!("none of these programs ends");
}

fn check(seed: u64, toolchains: &[Toolchain], transfers: Transfers) {
    let (dir, mut rng) = (Scratch::new(), Rng::with_seed(seed));
    let toolchain = toolchains[rng.usize(..toolchains.len())];
    let (program, expected) = random_program(&mut rng, toolchain, &dir);
    let assert_same = |rewritten: &Path| {
        assert_eq!(toolchain.run(rewritten).ok(), expected, "the output of {}", rewritten.display());
        assert_new_code_runs(rewritten, |rewritten| toolchain.run(rewritten));
    };
    let mut profiles = vec![dir.join("counted")];
    instrument(&program, &dir.join("counting"), &profiles[0]);
    assert_same(&dir.join("counting"));
    for name in ["first.fdata", "second.fdata", "third.fdata"] {
        fs::write(dir.join(name), random_profile(&Image::read(&program), transfers, &mut rng)).unwrap();
        profiles.push(dir.join(name));
    }
    for profile in profiles {
        let output = with_suffix(&profile, ".optimized");
        assert_is_verified(&optimize(&program, &profile, &output));
        assert_same(&output);
    }
}

fn check_all(toolchains: &[Toolchain], transfers: Transfers) {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse::<u64>().unwrap());
    let first = setting("RANDOM_SEED", 0);
    let seeds: Vec<u64> = (first..first + setting("RANDOM_PROGRAMS", 12)).collect();
    for_each_in_parallel(&seeds, |seed| format!("RANDOM_SEED={seed}"), |&seed| check(seed, toolchains, transfers));
}

#[test]
fn random_layouts_of_random_programs_keep_their_checksums() {
    check_all(&x86_builds(), x86_transfers);
}

#[test]
fn so_do_those_for_aarch64() {
    check_all(&arm_builds(&[]), arm_transfers);
}
