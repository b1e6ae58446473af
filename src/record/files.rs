//! The ELF files that processes have loaded, and where.
//!
//! All that is known of a file comes from the memory of a process, so it may have been deleted or replaced, or lie in
//! another container.

use std::ops::Range;
use std::time::{Duration, Instant};

use object::LittleEndian as LE;
use object::elf as abi;
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader};
use oxc_index::{IndexVec, define_index_type};
use rustc_hash::FxHashMap;

use super::process::Thread;
use crate::address::{AddrRange, FileOffset, New, NewAddr, RangeMap, RunningAddr, located};
use crate::arch::interpret::PAGE_SIZE;
use crate::elf::{ADDRESS_LIMIT, Segment};
use crate::run::maps::{self, MemoryArea};

type ElfHeader = abi::FileHeader64<LE>;

/// So much of a file's start tells it from others: its program headers, and as a rule its build id.
type Signature = [u8; 1024];

define_index_type! {
    pub struct FileId = u32;
}

pub struct RunningFile {
    pub path: Vec<u8>,
    pub build_id: Vec<u8>,
    signature: Signature,
    segments: Vec<Segment<New>>,
}

/// For whom a page never changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Constancy {
    Everyone,
    /// Once it is relocated.
    Process,
}

impl RunningFile {
    fn read(path: &[u8], thread: Thread, start: RunningAddr) -> Option<Self> {
        let mut page = [0; PAGE_SIZE];
        thread.read(start, &mut page).ok()?;
        let raw = ElfHeader::parse(&page[..]).ok()?.program_headers(LE, &page[..]).ok()?;
        let segment = |raw: &abi::ProgramHeader64<LE>| Segment {
            kind: raw.p_type(LE),
            flags: raw.p_flags(LE),
            offset: FileOffset::new(raw.p_offset(LE).min(ADDRESS_LIMIT)),
            address: NewAddr::new(raw.p_vaddr(LE).min(ADDRESS_LIMIT)),
            file_size: raw.p_filesz(LE).min(ADDRESS_LIMIT),
            memory_size: raw.p_memsz(LE).min(ADDRESS_LIMIT),
            align: raw.p_align(LE),
        };
        let segments = raw.iter().map(segment).collect();
        let mut file = Self { path: path.into(), build_id: Vec::new(), signature: *page.first_chunk()?, segments };
        let base = file.addresses()?.start;
        let build_id = file.of_kind(abi::PT_NOTE).find_map(|notes| {
            let mut bytes = vec![0; PAGE_SIZE.min(notes.file_size as usize)];
            thread.read(start.offset(notes.address.distance_from(base)), &mut bytes).ok()?;
            let mut notes = NoteIterator::<ElfHeader>::new(LE, notes.align, &bytes).ok()?;
            let mut notes = std::iter::from_fn(|| notes.next().ok()?);
            Some(notes.find(|note| note.name() == b"GNU" && note.n_type(LE) == abi::NT_GNU_BUILD_ID)?.desc().to_vec())
        });
        file.build_id = build_id.unwrap_or_default();
        Some(file)
    }

    fn of_kind(&self, kind: abi::ProgramType) -> impl Iterator<Item = &Segment<New>> {
        self.segments.iter().filter(move |segment| segment.kind == kind)
    }

    /// From the ELF header to the end of the last segment.
    fn addresses(&self) -> Option<Range<NewAddr>> {
        let first = self.of_kind(abi::PT_LOAD).next()?;
        Some(first.address.saturating_sub(first.offset.get())..self.of_kind(abi::PT_LOAD).last()?.addresses().end)
    }

    fn code(&self) -> impl Iterator<Item = &Segment<New>> {
        self.of_kind(abi::PT_LOAD).filter(|load| load.has(abi::PF_X))
    }

    pub fn code_at(&self, address: NewAddr) -> Option<&Segment<New>> {
        self.code().find(|load| load.address.span(load.file_size).contains(&address))
    }

    pub fn constancy(&self, page: NewAddr) -> Option<Constancy> {
        let end = page.saturating_add(PAGE_SIZE as u64);
        let touches = |segment: &&Segment<New>| segment.address < end && page < segment.addresses().end;
        let mut loads = self.of_kind(abi::PT_LOAD).filter(touches).peekable();
        loads.peek()?;
        if loads.all(|load| !load.has(abi::PF_W)) {
            return Some(Constancy::Everyone);
        }
        let is_sealed = self.of_kind(abi::PT_GNU_RELRO).filter(touches).any(|relro| end <= relro.addresses().end);
        is_sealed.then_some(Constancy::Process)
    }
}

#[derive(Default)]
pub struct RunningFiles {
    pub files: IndexVec<FileId, RunningFile>,
    ids: FxHashMap<(Vec<u8>, Signature), FileId>,
}

