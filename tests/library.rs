//! The jobs as another program calls them, above all on several binaries at once.

#[macro_use]
mod common;

use std::fs;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use common::*;
use relayout::{ChangeStatus, CommandTemplate, Compare, Input, Monitor, Optimize, OptimizeSummary};

const PROGRAM: &str = r#"
#include <stdio.h>
unsigned long work(unsigned long), touchy(unsigned long);
__attribute__((noipa)) unsigned long stir(unsigned long x) { return x % 3 ? x * 31 + 1 : x / 3; }
int main(int count, char **arguments) {
    unsigned long sum = 1;
    for (int round = 0; round < 1000; round++) sum = count > 1 ? touchy(work(sum)) : work(stir(sum));
    printf("%lx\n", sum);
}
"#;

/// New code lies above all data, which `touchy` notices.
const LIBRARY: &str = r#"
#include <stdlib.h>
static char data = 1;
static int is_caller_moved(void) { return (char *)__builtin_return_address(0) > &data; }
static int (*volatile ask)(void) = is_caller_moved;
unsigned long touchy(unsigned long x) { if (ask()) abort(); return x + 1; }
unsigned long work(unsigned long x) { for (int step = 0; step < 9; step++) x = x & 16 ? x * 5 + 1 : x ^ step; return x; }
"#;

const FILES: [&str; 2] = ["bin/app", "lib/libwork.so"];

/// A program in `old/bin` that finds its library in `old/lib`.
struct Application {
    dir: Scratch,
    /// A fork in another test's thread would hold the files that a job writes, and they could not run.
    _turn: MutexGuard<'static, ()>,
}

impl Application {
    fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let (_turn, dir) = (TURN.lock().unwrap_or_else(PoisonError::into_inner), Scratch::new());
        for folder in ["old/bin", "old/lib", "new/bin", "new/lib"] {
            dir.folder(folder);
        }
        fs::write(dir.join("app.c"), PROGRAM).unwrap();
        fs::write(dir.join("work.c"), LIBRARY).unwrap();
        let script = r#"gcc -O2 -shared -fPIC work.c -o old/lib/libwork.so && cp old/lib/libwork.so old/lib/libidle.so &&
            gcc -O2 app.c -o old/bin/app -Lold/lib -lwork '-Wl,-rpath,$ORIGIN/../lib'"#;
        command!["sh", "-c", script].current_dir(&*dir).ok();
        Self { dir, _turn }
    }

    fn paths(&self, tree: &str) -> [PathBuf; 2] {
        FILES.map(|file| self.dir.join(tree).join(file))
    }

    fn job(&self, command: &[&str]) -> Optimize {
        let ([app, library], [new_app, new_library]) = (self.paths("old"), self.paths("new"));
        let mut job = Optimize::new(app, new_app);
        job.add_binary(library, new_library);
        job.command = Some(CommandTemplate::new(command).unwrap());
        job
    }

    fn assert_works(&self, arguments: &[&str]) {
        let ([old, _], [new, library]) = (self.paths("old"), self.paths("new"));
        assert_eq!(command![new].args(arguments).ok(), command![old].args(arguments).ok());
        assert_new_code_runs(&new, |binary| command![binary]);
        assert_new_code_runs(&library, |library| {
            let mut command = command![new];
            command.env("LD_PRELOAD", library);
            command
        });
    }
}

fn run(job: &Optimize) -> OptimizeSummary {
    job.run(&Monitor::default()).unwrap()
}

#[test]
fn a_program_and_its_library_are_trained_together_and_their_profile_serves_both() {
    let app = Application::new();
    let (mut job, profile) = (app.job(&["{}"]), app.dir.join("profile"));
    job.add_binary(app.dir.join("old/lib/libidle.so"), app.dir.join("new/lib/libidle.so"));
    job.save_profile = Some(profile.clone());
    let summary = run(&job);
    let [library, idle] = &summary.others[..] else { panic!("{summary:?}") };
    assert_eq!((summary.checked, summary.command_runs), (true, 3));
    assert!(summary.functions_moved >= 2 && library.functions_moved >= 1, "{summary:?}");
    // It has the same functions as the library that ran.
    assert!(idle.functions_moved == 0 && idle.warnings[0].contains("never ran"), "{idle:?}");
    app.assert_works(&[]);
    let [program, library] = app.paths("old");
    assert_eq!([entries(&program, &profile, "stir"), entries(&library, &profile, "work")], [1000; 2]);

    let mut again = app.job(&["{}"]);
    (again.command, again.profiles) = (None, vec![Input::new(&profile)]);
    assert!(run(&again).others[0].functions_moved >= 1);
    app.assert_works(&[]);

    let mut compare = Compare::new(library, &app.paths("new")[1]);
    compare.profiles = again.profiles;
    let comparison = compare.run(&Monitor::default()).unwrap();
    assert!(comparison.changes.iter().any(|change| change.name == "work" && change.status == ChangeStatus::Moved));
}

#[test]
fn the_search_for_a_culprit_goes_across_files_in_training_and_in_the_check() {
    let app = Application::new();
    let job = app.job(&["{}", "touch"]);
    let mut everything = job.clone();
    everything.assume_hot = true;
    for summary in [run(&everything), run(&job)] {
        let culprits: Vec<_> = summary.others[0].culprits.iter().map(|culprit| &culprit.name).collect();
        assert!(summary.culprits.is_empty() && culprits == ["touchy"], "{summary:?}");
    }
    app.assert_works(&["touch"]);
}

#[test]
fn all_outputs_are_written_or_none() {
    let app = Application::new();
    let [program, library] = app.paths("new");
    fs::write(&program, "the last release").unwrap();
    // A folder takes the place of the last output while the job runs.
    let mut job = app.job(&["sh", "-c", r#"mkdir -p "$1" && "$0""#, "{}", library.to_str().unwrap()]);
    job.save_profile = Some(app.dir.join("new/bin/profile"));
    let error = job.run(&Monitor::default()).unwrap_err();
    assert!(error.to_string().contains("libwork.so"), "{error:#}");
    assert_eq!(fs::read_to_string(&program).unwrap(), "the last release");
    assert_eq!(["new/bin", "new/lib"].map(|folder| fs::read_dir(app.dir.join(folder)).unwrap().count()), [1, 1]);
}

#[test]
fn no_file_belongs_to_two_binaries() {
    let app = Application::new();
    let ([_, library], [output, _]) = (app.paths("old"), app.paths("new"));
    let (idle, spare) = (app.dir.join("old/lib/libidle.so"), app.dir.join("spare"));
    for (input, output) in [(&library, &spare), (&idle, &output), (&idle, &library)] {
        let mut job = app.job(&["{}"]);
        job.add_binary(input, output);
        assert!(job.run(&Monitor::default()).unwrap_err().to_string().contains("another binary"));
    }
}
