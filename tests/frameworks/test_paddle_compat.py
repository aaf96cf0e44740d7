import numpy as np
import paddle
import pytest

import oarlock as ol
from oarlock.compat import paddle as compat

# As in Paddle's xpu_api_wrapper.h, after "XPU_PADDLE_FC_". INT_WITH_LL is an older spelling.
VARIABLES = {
    "float32": {
        **{"FLOAT": "float", "LOCAL_INT16": "float", "TF32": "float", "INT16": "int16"},
        **{"INT32": "int32", "INT32_WITH_LL": "int32_ll", "INT_WITH_LL": "int32_ll"},
    },
    "float16": {"FLOAT16": "float", "INT16": "int16", "FLOAT": "float", "LOCAL_INT16": "float"},
    "bfloat16": {},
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


@pytest.mark.parametrize("dtype", VARIABLES)
def test_the_first_variable_that_is_set_picks_the_mode(monkeypatch, dtype):
    for name in VARIABLES["float32"] | VARIABLES["float16"]:
        monkeypatch.setenv(f"XPU_PADDLE_FC_{name}", "0")
    monkeypatch.setattr(ol, "linear", lambda *_, compute, **__: compute)
    x = paddle.ones([2, 2]).astype(dtype)
    for name, mode in VARIABLES[dtype].items():
        assert compat.xpu_fc(x, x) == mode, name
        monkeypatch.delenv(f"XPU_PADDLE_FC_{name}")
    assert compat.xpu_fc(x, x) == ("float" if dtype == "bfloat16" else "int16")


@pytest.mark.parametrize(("name", "mode"), [("FLOAT", "float"), ("INT32", "int32"), ("", "int16")])
def test_xpu_fc_alone_follows_the_environment(monkeypatch, name, mode):
    monkeypatch.setenv(f"XPU_PADDLE_FC_{name}", "1")
    rng = np.random.default_rng(0)
    x, w, bias = rng.normal(size=(2, 3, 50, 6)), rng.normal(size=(300, 5)), rng.normal(size=5)
    y = compat.xpu_fc(*map(paddle.to_tensor, (x, w, bias)), in_num_col_dims=2, activation="relu")
    rows = x.reshape(2, 3, 300)
    np.testing.assert_array_equal(y, ol.linear(rows, w, bias, activation="relu", compute=mode))
    np.testing.assert_array_equal(ol.linear(rows, w), ol.linear(rows, w, compute="float"))


def attend(x):
    offsets, columns = paddle.to_tensor([[[0, 1, 3]]]), paddle.to_tensor([[[0, 0, 1]]])
    return compat.sparse_attention(x, x, x, offsets, columns)


def attend_by_a_new_pattern(x):
    return ol.sparse_attention(x, x, x, ol.Pattern.causal(2) | ol.Pattern.window(2, 1))


def invert(x):
    return compat.inverse(x)


def project(x):
    return compat.xpu_fc(x, paddle.ones([4, 3]), in_num_col_dims=2)


@pytest.mark.parametrize("model", [attend, attend_by_a_new_pattern, invert, project])
def test_to_static_runs_a_call_between_its_graphs_and_a_static_program_is_refused(model, tmp_path):
    def results(function):
        x = paddle.to_tensor([[[[2.0, 1], [1, 3]]]], stop_gradient=False)
        y = function(x)
        return y.tolist(), paddle.grad(y.sum(), x)[0].tolist()

    assert results(paddle.jit.to_static(model, full_graph=False, backend=None)) == results(model)
    refusal = r"is of a static graph, .* paddle\.jit\.save"
    inputs = [paddle.static.InputSpec([None, 1, 2, 2])]
    with pytest.raises(TypeError, match=refusal):
        paddle.jit.save(paddle.jit.to_static(model, inputs, full_graph=True), str(tmp_path / "m"))
    paddle.enable_static()
    try:
        with (
            paddle.static.program_guard(paddle.static.Program()),
            pytest.raises(TypeError, match=refusal),
        ):
            model(paddle.static.data("x", [-1, 1, 2, 2]))
    finally:
        paddle.disable_static()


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
