import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import needs
import oarlock as ol

needs.packages("torch")
import torch

from oarlock._libraries import torch_private
from torch_calls import CALLS, PATTERN, result_and_gradient

STREAM = 0x5700


@pytest.fixture
def pose(monkeypatch, as_cuda):
    def start():
        export = torch_private.to_capsule
        monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
        monkeypatch.setattr(torch_private, "to_capsule", lambda x: as_cuda(export(x)))
        stream = SimpleNamespace(cuda_stream=STREAM)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)

    return start


@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients_are_the_cpus(pose, emulator, name):
    expected = result_and_gradient(name, "cpu")
    pose()
    emulator.stream = None
    torch.testing.assert_close(result_and_gradient(name, "cpu"), expected, rtol=1e-4, atol=1e-4)
    assert emulator.stream == (None if name == "inverse of nothing" else STREAM)


def test_memory_is_pytorchs_and_nothing_waits(pose, emulator):
    pose()
    x = torch.rand(70, 8, requires_grad=True)

    def step():
        out = ol.sparse_attention(x, x, ol.linear(x, x[:8]), PATTERN)
        out.sum().backward()
        return out

    step()
    before = emulator.allocations, emulator.synchronizations
    assert step().untyped_storage().resizable()
    assert (emulator.allocations, emulator.synchronizations) == before


def test_a_lack_of_memory_has_pytorchs_message(pose):
    pose()
    x = torch.ones(1)
    with pytest.raises(
        MemoryError, match=r"add: .*cannot allocate .* of float32 on cuda:0: .*alloc"
    ):
        ol.add(x.expand(1 << 22, 1), x.expand(1 << 22))


@pytest.mark.parametrize("allocations", [0, 1])
def test_a_lack_of_memory_is_pytorchs_error_and_frees_what_was_lent(pose, monkeypatch, allocations):
    pose()
    x, lent, allocate = torch.ones(70, 8), [], torch.empty

    def empty(*arguments, **options):
        if len(lent) == allocations:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        lent.append(weakref.ref(tensor := allocate(*arguments, **options)))
        return tensor

    monkeypatch.setattr(torch, "empty", empty)
    with pytest.raises(
        torch.OutOfMemoryError, match=r"sparse_attention: .*CUDA out of memory"
    ) as caught:
        ol.sparse_attention(x, x, x, PATTERN)
    assert isinstance(caught.value, MemoryError)
    assert [tensor() for tensor in lent] == [None] * allocations


def test_indices_are_checked(pose):
    pose()
    broken = torch.sparse_csr_tensor([0, 1], [9], [1.0], (1, 2), check_invariants=False)
    with pytest.raises(ValueError, match=r"multiply: a's columns\[0\] is 9"):
        ol.multiply(broken, 2)
    folded = torch.sparse_coo_tensor([[1, 0], [1, 5]], [1.0, 2.0], (4, 4), check_invariants=False)
    with pytest.raises(ValueError, match="is 5"):
        ol.multiply(folded, 2)


def test_nothing_moves_silently(pose):
    pose()
    with pytest.raises(ol.DeviceError, match="b is numpy's ndarray on cpu, but must be a number"):
        ol.multiply(torch.eye(2).to_sparse_csr(), np.ones(2))


def test_the_race_runs():
    script = Path(__file__).parents[3] / "bench/gpu_race.py"
    done = subprocess.run([sys.executable, script, "--trial"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "WRONG" not in done.stdout
    assert all(word in done.stdout for word in ("window", "graph", "n = 4", "csr + csr", "int8"))
