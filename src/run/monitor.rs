//! The caller's hold on a running job: to hear how it goes, and to clean up if the process must end early.
//!
//! A signal ends a process without running destructors, so temporary files and the running command are also listed
//! here. They come and go under one lock, which [`Monitor::abandon`] takes and keeps.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use bstr::ByteSlice;
use walkdir::WalkDir;

type Listener = Box<dyn Fn(&str) + Send + Sync>;

/// Takes out of a temporary folder what is not the job's own. Returns whether the rest may go.
type Rescue = Box<dyn FnOnce() -> bool + Send>;

type Ending = fn(ProcessGroup);

/// Reports a job's progress and knows its temporary files. The default reports to nobody.
#[derive(Default)]
pub struct Monitor {
    listener: Option<Listener>,
    leftovers: Mutex<Leftovers>,
}

#[derive(Default)]
struct Leftovers {
    /// Each with what has to be done before it is removed.
    paths: Vec<(PathBuf, Option<Rescue>)>,
    /// Each with the way to end it. A server comes before its load.
    groups: Vec<(ProcessGroup, Ending)>,
}

impl Monitor {
    /// Calls `listener` with a few words as each step starts.
    pub fn new(listener: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { listener: Some(Box::new(listener)), ..Self::default() }
    }

    pub(crate) fn step(&self, what: &str) {
        if let Some(listener) = &self.listener {
            listener(what);
        }
    }

    /// Ends the job's command, removes its temporary files and calls `end`, which should end the process. Until that
    /// returns, the job can neither make a file nor replace its output. Call this from a thread that waits for signals.
    pub fn abandon(&self, end: impl FnOnce()) {
        let mut leftovers = self.lock();
        leftovers.groups.drain(..).rev().for_each(|(group, end)| end(group));
        leftovers.paths.drain(..).rev().for_each(remove);
        end();
    }

    /// Runs `create`, which makes a file or folder, and takes charge of removing that.
    pub(crate) fn temporary(&self, create: impl FnOnce() -> io::Result<PathBuf>) -> io::Result<Temporary<'_>> {
        let mut leftovers = self.lock();
        let path = create()?;
        leftovers.paths.push((path.clone(), None));
        Ok(Temporary { monitor: self, path, lock: None })
    }

    /// Starts `command`, which makes a process group of its own, and is in charge of that until `wait` returns.
    pub(super) fn supervise<T>(
        &self,
        command: &mut Command,
        wait: impl FnOnce(ProcessGroup) -> io::Result<T>,
    ) -> io::Result<T> {
        self.supervise_with(command, ProcessGroup::end, wait)?
    }

    /// The same for a command that is ended in another way.
    pub(super) fn supervise_with<T>(
        &self,
        command: &mut Command,
        end: Ending,
        wait: impl FnOnce(ProcessGroup) -> T,
    ) -> io::Result<T> {
        let mut leftovers = self.lock();
        let group = ProcessGroup { leader: command.spawn()?.id() as libc::pid_t };
        leftovers.groups.push((group, end));
        drop(leftovers);
        let result = wait(group);
        self.lock().groups.retain(|&(other, _)| other != group);
        Ok(result)
    }

    /// Runs `work` with no [`Monitor::abandon`] in the middle of it.
    pub(crate) fn uninterrupted<T>(&self, work: impl FnOnce() -> T) -> T {
        let _leftovers = self.lock();
        work()
    }

    fn lock(&self) -> MutexGuard<'_, Leftovers> {
        self.leftovers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A file or folder that is removed when this is dropped, or the job abandoned.
pub struct Temporary<'m> {
    pub monitor: &'m Monitor,
    pub path: PathBuf,
    /// Shows other jobs that a folder is in use.
    pub(super) lock: Option<File>,
}

impl Temporary<'_> {
    /// Leaves the file where it is.
    pub fn keep(self) {
        self.monitor.lock().paths.retain(|(path, _)| *path != self.path);
    }

    /// For a folder that is to stay once anything is put there.
    pub fn only_if_empty(&self) {
        let folder = self.path.clone();
        self.before_removal(Box::new(move || {
            let _ = fs::remove_dir(folder);
            false
        }));
    }

    pub fn before_removal(&self, rescue: Rescue) {
        let mut leftovers = self.monitor.lock();
        if let Some(own) = leftovers.paths.iter_mut().find(|(path, _)| *path == self.path) {
            own.1 = Some(rescue);
        }
    }
}

impl Drop for Temporary<'_> {
    fn drop(&mut self) {
        let mut leftovers = self.monitor.lock();
        leftovers.paths.extract_if(.., |(path, _)| *path == self.path).for_each(remove);
    }
}

fn remove((path, rescue): (PathBuf, Option<Rescue>)) {
    if rescue.is_none_or(|rescue| rescue()) {
        remove_all(&path);
    }
}

/// Removes a temporary file or folder. A folder stays if the command has left something mounted in it, which may well
/// be a folder of the user's.
pub fn remove_all(path: &Path) {
    if fs::remove_file(path).is_ok() || !path.exists() || holds_mount(path) || fs::remove_dir_all(path).is_ok() {
        return;
    }
    // Some folders in it cannot be written.
    for entry in WalkDir::new(path).into_iter().flatten().filter(|entry| entry.file_type().is_dir()) {
        let _ = fs::set_permissions(entry.path(), Permissions::from_mode(0o700));
    }
    let _ = fs::remove_dir_all(path);
}

/// The folder's own name is random, and has no character that the kernel would escape.
fn holds_mount(folder: &Path) -> bool {
    let (mounts, name) = (fs::read("/proc/self/mountinfo").unwrap_or_default(), folder.file_name().unwrap_or_default());
    mounts
        .lines()
        .filter_map(|line| line.split_str(" ").nth(4))
        .any(|point| point.contains_str(name.as_encoded_bytes()))
}

/// A command with all the processes that it has started.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct ProcessGroup {
    pub leader: libc::pid_t,
}

impl ProcessGroup {
    /// Returns whether any process was there.
    pub fn signal(self, signal: libc::c_int) -> bool {
        // SAFETY: no pointers are involved.
        unsafe { libc::killpg(self.leader, signal) == 0 }
    }

    /// Gives the processes a moment to clean up, and then kills them.
    pub fn end(self) {
        let deadline = Instant::now() + Duration::from_millis(500);
        self.signal(libc::SIGTERM);
        while self.signal(libc::SIGCONT) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(5));
        }
        self.signal(libc::SIGKILL);
    }
}
