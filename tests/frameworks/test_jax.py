import ctypes
import gc
import itertools
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from jax.test_util import check_grads

import oarlock as ol
from cases import PATTERN, assert_gradients, finite_differences, weights_like
from oarlock import _core
from oarlock._frameworks import jax_ffi

MODES = pytest.mark.parametrize("mode", [lambda function: function, jax.jit], ids=["eager", "jit"])


@pytest.fixture(autouse=True)
def _use_64_bits():
    with jax.enable_x64():
        yield


def loss_of(function):
    def loss(*inputs):
        y = function(*inputs)
        return (y * weights_like(y)).sum().real

    return loss


@MODES
def test_results_have_the_bits_of_numpys(case, mode):
    y = mode(case.function)(*map(jnp.asarray, case.inputs()))
    assert isinstance(y, jax.Array)
    np.testing.assert_array_equal(np.asarray(y), case.function(*case.inputs()), strict=True)


@MODES
def test_gradients_match_finite_differences(case, mode):
    inputs = case.inputs()
    gradients = mode(jax.grad(loss_of(case.function), range(len(inputs))))(
        *map(jnp.asarray, inputs)
    )
    assert_gradients(map(np.conj, gradients), finite_differences(case.function, inputs))


def test_a_second_derivative_is_right_or_refused(case):
    inputs = tuple(map(jnp.asarray, case.inputs()))
    if case.twice:
        check_grads(jax.jit(case.function), inputs, order=2, modes=["rev"], eps=1e-6)
        return
    gradient = jax.grad(loss_of(lambda *xs: case.function(*xs) ** 2))
    with pytest.raises(NotImplementedError, match=r"_backward: .* has no second derivative"):
        jax.grad(loss_of(gradient))(*inputs)


def test_vmap_matches_a_loop_with_gradients(case):
    batches = list(map(jnp.asarray, case.inputs(2)))
    function = jax.value_and_grad(loss_of(case.function), range(len(batches)))
    for mapped in list(itertools.product([True, False], repeat=len(batches)))[:-1:3]:
        pairs = list(zip(batches, mapped, strict=True))
        inputs = [jnp.moveaxis(x, 0, -1) if own else x[0] for x, own in pairs]
        found = jax.jit(jax.vmap(function, [-1 if own else None for own in mapped]))(*inputs)
        for i in range(2):
            expected = function(*(x[i if own else 0] for x, own in pairs))
            for whole, one in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
                np.testing.assert_allclose(whole[i], one, rtol=1e-11, atol=1e-11)


def test_a_program_holds_one_custom_call_and_no_callback():
    x = jnp.ones((3, 6, 4))
    text = jax.jit(jax.vmap(lambda x: ol.sparse_attention(x, x, x, PATTERN))).lower(x).as_text()
    assert text.count("custom_call") == text.count("custom_call @oarlock") == 1
    assert "while" not in text


def test_it_works_inside_scan_and_checkpoint():
    def twice_inverted(a):
        return jax.lax.scan(jax.checkpoint(lambda x, _: (ol.inverse(x), None)), a, length=2)[
            0
        ].sum()

    np.testing.assert_allclose(jax.grad(twice_inverted)(jnp.eye(2) + 1), 1)


@MODES
def test_lists_rules_and_outputs_that_are_left_out(ops, mode):
    a, b = jnp.ones((2, 3), jnp.float32), jnp.ones((1, 3), jnp.float32)
    gradient = mode(jax.grad(lambda a: (ops.concat([b, a])[0] * jnp.arange(3)[:, None]).sum()))(a)
    assert gradient.tolist() == [[1, 1, 1], [2, 2, 2]]
    assert mode(ops.affine_backward)(a) is None
    assert mode(ops.sizes_without)(a).shape == (2,)


@MODES
def test_results_are_narrowed_where_jax_holds_32_bits(ops, mode):
    with jax.enable_x64(False):
        whole = jnp.array([[2, 0], [0, 4]])
        results = mode(lambda x: (ol.inverse(x), ol.divide(x, 8), ops.concat([x, x])[1]))(whole)
        assert [(x.dtype.name, x.tolist()) for x in results] == [
            ("float32", [[0.5, 0], [0, 0.25]]),
            ("float32", [[0.25, 0], [0, 0.5]]),
            ("int32", [2, 4]),
        ]


