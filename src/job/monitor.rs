//! The caller's hold on a running job: to hear how it goes, and to clean up if the process must end early.
//!
//! A signal ends a process without running destructors, so temporary files are also listed here. Creating, renaming
//! and removing them all happen under one lock, which [`Monitor::abandon`] takes and keeps.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

type Listener = Box<dyn Fn(&str) + Send + Sync>;

/// Reports a job's progress and knows its temporary files. The default reports to nobody.
#[derive(Default)]
pub struct Monitor {
    listener: Option<Listener>,
    temporary: Mutex<Vec<PathBuf>>,
}

impl Monitor {
    /// Calls `listener` with a few words as each step starts.
    pub fn new(listener: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { listener: Some(Box::new(listener)), ..Self::default() }
    }

    pub fn step(&self, what: &str) {
        if let Some(listener) = &self.listener {
            listener(what);
        }
    }

    /// Removes the job's temporary files and calls `end`, which should end the process. Until it returns, the job
    /// can neither make another file nor replace its output. Call this from a thread that waits for signals.
    pub fn abandon(&self, end: impl FnOnce()) {
        let mut paths = self.lock();
        paths.drain(..).for_each(|path| remove(&path));
        end();
    }

    /// Runs `create`, which makes a file or folder, and takes charge of removing that.
    pub(super) fn temporary(&self, create: impl FnOnce() -> io::Result<PathBuf>) -> io::Result<Temporary<'_>> {
        let mut paths = self.lock();
        let path = create()?;
        paths.push(path.clone());
        Ok(Temporary { monitor: self, path })
    }

    /// Runs `work` with no [`Monitor::abandon`] in the middle of it.
    pub(super) fn uninterrupted<T>(&self, work: impl FnOnce() -> T) -> T {
        let _paths = self.lock();
        work()
    }

    fn lock(&self) -> MutexGuard<'_, Vec<PathBuf>> {
        self.temporary.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A file or folder that is removed when this is dropped, or the job abandoned.
pub(super) struct Temporary<'m> {
    pub monitor: &'m Monitor,
    pub path: PathBuf,
}

impl Drop for Temporary<'_> {
    fn drop(&mut self) {
        let mut paths = self.monitor.lock();
        paths.retain(|path| *path != self.path);
        remove(&self.path);
    }
}

fn remove(path: &Path) {
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
}
