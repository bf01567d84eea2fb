"""The released files: as they were, and as they are built on today's code."""

from __future__ import annotations

import re
import shutil
from fnmatch import fnmatchcase

import tomllib
from differences import Difference
from shell import HERE, PRISTINE, TREE, WORK, Failure, run

# The released library and its benchmarks stay out of the tree, so that nothing can build on them.
KEPT = ("tests/*", "examples/*", "docs/*.md", "README.md", "cmake/*")
INCLUDE = re.compile(rb'#include [<"]fakequant/([\w/]+)\.hpp[>"]')
PRIVATE_NAME = re.compile(rb"\b(detail|experimental)::|\.(layout|table)\(\)")
SHIM_OF = {
    b"shim::use_instruction_set": "tests/consumers/instruction_set_shim.hpp",
    b"shim::noise_key": "tests/support/detail_shim.hpp",
    b"shim::join": "tests/support/detail_shim.hpp",
}


def check_out(commit: str) -> None:
    stamp = WORK / "commit"
    if stamp.is_file() and stamp.read_text(encoding="utf-8") == commit:
        return
    shutil.rmtree(WORK, ignore_errors=True)
    PRISTINE.mkdir(parents=True)
    archive = WORK / "release.tar"
    run("git", "archive", "--output", archive, commit)
    run("tar", "--extract", "--touch", "--file", archive, "--directory", PRISTINE)
    archive.unlink()
    stamp.write_text(commit, encoding="utf-8")


def read(root, pattern: str = "**/*") -> dict[str, bytes]:
    paths = (path for path in root.glob(pattern) if path.is_file())
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def public_include(match: re.Match) -> bytes:
    parts = match[1].split(b"/")
    if parts[0] == b"compat":
        return b"#include <fakequant/compat/%s.hpp>" % parts[1]
    is_public = match[1] in (b"io/checkpoint", b"io/safetensors")
    return match[0] if is_public else b"#include <fakequant/fakequant.hpp>"


def named(files: dict[str, bytes], patterns) -> list[str]:
    return [name for name in files if any(fnmatchcase(name, pattern) for pattern in patterns)]


def apply_listed(files: dict[str, bytes], listed: list[Difference]) -> None:
    for entry in listed:
        for edit in entry.edits:
            if edit.file not in files:
                raise Failure(f"In {entry}, {edit.file} is no released test, example or page.")
            if (count := files[edit.file].count(edit.old.encode())) != 1:
                raise Failure(f"In {entry}, {edit.file} has {edit.old!r} {count} times, not once.")
            files[edit.file] = files[edit.file].replace(edit.old.encode(), edit.new.encode())


def remove_private(files: dict[str, bytes]) -> None:
    private = tomllib.loads((HERE / "private.toml").read_text(encoding="utf-8"))
    for entry in private["left_out"]:
        for name in named(files, entry.get("files", [])):
            del files[name]
        if "test" in entry:
            case = rb'(?s)TEST_CASE\("%s"\).*?\n}\n' % re.escape(entry["test"].encode())
            files[entry["file"]] = re.sub(
                case, lambda match: b"\n" * match[0].count(b"\n"), files[entry["file"]]
            )
    for edit in private["edit"]:
        for name in named(files, [edit["file"]]):
            files[name] = files[name].replace(edit["old"].encode(), edit["new"].encode())

    for name in named(files, ["*.cpp", "*.hpp"]):
        text = INCLUDE.sub(public_include, files[name])
        if found := PRIVATE_NAME.search(text):
            raise Failure(f"The released {name} has {found[0].decode()}: see private.toml.")
        shims = sorted({shim for use, shim in SHIM_OF.items() if use in text})
        if shims:
            text = "".join(f'#include "{TREE / s}"\n' for s in shims).encode() + b"#line 1\n" + text
        files[name] = text

    files.update(read(HERE / "shims"))


def lay_out(listed: list[Difference]) -> None:
    """Writes only the files that change, so that a later build does little."""
    released = read(PRISTINE)
    files = {name: released[name] for name in named(released, KEPT)}
    apply_listed(files, listed)
    remove_private(files)

    present = read(TREE)
    for name in present.keys() - files.keys():
        (TREE / name).unlink()
    for name, content in files.items():
        if present.get(name) != content:
            (TREE / name).parent.mkdir(parents=True, exist_ok=True)
            (TREE / name).write_bytes(content)
            if name in released:
                shutil.copymode(PRISTINE / name, TREE / name)
