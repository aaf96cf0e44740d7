"""The race of sparse products, in float32. A case is OPERATION-MATRIX-WIDTH, or AXIS for a sum."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse

import oarlock as ol

Timed: TypeAlias = Callable[[], Any]

# Rows, columns and entries.
MATRICES = {
    "graph": (20_000, 20_000, 300_000),
    "large": (1_000_000, 1_000_000, 10_000_000),
    "counts": (20_000, 4_000, 6_000_000),
    "small": (800, 800, 3_000),
}
NAMES = [
    *(f"matmul-graph-{width}" for width in (1, 7, 16, 128, 500)),
    *("matmul-large-1", "matmul-large-64", "matmul-counts-1", "matmul-counts-50"),
    "matmul-small-64",
    *("csc-graph-1", "csc-graph-16", "csc-graph-128", "csc-counts-1", "csc-counts-50"),
    *("left-graph-128", "left-counts-50"),
    *("sampled-graph-16", "sampled-graph-128", "sampled-large-64", "sampled-counts-50"),
    *(f"sum-{matrix}-{axis}" for matrix in ("graph", "counts") for axis in (0, 1)),
]


@dataclass
class Case:
    operation: str
    s: Any
    # For "sampled", both have a row for each of s's rows or columns.
    x: Any
    y: Any
    width: int

    @property
    def flops(self) -> int:
        return int(self.s.nnz * (1 if self.operation == "sum" else 2 * self.width))


def make_case(name: str) -> Case:
    operation, matrix, width = name.split("-")
    rows, columns, entries = MATRICES[matrix]
    rng = np.random.default_rng(0)
    # The first rows are far longer than the others.
    places = (rng.random((2, entries)) ** [[2], [1]] * [[rows], [columns]]).astype(np.int32)
    values = rng.random(entries, dtype=np.float32)
    s = scipy.sparse.csr_array((values, tuple(places)), shape=(rows, columns))
    x, y = (rng.random((n, int(width)), dtype=np.float32) for n in (rows, columns))
    if operation == "csc":
        s, y = s.T, x
    if operation == "left":
        x = x.T.copy()
    return Case(operation, s, x, y[:, 0].copy() if width == "1" else y, int(width))


def is_right(case: Case, result: Any) -> bool:
    if case.operation != "sampled":
        return bool(np.allclose(result, with_scipy(case)(), rtol=1e-3))
    values = result.data if scipy.sparse.issparse(result) else result.values()
    keys = case.s.indices[: case.s.indptr[1]]
    return bool(np.allclose(values[: len(keys)], case.y[keys] @ case.x[0], rtol=1e-3))


def oarlock(case: Case) -> Timed:
    if case.operation == "sampled":
        return lambda: ol.sampled_matmul(case.s, case.x, case.y.T)
    if case.operation == "sum":
        return lambda: ol.sum(case.s, case.width)
    a, b = (case.x, case.s) if case.operation == "left" else (case.s, case.y)
    return lambda: ol.matmul(a, b)


def with_operators(case: Case, s: Any, x: Any, y: Any) -> Timed:
    if case.operation == "sum":
        return lambda: s.sum(case.width)
    return (lambda: x @ s) if case.operation == "left" else lambda: s @ y


def with_scipy(case: Case) -> Any:
    return None if case.operation == "sampled" else with_operators(case, case.s, case.x, case.y)


def pytorch(case: Case) -> Timed:
    import torch

    parts = map(torch.from_numpy, (case.s.indptr, case.s.indices, case.s.data))
    layout = torch.sparse_csc if case.operation == "csc" else torch.sparse_csr
    s = torch.sparse_compressed_tensor(*parts, size=case.s.shape, layout=layout)
    x, y = torch.from_numpy(case.x), torch.from_numpy(case.y)
    if case.operation == "sampled":
        return lambda: torch.sparse.sampled_addmm(s, x, y.T, beta=0)
    if case.operation == "sum":
        return lambda: s.sum(case.width, keepdim=True).to_dense().ravel()
    return with_operators(case, s, x, y)


CONTENDERS = {"oarlock": oarlock, "scipy": with_scipy, "pytorch": pytorch}
