"""PyTorch's own tensors, which need a real GPU."""

from pathlib import Path

import pytest

import needs
import oarlock as ol

needs.packages("torch")
import torch

from attending import X, attend
from torch_calls import CALLS, result_and_gradient


@pytest.fixture(autouse=True)
def _need_a_gpu():
    if not torch.cuda.is_available():
        needs.missing("this PyTorch sees no GPU")


@pytest.mark.parametrize("name", CALLS)
def test_pytorch_on_a_stream_of_its_own(name):
    with torch.cuda.stream(torch.cuda.Stream()):
        got = result_and_gradient(name, "cuda")
    torch.testing.assert_close(got, result_and_gradient(name, "cpu"), rtol=1e-4, atol=1e-4)


def test_pytorch_autocasts_and_captures_graphs():
    x = torch.from_numpy(X).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        assert attend(x).dtype == torch.bfloat16
    expected, graph = attend(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(x)
    graph.replay()
    assert torch.equal(out, expected)


def test_a_users_own_kernel(device, monkeypatch):
    needs.gpu_toolkit(device)
    monkeypatch.setenv("OARLOCK_GPU", device)
    sources = sorted((Path(__file__).parents[3] / "examples/custom_op").glob("leaky_relu.c*"))
    x = torch.tensor([-2.0, 3.0], device="cuda", requires_grad=True)
    y = ol.extension.load("mine", sources).leaky_relu(x, 0.5)
    assert (y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist()) == ([-1, 3], [0.5, 1])
