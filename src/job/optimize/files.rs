//! What is said about the binaries of an application.

use anyhow::{Result, anyhow};

use super::member::{LeftAlone, Member};
use super::options::Optimize;
use super::roster::Roster;
use super::summary::{FileStatus, FileSummary, OptimizeSummary};
use crate::package::TreeBinary;

/// How many files an error names.
const LISTED: usize = 5;

/// What is known so far of each of the tree's binaries.
pub struct Files {
    pub list: Vec<FileSummary>,
    /// What comes before a name in messages, and means nothing to the user.
    prefix: Option<String>,
    has_sampled_shares: bool,
}

impl Files {
    pub fn new(roster: &Roster) -> Self {
        let (tree, has_sampled_shares) = (&roster.tree, roster.survey.is_telling());
        let describe = |(id, binary): (usize, &TreeBinary)| {
            let LeftAlone { status, reason } = roster.left_alone[id].clone().unwrap_or(LeftAlone::NEVER_RAN);
            let (path, share_of_run) = (tree.label(binary), if has_sampled_shares { roster.share(id) } else { 0.0 });
            FileSummary { path, share_of_run, status, reason, summary: unchanged(binary.size) }
        };
        let list = tree.binaries.iter().enumerate().map(describe).collect();
        Self { list, prefix: (!tree.is_installed()).then(|| format!("{}/", tree.root.display())), has_sampled_shares }
    }

    pub fn plainly(&self, text: &str) -> String {
        self.prefix.as_ref().map_or_else(|| text.into(), |prefix| text.replace(prefix, ""))
    }

    /// An error refuses the file.
    pub fn admit<T>(&mut self, id: usize, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.leave(id, LeftAlone::refused(error))).ok()
    }

    fn leave(&mut self, id: usize, LeftAlone { status, reason }: LeftAlone) {
        let reason = reason.map(|reason| self.plainly(&reason).replacen(&format!("{}: ", self.list[id].path), "", 1));
        (self.list[id].status, self.list[id].reason) = (status, reason);
    }

    /// From the counts, which the samples take precedence over.
    pub fn set_share(&mut self, id: usize, share: f64) {
        if !self.has_sampled_shares {
            self.list[id].share_of_run = share;
        }
    }

    pub fn conclude(&mut self, id: usize, member: &mut Member) {
        let mut summary = std::mem::take(&mut member.summary);
        summary.warnings = summary.warnings.iter().map(|warning| self.plainly(warning)).collect();
        match member.left_alone.take() {
            None => (self.list[id].status, self.list[id].summary) = (FileStatus::Optimized, summary),
            Some(left_alone) => {
                let own = &mut self.list[id].summary;
                (own.profile_share_matched, own.culprits) = (summary.profile_share_matched, summary.culprits);
                self.leave(id, left_alone);
            }
        }
    }

    /// A sentence about the unused files in whose place the command loaded others.
    pub fn namesakes(&self, roster: &Roster) -> Option<String> {
        let files = roster.namesakes().map(|(seen, id)| (seen, &self.list[id]));
        let mut unused = files.filter(|(_, file)| file.status == FileStatus::Unused && file.reason.is_none());
        let (seen, file) = unused.next()?;
        let more = match unused.count() {
            0 => String::new(),
            more => format!(", and likewise with {more} more"),
        };
        Some(format!("the command uses {}, and not the tree's {}{more}", seen.display(), file.path))
    }

    /// A sentence about a new file of a folder that the command would not find in a copy of that folder.
    pub fn bound_to_place(&self, roster: &Roster) -> Option<String> {
        let optimized = self.list.iter().enumerate().filter(|(_, file)| file.status == FileStatus::Optimized);
        let twin = optimized.filter_map(|(id, _)| roster.twin(id)).find(|twin| twin.starts_with(&roster.tree.root))?;
        let (twin, tree) = (twin.display(), roster.tree.path.display());
        Some(format!("the command loads {twin} by that path, so the output is of use only in the place of {tree}"))
    }

    pub fn nothing_done(&self, job: &Optimize, roster: &Roster) -> anyhow::Error {
        let refused = self.list.iter().filter(|file| file.status == FileStatus::Refused);
        let refused = Vec::from_iter(refused.filter_map(|it| Some(format!("{}: {}", it.path, it.reason.as_ref()?))));
        let place = if roster.tree.is_installed() { "this machine".into() } else { job.binary.display().to_string() };
        let headline = match &job.command {
            _ if !refused.is_empty() => "no file can be optimized".into(),
            Some(command) if job.profiles.is_empty() => {
                let lacks_root = !command.has_placeholder() && !roster.tree.is_installed();
                let advice = if lacks_root { "; write {} where its root belongs" } else { "" };
                format!("the command `{command}` never ran a binary of {place}{advice}")
            }
            _ => format!("the profile matches nothing in {place}"),
        };
        let details = refused.into_iter().chain(self.namesakes(roster)).take(LISTED);
        anyhow!(details.fold(headline, |text, line| format!("{text}\n  {line}")))
    }
}

fn unchanged(size: u64) -> OptimizeSummary {
    OptimizeSummary { file_size_before: size, file_size_after: size, ..OptimizeSummary::default() }
}
