"""attention_weights, against the weights that sparse_attention shows on values of the identity."""

import ml_dtypes
import numpy as np
import pytest

import oarlock as ol
from dense import assert_same_bits, random_inputs

rng = np.random.default_rng(0)
WINDOW = ol.Pattern.window(150, 40, 9) | ol.Pattern.global_tokens(150, [120])
SCATTERED = ol.Pattern.from_mask(rng.random((150, 150)) < 0.05)
PATTERNS = {
    "window": WINDOW,
    "scattered": SCATTERED,
    "each key head": ol.Pattern.stack([SCATTERED, ol.Pattern.causal(150)]),
    "one query": ol.Pattern.causal((1, 150)),
}


def options_for(pattern):
    queries = pattern.shape[-2]
    return {
        "plain": {},
        "hidden": {
            "key_mask": rng.random((2, 150)) < 0.8,
            "key_range": np.arange(queries)[:, None] + [-30, 70],
        },
        "biased": {
            "scale": 0.7,
            "softcap": 3.0,
            "bias": rng.standard_normal((4, pattern.nnz)),
            "relative_bias": rng.standard_normal(21),
        },
    }


def spread(values, pattern):
    """[B, H, nnz] -> [B, H, Lq, Lk]."""
    heads = values.shape[1]
    masks = pattern.to_mask().reshape(-1, *pattern.shape[-2:])
    masks = masks.repeat(heads // len(masks), axis=0)
    dense = np.zeros((len(values), *masks.shape))
    for head, mask in enumerate(masks):
        dense[:, head, mask] = values[:, head, : mask.sum()]
    return dense


@pytest.mark.parametrize("kind", ["plain", "hidden", "biased"])
@pytest.mark.parametrize("name", PATTERNS)
def test_weights_and_gradients_are_sparse_attentions(name, kind):
    pattern = PATTERNS[name]
    options = options_for(pattern)[kind]
    q, k, *_ = random_inputs(pattern, batch=2, heads=4, dtype=np.float64)
    v = np.broadcast_to(np.eye(150), (2, 2, 150, 150))
    weights = ol.attention_weights(q, k, pattern, **options)
    out, lse = ol.sparse_attention(q, k, v, pattern, return_lse=True, **options)
    np.testing.assert_allclose(spread(weights, pattern), out, atol=1e-14)
    np.testing.assert_allclose(weights.sum(), out.sum())

    grad = rng.standard_normal(weights.shape)
    dq, dk, _, *rest = ol.sparse_attention_backward(
        spread(grad, pattern), q, k, v, out, lse, pattern, **options
    )
    found = ol.attention_weights_backward(grad, q, k, pattern, **options)
    for got, wanted in zip(found, (dq, dk, *rest), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-12)


@pytest.mark.parametrize("pattern", [WINDOW, SCATTERED])
def test_a_hidden_key_is_never_read_and_a_nan_stays_in_its_rows(pattern):
    q, k, *_ = (x[0, 0] for x in random_inputs(pattern))
    key_mask = np.arange(150) != 70
    grad = rng.standard_normal(pattern.nnz, np.float32)

    def results():
        weights = ol.attention_weights(q, k, pattern, key_mask=key_mask)
        return weights, *ol.attention_weights_backward(grad, q, k, pattern, key_mask=key_mask)

    clean = results()
    k[70] = np.nan
    for got, wanted in zip(results(), clean, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
    q[20] = np.nan
    _, dq, dk = results()
    assert np.flatnonzero(np.isnan(dq[:, 0])).tolist() == [20]
    assert np.array_equal(np.isnan(dk[:, 0]), pattern.to_mask()[20] & key_mask)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_rounds_only_the_result(dtype):
    q, k, *_ = random_inputs(WINDOW, dtype=dtype)
    wanted = ol.attention_weights(q.astype(np.float32), k.astype(np.float32), WINDOW)
    assert_same_bits([ol.attention_weights(q, k, WINDOW)], [wanted.astype(dtype)])


def test_bits_do_not_depend_on_threads():
    pattern = ol.Pattern.causal(600)
    q, k, *_ = random_inputs(pattern, heads=2, kv_heads=1)
    options = {"relative_bias": np.float32([1, 2, 3]), "bias": np.zeros(pattern.nnz, np.float32)}

    def results(threads):
        ol.set_num_threads(threads)
        weights = ol.attention_weights(q, k, pattern, **options)
        return weights, *ol.attention_weights_backward(weights, q, k, pattern, **options)

    assert_same_bits(results(5), results(1))


def test_it_needs_a_pattern_that_fits():
    q = np.zeros((3, 2))
    with pytest.raises(TypeError, match="attention_weights: pattern is"):
        ol.attention_weights(q, q, None)
    with pytest.raises(
        ValueError, match=r"pattern's number of queries \(Lq\) is 150, but q's is 3"
    ):
        ol.attention_weights(q, q, WINDOW)
