//! Replacing files where they are, so that all of them can come back, even after a kill.
//!
//! Each original gets a second name beside it, and new files are renamed over the first. No file is ever missing or
//! half written, and running programs keep what they have mapped. Before that, a journal lists the paths. Whoever finds
//! a journal that no process has locked settles it: the originals return, unless it says that the new files are to stay.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::attributes;
use super::monitor::{Monitor, Temporary};
use crate::address::New;
use crate::elf::{Elf, MappedFile};
use crate::instrument::secret;
use crate::map;

const JOURNAL: &str = "relayout-journal-";
const ORIGINAL: &str = ".relayout-original-";
const NEW: &str = ".relayout-new-";
const LINK: &str = ".relayout-link-";

/// The first byte of a journal. Then come the paths, each with a zero byte behind it.
const PUT_BACK: u8 = b'-';
const KEEP: u8 = b'+';

/// Puts the originals back when it is dropped, or the job abandoned.
pub struct Swap<'m> {
    temporary: Temporary<'m>,
    /// Locked.
    journal: File,
}

impl<'m> Swap<'m> {
    /// The paths are absolute.
    pub fn begin(files: &[PathBuf], monitor: &'m Monitor) -> Result<Self> {
        let mut text = vec![PUT_BACK];
        for file in files {
            let kept = beside(file, ORIGINAL);
            let advice = "if no other job is at work on it, rename that back";
            ensure!(
                !kept.exists(),
                "cannot replace {}: it has an original in {}; {advice}",
                file.display(),
                kept.display()
            );
            text.extend([file.as_os_str().as_bytes(), b"\0"].concat());
        }
        let (name, mut journal) = (format!("{JOURNAL}{}", secret()?), None);
        let create = || {
            let mut paths = journal_folders().into_iter().map(|folder| folder.join(&name));
            let (path, file) = paths.find_map(|path| Some((path.clone(), attributes::create(&path).ok()?))).unzip();
            journal = file;
            path.ok_or_else(|| io::Error::other("no temporary folder can be written"))
        };
        let temporary = monitor.temporary(create).context("cannot start a journal")?;
        let mut journal = journal.expect("the file was made");
        let mut write = || journal.lock().and_then(|()| journal.write_all(&text)).and_then(|()| journal.sync_all());
        write().with_context(|| format!("cannot write {}", temporary.path.display()))?;
        let path = temporary.path.clone();
        temporary.before_removal(Box::new(move || fs::read(path).is_ok_and(|text| settle(&text).is_ok())));
        for file in files {
            let linked = monitor.uninterrupted(|| fs::hard_link(file, beside(file, ORIGINAL)));
            linked.with_context(|| format!("cannot replace {}", file.display()))?;
        }
        Ok(Self { temporary, journal })
    }

    /// `names` are the hard links to one file. The new one gets its owner, mode, times and extended attributes.
    pub fn put(&self, names: &[PathBuf], content: &[u8]) -> Result<()> {
        let (original, new) = (beside(&names[0], ORIGINAL), beside(&names[0], NEW));
        let put = || {
            let file = self.temporary.monitor.uninterrupted(|| attributes::create(&new))?;
            attributes::fill(&file, content)?;
            attributes::copy(&original, &original.metadata()?, &new)?;
            // The machine may need this file to start again.
            file.sync_all()?;
            drop(file);
            self.link(&new, names).and_then(|()| fs::remove_file(&new))
        };
        put().with_context(|| format!("cannot replace {}", names[0].display()))
    }

    pub fn put_original(&self, names: &[PathBuf]) -> Result<()> {
        self.link(&beside(&names[0], ORIGINAL), names)
            .with_context(|| format!("cannot put back {}", names[0].display()))
    }

    fn link(&self, source: &Path, names: &[PathBuf]) -> io::Result<()> {
        let link =
            |name: &PathBuf| fs::hard_link(source, beside(name, LINK)).and_then(|()| rename(&beside(name, LINK), name));
        self.temporary.monitor.uninterrupted(|| names.iter().try_for_each(link))
    }