impl RunningFiles {
    /// The file whose header is mapped at `start`.
    fn identify(&mut self, path: &[u8], thread: Thread, start: RunningAddr) -> Option<FileId> {
        let key = (path.to_vec(), read_signature(thread, start).filter(|bytes| bytes.starts_with(&abi::ELFMAG))?);
        if let Some(&id) = self.ids.get(&key) {
            return Some(id);
        }
        let id = self.files.push(RunningFile::read(path, thread, start)?);
        self.ids.insert(key, id);
        Some(id)
    }

    /// Whether the first of `areas` starts a file that is loaded to be run, and not just mapped as data.
    fn residence(&mut self, areas: &[MemoryArea], thread: Thread) -> Option<Residence> {
        /// More areas than any linker puts before the code.
        const NEAR: usize = 8;
        let MemoryArea { addresses: Range { start, .. }, offset, path, .. } = areas[0];
        // Programs that copy their code onto huge pages put plain memory in its place.
        let is_code = |area: &MemoryArea| area.is_executable && (area.path == path || area.path.is_empty());
        if offset != FileOffset::ZERO || path.is_empty() || !areas.iter().take(NEAR).any(is_code) {
            return None;
        }
        let file = self.identify(path, thread, start)?;
        let own = self.files[file].addresses()?;
        let bias = start.get().wrapping_sub(own.start.get());
        let residence = Residence { addresses: start.span(own.size()), file, bias };
        let is_mapped = |load: &Segment<New>| {
            let start = residence.in_process(load.address);
            areas.get(areas.partition_point(|area| area.addresses.end <= start)).is_some_and(is_code)
        };
        self.files[file].code().all(is_mapped).then_some(residence)
    }
}

fn read_signature(thread: Thread, start: RunningAddr) -> Option<Signature> {
    let mut signature = [0; _];
    thread.read(start, &mut signature).ok().map(|()| signature)
}

/// Where a process has a file.
#[derive(Clone)]
pub struct Residence {
    addresses: Range<RunningAddr>,
    pub file: FileId,
    pub bias: u64,
}
located!(Residence, RunningAddr, |residence| residence.addresses.clone());

impl Residence {
    pub fn holds(&self, address: RunningAddr) -> bool {
        self.addresses.contains(&address)
    }

    pub fn in_file(&self, address: RunningAddr) -> NewAddr {
        NewAddr::new(address.get().wrapping_sub(self.bias))
    }

    pub fn in_process(&self, address: NewAddr) -> RunningAddr {
        RunningAddr::new(address.get().wrapping_add(self.bias))
    }
}

/// The files of one process.
#[derive(Default)]
pub struct Residences {
    all: RangeMap<Residence>,
    /// By the start of each that a trace has run in, the number of the latest.
    checked: FxHashMap<RunningAddr, u64>,
    /// When the list was last read in vain, as for generated code, and how long to wait before trying again.
    backoff: Option<(Instant, Duration)>,
}

impl Residences {
    /// Only a file that has been seen to run, and so is relocated.
    pub fn running_at(&self, address: RunningAddr) -> Option<&Residence> {
        self.all.at(address).filter(|residence| self.checked.contains_key(&residence.addresses.start))
    }

    /// The file at `address`. Each trace checks once that it is still there, after any `exec` or `dlclose`.
    pub fn enter(
        &mut self,
        address: RunningAddr,
        trace: u64,
        thread: Thread,
        files: &mut RunningFiles,
    ) -> Option<Residence> {
        const SHORTEST: Duration = Duration::from_millis(2);
        const LONGEST: Duration = Duration::from_secs(2);
        if let Some(residence) = self.all.at(address) {
            let start = residence.addresses.start;
            let is_checked = self.checked.insert(start, trace) == Some(trace);
            if is_checked || read_signature(thread, start) == Some(files.files[residence.file].signature) {
                return Some(residence.clone());
            }
            *self = Self::default();
        }
        if self.backoff.is_some_and(|(since, wait)| since.elapsed() < wait) {
            return None;
        }
        self.read(thread, files);
        let found = self.all.at(address).cloned();
        match &found {
            Some(residence) => drop(self.checked.insert(residence.addresses.start, trace)),
            None => {
                self.backoff = Some((Instant::now(), self.backoff.map_or(SHORTEST, |(_, wait)| LONGEST.min(2 * wait))))
            }
        }
        found
    }

    fn read(&mut self, thread: Thread, files: &mut RunningFiles) {
        let text = maps::read(thread.id);
        let (areas, mut end) = (maps::parse(&text), RunningAddr::ZERO);
        self.all.clear();
        self.checked.clear();
        for (index, area) in areas.iter().enumerate() {
            if area.addresses.start >= end
                && let Some(residence) = files.residence(&areas[index..], thread)
            {
                end = residence.addresses.end;
                self.all.push(residence);
            }
        }
    }
}
