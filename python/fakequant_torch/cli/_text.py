"""A text file, as people save one."""

from __future__ import annotations

import codecs
from pathlib import Path

MAX_TEXT_BYTES = 16 * 2**20


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte order mark, with any line endings."""
    with path.open("rb") as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise ValueError(f"it is over the limit of {MAX_TEXT_BYTES // 2**20} MiB")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not {error.encoding}; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("it holds NUL bytes, and so is not UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_named(path: Path) -> str:
    """The same, with the file's name in any refusal."""
    try:
        return read_text(path)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
