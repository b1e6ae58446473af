//! Linux's numbers, the same on every machine that we support.

pub const AT_FDCWD: i64 = -100;
pub const O_CLOEXEC: i64 = 0o2000000;
pub const O_RDWR_CREAT: i64 = 0o2 | 0o100;
pub const O_PATH: i64 = 0o10000000;
pub const SEEK_CUR: i64 = 1;
pub const SEEK_END: i64 = 2;

pub const ENOENT: i64 = 2;
pub const EINTR: i64 = 4;
pub const ENOMEM: i64 = 12;
pub const EACCES: i64 = 13;
pub const EISDIR: i64 = 21;
pub const EFBIG: i64 = 27;
pub const ENOSPC: i64 = 28;
pub const EROFS: i64 = 30;
pub const EBADMSG: i64 = 74;
pub const EOPNOTSUPP: i64 = 95;

pub const F_OFD_GETLK: i64 = 36;
pub const F_OFD_SETLK: i64 = 37;
pub const F_OFD_SETLKW: i64 = 38;
pub const F_RDLCK: i64 = 0;
pub const F_WRLCK: i64 = 1;
pub const F_UNLCK: i64 = 2;

pub const MADV_RANDOM: i64 = 1;
pub const MADV_WIPEONFORK: i64 = 18;
pub const PROT_READ_WRITE: i64 = 3;
pub const PROT_READ_EXEC: i64 = 5;
pub const MAP_SHARED: i64 = 1;
pub const MAP_PRIVATE_ANONYMOUS: i64 = 0x22;
pub const MAP_FIXED: i64 = 0x10;
pub const MAP_NORESERVE: i64 = 0x4000;

pub const RLIMIT_FSIZE: i64 = 1;
pub const RLIMIT_AS: i64 = 9;

pub const AT_SECURE: i64 = 23;
pub const AT_HWCAP2: i64 = 26;

pub const SIGILL: i64 = 4;
pub const SIGBUS: i64 = 7;
pub const SIGFPE: i64 = 8;
pub const SIGSEGV: i64 = 11;
pub const SIGSTKFLT: i64 = 16;
pub const SIGURG: i64 = 23;
pub const SIGXFSZ: i64 = 25;
pub const SIG_BLOCK: i64 = 0;
pub const SIG_SETMASK: i64 = 2;
pub const SIG_DFL: i64 = 0;
pub const SIG_IGN: i64 = 1;
pub const SA_SIGINFO: i64 = 4;
pub const SA_RESTORER: i64 = 0x0400_0000;
pub const SA_ONSTACK: i64 = 0x0800_0000;
pub const BUS_ADRERR: i64 = 2;
/// As 32 bits without a sign.
pub const SI_TKILL: i64 = -6i32 as u32 as i64;
