import functools
import mmap
import weakref
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import oarlock as ol
from cases import CASES, PATTERN, assert_gradients, finite_differences, weights_like
from oarlock._frameworks import paddle_bridge
from peaks import assert_a_constant_bias_costs_no_gradient


def tensors(arrays):
    return [paddle.to_tensor(x, stop_gradient=False) for x in arrays]


def loss_of(y):
    total = (y * paddle.to_tensor(weights_like(y))).sum()
    return paddle.real(total) if total.is_complex() else total


@pytest.mark.parametrize("mode", [paddle.enable_grad, paddle.no_grad])
def test_results_have_the_bits_of_numpys(case, mode):
    with mode():
        y = case.function(*tensors(case.inputs()))
    assert y.stop_gradient == (mode is paddle.no_grad)
    np.testing.assert_array_equal(y.numpy(), case.function(*case.inputs()), strict=True)


def test_gradients_match_finite_differences(case):
    inputs = tensors(case.inputs())
    loss_of(case.function(*inputs)).backward()
    assert_gradients([x.grad for x in inputs], finite_differences(case.function, case.inputs()))


def test_a_second_derivative_is_right_or_refused(case):
    def gradient_at(*inputs):
        y = case.function(*inputs)
        return paddle.grad(loss_of(y * y), inputs[0], create_graph=True)[0]

    inputs = tensors(case.inputs())
    if inputs[0].is_complex():
        pytest.skip("Paddle's own `real`, which makes the loss, has no second derivative")
    if not case.twice:
        with pytest.raises(Exception, match=r"_backward: .* has no second derivative"):
            loss_of(gradient_at(*inputs)).backward()
        return
    expected = finite_differences(lambda *xs: gradient_at(*tensors(xs)).numpy(), case.inputs())
    assert_gradients(paddle.grad(loss_of(gradient_at(*inputs)), inputs), expected)


@pytest.mark.parametrize(("place", "name"), list(enumerate(["q", "k", "v", "out"])))
def test_a_change_in_place_before_the_backward_pass_is_noticed(place, name):
    inputs = [x * 1 for x in tensors(CASES["attention"].inputs())]
    out = ol.sparse_attention(*inputs, PATTERN)
    [*inputs, out][place].scale_(2)
    with pytest.raises(Exception, match=f"sparse_attention: {name} was modified in place"):
        out.sum().backward()


def test_a_hook_may_keep_the_saved_tensors_elsewhere():
    x, w = tensors([np.ones((2, 3)), np.ones((3, 4))])
    with paddle.autograd.saved_tensors_hooks(lambda saved: saved.numpy(), paddle.to_tensor):
        y = ol.linear((x * 1).scale_(2), w)
    y.sum().backward()
    assert w.grad.tolist() == [[4] * 4] * 3


def test_paddles_default_type_does_not_matter(request):
    request.addfinalizer(lambda: paddle.set_default_dtype("float32"))
    x, w = tensors([np.ones((2, 3)), np.ones((3, 4))])
    paddle.set_default_dtype("float16")
    ol.linear(x, w).sum().backward()
    assert w.grad.tolist() == [[2] * 4] * 3


def test_a_gradient_for_only_some_of_the_inputs_and_none_left_behind():
    x, w = tensors([np.ones((2, 3)), np.ones((3, 4))])
    y = ol.linear(x * 1, w)
    assert paddle.grad(y.sum(), w, retain_graph=True)[0].tolist() == [[2] * 4] * 3
    (2 * y).sum().backward()
    assert x.grad.tolist() == [[8] * 3] * 2


def test_a_retained_graph_serves_any_number_of_passes():
    (x,) = tensors([[[2.0]]])
    y = ol.inverse(x)
    for _ in range(2):
        y.backward(retain_graph=True)
    assert paddle.grad(y, x, retain_graph=True)[0].item() == -0.25
    y.backward()
    assert x.grad.item() == -0.75
    with pytest.raises(Exception, match="retain_graph=True"):
        y.backward()


def test_a_backward_pass_frees_what_was_saved_though_the_loss_lives_on():
    (x,) = tensors([np.ones(3)])
    array = np.full(3, 2.0)
    saved = weakref.ref(array)
    loss = ol.multiply(x, paddle.Tensor(value=array, place=x.place, zero_copy=True)).sum()
    del array
    loss.backward(retain_graph=True)
    assert saved() is not None
    loss.backward()
    assert saved() is None


