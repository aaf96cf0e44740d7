"""NATTEN's windows as dense masks, from its definition and with no use of Oarlock."""

import functools

import numpy as np


def mask_along(size, kernel_size, dilation, stride, causal):
    mask = np.zeros((size, size), bool)
    left, right = kernel_size // 2, (kernel_size - 1) // 2
    for remainder in range(dilation):
        tokens = np.arange(remainder, size, dilation)
        for first in range(0, len(tokens), stride):
            group = tokens[first : first + stride]
            if causal:
                window = tokens[: first + len(group)][-kernel_size:]
                mask[np.ix_(group, window)] = window <= group[:, None]
                continue
            centre = first + min(stride // 2, len(group) - 1)
            centre = min(max(centre, left), len(tokens) - 1 - right)
            mask[np.ix_(group, tokens[centre - left : centre + right + 1])] = True
    return mask


def neighborhood_mask(grid, kernel_size, dilation=1, stride=1, causal=False):
    axes = np.broadcast(grid, kernel_size, dilation, stride, causal)
    return functools.reduce(np.kron, (mask_along(*axis) for axis in axes))


def random_axes(rng, rank, most):
    """The grid, and the four options."""
    grid = rng.integers(2, most + 1, rank)
    kernel_size = rng.integers(1, grid // rng.integers(1, 3, rank) + 1)
    options = rng.integers(1, grid // kernel_size + 1), rng.integers(1, kernel_size + 1)
    return [tuple(x.tolist()) for x in (grid, kernel_size, *options, rng.random(rank) < 0.3)]
