"""The race of solve, slogdet and cholesky, in float32. A case is OPERATION-ORDER-BATCH."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import scipy.linalg

import oarlock as ol

Timed: TypeAlias = Callable[[], Any]

BATCHES = {3: 500_000, 6: 200_000, 16: 20_000, 64: 1000, 1024: 1}
NAMES = [
    f"{operation}-{n}-{batch}"
    for operation in ("solve", "slogdet", "cholesky")
    for n, batch in BATCHES.items()
]


@dataclass
class Case:
    operation: str
    inputs: list[Any]

    @property
    def flops(self) -> int:
        a = self.inputs[0]
        return int(a.size * a.shape[-1] * (1 if self.operation == "cholesky" else 2) // 3)

    @property
    def with_verdicts(self) -> str:
        return self.operation + ("" if self.operation == "slogdet" else "_ex")


def make_case(name: str) -> Case:
    operation, order, batch = name.split("-")
    n = int(order)
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((int(batch), n, k), dtype=np.float32) for k in (n, 1))
    if operation == "cholesky":
        a = a @ a.swapaxes(1, 2) + n * np.eye(n, dtype=np.float32)
    return Case(operation, [a, b] if operation == "solve" else [a])


def is_right(case: Case, result: Any) -> bool:
    expected = getattr(np.linalg, case.operation)(*(x[:50].astype(float) for x in case.inputs))
    if case.operation == "slogdet":
        result, expected = result[1], expected[1]
    errors = np.abs(np.asarray(result)[:50] - expected) / (1 + np.abs(expected))
    return bool(np.quantile(errors, 0.9) < 1e-2)


def _call(library: Any, case: Case, inputs: list[Any]) -> Timed:
    function = getattr(library, case.with_verdicts)
    return lambda: function(*inputs) if case.operation == "slogdet" else function(*inputs)[0]


def oarlock(case: Case) -> Timed:
    return _call(ol, case, case.inputs)


def numpy(case: Case) -> Timed:
    return lambda: getattr(np.linalg, case.operation)(*case.inputs)


def lapack(case: Case) -> Timed | None:
    """SciPy, on one matrix and with no checks."""
    a, *b = (x[0] for x in case.inputs)
    if len(case.inputs[0]) > 1 or case.operation == "slogdet":
        return None
    if case.operation == "cholesky":
        return lambda: scipy.linalg.cholesky(a, lower=True, check_finite=False)[None]
    return lambda: scipy.linalg.lapack.sgesv(a, *b)[2][None]


def pytorch(case: Case) -> Timed:
    import torch

    return _call(torch.linalg, case, [torch.tensor(x) for x in case.inputs])


CONTENDERS = {"oarlock": oarlock, "numpy": numpy, "scipy": lapack, "pytorch": pytorch}