def test_an_output_has_its_own_gradient_and_hooks():
    (x,) = tensors([np.ones((2, 3))])
    y = ol.multiply(x, 3)
    assert paddle.grad((2 * y).sum(), y, retain_graph=True)[0].tolist() == [[2] * 3] * 2
    y.register_hook(lambda grad: 5 * grad)
    y.backward()
    assert x.grad.tolist() == [[15] * 3] * 2


def test_a_pass_that_failed_halfway_leaves_nothing_behind():
    inputs = tensors(CASES["attention"].inputs())
    out, lse = ol.sparse_attention(*inputs, PATTERN, return_lse=True)
    expected = paddle.grad(out.sum(), inputs[0], retain_graph=True)[0].tolist()
    late = functools.reduce(paddle.add, [out] * 20)
    hook = out.register_hook(lambda _: 1 / 0)
    with pytest.raises(Exception, match="division by zero"):
        (late.sum() + lse.sum()).backward(retain_graph=True)
    hook.remove()
    assert paddle.grad(out.sum(), inputs[0])[0].tolist() == expected


def test_an_output_with_no_gradient_may_steer_a_loss_but_not_be_one(ops):
    (x,) = tensors([[3.0]])
    y, square = ops.double_and_square(x)
    (paddle.where(square > 1, y, 0 * y) * square.detach()).backward(retain_graph=True)
    assert x.grad.item() == 18
    for loss in (square, y + square):
        with pytest.raises(Exception, match="double_and_square: the loss depends on square"):
            loss.backward(retain_graph=True)


def test_the_backward_pass_sees_operands_that_were_refilled_or_replaced_as_they_were():
    (x,), array, tensor = tensors([[1.0]]), np.float32([2]), paddle.to_tensor([3.0])
    y = ol.multiply(ol.multiply(x, array), tensor)
    array[:], tensor.data = 0, paddle.zeros([1])
    y.backward()
    assert x.grad.item() == 6


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_recomputation_drops_the_same_pairs(is_reentrant):
    def attend(v):
        return ol.sparse_attention(x, x, v * 2, PATTERN, dropout=0.5)

    x, (v,) = paddle.ones([6, 1], "float64"), tensors([np.eye(6)])
    weights = recompute(attend, v, use_reentrant=is_reentrant)
    weights.backward(paddle.eye(6, dtype="float64"))
    np.testing.assert_allclose(v.grad, weights.T.numpy(), atol=1e-12)


@pytest.mark.parametrize("creates_graph", [False, True])
def test_a_backward_pass_records_only_if_it_is_asked_to(creates_graph):
    inputs = tensors(CASES["attention"].inputs())
    out, lse = ol.sparse_attention(*inputs, PATTERN, return_lse=True)
    with mock.patch.object(paddle_bridge, "record", wraps=paddle_bridge.record) as record:
        for loss in (out.sum(), out.sum() + lse.sum()):
            paddle.grad(loss, inputs, retain_graph=True, create_graph=creates_graph)
    assert record.call_count == 2 * creates_graph


@pytest.mark.parametrize("dtype", ["bool", "int32", "int64"])
def test_integers_that_were_cast_from_a_trainable_tensor_are_constants(dtype):
    q, keys, pairs = tensors([np.ones((2, 1)), [1.0, 0], np.tri(2)])
    pattern = ol.Pattern.from_mask(pairs.astype(dtype))
    ol.sparse_attention(q, q, q, pattern, key_mask=keys.astype(dtype)).sum().backward()
    assert (pattern, q.grad.tolist()) == (ol.Pattern.causal(2), [[2], [0]])
    assert ol.add(keys.astype(dtype), ol.Csr.from_dense([0, 5])).tolist() == [1, 5]


def test_numpys_bfloat16_comes_along_as_a_constant():
    x, w = paddle.ones([1, 2]).astype("bfloat16"), np.array([[1.5, 2]], ml_dtypes.bfloat16).T
    assert ol.linear(x, w).astype("float32").tolist() == [[3.5]]
    with pytest.raises(TypeError, match="add: a is bfloat16, but a tensor in a list must be"):
        ol.add([x], 1)


def test_paddle_may_pose_as_pytorch(python):
    code = """
        import paddle
        paddle.compat.enable_torch_proxy()
        import numpy as np, oarlock as ol, torch
        x = torch.ones(2, 1, requires_grad=True)
        ol.sparse_attention(x, x, x, ol.Pattern.causal(2), dropout=1e-9).sum().backward()
        print(x.grad.flatten().tolist(), ol.add(x.detach(), ol.Csr.from_dense([[0], [1]])).tolist())
        print(ol.linear(np.ones(1), ol.pack_weight([[2.0]]), alpha=np.float64(2)).tolist())"""
    assert python(code) == "[1.5, 0.5] [[1.0], [2.0]]\n[4.0]\n"


