"""oarlock.compat.natten, against dense attention with NATTEN's masks."""

import numpy as np
import pytest

import needs
from neighborhoods import neighborhood_mask, random_axes

needs.packages("torch")
import torch

from oarlock.compat import natten


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def dense(axes, query, key, value, rpb, more_keys, more_values):
    grid, kernel_size, dilation, _, _ = axes
    cells = np.indices(grid).reshape(len(grid), -1) // np.array(dilation)[:, None]
    reach = np.array(kernel_size)[:, None, None] - 1
    entries = np.clip(cells[:, None] - cells[:, :, None] + reach, 0, 2 * reach)
    bias = rpb[(slice(None), *torch.from_numpy(entries))]
    bias = bias.masked_fill(torch.from_numpy(~neighborhood_mask(*axes)), -torch.inf)
    q, k, v = (x.flatten(1, len(grid)) for x in (query, key, value))
    k, v = torch.cat([k, more_keys], 1), torch.cat([v, more_values], 1)
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / q.shape[3] ** 0.5
    weights = (scores + torch.nn.functional.pad(bias, (0, more_keys.shape[1]))).softmax(3)
    return torch.einsum("bhij,bjhd->bihd", weights, v).unflatten(1, grid)


@pytest.mark.parametrize("seed", range(18))
def test_results_and_gradients(seed):
    torch.manual_seed(seed)
    rank, has_rpb, more = seed % 3 + 1, seed % 2 == 0, 2 * (seed >= 12)
    axes = random_axes(np.random.default_rng(seed), rank, [30, 12, 6][rank - 1])
    grid, kernel_size, dilation, stride, causal = axes
    tensors = [random(2, *grid, 3, size) for size in (4, 4, 5)]
    rpb = random(3, *(2 * size - 1 for size in kernel_size))
    extra = [random(2, more, 3, size) for size in (4, 5)]
    attend = getattr(natten, f"na{rank}d")
    options = None, *(extra if more else ())
    out = attend(
        *tensors, kernel_size, stride, dilation, causal, *options, rpb=rpb if has_rpb else None
    )
    expected = dense(axes, *tensors, rpb * has_rpb, *extra)
    assert out.is_contiguous()
    torch.testing.assert_close(out, expected)
    variables = [*tensors, *[rpb] * has_rpb, *(extra if more else ())]
    grad = torch.randn_like(out)
    torch.testing.assert_close(*(torch.autograd.grad(x, variables, grad) for x in (out, expected)))


def test_autocast_and_compile():
    x, rpb = torch.randn(1, 6, 7, 2, 8), torch.randn(2, 5, 5)

    def attend(x):
        return natten.na2d(x, x, x, kernel_size=3, rpb=rpb, backend="cutlass-fna")

    expected = attend(x)
    torch.testing.assert_close(torch.compile(attend, backend="aot_eager")(x), expected)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(attend(x), expected.bfloat16(), atol=0.05, rtol=0.05)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"kernel_size": 7}, ValueError, "kernel_size is 7 along axis 0"),
        ({"kernel_size": (3, 3, 3)}, ValueError, "kernel_size has 3 values"),
        ({"key": torch.ones(1, 42, 2, 8)}, ValueError, r"key is \[1, 42, 2, 8\]"),
        ({"rpb": torch.ones(2, 3, 3)}, ValueError, r"rpb is \[2, 3, 3\], but must be \[2, 5, 5\]"),
        ({"additional_keys": torch.ones(1, 1, 2, 8)}, ValueError, "additional_values is None"),
        ({"dilaton": 2}, TypeError, "dilaton"),
    ],
)
def test_bad_input_is_refused(options, error, message):
    x = torch.ones(1, 6, 7, 2, 8)
    with pytest.raises(error, match=f"na2d.*{message}"):
        natten.na2d(**{"query": x, "key": x, "value": x, "kernel_size": 3} | options)
