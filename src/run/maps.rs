//! The lines of `/proc/PID/maps`.

use std::fs;
use std::ops::Range;

use bstr::ByteSlice;
use libc::pid_t;

use crate::address::{FileOffset, RunningAddr};

pub struct MemoryArea<'a> {
    pub addresses: Range<RunningAddr>,
    pub is_executable: bool,
    pub offset: FileOffset,
    /// Of a file, or the kernel's name in brackets. Empty for plain memory.
    pub path: &'a [u8],
    pub is_deleted: bool,
}

/// Empty if the thread is gone.
pub fn read(thread: pid_t) -> Vec<u8> {
    fs::read(format!("/proc/{thread}/maps")).unwrap_or_default()
}

/// In the order of their addresses.
pub fn parse(text: &[u8]) -> Vec<MemoryArea<'_>> {
    text.lines().filter_map(parse_line).collect()
}

fn parse_line(line: &[u8]) -> Option<MemoryArea<'_>> {
    let number = |digits: &[u8]| u64::from_str_radix(digits.to_str().ok()?, 16).ok();
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let ((start, end), rights, offset) = (fields.next()?.split_once_str("-")?, fields.next()?, fields.next()?);
    let path = fields.nth(2).unwrap_or_default().trim_ascii_start();
    let (path, is_deleted) = path.strip_suffix(b" (deleted)").map_or((path, false), |path| (path, true));
    let is_plain = path.starts_with(b"[anon") || path == b"/anon_hugepage";
    Some(MemoryArea {
        addresses: RunningAddr::new(number(start)?)..RunningAddr::new(number(end)?),
        is_executable: rights.get(2) == Some(&b'x'),
        offset: FileOffset::new(number(offset)?),
        path: if is_plain { &[] } else { path },
        is_deleted,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_keep_their_spaces() {
        let areas = parse(
            b"1000-3000 r-xp 00002000 fe:00 12    /a b/c  d (deleted)\n4000-5000 rw-p 00000000 00:00 0 \n\
              6000-7000 r-xp 00000000 00:10 7  /anon_hugepage (deleted)\nnonsense\n",
        );
        let seen: Vec<_> =
            areas.iter().map(|it| (it.addresses.end.get(), it.is_executable, it.offset.get(), it.path)).collect();
        assert_eq!(seen, [(0x3000, true, 0x2000, &b"/a b/c  d"[..]), (0x5000, false, 0, b""), (0x7000, true, 0, b"")]);
        assert_eq!(Vec::from_iter(areas.iter().map(|it| it.is_deleted)), [true, false, true]);
    }
}
