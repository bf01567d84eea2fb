"""The path of every export: check the model, encode it, write a draft, prove that, and move it."""

from __future__ import annotations

from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Iterator

import torch
from torch import Tensor, distributed, nn

from ..nn._layers import Layer, check_merged, evaluating, is_sharded, layers_of
from ._files import PathName, whole_or_nothing


def _reshard(model: nn.Module) -> None:
    """After a forward with no backward, FSDP leaves some parameters whole."""
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()


class Target:
    _format: ClassVar[str]

    def export(self, model: nn.Module, path: PathName) -> None:
        """Writes the model, and moves the result into place only once it has proved to be the
        model. Every rank of a sharded model must call this, and the first one writes."""
        while isinstance(
            model, (torch._dynamo.OptimizedModule, nn.parallel.DistributedDataParallel)
        ):
            (model,) = model.children()
        _reshard(model)
        layers = list(layers_of(model))
        is_shared = any(map(is_sharded, model.parameters()))
        with self._refusing(), evaluating(model), torch.no_grad():
            check_merged(layers)
            self._inspect(model, layers)
            contents = self._contents(model, layers)
        _reshard(model)
        failure: list[Any] = [None]
        try:
            if not is_shared or distributed.get_rank() == 0:
                with whole_or_nothing(path) as draft, torch.no_grad():
                    self._write(contents, draft)
                    with self._refusing("The export is not the model, and was dropped"):
                        self._prove(contents, draft)
        except Exception as error:
            failure = [f"{type(error).__name__}: {error}"]
            raise
        finally:
            if is_shared:
                distributed.broadcast_object_list(failure, 0)
        if failure[0] is not None:
            raise RuntimeError(f"the export failed on the first rank: {failure[0]}")

    def _check(self, model: nn.Module, layers: list[Layer]) -> None:
        """`prepare` calls this, to refuse a model that `export` could not write."""
        with self._refusing(), evaluating(model), torch.no_grad():
            self._inspect(model, layers)

    def _inspect(self, model: Any, layers: list[Layer]) -> None:
        """Refuses all that it can without encoding a weight."""
        raise NotImplementedError

    def _contents(self, model: Any, layers: list[Layer]) -> Any:
        """All that the next two need of the model, which is in evaluation."""
        raise NotImplementedError

    def _write(self, contents: Any, draft: Path) -> None:
        raise NotImplementedError

    def _prove(self, contents: Any, draft: Path) -> None:
        raise NotImplementedError

    @contextmanager
    def _refusing(self, lead: str = "") -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(
                f"{lead or f'{self._format} cannot hold this model'}: {error}"
            ) from None


def check_close(name: str, got: Tensor, wanted: Tensor, tolerance: float) -> None:
    """The tolerance is a share of the largest finite magnitude that is wanted."""
    got, wanted = got.cpu().double(), wanted.cpu().double()
    if got.shape != wanted.shape:
        raise ValueError(f"{name} has the shape {tuple(got.shape)}, not {tuple(wanted.shape)}")
    size = float(wanted.nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0
    if not torch.allclose(got, wanted, rtol=0, atol=tolerance * size, equal_nan=True):
        raise ValueError(f"{name} is off by up to {float((got - wanted).abs().max()):.3g}")
