//! Showing one command other files at the paths of installed ones, in a mount namespace of its own.
//!
//! Whoever may not mount first makes a user namespace, in which they keep their own ids. The rights that this gives
//! end when the command starts.

use std::ffi::{CStr, CString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::ptr;

use anyhow::{Context, Result, bail};

#[derive(Clone)]
pub struct Mounts {
    /// Each installed file, and what takes its place.
    binds: Vec<(CString, CString)>,
    /// For the user and for the group.
    id_maps: [String; 2],
}

/// What it takes to get a mount namespace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Isolation {
    MountsAlone = 0,
    /// In this no process can change its user, and the files of others seem to belong to nobody.
    UserNamespace = 1,
}

impl Isolation {
    /// Root's commands may become another user, as those of an image build do.
    pub fn suits_any_command(self) -> bool {
        // SAFETY: the call has no arguments and cannot fail.
        self == Self::MountsAlone || unsafe { libc::geteuid() } != 0
    }
}

impl Mounts {
    pub fn new(binds: impl IntoIterator<Item = (impl AsRef<Path>, impl AsRef<Path>)>) -> Result<Self> {
        let text = |path: &Path| CString::new(path.as_os_str().as_bytes());
        let binds = binds.into_iter().map(|(installed, new)| Ok((text(installed.as_ref())?, text(new.as_ref())?)));
        // SAFETY: these calls have no arguments and cannot fail.
        let ids = unsafe { [libc::geteuid(), libc::getegid()] };
        Ok(Self { binds: binds.collect::<Result<_>>()?, id_maps: ids.map(|id| format!("{id} {id} 1")) })
    }

    /// Finds out whether mounting is allowed at all.
    pub fn probe() -> Result<Isolation> {
        Self::new([("/dev/null", "/dev/null")].into_iter().filter(|(path, _)| Path::new(path).exists()))?.try_out()
    }

    /// Whether mounts can be added to a job that has not asked for them.
    pub fn are_harmless() -> bool {
        Self::probe().is_ok_and(Isolation::suits_any_command)
    }

    /// Makes the mounts in a child that does nothing else. A command could tell only that it failed to start.
    pub fn try_out(&self) -> Result<Isolation> {
        let (mounts, mut child) = (self.clone(), Command::new("/"));
        // SAFETY: only system calls are made, which is allowed between fork and exec.
        unsafe { child.pre_exec(move || libc::_exit(mounts.enter()? as i32)) };
        let mut outcome = || match child.status()? {
            status if status.success() => Ok(Isolation::MountsAlone),
            status if status.code() == Some(Isolation::UserNamespace as i32) => Ok(Isolation::UserNamespace),
            status => bail!("{status}"),
        };
        outcome().context("cannot mount files in a private namespace")
    }

    pub fn apply(self, command: &mut Command) {
        // SAFETY: as above.
        unsafe { command.pre_exec(move || self.enter().map(drop)) };
    }

    /// The process must have only one thread.
    fn enter(&self) -> io::Result<Isolation> {
        // SAFETY: the pointers are null where that is allowed, or to live strings.
        unsafe {
            let may_mount = libc::unshare(libc::CLONE_NEWNS) == 0;
            if !may_mount {
                check(libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS))?;
                write_setting(c"/proc/self/setgroups", "deny")?;
                write_setting(c"/proc/self/uid_map", &self.id_maps[0])?;
                write_setting(c"/proc/self/gid_map", &self.id_maps[1])?;
            }
            // Otherwise the mounts would spread to the rest of the machine.
            check(libc::mount(ptr::null(), c"/".as_ptr(), ptr::null(), libc::MS_REC | libc::MS_SLAVE, ptr::null()))?;
            for (installed, new) in &self.binds {
                check(libc::mount(new.as_ptr(), installed.as_ptr(), ptr::null(), libc::MS_BIND, ptr::null()))?;
            }
            Ok(if may_mount { Isolation::MountsAlone } else { Isolation::UserNamespace })
        }
    }
}

fn write_setting(path: &CStr, value: &str) -> io::Result<()> {
    // SAFETY: the pointers are to live strings, and the descriptor is our own.
    unsafe {
        let file = check(libc::open(path.as_ptr(), libc::O_WRONLY | libc::O_CLOEXEC))?;
        let written = check(libc::write(file, value.as_ptr().cast(), value.len()) as i32);
        libc::close(file);
        written.map(drop)
    }
}

fn check(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
