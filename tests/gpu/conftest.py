from contextlib import nullcontext

import pytest
import torch

from pretend_gpu import pretend_gpu


@pytest.fixture
def any_gpu():
    """This machine's GPU, or a pretend one if it has none."""
    with nullcontext() if torch.cuda.is_available() else pretend_gpu():
        yield
