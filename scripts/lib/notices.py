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


def cargo(*arguments: str) -> str:
    script = 'root=$0 && . "$root/scripts/lib/setup.sh" && cd "$root" && need_rust >&2 && cargo "$@" --locked'
    return run(["sh", "-c", script, ROOT, *arguments])


def crates(machine: str) -> list[Part]:
    """Those that are linked in, and not those that only build or test."""
    platform = f"{machine}-unknown-linux-gnu"
    tree = cargo("tree", "--edges", "normal,no-proc-macro", "--prefix", "none", "--target", platform)
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()[1:]}
    found = []
    for package in json.loads(cargo("metadata", "--format-version", "1", "--filter-platform", platform))["packages"]:
        if (package["name"], f"v{package['version']}") in linked:
            # A crate that bundles a C library has that one's licence further down.
            paths = Path(package["manifest_path"]).parent.rglob("*")
            files = sorted(path for path in paths if LICENCE_FILE.match(path.name) and path.is_file())
            licence = re.sub(" */ *", " OR ", package["license"])
            found.append(Part(f"{package['name']} {package['version']}", licence, files))
    return sorted(found, key=lambda part: part.name)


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
