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
    """Gives a path to write to, which is moved into place if all goes well."""
    final = Path(path).resolve()
    if not final.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {final.parent}")
    with TemporaryDirectory(prefix=".export-", dir=final.parent) as folder:
        draft = Path(folder, final.name)
        yield draft
        for file in filter(Path.is_file, (draft, *draft.rglob("*"))):
            with file.open("rb") as written:
                os.fsync(written.fileno())
        if final.exists():
            shutil.copymode(final, draft)
        draft.replace(final)
