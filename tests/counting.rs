//! Counts are exact, however the instrumented program is started and however it ends.

#[macro_use]
mod common;

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::*;

/// Enough for processes to overlap, so that shared counters would lose increments.
const ROUNDS: u64 = 3_000_000;

const PROFILE_VARIABLE: &str = "RELAYOUT_PROFILE_FILE";

/// `testbins/programs/counter`, instrumented.
struct Counter {
    dir: Scratch,
    original: PathBuf,
    counting: PathBuf,
    profile: PathBuf,
}

impl Counter {
    fn with(flags: &str, options: &[&str]) -> Counter {
        let dir = Scratch::new();
        let original = Case::named("programs/counter").with_flags(flags).build(Toolchain::DEFAULT, &dir);
        let (counting, profile) = (dir.join("counting"), dir.join("profile"));
        relayout!["instrument", original, "-o", counting, "--profile", profile].args(options).ok();
        Counter { dir, original, counting, profile }
    }

    fn new() -> Counter {
        Counter::with("", &[])
    }

    fn command(&self, mode: &str) -> Command {
        command![self.counting, mode, ROUNDS.to_string()]
    }

    /// Requires the counts of exactly this many passes through the program's loop.
    #[track_caller]
    fn assert_passes(&self, passes: u64) {
        let counts = ["work", "counted", "by_pointer", "every_third"].map(|name| self.entries(name));
        assert_eq!(counts, [passes, passes * ROUNDS, passes * ROUNDS, passes * ROUNDS / 3]);
    }

    fn entries(&self, function: &str) -> u64 {
        entries(&self.original, &self.profile, function)
    }
}

#[test]
fn runs_add_up() {
    let counter = Counter::new();
    for runs in 1..=3 {
        counter.command("return").ok();
        counter.assert_passes(runs);
    }
}

#[test]
fn counts_survive_an_exit_without_handlers() {
    let counter = Counter::new();
    counter.command("_exit").ok();
    counter.assert_passes(1);
}

#[test]
fn counts_survive_sigkill() {
    let counter = Counter::new();
    assert_eq!(counter.command("kill").outcome().status.signal(), Some(libc::SIGKILL));
    counter.assert_passes(1);
    counter.command("return").ok();
    counter.assert_passes(2);
}

#[test]
fn counts_survive_exec() {
    let counter = Counter::new();
    counter.command("exec").ok();
    counter.assert_passes(2);
}

#[test]
fn forked_children_that_run_at_once_lose_nothing() {
    for flags in ["", "-static"] {
        let counter = Counter::with(flags, &[]);
        counter.command("fork").ok();
        counter.assert_passes(6);
    }
}

#[test]
fn processes_side_by_side_lose_nothing() {
    let counter = Counter::new();
    let children: Vec<_> = (0..40).map(|_| counter.command("return").spawn().unwrap()).collect();
    for mut child in children {
        assert!(child.wait().unwrap().success());
    }
    counter.assert_passes(40);
}

#[test]
fn the_profile_does_not_grow_with_the_number_of_runs() {
    let counter = Counter::new();
    let disk_use_after = |runs| {
        (0..runs).for_each(|_| drop(command![counter.counting, "return", "3"].ok()));
        let files = walkdir::WalkDir::new(&*counter.dir).into_iter();
        files.map(|file| fs::metadata(file.unwrap().path()).unwrap().blocks()).sum::<u64>()
    };
    assert_eq!(disk_use_after(5), disk_use_after(200));
    assert_eq!(counter.entries("counted"), 205 * 3);
}

#[test]
fn threads_lose_nothing() {
    for options in [&[][..], &["--atomic"]] {
        let counter = Counter::with("", options);
        counter.command("threads").ok();
        counter.assert_passes(5);
    }
}

#[test]
fn an_entry_that_needs_its_flags_finds_its_counters_too() {
    let dir = Scratch::new();
    let original = Case::named("programs/flags-at-entry").build(Toolchain::DEFAULT, &dir);
    assert_eq!(entries(&original, &train(&original, &[]), "counted"), 2 * ROUNDS);
}