def test_memory_does_not_grow_from_step_to_step():
    (x,) = tensors([np.eye(1024)])
    peaks = []
    for step in range(40):
        y = ol.inverse(ol.multiply(x * 1, x))
        if step % 2:
            y.sum().backward()
        peaks.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)
    assert peaks[-1] - peaks[9] < 10 * x.numpy().nbytes


def test_a_constant_bias_costs_no_gradient(python):
    step = """
        import paddle
        q, bias = paddle.to_tensor(q, stop_gradient=False), paddle.to_tensor(bias)
        def step(trains_bias):
            bias.stop_gradient = not trains_bias
            ol.sparse_attention(q, q, q, pattern, bias=bias).sum().backward()"""
    assert_a_constant_bias_costs_no_gradient(python, step)


def test_one_tensor_may_be_given_several_times():
    def attend(x):
        return ol.sparse_attention(x, x, x, PATTERN)

    inputs = CASES["attention"].inputs()[:1]
    (x,) = tensors(inputs)
    assert_gradients(paddle.grad(loss_of(attend(x)), x), finite_differences(attend, inputs))


def test_tensors_are_read_where_they_lie(ops):
    x = paddle.ones([4, 6])[1:].T
    assert ops.as_it_lies(x).tolist()[:2] == [x.data_ptr(), 1]


def test_lists_and_empty_tensors(ops):
    a, b = tensors([np.ones((2, 3), np.float32), np.ones((0, 3), np.float32)])
    y, ends = ops.concat([b, a])
    (y * 3).sum().backward()
    assert (ends.tolist(), a.grad.tolist()) == ([0, 2], [[3] * 3] * 2)


def test_an_output_of_integers_is_a_constant_even_with_no_backward_operator(ops):
    (x,) = tensors([np.ones((2, 3), np.float32)])
    assert ops.as_it_lies(x).stop_gradient


def test_a_gradient_that_would_be_lost_is_refused():
    (x,) = tensors([np.ones((1, 1))])
    sparse = ol.Csr.from_dense([[1.0]])
    for a, b in [([x[0]], 1), ([[x[0, 0]]], 1), (x, sparse), ([x[0]], sparse)]:
        with pytest.raises(TypeError, match=r"add: a needs a gradient, but a tensor .* gets none"):
            ol.add(a, b)
        with paddle.no_grad():
            assert ol.add(a, b).tolist() == [[2]]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
def test_numpys_unsigned_integers_come_along_as_constants(dtype):
    assert ol.multiply(paddle.ones([2]), np.array([3, 4], dtype)[::-1]).tolist() == [4, 3]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision(dtype):
    x = paddle.ones([6, 4]).astype(dtype)
    x.stop_gradient = False
    out = ol.sparse_attention(x, x, x, PATTERN)
    out.astype("float32").sum().backward()
    assert (out.dtype, x.grad.dtype) == (x.dtype, x.dtype)
    assert out.astype("float32").tolist() == [[1] * 4] * 6


def test_a_layers_parameters_learn():
    layer = paddle.nn.Linear(4, 2)
    optimiser = paddle.optimizer.SGD(0.1, parameters=layer.parameters())
    for _ in range(30):
        loss = (
            ol.linear(paddle.ones([3, 4]), layer.weight, layer.bias, compute="int16") ** 2
        ).mean()
        loss.backward()
        optimiser.step()
        optimiser.clear_grad()
    assert float(loss) < 1e-6


def test_bad_input_is_named():
    x = paddle.eye(2)
    with pytest.raises(TypeError, match="add: b is sparse, but a tensor of Paddle's must be dense"):
        ol.add(x, x.to_sparse_csr())
    with pytest.raises(TypeError, match="add: out is given"):
        ol.add(x, x, out=x)
    with pytest.raises(ol.SingularMatrixError):
        ol.inverse(*tensors([np.ones((2, 2))]))


def test_to_static_runs_a_call_between_its_graphs_and_cannot_hold_one():
    def model(x):
        return ol.inverse(2 * x) + 1

    assert paddle.jit.to_static(model, full_graph=False, backend=None)(paddle.eye(1)).item() == 1.5
    paddle.enable_static()
    try:
        with pytest.raises(TypeError, match="inverse: a is of a static graph"):
            model(paddle.static.data("x", [1, 1]))
    finally:
        paddle.disable_static()
