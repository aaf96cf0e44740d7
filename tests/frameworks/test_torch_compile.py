import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import oarlock as ol
import oarlock.torch
from cases import PATTERN
from test_torch import randn, tensors


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def with_gradients(function, inputs):
    y = function(*inputs)
    return y, *torch.autograd.grad(y, inputs, torch.ones_like(y))


def compiled(function, backend="aot_eager"):
    """It raises if one program does not serve every call."""
    function = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    return torch._dynamo.config.patch(error_on_recompile=True)(lambda *xs: function(*xs))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "oarlock":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


def test_opcheck_passes_forward_and_backward(case):
    with Recorder() as recorder:
        with_gradients(case.function, tensors(case.inputs()))
    assert len(recorder.calls) >= 2
    for operator, arguments in recorder.calls:
        # Where a gradient is missing, asking for it is an error.
        learns = (
            case.twice or "_backward" not in operator.name()
        ) and "affine" not in operator.name()

        def copied(x, learns=learns):
            is_inexact = x.is_floating_point() or x.is_complex()
            return x.detach().clone().requires_grad_(learns and is_inexact and x.numel() > 0)

        torch.library.opcheck(
            operator, torch.utils._pytree.tree_map_only(torch.Tensor, copied, arguments)
        )


def test_a_whole_graph_gives_the_eager_results(case):
    inputs = tensors(case.inputs())
    function = compiled(case.function)
    torch.testing.assert_close(
        with_gradients(function, inputs), with_gradients(case.function, inputs)
    )


def test_new_shapes_and_patterns_need_no_new_program(leaky_relu):
    def model(x, w, pattern):
        h = leaky_relu(ol.linear(x, w, activation="gelu").sin(), 0.1)
        h = ol.sparse_attention(h, h, h, pattern, scale=0.3)
        gram = h.mT @ h + torch.eye(h.shape[-1])
        return ol.multiply(ol.inverse(gram), 3).cos()

    function = compiled(model, "inductor")
    for heads, length in [(2, 9), (3, 33), (7, 20)]:
        inputs = randn((heads, length, 5), (5, 4), requires_grad=True)
        pattern = ol.Pattern.window(length, heads)
        found = with_gradients(lambda *xs, own=pattern: function(*xs, own), inputs)
        torch.testing.assert_close(
            found, with_gradients(lambda *xs, own=pattern: model(*xs, own), inputs)
        )


def test_sizes_that_are_expressions_stay_symbolic(ops):
    def model(a, b):
        joined, ends = ops.concat([a, b])
        return ops.window_sums(joined[:, 0].double(), 2, width=3).flip(0), ends

    function = compiled(model)
    for rows in (5, 8, 13):
        inputs = randn((rows, 3), (rows + 2, 3))
        torch.testing.assert_close(function(*inputs), model(*inputs))


def test_shapes_that_a_rule_or_the_data_settles(ops):
    def model(x):
        return ops.positives(x) * 2, ops.sizes_without(x, 0)

    function = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in randn((4, 5), (6, 7)):
        torch.testing.assert_close(function(x), model(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_with_autocast_and_a_scale_from_the_shape(mode):
    packed = ol.pack_weight(np.ones((4, 2), np.float32), "int8")

    def model(x):
        with torch.autocast("cpu"):
            return ol.linear(ol.sparse_attention(x, x, x, PATTERN, scale=1 / x.shape[-1]), packed)

    function = compiled(model)
    with mode():
        for x in randn((2, 6, 4), (3, 6, 4)):
            assert torch.equal(function(x), model(x))


def test_vmap_compiles():
    function = compiled(torch.vmap(lambda x: ol.sparse_attention(x, x, x, PATTERN)))
    (x,) = randn((3, 6, 4))
    torch.testing.assert_close(function(x), ol.sparse_attention(x, x, x, PATTERN))


def test_sparse_operands_and_out_break_the_graph_and_still_work():
    def model(x, sparse):
        y = ol.multiply(sparse, x.sin()).to_dense()
        return ol.add(y, 1, out=y).cos()

    (x,) = randn((3, 3))
    sparse = torch.eye(3).to_sparse_csr()
    torch.testing.assert_close(
        torch.compile(model, backend="aot_eager")(x, sparse), model(x, sparse)
    )


def test_a_pattern_that_is_made_inside_breaks_the_graph_and_still_works():
    def model(x):
        edges = ol.Pattern.from_edges(torch.arange(6), x.argmax(1), x.shape[0])
        return ol.sparse_attention(x, x, x.sin(), edges | PATTERN)

    (x,) = randn((6, 3))
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(x), model(x))


def test_export_records_the_call():
    module = oarlock.torch.SparseAttention(PATTERN)
    first, second = randn((6, 4), (6, 4))
    traced = torch.export.export(module, (first,) * 3).module()
    assert torch.equal(traced(second, second, second), module(second, second, second))


def test_a_token_of_another_process_is_refused():
    x = torch.ones(6, 4)
    with pytest.raises(ValueError, match=r"pattern stands for a Pattern .* that is gone"):
        torch.ops.oarlock.sparse_attention(x, x, x, torch.tensor([[7]]))
