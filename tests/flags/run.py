#!/usr/bin/env python3
"""Builds probe.cpp under many compiler flags, for x86-64.

Each build must give the results of plain -O2, or else be one that the library refuses by name.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
REFUSAL = "fakequant cannot give its usual results"
WARNINGS = "-Wall -Wextra -Wpedantic -Wconversion -Werror"
# Debian keeps the kernel's headers, which serve both widths, in the 64-bit folder.
BITS_32 = "-m32 -idirafter /usr/include/x86_64-linux-gnu"
COMPILED = "-DFAKEQUANT_COMPILED include/fakequant/compiled.cpp"

REGROUP = "-fassociative-math -fno-signed-zeros -fno-trapping-math"
HARMFUL = [REGROUP, "-freciprocal-math", "-ffinite-math-only"]
PARTS = [*HARMFUL, "-fno-signed-zeros", "-fno-trapping-math", "-fno-math-errno"]
OWN_PARTS = {
    "gcc": ["-frounding-math", "-ffloat-store"],
    "clang": ["-fno-honor-nans", "-fno-honor-infinities", "-fapprox-func"],
}


@dataclass(frozen=True)
class Build:
    family: str
    flags: str
    quick: bool = False
    refused: bool = False


def builds_of(family):
    gcc = family == "gcc"
    singles = [*PARTS, *OWN_PARTS[family], "-funsafe-math-optimizations"]
    pairs = [" ".join(pair) for pair in combinations(HARMFUL, 2)]
    return [
        Build(family, f"-O2 {WARNINGS}", quick=True),
        *(Build(family, level) for level in ("-O0", "-O1", "-Os", "-O3")),
        *(Build(family, f"-O2 {flags}") for flags in singles + pairs),
        Build(family, "-O2 -ffast-math -fno-finite-math-only", quick=not gcc),
        Build(family, "-O2 -march=native -ffp-contract=fast"),
        Build(family, "-Ofast"),
        Build(family, f"-O2 {COMPILED}"),
        Build(family, f"-Ofast -march=native {COMPILED}"),
        Build(family, "-Ofast -march=native -mrecip=all", quick=gcc),
        Build(family, "-O2 -ffast-math -flto" + ("" if gcc else " -fuse-ld=lld"), quick=not gcc),
        Build(family, "-Ofast -march=native -DPROBE_AS_ANOTHER_COMPILER", quick=not gcc),
        Build(family, f"-O2 {BITS_32} -msse2 -mfpmath=sse", quick=gcc),
        Build(family, f"-O2 {BITS_32} -mno-sse -mfpmath=387", quick=True, refused=True),
        *(
            Build(family, f"-O2 {flags}", quick=True, refused=True)
            for flags in ("-mfpmath=387", "-mfpmath=both", "-fsingle-precision-constant")
            if gcc
        ),
    ]


def probe(compiler, build, eigen):
    """Returns the compiler's errors, and the probe's rows of setting, name and hash."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "probe"
        command = [compiler, "-std=c++17", *build.flags.split(), "-Wfatal-errors"]
        command += ["-I", ROOT / "include", "-I", ROOT / "tests", "-isystem", eigen]
        command += [ROOT / "tests/flags/probe.cpp", "-o", program]
        compiled = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
        if compiled.returncode != 0:
            return compiled.stderr, []
        ran = subprocess.run([program], capture_output=True, text=True, check=False)
    if ran.returncode != 0:
        return f"The probe ended with status {ran.returncode}: {ran.stderr}", []
    return "", [line.split("\t") for line in ran.stdout.splitlines()]


def fault_of(build, errors, rows, usual):
    if build.refused:
        return "" if REFUSAL in errors else f"The library did not refuse it. {errors}"
    if errors or {name for _, name, _ in rows} != set(usual):
        return errors or "It printed other names."
    wrong = [f"  {name}, on {setting}" for setting, name, value in rows if value != usual[name]]
    return "\n".join([f"{len(wrong)} results differ:", *wrong[:12]]) if wrong else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only the builds that CI runs")
    parser.add_argument("--only", default="", help="only the builds whose line has this text")
    parser.add_argument("--gcc", default="g++")
    parser.add_argument("--clang", default="clang++")
    parser.add_argument("--eigen", default="/usr/include/eigen3")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    compilers = {"gcc": arguments.gcc, "clang": arguments.clang}

    def line(build):
        return f"{compilers[build.family]} {build.flags}"

    plain, *others = builds_of("gcc") + builds_of("clang")
    chosen = [b for b in others if (b.quick or not arguments.quick) and arguments.only in line(b)]
    builds = [plain, *chosen]
    usual, failed = {}, 0
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = pool.map(lambda b: probe(compilers[b.family], b, arguments.eigen), builds)
        for build, (errors, rows) in zip(builds, results):
            if build is plain:
                usual = {name: value for _, name, value in reversed(rows)}
            fault = fault_of(build, errors, rows, usual)
            failed += bool(fault)
            outcome = "FAILED" if fault else "refused" if build.refused else "same bits"
            print(f"{outcome:10}{line(build)}", *([fault] if fault else []), sep="\n", flush=True)
    print(f"{len(builds) - failed} passed, {failed} failed")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
