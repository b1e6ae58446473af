//! The main job on a tree or on installed files. A binary that does not run or cannot be rewritten stays as it is.

use std::path::{Path, PathBuf};
use std::slice;

use anyhow::{Result, anyhow};

use super::batch::map_files;
use super::elsewhere;
use super::files::Files;
use super::member::{LeftAlone, Member};
use super::options::{Optimize, Subject};
use super::passage::write_drafts;
use super::roster::Roster;
use super::set::Set;
use super::summary::OptimizeSummary;
use crate::dwarf::Companion;
use crate::elf::MappedFile;
use crate::job::binary::Binary;
use crate::job::draft::{Draft, Replace};
use crate::job::profiles::{self, Profile};
use crate::job::tree_output::TreeOutput;
use crate::matching::{Claimant, OwnPart, divide};
use crate::package::{FileChange, Tree};
use crate::run::{CommandTemplate, Monitor, Staging};

pub fn run(job: &Optimize, monitor: &Monitor) -> Result<OptimizeSummary> {
    let profile = profiles::merge(&job.profiles)?;
    // The output is opened first, so that a bad path fails before a long training.
    let (output, mut roster) = match job.subject {
        Subject::Named => {
            let tree = Tree::open(&job.binary, monitor)?;
            tree.ensure_binaries()?;
            (TreeOutput::for_tree(&tree, &job.output, monitor)?, Roster::in_tree(job, tree, monitor)?)
        }
        Subject::Installed => (TreeOutput::overlay(&job.output, monitor)?, Roster::installed(job, monitor)?),
        Subject::InstalledInPlace => (TreeOutput::InPlace, Roster::installed(job, monitor)?),
    };
    rewrite(job, &mut roster, profile, output, monitor)
}

fn rewrite<'a>(
    job: &'a Optimize,
    roster: &mut Roster<'a>,
    profile: Profile,
    output: TreeOutput<'a>,
    monitor: &'a Monitor,
) -> Result<OptimizeSummary> {
    monitor.step("reading");
    let (mut check, mut files) = (roster.check.take(), Files::new(roster));
    let (roster, tree) = (&*roster, &roster.tree);
    // An output may name its own path, which must not be a temporary one.
    let paths = tree.binaries.iter().map(|binary| (tree.path_of(binary), Path::new("/").join(&binary.names[0])));
    let (inputs, outputs): (Vec<_>, Vec<_>) = paths.unzip();
    let chosen = (0..inputs.len()).filter(|&id| roster.left_alone[id].is_none());
    let binaries = Vec::from_iter(
        chosen.filter_map(|id| Some((id, files.admit(id, Binary::open_with(&inputs[id], &job.debug_files))?))),
    );
    let elves = Vec::from_iter(binaries.iter().filter_map(|(id, it)| Some((*id, it, files.admit(*id, it.elf())?))));
    let claimants = Vec::from_iter(elves.iter().map(|(_, binary, elf)| Claimant { path: binary.path, elf }));
    let mut claimed = Vec::from_iter(elves.iter().zip(divide(profile, &claimants, None)));
    claimed.retain(|(_, part)| job.profiles.is_empty() || !part.profile.is_empty());
    let (claimed, own_parts): (Vec<_>, Vec<_>) = claimed.into_iter().unzip();
    let sizes = claimed.iter().map(|(_, binary, _)| binary.file.len());
    let loaded = map_files(sizes, |index| claimed[index].1.rewritable(&claimed[index].2, &job.skip));
    let (mut programs, mut parts) = (Vec::new(), Vec::new());
    for ((&&(id, binary, _), part), loaded) in claimed.iter().zip(own_parts).zip(loaded) {
        files.set_share(id, if job.profiles.is_empty() { 0.0 } else { part.share });
        let Some(loaded) = files.admit(id, loaded) else { continue };
        programs.push((id, binary, loaded));
        parts.push(part);
    }
    if programs.is_empty() {
        return Err(files.nothing_done(job, roster));
    }

    let (scratch, mut members) = (Staging::private_folder(monitor)?, Vec::new());
    for (&(id, binary, ref loaded), OwnPart { profile, share }) in programs.iter().zip(parts) {
        let draft = Draft::create(&scratch.path.join("binary"), Replace::Name, monitor)?;
        let mut member = Member::new(job, binary, loaded, profile, (&outputs[id], draft), monitor)?;
        member.share_of_profile = share;
        member.explain_pins();
        member.left_alone = member.summary.warnings.pop().map(LeftAlone::refused);
        members.push(member);
    }
    let mut set = Set::new(job, members, monitor)?;
    let ids = Vec::from_iter(programs.iter().map(|&(id, ..)| id));
    let select = |staging: &mut Staging| {
        staging.select(ids.iter().map(|&id| (inputs[id].clone(), tree.binaries[id].names.clone())))?;
        let twins = ids.iter().enumerate().filter_map(|(index, &id)| Some((index, roster.twin(id)?)));
        twins.for_each(|(index, twin)| staging.add_twin(index, twin));
        anyhow::Ok(())
    };
    if let Some(check) = &mut check {
        select(&mut check.staging)?;
        if !job.checks {
            check.forget_baseline();
        }
    }
    let second_staging = || {
        let mut staging = roster.second_staging(job, monitor)?;
        select(&mut staging).map(|()| staging)
    };
    write_drafts(&mut set, check, &second_staging).map_err(|error| anyhow!(files.plainly(&format!("{error:#}"))))?;
    deliver(set, &ids, files, roster, output)
}

