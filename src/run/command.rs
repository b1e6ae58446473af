//! The user's command, with `{}` standing for the binary under test.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use bstr::ByteSlice;

use super::metric::Metric;
use super::ready::Ready;

const PLACEHOLDER: &str = "{}";

/// A program and its arguments. Every `{}` among them, also inside a word, stands for the binary under test.
///
/// It may be the load of a server, and may print the number to judge it by.
#[derive(Clone, Debug)]
pub struct CommandTemplate {
    words: Vec<OsString>,
    pub(crate) server: Option<Box<Server>>,
    pub(crate) metric: Option<Metric>,
}

#[derive(Clone, Debug)]
pub struct Server {
    pub command: CommandTemplate,
    pub ready: Ready,
}

impl CommandTemplate {
    /// Fails if there is no `{}`, since the command could not find the binary then.
    pub fn new(words: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Self> {
        let command = Self::any(words)?;
        command.ensure_placeholder().map(|()| command)
    }

    /// A command that needs no `{}`: the load of a server, or one that runs installed programs.
    pub fn any(words: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Self> {
        let words: Vec<OsString> = words.into_iter().map(Into::into).collect();
        ensure!(!words.is_empty(), "the command is empty");
        Ok(Self { words, server: None, metric: None })
    }

    /// Makes this the load of `server`. Each run starts that, waits until it is `ready`, and stops it in the end.
    #[must_use]
    pub fn with_server(self, server: Self, ready: Ready) -> Self {
        Self { server: Some(Box::new(Server { command: server, ready })), ..self }
    }

    /// Has timing judge by a number in the command's output.
    #[must_use]
    pub fn with_metric(self, metric: Metric) -> Self {
        Self { metric: Some(metric), ..self }
    }

    /// Whether the command or its server holds `{}`.
    pub fn has_placeholder(&self) -> bool {
        self.words.iter().any(|word| word.as_bytes().contains_str(PLACEHOLDER))
            || self.server.as_ref().is_some_and(|server| server.command.has_placeholder())
    }

    /// Fails unless one of them does.
    pub fn ensure_placeholder(&self) -> Result<()> {
        let who = if self.server.is_some() { "server" } else { "command" };
        ensure!(self.has_placeholder(), "the {who} would never run the binary: write {{}} where its path belongs");
        Ok(())
    }

    /// Whether `{}` is the program to start.
    pub(crate) fn starts_binary(&self) -> bool {
        self.program() == PLACEHOLDER
    }

    /// Whether the program under test is a server. If only the load holds `{}`, it is the client.
    pub(crate) fn tests_server(&self) -> bool {
        self.server.as_ref().is_some_and(|server| server.command.has_placeholder() || !self.has_placeholder())
    }

    /// As it was given, since a temporary path would mean nothing to the user.
    pub(super) fn program(&self) -> &OsStr {
        &self.words[0]
    }

    pub(crate) fn command(&self, binary: &Path) -> Command {
        let binary = binary.as_os_str().as_bytes();
        let fill = |word: &OsString| OsString::from_vec(word.as_bytes().replace(PLACEHOLDER, binary));
        let mut command = Command::new(fill(&self.words[0]));
        command.args(self.words[1..].iter().map(fill));
        command
    }
}

/// The command alone, without its server.
impl fmt::Display for CommandTemplate {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&shell_words::join(self.words.iter().map(|word| word.to_string_lossy())))
    }
}
