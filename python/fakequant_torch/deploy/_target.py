"""The path of every export: check the model, write a draft, prove that, and move it."""

from __future__ import annotations

from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Iterator, Mapping

import torch
from torch import Tensor, distributed, nn

from ..nn._layers import check_merged, check_started, evaluating, unwrapped
from ..nn._plan import Plan, Rule
from ._files import PathName, whole_or_nothing
from ._source import Source


class Target:
    _format: ClassVar[str]

    def export(self, model: nn.Module, path: PathName) -> None:
        """Writes the model, and moves the result into place only once it has proved to be the
        model. Every rank of a sharded model must call this, and the first one writes."""
        source = Source(unwrapped(model))
        with evaluating(source.model), torch.no_grad():
            with self._refusing():
                check_merged(list(source.layers.values()))
                for layer in source.quantized.values():
                    check_started(layer.quantizer)
                self._inspect(source)
            if source.is_shared and distributed.get_rank() != 0:
                return source.serve()
            try:
                with whole_or_nothing(path) as draft:
                    with self._refusing():
                        record = self._write(source, draft)
                    with self._refusing("The export is not the model, and was dropped"):
                        self._prove(source, record, draft)
            except BaseException as error:
                source.dismiss(f"{type(error).__name__}: {error}")
                raise
            source.dismiss(None)

    def _amend(self, plan: Plan) -> None:
        """`prepare` calls this, to refuse a model that `export` could not write."""
        with self._refusing(), evaluating(plan.model), torch.no_grad():
            self._fit(plan)
            self._inspect(Source(plan.model, plan.layers, plan.sites))
        for choice in plan.choices:
            if choice.quantizer is not None:
                choice.quantizer.train(choice.tied[0].module.training)

    def _rules(self, name: str, model: Any) -> Mapping[str, Rule]:
        """Those of a short name."""
        raise NotImplementedError

    def _fit(self, plan: Plan) -> None:
        """Changes what the runtime needs changed before training."""
        raise NotImplementedError

    def _inspect(self, source: Source) -> None:
        """Refuses all that it can without encoding a weight. Every rank runs it."""
        raise NotImplementedError

    def _write(self, source: Source, draft: Path) -> Any:
        """Returns what the proof needs to know."""
        raise NotImplementedError

    def _prove(self, source: Source, record: Any, draft: Path) -> None:
        raise NotImplementedError

    @contextmanager
    def _refusing(self, lead: str = "") -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(
                f"{lead or f'{self._format} cannot hold this model'}: {error}"
            ) from None


def check_close(name: str, got: Tensor, wanted: Tensor, tolerance: float, slack: float = 0) -> None:
    """The tolerance is a share of the largest finite magnitude that is wanted, and `slack` adds."""
    got, wanted = got.cpu().double(), wanted.cpu().double()
    if got.shape != wanted.shape:
        raise ValueError(f"{name} has the shape {tuple(got.shape)}, not {tuple(wanted.shape)}")
    size = float(wanted.nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0
    if not torch.allclose(got, wanted, rtol=0, atol=tolerance * size + slack, equal_nan=True):
        raise ValueError(f"{name} is off by up to {float((got - wanted).abs().max()):.3g}")
