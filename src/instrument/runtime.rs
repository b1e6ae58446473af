//! The two routines that an instrumented binary gains: one records indirect targets, and one attaches a process to
//! its counters.
//!
//! The counters start as private memory. Attaching maps a slot of the profile over them, so there is nothing to do at
//! exit. A slot is in use while it is locked, and the lock lasts exactly as long as the mapping, since that keeps the
//! open file alive. The word that says "attached" is on a page that the kernel wipes in a forked child, which thus
//! takes a slot of its own at its next check.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::destination::CounterFile;
use crate::arch::count::Expression::{self, Address, Number, Of, Stack};
use crate::arch::count::Statement::{self, Add, And, Goto, GotoIf, Label, Load, Set, ShiftLeft, Store, System};
use crate::arch::count::{Comparison, Increment, PairTable, RESULT, Syscall, Variable};
use crate::arch::{Code, Target};
use crate::profile::counters::{self, RECORD_HEADER_SIZE, RecordKind};
use crate::program::Program;

/// The offsets of the routines.
pub const RECORD: u32 = 0;
pub const ATTACH: u32 = 256;
/// Functions are linked before the routines can be written, so their room is fixed.
pub const SIZE: u32 = 4096;

/// With more processes at once than fit in this much disk space, the further ones share a slot.
const DISK_BUDGET: u64 = 2 << 30;
const MAX_SLOTS: u64 = 1024;

// Linux's numbers, the same on every machine that we support.
const AT_FDCWD: Expression = Number(-100);
const O_RDWR_CREAT_CLOEXEC: i64 = 0o2 | 0o100 | 0o2000000;
const O_PATH_CLOEXEC: i64 = 0o10000000 | 0o2000000;
const EINTR: i64 = 4;
const EACCES: i64 = 13;
const EOPNOTSUPP: i64 = 95;
const F_OFD_SETLK: i64 = 37;
const F_OFD_SETLKW: i64 = 38;
const F_WRLCK: i64 = 1;
const F_UNLCK: i64 = 2;
const MADV_WIPEONFORK: Expression = Number(18);
const PROT_READ_WRITE: Expression = Number(3);
const MAP_SHARED_FIXED: Expression = Number(0x11);

const FILE: Variable = Variable(1);
/// Of the record being looked at.
const OFFSET: Variable = Variable(2);
const HAS_MAP: Variable = Variable(3);
const SLOTS: Variable = Variable(4);
const LAST_SLOT: Variable = Variable(5);

#[derive(Clone, Copy)]
enum At {
    OuterFolder,
    InnerFolder,
    Opened,
    Lock,
    Walk,
    NotMap,
    Next,
    Append,
    AppendSlot,
    Allocated,
    Undo,
    Share,
    Map,
    Close,
    End,
}

fn when(variable: Variable, test: Comparison, number: i64, label: At) -> Statement {
    GotoIf(variable, test, Number(number), label as u8)
}

/// Locks or unlocks one byte of the file. Words 4 to 7 of the stack are the `struct flock`.
fn lock(command: i64, kind: i64, byte: Expression) -> Vec<Statement> {
    let fields =
        [Number(kind), byte, Number(1), Number(0)].into_iter().zip(4..).map(|(value, word)| Store(Stack(word), value));
    fields.chain([System(Syscall::Fcntl, vec![Of(FILE), Number(command), Stack(4)])]).collect()
}

/// Byte 0 guards the row of records, so a slot is claimed by its second byte.
fn try_claim_slot() -> Vec<Statement> {
    [vec![Set(RESULT, Of(OFFSET)), Add(RESULT, Number(1))], lock(F_OFD_SETLK, F_WRLCK, Of(RESULT))].concat()
}

/// Puts a file name on the stack that has a letter for each four bits of the user's number.
fn spell_user() -> Vec<Statement> {
    vec![
        System(Syscall::Geteuid, Vec::new()),
        Set(FILE, Of(RESULT)),
        And(FILE, Number(0xf0f0_f0f0)),
        ShiftLeft(FILE, 28),
        And(RESULT, Number(0x0f0f_0f0f)),
        Add(RESULT, Of(FILE)),
        Add(RESULT, Number(i64::from_le_bytes(*b"aaaaaaaa"))),
        Store(Stack(0), Of(RESULT)),
        Store(Stack(1), Number(0)),
    ]
}

pub struct Runtime<'r> {
    pub program: &'r Program<'r>,
    pub destination: &'r CounterFile,
    pub checksum: u64,
    /// The constants start with the map's record: a header and this many bytes.
    pub map_len: u64,
    /// The variables are a page for the process's own use, and a slot of this many bytes.
    pub slot_len: u64,
}

