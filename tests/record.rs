//! `relayout record`, on processes that the tests start.

#[macro_use]
mod common;

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use common::*;
use relayout::{CommandTemplate, Monitor, Record, RecordTarget};

/// A recorder that waits for a core behind other tests' programs gets few traces.
static ALONE: Mutex<()> = Mutex::new(());

fn alone() -> impl Sized {
    ALONE.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

/// A folder, the program in it, and where to put a profile.
fn built(toolchain: &str) -> (Scratch, PathBuf, PathBuf) {
    let dir = Scratch::new();
    let (program, profile) = (Case::named("recorded").build(Toolchain::named(toolchain), &dir), dir.join("profile"));
    (dir, program, profile)
}

fn record(profile: &Path) -> Command {
    relayout!["record", "-o", profile, "--slowdown", "50"]
}

/// The program, once all its threads and its child have started. It ends when its input does.
struct Working(Child, BufReader<ChildStdout>);

impl Working {
    fn start(command: &mut Command) -> Self {
        let mut child = command.arg("input").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        assert!(output.read_line(&mut String::new()).unwrap() > 0);
        Self(child, output)
    }

    fn pid(&self) -> String {
        self.0.id().to_string()
    }

    #[track_caller]
    fn assert_is_undisturbed(mut self) {
        let mut rest = String::new();
        drop(self.0.stdin.take());
        self.1.read_to_string(&mut rest).unwrap();
        self.0.wait().unwrap();
        assert_eq!(rest, "undisturbed\n");
    }
}

/// Requires the calls of every thread, of the child and of the library, in their true proportions.
#[track_caller]
fn assert_is_whole(program: &Path, profile: &Path) {
    let inspection = relayout!["inspect", program, "-p", profile, "--json"].json();
    let calls = |name| functions_named(&inspection, name)[0]["entries"].as_u64().unwrap_or(0);
    let all = ["in_main", "often", "seldom", "never", "in_thread", "in_child"].map(calls);
    let [main, often, seldom, never, _, child] = all;
    assert!(main > 200 && child > 200 && never == 0, "{all:?}");
    assert!((5 * seldom..10 * seldom).contains(&often), "{all:?}");
    assert!(entries(&program.with_file_name("libwork.so"), profile, "in_library") > 10);
}

#[test]
fn a_recording_of_a_command_covers_all_its_code_and_can_be_optimized_from() {
    let _alone = alone();
    for toolchain in ["gcc+pie", "gcc+lld+nopie"] {
        let (dir, program, profile) = built(toolchain);
        // The shell forks, and its child becomes the program.
        let outcome = record(&profile).args(["--", "sh", "-c", "\"$0\" 300; true"]).arg(&program).outcome();
        assert!(outcome.status.success() && outcome.stdout == "undisturbed\n", "{outcome}");
        assert!(outcome.stderr.contains("libwork.so"), "{outcome}");
        assert_is_whole(&program, &profile);
        let content = zstd::decode_all(&fs::read(&profile).unwrap()[28..]).unwrap();
        assert!(!String::from_utf8_lossy(&content).contains("secret"));

        let optimized = dir.join("optimized");
        assert_is_verified(&optimize(&program, &profile, &optimized));
        assert_eq!(command![&optimized].ok(), "undisturbed\n");
        assert_new_code_runs(&optimized, |copy| command![copy]);
    }
}

#[test]
fn a_running_process_is_recorded_with_its_threads_and_children_though_its_file_is_gone() {
    let (_alone, (dir, program, profile)) = (alone(), built("gcc"));
    let copy = dir.join("copy of it");
    write_executable(&copy, &fs::read(&program).unwrap());
    let working = Working::start(&mut command![&copy]);
    fs::remove_file(&copy).unwrap();
    let summary = record(&profile).args(["--pid", &working.pid(), "--seconds", "1.5", "--json"]).json();
    working.assert_is_undisturbed();
    assert_is_whole(&program, &profile);
    let files = summary["files"].as_array().unwrap();
    assert!(files.iter().any(|file| file["path"] == copy.to_str().unwrap()), "{summary}");
    assert!((files.iter().map(|file| file["share_of_run"].as_f64().unwrap()).sum::<f64>() - 1.0).abs() < 1e-6);
}

#[test]
fn a_recording_of_an_optimized_binary_applies_to_its_original() {
    let (_alone, (dir, program, profile)) = (alone(), built("gcc"));
    let optimized = dir.join("optimized");
    relayout!["optimize", program, "-o", optimized, "-p", train(&program, &[])].ok();
    record(&profile).arg("--").arg(&optimized).arg("300").ok();
    assert_is_whole(&program, &profile);
}

/// Needs a second core.
#[test]
fn a_program_with_much_code_is_also_glimpsed_from_an_idle_core() {
    const STEPS: usize = 4000;
    let (_alone, dir) = (alone(), Scratch::new());
    let (source, program, profile) = (dir.join("main.c"), dir.join("prog"), dir.join("profile"));
    let step =
        |n| format!("unsigned step{n}(unsigned x) {{ for (int i = 0; i < 40; i++) x = x * 5 + {n}; return x; }}\n");
    let calls: String = (0..STEPS).map(|n| format!("x = step{n}(x); ")).collect();
    let main = format!(
        "unsigned never(void) {{ return 1; }}\n\
         int main(int n) {{ unsigned x = 0; for (int i = 0; i < 4000; i++) {{ {calls} if (n > 5) never(); }} \
         __builtin_printf(\"%u\", x); }}"
    );
    fs::write(&source, (0..STEPS).map(step).collect::<String>() + &main).unwrap();
    command!["gcc", "-w", source, "-o", program].ok();
    let expected = command![&program].ok();
    let printed = record(&profile).args(["--json", "--"]).arg(&program).ok();
    let summary: serde_json::Value = serde_json::from_str(printed.strip_prefix(&expected).unwrap()).unwrap();
    assert!((50..summary["samples"].as_u64().unwrap()).contains(&summary["glimpses"].as_u64().unwrap()), "{summary}");

    let inspection = relayout!["inspect", program, "-p", profile, "--json"].json();
    let has_run = |name: &str| functions_named(&inspection, name)[0]["entries"].as_u64().unwrap_or(0) > 0;
    assert!((0..STEPS).step_by(40).filter(|n| has_run(&format!("step{n}"))).count() > 90 && !has_run("never"));
    let optimized = dir.join("optimized");
    assert_is_verified(&optimize(&program, &profile, &optimized));
    assert_eq!(command![&optimized].ok(), expected);
    assert_new_code_runs(&optimized, |copy| command![copy]);
}

/// The recorder then has no idle core, and competes with three threads.
#[test]
fn one_busy_core_is_enough_at_the_default_slowdown() {
    let (_alone, (_dir, program, profile)) = (alone(), built("gcc"));
    // SAFETY: the call has no arguments.
    let core = unsafe { libc::sched_getcpu() }.to_string();
    command!["taskset", "-c", core, relayout_path(), "record", "-o", profile, "--", program, "500"].ok();
    let calls = ["in_main", "in_thread", "in_child"].map(|name| entries(&program, &profile, name));
    assert!(calls.iter().sum::<u64>() > 10, "{calls:?}");
}

#[test]
fn no_capability_is_needed_unless_the_kernels_setting_asks_for_one() {
    let (_alone, (_dir, program, profile)) = (alone(), built("gcc"));
    let mut recorder = record(&profile);
    // Even root then starts the recorder with none. Other users are refused this, and have none anyway.
    // SAFETY: this only makes system calls.
    unsafe { recorder.pre_exec(|| Ok((0..64u64).for_each(|it| _ = libc::prctl(libc::PR_CAPBSET_DROP, it)))) };
    let outcome = recorder.arg("--").arg(&program).arg("300").outcome();
    if outcome.status.success() {
        assert_is_whole(&program, &profile);
    } else {
        let level: i32 = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap().trim().parse().unwrap();
        assert!(level > 2 && outcome.stderr.contains("kernel.perf_event_paranoid"), "{outcome}");
    }
}

#[test]
fn a_server_is_recorded_under_its_load() {
    let (_alone, (dir, program, profile)) = (alone(), built("gcc"));
    let socket = dir.join("socket").display().to_string();
    let (server, ready) = (format!("{} listen {socket}", program.display()), format!("unix:{socket}"));
    record(&profile).args(["--serve", &server, "--ready", &ready, "--", "sleep", "1.5"]).ok();
    assert_is_whole(&program, &profile);
}

fn signal(child: &Child, signal: i32) {
    // SAFETY: no pointers are involved.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
}

/// Events of their own would slow such threads down by more than is allowed. So the recorder closes them all, and has to
/// find everything else anew.
#[test]
fn threads_that_wait_all_the_time_lose_their_events_and_are_recorded_with_what_they_start() {
    let (_alone, dir) = (alone(), Scratch::new());
    let (program, profile) = (Case::named("restless").build(Toolchain::DEFAULT, &dir), dir.join("profile"));
    let mut working = Working::start(&mut command![&program]);
    let mut recorder = record(&profile).args(["--pid", &working.pid()]).stderr(Stdio::null()).spawn().unwrap();
    // SAFETY: the call has no pointers.
    let cores = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) } as usize;
    let events = || {
        let files = fs::read_dir(format!("/proc/{}/fd", recorder.id())).unwrap().flatten();
        files.filter(|file| fs::read_link(file.path()).is_ok_and(|it| it.ends_with("anon_inode:[perf_event]"))).count()
    };
    // On each core, the recorder has two, and so has each of nine threads at first.
    let await_few_events = || {
        let has_few = |_| {
            thread::sleep(Duration::from_millis(300));
            (4 * cores..12 * cores).contains(&events())
        };
        assert!((0..100).any(has_few), "{} events", events());
    };
    // The child has the events replaced, and with them those that the daemon has inherited.
    for order in [b"d", b"c", b"w"] {
        await_few_events();
        working.0.stdin.as_ref().unwrap().write_all(order).unwrap();
        assert!(working.1.read_line(&mut String::new()).unwrap() > 0);
    }
    await_few_events();
    working.assert_is_undisturbed();
    assert!(recorder.wait().unwrap().success());
    let all = ["often", "seldom", "in_daemon", "in_child"].map(|name| entries(&program, &profile, name));
    assert!(all.iter().all(|&calls| calls > 20_000) && (6 * all[1]..8 * all[1]).contains(&all[0]), "{all:?}");
}

