//! Finding out which of many files a command opens.
//!
//! The kernel reports that at no cost to the command, however briefly a file is loaded, and also if it is copied first
//! or run by an emulator. A file that cannot be watched is taken for opened, which only costs time.

use std::path::PathBuf;

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};
use rustc_hash::FxHashSet;

pub struct OpenWatch {
    inotify: Option<Inotify>,
    /// For each name of each file.
    watches: Vec<Vec<Option<WatchDescriptor>>>,
}

impl OpenWatch {
    /// Each file may have several names.
    pub fn start(files: impl Iterator<Item = Vec<PathBuf>>) -> Self {
        let inotify = Inotify::init().ok();
        let watch = |name| inotify.as_ref()?.watches().add(name, WatchMask::OPEN | WatchMask::ONESHOT).ok();
        Self { watches: files.map(|names| names.into_iter().map(watch).collect()).collect(), inotify }
    }

    /// Whether each has been opened since.
    pub fn finish(mut self) -> Vec<bool> {
        let (mut opened, mut has_lost_events, mut buffer) = (FxHashSet::default(), false, vec![0; 1 << 16]);
        while let Some(Ok(events)) = self.inotify.as_mut().map(|inotify| inotify.read_events(&mut buffer)) {
            for event in events {
                has_lost_events |= event.mask.contains(EventMask::Q_OVERFLOW);
                opened.insert(event.wd.get_watch_descriptor_id());
            }
        }
        let is_opened = |watch: &Option<WatchDescriptor>| {
            has_lost_events || watch.as_ref().is_none_or(|watch| opened.contains(&watch.get_watch_descriptor_id()))
        };
        self.watches.iter().map(|names| names.iter().any(is_opened)).collect()
    }
}
