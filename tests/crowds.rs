//! Threads and forks count exactly however many come and go, and whatever becomes of their rights or their profile.

#[macro_use]
mod common;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Command;

use common::*;

/// `testbins/programs/crowd`, with all its binaries counting into one profile.
struct Crowd {
    dir: Scratch,
    toolchain: Toolchain,
    binaries: Vec<String>,
    profile: PathBuf,
}

impl Crowd {
    fn of(case: Case, toolchain: &str, options: &[&str]) -> Crowd {
        let (dir, toolchain) = (Scratch::new(), Toolchain::named(toolchain));
        case.build(toolchain, &dir.join("original"));
        let (binaries, profile) = (case.binaries(), dir.join("profile"));
        for binary in &binaries {
            let original = dir.join("original").join(binary);
            relayout!["instrument", original, "-o", dir.join(binary), "--profile", profile].args(options).ok();
        }
        Crowd { dir, toolchain, binaries, profile }
    }

    /// A dynamic one has a library and a plug-in.
    fn new(toolchain: &str) -> Crowd {
        let name = if toolchain.contains("static") { "programs/crowd" } else { "programs/crowd-libraries" };
        Crowd::of(Case::named(name), toolchain, &[])
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = self.toolchain.run(&self.dir.join("prog"));
        command.args(arguments.split(' ')).current_dir(&*self.dir);
        command
    }

    /// Returns the number of rounds.
    fn run(&self, arguments: &str) -> u64 {
        let outcome = self.command(arguments).outcome();
        assert!(outcome.status.success() && outcome.stderr.is_empty(), "{arguments}: {outcome}");
        outcome.stdout.trim().parse().unwrap()
    }

    #[track_caller]
    fn assert_rounds(&self, rounds: u64) {
        for binary in &self.binaries {
            let edges = edge_counts(&self.profile, &format!("in_{}", binary.trim_end_matches(".so")));
            assert_eq!(edges[0] + edges[1], rounds, "the ways out of the first block, in {binary}");
        }
    }

    /// What `merge` and `optimize` say about lost counts.
    fn warnings(&self) -> [String; 2] {
        let (original, output) = (self.dir.join("original/prog"), self.dir.join("output"));
        let optimize = relayout!["optimize", original, "-p", self.profile, "-o", self.dir.join("fast")];
        [relayout!["merge", self.profile, "-o", output], optimize].map(|mut command| {
            let outcome = command.outcome();
            assert!(outcome.status.success(), "{outcome}");
            outcome.stderr.lines().filter(|line| line.contains("too low")).collect()
        })
    }

    /// The most slots that any binary has used, as `docs/instrumentation.md` describes them.
    fn slots(&self) -> usize {
        // SAFETY: the programs have ended.
        let file = unsafe { memmap2::Mmap::map(&fs::File::open(&self.profile).unwrap()).unwrap() };
        let word = |at: usize| u64::from_le_bytes(file[at..at + 8].try_into().unwrap()) as usize;
        let records = std::iter::successors(Some(0), |&at| Some(at + word(at + 16)).filter(|&next| next < file.len()));
        let used =
            |at: usize| (1..word(at + 40)).take_while(|slot| word(at + 4096 + slot * word(at + 32)) != 0).count();
        records.filter(|&at| file[at + 7] == 2).map(used).max().unwrap()
    }
}

fn on(toolchains: &[&str], check: impl Fn(Crowd) + Sync) {
    for_each_in_parallel(toolchains, ToString::to_string, |toolchain| check(Crowd::new(toolchain)));
}

#[test]
fn each_thread_alive_has_a_slot_and_loses_nothing() {
    on(&["pie", "nopie", "static", "arm", "arm+static+nopie"], |crowd| {
        let rounds = crowd.run("500000 at-once=4") + crowd.run("3000 at-once=256");
        assert!((256..260).contains(&crowd.slots()), "{} slots", crowd.slots());
        crowd.assert_rounds(rounds);
    });
}

#[test]
fn threads_and_forks_that_have_ended_leave_their_slots_to_others() {
    on(&["pie", "static"], |crowd| {
        let rounds = crowd.run("30 in-turn=2000 wandering=3000 forks=1100");
        assert!(crowd.slots() < 8, "{} slots", crowd.slots());
        assert!(crowd.profile.metadata().unwrap().blocks() < 4096, "the unused slots take room");
        crowd.assert_rounds(rounds);
    });
}

/// Neither musl nor the emulator has the kernel watch a thread.
#[test]
fn slots_come_back_without_the_kernel_too() {
    let musl = Case::named("programs/crowd-musl");
    for crowd in [Crowd::of(musl, "nopie", &[]), Crowd::new("arm")] {
        let rounds = (0..4).map(|_| crowd.run("30 in-turn=300 at-once=6")).sum();
        assert!(crowd.slots() < 14, "{} slots", crowd.slots());
        crowd.assert_rounds(rounds);
    }
}

