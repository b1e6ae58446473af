//! The user's command, with `{}` standing for the binary under test.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use bstr::ByteSlice;

const PLACEHOLDER: &str = "{}";

/// A program and its arguments. Every `{}` among them, also inside a word, stands for the binary under test.
#[derive(Clone, Debug)]
pub struct CommandTemplate(Vec<OsString>);

impl CommandTemplate {
    /// Fails if there is no `{}`, since the command could not find the binary then.
    pub fn new(words: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Self> {
        let words: Vec<OsString> = words.into_iter().map(Into::into).collect();
        ensure!(
            words.iter().any(|word| word.as_bytes().contains_str(PLACEHOLDER)),
            "the command would never run the binary: write {{}} where its path belongs"
        );
        Ok(Self(words))
    }

    pub(super) fn command(&self, binary: &Path) -> Command {
        let binary = binary.as_os_str().as_bytes();
        let fill = |word: &OsString| OsString::from_vec(word.as_bytes().replace(PLACEHOLDER, binary));
        let mut command = Command::new(fill(&self.0[0]));
        command.args(self.0[1..].iter().map(fill));
        command
    }
}

impl fmt::Display for CommandTemplate {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&shell_words::join(self.0.iter().map(|word| word.to_string_lossy())))
    }
}
