"""The comparison tool's command line, as named lines."""

from __future__ import annotations

import csv
import json
import zlib
from pathlib import Path

import shell
from shell import PRISTINE

DATA = PRISTINE / "tests/bench/data"
MX = ("mxfp8", "mxfp8_e5m2", "mxfp6", "mxfp6_e3m2", "mxfp4", "mxint8")
SPELLINGS = {
    "--format": [
        *"int2 int4 int8 int16 uint1 uint4 uint8 e4m3 e5m2 e5m10 e3m1finite e4m3fn".split(),
        *"e4m3fnuz e5m2fnuz e2m1fn e2m3fn e3m2fn nf4 nvfp4 int4,nf4".split(),
        *(name + rule for name in MX for rule in ("", ":floor", ":ceil", ":rceil", ":even")),
    ],
    "--granularity": "tensor channel column token group:3 block:2x4 tensor,token".split(),
    "--rounding": "half_even half_away half_up floor ceil toward_zero stochastic all".split(),
    "--updates": ["0", "7"],
    "--update-size": ["0.05"],
    "--seed": ["5"],
    "--max-values": ["23", "24"],
    "--title": ["heading"],
}
# Today these are refused, so they have no columns to compare.
STATUS_ONLY = {"--format=uint25": [DATA / "float32.npy", "--format", "uint25"]}
ONE_SCHEME = ["-f", "int4", "-g", "channel", "-r", "half_even"]


def cases() -> dict[str, list]:
    ramp, mixed = DATA / "float32.npy", DATA / "mixed.safetensors"
    found = {
        "defaults": [ramp],
        "folder": [DATA, *ONE_SCHEME],
        "--transpose": [ramp, "--transpose", "--quiet"],
        "--each-tensor": [mixed, "--each-tensor", *ONE_SCHEME],
        "--include": [mixed, "--include", "*float*", "--exclude", "*16", *ONE_SCHEME],
    }
    for flag, values in SPELLINGS.items():
        found.update({f"{flag}={value}": [ramp, flag, value] for value in values})
    for name in ("normal", "laplace", "student_t", "uniform", "relu"):
        found[f"--distribution={name}"] = ["--distribution", name, "--updates", "2", *ONE_SCHEME]
    found.update({path.name: [path, *ONE_SCHEME] for path in sorted(DATA.iterdir())})
    return found


def keys_of(value, path: str = "") -> set[str]:
    if isinstance(value, dict):
        return {path}.union(*(keys_of(item, f"{path}.{key}") for key, item in value.items()))
    items = value if isinstance(value, list) else []
    return {path}.union(*(keys_of(item, path) for item in items))


def lines_of(tool: Path) -> dict[str, str]:
    """The status of each case and the hash of each CSV column, and the keys of the JSON."""
    lines = {}
    for name, arguments in {**cases(), **STATUS_ONLY}.items():
        result = shell.attempt(tool, "--no-speed", "-q", *arguments, "--csv", "-")
        status = result.returncode
        lines[f"rounding/{name}/status"] = f"refused:{status}" if status else "0"
        if name in STATUS_ONLY:
            continue
        for title, *cells in zip(*csv.reader(result.stdout.splitlines())):
            lines[f"rounding/{name}/{title}"] = f"{zlib.crc32(repr(cells).encode()):x}"
    report = shell.run(tool, DATA / "float32.npy", "--no-speed", "--each-tensor", "--json", "-")
    lines.update({f"rounding/json/{key}": "present" for key in keys_of(json.loads(report))})
    return lines
