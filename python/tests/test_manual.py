import os
import re
from pathlib import Path

import pytest
import tiny_llama
import torch

# tests/release/run sets this to the released manual.
MANUAL = Path(os.environ.get("FAKEQUANT_MANUAL", Path(__file__).parents[2]))


def run_page(name, **names):
    page = (MANUAL / name).read_text(encoding="utf-8")
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny"), names)
    return names


def test_the_code_in_the_manual_runs():
    names = run_page("docs/pytorch.md")
    assert names["weight"].grad.any()
    assert any(isinstance(each, torch.nn.Parameter) and each.grad.any() for each in names.values())
    assert names["layer"].weight.grad.any()


def test_the_language_model_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("README.md", model=tiny_llama.load(tiny_llama.save("tiny")), train=tiny_llama.train)
    assert tiny_llama.types_in("model.gguf") == {"F32", "Q8_0", "Q4_0"}
    run_page("docs/language-models.md", batches=torch.randint(600, (1, 1, 8)))
    assert tiny_llama.types_in("model.gguf") == {"F32", "Q8_0", "Q4_K", "Q5_0"}
    assert tiny_llama.types_in("calibrated.gguf") == {"F32", "Q8_0", "IQ4_NL"}


@pytest.mark.skipif(not (MANUAL / "docs/training-tools.md").exists(), reason="it has no such page")
def test_the_examples_of_the_training_tools_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_llama.save("tiny", hidden_size=64, intermediate_size=96)
    rows = torch.randint(600, (8, 8))
    run_page("docs/training-tools.md", dataset=[{"input_ids": row, "labels": row} for row in rows])
    for name in ("trained.gguf", "merged.gguf"):
        assert tiny_llama.types_in(name) == {"F32", "Q8_0", "Q4_0"}


@pytest.mark.skipif(not (MANUAL / "docs/exports.md").exists(), reason="it has no such page")
def test_the_examples_of_the_exports_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_llama.save("tiny", hidden_size=64, intermediate_size=96)
    run_page("docs/exports.md", batches=[torch.randint(600, (1, 8))])
    assert Path("fp8/model.safetensors").exists() and Path("model.onnx").exists()
