"""edge_attention, against gathers and scatters in NumPy."""

import re

import numpy as np
import pytest

import oarlock as ol
from dense import assert_same_bits

LEARNED = "score_vector", "edge_features", "key_map", "value_map", "gains"


def graph(is_additive, edges=30, nodes=(6, 8), dtype=np.float64):
    rng = np.random.default_rng(0)
    shapes = {"q": (nodes[1], 2, 3), "k": (nodes[0], 2, 3), "v": (nodes[0], 2, 5)}
    shapes |= {"score_vector": (2, 3)} if is_additive else {}
    shapes |= {"edge_features": (edges, 4), "key_map": (4, 2, 3), "value_map": (4, 2, 5)}
    shapes |= {"gains": (edges, 2)}
    inputs = {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
    # A few nodes have most of the edges, and the last target has none.
    index = (rng.random((2, edges)) ** 4 * [[nodes[0]], [nodes[1] - 1]]).astype(int)
    return inputs | {"edge_index": index, "edge_mask": rng.random(edges) < 0.9}


def by_gathering(q, k, v, edge_index, edge_features, key_map, value_map, gains, edge_mask, **more):
    sources, targets = edge_index
    keys = k[sources] + np.einsum("ef,fhd->ehd", edge_features, key_map)
    values = v[sources] + np.einsum("ef,fhd->ehd", edge_features, value_map)
    scores = (q[targets] * keys).sum(-1) / np.sqrt(3)
    if more:
        both = q[targets] + keys
        scores = (more["score_vector"] * np.maximum(both, 0.2 * both)).sum(-1)
    weights = np.exp(scores) * edge_mask[:, None]
    totals, out = np.full(q.shape[:2], 1e-300), np.zeros((len(q), *v.shape[1:]))
    np.add.at(totals, targets, weights)
    weights /= totals[targets]
    np.add.at(out, targets, (weights * gains)[..., None] * values)
    return out, weights


@pytest.mark.parametrize("is_additive", [False, True])
@pytest.mark.parametrize("size", [{}, {"edges": 20_000, "nodes": (300, 200)}])
def test_results_are_numpys_and_gradients_are_their_slopes(is_additive, size):
    inputs = graph(is_additive, **size)
    out, weights = ol.edge_attention(**inputs, return_weights=True)
    for got, wanted in zip((out, weights), by_gathering(**inputs), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-11)
    rng = np.random.default_rng(1)
    grad, grad_weights = rng.standard_normal(out.shape), rng.standard_normal(weights.shape)
    gradients = ol.edge_attention_backward(
        grad, **inputs, weights=weights, grad_weights=grad_weights
    )
    names = [name for name in ("q", "k", "v", *LEARNED) if name in inputs]
    for name, gradient in zip(names, gradients, strict=True):
        step = 1e-8 * rng.standard_normal(gradient.shape)
        ahead, behind = (by_gathering(**inputs | {name: inputs[name] + x}) for x in (step, -step))
        change = ((ahead[0] - behind[0]) * grad).sum() + (
            (ahead[1] - behind[1]) * grad_weights
        ).sum()
        np.testing.assert_allclose((gradient * step).sum(), change / 2, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("is_additive", [False, True])
def test_bits_do_not_depend_on_threads(is_additive):
    inputs = graph(is_additive, edges=60_000, nodes=(3000, 2000), dtype=np.float32)

    def results(threads):
        ol.set_num_threads(threads)
        out, weights = ol.edge_attention(**inputs, return_weights=True)
        return out, weights, *ol.edge_attention_backward(out, **inputs, weights=weights)

    assert_same_bits(results(5), results(1))


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.uint64])
def test_any_type_of_index_and_any_layout_gives_the_same_bits(dtype):
    inputs = graph(is_additive=False)
    others = {name: np.asfortranarray(x) for name, x in inputs.items()}
    others["edge_index"] = others["edge_index"].astype(dtype)
    assert_same_bits([ol.edge_attention(**others)], [ol.edge_attention(**inputs)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edge_index": [[0, 6], [0, 0]]}, "edge_index[0, 1] is 6, but there are 6 source nodes"),
        ({"edge_index": [[0, 0], [-1, 0]]}, "edge_index[1, 0] is -1, but there are 8 target nodes"),
        ({"edge_index": [[2**32], [0]]}, "edge_index[0, 0] is 4294967296, but there are 6"),
        ({"edge_index": [[0, 1]] * 3}, "edge_index is [3, 2], but must be [2, E]"),
        ({"edge_features": np.ones((1, 4))}, "key_map and value_map are missing"),
        ({"key_map": np.ones((4, 2, 3))}, "edge_features is missing"),
        ({"gains": np.ones((2, 2))}, "gains's number of edges (E) is 2, but edge_index's is 1"),
    ],
)
def test_bad_arguments_are_named(change, message):
    q, k, v = (graph(is_additive=False)[name] for name in "qkv")
    with pytest.raises(ValueError, match=re.escape(f"edge_attention: {message}")):
        ol.edge_attention(q, k, v, **{"edge_index": [[0], [0]]} | change)
