//! The user's command, with `{}` standing for the binary under test.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use memchr::memmem;

const PLACEHOLDER: &[u8] = b"{}";

/// A program and its arguments. Every `{}` among them, also inside a word, stands for the binary under test.
#[derive(Clone, Debug)]
pub struct CommandTemplate(Vec<OsString>);

impl CommandTemplate {
    /// Fails if there is no `{}`, since the command could not find the binary then.
    pub fn new(words: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Self> {
        let words: Vec<OsString> = words.into_iter().map(Into::into).collect();
        ensure!(
            words.iter().any(|word| memmem::find(word.as_bytes(), PLACEHOLDER).is_some()),
            "the command would never run the binary: write {{}} where its path belongs"
        );
        Ok(Self(words))
    }

    pub fn command(&self, binary: &Path) -> Command {
        let mut command = Command::new(fill(&self.0[0], binary));
        command.args(self.0[1..].iter().map(|word| fill(word, binary)));
        command
    }
}

impl fmt::Display for CommandTemplate {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&shell_words::join(self.0.iter().map(|word| word.to_string_lossy())))
    }
}

fn fill(word: &OsStr, binary: &Path) -> OsString {
    let (word, mut filled, mut done) = (word.as_bytes(), Vec::new(), 0);
    for at in memmem::find_iter(word, PLACEHOLDER) {
        filled.extend([&word[done..at], binary.as_os_str().as_bytes()].concat());
        done = at + PLACEHOLDER.len();
    }
    filled.extend(&word[done..]);
    OsString::from_vec(filled)
}
