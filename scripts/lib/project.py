"""Finds the project's programs, runs commands, and prints tables."""

import argparse
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LLVM_BIN = Path("/usr/lib/llvm-22/bin")

Command = Sequence[str | Path]


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def spell(command: Command) -> str:
    return shlex.join(map(str, command))


def run(command: Command) -> str:
    """Returns the command's output, or ends the script if it fails."""
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{spell(command)} failed with status {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def with_setup(script: str, *arguments: str) -> None:
    """Runs shell code that may call the functions of setup.sh."""
    command = ["sh", "-c", f'root=$0 && . "$root/scripts/lib/setup.sh" && cd "$root" && {script}', ROOT, *arguments]
    if subprocess.run(list(map(str, command)), stdout=sys.stderr).returncode:
        sys.exit(f"`{script}` failed")


def need(*packages: str) -> None:
    with_setup('need "$@"', *packages)


def relayout() -> Path:
    """The tool under test: $RELAYOUT, or else a fresh release build."""
    if "RELAYOUT" not in os.environ:
        with_setup("need_rust && cargo build --locked --release")
        os.environ["RELAYOUT"] = str(ROOT / "target/release/relayout")
    return Path(os.environ["RELAYOUT"]).absolute()


def workload(name: str) -> Path:
    return ROOT / "scripts/workloads" / name


def prepared(name: str, folder: Path = ROOT / "target/workloads") -> Path:
    """The folder with a workload's binaries, which are made if they are not there."""
    if not (folder / name / "plain").exists():
        log(f"Preparing {name}")
        if subprocess.run([workload(name), "prepare", folder / name], stdout=sys.stderr).returncode:
            sys.exit(f"cannot prepare {name}")
    return (folder / name).absolute()


def add_choice(parser: argparse.ArgumentParser, option: str, choices: Sequence[str], default: Sequence[str]) -> None:
    """Adds an option that takes some of `choices`, joined by commas."""

    def parse(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(choices):
            raise argparse.ArgumentTypeError(f"unknown: {', '.join(sorted(unknown))}")
        return text.split(",")

    parser.add_argument(option, type=parse, default=default, metavar="A,B", help=f"any of {', '.join(choices)}")


def parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints Markdown, a row as soon as it is known."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
