"""An accelerator that is only pretended, for testing what would run on a GPU.

Its tensors lie in host memory. As on a GPU, an op refuses a mix of them and CPU tensors, and
`waits` gets each op for which the host would wait. The package's own ops run the binding and the
kernels for CUDA, on the host queue of $FAKEQUANT_HOST_OPS, which `./run pytest` builds.
"""

import os

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend(rename="pretend")
torch.ops.load_library(os.environ["FAKEQUANT_HOST_OPS"])
device = torch.device("pretend", 0)
waits = []

aten, CPU = torch.ops.aten, torch.device("cpu")
CROSSING = (aten.copy_, aten._to_copy, aten.index, aten.index_put_)
WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Pretend(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        layout = host.shape, host.stride(), host.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=device)
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"Pretend({self.host})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, arguments=(), keywords=None):
        if op.namespace == "fakequant":
            if op.has_kernel_for_dispatch_key(
                "CompositeExplicitAutograd"
            ):  # it is written in Python
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments)
            op = getattr(torch.ops.fakequant_host, op._opname).default
        return run(op, *arguments, **(keywords or {}))


def run(op, *arguments, **keywords):
    if op is aten._copy_from.default:
        op, arguments = aten.copy_.default, (arguments[1], arguments[0])
    given = {}

    def lower(value):
        if isinstance(value, Pretend):
            given[id(value.host)] = value
            return value.host
        if isinstance(value, torch.Tensor):
            is_number = value.dim() == 0 and op.namespace == "aten"
            if not is_number and op.overloadpacket not in CROSSING:
                raise RuntimeError(f"{op} got tensors on {device} and on the CPU")
            given[id(value)] = value
        return CPU if isinstance(value, torch.device) else value

    def lift(value):
        if not isinstance(value, torch.Tensor):
            return value
        return given[id(value)] if id(value) in given else Pretend(value)

    result = op(*tree_map(lower, arguments), **tree_map(lower, keywords))
    leaves = keywords.get("device") == CPU or (op is aten.copy_.default and arguments[0].is_cpu)
    gathers = op.overloadpacket is aten.index and all(
        index is None or index.dtype != torch.bool for index in arguments[1]
    )
    if leaves or (WAITING & set(op.tags) and not gathers):
        waits.append(op)
    return result if leaves else tree_map(lift, result)


library = torch.library.Library("aten", "IMPL")
for factory in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten._copy_from.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
):
    library.impl(factory, lambda *a, op=factory, **k: run(op, *a, **k), "PrivateUse1")
