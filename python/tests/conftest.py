import gc

import pytest
import torch


def pytest_collection_finish():
    """The imported modules hold many objects, which each collection would visit again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
