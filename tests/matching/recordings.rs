//! Recordings as samplers make them, with all that gets into real ones.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::{fs, ptr};

use iced_x86::{Decoder, FlowControl, Instruction, Mnemonic, OpKind};
use relayout::Format;

use crate::binary::*;
use crate::common::*;
use crate::native::{self, perf};

const ANY: u64 = 1 << 3;
const ANY_CALL: u64 = 1 << 4;
const CONDITIONAL: u64 = 1 << 10;
const KERNEL: u64 = 0xffff_ffff_8100_0000;
const WRONG_PATH: u64 = 1 << 24;

/// A program, and every instruction that it executed.
struct Traced {
    binary: Binary,
    steps: Vec<Instruction>,
}

fn step_through(program: &Path) -> Vec<u64> {
    let none = ptr::null_mut::<u8>;
    // SAFETY: the closure makes one system call, and the pointers are to live values.
    unsafe {
        let be_traced = move || {
            libc::ptrace(libc::PTRACE_TRACEME, 0, none(), none());
            Ok(())
        };
        #[expect(clippy::zombie_processes, reason = "waitpid reaps it")]
        let child = command![program].pre_exec(be_traced).spawn().unwrap();
        let (process, mut status, mut addresses) = (child.id() as i32, 0, Vec::new());
        while libc::waitpid(process, &mut status, 0) == process && libc::WIFSTOPPED(status) {
            assert_eq!(libc::WSTOPSIG(status), libc::SIGTRAP);
            addresses.push(libc::ptrace(libc::PTRACE_PEEKUSER, process, 8 * libc::RIP as usize, none()) as u64);
            libc::ptrace(libc::PTRACE_SINGLESTEP, process, none(), none());
        }
        addresses
    }
}

impl Traced {
    fn new(dir: &Scratch) -> Self {
        Self::of(Binary::build(dir.join("a"), "traced", "gcc -O2 -static -nostdlib main.c", false))
    }

    fn of(binary: Binary) -> Self {
        let image = Image::read(&binary.path);
        let decode = |at| Decoder::with_ip(64, &image.bytes[image.offsets(&(at..at + 1)).start..], at, 0).decode();
        Self { steps: step_through(&binary.path).into_iter().map(decode).collect(), binary }
    }

    /// A sample after every 50 instructions or so, with the last 16 taken branches that pass `filter`. `disturb` may
    /// add entries before an instruction.
    fn record(&self, filter: u64, mut disturb: impl FnMut(usize, u64) -> Vec<[u64; 3]>) -> PathBuf {
        let page = self.steps[0].ip() & !0xfff;
        let offset = Image::read(&self.binary.path).offsets(&(page..page + 1)).start as u64;
        let mut records = perf::map(0, 1, [page, offset], self.binary.path.to_str().unwrap());
        let (mut stack, mut random) = (Vec::new(), fastrand::Rng::with_seed(1));
        for (index, [this, next]) in self.steps.array_windows().enumerate() {
            stack.extend(disturb(index, this.ip()));
            let kind = match this.flow_control() {
                FlowControl::Call => ANY_CALL,
                FlowControl::ConditionalBranch => CONDITIONAL,
                _ => 0,
            };
            stack.extend((next.ip() != this.next_ip() && filter & (kind | ANY) != 0).then_some([
                this.ip(),
                next.ip(),
                0,
            ]));
            if random.u8(..50) == 0 {
                records.extend(perf::sample(1, 1, next.ip(), &Vec::from_iter(stack.iter().rev().take(16).copied())));
            }
        }
        self.binary.file(".perf", perf::piped(&perf::event(filter), &records))
    }

    /// Every taken branch, with the run before it.
    fn whole(&self) -> PathBuf {
        let (mut start, mut text) = (self.steps[0].ip(), String::new());
        for [this, next] in self.steps.array_windows() {
            if next.ip() != this.next_ip() || this.mnemonic() == Mnemonic::Jmp {
                text += &format!("F {start:x} {0:x} 1\nB {0:x} {1:x} 1 0\n", this.ip(), next.ip());
                start = next.ip();
            }
        }
        self.binary.file(".whole", text)
    }

    fn clean(&self, filter: u64) -> PathBuf {
        self.record(filter, |_, _| Vec::new())
    }

    /// Requires the calls of `hottest` to be as frequent as they really are, within a quarter of its entries.
    #[track_caller]
    fn assert_is_plausible(&self, matching: &Matching) {
        let entries = self.binary.entries(matching, "hottest") as f64;
        for (callee, expected) in [("often", 7.0 / 8.0), ("seldom", 1.0 / 16.0), ("never", 0.0)] {
            let share = self.binary.calls(matching, "hottest", callee) as f64 / entries;
            assert!((share - expected).abs() < 0.25, "{callee}: {share}");
        }
        assert_eq!(matching.share_matched, 1.0);
    }
}

