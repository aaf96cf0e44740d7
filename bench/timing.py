import math
import time
from collections.abc import Callable


def best_time(call: Callable[[], object], seconds: float) -> float:
    """The best of at least two runs, and of as many more as fit in `seconds`."""
    best = math.inf
    runs = 0
    deadline = time.perf_counter() + seconds
    while runs < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        best = min(best, time.perf_counter() - start)
        runs += 1
    return best
