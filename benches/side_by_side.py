"""What the comparisons share: their options, running Headspan, and printing a table."""

import argparse
import json
import platform
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

# OpenMP's threads spin for up to 0.2 s after their last work, which would slow the next contestant.
SETTLE_SECONDS = 0.25


class Speed(NamedTuple):
    """Tokens per second."""

    prefill: float
    decode: float


def medians(speeds: list[Speed]) -> Speed:
    return Speed(*map(median, zip(*speeds, strict=True)))


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{value} is less than 1")
    return value


def program(text: str) -> Path:
    """Absolute, since `Path` drops the `./` that keeps a name from being sought on the PATH."""
    return Path(text).absolute()


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    options.add_argument(
        "--headspan", type=program, default=Path("target/release/headspan"), help="the binary"
    )
    options.add_argument("--threads", type=positive, default=2, help="for both sides")
    options.add_argument("--rounds", type=positive, default=3, help="turns that each side takes")
    options.add_argument(
        "--extra", type=shlex.split, default=[], help="more options for Headspan: --extra='...'"
    )
    return options


def bench(args: argparse.Namespace, what: str, options: dict[str, object]) -> dict[str, float]:
    """The report of `headspan bench WHAT`. An option whose value is a bool is a flag."""
    command = [str(args.headspan), "bench", what, "--json", f"--threads={args.threads}"]
    for name, value in options.items():
        if value is not False:
            command.append(f"--{name}" if value is True else f"--{name}={value}")
    command += args.extra
    time.sleep(SETTLE_SECONDS)
    try:
        run = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        sys.exit(f"cannot run {args.headspan} ({error}): build it with `cargo xtask build`")
    if run.returncode != 0:
        sys.exit(f"`{shlex.join(command)}` failed:\n{run.stderr}")
    report: dict[str, float] = json.loads(run.stdout.splitlines()[-1])
    return report


def cpu_fact(name: str) -> str:
    """A field of Linux's description of the first CPU; empty on other systems."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")


def cpu_name() -> str:
    return cpu_fact("model name") or platform.machine()


def print_header(peer: str, args: argparse.Namespace, columns: Sequence[str]) -> None:
    print(f"{cpu_name()}, {args.threads} threads, {peer}, medians of {args.rounds} rounds\n")
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(cells: Sequence[str]) -> None:
    """A row of a Markdown table, at once, since the next may take minutes."""
    print("| " + " | ".join(cells) + " |", flush=True)
