import gc
import itertools
import weakref

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx

import oarlock as ol
from cases import HEADS, PACKED, PATTERN, weights_like


def tensors(arrays, requires_grad=True):
    return [torch.from_numpy(x).requires_grad_(requires_grad) for x in arrays]


def randn(*shapes, **options):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, **options) for shape in shapes]


def loss_of(y):
    return torch.real((y * torch.from_numpy(np.asarray(weights_like(y)))).sum())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_results_have_the_bits_of_numpys(case, mode):
    inputs = tensors(case.inputs())
    with mode():
        y = case.function(*inputs)
    assert y.requires_grad == (mode is torch.enable_grad)
    assert y.is_inference() == (mode is torch.inference_mode)
    np.testing.assert_array_equal(y.detach().numpy(), case.function(*case.inputs()), strict=True)


def test_gradients_match_finite_differences(case):
    assert gradcheck(case.function, tensors(case.inputs()))


def test_a_gradient_may_arrive_sparse_or_as_zeros_with_no_memory():
    (x,) = randn((3, 2), requires_grad=True)
    rows = torch.nn.functional.embedding(torch.tensor([1]), ol.multiply(x, 2), sparse=True)
    assert torch.autograd.grad(rows.sum(), x)[0].tolist() == [[0, 0], [2, 2], [0, 0]]
    for other in (2, torch.ones(3, 2).to_sparse_csr()):
        assert not torch.autograd.grad(ol.add(other, x).sgn().sum(), x)[0].any()
    assert ol.add(torch._efficientzerotensor(1), 1).tolist() == [1]
    packed = ol.pack_weight(torch._efficientzerotensor(2, 2))
    assert ol.linear(torch.ones(2), packed).tolist() == [0, 0]


def test_a_huge_integer_goes_only_with_floats():
    assert ol.add(torch.ones(1), 2**64).tolist() == [2.0**64]
    with pytest.raises(ValueError, match="add: b has 65 bits"):
        ol.add(torch.ones(1, dtype=torch.int64), 2**64)


def test_a_tangent_is_refused_and_never_dropped():
    x = torch.ones(2, 2)
    sparse = x.to_sparse_csr()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        with pytest.raises(TypeError, match="linear: alpha is traced or needs a gradient"):
            ol.linear(x, x, alpha=dual[0, 0])
        for other, out in [(sparse, None), (x, torch.empty(2, 2))]:
            with pytest.raises(NotImplementedError, match=r"add: b is under .* forward-mode"):
                ol.add(other, dual, out=out)
        assert ol.add(sparse, x).tolist() == [[2, 2]] * 2
    for transform in (torch.func.grad, torch.vmap):
        with pytest.raises(NotImplementedError, match=r"add: .* is under torch\.func"):
            transform(lambda x: ol.add(sparse, x).sum())(x)


def test_numbers_are_read_as_they_are_without_gradients():
    x = torch.ones((), requires_grad=True)
    assert ol.multiply(x, 1e300).isinf()
    assert [each.item() for each in ol.multiply_backward(3.0, x, 2 * x)] == [6, 3]


def test_a_jacobian_by_batched_gradients():
    x, w = randn((4,), (4, 3))
    jacobian = torch.autograd.functional.jacobian(lambda x: ol.linear(x, w), x, vectorize=True)
    assert torch.equal(jacobian, w.T)


def test_a_second_derivative_is_right_or_refused(case):
    inputs = tensors(case.inputs())
    if case.twice:
        assert gradgradcheck(case.function, inputs)
        return
    gradient, *_ = torch.autograd.grad(
        loss_of(case.function(*inputs) ** 2), inputs, create_graph=True
    )
    with pytest.raises(NotImplementedError, match=r"_backward: .* has no second derivative"):
        loss_of(gradient).backward()


def test_vmap_matches_a_loop_for_each_choice_of_mapped_inputs(case):
    batches = tensors(case.inputs(3), requires_grad=False)
    for mapped in list(itertools.product([True, False], repeat=len(batches)))[:-1]:
        pairs = list(zip(batches, mapped, strict=True))
        inputs = [x.movedim(0, -1) if own else x[0] for x, own in pairs]
        found = torch.vmap(case.function, tuple(-1 if own else None for own in mapped))(*inputs)
        expected = [case.function(*(x[i if own else 0] for x, own in pairs)) for i in range(3)]
        torch.testing.assert_close(found, torch.stack(expected), rtol=1e-12, atol=1e-12)


