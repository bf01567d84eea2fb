"""One random gradient of the KL divergence for each token, at the output of each block.

The batches go forward through one block after another, and then back. What a block needs later
waits on the disk, in bfloat16.
"""

from __future__ import annotations

from contextlib import ExitStack, closing
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ._block import Block, finite
from ._chain import Chain
from ._moments import Moments
from ._precision import autocast, fast_products
from ._store import Store

_SIGN_OFFSETS = 2**16
_PROBE_ROWS = 32  # so few logits stay in the cache


class Signs:
    """Each row of signs is cut from one long one, since drawing them all would take longer than
    the output layer does."""

    def __init__(self, device: torch.device) -> None:
        self.generator, self.device = torch.Generator().manual_seed(0), device
        self.table = torch.empty(0, 0)

    def draw(self, rows: int, width: int) -> Tensor:
        if self.table.shape[1] != width:
            bits = torch.randint(2, (width + _SIGN_OFFSETS,), generator=self.generator)
            self.table = (2 * bits - 1).to(self.device, torch.int8).unfold(0, width, 1)
        offsets = torch.randint(_SIGN_OFFSETS, (rows,), generator=self.generator)
        return self.table.index_select(0, offsets.to(self.device))


def fisher_probe(logits: Tensor, signs: Signs) -> Tensor:
    """A random gradient of rows of logits, whose covariance is the KL divergence's Hessian.

    That of a sampled label has the same covariance, but far heavier tails.
    """
    shares = logits.detach().softmax(-1, dtype=torch.float32)
    noise = shares.sqrt().mul_(signs.draw(*shares.shape))
    return noise.addcmul_(shares, noise.sum(-1, keepdim=True), value=-1)


class Head(NamedTuple):
    """What the pass has seen of the output layer."""

    inputs: Moments | None
    squares: float  # the sum of those of the logits' gradients


def _through_the_head(chain: Chain, stream: list[Tensor]) -> Head:
    """Replaces the last block's outputs by their gradients, a window at a time."""
    head, signs, squares = chain.ends.get_output_embeddings(), Signs(chain.device), 0.0
    with ExitStack() as hooks, torch.enable_grad():
        inputs = None if head is None else Moments(head.weight.shape[1], chain.device)
        if inputs is not None:
            hook = head.register_forward_pre_hook(lambda _, x: inputs.add(x[0].detach()))
            hooks.enter_context(hook)
        for batch, tokens in enumerate(chain.batches):
            gradients = []
            for window, hidden in zip(tokens.split(1), stream[batch].split(1)):
                hidden = hidden.to(chain.device, copy=True).requires_grad_()
                with autocast(chain.device):
                    logits = chain.logits_from(window, hidden)[0]
                probe = torch.empty_like(logits)
                for own, rows in zip(probe.split(_PROBE_ROWS), logits.split(_PROBE_ROWS)):
                    own.copy_(found := fisher_probe(rows, signs))
                    squares += found.norm() ** 2
                gradients.append(torch.autograd.grad(logits, hidden, probe)[0].bfloat16())
            stream[batch] = finite(torch.cat(gradients)).cpu()
    return Head(inputs, float(squares))


def _back_through(block: Block, inputs: list[Tensor], stream: list[Tensor]) -> None:
    """Replaces the gradients of the block's outputs by those of its inputs."""
    for batch, (hidden, gradient) in enumerate(zip(inputs, stream)):
        with torch.enable_grad():
            hidden = hidden.to(block.device, torch.float32).requires_grad_()
            output = block(batch, hidden)
        (found,) = torch.autograd.grad(output, hidden, gradient.to(output))
        stream[batch] = finite(found).bfloat16().cpu()


def save_gradients(chain: Chain, store: Store) -> Head:
    """The list `gradient-N` gets those of the input of block N, which the one before it wrote."""
    places = range(len(chain.blocks))
    stream = chain.first_inputs()
    with fast_products():
        for place in tqdm(places, desc="Forward", unit="block"):
            store.save_list(f"input-{place}", (hidden.bfloat16() for hidden in stream))
            with closing(Block(chain, place)) as block:
                block.unfuse()
                block.advance(stream)
        head = _through_the_head(chain, stream)
        store.save_list(f"gradient-{len(places)}", stream)
        for place in tqdm(places[::-1], desc="Backward", unit="block"):
            with closing(Block(chain, place)) as block:
                block.unfuse()
                _back_through(block, store.load_list(f"input-{place}"), stream)
            store.drop(f"input-{place}")
            store.save_list(f"gradient-{place}", stream)
    return head
