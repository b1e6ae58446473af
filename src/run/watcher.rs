//! Looking at the processes of a run while it goes on.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use libc::pid_t;

use super::keeper::Keeper;

/// Watches the program under test: the command, or its server.
///
/// Those processes are children of a keeper, so a watcher may trace them and wait for them with `__WNOTHREAD`.
pub trait Watcher: Sync {
    /// Runs on a thread of its own, from when the command has started or the server is ready. It must return once
    /// [`Watched::is_over`]; only then is a server stopped.
    fn watch(&self, processes: &Watched) -> Result<()>;

    /// Whether to be called before the first `exec` instead, which then waits for [`Watched::release`].
    fn holds_start(&self) -> bool {
        false
    }
}

/// A process and all that it starts.
pub struct Watched<'f> {
    pub first: pid_t,
    keeper: &'f Keeper,
    progress: &'f RunProgress,
}

impl Watched<'_> {
    /// Those that live now, daemons included.
    pub fn members(&self) -> Vec<pid_t> {
        self.keeper.members().iter().map(|member| member.pid).collect()
    }

    /// Whether the command has ended.
    pub fn is_over(&self) -> bool {
        self.progress.is_over.load(SeqCst)
    }

    pub fn release(&self) {
        self.keeper.hold(false);
    }
}

#[derive(Default)]
struct RunProgress {
    has_begun: AtomicBool,
    is_over: AtomicBool,
}

/// The run's side of a watcher's thread, if there is any.
pub(super) struct Watching<'s> {
    progress: &'s RunProgress,
    thread: Option<ScopedJoinHandle<'s, Result<()>>>,
}

impl Watching<'_> {
    pub fn begin(&self) {
        self.progress.has_begun.store(true, SeqCst);
    }

    /// Returns when the watcher has.
    pub fn finish(&mut self) -> Result<()> {
        self.progress.is_over.store(true, SeqCst);
        self.thread.take().map_or(Ok(()), |thread| thread.join().expect("a watcher does not panic"))
    }
}

impl Drop for Watching<'_> {
    fn drop(&mut self) {
        self.progress.is_over.store(true, SeqCst);
    }
}

/// `run` spawns the keeper.
pub(super) fn watched<T>(
    by: Option<(&dyn Watcher, &Keeper)>,
    run: impl FnOnce(&mut Watching) -> Result<T>,
) -> Result<T> {
    let progress = &RunProgress::default();
    thread::scope(|scope| {
        let thread = by.map(|(watcher, keeper)| {
            keeper.hold(watcher.holds_start());
            thread::Builder::new().spawn_scoped(scope, move || attend(watcher, keeper, progress))
        });
        let mut watching = Watching { progress, thread: thread.transpose().context("cannot start a thread")? };
        let result = run(&mut watching)?;
        watching.finish().map(|()| result)
    })
}

fn attend(watcher: &dyn Watcher, keeper: &Keeper, progress: &RunProgress) -> Result<()> {
    loop {
        let is_over = progress.is_over.load(SeqCst);
        match keeper.first().filter(|_| watcher.holds_start() || progress.has_begun.load(SeqCst)) {
            Some(first) => {
                let processes = Watched { first, keeper, progress };
                let result = watcher.watch(&processes);
                processes.release();
                return result;
            }
            None if is_over => return Ok(()),
            None => thread::sleep(Duration::from_micros(200)),
        }
    }
}