#[test]
fn a_dense_recording_gets_no_edge_that_never_ran() {
    let dir = Scratch::new();
    let traced = Traced::new(&dir);
    let matching = traced.binary.matched(&traced.clean(ANY));
    traced.assert_is_plausible(&matching);
    for function in &matching.functions {
        let starts: Vec<_> = function.blocks.iter().map(|block| function.address + block.offset).collect();
        let code = Image::read(&traced.binary.path).symbols(&function.name).remove(0);
        let steps: Vec<_> = traced.steps.iter().filter(|inst| code.contains(&inst.ip())).collect();
        let taken = steps.array_windows().filter_map(|[this, next]| {
            Some((starts.iter().rposition(|&start| start <= this.ip())?, starts.binary_search(&next.ip()).ok()?))
        });
        let taken: BTreeSet<_> = taken.collect();
        for &(from, to, count) in &function.edges {
            assert!(count == 0 || taken.contains(&(from, to)), "{}: {from} to {to} got {count}", function.name);
        }
    }
    assert_eq!(traced.binary.entries(&matching, "never"), 0);
}

#[test]
fn a_trace_of_the_optimized_binary_gives_the_counts_of_the_original() {
    let dir = Scratch::new();
    for (name, compiler) in [("a", "gcc -O2"), ("b", "gcc -Os -fcf-protection -fno-pie"), ("c", "clang-22 -O2")] {
        let compiler = format!("{compiler} -static -nostdlib -Wl,--build-id main.c");
        let original = Traced::of(Binary::build(dir.join(name), "rewritten", &compiler, false));
        let (binary, output) = (&original.binary, with_suffix(&original.binary.path, ".optimized"));
        optimize(&binary.path, &original.whole(), &output);
        let optimized = Traced::of(Binary::open(output));
        let expected = binary.matched(&original.whole());
        // A switch is not inlined, so its calls count on neither side.
        let switches = binary.entries(&expected, "choose") as usize;
        let calls = |it: &Traced| it.steps.iter().filter(|inst| inst.mnemonic() == Mnemonic::Call).count() - switches;
        assert!(2 * calls(&optimized) < calls(&original), "{compiler}: little was inlined");

        let found = binary.matched_from(&[&optimized.whole()], Some(&optimized.binary));
        assert_eq!(found.functions.len(), expected.functions.len(), "{compiler}");
        for (found, expected) in found.functions.iter().zip(&expected.functions).filter(|it| it.1.name != "_start") {
            let counts = |own: &native::Function| (own.entries, own.edges.clone(), own.calls.clone());
            assert_eq!(counts(found), counts(expected), "{compiler}: {}", expected.name);
        }
    }
}

#[test]
fn interruptions_and_wrong_paths_are_no_branches() {
    const ABORT: u64 = 1 << 3;
    let dir = Scratch::new();
    let traced = Traced::new(&dir);
    let (binary, never) = (&traced.binary, traced.binary.address("never"));
    let recording = traced.record(ANY, |index, at| match index % 101 {
        0 => vec![[at, KERNEL, 0], [KERNEL + 8, KERNEL + 64, 0], [KERNEL + 99, at, 0]],
        30 => vec![[at, never, WRONG_PATH]],
        60 => vec![[at, at, ABORT]],
        _ => Vec::new(),
    });
    let matching = binary.matched(&recording);
    traced.assert_is_plausible(&matching);
    assert_eq!((binary.entries(&matching, "never"), &matching.report["functions_changed"]), (0, &0.into()));
}

#[test]
fn misfits_count_by_their_weight() {
    let dir = Scratch::new();
    let traced = Traced::new(&dir);
    let binary = &traced.binary;
    let is_plain = |inst: &&Instruction| inst.flow_control() == FlowControl::Next;
    let hottest = binary.address("hottest")..binary.address("_start");
    let plain: BTreeSet<u64> = traced.steps.iter().filter(is_plain).map(Instruction::ip).collect();
    let strays = |count| plain.range(hottest.clone()).map(|at| format!("B {at:x} X:0 {count} 0\n")).collect::<String>();
    assert!(strays(1).lines().count() > 10);
    let by_address = |[this, next]: &[Instruction; 2]| match next.ip() == this.next_ip() {
        true => format!("F {:x} {:x} 1\n", this.ip(), next.ip()),
        false => format!("B {:x} {:x} 1 0\n", this.ip(), next.ip()),
    };
    let clean: String = traced.steps.array_windows().map(by_address).collect();
    traced.assert_is_plausible(&binary.matched(&binary.file(".few", clean.clone() + &strays(1))));

    let discarded = binary.matched(&binary.file(".many", clean + &strays(1000)));
    assert_eq!(discarded.report["hottest_unmatched"][0]["name"], "hottest");
    assert!(discarded.share_matched < 0.5, "{}", discarded.share_matched);
}

