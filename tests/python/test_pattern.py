import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from matplotlib import pyplot

from oarlock import Csr, Pattern, RowSparse

SHAPES = [(1, 1), (12, 12), (5, 17), (17, 5), (0, 4), (4, 0)]


def random_mask(shape, density=0.3, seed=0):
    return np.random.default_rng(seed).random(shape) < density


def positions(shape):
    return np.arange(shape[0])[:, None] + shape[1] - shape[0], np.arange(shape[1])


def assert_pairs(pattern, mask):
    assert pattern.shape == mask.shape
    np.testing.assert_array_equal(pattern.to_mask(), mask)
    assert pattern.nnz == mask.sum(axis=(-1, -2)).max(initial=0)
    assert pattern == Pattern.from_mask(mask)
    assert pattern == Pattern.from_csr(*pattern.to_csr(), shape=mask.shape[-2:])


@pytest.mark.parametrize("shape", SHAPES)
def test_rules_line_the_last_query_up_with_the_last_key(shape):
    i, j = positions(shape)
    assert_pairs(Pattern.causal(shape), j <= i)
    assert_pairs(Pattern.window(shape, 2), (j <= i) & (j >= i - 2))
    assert_pairs(Pattern.window(shape, 1, 2, 3), np.isin(j - i, [-3, 0, 3, 6]))
    assert_pairs(Pattern.window(shape, 2**62, 2**62, 2**62), j == i)
    assert_pairs(Pattern.window(shape, 2**62, 2**62), np.ones(shape, bool))
    tokens = [key for key in (16, 0, 3, 3) if key < shape[1]]
    assert_pairs(Pattern.global_tokens(shape, tokens), np.isin(i, tokens) | np.isin(j, tokens))


def test_a_range_of_global_tokens_stops_at_the_last_key():
    assert Pattern.global_tokens((1, 3), range(1, 5)) == Pattern.global_tokens((1, 3), [1, 2])


def test_blocks_expand_and_may_be_cut_short():
    coarse = random_mask((2, 5, 9), 0.5)
    fine = coarse.repeat(3, axis=1).repeat(4, axis=2)
    assert_pairs(Pattern.blocks(coarse, (3, 4)), fine)
    assert_pairs(Pattern.blocks(coarse, (3, 4), shape=(13, 34)), fine[:, :13, :34])
    assert_pairs(Pattern.blocks(coarse, 1), coarse)


def test_documents_attend_within_themselves():
    lengths = np.array([[3, 0, 1, 4], [8, 0, 0, 0]])
    owner = np.stack([np.arange(4).repeat(row) for row in lengths])
    mask = owner[:, :, None] == owner[:, None, :]
    assert_pairs(Pattern.documents(lengths[0]), mask[0])
    assert_pairs(Pattern.documents(lengths[:, None]), mask[:, None])
    assert_pairs(Pattern.documents(lengths[None]), mask[None])
    assert_pairs(Pattern.documents(lengths[:1]), mask[:1])
    assert Pattern.documents([]).shape == (0, 0)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i4"])
def test_indices_may_be_of_any_integer_type_and_order(dtype):
    mask = random_mask((9, 20))
    pairs = np.random.default_rng(1).permutation(np.argwhere(mask).repeat(2, axis=0)).astype(dtype)
    assert_pairs(Pattern.from_edges(pairs[:, 0], pairs[:, 1], shape=(9, 20)), mask)
    offsets, columns = Pattern.from_mask(mask).to_csr()
    assert_pairs(Pattern.from_csr(offsets.astype(dtype), columns, shape=(9, 20)), mask)
    assert_pairs(Pattern.from_csr(offsets, columns.astype(dtype), shape=(9, 20)), mask)
    assert_pairs(Pattern.from_mask(np.asfortranarray(mask.astype(dtype) * 2)), mask)


def test_columns_past_a_heads_last_offset_are_padding():
    pattern = Pattern.from_csr([[0, 1, 1], [0, 2, 3]], [[1, -5, 99], [1, 0, 1]], shape=2)
    assert_pairs(pattern, np.array([[[0, 1], [0, 0]], [[1, 1], [0, 1]]], bool))
    assert pattern.to_csr()[1].tolist() == [[1, 0, 0], [0, 1, 1]]


