"""Times GPTQ on one layer beside llmcompressor's, in turn and on the same threads."""

from __future__ import annotations

from statistics import median
from typing import Any

import fakequant_torch as fq
import torch
from compressed_tensors.quantization import QuantizationArgs
from llmcompressor.modifiers.gptq.gptq_quantize import quantize_weight
from processor import processor
from timing import best_call, ratio

SIDE = 2048
REPEATS = 7


def main() -> None:
    torch.manual_seed(0)
    weight, inputs = torch.randn(SIDE, SIDE), torch.randn(2 * SIDE, SIDE)
    moments = fq.InputMoments(SIDE)
    moments.accumulate((inputs + inputs.roll(1, 1)) * torch.randn(SIDE).mul(0.5).exp())
    scheme = fq.parse_scheme("int4 group:32 half_range")
    given = fq.dynamic_qparams(weight, scheme)
    settings = QuantizationArgs(num_bits=4, strategy="group", group_size=32, actorder="weight")
    hessian = (moments.sums / moments.tokens).float()

    def theirs() -> Any:
        tensors = weight.clone(), hessian.clone(), *given
        return quantize_weight(*(tensor[None] for tensor in tensors), None, settings)[0][0]

    def same_work() -> Any:
        return fq.gptq(weight, scheme, moments, given, shrinkage=0, damping=0.01)[0]

    def with_search() -> Any:
        return fq.gptq(weight, scheme, moments)[0]

    equal = (same_work() == theirs()).all(1).sum()
    print(f"{processor()}: {SIDE}x{SIDE}, of which {equal} rows get the same codes from both\n")
    print("| Threads | llmcompressor | Given the same scales | With the search |")
    print("|---|---|---|---|")
    for threads in (1, 2):
        torch.set_num_threads(threads)
        works = theirs, same_work, with_search
        peer, *ours = zip(*([best_call(work) for work in works] for _ in range(REPEATS)))
        cells = (f"{ratio(peer, times).median:.1f} times as fast" for times in ours)
        print(f"| {threads} | {median(peer):.2f} s | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
