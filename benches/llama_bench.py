"""The `llama-bench` of llama.cpp or of ik_llama.cpp, as a peer."""

import argparse
import json
import shlex
import subprocess
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from side_by_side import Speed


def run(command: list[str], *, must_succeed: bool = True) -> str:
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error}")
    if must_succeed and result.returncode != 0:
        sys.exit(f"`{shlex.join(command)}` failed:\n{result.stderr}")
    return result.stdout


class LlamaBench:
    """One binary at one setting."""

    def __init__(self, binary: Path, setting: list[str], *, is_ik: bool) -> None:
        self.command, self.is_ik = [str(binary.absolute()), *setting], is_ik
        self.name = shlex.join([binary.name, *setting])

    def speed(self, model: Path, prompt: int, decode: int, threads: int) -> Speed:
        """A prefill, and the decode after another. The program warms up by itself."""
        common = [*self.command, "-m", str(model), "-t", str(threads), "-r", "1", "-o", "json"]
        after_prompt = ["-n", str(decode), "-d", str(prompt)]
        if self.is_ik:
            after_prompt = ["-n", "0", "-gp", f"{prompt},{decode}"]

        def rate(*test: str) -> float:
            (report,) = json.loads(run([*common, *test]))
            return float(report["avg_ts"])

        return Speed(rate("-p", str(prompt), "-n", "0"), rate("-p", "0", *after_prompt))


def settings(binary: Path, args: argparse.Namespace) -> Iterator[LlamaBench]:
    """Each setting that may be a binary's best. Only ik_llama.cpp has `-rtr`, and needs it."""
    is_ik = "--run-time-repack" in run([str(binary.absolute()), "--help"], must_succeed=False)
    switch = {"on": "1", "off": "0"}
    choices = [[["-fa", switch[flash]] for flash in args.flash]]
    if is_ik:
        choices.append([["-rtr", switch[repack]] for repack in args.repack])
    if args.micro_batch:
        choices.append([["-ub", str(args.micro_batch)]])
    for options in product(*choices):
        yield LlamaBench(binary, [word for option in options for word in option], is_ik=is_ik)
