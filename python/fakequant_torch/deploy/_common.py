"""What the exports share: a layer's bytes, a model's other tensors, and files that appear whole."""

from __future__ import annotations

import os
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Iterator, NamedTuple, Union

from torch import Tensor, nn

from ..nn._layers import Layer
from ..nn._quantizers import Quantizer
from ..scheme import Rounding, Scheme

PathName = Union[str, "os.PathLike[str]"]


class Encoded(NamedTuple):
    scheme: Scheme
    scale: Tensor  # a row for each output, unless all share one
    result: Any  # of the op


def encode(op: Any, layer: Layer) -> Encoded:
    """Runs an encoding op on the layer's float weight, with the parameters of its forward."""
    assert layer.quantizer is not None
    weight = layer.rows()
    try:
        scheme, (scale, zero_point) = layer.quantizer.deployed(weight)
        if scheme.rounding is Rounding.stochastic:
            raise ValueError("stochastic rounding has no one result to export")
        scale, values = scale.cpu(), layer.quantizer._to_encode(weight).cpu()
        result = op(values, scale, zero_point.cpu(), scheme.encode())
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{layer.name}: {error}") from None
    return Encoded(scheme, scale.reshape(min(len(weight), scale.numel()), -1), result)


def check_only_weights(model: nn.Module, layers: list[Layer]) -> None:
    """For a format that would leave any other quantizer out, and so run another model."""
    quantizers = [layer.quantizer for layer in layers if layer.quantizer is not None]
    of_weights = {id(part) for quantizer in quantizers for part in quantizer.modules()}
    for name, module in model.named_modules():
        if isinstance(module, Quantizer) and id(module) not in of_weights:
            raise ValueError(f"its quantizer {name} is not that of a weight")


def float_tensors(model: nn.Module, layers: list[Layer]) -> dict[str, Tensor]:
    """The model's state, but for its quantized weights and their quantizers."""
    quantized = {layer.key for layer in layers if layer.quantizer is not None}
    return {
        name: tensor
        for name, tensor in model.state_dict().items()
        if name not in quantized and name.partition("_quantizer.")[0] not in quantized
    }


@contextmanager
def whole_or_nothing(path: PathName) -> Iterator[Path]:
    """Gives a path to write a file or a folder to, which is moved into place if all goes well."""
    final = Path(path).resolve()
    with TemporaryDirectory(prefix=".export-", dir=final.parent) as folder:
        yield Path(folder, final.name)
        Path(folder, final.name).replace(final)
