"""`oarlock demo`: attention over a long sequence, beside the dense way in NumPy."""

import math
import re
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Table

import oarlock as ol

Floats: TypeAlias = NDArray[np.floating[Any]]

HEADS = 4
HEAD_SIZE = 64
REACH = 256
LONGEST_DENSE = 20_000
CHECKED_ROWS = 32
TOLERANCE = 1e-5


def run(console: Console, length: int) -> int:
    if length < 1:
        raise ValueError(f"oarlock demo: --length is {length}, but must be at least 1")
    tokens = [0, length // 2]
    pattern = ol.Pattern.window(length, REACH, REACH) | ol.Pattern.global_tokens(length, tokens)
    console.print(f"{length:,} tokens, {HEADS} heads of {HEAD_SIZE}, float32")
    console.print(f"Each attends to {REACH} on either side, and two attend to all:\n{pattern}")
    console.print(_sketch(pattern))

    shape = (3, HEADS, length, HEAD_SIZE)
    q, k, v = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    table = Table("", "time", "extra memory", box=None)
    # Ours goes first: the peak of memory only ever rises.
    out, seconds, memory = _measure(lambda: ol.sparse_attention(q, k, v, pattern), runs=5)
    name = f"Oarlock ({ol.instruction_set()}, {ol.num_threads()} threads)"
    table.add_row(name, f"{seconds * 1e3:,.1f} ms", memory)

    if length <= LONGEST_DENSE:
        rows = np.arange(length)
        mask = _allowed(rows, length, tokens)
        expected, dense_seconds, memory = _measure(lambda: _dense(q, k, v, mask), runs=1)
        ratio = f"{dense_seconds * 1e3:,.1f} ms ({dense_seconds / seconds:.1f}x)"
        table.add_row("dense NumPy", ratio, memory)
    else:
        rows = np.linspace(0, length - 1, CHECKED_ROWS).astype(np.int64)
        expected = _dense(q[:, rows], k, v, _allowed(rows, length, tokens))
        table.add_row("dense NumPy", "not run", f"would need {4 * length**2 / 2**30:,.1f} GiB")
    console.print(table)

    error = float(np.abs(out[:, rows] - expected).max())
    agree = error <= TOLERANCE
    verdict = "The answers agree" if agree else "THE ANSWERS DIFFER"
    console.print(f"\n{verdict}: the largest difference over {len(rows):,} rows is {error:.1e}.")
    return 0 if agree else 1


def _sketch(pattern: ol.Pattern) -> str:
    shades = np.array(list(" .+#"))[np.digitize(pattern.density((16, 48)), [0, 0.05, 0.2], True)]
    border = f"  +{'-' * shades.shape[1]}+"
    return "\n".join([border, *(f"  |{''.join(line)}|" for line in shades), border, ""])


def _allowed(rows: NDArray[Any], length: int, tokens: list[int]) -> NDArray[np.bool_]:
    """The mask, made without the pattern, so that the check covers that too."""
    mask = np.zeros((len(rows), length), dtype=bool)
    for line, row in zip(mask, rows, strict=True):
        reach = length if row in tokens else REACH
        line[max(row - reach, 0) : row + reach + 1] = True
    mask[:, tokens] = True
    return mask


def _dense(q: Floats, k: Floats, v: Floats, mask: NDArray[np.bool_]) -> Floats:
    """A head at a time and in place, which is the least memory that the dense way can take."""
    hidden = ~mask
    out = np.empty_like(q)
    scores = np.empty(mask.shape, dtype=q.dtype)
    for head in range(HEADS):
        np.matmul(q[head] / math.sqrt(HEAD_SIZE), k[head].T, out=scores)
        np.copyto(scores, -np.inf, where=hidden)
        scores -= scores.max(axis=-1, keepdims=True)
        np.exp(scores, out=scores)
        out[head] = scores @ v[head] / scores.sum(axis=-1, keepdims=True)
    return out


def _measure(call: Callable[[], Floats], runs: int) -> tuple[Floats, float, str]:
    """The result, the best time, and by how much the first run raised the peak of memory."""
    before = _peak_bytes()
    start = time.perf_counter()
    result = call()
    best = time.perf_counter() - start
    memory = f"{(_peak_bytes() - before) / 2**20:,.0f} MiB" if before else "not measured"
    return result, min([best, *timeit.repeat(call, number=1, repeat=runs - 1)]), memory


def _peak_bytes() -> int:
    if sys.platform == "linux":
        # Not getrusage, which on Linux starts from the peak of the parent process.
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 0
