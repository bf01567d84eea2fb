"""Giving a model's weights their quantizers, by the names of their layers."""

from __future__ import annotations

from fnmatch import fnmatchcase
from functools import partial
from operator import attrgetter
from os import PathLike
from os.path import exists
from typing import Mapping, Protocol, Tuple, Union

import torch
from torch import Tensor, nn

from ..scheme import Scheme
from ._classes import attach, detach
from ._fallback import block_size, scheme_for_rows
from ._layers import (
    Layer,
    check_merged,
    gathered,
    is_sharded,
    layers_of,
    quantized_layers,
    whole,
    write,
)
from ._quantizers import DynamicQuantizer, Quantizer, as_scheme
from ._report import Report
from ._rules import FileRule, MakeQuantizer, load_rules, maker

Rule = Union[Scheme, str, Tuple[Union[Scheme, str], Union[MakeQuantizer, str]], None]


class Target(Protocol):
    def _check(self, model: nn.Module, layers: list[Layer]) -> None:
        """Raises a ValueError if the model could not be exported with these quantizers."""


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
    if (odd := unknown_layout(tied)) is not None:
        return None, f"its layout in a {type(odd.module).__name__} is unknown"
    wanted, rows = as_scheme(given), tied[0].rows()
    if rows.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"a weight must be float32, bfloat16 or float16, got {rows.dtype}")
    scheme = scheme_for_rows(wanted, rows.shape[-1])
    note = f"{block_size(wanted)} does not divide rows of {rows.shape[-1]}"
    quantizer = None if scheme is None else made(make, scheme, rows).train(tied[0].module.training)
    return quantizer, "" if scheme == wanted else note


def made(make: MakeQuantizer, scheme: Scheme, rows: Tensor) -> Quantizer:
    """On the meta device, one with state gets its shapes now, and its values from `_start`."""
    if not rows.is_meta:
        return make(scheme, rows)
    quantizer = make(scheme, torch.ones((), device="cpu").expand(rows.shape)).to("meta")
    if quantizer.state_dict():
        quantizer._start = partial(make, scheme)
    return quantizer


def unknown_layout(tied: list[Layer]) -> Layer | None:
    return next(
        (each for each in tied if each.layout is None or each.layout != tied[0].layout), None
    )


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
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} is lazy, and has no shape yet; run a forward first")
    for layer in layers:
        if layer.quantizer is not None:
            raise ValueError(f"{layer.name} has a quantizer already")
        if is_sharded(layer.weight):
            raise ValueError(f"{layer.name} is sharded; call prepare before you shard the model")
        if layer.path.endswith("base_layer"):
            raise ValueError(f"{layer.name} has an adapter; call prepare before you add adapters")


def match(
    rules: Mapping[str, object], weights: list[list[Layer]], by_layer: bool
) -> list[str | None]:
    """The first pattern that matches each weight. Every rule must count for one."""

    def names_of(tied: list[Layer]) -> list[str]:
        return [layer.path for layer in tied if by_layer] + [layer.key for layer in tied]

    matches = [
        [pattern for pattern in rules if any(fnmatchcase(name, pattern) for name in names)]
        for names in map(names_of, weights)
    ]
    for pattern, rule in rules.items():
        own = [(tied, found[0]) for tied, found in zip(weights, matches) if pattern in found]
        if not own:
            some = ", ".join(tied[0].name if by_layer else tied[0].key for tied in weights[:3])
            raise ValueError(f"the rule {pattern!r} matches no layer; the first are {some}")
        # A catch-all may find nothing left, and a hidden rule may agree with the one before it.
        if pattern != "*" and all(first != pattern and rules[first] != rule for _, first in own):
            tied, first = own[0]
            raise ValueError(
                f"the rule {pattern!r} never counts, since an earlier one matches all that it "
                f"does, as {first!r} does {tied[0].name}"
            )
        is_float = rule is None or getattr(rule, "method", "") == "float"
        if not is_float and all(unknown_layout(tied) for tied, _ in own):
            odd = unknown_layout(own[0][0]) or own[0][0][0]
            raise ValueError(
                f"the rule {pattern!r} matches only weights whose layout is unknown, such as "
                f"{odd.key} of a {type(odd.module).__name__}"
            )
    return [found[0] if found else None for found in matches]


def prepare(
    model: nn.Module,
    rules: Mapping[str, Rule] | str | PathLike[str],
    target: Target | None = None,
    *,
    default: Scheme | str | None = None,
    recompute: bool = False,
) -> Report:
    """Quantizes, in place, the weight of each layer whose name matches a pattern such as "*_proj".

    A rule is a scheme or its text; or that with a class or a method's name, as in
    ("int4", LsqQuantizer) or ("int4", "lsq"); or None, for float. The first that matches counts.
    Layers that share a weight share its quantizer. A target checks that it could export the result.
    If anything is refused, the model is left as it was.

    A pattern may match the name of the weight instead, as "*_proj.weight" does. `rules` may be the
    path of a JSON file, whose patterns match only those names.
    `default` is the scheme of a weight that gets none from a rule. With `recompute`, the backward
    quantizes each weight again, so that no quantized weight is kept for it.
    """
    check_arguments(rules, target)
    given = load_rules(rules) if isinstance(rules, (str, PathLike)) else rules
    layers = list(layers_of(model))
    check_model(model, layers)
    by_weight: dict[int, list[Layer]] = {}
    for layer in layers:
        by_weight.setdefault(id(layer.weight), []).append(layer)
    weights = list(by_weight.values())

    report, planned = Report(), []
    for tied, pattern in zip(weights, match(given, weights, by_layer=given is rules)):
        try:
            rule = default if pattern is None else given[pattern]
            quantizer, note = choose(
                tied, pattern, rule.resolve(default) if isinstance(rule, FileRule) else rule
            )
            chosen = [layer._replace(quantizer=quantizer) for layer in tied]
            report.add(chosen, note)
        except (ValueError, RuntimeError) as error:
            source = "the default" if pattern is None else f"the rule {pattern!r}"
            raise ValueError(f"{tied[0].name}, by {source}: {error}") from None
        planned += chosen
    if target is not None:
        target._check(model, planned)
    attach(model, [layer for layer in planned if layer.quantizer is not None], recompute)
    return report


def unprepare(model: nn.Module, *, quantized: bool = False) -> None:
    """Takes the quantizers off, in place. Each weight keeps its float values, or with `quantized`
    gets those that the forward used in evaluation."""
    if quantized:
        check_merged(quantized_layers(model))
        for layer in {id(layer.weight): layer for layer in quantized_layers(model)}.values():
            layer.assign(gathered(layer).evaluated())
    detach(model)


def start_quantizers(model: nn.Module) -> None:
    """Gives the quantizers of a model that was prepared on the meta device their first values, from
    the weights that it now has. Every rank of a sharded model must call it."""
    for layer in quantized_layers(model):
        if (start := layer.quantizer.__dict__.get("_start")) is None:
            continue
        new = start(layer.rows(whole(layer.weight)))
        for part, source in zip(layer.quantizer.modules(), new.modules()):
            part.scheme = source.scheme
            part._buffers.update(
                source._buffers
            )  # which of them there are may depend on the weight
        for name, values in new.named_parameters():
            write(attrgetter(name)(layer.quantizer), values.detach())
        del layer.quantizer._start
