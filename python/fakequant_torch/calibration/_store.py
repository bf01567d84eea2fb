"""A folder of tensors, each file of which is whole or absent however the process ends."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Callable, Iterable, Iterator

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..deploy._files import PathName

VERSION = 1
_SETTINGS = "settings.json"
_PART = "unfinished"


def fingerprint(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def write(self, path: Path, fill: Callable[[Path], Any]) -> None:
        fill(part := self.folder / _PART)
        with part.open("rb") as written:
            os.fsync(written.fileno())
        part.replace(path)

    def claim(self, settings: dict[str, Any]) -> None:
        """Takes a new or empty folder, or one that these settings have written."""
        self.folder.mkdir(parents=True, exist_ok=True)
        path, text = self.folder / _SETTINGS, json.dumps({"version": VERSION, **settings}, indent=2)
        if not {each.name for each in self.folder.iterdir()} - {_PART}:
            self.write(path, lambda part: part.write_text(text))
        try:
            saved = dict(json.loads(path.read_bytes()))
        except (FileNotFoundError, TypeError, ValueError):
            raise ValueError(f"{self.folder} is not empty, and is no checkpoint") from None
        if others := [key for key, value in json.loads(text).items() if saved.get(key) != value]:
            raise ValueError(
                f"the checkpoint {self.folder} differs from this run in its {', '.join(others)}; "
                "repeat the run that wrote it, or delete it"
            )

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def save(self, name: str, tensors: dict[str, Tensor]) -> None:
        dense = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
        try:
            self.write(self._path(name), lambda part: save_file(dense, part))
        except SafetensorError as error:
            raise OSError(f"cannot write to {self.folder}: {error}") from None

    def load(self, name: str) -> dict[str, Tensor]:
        try:
            return dict(load_file(self._path(name)))
        except (SafetensorError, FileNotFoundError) as error:
            raise ValueError(
                f"the checkpoint {self.folder} is damaged; delete it: {error}"
            ) from None

    def save_list(self, name: str, tensors: Iterable[Tensor]) -> None:
        self.save(name, {str(place): tensor for place, tensor in enumerate(tensors)})

    def load_list(self, name: str) -> list[Tensor]:
        tensors = self.load(name)
        return [tensors[str(place)] for place in range(len(tensors))]

    def drop(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)


@contextmanager
def store_in(
    folder: PathName | None, settings: Callable[[], dict[str, Any]], scratch: PathName | None = None
) -> Iterator[Store]:
    """With no folder, it is a temporary one in `scratch`."""
    if folder is None:
        with TemporaryDirectory(prefix="fakequant-", dir=scratch) as temporary:
            yield Store(Path(temporary))
    else:
        (store := Store(Path(folder))).claim(settings())
        yield store
