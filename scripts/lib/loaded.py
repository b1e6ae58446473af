"""What a process sees of a library once it has loaded it, and how that may differ after a rewrite.

Nothing here comes from relayout, so that it judges the verifier too.
"""

import contextlib
import ctypes
import os
import pickle
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PAGE = 4096
PT_LOAD, PT_DYNAMIC, PT_INTERP, PT_NOTE, PT_PHDR = 1, 2, 3, 4, 6
PT_GNU_EH_FRAME, PT_GNU_PROPERTY = 0x6474E550, 0x6474E553
PF_X, PF_W, SHF_EXECINSTR, SHT_DYNSYM = 1, 2, 4, 11
DT_STRTAB, DT_SYMTAB, RTLD_DI_LINKMAP, RTLD_DI_PHDR = 5, 6, 2, 11
STT_OBJECT, STT_FUNC = 1, 2
BUILD_ID = b"\3\0\0\0GNU\0"


class Header(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    physical: int
    file_size: int
    size: int
    align: int

    def addresses(self) -> range:
        return range(self.address, self.address + self.size)


class View(NamedTuple):
    """Addresses are those of the file: `bias` has been taken off."""

    bias: int
    headers: list[Header]
    is_header_true: bool
    # The rights of each mapped page, and the content of those that can be read and not written.
    rights: dict[int, str]
    pages: dict[int, bytes]
    notes: list[tuple[int, bytes]]
    # Each entry of the dynamic symbol table, its name, and what `dlsym` makes of that.
    symbols: list[tuple[bytes, bytes, int | None]]
    distance_to_names: int


def sections(path: Path) -> list[tuple[int, int, range]]:
    """The type, flags and addresses of each."""
    data = path.read_bytes()
    start, count = struct.unpack_from("<40xQ12xH", data)
    fields = struct.iter_unpack("<4xIQQ8xQ24x", data[start : start + 64 * count])
    return [(kind, flags, range(address, address + size)) for kind, flags, address, size in fields]


def read_notes(bias: int, header: Header) -> Iterator[tuple[int, bytes]]:
    def aligned(size: int) -> int:
        return size + -size % max(4, header.align)

    at = header.address
    while at < header.address + header.file_size:
        name_size, size = struct.unpack("<II", ctypes.string_at(bias + at, 8))
        length = aligned(12 + name_size) + size
        yield at, ctypes.string_at(bias + at, length)
        at += aligned(length)


def look(path: Path) -> View:
    libc = ctypes.CDLL(None)
    libc.dlopen.restype = libc.dlsym.restype = ctypes.c_void_p
    handle = ctypes.c_void_p(libc.dlopen(bytes(path), os.RTLD_LAZY))
    if not handle:
        sys.exit("it cannot be loaded")
    link_map, table = ctypes.c_void_p(), ctypes.c_void_p()
    libc.dlinfo(handle, RTLD_DI_LINKMAP, ctypes.byref(link_map))
    bias, dynamic = struct.unpack("<Q8xQ", ctypes.string_at(link_map, 24))
    count = libc.dlinfo(handle, RTLD_DI_PHDR, ctypes.byref(table))
    listed = ctypes.string_at(table, 56 * count)
    headers = [Header(*fields) for fields in struct.iter_unpack("<II6Q", listed)]
    loads = [header for header in headers if header.kind == PT_LOAD]
    start, end = bias + loads[0].address, bias + loads[-1].addresses().stop
    table_offset, own_count = struct.unpack("<32xQ16xH", ctypes.string_at(start, 58))

    rights: dict[int, str] = {}
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        low, high = (int(bound, 16) for bound in line.split()[0].split("-"))
        rights |= {page - bias: line.split()[1][:3] for page in range(max(low, start), min(high, end), PAGE)}
    sealed = [page for page, own in rights.items() if own.startswith("r-")]

    tags: dict[int, int] = {}
    while 0 not in tags:
        tag, value = struct.unpack("<QQ", ctypes.string_at(dynamic, 16))
        tags[tag], dynamic = value, dynamic + 16
    # The loader adds the bias to these tags, unless the section is read-only.
    entries, names = (tags[tag] + (bias if tags[tag] < bias else 0) for tag in (DT_SYMTAB, DT_STRTAB))
    size = sum(len(addresses) for kind, _, addresses in sections(path) if kind == SHT_DYNSYM)
    symbols = []
    for entry in (ctypes.string_at(entries + at, 24) for at in range(0, size, 24)):
        name_offset, info, section = struct.unpack_from("<IBxH", entry)
        name = ctypes.string_at(names + name_offset)
        found = libc.dlsym(handle, name) if section and info & 15 in (STT_OBJECT, STT_FUNC) else None
        symbols.append((entry, name, found - bias if found and start <= found <= end else None))
    return View(
        bias=bias,
        headers=headers,
        is_header_true=ctypes.string_at(start + table_offset, 56 * own_count) == listed,
        rights=rights,
        pages={page: ctypes.string_at(bias + page, PAGE) for page in sealed},
        notes=[note for header in headers if header.kind == PT_NOTE for note in read_notes(bias, header)],
        symbols=symbols,
        distance_to_names=names - entries,
    )


def changed_words(before: View, after: View, load: Header) -> Iterator[tuple[int, int, int]]:
    """The address and both values of each word of `load` that differs, but for the bias."""
    size = 8 if load.flags & PF_W else 4
    for page in range(load.address // PAGE * PAGE, load.addresses().stop, PAGE):
        old, new = before.pages.get(page, b""), after.pages.get(page, b"")
        for at in range(0, len(old) if old != new else 0, size):
            was, now = (int.from_bytes(data[at : at + size], "little") for data in (old, new))
            if size == 8 and was - before.bias in range(max(before.rights) + PAGE + 1):
                was, now = was - before.bias, now - after.bias
            # What is left of that size are pointers to other libraries, and offsets of thread-local data.
            if was != now and page + at in load.addresses() and min(was, now) < 1 << 40:
                yield page + at, was, now


def stray_change(before: View, after: View, code: list[range]) -> int | None:
    """A changed address, other than in code, in the headers, or in a word that led to old code and leads to new."""
    new_code = [header.addresses() for header in after.headers if header.kind == PT_LOAD and header.flags & PF_X][-1]
    old_code = range(min(part.start for part in code), max(part.stop for part in code))
    shifts = range(new_code.start - old_code.stop, new_code.stop - old_code.start)
    front = max([64 + 56 * (len(after.headers) + 1), *(at + len(note) for at, note in after.notes if at < PAGE)])
    free = [range(front), *(range(part.start - 3, part.stop) for part in code)]
    free += [header.addresses() for header in before.headers if header.kind == PT_DYNAMIC]
    for load in (header for header in before.headers if header.kind == PT_LOAD):
        for address, was, now in changed_words(before, after, load):
            if (now - was) % (1 << 32) not in shifts and not any(address in part for part in free):
                return address
    return None


def differences(original: Path, before: View, after: View) -> Iterator[str]:
    def lasting(view: View) -> list[Header]:
        moving = (PT_LOAD, PT_INTERP, PT_NOTE, PT_PHDR, PT_GNU_EH_FRAME, PT_GNU_PROPERTY)
        return [header._replace(offset=0) for header in view.headers if header.kind not in moving]

    def notes(view: View, below: int) -> set[bytes]:
        # The output is another build, with an id of its own.
        return {note[:16] if note[8:16] == BUILD_ID else note for at, note in view.notes if at < below}

    if lasting(before) != lasting(after) or (before.is_header_true and not after.is_header_true):
        yield "the program headers differ"
    if notes(before, 1 << 64) != notes(after, 1 << 64) or not notes(before, PAGE) <= notes(after, PAGE):
        yield "the notes differ"
    if (before.symbols, before.distance_to_names) != (after.symbols, after.distance_to_names):
        yield "the dynamic symbols differ"
    if lost := [page for page, own in before.rights.items() if "r" in own and after.rights.get(page) != own]:
        yield f"the page at {lost[0]:#x} has other rights"
    code = [addresses for _, flags, addresses in sections(original) if flags & SHF_EXECINSTR]
    if (address := stray_change(before, after, code)) is not None:
        yield f"the bytes at {address:#x} differ"


def write_view() -> None:
    Path(sys.argv[2]).write_bytes(pickle.dumps(look(Path(sys.argv[1]))))
    # The library's destructors have nothing to show.
    os._exit(0)


def view_of(library: Path, search_path: Path) -> View | None:
    """Loads the library in a process of its own, which works in the library's folder."""
    answer, scripts = library.with_name("view"), Path(__file__).parent.parent
    command: list[str | Path] = [sys.executable, "-BSc", "import lib.loaded; lib.loaded.write_view()", library, answer]
    environment = {"PYTHONPATH": str(scripts), "LD_LIBRARY_PATH": str(search_path), "HOME": str(library.parent)}
    answer.unlink(missing_ok=True)
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(command, cwd=library.parent, env=environment, input=b"", capture_output=True, timeout=60)
    return pickle.loads(answer.read_bytes()) if answer.exists() else None
