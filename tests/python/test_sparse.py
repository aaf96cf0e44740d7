import copy
import itertools
import operator
import pickle
import re

import numpy as np
import pytest
import scipy.sparse as sp

import oarlock as ol
from normalise_counts import main as normalise_counts
from operands import TYPES, arrays_of, make, unpack

FORMATS = ("csr", "csc", "coo", "bsr", "dia", "lil", "dok")
MATRIX = np.array([[0, 2, 0, 0], [3, 0, 0, 4], [0, 0, 0, 0], [5, 6, 0, 7.0]])


@pytest.mark.parametrize("dtype", [*TYPES, np.int8])
@pytest.mark.parametrize("kind", [ol.Csr, ol.RowSparse])
def test_conversions_keep_every_value(kind, dtype):
    rng = np.random.default_rng(0)
    shapes = [(7, 600), (1, 1), (0, 3), (3, 0)]
    for shape, storage in itertools.product(shapes, ["csr", "csc", "rows"]):
        made = make(rng, storage, shape, dtype, messy=True)
        theirs = made.given if storage == "csc" else made.given.to_scipy()
        for array in (kind.from_dense(made.dense), kind.from_scipy(theirs)):
            assert (type(array), array.dtype, array.shape) == (kind, dtype, shape)
            assert np.array_equal(array.to_dense(), made.dense)
            assert np.array_equal(array.to_scipy().toarray(), made.dense)


def test_from_dense_stores_what_is_not_zero():
    assert ol.Csr.from_dense([-0.0, np.nan, 0, 1j]).columns.tolist() == [1, 3]
    assert np.array_equal(unpack(ol.Csr.from_dense(MATRIX.T)).stored, MATRIX.T != 0)
    assert ol.RowSparse.from_dense(MATRIX.reshape(4, 2, 2)).rows.tolist() == [0, 1, 3]


def test_arrays_are_shared_and_not_copied():
    theirs = sp.csr_array(MATRIX)
    ours = ol.Csr.from_scipy(theirs)
    for parts in zip(arrays_of(theirs), arrays_of(ours), arrays_of(ours.to_scipy()), strict=True):
        assert np.shares_memory(parts[0], parts[1])
        assert np.shares_memory(parts[0], parts[2])


@pytest.mark.parametrize("index", [np.uint16, np.int32, np.int64])
@pytest.mark.parametrize("columns", [[2, 0, 1], [1, 0, 1]])
def test_scipys_sorting_in_place_does_not_reach_our_arrays(index, columns):
    ours = ol.Csr([0, 3], np.array(columns, index), [2.0, 5, -3], (1, 3))
    ours.to_scipy().max()
    assert [part.tolist() for part in arrays_of(ours)] == [[0, 3], columns, [2, 5, -3]]


def test_an_empty_operand_does_not_widen_indices():
    assert ol.add(sp.csr_array(MATRIX), sp.csr_array(MATRIX.shape)).indices.dtype == np.int32


def test_diagonals_are_checked_before_scipy_reads_them():
    array = sp.dia_array((np.ones((2, 1000)), [0, 1]), shape=(1000, 1000))
    array.offsets = np.int64([2**32, 1])
    assert np.array_equal(ol.multiply(array, 2).toarray(), 2 * np.eye(1000, k=1))
    for offsets, error in (([0.5, 1], TypeError), ([1, 1], ValueError)):
        array.offsets = np.array(offsets)
        with pytest.raises(error, match="multiply: a's offsets"):
            ol.multiply(array, 2)


def test_from_dense_points_a_scipy_array_to_from_scipy():
    with pytest.raises(TypeError, match="from_scipy takes it"):
        ol.Csr.from_dense(sp.csr_array(MATRIX))


def test_repeats_that_overflow_their_type_are_refused():
    with pytest.raises(ValueError, match="add up to 400, which does not fit in uint8"):
        ol.RowSparse([0, 0], np.uint8([200, 200]), 1).to_dense()


