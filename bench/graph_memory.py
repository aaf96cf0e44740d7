"""The peak memory of a graph layer's training step, beside PyTorch Geometric's. For Linux."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import graph_race
from peak_memory import with_peak


def measure(contender: str, name: str) -> int:
    make_step, case = graph_race.CONTENDERS[contender], graph_race.CASES[name]
    make_step(replace(case, nodes=10, edges=10))()  # It loads what any step needs.
    return with_peak(make_step(case))[1]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[x for x in graph_race.NAMES if "mol" not in x])
    for name in parser.parse_args(arguments).cases:
        peaks = []
        for contender in ("oarlock", "pyg"):
            # In a new process, which has no freed memory to use again.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peaks.append(f"{contender} {process.submit(measure, contender, name).result()} MiB")
        print(f"{name}: {', '.join(peaks)}")


if __name__ == "__main__":
    main()
