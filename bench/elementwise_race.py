"""The element-wise race, in float32. A case is OPERANDS-SIDE-ENTRIES A ROW, of square matrices."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse

import oarlock as ol

Timed: TypeAlias = Callable[[], Any]

SPARSE_RESULTS = ("csr*row", "csr*column", "csr+csr", "csr*csr")
NAMES = [
    *(f"{operands}-8192-400" for operands in ("csr*dense", "csr+dense", *SPARSE_RESULTS)),
    *(f"{operands}-1000000-5" for operands in SPARSE_RESULTS),
    "csr+csr-1000-10",
]


@dataclass
class Case:
    adds: bool
    a: Any
    b: Any

    @property
    def flops(self) -> int:
        return int(self.a.size + self.b.size if self.adds else self.a.size)


def make_case(name: str) -> Case:
    _, other, side, per_row = re.split("[-*+]", name)
    n = int(side)
    rng = np.random.default_rng(0)

    def csr() -> Any:
        places = rng.integers(n, size=(2, n * int(per_row)), dtype=np.int32)
        values = rng.random(places.shape[1], dtype=np.float32)
        return scipy.sparse.csr_array((values, tuple(places)), shape=(n, n))

    shape = {"dense": (n, n), "row": (1, n), "column": (n, 1)}.get(other)
    return Case("+" in name, csr(), rng.random(shape, dtype=np.float32) if shape else csr())


def is_right(case: Case, result: Any) -> bool:
    def last_row(array: Any) -> Any:
        if getattr(array, "is_sparse_csr", False):
            parts = array.values(), array.col_indices(), array.crow_indices()
            array = scipy.sparse.csr_array(parts, shape=tuple(array.shape))
        return array[-1:].toarray() if scipy.sparse.issparse(array) else np.asarray(array[-1:])

    operation = np.add if case.adds else np.multiply
    return bool(np.allclose(last_row(result), operation(last_row(case.a), last_row(case.b))))


def oarlock(case: Case) -> Timed:
    return lambda: (ol.add if case.adds else ol.multiply)(case.a, case.b)


def with_scipy(case: Case) -> Timed:
    return (lambda: case.a + case.b) if case.adds else lambda: (case.a * case.b).tocsr()


def by_hand(case: Case) -> Timed | None:
    """Scaling the stored values with NumPy, as SciPy's users do for speed."""
    a, b = case.a, case.b
    if 1 not in b.shape:
        return None

    def scale() -> Any:
        factors = b[0][a.indices] if len(b) == 1 else np.repeat(b[:, 0], np.diff(a.indptr))
        scaled = a.copy()
        scaled.data *= factors
        return scaled

    return scale


def pytorch(case: Case) -> Timed | None:
    import torch

    if case.a.shape != case.b.shape:
        return None  # Its sparse tensors do not broadcast.
    a, b = (
        torch.sparse_csr_tensor(*map(torch.tensor, (x.indptr, x.indices, x.data)), size=x.shape)
        if scipy.sparse.issparse(x)
        else torch.tensor(x)
        for x in (case.a, case.b)
    )
    return (lambda: b + a) if case.adds else lambda: a * b


CONTENDERS = {"oarlock": oarlock, "scipy": with_scipy, "by hand": by_hand, "pytorch": pytorch}
