"""The time that float16 and bfloat16 take, as a share of float32's."""

import argparse
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np
from rich.console import Console
from rich.table import Table

import oarlock as ol

TYPES = np.float32, ml_dtypes.bfloat16, np.float16
Call = Callable[[], object]
# Makes the call for one type.
Maker = Callable[[Any], Call]


def random_array(dtype: Any, *shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32).astype(dtype)


def attention(pattern: ol.Pattern, heads: int, size: int, backward: bool, dtype: Any) -> Call:
    queries, keys = pattern.shape
    q, grad = random_array(dtype, 2, heads, queries, size)
    k, v = random_array(dtype, 2, heads, keys, size)
    if not backward:
        return lambda: ol.sparse_attention(q, k, v, pattern)
    out, lse = ol.sparse_attention(q, k, v, pattern, return_lse=True)
    return lambda: ol.sparse_attention_backward(grad, q, k, v, out, lse, pattern)


def linear(rows: int, depth: int, columns: int, form: str, dtype: Any) -> Call:
    x, w = random_array(dtype, rows, depth), random_array(dtype, depth, columns)
    if form == "backward":
        grad = random_array(dtype, rows, columns)
        return lambda: ol.linear_backward(grad, x, w)
    if form == "transposed":
        w = np.asfortranarray(w)
    elif form != "plain":
        w = ol.pack_weight(w, "int8" if form == "int8" else "float")
    return lambda: ol.linear(x, w)


def scattered(length: int, per_row: int) -> ol.Pattern:
    keys = np.random.default_rng(0).integers(0, length, per_row * length)
    return ol.Pattern.from_edges(np.arange(length).repeat(per_row), keys, length)


def cases() -> Iterator[tuple[str, Maker]]:
    patterns = {
        "window of 64": (ol.Pattern.window(4096, 63), 8),
        "window of 512": (ol.Pattern.window(4096, 511), 4),
        "dilated 256": (ol.Pattern.window(4096, 255, dilation=4), 4),
        "causal 1,024": (ol.Pattern.causal(1024), 8),
        "causal 8,192": (ol.Pattern.causal(8192), 1),
        "32 random keys": (scattered(4096, 32), 8),
        "graph of 100,000": (scattered(100_000, 10), 1),
        "one query": (ol.Pattern.causal((1, 16_384)), 8),
    }
    for direction in ("forward", "backward"):
        for name, (pattern, heads) in patterns.items():
            for size in (32, 64, 128):
                maker = functools.partial(attention, pattern, heads, size, direction == "backward")
                yield f"{name}, D = {size}, {direction}", maker
    for shape in ((1, 4096, 4096), (16, 4096, 4096), (128, 768, 3072), (512, 768, 3072)):
        for form in ("packed", "plain", "transposed", "int8", "backward"):
            name = f"linear {' x '.join(map(str, shape))}, {form}"
            yield name, functools.partial(linear, *shape, form)


def best_times(calls: list[Call], seconds: float) -> list[float]:
    """The calls take turns, so that a busy machine slows them alike."""
    best = [math.inf] * len(calls)
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 3 or time.perf_counter() < deadline:
        for place, call in enumerate(calls):
            start = time.perf_counter()
            call()
            best[place] = min(best[place], time.perf_counter() - start)
        rounds += 1
    return best


def against_float32(words: list[str], seconds: float) -> Table:
    table = Table("case", "float32, ms", "bfloat16", "float16", box=None)
    for name, make in cases():
        if all(word in name for word in words):
            single, *halves = best_times([make(dtype) for dtype in TYPES], seconds)
            table.add_row(name, f"{single * 1e3:.2f}", *(f"{half / single:.2f}" for half in halves))
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the cases whose names have these")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each case")
    options = parser.parse_args()
    Console(highlight=False).print(against_float32(options.words, options.seconds))
