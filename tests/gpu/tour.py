"""Each family of kernels on each of its paths, in few enough launches for compute-sanitizer."""

import sys

import numpy as np

import oarlock as ol
import redone_panels

rng = np.random.default_rng(0)


def random(dtype, *shape):
    return rng.standard_normal(shape).astype(dtype)


def attention(move):
    edges = rng.integers(0, 300, (2, 900))
    patterns = [
        ol.Pattern.window(300, 130, 2) | ol.Pattern.global_tokens(300, [0]),
        ol.Pattern.from_edges(*edges, 300),
        ol.Pattern.causal((1, 600)),
    ]
    for dtype, size in [(np.float16, 64), (np.float16, 72), (np.float32, 24), (np.float64, 5)]:
        for pattern in patterns:
            q = move(random(dtype, 2, pattern.shape[0], size))
            k = move(random(dtype, 1, pattern.shape[1], size))
            out, lse = ol.sparse_attention(q, k, k, pattern, return_lse=True)
            yield from ol.sparse_attention_backward(q, q, k, k, out, lse, pattern)
    # The widest heads that panels take, rounded weights, and adjustments on the matrix unit.
    pattern = ol.Pattern.causal((20, 150))
    for size, options in [(136, {}), (8, {"softcap": 5, "dropout": 0.2, "seed": 0})]:
        q, k = move(random(np.float16, 20, size)), move(random(np.float16, 150, size))
        options["compute"] = "float16"
        out, lse = ol.sparse_attention(q, k, k, pattern, return_lse=True, **options)
        yield from ol.sparse_attention_backward(q, q, k, k, out, lse, pattern, **options)
    # Tall panels, and a table that is read by runs since there are no positions.
    pattern, x = ol.Pattern.causal(200), move(random(np.float16, 200, 64))
    for options in ({}, {"relative_bias": move(random(np.float32, 9))}):
        options["compute"] = "float16"
        out, lse = ol.sparse_attention(x, x, x, pattern, return_lse=True, **options)
        yield from ol.sparse_attention_backward(x, x, x, x, out, lse, pattern, **options)
    # A bias this large has every row recounted, and its panels redone by rows.
    pattern = ol.Pattern.causal(70)
    x, bias = move(random(np.float32, 70, 8)), move(np.full(pattern.nnz, -1e9, np.float32))
    options = {"bias": bias, "softcap": 5, "dropout": 0.2, "seed": 0}
    options |= {"relative_bias": move(random(np.float32, 9)), "positions": move(np.arange(70))}
    out, lse = ol.sparse_attention(x, x, x, pattern, return_lse=True, **options)
    yield from ol.sparse_attention_backward(x, x, x, x, out, lse, pattern, **options)


def selected(move):
    # Panels of both heights and rows, with and without masks and pieces.
    shapes = (np.float16, 24, 20, 1), (np.float16, 72, 1, 200), (np.float32, 24, 20, 16)
    for dtype, size, queries, block_size in (*shapes, (np.float64, 72, 3, 1)):
        q, k = move(random(dtype, 4, queries, size)), move(random(dtype, 2, 700, size))
        options = {"block_size": block_size, "causal": True}
        indices = ol.top_keys(q, k, 3, relu=True, **options)
        out, lse = ol.selected_attention(q, k, k, indices, return_lse=True, **options)
        yield from ol.selected_attention_backward(q, q, k, k, out, lse, indices, **options)
        ranges = move(np.arange(queries)[:, None] + np.array([5, 600]))
        for pattern in (None, ol.Pattern.causal((queries, 700))):
            options = {"pattern": pattern, "key_range": ranges}
            out, lse = ol.sparse_attention(q, k, k, return_lse=True, **options)
            yield from ol.sparse_attention_backward(q, q, k, k, out, lse, **options)
    q, k = move(random(np.float16, 8, 2, 264)), move(random(np.float16, 1, 90, 264))
    yield ol.selected_attention(q, k, k, move(rng.integers(0, 90, (1, 2, 40))))


def inverse(move):
    for order in (3, 7, 20, 66, 250):
        a = move(random(np.float32, 2, order, order) + order * np.eye(order, dtype=np.float32))
        yield ol.inverse_backward(a, ol.inverse(a))
        if order < 100:
            yield from ol.solve_backward(a, a, ol.solve(a, a))
            yield ol.slogdet_backward(ol.slogdet(a).logabsdet, a)
            yield ol.cholesky_backward(
                a, ol.cholesky(move(np.stack([np.eye(order, dtype="f")] * 2)))
            )
    singular = move(np.ones((2, 9, 9)))
    yield ol.det_backward(move(np.ones(2)), singular)


def linear(move):
    for dtype in (np.float16, np.float32):
        x, w = move(random(dtype, 20, 300)), move(random(dtype, 300, 70))
        for compute in ("float", "int8", "int16", "int32_ll", "bfloat16", "int8_blocks"):
            y = ol.linear(x, w, compute=compute, activation="gelu")
            yield y
        yield from ol.linear_backward(y, x, w, activation="gelu")


def elementwise(move):
    dense = random(np.float32, 60, 90)
    a, b = (move(ol.Csr.from_dense(dense * (rng.random(dense.shape) < 0.3))) for _ in range(2))
    for other in (b, move(dense), move(dense[0])):
        for result in (ol.add(a, other), ol.multiply(a, other)):
            yield getattr(result, "values", result)
        yield ol.multiply_backward(result, a, other)[0].values


def graphs(move):
    dense = random(np.float32, 60, 60)
    a, x = move(ol.Csr.from_dense(dense * (rng.random(dense.shape) < 0.3))), move(dense)
    yield from (ol.matmul_backward(ol.matmul(a, x), a, x)[1], ol.sampled_matmul(a, x, x).values)
    yield ol.sum_backward(ol.sum(a, 0), a, 0).values
    nodes, edges = move(random(np.float16, 50, 2, 5)), move(rng.integers(0, 50, (2, 300)))
    options = {"edge_features": move(random(np.float16, 300, 3))}
    options |= dict.fromkeys(("key_map", "value_map"), move(random(np.float16, 3, 2, 5)))
    options["score_vector"] = move(random(np.float16, 2, 5))
    out, weights = ol.edge_attention(nodes, nodes, nodes, edges, return_weights=True, **options)
    yield from ol.edge_attention_backward(out, nodes, nodes, nodes, weights, edges, **options)
    pattern = ol.Pattern.causal(60)
    options = {"relative_bias": move(dense[0, :9]), "bias": move(random(np.float32, pattern.nnz))}
    weights = ol.attention_weights(x, x, pattern, **options)
    yield from ol.attention_weights_backward(weights, x, x, pattern, **options)


FAMILIES = {
    family.__name__: family
    for family in (attention, selected, inverse, linear, elementwise, graphs)
}


def count_finite_results(device, names=tuple(FAMILIES)):
    results = [
        ol.to_device(result, "cpu")
        for name in names
        for result in FAMILIES[name](lambda array: ol.to_device(array, device))
    ]
    assert all(np.isfinite(result).all() for result in results)
    return len(results)


if __name__ == "__main__":
    with redone_panels.watching():
        print(count_finite_results(sys.argv[1], sys.argv[2:] or FAMILIES), "results")
