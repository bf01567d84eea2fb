import re
from pathlib import Path


def test_the_code_in_the_manual_runs():
    page = (Path(__file__).parents[3] / "docs/pytorch.md").read_text(encoding="utf-8")
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["weight"].grad.any() and names["step"].grad.any()
    assert names["layer"].parametrizations.weight.original.grad.any()
