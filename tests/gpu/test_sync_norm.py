"""Batch norm over several ranks, against PyTorch's batch norm on the whole batch."""

import numpy as np
import pytest
import torch
from torch import nn

from local_ranks import on_ranks
from norm_cases import SHARES, normalise, normalise_on_a_rank


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_uneven_and_empty_ranks_give_the_outputs_and_gradients_of_one_batch(device):
    expected = normalise(nn.Sequential(nn.BatchNorm2d(6)), slice(None), "cpu", torch.float64)
    results = on_ranks(len(SHARES), normalise_on_a_rank, device=device)
    for dtype, tolerance in {torch.float32: 1e-4, torch.bfloat16: 1e-2}.items():
        ranks = [result[dtype] for result in results]
        found = {name: np.concatenate([rank[name] for rank in ranks]) for name in ("output", "of_input")}
        found |= {name: sum(rank[name] for rank in ranks) for name in ("of_weight", "of_bias")}
        found |= {name: ranks[-1][name] for name in ("running_mean", "running_var")}
        for name, value in expected.items():
            assert np.linalg.norm(found[name] - value) < tolerance * np.linalg.norm(value), (name, dtype)
