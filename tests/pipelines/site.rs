//! A folder in which build scripts run with the shims first on PATH.

use std::env;
use std::path::Path;
use std::process::Command;

use crate::common::*;

pub struct Site(pub Scratch);

impl Site {
    pub fn new() -> Site {
        let dir = Scratch::new();
        relayout!["shims", dir.join("shims")].ok();
        Site(dir)
    }

    /// A shell that stops at the first failure. `$SOURCES` holds the test programs.
    pub fn shell(&self, script: &str) -> Command {
        let path = format!("{}:{}:{LLVM_BIN}", self.0.join("shims").display(), env::var("PATH").unwrap());
        let prologue = r#"relayout() { "$RELAYOUT" "$@"; }"#;
        let mut command = command!["bash", "-euxo", "pipefail", "-c", format!("{prologue}\n{script}")];
        command.current_dir(&*self.0).env("PATH", path).env("RELAYOUT", relayout_path());
        command.env("SOURCES", testbin("pipelines")).env_remove("CARGO_TARGET_DIR").env_remove("RUSTFLAGS");
        command.env("XDG_CACHE_HOME", self.0.join("cache")).env_remove("RELAYOUT_REQUIRE_MATCH");
        command
    }

    /// Puts the test crate into the folder.
    pub fn with_crate(self) -> Site {
        self.shell(r#"cp -r "$SOURCES"/crate/* . && mv Cargo.toml.in Cargo.toml"#).ok();
        self
    }

    /// Requires that `program` prints `expected`, and that it runs new code in each of the `binaries`.
    #[track_caller]
    pub fn assert_optimized(&self, program: &str, binaries: &[&str], expected: &str) {
        let run = |_: &Path| command![self.0.join(program)];
        assert_eq!(run(&self.0).ok(), expected);
        binaries.iter().for_each(|binary| assert_new_code_runs(&self.0.join(binary), run));
    }
}
