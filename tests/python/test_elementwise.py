import itertools
import operator
import re
import sys

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import oarlock as ol
from operands import (
    OPERATIONS,
    STORAGES,
    TYPES,
    Operand,
    arrays_of,
    assert_matches,
    check,
    expected,
    fits,
    make,
    numbers,
)

WHOLE, ROW, COLUMN, VECTOR = (5, 19), (1, 19), (5, 1), (19,)
BROADCASTS = [
    *((WHOLE, other) for other in (WHOLE, ROW, COLUMN, VECTOR, (1, 1), ())),
    *((other, WHOLE) for other in (ROW, COLUMN, VECTOR, (1, 1), ())),
    (ROW, COLUMN),
    (COLUMN, VECTOR),
    (VECTOR, VECTOR),
    (VECTOR, (1,)),
]
ALL_TYPES = (*TYPES, bool, np.int8, np.uint8, np.int16, np.uint16, np.uint32, np.uint64)


@pytest.mark.parametrize("second", STORAGES)
@pytest.mark.parametrize("first", STORAGES)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_mix_agrees_with_numpy(operation, first, second):
    rng = np.random.default_rng(0)
    for (a, b), dtype in itertools.product(BROADCASTS, TYPES):
        if fits(first, a) and fits(second, b):
            check(operation, make(rng, first, a, dtype), make(rng, second, b, dtype))


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.data(), mutually_broadcastable_shapes(num_shapes=2, max_dims=4, min_side=0, max_side=6))
def test_messy_operands_agree_with_numpy(data, shapes):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    a, b = (
        make(
            rng,
            data.draw(st.sampled_from([each for each in STORAGES if fits(each, shape)])),
            shape,
            data.draw(st.sampled_from([*TYPES, np.int8, np.uint16, np.uint64])),
            density=data.draw(st.sampled_from([0, 0.2, 0.7, 1])),
            messy=data.draw(st.booleans()),
            index=data.draw(st.sampled_from([np.int32, np.int64, np.uint8])),
        )
        for shape in shapes.input_shapes
    )
    operation = data.draw(st.sampled_from(OPERATIONS))
    wanted = expected(operation, a, b)
    if wanted.storage in ("csr", "csc") and wanted.dense.ndim > 2:
        with pytest.raises(ValueError, match="has at most 2"):
            getattr(ol, operation)(a.given, b.given)
    else:
        check(operation, a, b)


@pytest.mark.parametrize(
    ("shape", "density"), [((1, 30_000), 0.6), ((9000, 3), 0.3), ((150, 301), 0.4), ((4, 9000), 1)]
)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_arrays_of_many_blocks_agree_with_numpy(operation, shape, density):
    rng = np.random.default_rng(1)
    ol.set_num_threads(3)
    types = itertools.cycle([np.float32, np.int64, np.complex128, np.int16, np.float64])
    for storage, other in itertools.product(STORAGES, [shape, shape[1:], (shape[0], 1)]):
        if fits(storage, other):
            a = make(rng, "csr", shape, next(types), density, messy=storage == "rows")
            check(operation, a, make(rng, storage, other, next(types), 0.7, index=np.int64))


@pytest.mark.parametrize("density", [0.005, 0.1])
def test_a_dense_operand_too_large_for_the_cache_is_read_at_the_entries(density):
    rng = np.random.default_rng(2)
    shape = (700, 900)
    a = make(rng, "csr", shape, np.float32, density)
    b = numbers(rng, shape, np.float64)
    for laid_out in layouts(b):
        check("multiply", a, Operand(laid_out, "dense", b, True))