@MODES
def test_a_value_that_32_bits_cannot_hold_is_refused(mode):
    with jax.enable_x64(False):
        large, one = jnp.array([3_000_000_000], jnp.uint32), jnp.ones(1, jnp.int32)
        for function, x, culprit in [
            (lambda x: ol.add(x, 1), large, r"add: the result\[0\] is 3000000001"),
            (lambda x: ol.add(x, np.array([0, 2**32])), one, r"add: b\[1\] is 4294967296"),
            (lambda x: ol.add(x, [2**32]), one, r"add: b\[0\] is 4294967296"),
            (lambda x: ol.add(x, np.uint64(2**32)), one, "add: b is 4294967296"),
            (lambda x: ol.add(x, 2**32), large, "add: a number is 4294967296"),
            (lambda x: ol.divide(x, 1e300), one, r"divide: a number is 1e\+300"),
            (lambda x: ol.multiply(x, 1e30), large, r"multiply: the result\[0\] is 3\.0*\d*e\+39"),
            (lambda x: ol.multiply(x, 1e30j), large, r"multiply: the result\[0\] has a part 3"),
            (lambda x: ol.linear(x, np.full((1, 1), 1e300)), jnp.ones(1), r"w\[0, 0\] is 1e\+300"),
        ]:
            with pytest.raises(Exception, match=f"{culprit}.* unless jax_enable_x64 is set"):
                mode(function)(x).block_until_ready()
        assert mode(lambda x: ol.subtract(x, 3_000_000_002))(large).tolist() == [-2]
        assert mode(lambda x: ol.add(x, np.array([np.inf, 1])[::-1]))(one).tolist() == [2, np.inf]
    assert mode(lambda x: ol.add(x, 1))(large).tolist() == [3_000_000_001]


def test_a_dense_result_of_a_sparse_operand_is_jaxs_if_it_fits():
    with jax.enable_x64(False):
        x, small, large = jnp.ones(2, int), ol.Csr.from_dense([0, 5]), ol.Csr.from_dense([0, 2**40])
        total, (da, db) = ol.add(small, x), ol.multiply_backward(x, small, x)
        assert (total.tolist(), da.values.tolist(), db.tolist()) == ([1, 6], [1], [0, 5])
        assert [isinstance(each, jax.Array) for each in (total, da, db)] == [True, False, True]
        assert ol.multiply(large, x).values.tolist() == [2**40]
        with pytest.raises(ValueError, match=r"add: the result\[1\] is 1099511627777"):
            ol.add(x, large)


WRAPPERS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda a: jax.tree.map(lambda x: x[0], jax.vmap(f)(a[None])),
    "scan": lambda f: lambda a: jax.tree.map(lambda x: x[0], jax.lax.map(f, a[None])),
    "cond": lambda f: lambda a: jax.lax.cond(a[0, 0] > 0, f, lambda a: f(-a), a),
    "carry": lambda f: lambda a: jax.lax.fori_loop(0, 1, lambda *_: f(a), f(a)),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_an_output_with_no_gradient_may_steer_a_loss_but_not_be_one(ops, wrap):
    def steered(x):
        y, square = wrap(lambda x: ops.double_and_square(x[0]))(x)
        return (jnp.where(square > 1, y, 0) * jax.lax.stop_gradient(square)).sum(), square

    x = jnp.array([[3.0]], jnp.float32)
    assert jax.grad(steered, has_aux=True)(x)[0].tolist() == [[18]]
    with pytest.raises(Exception, match="double_and_square: the loss depends on square"):
        jax.grad(lambda x: steered(x)[1].sum())(x).block_until_ready()


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_an_unused_rcond_leaves_the_gradient_alone(wrap):
    # Its norm overflows, and a loop hands rcond a gradient of zero.
    a = jnp.array([[1e308, 0], [1e308, 1]])
    gradient = jax.grad(lambda a: wrap(ol.inverse_ex)(a).inverse[1, 1])(a)
    np.testing.assert_allclose(gradient, [[0, 1], [0, -1]], atol=1e-300)


@pytest.mark.parametrize("wrap", ["eager", "jit", "scan"])
def test_forward_mode_is_refused(wrap):
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(WRAPPERS[wrap](lambda x: ol.linear(x, x)), (jnp.eye(2),), (jnp.eye(2),))