@pytest.mark.parametrize("family", ["array", "matrix"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_scipy_format_goes_in_and_its_family_comes_out(name, family):
    array = getattr(sp, f"{name}_{family}")(MATRIX)
    wanted = getattr(sp, f"{'csc' if name == 'csc' else 'csr'}_{family}")
    for result in (ol.add(array, array), ol.multiply(2, array)):
        assert type(result) is wanted
        result.check_format(full_check=True)
        assert np.array_equal(result.toarray(), 2 * MATRIX)
    assert type(ol.add(array, 1)) is np.ndarray
    assert type(ol.add(ol.Csr.from_dense(MATRIX), array)) is getattr(sp, f"csr_{family}")
    assert ol.Pattern.from_mask(array) == ol.Pattern.from_mask(ol.Csr.from_scipy(array))


@pytest.mark.parametrize("kind", [sp.csr_array, sp.coo_array, sp.dok_array])
def test_scipy_vectors_go_in(kind):
    vector = kind(np.array([0, 2, 0, 3]))
    assert ol.multiply(vector, 2).toarray().tolist() == [0, 4, 0, 6]
    assert np.array_equal(ol.multiply(vector, MATRIX).toarray(), MATRIX * [0, 2, 0, 3])


def test_scipys_spare_room_and_stale_flags_do_no_harm():
    array = sp.csr_array(MATRIX)
    assert array.has_canonical_format
    array.indices[1:3] = 3, 0
    array.indices, array.data = np.r_[array.indices, 99], np.r_[array.data, 1]
    assert unpack(ol.multiply(array, 1)).dense[1].tolist() == [4, 0, 0, 3]


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        (([0, 1], [2], [1], (1, 2)), ValueError, "columns[0] is 2, but the array has 2 columns"),
        (([0, 1], [-1], [1], (1, 2)), ValueError, "columns[0] is -1"),
        (([0, 1], np.uint64([2**63]), [1], (1, 2)), ValueError, f"columns[0] is {2**63},"),
        ((np.uint64([0, 2**63]), [0], [1], (1, 2)), ValueError, f"offsets[1] is {2**63},"),
        ((np.uint64([2**64 - 1]), [[1]], (3, 1)), ValueError, f"rows[0] is {2**64 - 1},"),
        (([0, 2, 1], [0], [1], (2, 2)), ValueError, "offsets[2] is 1, but must not fall"),
        (([1, 1], [0], [1], (1, 2)), ValueError, "offsets[0] is 1, but must be 0"),
        (([0, 2], [0], [1], (1, 2)), ValueError, "must be the number of entries, which is 1"),
        (([0, 1], [0], [1], (2, 2)), ValueError, "offsets has 2 entries"),
        (([0, 1], [0], [1, 2], (1, 2)), ValueError, "values has the shape [2], but must have [1]"),
        (([0, 1], [0.0], [1], (1, 2)), TypeError, "columns is float64, but must hold integers"),
        (([0, 1], [0], [1], (1, 2, 2)), ValueError, "shape is [1, 2, 2]"),
        (([0, 0], [], [], (1, -2)), ValueError, "no size may be negative"),
        (([0, 0], [], [], (1, 2.5)), TypeError, "shape is 2.5, but must be an integer"),
        (([3], [[1]], (3, 1)), ValueError, "rows[0] is 3, but the array has 3 rows"),
        (([0], [[1, 2]], (3, 1)), ValueError, "values has the shape [1, 2], but must have [1, 1]"),
        (([0], [["x"]], (3, 1)), TypeError, "values is a list of <U1"),
    ],
)
def test_bad_parts_are_refused_when_made(arguments, error, text):
    kind = ol.Csr if len(arguments) == 4 else ol.RowSparse
    with pytest.raises(error, match=f"{kind.__name__}: .*{re.escape(text)}"):
        kind(*arguments)


def cut_short(array, part):
    setattr(array, part, getattr(array, part)[:-1])


def set_second(array, part, value):
    getattr(array, part)[1] = value


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *itertools.product(
            ["csr", "csc", "bsr"],
            [
                (cut_short, "data"),
                (cut_short, "indices"),
                (cut_short, "indptr"),
                (set_second, "indices", 2**30),
                (set_second, "indices", -1),
                (set_second, "indptr", 2**30),
                (set_second, "indptr", -1),
            ],
        ),
        ("coo", (cut_short, "data")),
        ("coo", (set_second, "row", 2**30)),
        ("coo", (set_second, "col", -1)),
        ("dia", (cut_short, "data")),
        ("lil", (set_second, "data", [1.0])),
        ("lil", (set_second, "rows", [0, 99])),
    ],
)
def test_a_damaged_scipy_array_is_refused_by_every_traversal(name, damage):
    sound = sp.csc_array(MATRIX.T) if name == "csc" else sp.csr_array(MATRIX.T)
    array = sp.csr_array(MATRIX).tobsr((1, 2)) if name == "bsr" else sp.coo_array(MATRIX)
    array = array.asformat(name)
    damage[0](array, *damage[1:])
    for run, other in itertools.product([ol.add, ol.multiply], [sound, MATRIX, sound[[0]], array]):
        with pytest.raises(ValueError, match=f"{run.__name__}: a's "):
            run(array, other)
    with pytest.raises(ValueError, match="multiply_backward: grad's "):
        ol.multiply_backward(array, sound, 2)
    with pytest.raises(ValueError, match=r"Pattern\.from_mask: mask's "):
        ol.Pattern.from_mask(array)


