"""The inverse's race. A case is TYPE-ORDER-BATCH."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import oarlock as ol

Array: TypeAlias = NDArray[Any]
Timed: TypeAlias = Callable[[], Any]

BATCHES = {2: 10**6, 4: 500_000, 6: 200_000, 16: 20_000, 33: 4000, 100: 300, 256: 32, 1024: 1}
NAMES = [
    *(f"float32-{n}-{batch}" for n, batch in BATCHES.items()),
    *(f"float64-{n}-{BATCHES[n]}" for n in (4, 33, 1024)),
    *(f"complex64-{n}-{BATCHES[n]}" for n in (6, 100, 1024)),
    "float64-4-1",
]


@dataclass
class Case:
    a: Array

    @property
    def flops(self) -> int:
        return (8 if self.a.dtype.kind == "c" else 2) * self.a.size * int(self.a.shape[-1])


def make_case(name: str) -> Case:
    dtype, order, batch = name.split("-")
    n = int(order)
    rng = np.random.default_rng(0)
    parts = rng.standard_normal((2, int(batch), n, n), dtype=np.float32)
    a = parts[0] + 1j * parts[1] if dtype.startswith("complex") else parts[0]
    # Well conditioned, and yet in need of pivoting.
    return Case((a + 5 * n**0.5 * rng.permutation(np.eye(n))).astype(dtype))


def is_right(case: Case, y: Any) -> bool:
    residual = case.a[-8:] @ np.asarray(y)[-8:] - np.eye(case.a.shape[-1])
    return bool(np.abs(residual).max() < 1000 * np.finfo(case.a.dtype).eps)


def oarlock(case: Case) -> Timed:
    return lambda: ol.inverse(case.a)


def numpy(case: Case) -> Timed:
    return lambda: np.linalg.inv(case.a)


def pytorch(case: Case) -> Timed:
    import torch

    a = torch.tensor(case.a)
    return lambda: torch.linalg.inv(a)


CONTENDERS = {each.__name__: each for each in (oarlock, numpy, pytorch)}
