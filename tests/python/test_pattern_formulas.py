"""Large patterns, which keep their formulas and list their runs only when they must."""

import functools
import operator
import pickle
import sys

import numpy as np
import pytest

import oarlock as ol
from oarlock import Pattern

# Just long enough to be kept as a formula.
LENGTH = 2060


def draw_operand(rng, shape):
    """A pattern, and its mask as NumPy makes it."""
    queries, keys = shape
    i, j = np.arange(keys - queries, keys, dtype=np.int32)[:, None], np.arange(keys, dtype=np.int32)
    kind = rng.integers(6 if queries == keys else 5)
    if kind < 2:
        left, right = rng.choice([0, 3, 40, 5000], 2)
        step = rng.choice([1, 1, 2, 3, 4, 7, 300])
        gaps = np.arange(-keys, queries)
        kept = (gaps % step == 0) & (gaps >= -left * step) & (gaps <= right * step)
        return Pattern.window(shape, left, right, step), kept[j - i + keys]
    if kind == 2:
        tokens = rng.choice(keys, rng.choice([0, 2, 90]))
        return Pattern.global_tokens(shape, tokens), np.isin(i, tokens) | np.isin(j, tokens)
    if kind == 3:
        blocks = rng.random((-(-queries // 7), -(-keys // 30))) < 0.4
        mask = blocks.repeat(7, 0).repeat(30, 1)[:queries, :keys]
        return Pattern.blocks(blocks, (7, 30), shape), mask
    if kind == 4:
        mask = np.zeros(shape, bool)
        mask.flat[rng.integers(mask.size, size=20_000)] = True
        return Pattern.from_mask(mask), mask
    ends = np.sort([*rng.integers(keys, size=30), keys])
    owner = np.searchsorted(ends, j, "right")
    return Pattern.documents(np.diff(ends, prepend=0)), owner[:, None] == owner


def draw_formula(rng, shape, operands):
    if operands == 1:
        return draw_operand(rng, shape)
    left = rng.integers(1, operands)
    (a, a_mask), (b, b_mask) = (draw_formula(rng, shape, n) for n in (left, operands - left))
    join = operator.or_ if rng.random() < 0.6 else operator.and_
    return join(a, b), join(a_mask, b_mask)


def assert_pairs(pattern, mask):
    listed = Pattern.from_mask(mask)
    assert pattern.nnz == np.count_nonzero(mask, axis=(-1, -2)).max()
    assert pattern == listed
    assert hash(pattern) == hash(listed)
    assert pickle.loads(pickle.dumps(pattern)) == listed
    used = mask.reshape(-1, mask.shape[-1]).any(0)
    np.testing.assert_array_equal(pattern.used_keys(), np.flatnonzero(used))
    rows, keys = np.arange(3, mask.shape[-2], 50), np.arange(100, mask.shape[-1] - 9, 3)
    assert pattern.select(rows, keys) == Pattern.from_mask(mask[..., rows[:, None], keys])


@pytest.mark.parametrize("seed", range(15))
def test_a_formula_has_the_pairs_of_its_mask(seed):
    shape = [(LENGTH, LENGTH), (1000, 4300), (4300, 1000)][seed % 5 % 3]
    assert_pairs(*draw_formula(np.random.default_rng(seed), shape, 1 + seed % 6))


def test_formulas_stack_and_broadcast():
    rng = np.random.default_rng(0)
    items, heads = ([draw_formula(rng, (LENGTH, LENGTH), 2) for _ in range(2)] for _ in range(2))
    pattern = Pattern.stack(Pattern.stack([item]) for item, _ in items)
    pattern &= Pattern.stack(head for head, _ in heads)
    masks = np.array([[item & head for _, head in heads] for _, item in items])
    assert_pairs(pattern, masks)


def interleaved(shape, reach=512):
    return Pattern.window(shape, reach, dilation=2) | Pattern.window(shape, reach, dilation=3)


def test_a_formula_gives_the_same_bits_as_its_runs():
    make = functools.partial(interleaved, LENGTH, 40)
    listed = Pattern.from_mask(make().to_mask())
    rng = np.random.default_rng(0)
    q = rng.standard_normal((2, LENGTH, 4), np.float32)
    for options in ({}, {"bias": rng.standard_normal(listed.nnz, np.float32)}):
        got, wanted = (ol.sparse_attention(q, q[:1], q[:1], p, **options) for p in (make(), listed))
        np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(make().to_csr()[1], listed.to_csr()[1])
    np.testing.assert_array_equal(make().density(9), listed.density(9))
    assert make().index([900], [897]) == listed.index([900], [897])


def test_formulas_that_differ_in_one_row_are_unequal():
    a, b = (Pattern.from_edges([LENGTH - 1], [key], LENGTH) for key in (0, 1))
    assert interleaved(LENGTH) | a != interleaved(LENGTH) | b
    assert interleaved(LENGTH) | a == a | interleaved(LENGTH)


def test_a_long_chain_of_operations_stays_right():
    shape = (2, 2**22)
    pattern = base = interleaved(shape, 40)
    for step in range(5000):
        pattern = (pattern & Pattern.window(shape, 200 + step)) | Pattern.window(shape, step % 4)
    assert pattern == base | Pattern.window(shape, 3)
    doubled = base
    for _ in range(100):
        doubled = (doubled & Pattern.causal(shape)) | (doubled & Pattern.window(shape, 9))
    assert doubled == base


def test_few_pairs_among_many_keys_cost_little():
    last = 2**30 - 1
    shape = (1, last + 1)
    assert Pattern.window(shape, 1).used_keys().tolist() == [last - 1, last]
    assert Pattern.from_edges([0, 0], [last, 5], shape).used_keys().tolist() == [5, last]
    odd = Pattern.window(shape, last, dilation=2)
    assert odd.select([0], [0, 1, last]).to_mask().tolist() == [[False, True, True]]
    assert (odd & Pattern.window(shape, last, dilation=3)).nnz == last // 6 + 1
    assert interleaved(shape, last).nnz == 2**29 + last // 3 - last // 6
    assert Pattern.causal(last).nnz == last * (last + 1) // 2


WITH_LITTLE_MEMORY = """
import pickle, resource
import numpy as np
import oarlock as ol
from oarlock import Pattern

ol.set_num_threads(1)
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
def allow(size):
    _, most = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + size, most))
allow(2**28)

length = 1_024_000
starts = np.sort([0, *np.random.default_rng(0).choice(np.arange(1, length), 999, replace=False)])
lengths = np.diff(starts, append=length)
local = Pattern.global_tokens(length, starts) | Pattern.window(length, 64)
assert local.nnz > 2000 * length and pickle.loads(pickle.dumps(local)) == local
places = np.arange(length) - starts.repeat(lengths)
documents, causal = Pattern.documents(lengths), Pattern.causal(length)
for a, b, c in [(local, documents, causal), (causal, local, documents), (documents, causal, local)]:
    assert (a & b & c).nnz == np.minimum(places + 1, 66).sum()
x = np.ones((length, 1), np.float32)
allow(2**28 + 2 * length * 64)  # The kernel pads each key and value to a vector.
assert np.allclose(ol.sparse_attention(x, x, x, a & b & c), 1)

both = Pattern.window(length, 512, dilation=2) | Pattern.window(length, 512, dilation=3)
offsets = np.union1d(2 * np.arange(513), 3 * np.arange(513))
assert both.nnz == (length - offsets).sum() and len(pickle.dumps(both)) < 1000
assert both.used_keys().size == length
heads = Pattern.from_mask(np.random.default_rng(0).random((100, 100, 100)) < 0.5)
items = Pattern.from_mask(heads.to_mask()[:, None])
allow(2**28)
for use in (
    lambda: both.index([0], [0]),
    lambda: ol.sparse_attention(x, x, x, both),
    lambda: items | heads,
):
    try:
        use()
    except MemoryError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc to limit its memory")
def test_memory_follows_the_result_at_a_million_tokens(python):
    runs, plan, broadcast = python("-c", WITH_LITTLE_MEMORY).stdout.splitlines()
    assert "runs of a Pattern of [1024000, 1024000]: cannot allocate" in runs
    assert "plan: cannot allocate" in plan
    assert "Pattern | Pattern: cannot allocate" in broadcast


# (window(1, dilation=2) | global_tokens([0]) | two listed rows) & documents([1, 3])
FORMAT_2 = [
    *(0, 4, 0, 1, 0, 2),
    *(0, 2, 1, 0),
    *(0, 8, 3, 2, 0, 0, 1, 2, 1, 1),
    *(1, 3, 0, 1, 2),
    *(0, 3, 2, 1, 4),
    *(2, 2, 3, 4),
    5,
]


def restore(formulas, shape=(4, 4)):
    pattern = Pattern.__new__(Pattern)
    pattern.__setstate__({"version": 2, "shape": shape, "formulas": np.array(formulas)})
    return pattern


def test_format_version_2_opens():
    wanted = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 1, 1, 1]]
    assert restore(FORMAT_2) == Pattern.from_mask(wanted)


def test_damaged_formulas_are_refused_or_make_a_sound_pattern():
    refused = 0
    for place in range(len(FORMAT_2)):
        with pytest.raises(ValueError, match=r"^Pattern"):
            restore([*FORMAT_2[:place], -1])
        for word in (0, 1, 3, 5, 2**31, 2**63 - 1):
            try:
                pattern = restore([*FORMAT_2[:place], word, *FORMAT_2[place + 1 :]])
            except ValueError:
                refused += 1
            else:
                assert pattern == Pattern.from_csr(*pattern.to_csr())
    assert refused > 3 * len(FORMAT_2)


def test_a_stored_formula_may_not_be_too_deep():
    words = [0, 4, 0, 1, 0, 1]
    for record in range(100_000):
        words += [1 + record % 2, 2, record + 1, 0]
    with pytest.raises(ValueError, match="damaged"):
        restore([0, 2, 1, 0, *words, 0])
