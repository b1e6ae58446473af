//! The allocator, and ending with an error and nothing left behind when it has no more to give.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::io::{self, Write};
use std::sync::{Mutex, OnceLock};

use memmap2::MmapMut;
use mimalloc::MiMalloc;

use super::console::Console;

/// Address space that is given back so that the clean-up has some. It is never touched.
const RESERVE_SIZE: usize = 16 << 20;
/// The thread that ran out may hold the lock that the clean-up needs.
const CLEAN_UP_SECONDS: u32 = 20;

static CONSOLE: OnceLock<&Console> = OnceLock::new();
static RESERVE: Mutex<Option<MmapMut>> = Mutex::new(None);

/// A rewrite makes millions of small allocations on several threads, which cost the C library's allocator a sixth of the run.
pub struct Allocator;

pub fn clean_up_when_exhausted(console: &'static Console) {
    CONSOLE.get_or_init(|| console);
    if let Ok(mut reserve) = RESERVE.lock() {
        *reserve = MmapMut::map_anon(RESERVE_SIZE).ok();
    }
}

#[cold]
fn give_up() -> ! {
    thread_local!(static HAS_GIVEN_UP: Cell<bool> = const { Cell::new(false) });
    let end = || -> ! {
        let _ = io::stderr().write_all(b"relayout: error: out of memory\n");
        // SAFETY: nothing is left that an exit handler would have to see to.
        unsafe { libc::_exit(1) }
    };
    if !HAS_GIVEN_UP.replace(true) {
        // Other threads that run out wait here for the end.
        let mut reserve = RESERVE.lock();
        reserve.iter_mut().for_each(|reserve| **reserve = None);
        // SAFETY: no pointers are involved.
        unsafe { libc::alarm(CLEAN_UP_SECONDS) };
        CONSOLE.get().into_iter().for_each(|console| console.monitor.abandon(|| end()));
    }
    end()
}

#[inline]
fn checked(memory: *mut u8) -> *mut u8 {
    if memory.is_null() { give_up() } else { memory }
}

// SAFETY: every call is passed on as it is.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        checked(unsafe { MiMalloc.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        checked(unsafe { MiMalloc.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        checked(unsafe { MiMalloc.realloc(memory, layout, size) })
    }

    #[inline]
    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        unsafe { MiMalloc.dealloc(memory, layout) }
    }
}
