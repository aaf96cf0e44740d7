"""Element-wise arithmetic on a GPU, against the CPU's."""

import numpy as np
import pytest
import scipy.sparse

import oarlock as ol
from oarlock._arrays.parts import CSC, CSR, ROW_SPARSE, Parts

OPERATIONS = ("add", "subtract", "multiply", "divide")
# The weight of a tile of a merge, in entries and rows.
TILE = 31 * 128


def unchecked(storage, offsets, indices, values, shape):
    """Also for what no constructor takes: bad indices, and CSC on a device."""
    kind = ol.RowSparse if storage == ROW_SPARSE else ol.Csr
    return kind._wrap((storage, *map(np.asarray, (offsets, indices, values)), shape))


def parts_of(array):
    if scipy.sparse.issparse(array):
        storage = CSR if array.format == "csr" else CSC
        return Parts(storage, array.indptr, array.indices, array.data, array.shape)
    return array._parts


def is_sparse(array):
    return isinstance(array, (ol.Csr, ol.RowSparse)) or scipy.sparse.issparse(array)


def moved(array, device):
    if not is_sparse(array):
        return ol.to_device(array, device) if hasattr(array, "shape") else array
    storage, *arrays, shape = parts_of(array)
    kind = ol.RowSparse if storage == ROW_SPARSE else ol.Csr
    return kind._wrap((storage, *(ol.to_device(part, device) for part in arrays), shape))


def evaluate(device, name, *operands):
    """The function's results, as a tuple on the CPU."""
    results = getattr(ol, name)(*(moved(operand, device) for operand in operands))
    return tuple(moved(one, "cpu") for one in (results if "backward" in name else (results,)))


def assert_as_on_cpu(device, name, *operands):
    pairs = zip(evaluate(device, name, *operands), evaluate("cpu", name, *operands), strict=True)
    for got, wanted in pairs:
        assert got.shape == wanted.shape
        assert is_sparse(got) == is_sparse(wanted)
        if not is_sparse(wanted):
            np.testing.assert_array_equal(got, wanted, strict=True)
            continue
        assert got._parts.storage == wanted._parts.storage
        for part, model in zip(got._parts[1:4], wanted._parts[1:4], strict=True):
            np.testing.assert_array_equal(part, model, strict=True)


def numbers(shape, dtype=np.float32, seed=0):
    """Powers of two, whose sums, products and quotients are exact in any order."""
    return (2 ** np.random.default_rng(seed).integers(4, size=shape)).astype(dtype)


def with_lengths(lengths, columns, seed=0, index=np.int32, dtype=np.float32):
    rng = np.random.default_rng(seed)
    chosen = [np.sort(rng.choice(columns, length, replace=False)) for length in lengths if length]
    indices = np.concatenate([np.zeros(0), *chosen]).astype(index)
    offsets = np.cumsum([0, *lengths]).astype(index)
    return ol.Csr(offsets, indices, numbers(len(indices), dtype, seed), (len(lengths), columns))


def stored_as(storage, shape, seed):
    dense = numbers(shape, seed=seed)
    if storage == "dense":
        return dense
    kept = shape[:1] + (1,) * (len(shape) - 1) if storage == "rows" else shape
    dense *= np.random.default_rng(seed + 9).random(kept) < 0.6
    make = {"csr": ol.Csr.from_dense, "csc": scipy.sparse.csc_array}
    return make.get(storage, ol.RowSparse.from_dense)(dense)


ROW_LENGTHS = {
    "short": [0, 1, 2, 3, 5] * 300,
    "one huge": [2, 0, 2 * TILE + 1, 1],
    "mostly empty": [0] * TILE + [3] + [0] * 200 + [130, 127, 129] + [0] * TILE,
    "no entries": [0] * 5,
}


@pytest.mark.parametrize("index", [np.int32, np.int64])
@pytest.mark.parametrize("rows", ROW_LENGTHS)
def test_rows_of_any_lengths(device, rows, index):
    lengths = ROW_LENGTHS[rows]
    columns = max(lengths) * 3 // 2 + 2
    a = with_lengths(lengths, columns, 1, index)
    for name in ("subtract", "multiply"):
        assert_as_on_cpu(device, name, a, with_lengths(lengths[::-1], columns, 2))
        assert_as_on_cpu(device, name, a, with_lengths(lengths, columns, 3))
    for shape in ((len(lengths), 1), (1, columns)):
        assert_as_on_cpu(device, "divide", a, numbers(shape))
        assert_as_on_cpu(device, "multiply_backward", a, a, numbers(shape))