/// A function of blocks that branch among themselves by the bits of a sequence, and the counts of the edges that it takes.
fn maze(name: &str, random: &mut fastrand::Rng) -> (String, Vec<u64>) {
    const BLOCKS: usize = 12;
    const PASSES: u64 = 50;
    let mut code =
        format!("{name}: .cfi_startproc; push %rbx; .cfi_def_cfa_offset 16; push %r12; .cfi_def_cfa_offset 24\n");
    code += &format!("mov $1,%ebx; mov ${PASSES},%r12d\n");
    // Each has a target, and the bit that it tests. Without one, it tests the sign that the block before has left.
    let mut branches = Vec::new();
    for block in 0..BLOCKS {
        let to = (block + 2 + random.usize(..BLOCKS)) % (BLOCKS + 1);
        let bit = (block == 0 || to <= block || random.u8(..4) > 0).then(|| random.u32(16..32));
        let call = ["", "", "call leaf;", "lea leaf(%rip),%rax; call *%rax;"][random.usize(..4)];
        code += &match bit {
            Some(bit) => {
                format!(".L{name}_{block}: {call} imul $69069,%ebx; inc %ebx; test ${},%ebx; jnz", 1u32 << bit)
            }
            None => format!(".L{name}_{block}: js"),
        };
        code += &format!(" .L{name}_{to}\n");
        branches.push((to, bit));
    }
    code += &format!(".L{name}_{BLOCKS}: dec %r12; jnz .L{name}_0; pop %r12; pop %rbx; ret; .cfi_endproc\n");
    code += &format!(".type {name},@function; .size {name},.-{name}\n");

    let (mut ways, mut state, mut is_negative) = ([[0; 2]; BLOCKS], 1u32, false);
    for _ in 0..PASSES {
        let mut block = 0;
        while let Some(&(to, bit)) = branches.get(block) {
            let is_taken = bit.map_or(is_negative, |bit| {
                state = state.wrapping_mul(69069).wrapping_add(1);
                state >> bit & 1 == 1
            });
            is_negative = bit.map_or(is_negative, |bit| is_taken && bit == 31);
            ways[block][usize::from(is_taken)] += 1;
            block = if is_taken { to } else { block + 1 };
        }
    }
    (code, [ways.as_flattened(), &[1, PASSES - 1, 1]].concat())
}

#[test]
fn every_edge_of_a_random_graph_has_its_count() {
    let (dir, mut random) = (Scratch::new(), fastrand::Rng::with_seed(3));
    let names: Vec<_> = (0..12).map(|number| format!("maze{number}")).collect();
    let (code, expected): (String, Vec<_>) = names.iter().map(|name| maze(name, &mut random)).unzip();
    let calls: String = names.iter().map(|name| format!("call {name}\n")).collect();
    let rest = ".globl main; .type main,@function; .type leaf,@function; leaf: ret; .size leaf,1";
    let (source, original) = (dir.join("mazes.s"), dir.join("mazes"));
    fs::write(&source, format!("{code}{rest}\nmain: {calls} xor %eax,%eax; ret; .size main,.-main\n")).unwrap();
    command!["gcc", "-z", "noexecstack", source, "-o", original].ok();
    let profile = train(&original, &[]);
    let sorted = |mut counts: Vec<u64>| {
        counts.retain(|&count| count > 0);
        counts.sort_unstable();
        counts
    };
    for (name, expected) in names.iter().zip(expected) {
        assert_eq!(sorted(edge_counts(&profile, name)), sorted(expected), "{name}");
    }
}

#[test]
fn an_interpreter_has_the_count_of_each_jump_to_each_label() {
    let builds = [("gcc", &[][..]), ("clang+nopie", &[]), ("gcc", &["--atomic"]), ("arm", &[])];
    for_each_in_parallel(
        &builds,
        |build| format!("{build:?}"),
        |&(toolchain, options)| {
            let (dir, toolchain) = (Scratch::new(), Toolchain::named(toolchain));
            let original = Case::named("programs/interpreter").build(toolchain, &dir);
            let (counting, profile) = (dir.join("counting"), dir.join("profile"));
            let summary =
                relayout!["instrument", original, "-o", counting, "-p", profile, "--json"].args(options).json();
            assert!(summary["counters"].as_u64().unwrap() > 110, "there is no matrix: {summary}");
            let pairs = toolchain.run(&counting).ok();
            let mut edges = edge_counts(&profile, "interpret");
            for count in pairs.lines().map(|line| line.parse::<u64>().unwrap()) {
                let edge =
                    edges.iter().position(|&edge| edge == count).unwrap_or_else(|| panic!("no {count} in {edges:?}"));
                edges.swap_remove(edge);
            }
            let summary = relayout!["optimize", original, "-o", dir.join("fast"), "-p", profile, "--json"].json();
            assert_is_verified(&summary);
        },
    );
}

