"""Building, loading and calling leaky_relu, against torch.utils.cpp_extension.

Each build and each load has a process of its own, and its imports are not timed.
"""

import argparse
import functools
import importlib
import importlib.util
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

import oarlock as ol
from timing import best_time

HERE = Path(__file__).parent
SOURCES = {
    "oarlock": HERE.parent / "examples/custom_op/leaky_relu.cc",
    "torch": HERE / "torch_ops/usual.cpp",
    "torch, lean": HERE / "torch_ops/lean.cpp",
}
SIZES = 4, 1 << 20


def loader(contender: str, folder: str) -> Callable[[], Any]:
    """What builds or loads the operator, and returns it."""
    source = str(SOURCES[contender])
    if contender == "oarlock":
        return lambda: ol.extension.load("mine", [source], build_directory=folder).leaky_relu
    torch = importlib.import_module("torch")
    builder = importlib.import_module("torch.utils.cpp_extension")
    flags = ["-O3", "-fno-trapping-math", "-fopenmp"]
    load = functools.partial(builder.load, "mine", [source], flags, build_directory=folder)
    if contender == "torch":
        return lambda: load().leaky_relu
    return lambda: load(is_python_module=False) and torch.ops.mine.leaky_relu.default


def time_load(contender: str, folder: str) -> float:
    load = loader(contender, folder)
    start = time.perf_counter()
    load()
    return time.perf_counter() - start


def time_calls(contender: str, folder: str, seconds: float) -> list[float]:
    if contender == "torch, built in":
        operator = importlib.import_module("torch.nn.functional").leaky_relu
    else:
        operator = loader(contender, folder)()
    times = []
    for size in SIZES:
        values = np.random.default_rng(0).standard_normal(size, np.float32)
        x = values if contender == "oarlock" else sys.modules["torch"].from_numpy(values)
        if not np.array_equal(operator(x, 0.5), np.where(values > 0, values, values / 2)):
            raise AssertionError(f"{contender} gives a wrong answer")
        times.append(time_call(functools.partial(operator, x, 0.5), 1 + 4000 // size, seconds))
    return times


def time_call(call: Callable[[], object], repeats: int, seconds: float) -> float:
    def run() -> None:
        for _ in range(repeats):
            call()

    return best_time(run, seconds) / repeats


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(contender: str, rounds: int, seconds: float) -> list[float | None]:
    if contender not in SOURCES:
        return [None, None, *apart(time_calls, contender, "", seconds)]
    runs = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            cold, cached = (apart(time_load, contender, folder) for _ in range(2))
            runs.append([cold, cached, *apart(time_calls, contender, folder, seconds)])
    return [min(column) for column in zip(*runs, strict=True)]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1, help="for each size of call")
    options = parser.parse_args(arguments)

    os.environ["CCACHE_DISABLE"] = "1"  # Or a cold build might be none.
    has_torch = importlib.util.find_spec("torch") is not None
    units = {"cold build, s": 1, "cached load, ms": 1e3} | {
        f"call on {n:,}, µs": 1e6 for n in SIZES
    }
    table = Table("", *units, box=None, caption="In brackets, the multiple of Oarlock's time.")
    ours: list[float | None] = []
    for contender in [*SOURCES, "torch, built in"] if has_torch else ["oarlock"]:
        times = measure(contender, options.rounds, options.seconds)
        ours = ours or times
        cells = [
            "" if taken is None or own is None else f"{taken * scale:.3g} ({taken / own:.1f})"
            for taken, own, scale in zip(times, ours, units.values(), strict=True)
        ]
        table.add_row(contender, *cells)
    Console(highlight=False).print(table)
    return 0


if __name__ == "__main__":
    sys.exit(main())