#[test]
fn filtered_stacks_are_no_traces() {
    let dir = Scratch::new();
    let traced = Traced::new(&dir);
    for filter in [ANY_CALL, CONDITIONAL] {
        let (recording, stored) = (traced.clean(filter), dir.join("stored"));
        relayout!["merge", recording, "-o", stored].ok();
        assert_eq!(native::decode(&fs::read(&stored).unwrap())["recordings"][0][5], serde_json::json!([]), "no runs");
        traced.assert_is_plausible(&traced.binary.matched(&recording));
    }
}

#[test]
fn a_sampled_profile_stays_sampled() {
    let dir = Scratch::new();
    let traced = Traced::new(&dir);
    let (binary, stored) = (&traced.binary, dir.join("stored"));
    let is_sampled = |profile: &Path| {
        relayout!["merge", profile, "-o", stored].ok();
        native::decode(&fs::read(&stored).unwrap())["inputs"] == serde_json::json!([0, 0, 1, 1])
    };
    let mut profile = traced.clean(ANY);
    let expected = binary.calls(&binary.matched(&profile), "hottest", "often");
    for format in [Format::Fdata, Format::Yaml, Format::Native, Format::Yaml, Format::Fdata] {
        profile = binary.convert(&profile, format);
        assert!(is_sampled(&profile), "{format}");
        assert_eq!(binary.calls(&binary.matched(&profile), "hottest", "often"), expected, "{format}");
    }
    // Counts that happen to add up have only the mark to go by, which BOLT has to put up with and pass on.
    let sample = Binary::sample(dir.join("b"), GCC, SOURCES);
    let records = sample.file(".branches", crate::branch_records(&sample, &sample.matched(&sample.train())));
    let fdata = sample.convert(&records, Format::Fdata);
    let log = sample.bolt(&["-data", fdata.to_str().unwrap(), "-o", "/dev/null"]);
    assert!(!log.contains("stale") && !log.contains("invalid") && log.contains("non-empty execution profile"), "{log}");
    let merged = command![Path::new(LLVM_BIN).join("merge-fdata"), &fdata, &fdata].ok();
    assert!(is_sampled(&sample.file(".merged", merged)) && is_sampled(&sample.convert(&records, Format::Yaml)));
    assert!(!is_sampled(&sample.train_with_bolt()));
}

#[test]
fn the_folder_of_a_threaded_perf_is_one_recording() {
    let dir = Scratch::new();
    let binary = Binary::build(dir.join("a"), "lines", "gcc -O2 main.c", false);
    for (name, options) in [("plain", &[][..]), ("compressed", &["-z"])] {
        let folder = dir.folder(name).join("samples");
        let mut perf = command!["perf", "record", "-qN", "--threads", "-e", "cpu-clock:u", "-o", &folder];
        perf.args(options).arg(&binary.path).arg("20000000").ok();
        for input in [dir.join(name), folder.join("data"), folder] {
            assert!(binary.entries(&binary.matched(&input), "pick") > 0, "{input:?}");
        }
    }
}

#[test]
fn timer_samples_become_edge_counts_with_skid_and_without() {
    let dir = Scratch::new();
    let traced = Traced::new(&dir);
    for seed in 0..6 {
        let (mut random, has_skid) = (fastrand::Rng::with_seed(seed), seed % 2 == 0);
        let sample = |[before, this, next]: &[Instruction; 3]| {
            let is_load = this.op_kinds().skip(1).any(|kind| kind == OpKind::Memory);
            let wait = 1 + 3 * u32::from(is_load) + 6 * u32::from(this.ip() != before.next_ip());
            let (at, time) = if has_skid { (next, wait) } else { (this, 3) };
            (random.u32(..60) < time).then(|| format!("S {:x} 1\n", at.ip()))
        };
        let samples =
            traced.binary.file(".samples", traced.steps.array_windows().filter_map(sample).collect::<String>());
        traced.assert_is_plausible(&traced.binary.matched(&samples));
    }
}

#[test]
fn absurd_samples_leave_the_counts_consistent() {
    let dir = Scratch::new();
    let traced = Traced::new(&dir);
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..30 {
        let hits = random.usize(1..12);
        let mut sample =
            |_| format!("S {:x} {}\n", random.choice(&traced.steps).unwrap().ip(), u64::MAX >> random.u32(..64));
        let matching =
            traced.binary.matched(&traced.binary.file(".samples", (0..hits).map(&mut sample).collect::<String>()));
        assert_eq!(matching.share_matched, 1.0);
        for native::Function { blocks, edges, .. } in &matching.functions {
            assert!(edges.iter().all(|&(from, to, count)| blocks[from].count.min(blocks[to].count) >= count));
        }
    }
}