#[test]
fn each_indirect_site_has_the_count_of_each_target_or_the_loss_is_reported() {
    for_each_in_parallel(&["gcc", "clang+nopie", "arm"], ToString::to_string, |toolchain| {
        let (dir, toolchain) = (Scratch::new(), Toolchain::named(toolchain));
        let original = Case::named("programs/pointers").build(toolchain, &dir);
        let (counting, profile, fdata) = (dir.join("counting"), dir.join("profile"), dir.join("fdata"));
        instrument(&original, &counting, &profile);
        let convert = || relayout!["merge", profile, "--binary", original, "--format", "fdata", "-o", fdata].outcome();
        // The second run finds its favourites chosen, at other addresses.
        let [_, totals] = [(); 2].map(|()| toolchain.run(&counting).ok());
        assert_eq!(convert().stderr, "");
        let text = fs::read_to_string(&fdata).unwrap();
        for (target, total) in totals.lines().map(|line| line.split_once(' ').unwrap()) {
            let end = format!(" {target} 0 0 {}", 2 * total.parse::<u64>().unwrap());
            let callers = text.lines().filter(|line| line.starts_with("1 by_") && line.ends_with(&end));
            assert_eq!(callers.count(), 3, "{end} in {text}");
        }
        toolchain.run(&counting).arg("many").ok();
        assert!(convert().stderr.contains("indirect calls and jumps are missing"));
    });
}

#[test]
fn calls_that_never_return_still_count() {
    let counter = Counter::new();
    counter.command("longjmp").ok();
    counter.assert_passes(1);
    assert_eq!(["left_half_the_time", "maybe_leave"].map(|name| counter.entries(name)), [ROUNDS; 2]);
}

#[test]
fn a_copy_elsewhere_counts_with_no_environment() {
    let counter = Counter::new();
    let elsewhere = Scratch::new();
    command!["mv", counter.counting, elsewhere.join("renamed")].ok();
    command![elsewhere.join("renamed"), "return", ROUNDS.to_string()].env_clear().current_dir("/").ok();
    counter.assert_passes(1);
}

#[test]
fn a_relative_profile_path_is_fixed_when_instrumenting() {
    let counter = Counter::new();
    fs::remove_file(&counter.profile).unwrap();
    relayout!["instrument", "prog", "-o", "counting", "--profile", "profile"].current_dir(&*counter.dir).ok();
    counter.command("return").current_dir(counter.dir.folder("elsewhere")).ok();
    counter.assert_passes(1);
}

#[test]
fn a_program_that_cannot_count_says_so_once_and_works() {
    let counter = Counter::new();
    let complains = |mut command: Command, path: &Path, reason: &str| {
        let outcome = command.outcome();
        assert!(outcome.status.success(), "{outcome}");
        assert_eq!(outcome.stderr, format!("relayout: cannot count into {}: {reason}\n", path.display()));
    };
    let (text, zeros) = (counter.dir.join("text"), counter.dir.join("zeros"));
    let contents = [(&text, b"notes\n".repeat(20)), (&zeros, [vec![0; 5000], vec![1]].concat())];
    let elsewhere = |path: &Path| {
        let mut command = counter.command("threads");
        command.env(PROFILE_VARIABLE, path);
        command
    };
    for (path, content) in contents {
        fs::write(path, &content).unwrap();
        complains(elsewhere(path), path, "it holds something other than counters");
        assert_eq!(fs::read(path).unwrap(), content);
    }
    let missing = counter.dir.join("missing/profile");
    complains(elsewhere(&missing), &missing, "its folder does not exist");
    let limited = command!["prlimit", "--fsize=70000", counter.counting, "fork", "3"];
    complains(limited, &counter.profile, "it would exceed the limit on file size");

    fs::remove_file(&counter.profile).unwrap();
    fs::create_dir(&counter.profile).unwrap();
    complains(counter.command("fork"), &counter.profile, "it is a folder");
    assert_new_code_runs(&counter.counting, |_| counter.command("return"));
}

#[test]
fn a_program_that_leaves_no_room_for_its_copy_is_refused() {
    let dir = Scratch::new();
    let (source, original, output) = (dir.join("wide.c"), dir.join("wide"), dir.join("counting"));
    fs::write(&source, "__attribute__((section(\".far\"))) int far = 1; int main(void) { return 0; }").unwrap();
    command!["gcc", "-no-pie", "-Wl,--section-start=.far=0x803f0000", source, "-o", original].ok();
    let outcome = relayout!["instrument", original, "-o", output, "-p", dir.join("profile")].outcome();
    assert!(outcome.stderr.contains("more than 2 GiB; leave out") && !output.exists(), "{outcome}");
}

