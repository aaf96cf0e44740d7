"""Normalise a matrix of gene counts by rows and by columns, without ever making it dense."""

import argparse
import time
from typing import Any

import numpy as np
import scipy.sparse

import oarlock as ol


def generate_counts(cells: int, genes: int) -> Any:
    """Each cell has a few of the genes, and the last gene is in no cell."""
    rng = np.random.default_rng(0)
    reads = cells * genes // 20
    places = rng.integers([[cells], [genes - 1]], size=(2, reads), dtype=np.int32)
    counts = rng.geometric(0.4, reads).astype(np.uint16)
    return scipy.sparse.csr_array((counts, tuple(places)), shape=(cells, genes))


def normalise(counts: Any) -> Any:
    """Give each cell the same total, take logarithms, and give each gene the same mean."""
    totals = counts.sum(axis=1).astype(np.float32)
    scaled = ol.divide(counts, totals[:, None] / 10_000)
    np.log1p(scaled.data, out=scaled.data)
    # A gene that no cell has divides by zero, but its absent entries stay absent.
    return ol.divide(scaled, scaled.mean(axis=0), out=scaled)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=20_000)
    parser.add_argument("--genes", type=int, default=10_000)
    options = parser.parse_args(arguments)
    if options.cells < 1 or options.genes < 20:
        parser.error("--cells must be at least 1, and --genes at least 20")
    counts = generate_counts(options.cells, options.genes)

    start = time.perf_counter()
    result = normalise(counts)
    print(f"{counts.nnz:,} counts normalised in {1e3 * (time.perf_counter() - start):.0f} ms.")

    with np.errstate(divide="ignore"):
        wanted = (counts / counts.sum(axis=1)[:, None] * 10_000).log1p()
        wanted = wanted / wanted.mean(axis=0)
    agrees = abs(result - wanted).max() < 1e-4 * wanted.max()
    print("The result agrees with SciPy's." if agrees else "THE RESULTS DIFFER.")
    return 0 if agrees else 1


if __name__ == "__main__":
    raise SystemExit(main())