#[test]
fn a_plug_in_that_is_loaded_again_finds_its_slot() {
    let crowd = Crowd::new("pie");
    let rounds = crowd.run("30 reload=50 robust");
    assert!(crowd.slots() <= 2, "{} slots", crowd.slots());
    crowd.assert_rounds(rounds);
}

#[test]
fn the_counts_of_threads_survive_sigkill() {
    let crowd = Crowd::new("pie");
    assert_eq!(crowd.command("1000 at-once=5 kill").outcome().status.signal(), Some(libc::SIGKILL));
    crowd.assert_rounds(5000);
}

#[test]
fn thousands_of_threads_lose_nothing() {
    let crowd = Crowd::new("pie");
    crowd.assert_rounds(crowd.run("1000 at-once=2100"));
    assert_eq!(crowd.warnings(), ["", ""]);
}

#[test]
fn a_crowded_run_leaves_later_ones_more_slots() {
    let crowd = Crowd::of(Case::named("programs/crowd"), "pie", &[]);
    command!["prlimit", "--fsize=3000000", crowd.dir.join("prog"), "1000", "at-once=30"].ok();
    crowd.assert_rounds(30 * 1000 + crowd.run("1000 at-once=100"));
    assert!(crowd.slots() >= 100, "{} slots", crowd.slots());
}

#[test]
fn more_threads_than_slots_are_reported_unless_atomic() {
    for options in [&[][..], &["--atomic"]] {
        let crowd = Crowd::of(Case::named("programs/crowd"), "pie", options);
        // The limit leaves a few dozen slots, and the second run no room for more.
        let limited =
            || command!["prlimit", "--fsize=3000000", crowd.dir.join("prog"), "100000", "at-once=100"].outcome();
        assert!([limited(), limited()].iter().all(|outcome| outcome.status.success() && outcome.stderr.is_empty()));
        if options.is_empty() {
            let expected = format!("more than {} threads", crowd.slots());
            assert!(crowd.warnings().iter().all(|text| text.contains(&expected)), "{:?}", crowd.warnings());
        } else {
            assert_eq!(crowd.warnings(), ["", ""]);
            crowd.assert_rounds(2 * 100 * 100_000);
        }
    }
}

#[test]
fn training_is_exact_with_more_threads_than_slots() {
    let dir = Scratch::new();
    let (original, profile) = (Case::named("programs/crowd").build(Toolchain::DEFAULT, &dir), dir.join("profile"));
    let mut optimize = relayout!["optimize", original, "-o", dir.join("fast"), "--save-profile", profile];
    let outcome = optimize.args(["--", "prlimit", "--fsize=1000000", "{}", "200000", "at-once=100"]).outcome();
    assert!(outcome.status.success() && !outcome.stderr.contains("too low"), "{outcome}");
    assert_eq!(edge_counts(&profile, "in_prog")[..2].iter().sum::<u64>(), 100 * 200_000);
}

#[test]
fn a_program_keeps_the_segment_register_that_it_uses() {
    let crowd = Crowd::of(Case::named("programs/crowd").with_flags("-DOWN_SEGMENT"), "pie", &[]);
    crowd.assert_rounds(crowd.run("500000 segment work at-once=4"));
}

#[test]
fn a_confined_process_and_its_threads_and_children_are_counted() {
    on(&["pie", "static"], |crowd| crowd.assert_rounds(crowd.run("300000 confine work at-once=40 forks=4")));
}

#[test]
fn a_program_outlives_the_truncation_of_its_profile() {
    on(&["pie", "static", "arm"], |crowd| {
        for steps in [
            "work truncate=profile work at-once=3 forks=2",
            "handle fault truncate=profile at-once=3 fault",
            "block=0 truncate=profile at-once=3",
            "block=1 truncate=profile at-once=3",
        ] {
            assert!(crowd.run(&format!("1000 {steps}")) > 0);
        }
        crowd.assert_rounds(crowd.run("1000 work"));
    });
}

#[test]
fn a_program_that_starts_with_bus_errors_blocked_outlives_it_too() {
    let crowd = Crowd::new("pie");
    let steps = ["1000", "work", "truncate=profile", "work", "at-once=3"];
    command!["env", "--block-signal=BUS", "./prog"].args(steps).current_dir(&*crowd.dir).ok();
}

#[test]
fn other_bus_errors_go_where_they_would_have() {
    on(&["pie", "static", "arm"], |crowd| {
        for steps in [
            "1 fault",
            "1 raise",
            "1 unload fault",
            "1 block=0 fault",
            "1 block=1 fault",
            "1 block=1 let-through raise",
        ] {
            assert_eq!(crowd.command(steps).outcome().status.signal(), Some(libc::SIGBUS), "{steps}");
        }
        crowd.run("1 handle unload vfork fault");
        crowd.run("1 block=0 block=1 handle let-through fault");
    });
}

/// The emulator lets no program wait for this signal.
#[test]
fn a_blocked_bus_error_that_is_sent_stays_pending() {
    on(&["pie", "static"], |crowd| assert_eq!(crowd.run("1 pending handle pending let-through fault work"), 1));
}
