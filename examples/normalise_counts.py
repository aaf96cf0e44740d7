"""Normalise a matrix of gene counts, and find its main components, without ever making it dense."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

import oarlock as ol

COMPONENTS = 10


def generate_counts(cells: int, genes: int) -> Any:
    """Each cell has a few of the genes, and the last gene is in no cell."""
    rng = np.random.default_rng(0)
    reads = cells * genes // 20
    places = rng.integers([[cells], [genes - 1]], size=(2, reads), dtype=np.int32)
    counts = rng.geometric(0.4, reads).astype(np.uint16)
    return scipy.sparse.csr_array((counts, tuple(places)), shape=(cells, genes))


def normalise(counts: Any) -> Any:
    """Give each cell the same total, take logarithms, and give each gene the same mean."""
    totals = ol.sum(counts, axis=1).astype(np.float32)
    scaled = ol.divide(counts, totals[:, None] / 10_000)
    np.log1p(scaled.data, out=scaled.data)
    # A gene that no cell has divides by zero, but its absent entries stay absent.
    return ol.divide(scaled, ol.sum(scaled, axis=0) / len(totals), out=scaled)


def normalise_with_scipy(counts: Any) -> Any:
    with np.errstate(divide="ignore"):
        scaled = (counts / (counts.sum(axis=1).astype(np.float32)[:, None] / 10_000)).log1p()
        return (scaled / scaled.mean(axis=0)).tocsr()


def project(matrix: Any, matmul: Callable[[Any, Any], Any]) -> Any:
    """Each cell's coordinates along the main components, after a few rounds of power iteration."""
    basis = np.random.default_rng(1).standard_normal((matrix.shape[1], COMPONENTS), np.float32)
    for _ in range(4):
        basis = np.linalg.qr(matmul(matrix.T, matmul(matrix, basis)))[0]
    return matmul(matrix, basis)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=20_000)
    parser.add_argument("--genes", type=int, default=10_000)
    options = parser.parse_args(arguments)
    if options.cells < 20 or options.genes < 20:
        parser.error("--cells and --genes must be at least 20")
    counts = generate_counts(options.cells, options.genes)

    start = time.perf_counter()
    result = project(normalise(counts), ol.matmul)
    middle = time.perf_counter()
    wanted = project(normalise_with_scipy(counts), lambda a, b: a @ b)
    ours, theirs = 1e3 * (middle - start), 1e3 * (time.perf_counter() - middle)
    print(f"{counts.nnz:,} counts took {ours:.0f} ms, and {theirs:.0f} ms with SciPy.")
    agrees = np.abs(result - wanted).max() < 1e-4 * np.abs(wanted).max()
    print("The result agrees with SciPy's." if agrees else "THE RESULTS DIFFER.")
    return 0 if agrees else 1


if __name__ == "__main__":
    raise SystemExit(main())