@MODES
def test_a_numpy_operand_may_be_refilled_before_the_backward_pass(mode):
    memory = np.ones(1024 + 8)
    # JAX shares memory that starts on a cache line.
    factor = memory[-memory.ctypes.data % 64 // 8 :][:1024]
    _, pull = jax.vjp(mode(lambda x: ol.multiply(x, factor)), jnp.ones(1024))
    factor[:] = 7
    assert (pull(jnp.ones(1024))[0] == 1).all()


def test_recomputation_drops_the_same_pairs():
    def attend(v, key):
        return ol.sparse_attention(v[:, :1] * 0, v[:, :1] * 0, v, PATTERN, dropout=0.5, seed=key)

    eye, key = jnp.eye(6), jax.random.key(0)
    weights, pull = jax.vjp(lambda v: jax.jit(jax.checkpoint(attend))(v, key), eye)
    np.testing.assert_allclose(pull(eye)[0], weights.T, atol=1e-12)


@MODES
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_has_the_bits_of_numpys(mode, dtype):
    x = np.random.default_rng(0).standard_normal((6, 6)).astype(dtype)

    def model(x):
        return ol.linear(ol.sparse_attention(x, x, x, PATTERN), x)

    assert np.asarray(mode(model)(jnp.asarray(x))).tobytes() == model(x).tobytes()
    assert mode(jax.grad(lambda x: model(x).sum()))(jnp.asarray(x)).dtype == dtype


@MODES
def test_a_contiguous_input_is_not_copied(ops, mode):
    x = jnp.ones((100, 100), jnp.float32)
    assert mode(ops.row_major)(x)[0] == x.unsafe_buffer_pointer()


def test_a_size_that_depends_on_the_data_works_eagerly_and_is_refused_under_jit(ops):
    x, matrix = jnp.array([1.0, -1.0], jnp.float32), ol.Csr.from_dense([[0.0, 3.0]])
    assert ops.positives(x).tolist() == [1]
    assert ol.multiply(matrix, x).values.tolist() == [-3]
    for function in (ops.positives, lambda x: ol.multiply(matrix, x)):
        with pytest.raises(TypeError, match="size depends on the data"):
            jax.jit(function)(x)


@MODES
def test_bad_input_is_named(mode):
    x = jnp.ones((5, 4))
    with pytest.raises(
        ValueError, match=r"sparse_attention: pattern's number of queries \(Lq\) is 6"
    ):
        mode(lambda x: ol.sparse_attention(x, x, x, PATTERN))(x)
    with pytest.raises(TypeError, match="add: b is a BCOO, but must be a dense array"):
        mode(ol.add)(x, sparse.BCOO.fromdense(x))
    with pytest.raises(TypeError, match=r"add: .*out"):
        mode(lambda x: ol.add(x, x, out=x))(x)
    with pytest.raises(Exception, match=r"inverse: the matrix at index 1 is singular"):
        mode(ol.inverse)(jnp.stack([jnp.eye(2), jnp.ones((2, 2))])).block_until_ready()


@MODES
def test_a_number_promotes_as_one_when_it_is_traced(mode):
    x = jnp.ones(2, jnp.float32)
    assert mode(ol.multiply)(x, 2.0).dtype == x.dtype
    assert mode(ol.multiply)(1j, x).dtype == jnp.complex64
    assert mode(ol.multiply)(x, jnp.float64(2)).dtype == jnp.float64
    assert mode(jax.grad(lambda number: ol.multiply(x, number).sum()))(3.0) == 2
    assert jax.lax.fori_loop(0, 3, lambda i, total: ol.add(total, i), x).tolist() == [4, 4]


def test_an_attribute_must_be_a_constant():
    with pytest.raises(TypeError, match="linear: alpha is traced"):
        jax.jit(lambda x, alpha: ol.linear(x, x, alpha=alpha))(jnp.eye(2), 2.0)


def test_a_queued_run_outlives_its_program():
    def start(x):
        pattern = ol.Pattern.causal(len(x))
        return jax.jit(lambda x: ol.sparse_attention(x, x, x @ x @ x, pattern))(x)

    queued = [start(jnp.zeros((600, 600))) for _ in range(3)]
    jax.clear_caches()
    gc.collect()
    assert not any(out.any() for out in queued)


def scanned(function):
    return lambda x: jax.lax.scan(lambda y, _: (function(y), None), x, length=2)[0]


def differentiated(function):
    return jax.grad(lambda x: function(x).sum())


TRANSFORMS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "grad": differentiated,
    "vmap": lambda f: lambda x: jax.vmap(f)(x[None]),
    "jit, scan": lambda f: jax.jit(scanned(f)),
    "jit, grad": lambda f: jax.jit(differentiated(f)),
    "grad, jit": lambda f: differentiated(jax.jit(f)),
    "grad, jit, scan, checkpoint": lambda f: differentiated(jax.jit(scanned(jax.checkpoint(f)))),
    "jit, vmap, grad": lambda f: jax.jit(lambda x: jax.vmap(differentiated(f))(x[None])),
    "jit, cond": lambda f: jax.jit(lambda x: jax.lax.cond(x[0, 0] > 0, f, jnp.sin, x)),
}


