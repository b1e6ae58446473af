//! Telling a user who names a launcher that the work is done in other files.

use std::path::Path;

use super::options::Optimize;
use super::roster::Roster;
use super::sighted;
use crate::package::TreeKind;
use crate::run::{CommandTemplate, RunSurvey};

/// How many files are named.
const LISTED: usize = 4;
/// Of the time that a rewrite could shorten, other files may have this share before the user is told.
const MOST_ELSEWHERE: f64 = 0.5;
/// Whoever builds a wheel knows that the interpreter takes its part.
const MOST_BESIDE_WHEEL: f64 = 0.9;
/// And they need this much more of all time. Where the kernel has most of it, few samples are left to tell.
const LEAST_LEAD: f64 = 0.1;

/// A warning, if too much of the time is in other files than `binaries`.
pub fn than_binaries(survey: &RunSurvey, binaries: &[&Path], command: &CommandTemplate) -> Option<String> {
    let is_own = |file: &Path| binaries.iter().any(|binary| sighted::is_binary(file, binary));
    let found = describe(survey, binaries[0], &is_own, MOST_ELSEWHERE)?;
    Some(format!("{found}. To optimize those too:\n  {}", for_all(binaries[0], command)))
}

pub fn than_tree(job: &Optimize, roster: &Roster) -> Option<String> {
    let (tree, command) = (&roster.tree, job.command.as_ref()?);
    let most = if tree.kind == TreeKind::Wheel { MOST_BESIDE_WHEEL } else { MOST_ELSEWHERE };
    let found = describe(&roster.survey, &tree.path, &|file| roster.holds(file), most)?;
    Some(match tree.kind {
        TreeKind::Folder => format!("{found}. To optimize those too:\n  {}", for_all(&tree.path, command)),
        _ => format!("{found}. Once it is installed, `relayout optimize --all` takes those too"),
    })
}

fn describe(survey: &RunSurvey, input: &Path, is_own: &dyn Fn(&Path) -> bool, most: f64) -> Option<String> {
    let (own, mut others): (Vec<_>, Vec<_>) = survey.ranked().into_iter().partition(|(file, _)| is_own(file));
    others.retain(|(file, _)| !is_loader(file));
    let sum = |files: &[(&Path, f64)]| files.iter().fold(0.0, |sum, (_, share)| sum + share);
    let is_elsewhere = sum(&others) > ((1.0 - survey.kernel) * most).max(sum(&own) + LEAST_LEAD);
    // An emulator loads the binary as data.
    if !survey.is_telling() || own.is_empty() || !is_elsewhere {
        return None;
    }
    let listed = others.iter().take(LISTED).filter(|(_, share)| *share >= others[0].1 / 20.0);
    let listed: Vec<_> = listed.map(|(file, share)| format!("{} ({:.0}%)", file.display(), 100.0 * share)).collect();
    let (share, input, listed) = (100.0 * sum(&own), input.display(), listed.join(", "));
    Some(format!("most of the command's time is elsewhere: only {share:.0}% is in {input}, and more in {listed}"))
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