#[test]
fn ending_the_recorder_leaves_the_program_running() {
    let (_alone, (_dir, program, profile)) = (alone(), built("gcc"));
    for ending in [libc::SIGKILL, libc::SIGTERM, libc::SIGINT] {
        let mut recorder = record(&profile);
        // A shell's `&` has SIGINT ignored, which the recorder would respect.
        // SAFETY: this only makes a system call.
        unsafe { recorder.pre_exec(|| Ok(_ = libc::signal(libc::SIGINT, libc::SIG_DFL))) };
        let mut working = Working::start(recorder.arg("--").arg(&program).stderr(Stdio::null()));
        thread::sleep(Duration::from_millis(400));
        signal(&working.0, ending);
        let input = working.0.stdin.take();
        assert_eq!(working.0.wait().unwrap().success(), ending == libc::SIGINT);
        assert_eq!(profile.exists(), ending == libc::SIGINT);
        drop(input);
        working.assert_is_undisturbed();
    }
    assert!(entries(&program, &profile, "in_main") > 0);
}

#[test]
fn the_library_records_until_a_process_ends() {
    let (_alone, (_dir, program, profile)) = (alone(), built("gcc"));
    let mut child = command![&program, "300"].stdout(Stdio::null()).spawn().unwrap();
    let mut job = Record::new(RecordTarget::Process(child.id()), &profile);
    job.slowdown = Record::MAX_SLOWDOWN;
    assert!(job.run(&Monitor::default()).unwrap().instructions > 1000);
    assert!(child.wait().unwrap().success());

    job.target = RecordTarget::Command(
        CommandTemplate::any(["sh", "-c", "\"$0\" 200 >/dev/null; exit 9", program.to_str().unwrap()]).unwrap(),
    );
    let summary = job.run(&Monitor::default()).unwrap();
    assert_eq!(summary.exit_status, Some(9));
    assert!(summary.warnings.iter().any(|warning| warning.contains("fails")), "{summary:?}");
}

