"""The `state_dict`s that releases saved load whole, and training goes on to the same bits.

`python test_stored.py FILE` writes such a file with the package that is installed.
"""

import sys
from functools import partial
from pathlib import Path

import fakequant_torch as fq
import pytest
import torch

FILES = sorted((Path(__file__).parents[2] / "tests/release/stored").glob("*.pt"))
RULES = {
    "dynamic": ("gguf:q4_0", partial(fq.DynamicQuantizer, ste=fq.Ste.clipped)),
    "fixed": ("nvfp4", fq.FixedQuantizer),
    "observed": ("uint8 channel", "moving_average(0.75)"),
    "lsq": ("uint4 group:16", "lsq"),
    "tqt": ("int8", "tqt"),
    "pact": ("uint4 channel", "pact"),
    "dsq": ("int4 channel", "dsq"),
    "pareto": ("int2 channel", fq.ParetoQuantizer),
    "auto_round": ("uint4 group:16", fq.AutoRoundQuantizer),
    "ada_round": ("int4 channel", fq.AdaRoundQuantizer),
    "rotated": ("int4 channel", lambda *given: fq.RotatedQuantizer(*given, inner=fq.LsqQuantizer)),
}


def prepared():
    """Embeddings, since no product of matrices has the same bits on every machine."""
    model = torch.nn.ModuleDict({name: torch.nn.Embedding(2, 32) for name in RULES})
    fq.prepare(model, RULES)
    return model


def train(model, steps=2):
    outputs = []
    for _ in range(steps):
        outputs += [layer(torch.arange(2)) for layer in model.values()]
        (torch.cat(outputs[-len(model) :]) * (torch.arange(32) - 12)).sum().backward()
        for parameter in model.parameters():
            parameter.data -= parameter.grad.sign() / 128
        model.zero_grad()
    return torch.cat(outputs).detach()


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_released_state_loads_and_resumes(path):
    stored, model = torch.load(path), prepared()
    model.load_state_dict(stored["state"])
    assert torch.equal(train(model), stored["later outputs"])


def test_there_is_a_released_state():
    assert FILES


if __name__ == "__main__":
    saved = prepared()
    train(saved)
    state = {name: tensor.clone() for name, tensor in saved.state_dict().items()}
    torch.save({"state": state, "later outputs": train(saved)}, sys.argv[1])
