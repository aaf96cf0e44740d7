"""The libraries' own GPU arrays, which need a real GPU."""

from pathlib import Path

import numpy as np
import pytest

import needs
import oarlock as ol

needs.packages("torch")
import torch

from torch_calls import CALLS, PATTERN, result_and_gradient

X = np.random.default_rng(0).random((70, 16), np.float32)


@pytest.fixture(autouse=True)
def _need_a_gpu(device):
    if not torch.cuda.is_available():
        needs.missing("this PyTorch sees no GPU")


def attend(x):
    return ol.sparse_attention(x, x, x, PATTERN)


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


def test_jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() == "cpu":
        pytest.skip("this JAX is for CPUs")
    x = jax.numpy.asarray(X)
    for function in (attend, jax.jit(attend)):
        np.testing.assert_allclose(function(x), attend(X), atol=1e-5)


def test_cupy():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        np.testing.assert_allclose(attend(cupy.asarray(X)).get(), attend(X), atol=1e-5)


def test_paddle():
    paddle = pytest.importorskip("paddle")
    if not paddle.is_compiled_with_cuda():
        pytest.skip("this Paddle is for CPUs")
    np.testing.assert_allclose(attend(paddle.to_tensor(X, place="gpu")), attend(X), atol=1e-5)
