//! Running `cargo build`, and learning what it made.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use bstr::ByteSlice;
use serde::Deserialize;

use crate::job::binary::Binary;
use crate::map;

/// An executable or a shared library that Cargo has put in its place.
pub struct Artifact {
    pub path: PathBuf,
    /// Beside its package's manifest. It need not exist.
    pub profile: PathBuf,
    pub is_executable: bool,
}

/// What Cargo says of each target, also of one that was fresh.
#[derive(Deserialize)]
struct ArtifactMessage {
    manifest_path: PathBuf,
    filenames: Vec<PathBuf>,
    executable: Option<PathBuf>,
    target: CargoTarget,
}

#[derive(Deserialize)]
struct CargoTarget {
    crate_types: Vec<String>,
}

/// Cargo links each file anew from its own copy, so none is as an earlier job has left it.
pub fn build(options: &[OsString]) -> Result<Vec<Artifact>> {
    let cargo = env::var_os("CARGO").unwrap_or("cargo".into());
    let chooses_profile = |word: &OsString| word == "--release" || word.as_encoded_bytes().starts_with(b"--profile");
    let mut command = Command::new(&cargo);
    command.args(["build", "--message-format=json-render-diagnostics"]).args(options);
    command.args((!options.iter().any(chooses_profile)).then_some("--release")).stderr(Stdio::inherit());
    let output = command.output().with_context(|| format!("cannot run {}", cargo.display()))?;
    ensure!(output.status.success(), "`cargo build` failed ({})", output.status);
    // Build scripts and macros may print lines of their own.
    let messages = output.stdout.lines().filter_map(|line| serde_json::from_slice(line).ok());
    let mut artifacts: Vec<_> = messages.filter_map(Artifact::of).collect();
    artifacts.sort_by(|one, other| one.path.cmp(&other.path));
    Ok(artifacts)
}

impl Artifact {
    fn of(ArtifactMessage { manifest_path, filenames, executable, target }: ArtifactMessage) -> Option<Self> {
        let is_library = target.crate_types.iter().any(|kind| kind == "cdylib");
        let mut libraries = filenames.into_iter().filter(|file| is_library && file.extension() == Some("so".as_ref()));
        let (is_executable, path) = (executable.is_some(), executable.or_else(|| libraries.next())?);
        let profile = manifest_path.with_file_name(path.file_name()?).with_added_extension("profile");
        // What lies there is a dependency's, and Cargo's only copy.
        (!path.parent()?.ends_with("deps")).then_some(Self { path, profile, is_executable })
    }

    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn ensure_plain(&self) -> Result<()> {
        ensure!(
            Binary::open(&self.path)?.elf()?.section(map::SECTION).is_none(),
            "{} is optimized already: take relayout-cc out of Cargo's configuration, or run `cargo clean`",
            self.path.display()
        );
        Ok(())
    }
}
