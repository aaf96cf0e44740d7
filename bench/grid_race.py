"""Neighbourhoods with a learnt relative bias, against two ways to compute them in PyTorch.

Contenders are as in attention_contenders.py.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import oarlock as ol
from attention_cases import BACKWARD
from attention_contenders import Timed, timed_in_torch


class Sizes(NamedTuple):
    grid: tuple[int, ...]
    kernel_size: tuple[int, ...]
    batch: int
    heads: int
    head_size: int
    # The side of a tile of queries, for the peer that takes tiles.
    tile: int


SIZES = {
    "image": Sizes((56, 56), (7, 7), 8, 4, 32, tile=8),
    "large image": Sizes((96, 128), (13, 13), 1, 4, 64, tile=8),
    "video": Sizes((12, 24, 24), (5, 9, 9), 1, 4, 64, tile=4),
}
NAMES = [name + ending for name in SIZES for ending in ("", BACKWARD)]


@dataclass
class Case:
    sizes: Sizes
    backward: bool
    pattern: ol.Pattern
    # PyTorch's tensors: q, k, v, the table and grad.
    tensors: list[Any]
    positions: Any
    # [L, the kernel's size]: each query's.
    keys: Any

    @property
    def flops(self) -> int:
        return int((14 if self.backward else 4) * self.tensors[0].numel() * self.keys.shape[1])

    def entries(self, queries: Any, keys: Any) -> Any:
        last = self.tensors[3].shape[1] - 1
        return (self.positions[keys] - self.positions[queries] + last // 2).clamp(0, last)


def make_case(name: str) -> Case:
    import torch

    sizes = SIZES[name.removesuffix(BACKWARD)]
    torch.manual_seed(0)
    length = math.prod(sizes.grid)
    q, k, v, grad = torch.randn(4, sizes.batch, sizes.heads, length, sizes.head_size)
    positions, entries = torch.zeros(1, dtype=torch.int64), 1
    for size, kernel_size in zip(sizes.grid, sizes.kernel_size, strict=True):
        positions = (positions[:, None] * (2 * kernel_size - 1) + torch.arange(size)).flatten()
        entries *= 2 * kernel_size - 1
    pattern = ol.Pattern.neighborhood(sizes.grid, sizes.kernel_size)
    keys = torch.from_numpy(pattern.to_csr()[1]).long().view(length, -1)
    tensors = [q, k, v, torch.randn(sizes.heads, entries), grad]
    return Case(sizes, name.endswith(BACKWARD), pattern, tensors, positions, keys)


def is_right(case: Case, result: Any) -> bool:
    """Going by one query."""
    q, k, v = (x[0, 0].double() for x in case.tensors[:3])
    query = len(q) // 3
    keys = case.keys[query]
    scores = k[keys] @ q[query] / q.shape[1] ** 0.5 + case.tensors[3][0, case.entries(query, keys)]
    return bool((result[0, 0, query] - scores.softmax(0) @ v[keys]).abs().max() < 1e-4)


def _timed(case: Case, attend: Callable[..., Any]) -> Timed:
    return timed_in_torch(attend, case.tensors, case.backward)


def oarlock(case: Case) -> Timed:
    def attend(q: Any, k: Any, v: Any, table: Any) -> Any:
        options = {"relative_bias": table, "positions": case.positions}
        return ol.sparse_attention(q, k, v, case.pattern, **options)

    return _timed(case, attend)


def tiles(case: Case) -> Timed:
    """SDPA between each tile of queries and a copy of the keys around it."""
    import torch

    grid, side = case.sizes.grid, case.sizes.tile
    cut = np.arange(len(case.keys)).reshape([n for size in grid for n in (size // side, side)])
    order = [*range(0, cut.ndim, 2), *range(1, cut.ndim, 2)]
    queries = torch.from_numpy(cut.transpose(order).reshape(-1, side ** len(grid)))
    unions = [case.keys[own].unique() for own in queries]
    keys = torch.nn.utils.rnn.pad_sequence(unions, batch_first=True)
    hidden = torch.ones(*queries.shape, keys.shape[1], dtype=torch.bool)
    for tile, union in enumerate(unions):
        hidden[tile].scatter_(1, torch.searchsorted(union, case.keys[queries[tile]]), False)
    entries, back = case.entries(queries[..., None], keys[:, None]), queries.flatten().argsort()

    def attend(q: Any, k: Any, v: Any, table: Any) -> Any:
        copies = (
            x.index_select(2, own.flatten()).unflatten(2, own.shape).flatten(1, 2)
            for x, own in ((q, queries), (k, keys), (v, keys))
        )
        mask = table[:, entries].masked_fill(hidden, -torch.inf).flatten(0, 1)[None]
        out = torch.nn.functional.scaled_dot_product_attention(*copies, mask)
        return out.reshape(q.shape).index_select(2, back)

    return _timed(case, attend)


def flex(case: Case) -> Timed | None:
    """On a CPU it has no gradients."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if case.backward:
        return None
    torch.compiler.reset()
    seen, table = torch.from_numpy(case.pattern.to_mask()), case.tensors[3]
    mask = create_block_mask(lambda b, h, i, j: seen[i, j], None, None, *seen.shape, "cpu", 64)
    compiled = torch.compile(flex_attention)

    def biased(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return score + table[h, case.entries(i, j)]

    return _timed(case, lambda q, k, v, _: compiled(q, k, v, biased, mask))


CONTENDERS: dict[str, Callable[[Case], Timed | None]] = {
    contender.__name__: contender for contender in (oarlock, tiles, flex)
}
