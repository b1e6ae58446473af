//! Which cores a run may use.

use std::io;
use std::mem::zeroed;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cores {
    #[default]
    All,
    One(usize),
    /// For a server. Left alone, the scheduler keeps it on its client's core in one run and not in the next, which
    /// can halve its speed.
    LowerHalf,
    /// For its load.
    UpperHalf,
}

impl Cores {
    /// The core that the scheduler has put us on is allowed, and likely the idlest.
    pub fn current() -> Self {
        // SAFETY: no arguments.
        usize::try_from(unsafe { libc::sched_getcpu() }).map_or(Self::All, Self::One)
    }

    /// Those for the server of a command that runs on these.
    pub fn of_server(self) -> Self {
        if self == Self::UpperHalf { Self::LowerHalf } else { self }
    }

    /// Confines the calling process. It only makes system calls.
    pub fn enter(self) -> io::Result<()> {
        if self == Self::All {
            return Ok(());
        }
        // SAFETY: all zeros is an empty set, the size is that of a set, and every core is within it.
        unsafe {
            let (mut allowed, mut chosen): (libc::cpu_set_t, _) = (zeroed(), zeroed());
            libc::sched_getaffinity(0, size_of_val(&allowed), &mut allowed);
            let count = libc::CPU_COUNT(&allowed) as usize;
            let cores = (0..libc::CPU_SETSIZE as usize).filter(|&core| libc::CPU_ISSET(core, &allowed));
            let is_chosen = |&(rank, core): &(usize, usize)| match self {
                Self::All => true,
                Self::One(one) => core == one,
                Self::LowerHalf => rank < count.div_ceil(2),
                Self::UpperHalf => rank >= count.div_ceil(2),
            };
            cores.enumerate().filter(is_chosen).for_each(|(_, core)| libc::CPU_SET(core, &mut chosen));
            // One core has no upper half.
            if libc::CPU_COUNT(&chosen) > 0 {
                super::checked(libc::sched_setaffinity(0, size_of_val(&chosen), &chosen))?;
            }
        }
        Ok(())
    }
}
