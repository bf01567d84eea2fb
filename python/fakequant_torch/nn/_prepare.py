"""Giving a model's weights their quantizers, by the names of their layers."""

from __future__ import annotations

from fnmatch import fnmatchcase
from os import PathLike
from os.path import exists
from typing import Iterable, Iterator, Mapping, NamedTuple, Protocol, Tuple, Union

from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..functional import bits_per_weight, parse_scheme, to_string
from ..scheme import Scheme
from ._fallback import block_size, gguf_type, scheme_for_rows
from ._quantizers import DynamicQuantizer, Quantizer, as_scheme
from ._rules import FileRule, MakeQuantizer, load_rules, maker

Rule = Union[Scheme, str, Tuple[Union[Scheme, str], Union[MakeQuantizer, str]], None]
LAYER_TYPES = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Layer(NamedTuple):
    """A module that has a weight, with that weight in float and its quantizer, if it has one."""

    name: str
    module: nn.Module
    weight: Tensor
    quantizer: Quantizer | None


class Target(Protocol):
    def _check(self, model: nn.Module, layers: list[Layer]) -> None:
        """Raises a ValueError if the model could not be exported with these quantizers."""


class Outcome(NamedTuple):
    scheme: Scheme | None  # None if the weight stays float
    bits: float  # for each weight, with the scales
    note: str


class Report(dict):
    """The Outcome of each layer, by its name. It prints as a table."""

    def __str__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(
            f"{name:{width}}  {bits:5.2f} bits  {short_name(scheme)}{note and f' ({note})'}"
            for name, (scheme, bits, note) in self.items()
        )


def short_name(scheme: Scheme | None) -> str:
    if scheme is None:
        return "float"
    name = gguf_type(scheme)
    return name if name and parse_scheme(f"gguf:{name}") == scheme else to_string(scheme)


def layers_of(model: nn.Module) -> Iterator[Layer]:
    """Every module whose weight is a matrix or has more axes, under each of its names."""
    for name, module in model.named_modules(remove_duplicate=False):
        weight, quantizer = module._parameters.get("weight"), None
        if parametrize.is_parametrized(module, "weight"):
            steps = module.parametrizations.weight
            if len(steps) != 1 or not isinstance(steps[0], Quantizer):
                raise ValueError(f"the weight of {name} has a parametrization that is no quantizer")
            weight, quantizer = steps.original, steps[0]
        if weight is not None and weight.dim() >= 2:
            yield Layer(name, module, weight, quantizer)


def split_rule(rule: Rule) -> tuple[Scheme | str, MakeQuantizer | None]:
    """Its scheme, and what makes its quantizer: None for the method "float"."""
    scheme, make = rule if isinstance(rule, tuple) and len(rule) == 2 else (rule, DynamicQuantizer)
    if not isinstance(scheme, (Scheme, str)) or not (isinstance(make, str) or callable(make)):
        raise ValueError(
            'a rule must be like "int4", ("int4", "lsq"), ("int4", LsqQuantizer) or None, '
            f"got {rule!r}"
        )
    return scheme, maker(make, "") if isinstance(make, str) else make


def choose(tied: list[Layer], pattern: str | None, rule: Rule) -> tuple[Quantizer | None, str]:
    """The quantizer of a weight that these layers share, and what there is to say about it."""
    given, make = ("", None) if rule is None else split_rule(rule)
    if make is None:
        return None, "no rule matches" if pattern is None else f"by the rule {pattern!r}"
    for layer in tied:
        if not isinstance(layer.module, LAYER_TYPES):
            return None, f"the layout of a {type(layer.module).__name__} is unknown"
    wanted, weight = as_scheme(given), tied[0].weight
    scheme = scheme_for_rows(wanted, weight.shape[-1])
    note = f"{block_size(wanted)} does not divide rows of {weight.shape[-1]}"
    quantizer = None if scheme is None else make(scheme, weight.detach())
    return quantizer, "" if scheme == wanted else note