@pytest.mark.parametrize("weight", [TILE - 1, TILE, TILE + 1, TILE + 2, 2 * TILE + 1])
@pytest.mark.parametrize("singles", [0, 1])
def test_tiles_never_part_the_entries_of_one_cell(device, weight, singles):
    columns = np.arange((weight - 1 + singles) // 2, dtype=np.int32)
    a, b = (
        ol.Csr([0, len(own)], own, numbers(len(own), seed=len(own)), (1, weight))
        for own in (columns, columns[singles:].copy())
    )
    assert_as_on_cpu(device, "add", a, b)
    assert_as_on_cpu(device, "multiply", b, a)


@pytest.mark.parametrize("columns", [1, 3, 63, 64, 65, 130])
@pytest.mark.parametrize("storage", ["csr", "csc", "rows"])
def test_dense_results_of_any_width(device, storage, columns):
    a = stored_as(storage, (67, columns), 1)
    assert_as_on_cpu(device, "add", a, numbers((67, columns)))
    assert_as_on_cpu(device, "divide", numbers((2, 1, columns)), a)


@pytest.mark.parametrize(
    ("first", "second", "grad"),
    [
        (("rows", (5, 1, 3)), ("rows", (1, 4, 3)), "rows"),
        (("rows", (5, 4, 3)), ("rows", (5, 1, 1)), "dense"),
        (("dense", (4, 1)), ("rows", (5, 4, 3)), "rows"),
        (("rows", (6,)), ("rows", (1,)), "csr"),
        (("rows", (6,)), ("csc", (5, 6)), "rows"),
        (("csr", (6,)), ("csc", (1, 6)), "csc"),
        (("csc", (5, 1)), ("dense", (6,)), "csc"),
        (("rows", (5, 1)), ("csc", (5, 6)), "csc"),
        (("csr", (1, 6)), ("dense", ()), "rows"),
        (("dense", (3, 1, 40, 1)), ("dense", (35, 1, 2)), "rows"),
    ],
)
def test_operands_of_other_ranks(device, first, second, grad):
    a, b = stored_as(*first, 1), stored_as(*second, 2)
    g = stored_as(grad, np.broadcast_shapes(a.shape, b.shape), 3)
    for name in ("subtract", "multiply"):
        assert_as_on_cpu(device, name, a, b)
        assert_as_on_cpu(device, f"{name}_backward", g, a, b)


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f8", "c8", "c16"]
)
def test_mixed_types(device, dtype):
    own = (numbers((4, 7), np.int64) - 3).astype(dtype)
    floats = with_lengths([3, 0, 7, 2], 7)
    assert_as_on_cpu(device, "multiply", floats, own)
    assert_as_on_cpu(device, "subtract", ol.Csr.from_dense(own), own[0])
    assert_as_on_cpu(device, "multiply", 3, ol.RowSparse.from_dense(own))
    assert_as_on_cpu(device, "multiply_backward", own, floats, own[:, :1].copy())


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
@pytest.mark.parametrize("name", OPERATIONS)
def test_roundings_and_special_values_are_the_cpus(device, name, dtype):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 9, 11, 2)).view(np.complex128)[..., 0]
    a, b = (x.astype(dtype) if dtype == np.complex64 else x.real.astype(dtype) for x in (a, b))
    a[::2, ::3] = 0
    b[0, :6] = np.inf, np.nan, 0, 0, -np.inf, 1e-42
    assert_as_on_cpu(device, name, ol.Csr.from_dense(a), b)
    assert_as_on_cpu(device, name, b, ol.Csr.from_dense(a))


@pytest.mark.parametrize("index", ["i1", "u1", "i2", "u2", "u4", "u8"])
def test_indices_of_any_type(device, index):
    a = ol.Csr(np.int32([0, 2, 3]), np.array([5, 1, 4], index), numbers(3), (2, 6))
    b = ol.Csr(np.array([0, 1, 3], index), np.int32([1, 0, 4]), numbers(3), (2, 6))
    assert_as_on_cpu(device, "add", a, b)


@pytest.mark.parametrize(
    ("entries", "rows", "columns"),
    [(1023, 1, 256), (1025, 257, 257), (4097, 3, 2**40), (17_000, 2, 2), (3000, 40, 30)],
)
def test_disorder_is_put_right(device, entries, rows, columns):
    rng = np.random.default_rng(0)
    offsets = np.sort([0, *rng.integers(entries, size=rows - 1), entries])
    a = ol.Csr(offsets, rng.integers(columns, size=entries), numbers(entries), (rows, columns))
    assert_as_on_cpu(device, "multiply", a, 2)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.complex64])
def test_repeated_rows_add_up(device, dtype):
    rows = np.random.default_rng(0).geometric(0.5, 700) * 10**7
    a = ol.RowSparse(rows, numbers((700, 3), dtype), (10**9, 3))
    assert_as_on_cpu(device, "add", a, ol.RowSparse([7, 10**7], numbers((2, 3), dtype), a.shape))


def test_a_few_repeats_add_up_in_the_order_stored(device):
    a = ol.Csr([0, 5], [1, 0, 1, 1, 0], np.float32([1e8, -0.0, 1, -1e8, -0.0]), (1, 2))
    (result,) = evaluate(device, "multiply", a, 1)
    assert result.values.tobytes() == np.float32([-0.0, 0]).tobytes()


