"""Giving a model's weights and activations their quantizers, by the names of their layers."""

from __future__ import annotations

from operator import attrgetter
from os import PathLike
from os.path import isfile
from typing import Any, Mapping, Protocol

from torch import distributed, nn

from ..scheme import Scheme
from ._classes import attach, detach
from ._layers import (
    Layer,
    by_weight,
    check_merged,
    gathered,
    is_sharded,
    layers_of,
    quantized_layers,
    whole,
    write,
)
from ._matching import match_activations, match_weights
from ._plan import Choice, Plan, Rule, for_activation, naming, split_rule
from ._report import Report
from ._rules import FileRule, load_rules
from ._saved import load_saved_scales
from ._sites import possible_sites, sites_of


class Target(Protocol):
    def _rules(self, name: str, model: nn.Module) -> Mapping[str, Rule]:
        """The rules that a short name stands for."""

    def _amend(self, plan: Plan) -> None:
        """Fits the plan to the runtime. It raises a ValueError if it could not be exported."""


def given_rules(model: nn.Module, rules: Any, target: Target | None) -> Mapping[str, Any]:
    if target is not None and (isinstance(target, type) or not hasattr(target, "_amend")):
        raise ValueError(
            "the target must be an object such as fakequant_torch.deploy.gguf.Gguf(), "
            f"got {target!r}"
        )
    if isinstance(rules, Mapping):
        return rules
    is_text = isinstance(rules, str)
    if isinstance(rules, PathLike) or (is_text and (rules.endswith(".json") or isfile(rules))):
        return load_rules(rules)
    if is_text and target is not None:
        return target._rules(rules.lower(), model)
    raise ValueError(
        'the rules must be a dict such as {"*": "int4"}, or a JSON file that exists, or with a '
        f"target one of its short names, got {rules!r}"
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
    for site in sites_of(model):
        raise ValueError(f"{site.name} has a quantizer already")


def group_name(group: Any) -> str:
    """A name can be copied and pickled, as a group cannot."""
    if group is None and distributed.is_available() and distributed.is_initialized():
        group = distributed.group.WORLD
    return "" if group is None or group.size() == 1 else group.group_name


def prepare(
    model: nn.Module,
    rules: Mapping[str, Rule] | str | PathLike[str],
    target: Target | None = None,
    *,
    default: Scheme | str | None = None,
    recompute: bool = False,
    process_group: Any = None,
) -> Report:
    """Quantizes, in place, the weight of each layer whose name matches a pattern such as "*_proj",
    and each activation that matches one such as "*_proj.input".

    A rule is a scheme or its text; or that with a class or a method's name, as in
    ("int4", LsqQuantizer) or ("int4", "lsq"); or None, for float. The first that matches counts.
    Layers that share a weight share its quantizer. A target checks that it could export the result.
    If anything is refused, the model is left as it was.

    `rules` may be one of the target's short names, or the path of a JSON file. A pattern may match
    the name of the weight, as "*_proj.weight" does, and in a file it must.
    `default` is the scheme of a weight that gets none from a rule. With `recompute`, the backward
    quantizes each weight again, so that no quantized weight is kept for it. The ranks of the
    `process_group`, by default all, share the ranges of activations.
    """
    layers = list(layers_of(model))
    check_model(model, layers)
    given = given_rules(model, rules, target)
    weights = list(by_weight(layers).values())

    def rule_of(pattern: str | None, usual: Scheme | str | None) -> Any:
        rule = usual if pattern is None else given[pattern]
        return split_rule(rule.resolve(usual) if isinstance(rule, FileRule) else rule)

    plan = Plan(model, [], [])
    by_layer = not any(isinstance(rule, FileRule) for rule in given.values())
    for tied, pattern in zip(weights, match_weights(given, weights, by_layer)):
        with naming(tied[0].name, pattern):
            plan.choices.append(Choice(tied, pattern, rule_of(pattern, default)))
        plan.choices[-1].choose()
    for site, pattern in match_activations(given, *possible_sites(model)):
        with naming(site.name, pattern):
            if rule := rule_of(pattern, None):
                ranks = group_name(process_group)
                plan.sites.append(for_activation(site, rule[0], rule[1], ranks))
    with plan.undo:
        if target is not None:
            target._amend(plan)
        report = Report.of(plan)
        plan.undo.pop_all()
    attach(model, [each for each in plan.layers if each.quantizer], plan.sites, recompute)
    report.has_saved_scales = load_saved_scales(model)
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
    for layer in quantized_layers(model):
        if join := layer.quantizer.__dict__.pop("_join", None):  # of those that share a scale
            join()
