"""What one run of a model shows of how its modules are joined: which batch norms can be folded, and
where ONNX Runtime's integer kernels want activations quantized."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from typing import Any, Callable, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.utils._pytree import tree_leaves

from ...nn._layers import layers_of
from ...nn._plan import Plan, Rule
from ...nn._sites import possible_sites

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
_CLAMPS = nn.ReLU, nn.ReLU6  # a range that starts at zero does their work
_KEEPING_LEVELS = nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.Flatten
# Without VNNI, x86 adds two products of bytes in 16 bits, which wider weights would overflow.
_WEIGHTS = "int[-64,64] channel"
_ACTIVATIONS = "uint8", "mse"

Run = Callable[[], Any]


class _Call(NamedTuple):
    module: nn.Module
    input: tuple[int, int]  # a tensor's id, and how often it had been written to
    output: tuple[int, int]


def _calls(model: nn.Module, run: Run) -> list[_Call]:
    """Those of the modules that have no children."""
    calls: list[_Call] = []
    kept, inputs = [], {}

    def state(values: Any) -> tuple[int, int]:
        kept.append(x := next(iter(tree_leaves(values)), None))  # so that no id is used again
        return id(x), x._version if isinstance(x, Tensor) else 0

    with ExitStack() as hooks:
        for leaf in (each for each in model.modules() if not each._modules):
            hooks.enter_context(
                leaf.register_forward_pre_hook(lambda own, x: inputs.update({own: state(x)}))
            )
            hooks.enter_context(
                leaf.register_forward_hook(
                    lambda own, _, y: calls.append(_Call(own, inputs[own], state(y)))
                )
            )
        run()
    return calls


def _foldable(model: nn.Module, calls: list[_Call]) -> dict[nn.Module, nn.Module]:
    """For each batch norm, the layer whose output only it reads, as far as modules show."""
    makers = {call.output: call.module for call in calls if call.output != call.input}
    uses = Counter([call.module for call in calls] + [call.input for call in calls])
    uses.update(id(layer.weight) for layer in layers_of(model))
    pairs = {}
    for norm, x, _ in calls:
        layer = makers.get(x)
        if type(norm) in _NORMS and type(layer) in (*_CONVOLUTIONS, nn.Linear) and layer:
            is_alone = uses[norm] == uses[layer] == uses[x] == uses[id(layer.weight)] == 1
            if is_alone and norm.running_var is not None and len(layer.weight) == norm.num_features:
                pairs[norm] = layer
    return pairs


def _fold(norm: nn.Module, layer: nn.Module, undo: ExitStack) -> None:
    undo.callback(setattr, layer.weight, "data", layer.weight.data)
    undo.callback(setattr, layer, "bias", layer.bias)
    undo.callback(setattr, norm, "__class__", type(norm))
    undo.callback(vars(norm).update, _parameters=norm._parameters, _buffers=norm._buffers)
    statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    layer.weight.data, bias = fuse_conv_bn_weights(layer.weight, layer.bias, *statistics)
    # It is a parameter that the model had, if there is one, in case an optimizer holds that.
    layer.bias = next((each for each in (layer.bias, norm.bias) if each is not None), bias)
    undo.callback(setattr, layer.bias, "data", layer.bias.data)
    layer.bias.data = bias.data
    vars(norm).update(_parameters={}, _buffers={})
    norm.__class__ = nn.Identity


def fold_norms(plan: Plan, run: Run) -> None:
    """Folds each batch norm into the quantized layer before it, if the outputs stay the same."""
    choices = {choice.tied[0].module: choice for choice in plan.choices if choice.quantizer}
    if not any(type(each) in _NORMS for each in plan.model.modules()):
        return
    pairs = _foldable(plan.model, _calls(plan.model, run))
    wanted = [each for each in tree_leaves(run()) if isinstance(each, Tensor)]

    def try_folding(norms: list[nn.Module]) -> bool:
        with ExitStack() as undo:
            for norm in norms:
                _fold(norm, pairs[norm], undo)
            got = (each for each in tree_leaves(run()) if isinstance(each, Tensor))
            if any((a - b).abs().max() > 1e-3 * b.abs().max() for a, b in zip(got, wanted)):
                return False
            plan.undo.enter_context(undo.pop_all())
        for norm in norms:
            choices[pairs[norm]].choose()
            choices[pairs[norm]].note = "with its batch norm"
        return True

    if not try_folding(norms := [norm for norm, layer in pairs.items() if layer in choices]):
        for norm in norms:
            try_folding([norm])


def integer_rules(model: nn.Module, run: Run) -> dict[str, Rule]:
    """Each product reads codes. A convolution also writes them, after any ReLU that follows it."""
    calls, names = _calls(model, run), {module: name for name, module in model.named_modules()}
    layers = [layer for layer in layers_of(model) if layer.layout is not None]
    multiplied = {id(each.weight) for each in layers if not isinstance(each.module, nn.Embedding)}
    rules: dict[str, Rule] = {
        each.key: _WEIGHTS if id(each.weight) in multiplied else "int8 channel" for each in layers
    }
    products = {site.module for site in possible_sites(model)[0] if site.attribute == "input"}
    has_convolutions = any(isinstance(each, _CONVOLUTIONS) for each in products)
    norms = _foldable(model, calls)
    folded = {call.input: call.output for call in calls if call.module in norms}
    clamped = {call.input for call in calls if isinstance(call.module, _CLAMPS)}
    codes = set()
    for module, x, y in calls:
        if module in products and x not in codes:
            rules[f"{names[module]}.input"] = _ACTIVATIONS
        if isinstance(module, _CONVOLUTIONS) and folded.get(y, y) not in clamped:
            rules[f"{names[module]}.output"] = _ACTIVATIONS
            codes.add(folded.get(y, y))
        elif isinstance(module, _CLAMPS) and has_convolutions:
            rules[f"{names[module]}.output"] = _ACTIVATIONS
            codes.add(y)
        elif isinstance(module, _KEEPING_LEVELS) and x in codes:
            codes.add(y)
    return rules
