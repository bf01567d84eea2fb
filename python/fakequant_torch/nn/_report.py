"""What `prepare` did to each weight and activation."""

from __future__ import annotations

from typing import NamedTuple

from ..functional import bits_per_weight, parse_scheme, to_string
from ..scheme import Scheme
from ._fallback import gguf_type
from ._layers import Layer
from ._plan import Plan, naming
from ._sites import Unstarted


class Outcome(NamedTuple):
    scheme: Scheme | None  # None if the weight stays float
    bits: float  # for each weight, with the scales
    note: str


class Report(dict):
    """The Outcome of each layer, by its name. It prints as a table, with a line of totals."""

    weights = quantized = 0
    bits = 0.0
    has_saved_scales = False

    @classmethod
    def of(cls, plan: Plan) -> Report:
        report = cls()
        for choice in plan.choices:
            with naming(choice.tied[0].name, choice.pattern):
                report.add(choice.layers, choice.note)
        for site in plan.sites:
            scheme, waits = site.quantizer.scheme, isinstance(site.quantizer, Unstarted)
            bits = bits_per_weight(Scheme(scheme.format), [2**30])  # with no share of a scale
            report[site.name] = Outcome(scheme, round(bits), "static" if waits else "")
        return report

    def add(self, tied: list[Layer], note: str) -> None:
        first = tied[0]
        scheme = None if first.quantizer is None else first.quantizer.scheme
        bits = bits_per_weight(scheme, first.rows().shape) if scheme else 8 * first.weight.itemsize
        for layer in tied:
            self[layer.name] = Outcome(
                scheme, bits, note if layer is first else f"tied to {first.name}"
            )
        self.weights += first.weight.numel()
        self.quantized += first.weight.numel() if scheme else 0
        self.bits += first.weight.numel() * bits

    def __str__(self) -> str:
        width, count = max(map(len, self), default=0), max(self.weights, 1)
        lines = [
            f"{name:{width}}  {bits:5.2f} bits  {short_name(scheme)}{note and f' ({note})'}"
            for name, (scheme, bits, note) in self.items()
        ]
        lines += ["The scales are those that were saved with the model."] * self.has_saved_scales
        share = self.quantized * 1000 // count / 10  # so that only all is 100%
        total = f"{share}% of these {self.weights:,} weights are quantized"
        return "\n".join([*lines, f"{total}, which leaves {self.bits / count:.2f} bits for each."])


def short_name(scheme: Scheme | None) -> str:
    if scheme is None:
        return "float"
    name = gguf_type(scheme)
    return name if name and parse_scheme(f"gguf:{name}") == scheme else to_string(scheme)