@pytest.mark.parametrize("columns", [10**6, 10**8, 2**31 - 2, 2**31 - 1, 2**31, 2**50])
@pytest.mark.parametrize("per_row", [2, 300])
def test_columns_of_any_size_merge(columns, per_row):
    rng = np.random.default_rng(2)
    a, b = (make(rng, "csr", (20_000 // per_row, 2 * per_row), np.float32) for _ in "ab")
    spread = np.linspace(0, columns - 1, 2 * per_row).astype(np.int64)
    for run in (ol.add, ol.multiply):
        near = run(a.given, b.given)
        far = run(
            *(
                ol.Csr(x.offsets, spread[x.columns], x.values, (x.shape[0], columns))
                for x in (a.given, b.given)
            )
        )
        assert np.array_equal(far.offsets, near.offsets)
        assert np.array_equal(far.columns, spread[near.columns])
        assert np.array_equal(far.values, near.values)


def layouts(array):
    wide = np.zeros((*array.shape[:-1], 2 * array.shape[-1] + 1), array.dtype)
    wide[..., 1::2] = array
    frozen = array.copy()
    frozen.flags.writeable = False
    swapped = array.astype(array.dtype.newbyteorder())
    return (
        np.asfortranarray(array),
        wide[..., 1::2],
        np.flip(np.flip(array).copy()),
        frozen,
        swapped,
    )


@pytest.mark.parametrize("shape", [(70, 131), (900, 5), (3, 2500), (4, 37, 20), (5, 3, 2, 3)])
def test_dense_operands_and_outputs_may_have_any_strides(shape):
    rng = np.random.default_rng(3)
    a, b = numbers(rng, shape, np.float32), numbers(rng, shape, np.int16)
    for x, y in itertools.product(layouts(a), [*layouts(b), b[0], b[..., :1], b[:, :1]]):
        assert np.array_equal(ol.subtract(x, y), a - y)
    for storage in STORAGES:
        if fits(storage, shape):
            other = make(rng, storage, shape, np.float32)
            for x in layouts(a):
                check("subtract", Operand(x, "dense", a, True), other)
                check("multiply", other, Operand(x, "dense", a, True))
            for out in layouts(a.copy())[:3]:
                ol.subtract(other.given, b, out=out)
                assert np.array_equal(out, other.dense - b)


def test_a_sparse_arrays_parts_may_have_any_strides():
    rng = np.random.default_rng(4)
    a, b = (make(rng, "csr", (40, 90), np.float64) for _ in "ab")
    for parts in zip(*map(layouts, arrays_of(a.given)), strict=True):
        a.given = ol.Csr(*parts, (40, 90))
        check("add", a, b)
        check("divide", a, make(rng, "dense", (90,), np.float32))


def test_types_promote_as_in_numpy_but_counts_do_not_wrap():
    rng = np.random.default_rng(5)
    for first, second, operation in itertools.product(ALL_TYPES, ALL_TYPES, OPERATIONS):
        check(operation, make(rng, "csr", (2, 5), first), make(rng, "dense", (5,), second))
    counts = ol.Csr([0, 2], [0, 0], np.array([200, 200], np.uint8), (1, 1))
    assert ol.multiply(counts, counts).values.tolist() == [160_000]
    assert ol.add(np.array([True]), True).tolist() == [2]


@pytest.mark.parametrize(
    ("dtype", "number", "result"),
    [
        (np.float32, 2.5, np.float32),
        (np.float32, 10**30, np.float32),
        (np.float32, 2j, np.complex64),
        (np.float32, np.float64(2), np.float64),
        (np.complex64, 2.5, np.complex64),
        (np.int8, 1000, np.int32),
        (np.int32, 2.5, np.float64),
        (np.int32, np.int64(2), np.int64),
        (np.uint64, 2**63, np.uint64),
        (bool, 3, np.int64),
    ],
)
def test_a_python_number_does_not_widen_an_array(dtype, number, result):
    ones = ol.Csr.from_dense(np.ones((1, 1), dtype))
    for product in (ol.multiply(ones, number), ol.multiply(number, ones)):
        assert product.dtype == result
        assert product.values[0] == result(number)


def test_the_worked_examples():
    outer = ol.multiply(sp.csr_array([[2], [5]]), [[1, 10]])
    assert outer.toarray().tolist() == [[2, 20], [5, 50]]
    assert ol.add(sp.csr_array((2, 2)), [[1, 2]]).tolist() == [[1, 2], [1, 2]]
    kept = ol.multiply(sp.csr_array([[0, 2]]), [[np.inf, 3]])
    assert (kept.indices.tolist(), kept.data.tolist()) == ([1], [6])
    messy = sp.csr_array(([2, 5, -3], [1, 0, 1], [0, 3]), (1, 2))
    assert ol.multiply(messy, messy).toarray().tolist() == [[25, 1]]
    assert (messy.indices.tolist(), messy.data.tolist()) == ([1, 0, 1], [2, 5, -3])


def test_index_types_mix_and_widen_only_when_they_must():
    narrow = ol.Csr(np.int32([0, 1]), np.int32([1]), [2.0], (1, 2))
    mixed = ol.Csr(np.int64([0, 1]), np.int32([0]), [3.0], (1, 2))
    assert ol.add(narrow, mixed).to_dense().tolist() == [[3, 2]]
    assert ol.add(narrow, mixed).columns.dtype == np.int64
    assert ol.add(narrow, narrow).columns.dtype == np.int32
    wide = ol.Csr(narrow.offsets, narrow.columns, [2.0], (1, 2**31))
    assert ol.multiply(wide, 2).columns.dtype == np.int64


def test_huge_sparse_arrays_cost_only_their_entries():
    n = 10**6
    few = sp.csr_array(([1.0, 2.0, 3.0], ([0, 5, n - 1], [7, 0, n - 1])), (n, n))
    assert ol.multiply(few, np.arange(n)).data.tolist() == [7, 0, 3 * (n - 1)]
    full_row = sp.csr_array(np.full((1, n), 2.0))
    for factor in (full_row, full_row.T, full_row.T.tocsr(), ol.RowSparse([0], [[2.0]], (1, 1))):
        assert sorted(ol.multiply(factor, few).data) == [2, 4, 6]
    assert ol.multiply(few[:, [0]], full_row).nnz == n

    a = ol.RowSparse([3, 10**9 - 1], [[1, 2], [3, 4]], (10**9, 2))
    b = ol.RowSparse([5, 3], [[5, 6], [7, 8]], (10**9, 2))
    total = ol.add(a, b)
    assert total.rows.tolist() == [3, 5, 10**9 - 1]
    assert total.values.tolist() == [[8, 10], [5, 6], [3, 4]]
    assert ol.multiply(ol.RowSparse([0], [[2, 2]], (1, 2)), a).values.tolist() == [[2, 4], [6, 8]]


def test_a_dense_result_too_large_for_memory_is_refused_with_its_size():
    with pytest.raises(MemoryError, match=r"add: cannot allocate 8000000000000 bytes"):
        ol.add(sp.csr_array((10**6, 10**6)), 1)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_out_may_be_either_operand(operation, storage):
    run = getattr(ol, operation)
    ol.set_num_threads(2)
    for other, shape, place in itertools.product(STORAGES, [(130, 90), (130, 1)], (0, 1)):
        rng = np.random.default_rng(6)
        own = make(rng, storage, (130, 90), np.float32)
        pair = [own, make(rng, other, shape, np.float32, 1 if operation == "multiply" else 0.4)]
        pair = pair[::-1] if place else pair
        wanted = expected(operation, *pair)
        if wanted.storage == storage and np.array_equal(wanted.stored, own.stored):
            run(pair[0].given, pair[1].given, out=own.given)
            assert_matches(own.given, wanted)
        else:
            with pytest.raises((TypeError, ValueError), match=f"{operation}: out "):
                run(pair[0].given, pair[1].given, out=own.given)
            assert_matches(own.given, own)


@pytest.mark.parametrize("shape", [(300, 100), (1, 30_000)])
def test_a_pattern_takes_in_one_that_lies_within_it(shape):
    rng = np.random.default_rng(7)
    whole = make(rng, "csr", shape, np.float32)
    part = ol.multiply(whole.given, make(rng, "csr", shape, np.float32).given)
    ol.subtract(part, whole.given, out=whole.given)
    assert np.array_equal(whole.given.to_dense(), part.to_dense() - whole.dense)


@pytest.mark.skipif(sys.platform != "linux", reason="the peak of memory is read in Linux's units")
def test_updates_in_place_allocate_nothing(python):
    script = """if True:
        import resource, numpy as np, oarlock as ol
        n = 2**23
        offsets, columns = np.arange(0, n + 1, 64, dtype="i"), np.empty((n // 64, 64), "i")
        columns[:] = np.arange(64)
        a = ol.Csr(offsets, columns.ravel(), np.ones(n, "f"), (n // 64, 64))
        ones = np.ones(n // 64, "f")
        b = ol.Csr(offsets // 64, np.full(n // 64, 3, "i"), ones, a.shape)
        weight = np.zeros((2**22, 64), "f")  # Never touched, and so not yet in memory.
        gradient = ol.RowSparse([5, 6], np.ones((2, 64), "f"), weight.shape)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        ol.multiply(a, ones[:, None], out=a), ol.add(a, a, out=a), ol.add(a, b, out=a)
        weight -= gradient
        assert (a.values[3], weight[6, 0]) == (3, -1)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    assert int(python("-c", script, OARLOCK_NUM_THREADS="2").stdout) < 8 * 1024


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csr_matrix, sp.coo_array])
def test_scipys_operators_take_a_csr_on_their_right(kind):
    left, right = kind([[6.0, 8.0]]), ol.Csr.from_dense([[3.0, 2.0]])
    assert (left * right).toarray().tolist() == [[18, 16]]
    assert (left / right).tolist() == [[2, 4]]


def test_an_update_in_place_leaves_other_entries_untouched():
    fives = np.array([[0, 0], [5.0, 5.0]])
    rows = ol.RowSparse.from_dense(fives), ol.RowSparse.from_dense(fives[:, :1])
    for change in (*rows, sp.csr_array(fives), sp.csc_array(fives)):
        weight = np.full((2, 2), -0.0)
        ol.add(change, weight, out=weight)  # Adding zero would have cleared the sign.
        assert np.signbit(weight[0]).all()
        assert np.array_equal(weight, fives)


def test_results_have_the_same_bits_on_any_number_of_threads():
    rng = np.random.default_rng(8)
    a = sp.random_array((700, 900), density=0.3, format="csr", rng=rng)
    grad = rng.random(a.shape)
    others = [rng.random(shape) for shape in [(700, 1), (900,), ()]]

    def bits(threads):
        ol.set_num_threads(threads)
        results = [ol.add_backward(grad, a, b)[1] for b in others]
        return [x.tobytes() for x in results + [ol.divide_backward(grad, a, b)[1] for b in others]]

    assert bits(1) == bits(2) == bits(5)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_pythons_operators_work_from_either_side(operation):
    apply = getattr(operator, {"add": "add", "divide": "truediv"}.get(operation, operation[:3]))
    rng = np.random.default_rng(9)
    dense = make(rng, "dense", (3, 4), np.float32)
    for storage, other in itertools.product(["csr", "rows"], [dense, Operand(2, "dense", 2, True)]):
        sparse = make(rng, storage, (3, 4), np.float32)
        assert_matches(apply(sparse.given, other.given), expected(operation, sparse, other))
        assert_matches(apply(other.given, sparse.given), expected(operation, other, sparse))


EYE = ol.Csr.from_dense(np.eye(2))
FROZEN = np.broadcast_to(np.ones((2, 2)), (2, 2))
SHARED = np.ones((3, 2))


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((EYE, np.ones(3)), ValueError, "a is [2, 2] and b is [3], which do not broadcast"),
        ((EYE, np.ones((3, 2, 2))), ValueError, "a CSR array of 3 dimensions"),
        ((EYE, np.ones(2, np.float16)), TypeError, "b is float16"),
        ((EYE, "2"), TypeError, "b is a str"),
        ((None, EYE), TypeError, "a is missing"),
        ((np.int32([1]), 2**40), ValueError, "b is 1099511627776, but must fit"),
        ((2**70, np.int64([1])), ValueError, "a has 71 bits"),
        ((EYE, 10**400), ValueError, "must fit in a float"),
        ((EYE, 2, np.ones((2, 2))), TypeError, "out is dense, but must be a CSR array"),
        ((EYE, 2j, EYE), TypeError, "out is float64, but must be complex128"),
        ((EYE, 2, ol.Csr.from_dense(np.eye(3))), ValueError, "out is [3, 3], but must be [2, 2]"),
        ((EYE, 2, ol.Csr.from_dense(1 - np.eye(2))), ValueError, "must have the result's pattern"),
        ((EYE, 2, ol.Csr([0, 2, 2], [1, 0], [1.0, 1], (2, 2))), ValueError, "unsorted or repeated"),
        ((EYE, 2, ol.Csr([0, 2, 2], [1, 1], [1.0, 1], (2, 2))), ValueError, "unsorted or repeated"),
        ((EYE, 2, sp.coo_array(np.eye(2))), TypeError, "out is in COO format"),
        ((FROZEN, 2, FROZEN), ValueError, "out is read-only"),
        ((FROZEN, 2, [[0.0, 0.0]] * 2), TypeError, "out is a list"),
        ((FROZEN, 2, np.ones((2, 2), ">f8")), ValueError, "out is misaligned or byte-swapped"),
        ((SHARED[:2], 2, SHARED[1:]), ValueError, "out shares memory with a"),
        ((SHARED, SHARED[0], SHARED), ValueError, "out shares memory with b"),
    ],
)
def test_bad_arguments_are_named(arguments, error, text):
    with pytest.raises(error, match="multiply: .*" + re.escape(text)):
        ol.multiply(*arguments)