#[test]
fn a_refusal_is_one_message_and_keeps_the_old_profile() {
    let (_alone, (_dir, program, profile)) = (alone(), built("gcc"));
    fs::write(&profile, "old").unwrap();
    let working = Working::start(&mut command![&program]);
    let idle = Working::start(&mut command!["sh", "-c", "echo; read -r line; echo undisturbed"]);
    let (pid, idle_pid, path) = (working.pid(), idle.pid(), program.to_str().unwrap());
    let cases: [(i64, &[&str], &str); 10] = [
        (libc::SYS_perf_event_open, &["--", "echo", "ran"], "CAP_PERFMON"),
        (libc::SYS_process_vm_readv, &["--pid", &pid], "CAP_SYS_PTRACE"),
        (libc::SYS_process_vm_readv, &["--", "sh", "-c", "\"$0\" 100 >/dev/null", path], "CAP_SYS_PTRACE"),
        (-1, &["--pid", "2147483647"], "there is no process 2147483647"),
        (-1, &["--pid", &idle_pid, "--seconds", "0.1"], "nothing was recorded"),
        (-1, &["--slowdown", "0", "--", "true"], "slowdown"),
        (-1, &["--slowdown", "nan", "--", "true"], "slowdown"),
        (-1, &["--slowdown", "51", "--", "true"], "at most 50%"),
        (-1, &["--", "/no/such/program"], "cannot run /no/such/program"),
        (-1, &["--", "{}"], "name the program itself"),
    ];
    for (call, arguments, said) in cases {
        let mut command = command![&program, "forbid", call.to_string(), relayout_path(), "record", "-o", profile];
        let outcome = command.args(arguments).outcome();
        assert!(outcome.status.code() == Some(1) && outcome.stdout.is_empty(), "{outcome}");
        assert!(outcome.stderr.lines().count() == 1 && outcome.stderr.contains(said), "{outcome}");
        assert_eq!(fs::read(&profile).unwrap(), b"old");
    }
    let outcome = record(&program).args(["--pid", &pid, "--seconds", "0.5"]).outcome();
    assert!(outcome.stderr.contains("it is also a recorded binary"), "{outcome}");
    working.assert_is_undisturbed();
    idle.assert_is_undisturbed();
}