def test_gradients_for_each_example_and_through_vmap(case):
    batches = tensors(case.inputs(2))

    def loss(*inputs):
        return loss_of(case.function(*inputs))

    expected = torch.autograd.grad(sum(loss(*(x[i] for x in batches)) for i in range(2)), batches)
    for_each = torch.vmap(torch.func.grad(loss, tuple(range(len(batches)))))(*batches)
    through = torch.autograd.grad(torch.vmap(loss)(*batches).sum(), batches)
    torch.testing.assert_close(for_each, expected)
    torch.testing.assert_close(through, expected)


def test_vmap_over_nothing_and_over_vmap():
    assert torch.vmap(ol.linear)(torch.ones(0, 2, 4), torch.ones(0, 4, 3)).shape == (0, 2, 3)
    (x,) = randn((2, 3, 6, 4))
    nested = torch.vmap(torch.vmap(lambda x: ol.sparse_attention(x, x, x, PATTERN)))(x)
    torch.testing.assert_close(nested, ol.sparse_attention(x, x, x, PATTERN))


@pytest.mark.parametrize("compute", ["int8", "int16", "int32", "int32_ll"])
def test_integer_modes_pass_gradients_straight_through(compute):
    x, w, bias = randn((5, 40), (40, 7), (7,), requires_grad=True)
    (grad,) = randn((5, 7))
    y = ol.linear(x, w, bias, compute=compute, alpha=2)
    expected = 2 * grad @ w.T, 2 * x.T @ grad, grad.sum(0)
    torch.testing.assert_close(torch.autograd.grad(y, (x, w, bias), grad), expected)


def test_lists_and_outputs_that_are_left_out(ops):
    xs = randn((2, 3), (0, 3), (4, 3), requires_grad=True)
    y, ends = ops.concat([xs[0], xs[1], xs[2].detach()])
    assert ends.tolist() == [2, 2, 6]
    (y * torch.arange(6)[:, None]).sum().backward()
    assert (xs[0].grad.tolist(), xs[2].grad) == ([[0, 0, 0], [1, 1, 1]], None)
    assert ops.affine_backward(y.detach()) is None
    (sums,) = ops.add_each([torch.ones(2).double()], [np.ones(2)])
    assert sums.tolist() == [2, 2]


def test_a_gradient_that_the_definition_lacks_is_an_error(ops):
    x, gain = randn((2, 3), (3,), requires_grad=True)
    with pytest.raises(
        NotImplementedError, match=r"affine: x needs a gradient, but .* no output dx"
    ):
        ops.affine(x, gain).sum().backward()
    with pytest.raises(NotImplementedError, match=r"positives: x needs .* no backward operator$"):
        ops.positives(x).sum().backward()
    with pytest.raises(NotImplementedError, match="linear: forward-mode"):
        torch.func.jvp(ol.linear, (torch.eye(2),) * 2, (torch.eye(2),) * 2)
    with pytest.raises(TypeError, match="linear: alpha is traced or needs a gradient"):
        ol.linear(x, x.T, alpha=gain[0])


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_loss_on_an_output_with_no_gradient_is_refused_and_one_beside_it_is_not(ops, backend):
    def call(x):
        return ops.double_and_square(x)

    function = torch.compile(call, fullgraph=True, backend=backend) if backend else call
    x = torch.tensor([3.0], requires_grad=True)
    double, square = function(x)
    assert torch.autograd.grad(double * square.detach(), x)[0].item() == 18
    with pytest.raises(NotImplementedError, match="the loss depends on square, which has no"):
        sum(function(x)).backward()


def test_an_output_with_no_gradient_is_refused_under_transforms(ops):
    def square(x):
        return ops.double_and_square(x)[1]

    for derive in (
        torch.func.jacrev(square),
        lambda x: torch.autograd.functional.jvp(square, x, x),
    ):
        with pytest.raises(NotImplementedError, match="the loss depends on square"):
            derive(torch.ones(2))


