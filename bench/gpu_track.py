"""What a race on a GPU is made of, and how a call is timed there."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

Call = Callable[[], Any]


def error_of(got: Any, expected: Any) -> float:
    """The worst, if they are several arrays."""
    if isinstance(got, tuple):
        return float(torch.tensor(list(map(error_of, got, expected))).max())
    got, expected = got.to_dense().float(), expected.to_dense().float()
    return float((got - expected).norm() / expected.norm())


class Heat(NamedTuple):
    name: str
    ours: Call
    peers: Mapping[str, Call]
    tolerance: float
    # What it must read and write, where memory is the limit.
    least_bytes: int = 0
    # The useful operations, where arithmetic is the limit.
    flops: float = 0
    # Ours with its default options, where `ours` has others.
    default: Call | None = None
    error: Callable[[Any, Any], float] = error_of


class Track(NamedTuple):
    device: str
    # Sizes are divided by this.
    shrink: int

    def random(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def milliseconds(self, call: Call) -> float:
        """The median of five batches of calls, each of about 10 ms."""
        if self.device == "cpu":
            start = time.perf_counter()
            call()
            return (time.perf_counter() - start) * 1e3
        count = min(math.ceil(10 / _time_by_events(call, 1)), 100)
        return statistics.median(_time_by_events(call, count) for _ in range(5))


def _time_by_events(call: Call, count: int) -> float:
    """The host's time counts only where the GPU has to wait for it."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / count