def test_heads_may_share_offsets():
    assert_pairs(
        Pattern.from_csr([0, 1, 2], [[0, 1], [1, 0]]), np.array([np.eye(2), 1 - np.eye(2)]) > 0
    )


@pytest.mark.parametrize("family", ["array", "matrix"])
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
def test_a_sparse_matrix_gives_its_nonzero_entries(form, family):
    stored = scipy.sparse.kron(scipy.sparse.csr_array(np.eye(2)), np.tri(4), "bsr")
    assert stored.nnz == 32
    matrix = getattr(scipy.sparse, f"{form}_{family}")(stored)
    assert_pairs(Pattern.from_mask(matrix), stored.toarray() != 0)
    assert Pattern.blocks(matrix, 2) == Pattern.blocks(stored.toarray() != 0, 2)


@pytest.mark.parametrize("dtype", ["?", "i1", "i8", "f4", "f8", "c8"])
def test_repeats_add_up_and_the_matrix_is_not_changed(dtype):
    values = np.array([0, 1, 2, -1, 0, 3, -2]).astype(dtype)
    columns, offsets = np.array([1, 2, 0, 2, 0, 3, 0]), np.array([0, 5, 7])
    matrix = scipy.sparse.csr_array((values, columns, offsets), shape=(2, 4))
    mask = np.array([[1, 0, dtype == "?", 0], [1, 0, 0, 1]], bool)
    for form in (matrix, matrix.tocoo(), Csr(offsets, columns, values, (2, 4))):
        assert_pairs(Pattern.from_mask(form), mask)
    assert_pairs(Pattern.from_mask(matrix.T), mask.T)
    assert matrix.indices.tolist() == [1, 2, 0, 2, 0, 3, 0]


def test_the_zeros_in_a_stored_row_are_no_pairs():
    rows = RowSparse([1, 1], [[1, 0, np.nan], [-1, 0, 2]], (2, 3))
    assert_pairs(Pattern.from_mask(rows), np.array([[0, 0, 0], [0, 0, 1]], bool))


@pytest.mark.parametrize("hiding", [-np.inf, np.finfo("f4").min, -1e4])
def test_an_additive_mask_is_refused(hiding):
    mask = np.where(np.tri(3), 0, hiding)
    with pytest.raises(ValueError, match="additive"):
        Pattern.from_mask(scipy.sparse.csr_array(mask))
    with pytest.raises(TypeError, match="must hold booleans"):
        Pattern.from_mask(mask)
    with pytest.raises(ValueError, match="additive"):
        Pattern.blocks(mask.clip(-(2**30)).astype(np.int32), 2)


def test_and_is_refused_as_it_would_drop_a_pattern():
    with pytest.raises(TypeError, match="truth value, but has none: combine patterns with &"):
        _ = Pattern.causal(8) and Pattern.window(8, 2, 2)


def test_union_and_intersection_broadcast():
    a, b = random_mask((2, 1, 10, 30), 0.5), random_mask((3, 10, 30), 0.5, seed=1)
    assert_pairs(Pattern.from_mask(a) | Pattern.from_mask(b), a | b)
    assert_pairs(Pattern.from_mask(a) & Pattern.from_mask(b), a & b)
    with pytest.raises(TypeError, match="from_mask"):
        Pattern.from_mask(a) | a


def test_stack_adds_a_dimension():
    mask = random_mask((2, 3, 6, 7))
    assert_pairs(Pattern.stack(Pattern.stack(map(Pattern.from_mask, item)) for item in mask), mask)


def test_index_gives_places_in_csr_order():
    shared = random_mask((20, 40))
    pattern = Pattern.from_mask(shared | random_mask((2, 20, 40), seed=1))
    queries, keys = np.nonzero(shared)
    places = pattern.index(queries, keys)
    for head, mask in enumerate(pattern.to_mask()):
        np.testing.assert_array_equal(np.argwhere(mask)[places[head]].T, [queries, keys])


