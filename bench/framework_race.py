"""What the race's cases lose through PyTorch and through jitted JAX, against NumPy's arrays.

Each is timed alone, and then with the framework's own matrix product before every call, which is
not counted. The NumPy column has no product, so it is the figure of the race.
"""

import argparse
import functools
import importlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse
from rich.console import Console
from rich.table import Table

import oarlock as ol
from race import SUITES

Timed: TypeAlias = Callable[[], object]

PRODUCT_SIZE = 256


class Job(NamedTuple):
    function: Any
    inputs: Sequence[Any]
    grad: Any = None  # For a backward pass too.


def make_job(operator: str, name: str) -> Job:
    case = SUITES[operator].cases.make_case(name)
    if operator == "attention":
        attend = functools.partial(ol.sparse_attention, pattern=case.pattern)
        grad = case.grad if case.backward else None
        return Job(attend, (case.q, case.k, case.v), grad)
    if operator == "linear":
        if case.mode == "plain":
            return Job(functools.partial(ol.linear, activation="relu"), (case.x, case.w, case.bias))
        w = ol.pack_weight(case.w, case.mode)
        return Job(lambda x, bias: ol.linear(x, w, bias, activation="relu"), (case.x, case.bias))
    if operator == "inverse":
        return Job(ol.inverse, (case.a,))
    return Job(ol.add if case.adds else ol.multiply, (case.a, case.b))


def aligned(array: Any) -> Any:
    """On a cache line, as frameworks allocate, so that all three can share the very same memory."""
    if scipy.sparse.issparse(array):
        return array
    room = np.empty(array.nbytes + 64, np.uint8)
    copy = room[-room.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def in_numpy(job: Job) -> tuple[Timed, Timed]:
    """The call, and a product."""

    def with_gradients() -> Any:
        out, lse = job.function(*job.inputs, return_lse=True)
        pattern = job.function.keywords["pattern"]
        q, k, v = job.inputs
        return ol.sparse_attention_backward(job.grad, q, k, v, out, lse, pattern)

    plain = functools.partial(job.function, *job.inputs)
    return plain if job.grad is None else with_gradients, lambda: None


def in_torch(job: Job) -> tuple[Timed, Timed]:
    torch = importlib.import_module("torch")

    def tensor(x: Any) -> Any:
        if not scipy.sparse.issparse(x):
            return torch.from_numpy(x).requires_grad_(job.grad is not None)
        parts = map(torch.from_numpy, (x.indptr, x.indices, x.data))
        return torch.sparse_csr_tensor(*parts, x.shape, check_invariants=False)

    inputs, square = list(map(tensor, job.inputs)), torch.ones(PRODUCT_SIZE, PRODUCT_SIZE)
    if job.grad is None:
        return functools.partial(job.function, *inputs), lambda: square @ square
    grad = torch.from_numpy(job.grad)
    return lambda: torch.autograd.grad(job.function(*inputs), inputs, grad), lambda: square @ square


def in_jax(job: Job) -> tuple[Timed, Timed] | None:
    if any(map(scipy.sparse.issparse, job.inputs)):
        return None
    jax = importlib.import_module("jax")
    jax.config.update("jax_enable_x64", True)

    def with_gradients(grad: Any, *inputs: Any) -> Any:
        return jax.vjp(job.function, *inputs)[1](grad)

    arrays = [jax.dlpack.from_dlpack(x) for x in (job.grad, *job.inputs) if x is not None]
    program = jax.jit(job.function if job.grad is None else with_gradients)
    square, product = jax.numpy.ones((PRODUCT_SIZE,) * 2, "float32"), jax.jit(lambda x: x @ x)
    wait = jax.block_until_ready
    return lambda: wait(program(*arrays)), lambda: wait(product(square))


def typical_time(call: Timed, before: Timed, seconds: float) -> float:
    """The median, since a pool that is in the way slows most calls but not the best one."""
    time.sleep(0.03)  # The last contender's threads stop spinning.
    call()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        before()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(job: Job, rounds: int, seconds: float) -> list[float]:
    """NumPy's time, and then each framework's, alone and after a product."""
    grad = None if job.grad is None else aligned(job.grad)
    job = job._replace(inputs=list(map(aligned, job.inputs)), grad=grad)
    heats = [in_numpy(job)]
    for call, product in filter(None, (in_torch(job), in_jax(job))):
        heats += [(call, lambda: None), (call, product)]
    times = [[typical_time(*heat, seconds) for heat in heats] for _ in range(rounds)]
    return list(map(min, zip(*times, strict=True)))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operator", choices=SUITES, nargs="?", default="attention")
    parser.add_argument("--cases", metavar="A,B")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each timing")
    options = parser.parse_args(arguments)
    table = Table("case", "NumPy, ms", "PyTorch", "after @", "JAX", "after @", box=None)
    for name in options.cases.split(",") if options.cases else SUITES[options.operator].cases.NAMES:
        base, *others = measure(make_job(options.operator, name), options.rounds, options.seconds)
        table.add_row(name, f"{base * 1e3:.3g}", *(f"{each / base - 1:+.0%}" for each in others))
    Console(highlight=False, markup=False).print(table)


if __name__ == "__main__":
    main()
