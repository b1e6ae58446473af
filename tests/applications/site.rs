//! A scratch folder with the application in it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::common::*;

/// The files that do the work.
pub const BUSY: [&str; 4] = ["bin/app", "lib/libcore.so.1.0", "libexec/helper", "plugins/busy.so"];
pub const ROUNDS: &str = "100000";
pub const TRAINING: [&str; 3] = ["--", "{}/bin/app", ROUNDS];

pub struct Site {
    pub dir: Scratch,
    /// `app` in that.
    pub tree: PathBuf,
}

impl Site {
    pub fn new() -> Self {
        Self::built_with(&[])
    }

    pub fn built_with(flags: &[&str]) -> Self {
        let dir = Scratch::new();
        let tree = dir.folder("app").canonicalize().unwrap();
        command![testbin("application/build")].args(flags).current_dir(&tree).ok();
        dir.folder("tmp");
        Self { dir, tree }
    }

    /// A shell script that runs in the scratch folder and knows `$RELAYOUT`.
    pub fn script(&self, script: &str) -> Command {
        let mut command = command!["sh", "-ec", script];
        command.current_dir(&*self.dir).env("TMPDIR", self.dir.join("tmp")).env("RELAYOUT", relayout_path());
        command
    }

    pub fn sh(&self, script: &str) -> String {
        self.script(script).ok()
    }

    /// `words` have no spaces in them.
    pub fn relayout(&self, words: &str) -> Command {
        let mut command = relayout![];
        command.args(words.split(' ')).current_dir(&*self.dir).env("TMPDIR", self.dir.join("tmp"));
        command
    }

    /// Returns the summary.
    pub fn train(&self, input: &str, output: &str) -> Value {
        let summary = self.relayout(&format!("optimize {input} -o {output} --json")).args(TRAINING).json();
        self.assert_tidy();
        summary
    }

    #[track_caller]
    pub fn assert_fails(&self, command: &mut Command, words: &str) {
        let outcome = command.outcome();
        assert!(outcome.status.code() == Some(1) && outcome.stderr.contains(words), "not `{words}`: {outcome}");
        self.assert_tidy();
    }

    #[track_caller]
    pub fn assert_tidy(&self) {
        assert_eq!(self.sh("find tmp -mindepth 1; find . -name '.relayout-*'"), "");
    }

    /// The application at `root` prints what the original does on another input, and runs new code in all busy files.
    #[track_caller]
    pub fn assert_works(&self, root: &str) {
        let root = self.dir.join(root);
        assert_eq!(command![root.join("bin/app"), "777"].ok(), command![self.tree.join("bin/app"), "777"].ok());
        for file in BUSY {
            assert_new_code_runs(&root.join(file), |_| command![root.join("bin/app"), "777"]);
        }
    }

    /// All about a folder but its sizes and contents.
    pub fn listing(&self, root: &str) -> String {
        self.sh(&format!("cd {root}; find . -printf '%p %y %m %U:%G %T@ %n %l\\n' | sort"))
    }

    /// The files of `one` that `other` has with another content.
    pub fn differing(&self, one: &str, other: &str) -> Vec<String> {
        let names = self.sh(&format!("cd {one}; find . -type f -printf '%P\\n' | LC_ALL=C sort"));
        let read = |root: &str, name: &str| fs::read(self.dir.join(root).join(name)).unwrap();
        names.lines().filter(|name| read(one, name) != read(other, name)).map(String::from).collect()
    }
}

pub fn files(summary: &Value) -> BTreeMap<&str, &Value> {
    summary["files"].as_array().unwrap().iter().map(|file| (file["path"].as_str().unwrap(), file)).collect()
}

/// The paths with this status that lie below `root`, from there.
pub fn with_status<'s>(summary: &'s Value, status: &str, root: impl AsRef<Path>) -> Vec<&'s str> {
    let paths = files(summary).into_iter().filter(|(_, file)| file["status"] == status);
    paths.filter_map(|(path, _)| Path::new(path).strip_prefix(&root).ok()?.to_str()).collect()
}
