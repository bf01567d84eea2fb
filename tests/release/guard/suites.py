"""Runs the released tests on today's code."""

from __future__ import annotations

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from xml.etree import ElementTree

import shell
import tree
from differences import SUITES, Difference
from shell import BUILD, JOBS, TODAY, TREE, WORK, Failure

FOLDER = WORK / "tests"


def outcomes(suite: str, command: list, report_flag: str, **settings) -> dict[str, str | None]:
    """Each test's failure, or None, from the JUnit report that the command writes."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        result = shell.attempt(*command, report_flag, report, **settings)
        try:
            cases = list(ElementTree.parse(report).iter("testcase"))
        except (OSError, ElementTree.ParseError):
            cases = []
    found = {}
    for case in cases:
        failures = [node for node in case if node.tag in ("failure", "error")]
        texts = [node.text or case.findtext("system-out") or "" for node in failures]
        last_lines = (line for text in texts[:3] for line in text.strip().splitlines()[-20:])
        text = "".join(f"\n    {line[:300]}" for line in last_lines)
        found[f"{suite}: {case.get('name')}"] = f"fails:{text}" if failures else None
    if not cases or result.returncode < 0 or (result.returncode and not any(found.values())):
        raise Failure(shell.describe(result))
    return found


def build(*targets: str) -> None:
    shell.build_todays("fakequant_compiled")
    if "test_bench" in targets:
        shell.build_todays("fakequant_bench_rounding")
    shell.configure(TREE, FOLDER, TODAY=TODAY, TODAYS_BUILD=BUILD)
    shell.build(FOLDER, *targets)


def catch(suite: str, *choice: str) -> dict[str, str | None]:
    program = FOLDER / "tests" / f"test_{suite}"
    return outcomes(suite, [program, *choice, "--reporter", "junit"], "--out", cwd=FOLDER)


def ctest() -> dict[str, str | None]:
    """Builds and runs the consumers and the examples."""
    shell.build_todays("fashion_mnist")
    build("quick_start", "custom_op", "fashion_mnist")
    command = ["ctest", "-j", JOBS, "-E", f"^({'|'.join(SUITES)})$"]
    return outcomes("ctest", command, "--output-junit", cwd=FOLDER)


@cache
def install_todays_package() -> None:
    shell.run("examples/pytorch/run", "test", "--version")


def pytest() -> dict[str, str | None]:
    install_todays_package()
    # torch.compile looks for its tools on the PATH.
    start = 'source "$0/venv/torch/bin/activate" && exec pytest -q -p no:cacheprovider "$@"'
    command = ["bash", "-c", start, BUILD]
    return outcomes("pytest", command, "--junitxml", cwd=TREE / "examples/pytorch")


def judge(check: str, found: dict[str, str | None], listed: list[Difference]) -> list[str]:
    suites = {name.partition(": ")[0] for name in found}
    exempt = {test: entry for entry in listed for test in entry.tests}
    problems = [f"{name} {text}" for name, text in found.items() if text and name not in exempt]
    for name, entry in exempt.items():
        if name.partition(": ")[0] in suites and not found.get(name):
            problems.append(f"In {entry}, '{name}' {'passes' if name in found else 'is no test'}.")
    print(
        f"{check}: {len(found)} tests, of which {sum(map(bool, found.values()))} fail", flush=True
    )
    return problems


def check_tests(listed: list[Difference]) -> list[str]:
    build(*(f"test_{suite}" for suite in SUITES))
    found = {}
    with ThreadPoolExecutor(JOBS) as pool:
        for part in pool.map(catch, SUITES):
            found.update(part)
    return judge("tests", found, listed)


def check_examples(listed: list[Difference]) -> list[str]:
    return judge("examples", ctest(), listed)


def check_python(listed: list[Difference]) -> list[str]:
    return judge("python", pytest(), listed)


def runs_for(entry: Difference):
    """Every way to build and run released tests, the likeliest to notice this entry first."""

    def built(target, run):
        build(target)
        return run()

    paths = [Path(edit.file) for edit in entry.edits]
    is_python = [path.suffix == ".py" or path.name == "pytorch.md" for path in paths]
    if any(is_python):
        yield pytest
    if all(path.suffix == ".py" for path in paths):
        return
    if any(
        path.parts[0] == "examples" or path.parent.name in ("consumers", "examples")
        for path in paths
    ):
        yield ctest
    for path in paths:
        suite = "docs" if path.suffix == ".md" else path.parent.name
        if suite in SUITES:
            choice = ["--filenames-as-tags", f"[#{path.stem}]"] if path.suffix == ".cpp" else []
            yield partial(built, f"test_{suite}", partial(catch, suite, *choice))
    for suite in SUITES:
        yield partial(built, f"test_{suite}", partial(catch, suite))
    yield ctest


def check_edits(listed: list[Difference]) -> list[str]:
    """Without an entry's edits, the released tests must still build, and one of them must fail."""
    exempt = {test for entry in listed for test in entry.tests}
    edited = [entry for entry in listed if entry.edits]
    problems = []
    try:
        for entry in edited:
            tree.lay_out([other for other in listed if other is not entry])
            failed = (name for run in runs_for(entry) for name, text in run().items() if text)
            try:
                if all(name in exempt for name in failed):
                    problems.append(f"The released tests pass without {entry}.")
            except Failure as failure:
                problems.append(f"Without {entry}, the released tests cannot run. {failure}")
    finally:
        tree.lay_out(listed)
    print(f"edits: {len(edited)} entries were tried", flush=True)
    return problems