def check_arguments(rules: object, target: object) -> None:
    is_path = isinstance(rules, str) and (rules.endswith(".json") or exists(rules))
    if not is_path and not isinstance(rules, (Mapping, PathLike)):
        raise ValueError(
            'the rules must be a dict such as {"*": "int4"}, or a JSON file that exists, '
            f"got {rules!r}"
        )
    if target is not None and (isinstance(target, type) or not hasattr(target, "_check")):
        raise ValueError(
            "the target must be an object such as fakequant_torch.deploy.gguf.Gguf(), "
            f"got {target!r}"
        )


def check_model(model: nn.Module, layers: list[Layer]) -> None:
    for name, parameter in model.named_parameters():
        if parameter.device.type != "cpu":
            raise ValueError(
                f"{name} is on {parameter.device}, and fakequant's ops run on the CPU alone; "
                "call model.cpu() first"
            )
    for layer in layers:
        if layer.quantizer is not None:
            raise ValueError(f"{layer.name} has a quantizer already")


def check_patterns(patterns: Iterable[str], names: list[str]) -> None:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            some = ", ".join(names[:3])
            raise ValueError(f"the rule {pattern!r} matches no layer; the first are {some}")


def prepare(
    model: nn.Module,
    rules: Mapping[str, Rule] | str | PathLike[str],
    target: Target | None = None,
    *,
    default: Scheme | str | None = None,
) -> Report:
    """Quantizes, in place, the weight of each layer whose name matches a pattern such as "*_proj".

    A rule is a scheme or its text; or that with a class or a method's name, as in
    ("int4", LsqQuantizer) or ("int4", "lsq"); or None, for float. The first that matches counts.
    Layers that share a weight share its quantizer. A target checks that it could export the result.
    If anything is refused, the model is left as it was.

    A pattern may match the name of the weight instead, as "*_proj.weight" does. `rules` may be the
    path of a JSON file, whose patterns match only those names.
    `default` is the scheme of a weight that gets none from a rule.
    """
    check_arguments(rules, target)
    from_file = isinstance(rules, (str, PathLike))
    given = load_rules(rules) if isinstance(rules, (str, PathLike)) else rules

    def names_of(some: list[Layer]) -> list[str]:
        weights = [f"{layer.name}.weight".lstrip(".") for layer in some]
        return weights if from_file else [layer.name for layer in some] + weights

    layers = list(layers_of(model))
    check_model(model, layers)
    check_patterns(given, names_of(layers))
    by_weight: dict[int, list[Layer]] = {}
    for layer in layers:
        by_weight.setdefault(id(layer.weight), []).append(layer)

    report, planned = Report(), []
    for tied in by_weight.values():
        first, names = tied[0], names_of(tied)
        pattern = next((p for p in given if any(fnmatchcase(name, p) for name in names)), None)
        try:
            rule = default if pattern is None else given[pattern]
            quantizer, note = choose(
                tied, pattern, rule.resolve(default) if isinstance(rule, FileRule) else rule
            )
        except (ValueError, RuntimeError) as error:
            source = "the default" if pattern is None else f"the rule {pattern!r}"
            raise ValueError(f"{first.name}, by {source}: {error}") from None
        scheme = None if quantizer is None else quantizer.scheme
        bits = bits_per_weight(scheme, first.weight.shape) if scheme else 8 * first.weight.itemsize
        for layer in tied:
            report[layer.name] = Outcome(
                scheme, bits, note if layer is first else f"tied to {first.name}"
            )
            planned.append(layer._replace(quantizer=quantizer))
    if target is not None:
        target._check(model, planned)

    for _, module, _, quantizer in planned:
        if quantizer is not None and not parametrize.is_parametrized(module, "weight"):
            quantizer.train(module.training)
            # `unsafe` only skips a trial forward, which an observer would count as a step.
            parametrize.register_parametrization(module, "weight", quantizer, unsafe=True)
    return report
