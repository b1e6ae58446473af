"""Collects the licences of what a static relayout contains: the C library, Rust's runtime, and crates."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .project import ROOT, run

PREFACE = """\
The static executable of relayout contains the works below, each under its own terms.

The GNU C library's source is Debian's package `glibc` of the version named. To use relayout with another version of
that library, build it from its source with `cargo build --release`, or link it statically with `scripts/package`.
"""
LICENCE_FILE = re.compile(r"licen[cs]e|copying|copyright|notice|unlicense", re.IGNORECASE)


@dataclass
class Part:
    name: str
    licence: str
    files: list[Path]


def crates(machine: str) -> list[Part]:
    """Those that are linked in, and not those that only build or test."""
    cargo = 'root=$0 && . "$root/scripts/lib/setup.sh" && cd "$root" && need_rust >&2 && cargo "$@"'
    platform = f"{machine}-unknown-linux-gnu"
    options = ["metadata", "--locked", "--format-version", "1", "--filter-platform", platform]
    metadata = json.loads(run(["sh", "-c", cargo, ROOT, *options]))
    packages = {package["id"]: package for package in metadata["packages"]}
    uses = {node["id"]: node["deps"] for node in metadata["resolve"]["nodes"]}
    linked = [metadata["resolve"]["root"]]
    for user in linked:
        for used in uses[user]:
            is_macro = any("proc-macro" in target["kind"] for target in packages[used["pkg"]]["targets"])
            if any(kind["kind"] is None for kind in used["dep_kinds"]) and not is_macro and used["pkg"] not in linked:
                linked.append(used["pkg"])

    def describe(name: str) -> Part:
        package = packages[name]
        # A crate that bundles a C library has that one's licence further down.
        files = [path for path in Path(package["manifest_path"]).parent.rglob("*") if LICENCE_FILE.match(path.name)]
        licence = package["license"].replace("/", " OR ")
        return Part(f"{package['name']} {package['version']}", licence, sorted(filter(Path.is_file, files)))

    return [describe(name) for name in sorted(linked[1:])]


def parts(machine: str) -> list[Part]:
    version = run(["dpkg-query", "--show", "--showformat=${Version} ", "libc6-dev"]).split()[0]
    glibc = [Path("/usr/share/doc/libc6/copyright"), Path("/usr/share/common-licenses/LGPL-2.1")]
    rust = Part("Rust's standard library", "MIT OR Apache-2.0", [ROOT / "LICENSE-APACHE"])
    return [Part(f"The GNU C library {version}", "LGPL-2.1-or-later", glibc), rust, *crates(machine)]


def expression(licences: Iterable[str]) -> str:
    """For the whole, in SPDX's syntax."""
    return " AND ".join(f"({licence})" if " " in licence else licence for licence in sorted(set(licences)))


def text(works: list[Part]) -> str:
    """Lists the works, and then each text once, under the names of those that it is for."""
    users: dict[str, list[str]] = {}
    for work in works:
        for content in dict.fromkeys(path.read_text(errors="replace").strip() for path in work.files):
            users.setdefault(content, []).append(work.name)
    listing = "".join(f"  {work.name}: {work.licence}\n" for work in works)
    texts = (f"{'=' * 79}\nFor {', '.join(names)}:\n\n{content}\n" for content, names in users.items())
    return "\n".join([PREFACE, listing, *texts])
