"""Files and folders that appear whole, or not at all."""

from __future__ import annotations

import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Iterator, Union

PathName = Union[str, "os.PathLike[str]"]


@contextmanager
def whole_or_nothing(path: PathName) -> Iterator[Path]:
    """Gives a path to write to, which is moved into place if all goes well. So is NAME.data, and
    anything else in its folder is scratch."""
    final = Path(path).resolve()
    if not final.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {final.parent}")
    with TemporaryDirectory(prefix=".export-", dir=final.parent) as folder:
        draft = Path(folder, final.name)
        yield draft
        data = draft.with_name(f"{draft.name}.data")
        for file in filter(os.path.isfile, (draft, data, *draft.rglob("*"))):
            with file.open("rb") as written:
                os.fsync(written.fileno())
        if final.exists():
            shutil.copymode(final, draft)
        if os.path.isfile(data):
            data.replace(final.with_name(data.name))
        draft.replace(final)


def check_room(folder: Path, size: float) -> None:
    if shutil.disk_usage(folder).free < size:
        raise OSError(f"{folder} has no room for the {size / 1e6:,.0f} MB that this needs")


def tokenizer_source(given: PathName | None) -> str | None:
    if given is not None and not isinstance(given, (str, os.PathLike)):
        raise TypeError(
            f"the tokenizer must be a name or a folder, got a {type(given).__name__}; save it with "
            "save_pretrained"
        )
    return None if given is None else os.fspath(given)
