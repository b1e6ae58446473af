"""Measures commands precisely enough to see 1% on a noisy machine."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .project import Command, spell


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_bytes / 1e6:,.0f} MB"


class Failed(Exception):
    """A measured command failed."""


def cost(command: Command, runs: int = 1) -> Cost:
    """The cost of the quickest of some runs. Each is started by a small process, because a child's peak memory
    starts at that of its parent."""
    costs = []
    for _ in range(runs):
        with tempfile.NamedTemporaryFile("r") as report:
            start = time.perf_counter()
            timed: Command = ["/usr/bin/time", "-o", report.name, "-f", "%U %S %M", *command]
            done = subprocess.run(timed, capture_output=True, text=True, errors="replace")
            seconds = time.perf_counter() - start
            if done.returncode:
                raise Failed(f"{spell(command)} failed:\n{done.stderr[-1000:]}")
            user, system, kilobytes = report.read().split()
        costs.append(Cost(seconds, float(user) + float(system), int(kilobytes) * 1024))
    return min(costs)


def start(command: Command, binary: Path) -> subprocess.Popen[bytes]:
    words = [str(word).replace("{}", str(binary.absolute())) for word in command]
    return subprocess.Popen(words, stdout=subprocess.DEVNULL)


def cpu_seconds(process: subprocess.Popen[bytes]) -> float:
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        sys.exit(f"{process.args!r} failed")
    return usage.ru_utime + usage.ru_stime


def load_from_disk(command: Command, binary: Path) -> None:
    """Drops a binary or a folder from the page cache and runs it: the way a file was written changes its start-up by
    up to 30%."""
    for path in filter(Path.is_file, [binary, *binary.rglob("*")]):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    cpu_seconds(start(command, binary))


@contextmanager
def on_one_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@dataclass(frozen=True)
class Speedup:
    """How many times less CPU time one binary takes than another, in each of some pairs of runs."""

    ratios: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.ratios)

    def __str__(self) -> str:
        # The standard error of a median is a quarter more than that of a mean.
        error = 1.25 * statistics.stdev(self.ratios) / len(self.ratios) ** 0.5 if len(self.ratios) > 1 else None
        return f"{self.median:.3f}" + ("" if error is None else f" ± {error:.3f}")


def race(command: Command, base: Path, other: Path, pairs: int, together: bool) -> Speedup:
    """Runs `command` with each binary in place of `{}`, in alternating order: one after the other, or both at once."""
    ratios = []
    with on_one_core():
        for binary in base, other:
            load_from_disk(command, binary)
        for pair in range(pairs):
            step = 1 if pair % 2 else -1
            started = (start(command, binary) for binary in [base, other][::step])
            before, after = [cpu_seconds(process) for process in (list(started) if together else started)][::step]
            ratios.append(before / after)
    return Speedup(ratios)
