"""Patterns from PyTorch's sparse tensors, and in its state_dicts."""

import pytest
import torch

import oarlock.torch
from oarlock import Pattern


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [None, torch.sparse_csr, torch.sparse_csc])
def test_a_sparse_tensor_gives_its_nonzero_entries(layout):
    places = [[0, 0, 1, 1, 1], [0, 1, 0, 1, 0]]
    mask = torch.sparse_coo_tensor(places, [1.0, 0.0, 2.0, 3.0, -2.0], check_invariants=True)
    if layout is not None:
        mask = mask.coalesce().to_sparse(layout=layout)
    assert Pattern.from_mask(mask) == Pattern.window(2, 0)


def state_of(pattern):
    return oarlock.torch.SparseAttention(pattern).state_dict()


def test_a_state_dict_depends_only_on_the_pairs():
    pattern = Pattern.window(3000, 5)
    listed = Pattern.from_csr(*pattern.to_csr())
    assert torch.equal(state_of(pattern)["_extra_state"], state_of(listed)["_extra_state"])


def test_a_state_dict_holds_the_formula_of_a_pattern_with_many_runs():
    pattern = Pattern.window(2**17, 512, dilation=2) | Pattern.window(2**17, 512, dilation=3)
    state = state_of(pattern)
    assert state["_extra_state"].numel() < 100
    layer = oarlock.torch.SparseAttention(Pattern.causal(1))
    layer.load_state_dict(state)
    assert layer.pattern == pattern
