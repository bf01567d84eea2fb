"""The released commands, flags and CMake options, on today's scripts and programs."""

from __future__ import annotations

import json
import os
import re
import tempfile
from pathlib import Path

import lines
import rounding_tool
import shell
from differences import Difference
from shell import BUILD, PRISTINE, TODAY, WORK

FLAG = re.compile(r"(?<![\w-])--?[a-z][a-z-]*")
PARTS = {f"FAKEQUANT_BUILD_{part}": "ON" for part in ("TESTS", "BENCH", "EXAMPLES")}


def present(program: str, part: str, names) -> dict[str, str]:
    return {f"{program}/{name.replace('/', ':')}/{part}": "present" for name in names}


def cmake_lines(root: Path, folder: Path) -> dict[str, str]:
    """The options with their defaults, and the targets other than the test suite's own."""
    api = folder / ".cmake/api/v1"
    (api / "query").mkdir(parents=True)
    (api / "query/codemodel-v2").touch()
    defaults = shell.run("cmake", "-S", root, "-B", folder, "-L")
    everything = shell.run("cmake", folder, "-L", *(f"-D{part}=ON" for part in PARTS))
    options = dict(re.findall(r"^(FAKEQUANT_\w+):\w+=(.*)$", everything + defaults, re.MULTILINE))
    model = json.loads(next((api / "reply").glob("codemodel-*")).read_text(encoding="utf-8"))
    targets = [target["name"] for target in model["configurations"][0]["targets"]]
    return {
        **{f"cmake/{name}/default": value for name, value in options.items()},
        **present("cmake", "target", [name for name in targets if not name.startswith("test_")]),
    }


def lines_of(root: Path, programs: Path) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        found = cmake_lines(root, Path(folder))
    tool = programs / "bench/fakequant_bench_rounding"
    kernels = shell.run(programs / "bench/fakequant_bench_kernels", "--benchmark_list_tests")
    found.update(present("kernels", "name", kernels.splitlines()))
    found.update(present("rounding", "flag", FLAG.findall(shell.run(tool, "--help"))))
    return {**found, **rounding_tool.lines_of(tool)}


def expect(command: list, status: int = 0, output: str = "", **variables) -> list[str]:
    result = shell.attempt(*command, **variables)
    if result.returncode == status and re.search(output, result.stdout + result.stderr):
        return []
    return [f"Expected status {status} and output like {output!r}, but {shell.describe(result)}"]


def lost_flags(source: str, command: list) -> list[str]:
    """The flags that a released source declares, and today's command does not offer."""
    declared = re.findall(r'"(--[a-z-]+)"', (PRISTINE / source).read_text(encoding="utf-8"))
    offered = FLAG.findall(shell.run(*command, "--help"))
    return [f"{' '.join(command)} has lost {flag}." for flag in declared if flag not in offered]


def scripts_that_finish(scratch: Path) -> list[str]:
    """What takes seconds is run to its end."""
    training = "--bits 8,4 --float-epochs 1 --qat-epochs 1 --seed 3 --threads 2".split()
    timed = ["-q", "-f", "int4", "-g", "channel", "-r", "stochastic", "--svg", scratch / "a.svg"]
    with shell.BUILD_IN_USE:
        problems = expect(["./run", "deploy", *training])
        problems += lost_flags("examples/fashion_mnist/main.cpp", ["./run", "train"])
    return [
        *problems,
        *lost_flags("examples/pytorch/finetune.py", ["examples/pytorch/run", "finetune"]),
        *expect(["examples/mpi/run", "2"]),
        *expect(
            [BUILD / "bench/fakequant_bench_rounding", *timed, "--csv", "-"],
            output=r"int4,channel,stochastic,4\.03125,.*\d,[\d.]+,[\d.]+",
        ),
    ]


def scripts_that_start(scratch: Path) -> list[str]:
    """What takes minutes gets its released arguments, and then a bad one that it must name."""
    apart = {"FAKEQUANT_BUILD_DIR": scratch}
    problems = []
    for command in ("build", "test"):
        problems += expect(["./run", command, "-G", "NoSuchTool"], 1, "NoSuchTool", **apart)
    peers = [path.stem for path in (PRISTINE / "tests/peers/requirements").glob("*.txt")]
    for command in ("live", "record"):
        problems += expect(["tests/peers/run", command, *peers, "nobody"], 2, "nobody", **apart)
    options = ["--kernels", BUILD / "bench/fakequant_bench_kernels", "--docs", scratch / "nowhere"]
    for name in ("torch", "onnx", "paddle", "tensorflow"):
        options += ["--python", f"{name}=python3"]
    return problems + expect(["bench/peers/run", *options], 2, "nowhere", **apart)


def scripts_that_exist() -> list[str]:
    problems = []
    for path in [PRISTINE / "run", *PRISTINE.glob("*/*/run"), *PRISTINE.glob("bench/*.sh")]:
        today = TODAY / path.relative_to(PRISTINE)
        if not os.access(today, os.X_OK):
            problems.append(f"There is no program {today}.")
        elif "--help)" in path.read_text(encoding="utf-8"):
            problems += expect([today, "--help"]) + expect([today, "-h"])
    return problems


def check_commands(listed: list[Difference]) -> list[str]:
    shell.build_todays("fakequant_bench_rounding", "fakequant_bench_kernels")
    released = WORK / "programs"
    shell.configure(PRISTINE, released, FAKEQUANT_BUILD_BENCH="ON", CMAKE_BUILD_TYPE="None")
    shell.build(released, "all")
    with tempfile.TemporaryDirectory() as scratch:
        return [
            *lines.compare(
                "commands", lines_of(PRISTINE, released), lines_of(TODAY, BUILD), listed
            ),
            *scripts_that_exist(),
            *scripts_that_start(Path(scratch)),
            *scripts_that_finish(Path(scratch)),
        ]
