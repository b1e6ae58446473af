//! Which threads belong to a recording.
//!
//! `/proc` shows the threads and children of a process, but not the daemons that have left it. So threads also have
//! *watches*: events that are inherited, and report each birth.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::mem::take;
use std::os::fd::OwnedFd;

use anyhow::Result;
use libc::pid_t;
use rustc_hash::{FxHashMap, FxHashSet};

use super::events;
use super::process::Thread;
use super::ring::{LifeEvent, Ring};
use crate::run::descendants::{Descendant, each_number_in};
use crate::run::thread_state::{self, Activity};

/// Room for a thousand short lives, and a whole number of pages of any size.
const RING_SIZE: usize = 64 << 10;

#[derive(Default)]
pub struct ProcessFamily {
    /// The processes, by id.
    members: BTreeMap<pid_t, Descendant>,
    /// All processes of the machine at the last look.
    listed: FxHashSet<pid_t>,
    /// Our threads at the last look.
    usage: FxHashMap<pid_t, Activity>,
    /// For each core, with the event that owns it.
    rings: Vec<(usize, OwnedFd, Ring)>,
    /// The threads that watches have reported since the last look, and those that started them.
    born: FxHashSet<pid_t>,
    parents: FxHashSet<pid_t>,
}

/// A thread, and what it has done since the last look.
pub struct FamilyThread {
    pub thread: Thread,
    pub usage: Activity,
    /// It is new, and no watch has reported it. So it has inherited no events.
    pub is_stranger: bool,
    /// It has started a thread or a process, or may have.
    pub is_parent: bool,
}

impl ProcessFamily {
    pub fn attend(&mut self, core: usize) -> Result<()> {
        let owner = events::open_idle(core).map_err(events::refusal)?;
        let ring = Ring::map(&owner, RING_SIZE)?;
        self.rings.push((core, owner, ring));
        Ok(())
    }

    /// One for each core.
    pub fn open_watches(&self, thread: pid_t) -> io::Result<Vec<OwnedFd>> {
        self.rings.iter().map(|(core, owner, _)| events::open_watch(thread, *core, owner)).collect()
    }

    pub fn add(&mut self, process: pid_t) {
        Descendant::read(process).into_iter().for_each(|found| self.admit(found));
    }

    fn admit(&mut self, process: Descendant) {
        if process.pid != std::process::id() as pid_t {
            self.members.insert(process.pid, process);
        }
    }

    fn read_births(&mut self) {
        let mut threads_gained: FxHashMap<pid_t, i32> = FxHashMap::default();
        for (.., ring) in &mut self.rings {
            while let Some(event) = ring.next_life_event() {
                match event {
                    LifeEvent::Birth { child, parent } => {
                        self.born.insert(child.id);
                        self.parents.insert(parent);
                        *threads_gained.entry(child.process).or_default() += 1;
                    }
                    LifeEvent::End(thread) => *threads_gained.entry(thread.process).or_default() -= 1,
                }
            }
        }
        threads_gained.into_iter().filter(|&(_, gained)| gained > 0).for_each(|(process, _)| self.add(process));
    }

    /// Whether any thread has been born since the last look began. Is due before the rings fill.
    pub fn has_grown(&mut self) -> bool {
        self.read_births();
        !self.born.is_empty()
    }

    /// All that live now.
    pub fn look(&mut self) -> Vec<FamilyThread> {
        self.read_births();
        let (born, parents, before) = (take(&mut self.born), take(&mut self.parents), take(&mut self.usage));
        self.find_members();
        let threads: Vec<Thread> = self.members.keys().flat_map(|&process| Thread::all_of(process)).collect();
        self.read_births();
        let is_stranger = |id| !(before.contains_key(&id) || born.contains(&id) || self.born.contains(&id));
        // Which of their threads has started a stranger is not known.
        let origins = threads.iter().filter(|thread| is_stranger(thread.id)).map(|thread| match thread.process {
            process if process == thread.id => self.members[&process].parent,
            process => process,
        });
        let origins: FxHashSet<pid_t> = origins.collect();
        let describe = |thread: Thread| {
            let total = *self.usage.entry(thread.id).or_insert(thread_state::activity(thread.id).unwrap_or_default());
            FamilyThread {
                thread,
                usage: total.since(before.get(&thread.id).copied().unwrap_or_default()),
                is_stranger: is_stranger(thread.id),
                is_parent: parents.contains(&thread.id) || origins.contains(&thread.process),
            }
        };
        threads.into_iter().map(describe).collect()
    }

    /// Drops those that have ended, and adds the children of the others.
    fn find_members(&mut self) {
        // An id may have been used again.
        self.members.retain(|&id, known| Descendant::read(id).is_some_and(|now| now.started == known.started));
        let before = take(&mut self.listed);
        if let Ok(folder) = File::open("/proc") {
            each_number_in(&folder, |id| _ = self.listed.insert(id));
        }
        let new = self.listed.difference(&before).filter(|id| !self.members.contains_key(id));
        let mut new: Vec<_> = new.filter_map(|&id| Descendant::read(id)).collect();
        // Parents come first.
        new.sort_by_key(|process| (process.started, process.pid));
        for process in new {
            if self.members.contains_key(&process.parent) {
                self.admit(process);
            }
        }
    }
}
