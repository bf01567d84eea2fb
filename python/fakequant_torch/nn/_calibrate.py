"""Calibrating the static quantizers of activations, and the switches of all quantizers."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from inspect import Parameter, signature
from typing import Any, Iterable, Iterator, Mapping

import torch
from torch import Tensor, distributed, nn
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ..functional import with_tensor_scale
from ._layers import device_of, evaluating, is_sharded, set_quantizer, unwrapped
from ._methods import observe, observed
from ._observing import FakeQuantize
from ._quantizers import Quantizer, TensorScaled, power_of_two_above
from ._scope import cache_weights
from ._sites import Recipe, Shared, Site, Unstarted, leader_of, sites_of


def _from_all_ranks(value: Any, group: str) -> list[Any]:
    if not group:
        return [value]
    ranks = distributed.distributed_c10d._resolve_process_group(group)
    values = [None] * ranks.size()
    distributed.all_gather_object(values, value, ranks)
    return values


class _Collector(nn.Module):
    """It watches a site, and passes its tensors on in float. If the first of those has been seen
    under the same recipe, the collector that saw it is its `leader`, and watches for both."""

    def __init__(self, recipe: Recipe, readers: WeakIdKeyDictionary) -> None:
        super().__init__()
        self.recipe, self.readers = recipe, readers
        self.observer = getattr(recipe.make, "observer", None)
        self.leaders: list[_Collector] = []  # one at most, in a list so that it is no child
        self.found: Any = None

    def forward(self, x: Tensor) -> Tensor:
        earlier = self.readers.setdefault(x, [])
        same = [each for at, each in earlier if at == x._version and each.recipe == self.recipe]
        if not self.leaders:
            self.leaders, self.sample = same[:1] or [self], x.new_ones(()).expand(x.shape)
        if (leader := self.leaders[0]) not in same and x.numel():
            earlier.append((x._version, leader))
            leader.see(x)
        return x

    def see(self, x: Tensor) -> None:
        scheme = self.recipe.scheme
        if self.recipe.make is TensorScaled:
            self.found = max(self.found or 0, with_tensor_scale(scheme, x).tensor_scale or 0)
        elif self.observer is not None:
            self.found = observe(x, self.found, self.observer, scheme)
        else:
            self.found = self.found or self.recipe.made(x)
            if isinstance(self.found, FakeQuantize):
                self.found._qparams(x, training=True)

    def result(self) -> Quantizer:
        recipe, x = self.recipe, self.sample
        if recipe.make is TensorScaled:
            scale = power_of_two_above(max(_from_all_ranks(self.found, recipe.group)))
            quantizer = recipe.made(x)
            quantizer.scheme = replace(recipe.scheme, tensor_scale=scale)
            return quantizer
        if self.observer is not None:
            buffers = torch.cat(_from_all_ranks(self.found.cpu(), recipe.group))
            return recipe.made(x, observed(buffers, self.observer, recipe.scheme, x))
        if recipe.group and not isinstance(self.found, FakeQuantize):
            state = tree_map_only(Tensor, Tensor.cpu, self.found.state_dict())
            self.found.load_state_dict(_from_all_ranks(state, recipe.group)[0])
        return self.found


def _run(model: nn.Module, batch: Any) -> None:
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    batch = tree_map_only(Tensor, lambda x: x.to(device_of(model)), batch)
    if isinstance(batch, dict):
        model(**batch)
    elif isinstance(batch, (tuple, list)):  # it may end with labels
        own = signature(model.forward).parameters.values()
        needed = [p for p in own if p.default is p.empty and p.kind < Parameter.VAR_POSITIONAL]
        model(*batch[: max(len(needed), 1)])
    elif isinstance(batch, Tensor):
        model(batch)
    else:
        raise TypeError(
            f"a batch must be a tensor, a tuple or a dict, got a {type(batch).__name__}"
        )


def _needs_calibrating(site: Site) -> bool:
    leader = leader_of(site.quantizer)
    has_learned = next(leader.parameters(), None) is not None
    return hasattr(leader, "_recipe") and not has_learned and not leader.frozen


def calibrate(model: nn.Module, batches: Iterable[Any]) -> None:
    """Runs the model in evaluation, and starts each static quantizer of an activation afresh from
    what it sees. A batch is a tensor, a tuple of inputs, or a dict of them. One that is frozen or
    has begun to learn is left as it is. After any error, the model is as it was."""
    if isinstance(batches, (Tensor, Mapping)):
        raise ValueError("calibrate takes a list of batches; put a single batch in a list")
    given, model = model, unwrapped(model)
    sites = list(sites_of(model))
    if not sites:
        raise ValueError('no activation is quantized; prepare needs a rule such as "*_proj.input"')
    readers = WeakIdKeyDictionary()
    collectors = {
        place: _Collector(site.quantizer._recipe, readers)
        for place, site in enumerate(sites)
        if _needs_calibrating(site)
    }
    is_parallel = isinstance(given, nn.parallel.DistributedDataParallel)
    if any(each.recipe.learns for each in collectors.values()) and (
        is_parallel or any(map(is_sharded, model.parameters()))
    ):
        raise ValueError("learned activations need calibrate before DDP or FSDP takes the model")
    with ExitStack() as undo, evaluating(model), torch.inference_mode(False), torch.no_grad():
        for place, collector in collectors.items():
            undo.callback(set_quantizer, sites[place], sites[place].quantizer)
            set_quantizer(sites[place], collector)
        with cache_weights():
            for batch in batches if collectors else ():
                _run(model, batch)
        for place, collector in collectors.items():
            if not collector.leaders or collector.leaders[0].found is None:
                raise ValueError(
                    f"{sites[place].name} got no tensor from these batches; give more, or give it "
                    "a rule of None"
                )
        places = {collector: place for place, collector in collectors.items()}
        results = {each: each.result() for each in places if each.leaders[0] is each}
    for place, collector in collectors.items():
        leader = collector.leaders[0]
        new = results.get(collector) or Shared(results[leader], place - places[leader])
        new._take_switches(sites[place].quantizer)
        set_quantizer(sites[place], new)


def _quantizers(model: nn.Module) -> Iterator[Quantizer]:
    return (module for module in model.modules() if isinstance(module, Quantizer))


def _checked(on: bool) -> bool:
    if on not in (True, False):
        raise TypeError(f"a switch must be True or False, got {on!r}")
    return on


def set_quantizing(model: nn.Module, on: bool) -> None:
    """While it is off, each quantizer in the module passes its tensor on, and still observes."""
    for quantizer in _quantizers(model):
        quantizer._set_quantizing(_checked(on))


def set_observing(model: nn.Module, on: bool) -> None:
    """While it is off, training moves no observed range in the module."""
    for quantizer in _quantizers(model):
        quantizer.observing = _checked(on)


def freeze(model: nn.Module) -> None:
    """The quantizers in the module observe nothing, and their parameters get no gradient."""
    for quantizer in _quantizers(model):
        if isinstance(quantizer, Unstarted):
            raise ValueError("an activation has no range to keep yet; call calibrate first")
    for quantizer in _quantizers(model):
        quantizer.requires_grad_(False).frozen = True
        quantizer.zero_grad()


def unfreeze(model: nn.Module) -> None:
    """Undoes `freeze`."""
    for quantizer in _quantizers(model):
        quantizer.requires_grad_(True).frozen = False