    /// From now on the new files stay, whatever happens.
    pub fn keep(&self) -> io::Result<()> {
        self.journal.write_all_at(&[KEEP], 0).and_then(|()| self.journal.sync_all())
    }

    /// Settles the journals of this user's killed jobs. Returns a sentence for each file that came back.
    pub fn recover() -> Result<Vec<String>> {
        let mut sentences = Vec::new();
        let entries = journal_folders().into_iter().flat_map(fs::read_dir).flatten().flatten();
        for entry in entries.filter(|entry| entry.file_name().as_bytes().starts_with(JOURNAL.as_bytes())) {
            let Some((_locked, text)) = read_abandoned(&entry.path()) else { continue };
            let blame = || format!("cannot undo the killed job that left {}", entry.path().display());
            let returned = settle(&text).with_context(blame)?;
            fs::remove_file(entry.path()).with_context(blame)?;
            sentences.extend(returned.iter().map(|file| format!("put back {}, after a killed job", file.display())));
        }
        Ok(sentences)
    }
}

/// The next run may have another `$TMPDIR`, and the first folder outlasts a restart.
fn journal_folders() -> [PathBuf; 3] {
    ["/var/tmp".into(), "/tmp".into(), std::env::temp_dir()]
}

/// Anyone can write to those folders, so a journal counts only if it is our own.
fn read_abandoned(path: &Path) -> Option<(File, Vec<u8>)> {
    let mut file = OpenOptions::new().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path).ok()?;
    file.try_lock().ok()?;
    let (found, mut text) = (file.metadata().ok()?, Vec::new());
    // SAFETY: the call has no arguments and cannot fail.
    let is_own = found.is_file() && found.nlink() == 1 && found.uid() == unsafe { libc::geteuid() };
    // An empty one may be about to be locked.
    (is_own && file.read_to_end(&mut text).ok()? > 0).then_some((file, text))
}

/// Returns the files that came back. One that cannot does not stop the others.
fn settle(journal: &[u8]) -> Result<Vec<&Path>> {
    let Some((&state, paths)) = journal.split_first() else { return Ok(Vec::new()) };
    let paths = paths.split_inclusive(|&byte| byte == 0).filter_map(|path| path.strip_suffix(b"\0"));
    let settle_file = |file| -> io::Result<Option<&Path>> {
        let _ = [NEW, LINK].map(|prefix| fs::remove_file(beside(file, prefix)));
        let kept = beside(file, ORIGINAL);
        let Ok(original) = kept.metadata() else { return Ok(None) };
        let present = file.metadata().ok();
        // Somebody may have installed another version since.
        let is_foreign = present.as_ref().is_some_and(|it| it.mtime() != original.mtime() && !is_rewritten(file));
        if state == KEEP || is_foreign || present.is_some_and(|it| it.ino() == original.ino()) {
            return fs::remove_file(kept).map(|()| None);
        }
        rename(&kept, file).map(|()| Some(file))
    };
    let outcomes = paths.map(|path| Path::new(OsStr::from_bytes(path)));
    let outcomes =
        outcomes.map(|file| settle_file(file).with_context(|| format!("cannot put back {}", file.display())));
    outcomes.collect::<Vec<_>>().into_iter().filter_map(Result::transpose).collect()
}

/// Renaming does nothing if both names are of one file.
fn rename(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to).inspect(|()| _ = fs::remove_file(from))
}

fn beside(file: &Path, prefix: &str) -> PathBuf {
    file.with_file_name(OsString::from_iter([prefix.as_ref(), file.file_name().unwrap_or_default()]))
}

/// Whether the file is a counting or an optimized copy.
pub fn is_rewritten(path: &Path) -> bool {
    let is_output = |elf: Elf<New>| elf.new_code().is_some() || elf.section(map::SECTION).is_some();
    MappedFile::open(path).is_ok_and(|file| Elf::parse(&file).is_ok_and(is_output))
}
