"""Race one of Oarlock's operators against its peers, and check every contender's answer."""

import argparse
import math
import multiprocessing
import os
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import attention_cases
import attention_contenders
import elementwise_race
import encoder_race
import graph_race
import grid_race
import inverse_race
import linear_race
import oarlock as ol
import product_race
import selected_race
import serving_race
import solve_race
from timing import best_time

OURS = "oarlock"


@dataclass
class Suite:
    cases: ModuleType  # With NAMES, make_case and is_right.
    contenders: Mapping[str, Callable[[Any], Callable[[], Any] | None]]
    key: str


SUITES = {
    "attention": Suite(
        attention_cases, attention_contenders.CONTENDERS, "+b adds the backward pass"
    ),
    "serving": Suite(serving_race, serving_race.CONTENDERS, "+b adds the backward pass"),
    "bfloat16": Suite(serving_race, serving_race.AGAINST_FLOAT32, "+b adds the backward pass"),
    "grids": Suite(grid_race, grid_race.CONTENDERS, "+b adds the backward pass"),
    "selected": Suite(selected_race, selected_race.CONTENDERS, "+b adds the backward pass"),
    "embedding": Suite(encoder_race, encoder_race.CONTENDERS, "a case is a batch of texts"),
    "graphs": Suite(graph_race, graph_race.CONTENDERS, "a case is a training step"),
    "products": Suite(product_race, product_race.CONTENDERS, "a case is OPERATION-MATRIX-WIDTH"),
    "linear": Suite(linear_race, linear_race.CONTENDERS, "a case is MODE-M-K-N"),
    "inverse": Suite(inverse_race, inverse_race.CONTENDERS, "a case is TYPE-ORDER-BATCH"),
    "solve": Suite(solve_race, solve_race.CONTENDERS, "a case is OPERATION-ORDER-BATCH"),
    "elementwise": Suite(
        elementwise_race, elementwise_race.CONTENDERS, "a case is OPERANDS-SIDE-ENTRIES A ROW"
    ),
}


@dataclass
class Standing:
    """The best times on one case."""

    flops: int = 0
    seconds: dict[str, float] = field(default_factory=dict)

    def best_peer(self) -> str | None:
        peers = [name for name in self.seconds if name != OURS]
        return min(peers, key=self.seconds.__getitem__, default=None)


def run_heat(operator: str, contender: str, name: str, seconds: float) -> tuple[int, float] | None:
    warnings.simplefilter("ignore")
    suite = SUITES[operator]
    case = suite.cases.make_case(name)
    call = suite.contenders[contender](case)
    if call is None:
        return None
    if not suite.cases.is_right(case, call()):
        raise ArithmeticError("its answer is wrong")
    return case.flops, best_time(call, seconds)


def run_race(options: argparse.Namespace) -> tuple[dict[str, Standing], set[str]]:
    """The standings, and what went wrong."""
    standings = {name: Standing() for name in options.cases}
    faults = set()
    with Progress(console=Console(stderr=True), transient=True) as progress:
        bar = progress.add_task("", total=options.rounds * len(options.only) * len(standings))
        for contender in options.only * options.rounds:
            # A process for each contender, as thread pools that spin disturb each other.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                for name, standing in standings.items():
                    progress.update(bar, description=f"{contender} on {name}".ljust(30))
                    try:
                        heat = options.operator, contender, name, options.seconds
                        result = process.submit(run_heat, *heat).result()
                    except Exception as error:
                        faults.add(f"{contender} failed: {type(error).__name__}: {error}"[:200])
                        result = None
                    if result is not None:
                        standing.flops, seconds = result
                        earlier = standing.seconds.get(contender, math.inf)
                        standing.seconds[contender] = min(earlier, seconds)
                    progress.advance(bar)
    return standings, faults


def tabulate(suite: Suite, standings: dict[str, Standing]) -> Table:
    table = Table("case", "Oarlock, ms", "GFLOP/s", "best peer", "ms", "speed-up", box=None)
    table.caption = f"{ol.instruction_set()}, {ol.num_threads()} threads; {suite.key}"
    for name, standing in standings.items():
        ours = standing.seconds.get(OURS, math.nan)
        peer = standing.best_peer()
        theirs = standing.seconds[peer] if peer else math.nan
        rate = standing.flops / ours / 1e9
        cells = (
            f"{ours * 1e3:.3g}",
            f"{rate:.{0 if rate >= 10 else 1}f}",
            peer or "none",
            f"{theirs * 1e3:.4g}",
        )
        table.add_row(name, *cells, f"{theirs / ours:.2f}x")
    return table


def plot(suite: Suite, standings: dict[str, Standing], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.2 + 0.3 * len(standings)), layout="constrained")
    axes = figure.subplots()
    for contender, marker in zip(suite.contenders, "osD^vPX", strict=False):
        ran = [(row, each.seconds) for row, each in enumerate(standings.values())]
        points = [(1e3 * times[contender], row) for row, times in ran if contender in times]
        if points:
            times, rows = zip(*points, strict=True)
            axes.scatter(
                times, rows, 80 if contender == OURS else 30, marker=marker, label=contender
            )
    axes.set_yticks(range(len(standings)), list(standings))
    axes.invert_yaxis()
    axes.set(xscale="log", xlabel=f"milliseconds, less is better ({suite.key})")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operator", choices=SUITES, nargs="?", default="attention")
    parser.add_argument("--cases", metavar="A,B")
    parser.add_argument("--only", metavar="A,B", help="contenders")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each timing")
    parser.add_argument("--plot", type=Path, default=Path("build/race.png"))
    options = parser.parse_args(arguments)
    suite = SUITES[options.operator]
    for option, names in (("cases", suite.cases.NAMES), ("only", list(suite.contenders))):
        chosen = (getattr(options, option) or ",".join(names)).split(",")
        if not set(chosen) <= set(names):
            parser.error(f"--{option}: choose among {','.join(names)}")
        setattr(options, option, chosen)

    standings, faults = run_race(options)
    console = Console(highlight=False, markup=False)
    console.print(tabulate(suite, standings), *sorted(faults), sep="\n")
    plot(suite, standings, options.plot)
    console.print(f"Every contender's time is in {options.plot}.")
    return 1 if faults else 0


if __name__ == "__main__":
    # Settings meant for older builds of OpenBLAS would handicap NumPy.
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)
    raise SystemExit(main())
