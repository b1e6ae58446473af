//! Results of system calls.

use std::io;

/// A negative result is the error in `errno`. It does not allocate.
pub fn checked<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}