/// `ids` are those of the members among the tree's binaries.
fn deliver<'a>(
    mut set: Set<'a>,
    ids: &[usize],
    mut files: Files,
    roster: &Roster,
    output: TreeOutput<'a>,
) -> Result<OptimizeSummary> {
    let (job, tree, mut drafts) = (set.job, &roster.tree, Vec::from_iter(set.saved_profile.take()));
    let executed = set.members.iter().map(|member| member.executed).sum::<f64>().max(1.0);
    let (mut binaries, mut debug_files, mut about_debugging) = (Vec::new(), Vec::new(), Vec::new());
    for (member, &id) in set.members.iter_mut().zip(ids) {
        if member.takes_part() {
            binaries.push((&tree.binaries[id].names, MappedFile::open(member.draft.path())?));
            let (known, label) = (member.summary.warnings.len(), &files.list[id].path);
            debug_files.extend(place_companions(job, tree, member, &mut drafts)?);
            let mut warnings = member.summary.warnings.iter().map(|it| about(label, files.plainly(it)));
            set.summary.warnings.extend(warnings.by_ref().take(known));
            about_debugging.extend(warnings);
        }
        if job.profiles.is_empty() {
            files.set_share(id, member.executed / executed);
        }
        files.conclude(id, member);
    }
    if binaries.is_empty() {
        return Err(files.nothing_done(job, roster));
    }
    let binaries = binaries.iter().map(|(names, content)| FileChange { names, content });
    let debug_files = debug_files.iter().map(|(name, content)| FileChange { names: slice::from_ref(name), content });
    let advice_on_name = output.advice_on_name(tree);
    // Without `{}`, it is the user who has named the place.
    let is_moved = !matches!(output, TreeOutput::InPlace) && job.command.iter().any(CommandTemplate::has_placeholder);
    output.deliver(tree, &Vec::from_iter(binaries.chain(debug_files)), drafts, set.monitor)?;

    let mut summary = set.summary;
    let bound_to_place = files.bound_to_place(roster).filter(|_| is_moved);
    let about_loading = [files.namesakes(roster), bound_to_place, elsewhere::than_tree(job, roster)];
    summary.warnings.splice(..0, about_loading.into_iter().flatten());
    // Each file of a distribution names a debug file that is not installed.
    if let more @ 1.. = about_debugging.len().saturating_sub(1) {
        about_debugging[0] += &format!("; --json lists {more} more about debug information");
    }
    summary.warnings.extend(about_debugging.into_iter().take(1));
    if tree.is_signed() {
        summary.warnings.push("the input's signature was left out, since it no longer holds; sign the output".into());
    }
    summary.warnings.extend(advice_on_name);
    summary.add_files(files.list);
    Ok(summary)
}

fn about(label: &str, warning: String) -> String {
    if warning.starts_with(label) { warning } else { format!("{label}: {warning}") }
}

/// A tree gets no new files. So a debug file goes to the folder for those, or else replaces its predecessor in the
/// tree. Returns the latter.
fn place_companions<'a>(
    job: &Optimize,
    tree: &Tree,
    member: &mut Member<'a>,
    drafts: &mut Vec<Draft<'a>>,
) -> Result<Vec<(PathBuf, Vec<u8>)>> {
    let (mut replacing, mut dropped) = (Vec::new(), None);
    for companion in member.take_companions() {
        let Companion { path, source, .. } = &companion;
        let own = source.canonicalize().ok().and_then(|real| Some(real.strip_prefix(&tree.root).ok()?.to_owned()));
        let own = own.filter(|name| !tree.is_installed() && name.file_name() == path.file_name());
        if job.debug_files.output.as_ref().is_some_and(|folder| path.starts_with(folder)) {
            member.add_companion(&companion, drafts)?;
        } else if let Some(name) = own.filter(|name| tree.ensure_replaceable(slice::from_ref(name)).is_ok()) {
            member.summary.debug_files.push(name.display().to_string());
            replacing.push((name, companion.bytes));
        } else {
            dropped = Some(format!("{} does not fit the new file; --debug-out makes one that does", source.display()));
        }
    }
    member.summary.warnings.extend(dropped);
    Ok(replacing)
}
