//! One profile for several binaries, of which each gets only its own part.

#[macro_use]
mod common;

use std::path::{Path, PathBuf};

use common::*;
use relayout::{Input, Monitor, Optimize};

/// The last never runs.
const MODULES: [&str; 3] = ["first", "second", "idle"];

/// A host and its modules, whose entries have a prefix before their names.
struct Application {
    folder: PathBuf,
    prefix: &'static str,
}

impl Application {
    fn build(folder: PathBuf, prefix: &'static str, flags: &str) -> Self {
        let gcc = |source: &str, output: &str| {
            let mut gcc = command!["gcc", "-O2", testbin("profiles/shared").join(source), "-o", folder.join(output)];
            gcc.args(flags.split_whitespace());
            gcc
        };
        gcc("host.c", "host").ok();
        for (kind, name) in (1..).zip(MODULES) {
            let defines = [format!("-DKIND={kind}"), format!("-DNAME={prefix}{name}")];
            gcc("module.c", name).args(["-shared", "-fPIC"]).args(defines).ok();
        }
        Self { folder, prefix }
    }

    fn run(&self, folder: &Path) -> String {
        let [first, second] = ["first", "second"].map(|name| format!("{}{name}", self.prefix));
        command![folder.join("host"), folder.join("first"), first, "3000", folder.join("second"), second, "200"].ok()
    }

    fn train(&self) -> PathBuf {
        let (counting, profile) = (self.folder.join("counting"), self.folder.join("profile"));
        std::fs::create_dir(&counting).unwrap();
        for name in ["host"].into_iter().chain(MODULES) {
            instrument(&self.folder.join(name), &counting.join(name), &profile);
        }
        self.run(&counting);
        profile
    }

    /// The most entries of any function, and the share matched.
    fn inspect(&self, name: &str, profile: &Path) -> (u64, f64) {
        let inspection = relayout!["inspect", self.folder.join(name), "-p", profile, "--json"].json();
        let entries = inspection["functions"].as_array().unwrap().iter().map(|it| it["entries"].as_u64().unwrap());
        (entries.max().unwrap(), inspection["profile_share_matched"].as_f64().unwrap())
    }
}

/// The next release, built with these flags, and the profiles of that and of the one before.
fn releases(dir: &Scratch, prefix: &'static str, flags: &str) -> (Application, [PathBuf; 2]) {
    let old = Application::build(dir.folder("old"), prefix, flags);
    let new = Application::build(dir.folder("new"), prefix, &format!("{flags} -DNEXT"));
    let profiles = [new.train(), old.train()];
    (new, profiles)
}

const VARIANTS: [(&str, &str); 3] = [("PyInit_", ""), ("open_", "-s"), ("open_", "-Wl,--build-id=none")];

#[test]
fn a_binary_takes_only_its_own_builds() {
    for (prefix, flags) in VARIANTS {
        let dir = Scratch::new();
        let (application, profiles) = releases(&dir, prefix, flags);
        for profile in &profiles {
            for (name, most_entries) in [("host", 1), ("first", 3000), ("second", 200)] {
                assert_eq!(application.inspect(name, profile), (most_entries, 1.0), "{name} {flags} {profile:?}");
            }
            let idle = relayout!["inspect", application.folder.join("idle"), "-p", profile].outcome();
            assert!(idle.stderr.contains("this one never ran"), "{flags}: {idle}");
        }
    }
}

#[test]
fn a_set_divides_one_profile_among_its_binaries() {
    for (prefix, flags) in VARIANTS {
        let dir = Scratch::new();
        let (application, profiles) = releases(&dir, prefix, flags);
        for profile in profiles {
            let (inputs, outputs) = (&application.folder, dir.folder("fast"));
            let mut job = Optimize::new(inputs.join("host"), outputs.join("host"));
            MODULES.iter().for_each(|name| job.add_binary(inputs.join(name), outputs.join(name)));
            job.profiles = vec![Input::new(profile)];
            let summary = job.run(&Monitor::default()).unwrap();
            let [first, second, idle] = &summary.others[..] else { panic!("there are three modules") };
            for used in [&summary, first, second] {
                assert!(used.profile_share_matched == 1.0 && used.functions_moved > 0, "{flags}: {used:?}");
            }
            assert_eq!(idle.functions_moved, 0, "{flags}");
            assert_eq!(application.run(&outputs), application.run(inputs));
            assert_new_code_runs(&outputs.join("first"), |copy| {
                command![outputs.join("host"), copy, format!("{prefix}first"), "1"]
            });
        }
    }
}

#[test]
fn one_modules_profile_is_not_anothers() {
    let dir = Scratch::new();
    let application = Application::build(dir.folder("app"), "PyInit_", "");
    let (counting, profile) = (dir.join("counting"), dir.join("profile"));
    instrument(&application.folder.join("first"), &counting, &profile);
    command![application.folder.join("host"), counting, "PyInit_first", "10"].ok();
    let idle = relayout!["inspect", application.folder.join("idle"), "-p", profile].outcome();
    assert!(idle.stderr.contains("this one never ran"), "{idle}");
}