def test_density_is_each_cells_share():
    mask = random_mask((2, 12, 20))
    expected = mask.reshape(2, 3, 4, 4, 5).mean(axis=(2, 4))
    np.testing.assert_allclose(Pattern.from_mask(mask).density((3, 4)), expected, rtol=1e-6)
    np.testing.assert_array_equal(Pattern.from_mask(mask).density(100), mask)


def test_plot_draws_the_chosen_head():
    mask = random_mask((2, 8, 9))
    axes = Pattern.from_mask(mask).plot(head=1)
    np.testing.assert_array_equal(axes.images[0].get_array(), mask[1])
    pyplot.close("all")


def test_rules_stay_small_at_a_million_tokens():
    length = 1_000_000
    pattern = Pattern.causal(length) & Pattern.documents([length // 2] * 2)
    assert pattern.nnz == (length // 2) * (length // 2 + 1)
    assert len(pickle.dumps(pattern)) < 21 * length


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickles_and_copies(protocol):
    for pattern in (Pattern.from_mask(random_mask((2, 9, 30))), Pattern.causal(0)):
        again = pickle.loads(pickle.dumps(pattern, protocol))
        assert again == pattern == copy.deepcopy(pattern)
        assert hash(again) == hash(pattern)
        assert again != Pattern.causal(9)


def restore(**changes):
    """A pattern from state as format version 1 stores it."""
    state = {
        "version": 1,
        "shape": (2, 6),
        "run_offsets": np.array([0, 2, 3]),
        "runs": np.array([[0, 1, 1], [3, 3, 1], [1, 3, 2]], np.int32),
    }
    pattern = Pattern.__new__(Pattern)
    pattern.__setstate__(state | changes)
    return pattern


def test_format_version_1_opens():
    assert_pairs(restore(), np.array([[1, 0, 0, 1, 1, 1], [0, 1, 0, 1, 0, 1]], bool))
    assert b"oarlock\nPattern" in pickle.dumps(restore(), protocol=0)


BAD_PATTERNS = {
    "from_csr: columns[1] is -1, but the pattern has 2 keys": lambda: Pattern.from_csr(
        [0, 1, 2], [0, -1]
    ),
    "from_csr: columns[1, 0] is 2, but the pattern has 2": lambda: Pattern.from_csr(
        [0, 1, 2], [[0, 1], [2, 1]]
    ),
    "from_csr: columns[0] is 4294967296": lambda: Pattern.from_csr([0, 1], [2**32]),
    "columns[0] is 18446744073709551615": lambda: Pattern.from_csr(
        [0, 1], np.array([2**64 - 1], "u8")
    ),
    "offsets[2] is 1, but the one before it is 2": lambda: Pattern.from_csr([0, 2, 1], [0, 1]),
    "offsets[2] is 3, but must be from 0 to 2": lambda: Pattern.from_csr([0, 1, 3], [0, 1]),
    "offsets[0] is 1, but offsets start at 0": lambda: Pattern.from_csr([1, 2], [0, 0]),
    "offsets is [3], but 3 queries need 4 offsets": lambda: Pattern.from_csr([0, 0, 0], [], 3),
    "offsets is [0], but 0 queries need 1": lambda: Pattern.from_csr([], []),
    "offsets has the shape [], but its rank must be from 1 to 3": lambda: Pattern.from_csr(0, []),
    "leading dimensions must broadcast": lambda: Pattern.from_csr([[0, 1]] * 2, [[0]] * 3),
    "from_edges: queries[1] is 3, but the pattern has 3": lambda: Pattern.from_edges(
        [0, 3], [0, 0], (3, 9)
    ),
    "from_edges: keys[0] is -1": lambda: Pattern.from_edges([0], [-1], 3),
    "queries is [1] and keys is [2]": lambda: Pattern.from_edges([0], [0, 1], 3),
    "from_mask: mask has the shape [3], but its rank": lambda: Pattern.from_mask([True] * 3),
    "causal: the shape is [-1, -1]": lambda: Pattern.causal(-1),
    "each size must be from 0 to 1073741824": lambda: Pattern.causal(2**30 + 1),
    "causal: shape is 1180591620717411303424": lambda: Pattern.causal(2**70),
    "causal: shape is (1, 2, 3), but must be one size": lambda: Pattern.causal((1, 2, 3)),
    "window: left is -1, but must be at least 0": lambda: Pattern.window(4, -1),
    "window: right is -2": lambda: Pattern.window(4, 1, -2),
    "window: dilation is 0": lambda: Pattern.window(4, 1, dilation=0),
    "global_tokens: tokens[0] is 4": lambda: Pattern.global_tokens(4, [4]),
    "blocks: block_size is 0": lambda: Pattern.blocks([[True]], 0),
    "the shape [5, 5] has [2, 2] blocks of [4, 4]": lambda: Pattern.blocks([[True]], 4, 5),
    "documents: lengths[1] is -2": lambda: Pattern.documents([1, -2]),
    "lengths[1] adds up to 4, but must add up to 3": lambda: Pattern.documents([[1, 2], [2, 2]]),
    "pass lengths[:, None] for items": lambda: Pattern.documents([[1, 3], [3, 1]]),
    "stack: patterns[1] is [3, 3]": lambda: Pattern.stack([Pattern.causal(2), Pattern.causal(3)]),
    "stack: patterns is empty": lambda: Pattern.stack([]),
    "the shapes are [2, 2] and [2, 3]": lambda: Pattern.causal(2) | Pattern.causal((2, 3)),
    "are 0 and 1, but the pattern lacks that pair": lambda: Pattern.causal(2).index([0], [1]),
    "plot: head is 1, but the pattern has 1": lambda: Pattern.causal(2).plot(head=1),
    "the stored format is version 3": lambda: restore(version=3),
    "runs[1] is [3, 3, 1], but a row's keys must rise and stay below 5": lambda: restore(
        shape=(2, 5)
    ),
}


@pytest.mark.parametrize("text", BAD_PATTERNS)
def test_bad_values_are_named(text):
    with pytest.raises(ValueError, match=r"^Pattern") as caught:
        BAD_PATTERNS[text]()
    assert text in str(caught.value)


BAD_TYPES = {
    "columns is float64, but must hold integers": lambda: Pattern.from_csr([0, 1], [0.0]),
    "tokens is bool, but must hold integers": lambda: Pattern.global_tokens(2, [True, False]),
    "mask is float64, but must hold booleans": lambda: Pattern.from_mask(np.eye(2)),
    "shape is 2.0, but must be an integer": lambda: Pattern.causal(2.0),
    "left is None, but must be an integer": lambda: Pattern.window(2, None),
    r"patterns\[0\] is of type int": lambda: Pattern.stack([1]),
    "use a maker": lambda: Pattern(np.eye(2)),
}


@pytest.mark.parametrize("text", BAD_TYPES)
def test_bad_types_are_named(text):
    with pytest.raises(TypeError, match=text):
        BAD_TYPES[text]()


def test_what_cannot_fit_in_memory_is_refused_with_its_size():
    with pytest.raises(MemoryError, match=r"Pattern.to_mask: cannot allocate \d+ bytes"):
        Pattern.causal((2**19, 2**30)).to_mask()
    with pytest.raises(MemoryError, match=r"runs of a Pattern .* cannot allocate \d+ bytes"):
        Pattern.global_tokens(2**30, np.arange(30_000) ** 2).index([0], [0])


@pytest.mark.parametrize(
    ("queries", "keys", "text"),
    [
        ([0, 0], [1], r"queries\[1\] is 0, but must be above the one before it, 0"),
        ([0], [2, 1], r"keys\[1\] is 1, but must be above the one before it, 2"),
        ([0], [3], r"keys\[0\] is 3, but the pattern has 3 keys"),
        ([-1], [0], r"queries\[0\] is -1"),
    ],
)
def test_select_takes_only_rising_indices_of_its_own(queries, keys, text):
    with pytest.raises(ValueError, match=f"Pattern.select: {text}"):
        Pattern.causal(3).select(queries, keys)
