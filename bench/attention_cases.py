"""The inputs of the attention race, all float32."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import oarlock as ol

Array: TypeAlias = NDArray[Any]
Rule: TypeAlias = Callable[[Any, Any], Any]

BACKWARD = "+b"


@dataclass
class Shape:
    pattern: ol.Pattern
    heads: int = 8
    head_size: int = 64
    # The pattern as a function of (query, key), where there is one: FlexAttention prefers it.
    rule: Rule | None = None


@dataclass
class Case:
    name: str
    backward: bool
    pattern: ol.Pattern
    rule: Rule | None
    offsets: Array
    columns: Array
    q: Array
    k: Array
    v: Array
    grad: Array

    @property
    def length(self) -> int:
        return self.pattern.shape[0]

    @property
    def flops(self) -> int:
        """Two products for each pair forward, and five more backward."""
        _, heads, _, size = self.q.shape
        return 2 * (7 if self.backward else 2) * self.pattern.nnz * int(heads * size)


def window() -> Shape:
    return Shape(ol.Pattern.window(4096, 511), rule=lambda i, j: (j <= i) & (j > i - 512))


def longformer() -> Shape:
    pattern = ol.Pattern.window(4096, 256, 256) | ol.Pattern.global_tokens(4096, range(16))
    return Shape(pattern, rule=lambda i, j: (abs(i - j) <= 256) | (i < 16) | (j < 16))


def bigbird() -> Shape:
    drawn = np.random.default_rng(1).integers(0, 64, 3 * 64)
    blocks = ol.Pattern.window(64, 1, 1) | ol.Pattern.global_tokens(64, [0, 63])
    blocks |= ol.Pattern.from_edges(np.arange(64).repeat(3), drawn, 64)
    return Shape(ol.Pattern.blocks(blocks.to_mask(), 64))


def scattered() -> Shape:
    drawn = np.random.default_rng(2).integers(0, 4096, 32 * 4096)
    return Shape(ol.Pattern.from_edges(np.arange(4096).repeat(32), drawn, 4096))


def graph() -> Shape:
    """16 edges a node on average, with a few hubs."""
    nodes = 100_000
    rng = np.random.default_rng(3)
    queries = np.r_[np.arange(nodes), (nodes * rng.random(15 * nodes) ** 2).astype(np.int64)]
    keys = rng.integers(0, nodes, len(queries))
    return Shape(ol.Pattern.from_edges(queries, keys, nodes), heads=4, head_size=32)


def causal() -> Shape:
    return Shape(ol.Pattern.causal(2048), rule=lambda i, j: j <= i)


SHAPES = {make.__name__: make for make in (window, longformer, bigbird, scattered, graph, causal)}
NAMES = [*SHAPES, *(name + BACKWARD for name in SHAPES)]


def make_case(name: str) -> Case:
    plain_name = name.removesuffix(BACKWARD)
    shape = SHAPES[plain_name]()
    size = (1, shape.heads, shape.pattern.shape[0], shape.head_size)
    rng = np.random.default_rng(0)
    q, k, v, grad = (rng.standard_normal(size, dtype=np.float32) for _ in range(4))
    offsets, columns = shape.pattern.to_csr()
    backward = name != plain_name
    return Case(plain_name, backward, shape.pattern, shape.rule, offsets, columns, q, k, v, grad)


def is_right(case: Case, out: Array) -> bool:
    """Checks some rows of the last head in double precision."""
    q, k, v, out = (x[0, -1] for x in (case.q, case.k, case.v, out))
    for row in np.linspace(0, case.length - 1, 50).astype(int):
        keys = case.columns[case.offsets[row] : case.offsets[row + 1]]
        weights = np.exp(k[keys].astype(np.float64) @ q[row] / np.sqrt(q.shape[1]))
        if not np.allclose(out[row], weights @ v[keys] / weights.sum(), rtol=0, atol=2e-5):
            return False
    return True
