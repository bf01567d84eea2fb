import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(
    not torch.cuda.is_available() and "FAKEQUANT_HOST_OPS" not in os.environ,
    reason="with no GPU, it needs the library that ./run pytest builds",
)
def test_on_a_device():
    tests = Path(__file__).with_name("on_device.py")
    subprocess.run([sys.executable, "-m", "pytest", "-q", tests], check=True)