def test_columns_that_tie_share_rconds_gradient():
    a = torch.tensor([[2.0, 0.0, 0.0], [0.0, -2.0, 0.0], [0.0, 0.0, 1.0]], requires_grad=True)
    ol.inverse_ex(a).rcond.backward()
    assert torch.equal(a.grad, torch.tensor([-0.125, 0.125, 0.5]).diag())


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_custom_operator_refuses_a_tangent(requires_grad):
    import oarlock.torch  # noqa: F401

    a = torch.tensor([[2.0]], requires_grad=requires_grad)
    with pytest.raises(NotImplementedError, match="inverse: forward-mode"):
        torch.func.jvp(torch.ops.oarlock.inverse, (a,), (a,))
    with forward_ad.dual_level():
        assert torch.ops.oarlock.inverse(a).item() == 0.5
        with pytest.raises(NotImplementedError, match="linear: forward-mode"):
            torch.ops.oarlock.linear(a, forward_ad.make_dual(a, a))


@pytest.mark.parametrize("way", ["eager", "sparse", "aot_eager"])
def test_a_numpy_array_may_be_filled_again_before_the_backward_pass(way):
    x, buffer = torch.ones(2, 2, requires_grad=True), np.full((2, 2), 3, np.float32)
    multiply = (
        torch.compile(ol.multiply, fullgraph=True, backend=way) if "aot" in way else ol.multiply
    )
    y = multiply(x.to_sparse_csr() if way == "sparse" else x, buffer)
    buffer[:] = 7
    y.to_dense().sum().backward()
    assert x.grad.tolist() == [[3, 3]] * 2


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_numpy_array_may_be_filled_again_after_vmap(backend):
    x, buffer = torch.ones(2, 2, requires_grad=True), np.full(2, 3, np.float32)

    def multiply(x):
        return torch.vmap(lambda row: ol.multiply(row, buffer))(x)

    y = (torch.compile(multiply, fullgraph=True, backend=backend) if backend else multiply)(x)
    buffer[:] = 7
    y.sum().backward()
    assert x.grad.tolist() == [[3, 3]] * 2


def test_a_list_of_traced_tensors_is_not_taken_for_a_constant():
    def multiply(x):
        return ol.linear(x, [x[0], x[1]])

    assert multiply(torch.ones(2, 2)).tolist() == [[2, 2]] * 2
    with pytest.raises(TypeError, match="linear: w is traced"):
        make_fx(multiply)(torch.ones(2, 2))


def test_a_broadcast_numpy_array_is_not_copied_in_full():
    x = torch.ones(1, 1, requires_grad=True)
    y = ol.multiply(x, np.broadcast_to(np.float32([1, 2]), (1000, 2)))
    assert y.grad_fn.saved_tensors[1].untyped_storage().nbytes() == 8


@pytest.mark.parametrize("changed", range(4))
def test_a_change_in_place_before_the_backward_pass_is_noticed(changed):
    inputs = [x * 1 for x in randn(*HEADS, requires_grad=True)]
    out = ol.sparse_attention(*inputs, PATTERN)
    [*inputs, out][changed].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_only_what_the_backward_pass_reads_is_kept():
    a = torch.eye(3, requires_grad=True) * 2
    y, alive = ol.inverse(a), weakref.ref(a)
    a.zero_()
    del a
    assert alive() is None
    y.sum().backward()


def test_a_pattern_lives_until_the_backward_pass_and_no_longer():
    (x,) = randn((6, 4), requires_grad=True)
    pattern = ol.Pattern.causal(6)
    token = weakref.ref(pattern._ticket.token)
    out = ol.sparse_attention(x, x, x, pattern)
    del pattern
    gc.collect()
    out.sum().backward()
    assert x.grad.isfinite().all()
    assert token() is None


def test_a_pattern_outlives_hooks_that_save_copies():
    (x,) = randn((6, 4), requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        out = ol.sparse_attention(x, x, x, ol.Pattern.causal(6))
    out.sum().backward()
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_tensors_are_read_where_they_lie(ops, requires_grad):
    x = torch.ones(4, 6, requires_grad=requires_grad)[:, 1:].T
    assert ops.as_it_lies(x)[:2].tolist() == [x.data_ptr(), 1]


def misaligned(x):
    data = bytearray(b"\0" + x.numpy().tobytes())
    return torch.frombuffer(data, dtype=x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: x.conj().resolve_conj().conj(),
        lambda x: (-x)._neg_view(),
        lambda x: x.mT.contiguous().mT,
        torch.nn.Parameter,
        misaligned,
    ],
)
def test_any_view_gives_the_same_bits(disguise):
    (a,) = randn((2, 3, 3), dtype=torch.complex64)
    assert torch.equal(ol.inverse(disguise(a)), ol.inverse(a))


