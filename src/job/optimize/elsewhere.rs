//! Telling a user who names a launcher that the work is done in other files.

use std::path::Path;

use super::sighted;
use crate::run::{CommandTemplate, RunSurvey};

/// How many files are named.
const LISTED: usize = 4;

/// A warning, if other files have most of the time that a rewrite could shorten.
pub fn warning(survey: &RunSurvey, binaries: &[&Path], command: &CommandTemplate) -> Option<String> {
    let is_own = |file: &Path| binaries.iter().any(|binary| sighted::is_binary(file, binary));
    let (own, mut others): (Vec<_>, Vec<_>) = survey.ranked().into_iter().partition(|(file, _)| is_own(file));
    others.retain(|(file, _)| !is_loader(file));
    let sum = |files: &[(&Path, f64)]| files.iter().fold(0.0, |sum, (_, share)| sum + share);
    // An emulator loads the binary as data.
    if !survey.is_telling() || own.is_empty() || sum(&others) <= (1.0 - survey.kernel) / 2.0 {
        return None;
    }
    let listed = others.iter().take(LISTED).filter(|(_, share)| *share >= others[0].1 / 20.0);
    let listed: Vec<_> = listed.map(|(file, share)| format!("{} ({:.0}%)", file.display(), 100.0 * share)).collect();
    Some(format!(
        "most of the command's time is elsewhere: only {:.0}% is in {}, and more in {}. To optimize those too:\n  {}",
        100.0 * sum(&own),
        binaries[0].display(),
        listed.join(", "),
        for_all(binaries[0], command)
    ))
}

/// It cannot be rewritten.
fn is_loader(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(b"ld-linux") || name.starts_with(b"ld-musl")
}

/// The command line that does the same job on all files.
fn for_all(binary: &Path, command: &CommandTemplate) -> String {
    let binary = std::path::absolute(binary).unwrap_or_else(|_| binary.into());
    let spell = |template: &CommandTemplate| {
        let command = template.command(&binary);
        shell_words::join([command.get_program()].into_iter().chain(command.get_args()).map(|it| it.to_string_lossy()))
    };
    let serving = command.server.as_ref().map(|server| {
        let words = ["--serve", &spell(&server.command), "--ready", &server.ready.to_string()].map(String::from);
        shell_words::join(words) + " "
    });
    format!("relayout optimize --all -o overlay {}-- {}", serving.unwrap_or_default(), spell(command))
}
