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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize(("size", "softcap"), [(64, None), (128, None), (256, None), (128, 5)])
def test_attention_that_fills_the_chip_is_right_and_repeats_its_bits(dtype, rounds, size, softcap):
    torch.manual_seed(0)
    pattern = ol.Pattern.window(2100, 700) | ol.Pattern.global_tokens(2100, [3])
    *inputs, grad = (
        torch.randn(4, h, 2100, size, device="cuda", dtype=dtype) for h in (8, 2, 2, 8)
    )
    mask = torch.from_numpy(pattern.to_mask()).cuda()

    def ours(q, k, v):
        compute = str(dtype).removeprefix("torch.") if rounds else None
        return ol.sparse_attention(q, k, v, pattern, softcap=softcap, compute=compute)

    def dense(q, k, v):
        scores = q @ k.repeat_interleave(4, 1).mT / size**0.5
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        return scores.masked_fill(~mask, -torch.inf).softmax(3) @ v.repeat_interleave(4, 1)

    def both_ways(attend, dtype):
        variables = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        out = attend(*variables)
        return out, *torch.autograd.grad(out, variables, grad.to(dtype))

    results = both_ways(ours, dtype)
    peers = zip(both_ways(dense, torch.float32), both_ways(dense, dtype), strict=True)
    for got, (truth, peer) in zip(results, peers, strict=True):
        assert (got - truth).abs().max() <= 2 * (peer - truth).abs().max()
    for _ in range(20):
        assert all(map(torch.equal, both_ways(ours, dtype), results))


def test_a_new_pattern_does_not_wait_for_the_stream():
    x = torch.from_numpy(X).cuda()
    expected = attend(x)
    torch.cuda._sleep(2 * 10**9)
    out = ol.sparse_attention(x, x, x, ol.Pattern.window(70, 9))
    assert not torch.cuda.current_stream().query()
    # These would take the dropped plan's memory, if it were free.
    for width in range(5):
        ol.sparse_attention(x, x, x, ol.Pattern.window(70, width))
    assert torch.equal(out, expected)


def test_a_graph_keeps_the_plans_that_were_made_and_dropped_within_it():
    x = torch.from_numpy(X).cuda()

    def step(width):
        weight = ol.pack_weight(X[width : width + 16], "int8")
        return ol.linear(ol.sparse_attention(x, x, x, ol.Pattern.window(70, width)), weight)

    expected, graph = step(9), torch.cuda.CUDAGraph()
    dropped = ol.to_device(X, "cuda")
    with torch.cuda.graph(graph):
        out = step(9)
        del dropped
    for width in range(5):
        step(width)
        torch.cuda.synchronize()
    graph.replay()
    assert torch.equal(out, expected)


def test_a_free_leaves_a_capture_on_a_blocking_stream_alone():
    needs.packages("cupy")
    import cupy

    dropped, x = ol.to_device(X, "cuda"), cupy.ones(4)
    x += 1
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        x += 1
        del dropped
        stream.end_capture().launch()
        assert x.tolist() == [3] * 4


def test_a_step_of_decoding_is_captured_and_follows_its_tensors():
    torch.manual_seed(0)
    q, k = (torch.randn(2, h, n, 64, device="cuda").bfloat16() for h, n in ((8, 1), (2, 5000)))
    ranges = torch.tensor([[[0, 100]], [[7, 300]]], device="cuda")

    def step():
        options = {"key_range": ranges, "block_size": 16}
        chosen = ol.selected_attention(q, k, k, ol.top_keys(q, k, 40, **options), **options)
        return chosen + ol.sparse_attention(q, k, k, key_range=ranges)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    for _ in range(3):
        q.normal_()
        ranges[..., 1] += 1500
        graph.replay()
        assert torch.equal(out, step())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("size", "block_size", "count"), [(128, 1, 200), (64, 48, 6), (576, 1, 99)]
)
def test_chosen_keys_that_fill_the_chip_are_right_and_repeat(dtype, size, block_size, count):
    torch.manual_seed(0)
    # As models hold them, with the heads after the tokens.
    q, k, grad = (
        torch.randn(2, 1500, h, size, device="cuda", dtype=dtype).transpose(1, 2)
        for h in (12, 2, 12)
    )
    options = {"block_size": block_size, "causal": True}
    indices = ol.top_keys(q, k, count, **options)
    blocks = torch.arange(1500, device="cuda") // block_size
    table = indices.new_zeros((2, 2, 1500, 1501), dtype=torch.bool)
    mask = (
        table.scatter_(3, indices.long() % 1501, True)[..., blocks].tril().repeat_interleave(6, 1)
    )

    def ours(q, k):
        return ol.selected_attention(q, k, k[..., :512], indices, **options)

    def dense(q, k):
        k = k.repeat_interleave(6, 1)
        return (q @ k.mT / size**0.5).masked_fill(~mask, -torch.inf).softmax(3) @ k[..., :512]

    def both_ways(attend, dtype):
        variables = [x.to(dtype, copy=True).requires_grad_() for x in (q, k)]
        out = attend(*variables)
        return out, *torch.autograd.grad(out, variables, grad[..., :512].to(dtype))

    results = both_ways(ours, dtype)
    peers = zip(both_ways(dense, torch.float64), both_ways(dense, dtype), strict=True)
    for got, (truth, peer) in zip(results, peers, strict=True):
        assert (got - truth).norm() <= 3 * (peer - truth).norm()
    for _ in range(5):
        assert torch.equal(ol.top_keys(q, k, count, **options), indices)
        assert all(map(torch.equal, both_ways(ours, dtype), results))


def test_top_keys_in_several_batches_agrees_with_a_sort():
    torch.manual_seed(0)
    q, k = (torch.randint(-3, 4, (2, h, n, 64), device="cuda") for h, n in ((4, 300), (1, 100_001)))
    scores = (q.float() @ k.float().mT).relu().sum(1, keepdim=True)
    expected = scores.sort(descending=True, stable=True).indices[..., :500].sort().values
    assert torch.equal(ol.top_keys(q.bfloat16(), k.bfloat16(), 500, relu=True), expected.int())


def test_a_users_own_kernel(device, monkeypatch):
    needs.gpu_toolkit(device)
    monkeypatch.setenv("OARLOCK_GPU", device)
    sources = sorted((Path(__file__).parents[3] / "examples/custom_op").glob("leaky_relu.c*"))
    x = torch.tensor([-2.0, 3.0], device="cuda", requires_grad=True)
    y = ol.extension.load("mine", sources).leaky_relu(x, 0.5)
    assert (y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist()) == ([-1, 3], [0.5, 1])
