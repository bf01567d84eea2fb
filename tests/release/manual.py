"""Takes the changelog's upgrade steps on a copy of the released manual, and checks its commands.

    manual.py RELEASED_TREE COPY

Most commands take minutes. So each must name only files that exist, and only subcommands, flags and
CMake options that today's program offers.
"""

import functools
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

TODAY = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["FAKEQUANT_BUILD_DIR"])
# The programs that are not files of the repository, and the commands that run today's.
INSTALLED = {"fakequant-gguf": ("./run", "gguf")}


def upgraded(page: str) -> str:
    """The changelog's tables have a row for each text that a user must replace."""
    changelog = (TODAY / "docs/changelog.md").read_text(encoding="utf-8")
    for old, new in re.findall(r"^\| `([^`]+)` \| `([^`]+)` \|$", changelog, re.MULTILINE):
        page = page.replace(old, new)
    return page


@functools.cache
def offered(*command: str) -> list[str]:
    """The words of a command's help. A script that has none prints its usage as a refusal."""
    result = subprocess.run([*command, "--help"], cwd=TODAY, capture_output=True, text=True)
    return re.findall(r"[\w-]+", result.stdout + result.stderr)


def problems_of(words: list[str], released: Path) -> list[str]:
    paths = [word.split("[")[0] for word in words if "/" in word and word[0] != "/"]
    lost = [path for path in paths if (released / path).exists() and not (TODAY / path).exists()]
    cmake = "".join(path.read_text(encoding="utf-8") for path in cmake_files())
    lost += [
        name for name in re.findall(r"-D(FAKEQUANT_\w+)", " ".join(words)) if name not in cmake
    ]

    program, *rest = [*INSTALLED.get(words[0], words[:1]), *words[1:]]
    if program.startswith("build/bench/"):
        subprocess.run(["cmake", "--build", BUILD, "--target", Path(program).name], check=True)
        program = str(BUILD / program.removeprefix("build/"))
    if lost or "/" not in program or program.startswith("build/") or not rest:
        return lost
    if not os.access(TODAY / program, os.X_OK):
        return [program]
    subcommand = rest[:1] if re.fullmatch("[a-z]+", rest[0]) else []
    flags = [word.split("=")[0] for word in rest if re.match("--?[a-z]", word)]
    missing = [word for word in subcommand + flags if word not in offered(program)]
    if subcommand and subcommand[0] not in missing:
        missing = [word for word in missing if word not in offered(program, *subcommand)]
    return missing


def cmake_files() -> list[Path]:
    return [TODAY / "CMakeLists.txt", *TODAY.glob("cmake/*.cmake"), *TODAY.glob("tests/*/*.cmake")]


def main(released: Path, copy: Path) -> None:
    problems = []
    for path in [released / "README.md", *sorted(released.glob("docs/*.md"))]:
        page = upgraded(path.read_text(encoding="utf-8"))
        target = copy / path.relative_to(released)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(page, encoding="utf-8")
        script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).replace("\\\n", "")
        for line in script.replace("&&", "\n").splitlines():
            if (words := shlex.split(line, comments=True)) and (
                lost := problems_of(words, released)
            ):
                problems.append(f"{path.name}: {shlex.join(words)}: there is no {', '.join(lost)}")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