#[test]
fn limits_on_files_and_memory_leave_fewer_slots() {
    let counter = Counter::new();
    command!["prlimit", "--fsize=1000000", "--as=100000000", counter.counting, "fork", ROUNDS.to_string()].ok();
    counter.assert_passes(6);
}

#[test]
fn the_environment_names_a_profile_that_describes_itself() {
    for flags in ["", "-static"] {
        let mut counter = Counter::with(flags, &[]);
        let (usual, named) = (fs::read(&counter.profile).unwrap(), counter.dir.join("named"));
        // The variable is read in pieces, and comes to lie across their borders. Its name ends that of another.
        let paddings = [0, 8150, 8160, 8161, 8162, 8163, 16300, 100_000];
        for padding in paddings {
            let decoy = format!("A{PROFILE_VARIABLE}={}", "x".repeat(padding + 7));
            let variables = [decoy, format!("{PROFILE_VARIABLE}=named")].into_iter().skip(usize::from(padding == 0));
            let mut command = command!["env", "-i"];
            command.args(variables).arg(&counter.counting).args(["return", &ROUNDS.to_string()]);
            command.current_dir(&*counter.dir).ok();
        }
        assert_eq!(fs::read(&counter.profile).unwrap(), usual);
        counter.command("return").env(PROFILE_VARIABLE, "").ok();
        counter.assert_passes(1);

        fs::remove_file(&counter.profile).unwrap();
        counter.profile = counter.dir.folder("elsewhere").join("moved");
        fs::rename(named, &counter.profile).unwrap();
        counter.assert_passes(paddings.len() as u64);
    }
}

#[test]
fn a_set_id_program_ignores_the_environment() {
    let counter = Counter::new();
    let named = counter.dir.join("named");
    as_root(command!["chgrp", "65534", counter.counting]).ok();
    as_root(command!["chmod", "g+s", counter.counting]).ok();
    counter.command("return").env(PROFILE_VARIABLE, &named).ok();
    assert!(!named.exists());
    counter.assert_passes(1);
}

#[test]
fn a_library_counts_across_dlclose() {
    let dir = Scratch::new();
    let program = Case::named("hazards/exit-dlclose").build(Toolchain::DEFAULT, &dir);
    let (library, original, profile) = (dir.join("libplugin.so"), dir.join("original.so"), dir.join("profile"));
    fs::rename(&library, &original).unwrap();
    instrument(&original, &library, &profile);
    command![program].ok();
    assert_eq!(entries(&original, &profile, "counted"), 200_000);
}

/// The start of a shell command that runs as a user with no files and no rights.
fn as_user(id: u32) -> String {
    // SAFETY: `geteuid` has no preconditions.
    let sudo = if unsafe { libc::geteuid() } == 0 { "" } else { "sudo" };
    format!("{sudo} setpriv --reuid={id} --regid={id} --clear-groups")
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().mode()
}

#[test]
fn training_as_another_user_counts_without_opening_the_profile_to_all() {
    let counter = Counter::new();
    assert_eq!(mode(&counter.profile) & 0o022, 0, "others may write to the profile of `instrument`");
    fs::remove_file(&counter.profile).unwrap();
    fs::set_permissions(&*counter.dir, Permissions::from_mode(0o755)).unwrap();

    // Like a database's test script, this installs the binary where the other user can reach it. A third user must not
    // be able to come upon any file to write by listing folders.
    let (temporary, server, stranger) = (counter.dir.folder("tmp"), as_user(65534), as_user(65533));
    let script = format!(
        "install -m 755 \"$0\" server && {server} env -i ./server return {ROUNDS} && \
         test -z \"$({stranger} find . /var/tmp/relayout-* -type f -writable 2>/dev/null)\""
    );
    let mut optimize = relayout!["optimize", "prog", "-o", "optimized", "--save-profile", "profile"];
    optimize.args(["--", "sh", "-c", &script, "{}"]).current_dir(&*counter.dir).env("TMPDIR", temporary).ok();
    counter.assert_passes(1);
    assert_eq!(mode(&counter.profile) & 0o002, 0, "anyone may write to the saved profile");
}
