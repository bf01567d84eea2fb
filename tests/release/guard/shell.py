"""The guard's folders, and running programs."""

from __future__ import annotations

import os
import shlex
import subprocess
import threading
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]
TODAY = HERE.parents[1]
BUILD = Path(os.environ["FAKEQUANT_BUILD_DIR"])
WORK = BUILD / "release"
PRISTINE = WORK / "pristine"
TREE = WORK / "tree"
JOBS = int(os.environ["CMAKE_BUILD_PARALLEL_LEVEL"])
BUILD_IN_USE = threading.Lock()


class Failure(Exception):
    """A check cannot go on."""


def attempt(*command, cwd=TODAY, **variables) -> subprocess.CompletedProcess:
    try:
        return subprocess.run(
            [str(word) for word in command],
            cwd=cwd,
            env={**os.environ, **{name: str(value) for name, value in variables.items()}},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise Failure(f"{command[0]} cannot be run: {error.strerror}") from error


def describe(result: subprocess.CompletedProcess) -> str:
    """The command and its status, with a compiler's errors or else the end of its output."""
    lines = (result.stdout + result.stderr).splitlines()
    errors = [line for line in lines if " error: " in line or "undefined reference" in line]
    shown = errors[:20] or result.stdout.splitlines()[-10:] + result.stderr.splitlines()[-20:]
    heading = f"{shlex.join(result.args)} ended with status {result.returncode}:"
    return "\n  ".join([heading, *(line[:300] for line in shown)])


def run(*command, **settings) -> str:
    result = attempt(*command, **settings)
    if result.returncode != 0:
        raise Failure(describe(result))
    return result.stdout


def configure(source: Path, folder: Path, **options) -> None:
    run(
        "cmake", "-S", source, "-B", folder, *(f"-D{key}={value}" for key, value in options.items())
    )


def build(folder: Path, *targets: str) -> None:
    run("cmake", "--build", folder, "--target", *targets)


def build_todays(*targets: str) -> None:
    """In the folder of ./run, where they may be built already."""
    with BUILD_IN_USE:
        configure(TODAY, BUILD, FAKEQUANT_BUILD_BENCH="ON", FAKEQUANT_BUILD_EXAMPLES="ON")
        build(BUILD, *targets)
