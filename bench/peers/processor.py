"""Names the processor that the figures are taken on."""

from __future__ import annotations

import platform
from pathlib import Path

WIDEST_FIRST = {"avx512f": "AVX-512", "avx2": "AVX2", "sve": "SVE", "asimd": "NEON"}


def processor() -> str:
    """Its name and widest instruction set. A virtual machine's name is vague, hence the numbers."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    flags = facts.get("flags", facts.get("Features", "")).split()
    details = [
        f"{key.split()[-1]} {facts[key]}"
        for key in ("cpu family", "model", "CPU part")
        if key in facts
    ]
    widest = (name for flag, name in WIDEST_FIRST.items() if flag in flags)
    details.append(next(widest, "no AVX2 or NEON"))
    return f"{facts.get('model name', platform.machine())} ({', '.join(details)})"
