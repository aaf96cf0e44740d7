import numpy as np
import paddle
import pytest

import oarlock as ol
from oarlock.compat import paddle as compat

VARIABLES = {
    "XPU_PADDLE_FC_INT32": "int32",
    "XPU_PADDLE_FC_LOCAL_INT16": "float",
    "XPU_PADDLE_FC_INT_WITH_LL": "int32_ll",
    "XPU_PADDLE_FC_INT32_WITH_LL": "int32_ll",
}


def test_the_example_in_paddles_manual():
    x = paddle.to_tensor([[[[0.0, 1], [2, 3], [0, 1], [2, 3]]]])
    offsets = paddle.to_tensor([[[0, 2, 4, 6, 8]]], "int32")
    columns = paddle.to_tensor([[[0, 1, 0, 1, 2, 3, 2, 3]]], "int32")
    plain = [[1.6088594, 2.6088595], [1.9983027, 2.9983027]] * 2
    np.testing.assert_allclose(
        compat.sparse_attention(x, x, x, offsets, columns)[0, 0], plain, 1e-6
    )
    keys, pairs = paddle.to_tensor([[1.0, 1, 1, 0]]), paddle.ones([4, 4])
    pairs[0, 1] = 0
    masked = compat.sparse_attention(x, x, x, offsets, columns, keys, pairs)
    np.testing.assert_allclose(masked[0, 0], [[0, 1], plain[1], [0, 1], [0, 1]], 1e-6)


def test_indices_that_change_in_place_make_a_new_pattern():
    x, offsets, columns = np.arange(2.0).reshape(1, 1, 2, 1), [[[0, 1, 2]]], np.array([[[0, 0]]])
    assert compat.sparse_attention(x, x, x, offsets, columns).ravel().tolist() == [0, 0]
    columns[..., 1] = 1
    assert compat.sparse_attention(x, x, x, offsets, columns).ravel().tolist() == [0, 1]


def test_attention_over_a_csr_mask_matches_dense_attention_with_gradients():
    rng = np.random.default_rng(0)
    q, k, v = inputs = [
        paddle.to_tensor(x, stop_gradient=False) for x in rng.normal(size=(3, 2, 3, 7, 4))
    ]
    stored, keys, pairs = (rng.random(shape) < 0.6 for shape in ((6, 7, 7), (2, 7), (7, 7)))
    stored[..., 0] = keys[..., 0] = pairs[..., 0] = True
    mask, *masks = (paddle.to_tensor(x.astype(float)) for x in (stored, keys, pairs))
    out = compat.attention(q, k, v, mask.to_sparse_csr(), *masks)
    hidden = np.where(stored.reshape(2, 3, 7, 7) & keys[:, None, None] & pairs, 0, -1e9)
    dense = paddle.nn.functional.softmax(q @ k.mT / 2 + paddle.to_tensor(hidden)) @ v
    results = ([y, *paddle.grad((y * y).sum(), inputs)] for y in (out, dense))
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-12)


def test_inverse_matches_paddles():
    a = paddle.to_tensor(np.random.default_rng(0).normal(size=(2, 3, 3)))
    np.testing.assert_allclose(compat.inverse(a), paddle.inverse(a), rtol=1e-10)


@pytest.mark.parametrize("first", range(5))
def test_the_first_variable_that_is_set_picks_the_mode(monkeypatch, first):
    for place, name in enumerate(VARIABLES):
        monkeypatch.delenv(name, raising=False)
        if place >= first:
            monkeypatch.setenv(name, "0")
    rng = np.random.default_rng(0)
    x, w, bias = rng.normal(size=(2, 3, 50, 6)), rng.normal(size=(300, 5)), rng.normal(size=5)
    y = compat.xpu_fc(*map(paddle.to_tensor, (x, w, bias)), in_num_col_dims=2, activation="relu")
    rows, mode = x.reshape(2, 3, 300), [*VARIABLES.values(), "int16"][first]
    np.testing.assert_array_equal(y, ol.linear(rows, w, bias, activation="relu", compute=mode))
    np.testing.assert_array_equal(ol.linear(rows, w), ol.linear(rows, w, compute="float"))


def test_bad_input_is_named():
    x, indices = paddle.ones([1, 1, 2, 3]), ([[[0, 1, 2]]], [[[0, 1]]])
    with pytest.raises(ValueError, match=r"attn_mask is \[2, 3\], but must be \[2, 2\]"):
        compat.sparse_attention(x, x, x, *indices, attn_mask=paddle.ones([2, 3]))
    with pytest.raises(ValueError, match=r"query is \[1, 2, 3\], but must be \[B, H, S, D\]"):
        compat.sparse_attention(x[0], x, x, *indices)
    with pytest.raises(TypeError, match="attention: sparse_mask is not sparse"):
        compat.attention(x, x, x, paddle.ones([1, 2, 2]))
    with pytest.raises(ValueError, match=r"sparse_mask is \[2, 2, 2\], but must be \[1, 2, 2\]"):
        compat.attention(x, x, x, paddle.ones([2, 2, 2]).to_sparse_csr())
    with pytest.raises(ValueError, match="xpu_fc: in_num_col_dims is 4"):
        compat.xpu_fc(x, x, in_num_col_dims=4)