def test_numpys_arrays_come_along_as_constants():
    x, w = randn((2, 4), (4, 3), requires_grad=True)
    fixed = np.flip(np.flip(x.detach().numpy()).copy())
    fixed.flags.writeable = False
    ol.linear(fixed, w).sum().backward()
    torch.testing.assert_close(w.grad, x.sum(0)[:, None].expand(4, 3))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("other", "kind", "text"),
    [
        (torch.ones(4, 3, device="meta"), ol.DeviceError, "w is on meta, but x is on cpu"),
        (torch.ones(5, 3), ValueError, r"w's number of input features \(K\) is 5"),
        (torch.ones(4, 3).double(), TypeError, "w is float64, but x is float32"),
        (torch.ones(4, 3).to(torch.float8_e5m2), TypeError, "w is float8_e5m2, but must be"),
        (torch.ones(4, 3).to_sparse(), TypeError, "w is torch.sparse_coo, but must be a dense"),
        (torch.ones([1] * 17), ValueError, "w has 17 dimensions"),
        (PATTERN, TypeError, "w is a Pattern, but must be an array"),
        (PACKED, TypeError, "w was packed from float64, but x is float32"),
        (None, TypeError, "w is missing"),
        ("w", TypeError, "w is a str"),
    ],
)
def test_bad_input_is_named(other, kind, text, requires_grad):
    with pytest.raises(kind, match=f"^linear: {text}"):
        ol.linear(torch.ones(2, 4, requires_grad=requires_grad), other)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    "kind", [ol.SingularMatrixError, np.linalg.LinAlgError, torch.linalg.LinAlgError]
)
def test_a_singular_matrix_raises_every_librarys_error(kind, requires_grad):
    with pytest.raises(kind, match="inverse: the matrix"):
        ol.inverse(torch.zeros(2, 2, requires_grad=requires_grad))


def test_subnormals_count_whatever_the_callers_mode():
    tiny = torch.full((300, 300), 1e-40)
    expected = ol.multiply(tiny, 2), ol.linear(tiny, ol.pack_weight(torch.ones(300, 2), "int32"))
    try:
        torch.set_flush_denormal(True)
        found = ol.multiply(tiny, 2), ol.linear(tiny, ol.pack_weight(torch.ones(300, 2), "int32"))
        stored = ol.RowSparse.from_dense(tiny).nnz
        callers = tiny[0, 0] * 2
    finally:
        torch.set_flush_denormal(False)
    assert (stored, callers.item(), expected[0].all().item()) == (300 * 300, 0, True)
    assert all(map(torch.equal, found, expected))


def test_the_flop_counter_counts_the_products(python):
    code = """
        import torch, oarlock as ol
        from torch.utils.flop_counter import FlopCounterMode
        def count(call):
            with FlopCounterMode(display=False) as counter:
                y = call()
                forward = counter.get_total_flops()
                y.sum().backward()
            print(forward, counter.get_total_flops() - forward)
        q, k, v = (torch.ones(2, h, 6, d, requires_grad=True) for h, d in [(4, 8), (2, 8), (2, 3)])
        count(lambda: ol.sparse_attention(q, k, v, ol.Pattern.causal(6)))
        count(lambda: ol.linear(q, ol.pack_weight(torch.ones(8, 5))))
        import oarlock.torch
        count(lambda: oarlock.torch.Linear(8, 5, compute="int8")(q))"""
    pairs, product = 2 * 4 * 21, 2 * (2 * 4 * 6) * 8 * 5
    attention = [2 * pairs * (8 + 3), 2 * pairs * (3 * 8 + 2 * 3)]
    assert list(map(int, python(code).split())) == [
        *attention,
        product,
        product,
        product,
        2 * product,
    ]