def is_prepared(token):
    """Whether a program could still run it. It must be a call on three arrays of [2, 2]."""
    arrays = np.ones((5, 2, 2))
    addresses = (ctypes.c_void_p * 5)(*(x.ctypes.data for x in arrays))
    outputs, on_cpu = ctypes.byref(addresses, 24), (ctypes.c_int64 * 4)(1)
    prototype = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_uint64, *[ctypes.c_void_p] * 3)
    return prototype(_core.RUN_PREPARED_ADDRESS)(token, addresses, outputs, on_cpu) is None


def test_a_program_holds_its_call_until_it_is_dropped():
    x, pattern = jnp.ones((2, 2)), ol.Pattern.causal(2)
    lowered = jax.jit(lambda x: ol.sparse_attention(x, x, x, pattern)).lower(x)
    token = int(re.search(r"token = (\d+)", lowered.as_text())[1])
    program = lowered.compile()
    del lowered
    gc.collect()
    assert program(x).tolist() == x.tolist()
    assert is_prepared(token)
    del program
    gc.collect()
    assert not is_prepared(token)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_patterns_and_packed_weights_go_with_the_functions_that_use_them(transform):
    def run(pattern, weight):
        function = transform(lambda x: ol.linear(ol.sparse_attention(x, x, x, pattern), weight))
        function(jnp.ones((3, 2))).block_until_ready()
        return weakref.ref(pattern), weakref.ref(weight)

    def count_leases():
        gc.collect()
        return sum(type(each) is jax_ffi._Lease for each in gc.get_objects())

    before = count_leases()
    references = run(ol.Pattern.causal(3), ol.pack_weight(np.eye(2)))
    assert count_leases() <= before
    assert [reference() for reference in references] == [None, None]


def test_a_program_keeps_its_pattern_after_jax_forgets_its_lowering():
    x, pattern = jnp.ones((4, 2)), ol.Pattern.causal(4)
    program = jax.jit(lambda x: ol.sparse_attention(x, x, x, pattern))
    program(x).block_until_ready()
    for module in (jax._src.pjit, jax._src.interpreters.pxla):
        for name, cache in vars(module).items():
            if "lower" in name or "compilation" in name:
                getattr(cache, "cache_clear", int)()
    gc.collect()
    jax.jit(lambda x: ol.inverse(x))(jnp.eye(2))
    assert program(x).tolist() == x.tolist()


def test_a_traced_mask_is_refused():
    with pytest.raises(TypeError, match="from_mask: mask is traced"):
        jax.jit(ol.Pattern.from_mask)(jnp.eye(2, dtype=bool))


def test_arrays_on_several_devices(python):
    code = """
        import jax, numpy as np, oarlock as ol, pytest
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        a, b = (jax.device_put(np.eye(2, dtype="f"), device) for device in jax.devices())
        assert ol.inverse(b).device == b.device
        assert (ol.inverse(jax.numpy.eye(2)) + b).device == b.device
        with pytest.raises(ol.DeviceError, match=r"add: b is on .*1, but a is on .*0"):
            ol.add(a, b)
        mesh, by_batch = Mesh(jax.devices(), ("batch",)), PartitionSpec("batch")
        stack = np.eye(2, dtype="f") * np.float32([1, 2, 4, 8])[:, None, None]
        split = jax.device_put(stack, NamedSharding(mesh, by_batch))
        each = jax.shard_map(ol.inverse, mesh=mesh, in_specs=by_batch, out_specs=by_batch)
        for function in (ol.inverse, each):
            print(jax.jit(function)(split)[:, 0, 0].tolist())
            print(jax.jit(jax.grad(lambda x: function(x).sum()))(split)[:2, 0, 0].tolist())"""
    printed = python(code, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert printed == "[1.0, 0.5, 0.25, 0.125]\n[-1.0, -0.25]\n" * 2