impl Runtime<'_> {
    /// The code, and the constants that follow the map.
    pub fn assemble(&self, capacity: u32, increment: Increment) -> (Code, Vec<u8>) {
        let (isa, page_size) = (self.program.isa, self.program.isa.abi().page_size);
        let mut paths = Vec::new();
        let steps = [self.open(&mut paths), self.find_slot(), self.append_slot(), self.map_slot()].concat();
        let mut code = Code::default();
        let address = Target::Variables((page_size + counters::PAIRS_OFFSET) as u32);
        isa.recorder(
            &mut code,
            &PairTable { address, capacity, image_start: self.program.elf.image().start, increment },
        );
        let pad_to = |code: &mut Code, size: u32| {
            assert!(code.offset() <= size, "a routine has outgrown its room");
            code.bytes.resize(size as usize, isa.abi().trap);
        };
        pad_to(&mut code, ATTACH);
        isa.guarded_routine(&mut code, Target::Variables(0), &steps);
        pad_to(&mut code, SIZE);
        (code, paths)
    }

    fn open(&self, paths: &mut Vec<u8>) -> Vec<Statement> {
        let abi = self.program.isa.abi();
        let mut constant = |path: &Path| {
            let offset = RECORD_HEADER_SIZE + self.map_len + paths.len() as u64;
            paths.extend(path.as_os_str().as_bytes().iter().chain(&[0]));
            Address(Target::Constants(offset.try_into().unwrap_or(u32::MAX)))
        };
        let flags = Number(O_RDWR_CREAT_CLOEXEC | abi.open_no_follow);
        let open = |path| System(Syscall::Openat, vec![AT_FDCWD, path, flags, Number(0o600)]);
        let own_page = Address(Target::Variables(0));
        let mut steps = vec![
            Store(own_page, Number(1)),
            System(Syscall::Madvise, vec![own_page, Number(abi.page_size as i64), MADV_WIPEONFORK]),
            open(constant(&self.destination.profile)),
            when(RESULT, Comparison::NotLess, 0, At::Opened),
        ];
        if let Some((guest, outer)) = self.destination.guest.as_ref().and_then(|guest| Some((guest, guest.parent()?))) {
            let (outer, inner) = (constant(outer), constant(&counters::guest_folder(guest)));
            steps.push(when(RESULT, Comparison::NotEqual, -EACCES, At::End));
            // The mode of a new file or folder is subject to the umask.
            for (folder, mode, made) in [(outer, 0o711, At::OuterFolder), (inner, 0o1777, At::InnerFolder)] {
                steps.extend([
                    System(Syscall::Mkdirat, vec![AT_FDCWD, folder, Number(mode)]),
                    when(RESULT, Comparison::NotEqual, 0, made),
                    System(Syscall::Fchmodat, vec![AT_FDCWD, folder, Number(mode)]),
                    Label(made as u8),
                ]);
            }
            steps.extend([
                System(Syscall::Openat, vec![AT_FDCWD, inner, Number(O_PATH_CLOEXEC | abi.open_no_follow)]),
                when(RESULT, Comparison::Less, 0, At::End),
                Set(OFFSET, Of(RESULT)),
            ]);
            steps.extend(spell_user());
            steps.extend([
                System(Syscall::Openat, vec![Of(OFFSET), Stack(0), flags, Number(0o600)]),
                Set(FILE, Of(RESULT)),
                System(Syscall::Close, vec![Of(OFFSET)]),
                when(FILE, Comparison::Less, 0, At::End),
                System(Syscall::Fchmod, vec![Of(FILE), Number(0o644)]),
                Goto(At::Lock as u8),
            ]);
        }
        steps.extend([Goto(At::End as u8), Label(At::Opened as u8), Set(FILE, Of(RESULT)), Label(At::Lock as u8)]);
        steps.extend(lock(F_OFD_SETLKW, F_WRLCK, Number(0)));
        steps.push(when(RESULT, Comparison::Equal, -EINTR, At::Lock));
        steps
    }

    /// Walks the records until it has claimed a slot or reached their end.
    fn find_slot(&self) -> Vec<Statement> {
        let mut steps = Vec::from([OFFSET, HAS_MAP, SLOTS].map(|variable| Set(variable, Number(0))));
        steps.extend([
            Label(At::Walk as u8),
            System(Syscall::Pread, vec![Of(FILE), Stack(0), Number(RECORD_HEADER_SIZE as i64), Of(OFFSET)]),
            when(RESULT, Comparison::Equal, 0, At::Append),
            when(RESULT, Comparison::NotEqual, RECORD_HEADER_SIZE as i64, At::Close),
            Load(RESULT, Stack(0)),
            when(RESULT, Comparison::Equal, 0, At::Append),
            when(RESULT, Comparison::NotEqual, i64::from_le_bytes(counters::MAGIC), At::Close),
            Load(RESULT, Stack(1)),
            when(RESULT, Comparison::NotEqual, RecordKind::Map.tag(self.checksum) as i64, At::NotMap),
            Set(HAS_MAP, Number(1)),
            Label(At::NotMap as u8),
            when(RESULT, Comparison::NotEqual, RecordKind::Slot.tag(self.checksum) as i64, At::Next),
            Set(LAST_SLOT, Of(OFFSET)),
            Add(SLOTS, Number(1)),
        ]);
        steps.extend(try_claim_slot());
        steps.extend([
            when(RESULT, Comparison::Equal, 0, At::Map),
            Label(At::Next as u8),
            Load(RESULT, Stack(2)),
            when(RESULT, Comparison::Less, 1, At::Close),
            Add(OFFSET, Of(RESULT)),
            Goto(At::Walk as u8),
        ]);
        steps
    }

    /// Each record's header is written last, so a process killed here leaves nothing that counts as a record.
    fn append_slot(&self) -> Vec<Statement> {
        let page_size = self.program.isa.abi().page_size;
        let [header_len, map_len, slot_len] = [RECORD_HEADER_SIZE, self.map_len, self.slot_len].map(|len| len as i64);
        let truncate = |len| System(Syscall::Ftruncate, vec![Of(FILE), Of(len)]);
        let write = |bytes, len, at| {
            [
                System(Syscall::Pwrite, vec![Of(FILE), bytes, Number(len), Of(at)]),
                when(RESULT, Comparison::NotEqual, len, At::Undo),
            ]
        };
        let mut steps = vec![
            Label(At::Append as u8),
            when(SLOTS, Comparison::NotLess, (DISK_BUDGET / self.slot_len).clamp(4, MAX_SLOTS) as i64, At::Share),
            truncate(OFFSET),
            when(HAS_MAP, Comparison::Equal, 1, At::AppendSlot),
            Set(RESULT, Of(OFFSET)),
            Add(RESULT, Number(header_len)),
        ];
        steps.extend(write(Address(Target::Constants(RECORD_HEADER_SIZE as u32)), map_len, RESULT));
        steps.extend(write(Address(Target::Constants(0)), header_len, OFFSET));
        steps.extend([
            Add(OFFSET, Number((RECORD_HEADER_SIZE + self.map_len).next_multiple_of(page_size) as i64)),
            Label(At::AppendSlot as u8),
            // A hole in the file would kill the program with SIGBUS once the disk is full.
            System(Syscall::Fallocate, vec![Of(FILE), Number(0), Of(OFFSET), Number(slot_len)]),
            when(RESULT, Comparison::Equal, 0, At::Allocated),
            when(RESULT, Comparison::NotEqual, -EOPNOTSUPP, At::Undo),
            Set(RESULT, Of(OFFSET)),
            Add(RESULT, Number(slot_len)),
            truncate(RESULT),
            when(RESULT, Comparison::NotEqual, 0, At::Undo),
            Label(At::Allocated as u8),
        ]);
        let header =
            counters::record_header(RecordKind::Slot.tag(self.checksum), self.slot_len - RECORD_HEADER_SIZE, page_size);
        let words = header.as_chunks().0.iter().map(|word| Number(i64::from_le_bytes(*word)));
        steps.extend(words.zip(0..).map(|(value, word)| Store(Stack(word), value)));
        steps.extend(write(Stack(0), header_len, OFFSET));
        steps.extend(try_claim_slot());
        steps.extend([
            Goto(At::Map as u8),
            Label(At::Undo as u8),
            truncate(OFFSET),
            Label(At::Share as u8),
            when(SLOTS, Comparison::Equal, 0, At::Close),
            Set(OFFSET, Of(LAST_SLOT)),
        ]);
        steps
    }

    fn map_slot(&self) -> Vec<Statement> {
        let slot = Address(Target::Variables(self.program.isa.abi().page_size as u32));
        let arguments =
            vec![slot, Number(self.slot_len as i64), PROT_READ_WRITE, MAP_SHARED_FIXED, Of(FILE), Of(OFFSET)];
        let mut steps = vec![Label(At::Map as u8), System(Syscall::Mmap, arguments), Label(At::Close as u8)];
        steps.extend(lock(F_OFD_SETLK, F_UNLCK, Number(0)));
        steps.extend([System(Syscall::Close, vec![Of(FILE)]), Label(At::End as u8)]);
        steps
    }
}