def test_a_fall_at_a_row_start_hides_no_other(device):
    for columns in ([2, 1, 3, 4], [1, 2, 2, 2], [1, 2, 0, 0]):
        a = ol.Csr([0, 0, 2, 2, 4, 4], columns, numbers(4), (5, 5))
        assert_as_on_cpu(device, "multiply", a, 2)


def test_gradients_are_summed_in_double_and_in_one_order(device):
    a = with_lengths([5000, 17, 0, 300], 5000)
    a.values[:] = np.random.default_rng(0).normal(size=a.nnz) * 1000
    column = numbers((4, 1))
    runs = [evaluate(device, "multiply_backward", a, a, column)[1] for _ in range(3)]
    assert all(run.tobytes() == runs[0].tobytes() for run in runs)
    wanted = (a.to_dense() ** 2).sum(axis=1, keepdims=True, dtype=np.float64)
    np.testing.assert_allclose(runs[0], wanted, rtol=2**-23)


def test_cost_follows_the_entries(device):
    wide = 2**50
    a = ol.Csr([0, 2, 2, 3], [5, wide - 1, 5], numbers(3), (3, wide))
    row = ol.Csr([0, 2], [5, 9], numbers(2), (1, wide))
    column = ol.Csr([0, 1, 1, 2], [0, 0], numbers(2), (3, 1))
    for x, y in ((a, row), (column, a), (row, column), (a, numbers((3, 1)))):
        assert_as_on_cpu(device, "multiply", x, y)
    assert_as_on_cpu(device, "multiply_backward", a, a, row)
    for name, x, y in (("add", a, 1), ("add", a, column)):
        with pytest.raises(MemoryError):
            evaluate(device, name, x, y)


def faulty(offsets, indices, storage=CSR, index=np.int32):
    arrays = np.array(offsets, index), np.array(indices, index)
    values = numbers((len(indices), 3) if storage == ROW_SPARSE else len(indices))
    return unchecked(storage, *arrays, values, (3, 3))


GOOD = faulty([0, 1, 2, 3], [0, 1, 2])
FAULTS = [
    faulty([1, 1, 2, 3], [0, 1, 2]),
    faulty([0, 2, 1, 3], [0, 1, 2]),
    faulty([0, -(2**31), 2, 3], [0, 1, 2]),
    faulty([0, 2**31 - 1, 2, 3], [0, 1, 7]),
    faulty([0, 1, 2, 2], [0, 1, 2]),
    faulty([0, 1, 2, 2**40], [0, 1, 2], index=np.int64),
    faulty([0, 0, 0, 1], []),
    faulty([0, 1, 2, 3], [0, 3, -1]),
    faulty([0, 1, 2, 3], [0, 1, -(2**40)], CSC, np.int64),
    faulty([0, 0, 0, 2000], [1] * 1500 + [9] * 500),
    faulty([0, 3], [0, 3], ROW_SPARSE),
    faulty([0, 2, 1, 3], [5, 2**63, 2], index=np.uint64),
    faulty([0, 2, 1, 2**64 - 1], [0, 1, 2], index=np.uint64),
]


def message_of(device, name, *operands):
    with pytest.raises(ValueError, match=name) as caught:
        evaluate(device, name, *operands)
    return str(caught.value)


@pytest.mark.parametrize("bad", FAULTS)
def test_bad_indices_are_refused_in_the_cpus_words(device, bad):
    for call in (
        ("multiply", bad, numbers(3)),
        ("add", FAULTS[7], bad),
        ("add_backward", bad, GOOD, 1),
        ("divide_backward", GOOD, FAULTS[7], bad),
    ):
        assert message_of(device, *call) == message_of("cpu", *call)


@pytest.mark.parametrize(
    ("name", "storages", "waits"),
    [
        ("add", ("dense", "dense"), 0),
        ("divide", ("dense", None), 0),
        ("divide_backward", ("dense", "dense", None), 0),
        ("multiply", ("csr", "dense"), 1),
        ("multiply", ("rows", None), 1),
        ("add", ("csc", "dense"), 1),
        ("multiply_backward", ("csr", "csr", "dense"), 1),
        ("add", ("csr", "csr"), 2),
        ("multiply", ("csr", "csc"), 2),
        ("add", ("rows", "rows"), 2),
    ],
)
def test_only_checks_and_sizes_wait(device, emulator, name, storages, waits):
    operands = [
        moved(stored_as(storage, (6, 7), seed) if storage else 2.5, device)
        for seed, storage in enumerate(storages)
    ]
    before = emulator.synchronizations, emulator.uploads, emulator.live_allocations
    getattr(ol, name)(*operands)
    after = emulator.synchronizations - waits, emulator.uploads, emulator.live_allocations
    assert after == before