@pytest.mark.parametrize("shape", [(1, 20_000), (700, 30)])
def test_one_index_out_of_place_is_found_wherever_it_lies(shape):
    rng = np.random.default_rng(1)
    a, b = (make(rng, "csr", shape, np.float32, 0.4).given for _ in "ab")
    columns = a.columns
    for place in [0, len(columns) - 1, *range(2030, 2060), *rng.integers(len(columns), size=30)]:
        own = columns[place]
        columns[place] = shape[1]
        for other in (b, 2, np.ones((shape[0], 1)), np.ones(shape[1]), np.ones(shape)):
            with pytest.raises(ValueError, match=rf"a's columns\[{place}\] is {shape[1]}"):
                ol.multiply(a, other)
        columns[place] = columns[place - 1]
        assert np.array_equal(ol.add(a, b).to_dense(), a.to_scipy().toarray() + b.to_dense())
        assert ol.multiply(a, 2).nnz == a.to_scipy().tocoo().tocsr().nnz
        columns[place] = own


@pytest.mark.parametrize("kind", [ol.Csr, ol.RowSparse])
def test_arrays_pickle_and_copy(kind):
    array = kind.from_dense(MATRIX)
    for other in (pickle.loads(pickle.dumps(array)), copy.deepcopy(array)):
        assert type(other) is kind
        assert np.array_equal(other.to_dense(), MATRIX)
    with pytest.raises(ValueError, match="the stored format is version 2"):
        array.__setstate__(array.__getstate__() | {"version": 2})
    with pytest.raises(ValueError, match=f"{kind.__name__}: "):
        array.__setstate__(array.__getstate__() | {"shape": (4, 1)})


def test_the_example_normalises_counts(capsys):
    assert normalise_counts(["--cells", "300", "--genes", "200"]) == 0
    assert "agrees with SciPy" in capsys.readouterr().out


@pytest.mark.parametrize("kind", [ol.Csr, ol.RowSparse])
@pytest.mark.parametrize("update", [operator.iadd, operator.isub, operator.imul, operator.itruediv])
def test_an_operator_in_place_updates_the_array_itself(kind, update):
    dense, other = np.array([[0, 2], [0, 0], [4, 6]]), np.array([[1, 0], [3, 0], [0, 5]])
    is_sum = update in (operator.iadd, operator.isub)
    operands = [ol.Csr.from_dense(other), ol.RowSparse.from_dense(other)] if is_sum else [2, 0.5]
    for dtype, operand in itertools.product([np.int32, np.float64], operands):
        array = kind.from_dense(dense.astype(dtype))
        assert update(array, operand) is array
        expected = update(dense.astype(float), other if is_sum else operand)
        np.testing.assert_array_equal(array.to_dense(), expected)


def test_an_operator_in_place_writes_the_callers_values_where_the_result_fits_them():
    values = np.array([1.0, 2.0])
    matrix = ol.Csr([0, 2], [0, 1], values, (1, 2))
    matrix *= 2
    matrix += matrix
    assert values.tolist() == [4, 8]
    unsorted = alias = ol.Csr([0, 3], [1, 0, 1], [1.0, 2.0, 3.0], (1, 2))
    unsorted *= 2
    assert alias.to_dense().tolist() == [[4, 8]]


def test_an_update_that_the_array_cannot_hold_is_refused():
    matrix = ol.Csr.from_dense([[0.0, 2.0]])
    with pytest.raises(TypeError, match="add: the result is dense, but must be sparse to update"):
        matrix += 1
    with pytest.raises(ValueError, match=r"multiply: the result is \[3, 2\], but must be \[1, 2\]"):
        matrix *= np.ones((3, 1))
    assert matrix.to_dense().tolist() == [[0, 2]]


@pytest.mark.parametrize("kind", [ol.Csr, ol.RowSparse])
def test_nothing_makes_a_sparse_array_dense_unasked(kind):
    a = kind.from_dense([[0, 2], [0, 0]])
    total = sum([a, a])
    assert (type(total), total.to_dense().tolist()) == (kind, [[0, 4], [0, 0]])
    assert not np.shares_memory(sum([a]).values, a.values)
    assert (1 + a).tolist() == [[1, 3], [1, 1]]
    for convert in (np.asarray, np.array, lambda a: np.stack([a, a]), ol.inverse):
        with pytest.raises(TypeError, match=r"made dense only by to_dense\(\)"):
            convert(a)