def test_meta_tensors_give_shapes_alone():
    q, k, v = (torch.empty(shape, device="meta", dtype=torch.bfloat16) for shape in HEADS)
    out, lse = ol.sparse_attention(q, k, v, PATTERN, return_lse=True)
    assert (out.is_meta, out.shape, lse.dtype) == (True, (2, 2, 6, 2), torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_float32_rounded(dtype):
    halves = [x.to(dtype).requires_grad_() for x in randn(*HEADS, (2, 5))]
    singles = [x.detach().float().requires_grad_() for x in halves]
    results = []
    for q, k, v, w in (halves, singles):
        y = ol.linear(ol.sparse_attention(q, k, v, PATTERN), w)
        results.append([y, *torch.autograd.grad(y.sum(), (q, k, v, w))])
    for half, single in zip(*results, strict=True):
        assert half.dtype == dtype
        assert (half - single).norm() < 4 * torch.finfo(dtype).eps * single.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_lowers_what_has_half_kernels_and_raises_the_rest(dtype, leaky_relu):
    x, w = randn((6, 6), (6, 6), requires_grad=True)
    with torch.autocast("cpu", dtype):
        y = ol.linear(x, w)
        out = ol.sparse_attention(x, y, y, PATTERN)
        packed = ol.linear(y, ol.pack_weight(w.detach(), "int8"))
        others = ol.inverse(y), ol.multiply(y, 2), leaky_relu(y)
        assert ol.linear(x.double(), w.double()).dtype == torch.float64
    assert [each.dtype for each in (y, out, packed, *others)] == [dtype] * 3 + [torch.float32] * 3
    assert torch.equal(y, ol.linear(x.to(dtype), w.to(dtype)))
    (out.sum() + packed.sum()).backward()
    assert (x.grad.dtype, w.grad.dtype) == (torch.float32, torch.float32)
    for refuses in (
        ol.inverse,
        lambda y: ol.multiply(y, 2),
        lambda y: ol.add(y.detach(), x.detach()),
    ):
        with pytest.raises(TypeError, match=r"a is b?float16"):
            refuses(y)


def test_autocast_raises_what_goes_with_a_sparse_operand():
    x = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"):
        y = ol.multiply(torch.eye(2).to_sparse_csr(), x @ x)
    y.to_dense().sum().backward()
    assert (y.dtype, x.grad.tolist()) == (torch.float32, [[2, 2]] * 2)


def test_autocast_leaves_a_second_derivative_in_float32():
    second = torch.func.jacrev(torch.func.jacrev(ol.inverse))
    a = torch.eye(2) + 0.1234
    with torch.autocast("cpu"):
        found = second(a)
    assert torch.equal(found, second(a))


def test_kernels_run_on_pytorchs_threads_and_on_our_own_after_a_fork(python):
    code = """
        import os, torch, oarlock as ol
        count = lambda: len(os.listdir("/proc/self/task"))
        ol.set_num_threads(4)
        torch.set_num_threads(4)
        x = torch.randn(8, 512, 32).exp()
        pattern, before = ol.Pattern.causal(512), count()
        out = ol.sparse_attention(x, x, x, pattern)
        ol.multiply(x, x, out=torch.empty_like(x))
        borrowed = count()
        if (child := os.fork()) == 0:
            again = ol.sparse_attention(x, x, x, pattern)
            os._exit(int(not (again.numpy() == out.numpy()).all()))
        forked = count()  # OpenBLAS ends its threads at a fork.
        ol.sparse_attention(*[x.numpy()] * 3, pattern)
        print(borrowed - before, count() - forked, os.waitpid(child, 0)[1])"""
    assert python(code) == "0 3 0\n"


def test_a_data_loaders_worker_keeps_to_its_number_of_threads(python):
    code = """
        import os, numpy as np, torch, oarlock as ol
        def threads_started(items):
            before, x = len(os.listdir("/proc/self/task")), np.ones((8, 512, 32), np.float32)
            for each in (x, torch.from_numpy(x)):
                ol.sparse_attention(each, each, each, ol.Pattern.causal(512))
            return len(os.listdir("/proc/self/task")) - before, ol.num_threads()
        ol.set_num_threads(6)
        for prepare in (None, lambda _: torch.set_num_threads(3)):
            options = dict(num_workers=1, collate_fn=threads_started, worker_init_fn=prepare)
            print(*torch.utils.data.DataLoader([0], **options, multiprocessing_context="fork"))"""
    assert python(code) == "(0, 1)\n(2, 3)\n"
