"""oarlock.compat.flex, held to rules and scores that are evaluated at every pair."""

import copy
import doctest
import functools
import inspect
import math
import random

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as theirs
from torch.utils import checkpoint

import oarlock as ol
from oarlock.compat import flex
from oarlock.compat.flex import _tiles, create_block_mask, flex_attention

B, H, QUERIES, KEYS = 2, 3, 150, 203
torch.manual_seed(0)
TEXTS = torch.randint(0, 40, (B, KEYS)).eq(0).cumsum(1)
BLOCKS = torch.rand(H, 5, 7) < 0.5
LEVELS = torch.randint(0, 3, (10, 13))
SOME = torch.rand(QUERIES, KEYS) < 0.2
WEIGHTS = torch.linspace(-1, 1, KEYS).index_fill(0, torch.tensor([20, 99]), math.nan)
LEARNT = torch.ones((), requires_grad=True)
SLOPES = torch.tensor([0.5, 0.1, 0.01])


def causal(b, h, i, j):
    return j <= i


def in_place(b, h, i, j):
    keeps = j <= i
    keeps &= i - j < 30
    return keeps


def through_a_view(b, h, i, j):
    keeps = j <= i
    keeps.view(1).logical_not_()
    return keeps


def changes_its_argument(b, h, i, j):
    j -= 4
    return j <= i


RULES = {
    "causal": causal,
    "all": flex.noop_mask,
    "none": lambda b, h, i, j: i < 0,
    "a window for each head": lambda b, h, i, j: (i - j).abs() <= 20 * h,
    "packed texts": flex.and_masks(causal, lambda b, h, i, j: TEXTS[b][i] == TEXTS[b, j]),
    "a prefix": flex.or_masks(causal, lambda b, h, i, j: j < 30 + b),
    "dilated": lambda b, h, i, j: ((i - j) % 3 == 0) & (j - i < 40),
    "an image": lambda b, h, i, j: (i // 14 - j // 14) ** 2 + (i % 14 - j % 14) ** 2 < 9,
    "a table of blocks": lambda b, h, i, j: BLOCKS[h, i // 32, j // 32],
    "a table from its end": lambda b, h, i, j: BLOCKS[0][i // 32 - 3, j // 32 - 2],
    "a table of numbers": lambda b, h, i, j: LEVELS[i // 16, j // 16] > 0,
    "a dense mask": lambda b, h, i, j: SOME[i][j],
    "one pair": lambda b, h, i, j: (i * 203 + j) ^ 12345 == 0,
    "floats": lambda b, h, i, j: i / (j + 1) >= 0.5,
    "NaN": lambda b, h, i, j: WEIGHTS[i] - WEIGHTS[j] <= 0.5,
    "overflow": lambda b, h, i, j: (i + j).to(torch.int8) > 0,
    "half precision": lambda b, h, i, j: (i + 2000).bfloat16() == (j + 2000).bfloat16(),
    "integers": lambda b, h, i, j: (j <= i).int() * 2,
    "in place": in_place,
    "through a view": through_a_view,
    "a changed argument": changes_its_argument,
    "two integer types": lambda b, h, i, j: i.byte() // 2 + j.byte() // 2 < LEVELS.sum() + 200,
}
SCORES = {
    "none": None,
    "as it is": lambda s, b, h, i, j: s,
    "ALiBi": lambda s, b, h, i, j: s + SLOPES[h] * (j - i),
    "ALiBi, shifted": lambda s, b, h, i, j: s + SLOPES[h] * (j.float() - (i + 7)).abs(),
    "a sum of the indices": lambda s, b, h, i, j: s + ((j - 3) - (5 - i)) / 100,
    "scaled": lambda s, b, h, i, j: 1 - (s + b) * 0.5,
    "a soft cap": lambda s, b, h, i, j: 2 * torch.tanh(s / 2),
    "a cap and a term": lambda s, b, h, i, j: torch.tanh(s * 3) * -torch.tensor(1.5) - j / 50,
    "filled": lambda s, b, h, i, j: torch.where(j <= i, s, torch.full_like(s, -math.inf)),
    "in place": lambda s, b, h, i, j: s + (i - j).add_(3).relu_() / 100,
    "a mask": lambda s, b, h, i, j: torch.where(j <= i + 3, s, -math.inf),
    "a term for some": lambda s, b, h, i, j: torch.where(j < 9, s + 2, s).masked_fill(
        j == 7, -math.inf
    ),
}


def dense(rule, shape=(B, H, QUERIES, KEYS)):
    return theirs.create_mask(rule, *shape, "cpu").bool()


def as_tensor(pattern, shape=(B, H, QUERIES, KEYS)):
    return torch.from_numpy(pattern.to_mask()).expand(shape)


def inputs(dtype=torch.float64, key_heads=H):
    torch.manual_seed(1)
    shapes = (B, H, QUERIES, 8), (B, key_heads, KEYS, 8), (B, key_heads, KEYS, 5)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def by_every_pair(q, k, v, score_mod=None, mask=None):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if score_mod is not None:
        scores = score_mod(scores, *torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij"))
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def assert_same_with_gradients(got, expected, leaves):
    def all_of(results):
        return *results, *torch.autograd.grad(sum(x.square().sum() for x in results), leaves)

    torch.testing.assert_close(all_of(got), all_of(expected))


def count_evaluated(monkeypatch):
    sizes, evaluate = [], _tiles._Tiler._evaluate

    def counting(*arguments):
        sizes.append((mask := evaluate(*arguments)).size)
        return mask

    monkeypatch.setattr(_tiles._Tiler, "_evaluate", counting)
    return sizes


@pytest.mark.parametrize("name", ["create_block_mask", "flex_attention"])
def test_the_arguments_are_pytorchs(name):
    ours, expected = (inspect.signature(getattr(x, name)).parameters for x in (flex, theirs))
    assert list(ours)[: len(expected)] == list(expected)


@pytest.mark.parametrize("function", [create_block_mask, flex_attention])
def test_the_docstrings_examples_hold(function):
    names = {"ol": ol, "torch": torch, **vars(flex)}
    example = doctest.DocTestParser().get_doctest(function.__doc__, names, "flex", None, 0)
    results = doctest.DocTestRunner().run(example)
    assert (results.failed, results.attempted > 0) == (0, True)


@pytest.mark.parametrize(("most_tiles", "crowded"), [(1 << 14, 0.3), (1 << 14, 99), (9, 99)])
@pytest.mark.parametrize("name", RULES)
def test_the_pattern_has_exactly_the_rules_pairs(monkeypatch, name, most_tiles, crowded):
    monkeypatch.setattr(_tiles, "_MOST_TILES", most_tiles)
    monkeypatch.setattr(_tiles, "_CROWDED", crowded)
    monkeypatch.setattr(_tiles, "_PAIRS_AT_A_TIME", 20_000)
    mask = create_block_mask(RULES[name], B, H, QUERIES, KEYS, "cpu")
    assert as_tensor(mask.pattern).equal(dense(RULES[name]))


def random_number(rng, depth):
    if depth == 0:
        return rng.choice(
            ["i", "j", "(i - j)", "(i + j)", "(j - i + h)", "WEIGHTS[j]", "TEXTS[0, i]"]
        )
    x, y, n = (
        random_number(rng, depth - 1),
        random_number(rng, rng.randrange(depth)),
        rng.randint(1, 90),
    )
    forms = [
        *(f"({x} {sign} {other})" for sign in "+-*/" for other in (y, n, -n / 8)),
        *(f"({x} {sign} {other})" for sign in ("//", "%") for other in (n, -n, f"({y}.abs() + 1)")),
        *(f"{x}.{call}" for call in ["abs()", "neg()", "sqrt()", "square()", "floor()", "pow(3)"]),
        *(f"{x}.{call}" for call in ["half()", "double()", f"clamp(max={n})", f"clamp(-{n}, 9)"]),
        *(f"{x}.{call}({y})" for call in ["minimum", "maximum"]),
        *(
            f"{x}.nan_to_num(0, 0, 0).clamp(-999, 999).int().to(torch.{to})"
            for to in ["int8", "int64"]
        ),
        f"({n} - {x})",
        f"torch.add({x}, {y}, alpha=-2)",
        f"torch.div({x}, {n}, rounding_mode={rng.choice(['floor', 'trunc'])!r})",
        f"torch.where({random_truth(rng, depth - 1)}, {x}, {y})",
        f"({random_truth(rng, depth - 1)} * {n})",
    ]
    return rng.choice(forms)


def random_truth(rng, depth):
    if depth > 0 and rng.random() < 0.3:
        return (
            f"({random_truth(rng, depth - 1)} {rng.choice('&|^')} ~{random_truth(rng, depth - 1)})"
        )
    other = rng.choice([rng.randint(-40, 140), rng.uniform(-9, 9), random_number(rng, 0)])
    return f"({random_number(rng, depth)} {rng.choice(['<', '<=', '>', '>=', '==', '!='])} {other})"


@pytest.mark.parametrize("seed", range(4))
def test_bounds_never_decide_a_random_rule_wrongly(monkeypatch, seed):
    monkeypatch.setattr(_tiles, "_CROWDED", 99)
    rng, shape = random.Random(seed), (1, 2, QUERIES, KEYS)
    for _ in range(50):
        text = random_truth(rng, rng.randint(1, 3))
        rule = eval(f"lambda b, h, i, j: {text}")
        pattern = create_block_mask(rule, *shape, "cpu").pattern
        assert as_tensor(pattern, shape).equal(dense(rule, shape)), text


def test_a_long_rule_is_evaluated_only_along_its_edges(monkeypatch):
    length, sizes = 100_000, count_evaluated(monkeypatch)
    texts = torch.arange(length) // 5000
    mask = create_block_mask(
        flex.and_masks(lambda b, h, i, j: texts[i] == texts[j], in_place),
        8,
        8,
        length,
        length,
        "cpu",
    )
    assert mask.pattern == ol.Pattern.documents([5000] * 20) & ol.Pattern.window(length, 29)
    assert sum(sizes) < 64 * length


def test_a_rule_may_have_very_many_steps():
    def rule(b, h, i, j):
        return functools.reduce(lambda x, _: x + 1, range(600), sum([i] * 600) - 600 * j) == 600

    assert create_block_mask(rule, 1, 1, 40, 40, "cpu").pattern == ol.Pattern.window(40, 0)


def test_an_index_out_of_range_is_not_hidden_by_the_bounds():
    table = torch.ones(3, 3, dtype=torch.bool)
    with pytest.raises(IndexError, match="out of bounds"):
        create_block_mask(lambda b, h, i, j: table[i // 16, j // 16], 1, 1, 256, 256, "cpu")


def test_a_rule_with_no_bounds_is_evaluated_at_every_pair_a_strip_at_a_time(monkeypatch):
    monkeypatch.setattr(_tiles, "_MOST_TILES", 100)
    sizes = count_evaluated(monkeypatch)
    mask = create_block_mask(lambda b, h, i, j: (i ^ j) == 0, None, None, 700, 700, "cpu")
    assert mask.pattern == ol.Pattern.window(700, 0)
    assert (sum(sizes), max(sizes) <= 100 * 16 * 16) == (700 * 700, True)


@pytest.mark.parametrize("shape", [(1, 1, 0, 5), (1, 1, 5, 0), (0, 2, 5, 5), (1, 1, 1, 1)])
def test_tiny_shapes_work_with_a_mask_and_a_term(shape):
    q, k = torch.ones(*shape[:3], 2), torch.ones(*shape[:2], shape[3], 2)
    mask = create_block_mask(lambda b, h, i, j: j <= i + b, *shape, "cpu")
    out = flex_attention(q, k, k, SCORES["ALiBi"], mask)
    torch.testing.assert_close(out, q * (shape[3] > 0))


@pytest.mark.parametrize("rule", [None, "causal", "a prefix"])
@pytest.mark.parametrize("name", SCORES)
def test_scores_and_their_gradients_are_those_of_every_pair(name, rule):
    leaves = inputs()
    mask = rule and create_block_mask(RULES[rule], B, H, QUERIES, KEYS, "cpu")
    got = flex_attention(*leaves, SCORES[name], mask, return_lse=True)
    expected = by_every_pair(*leaves, SCORES[name], rule and dense(RULES[rule]))
    assert_same_with_gradients(got, expected, leaves)


@pytest.mark.parametrize("step", [1, 3])
def test_a_term_of_the_distance_is_a_table_of_the_masks_own_distances(monkeypatch, step):
    leaves, powers = inputs(), torch.rand(H, dtype=torch.float64, requires_grad=True)

    def rule(b, h, i, j):
        return (j <= i) & ((i - j) % step == 0)

    def decay(s, b, h, i, j):
        return s - powers[h] * (i - j).double().log1p()

    def defined_everywhere(s, b, h, i, j):
        return s - powers[h] * (i - j).clamp(min=0).double().log1p()

    monkeypatch.delattr("oarlock.compat.flex._attention.bias_of")
    mask = create_block_mask(rule, None, None, QUERIES, KEYS, "cpu")
    got = flex_attention(*leaves, decay, mask, return_lse=True)
    expected = by_every_pair(*leaves, defined_everywhere, dense(rule))
    assert_same_with_gradients(got, expected, [*leaves, powers])


def test_a_learnt_term_has_its_gradient_under_torch_func_too():
    leaves, table = inputs(), torch.randn(H, 21, dtype=torch.float64, requires_grad=True)
    rule = RULES["a window for each head"]

    def learnt(table):
        return lambda s, b, h, i, j: s + table[h, (j - i).clamp(-10, 10) + 10]

    def loss(table):
        mask = create_block_mask(rule, None, H, QUERIES, KEYS, "cpu")
        return flex_attention(*leaves, learnt(table), mask).square().sum()

    by_hand = by_every_pair(*leaves, learnt(table), dense(rule))[0].square().sum()
    (expected,) = torch.autograd.grad(by_hand, table)
    torch.testing.assert_close(torch.autograd.grad(loss(table), table)[0], expected)
    torch.testing.assert_close(torch.func.grad(loss)(table), expected)


def test_a_term_that_is_infinite_outside_the_mask_has_a_finite_gradient():
    weights = torch.ones(H, requires_grad=True)
    mask = create_block_mask(
        lambda b, h, i, j: (j < i) & (i - j < 3 + h), 1, H, QUERIES, KEYS, "cpu"
    )
    out = flex_attention(*inputs(), lambda s, b, h, i, j: s + weights[h] * (i - j).log(), mask)
    assert torch.autograd.grad(out.square().sum(), weights)[0].abs().gt(0).all()


def test_selective_checkpointing_does_not_see_the_pattern_being_made():
    leaves, rule = inputs(), lambda b, h, i, j: j * 2 <= i * (b + 1)
    mask = create_block_mask(rule, None, None, QUERIES, KEYS, "cpu")
    saving = functools.partial(
        checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mul.Tensor]
    )
    attend = functools.partial(flex_attention, block_mask=mask, return_lse=True)
    got = checkpoint.checkpoint(attend, *leaves, use_reentrant=False, context_fn=saving)
    assert_same_with_gradients(got, by_every_pair(*leaves, mask=dense(rule)), leaves)


def test_grouped_heads_shared_keys_and_the_auxiliary_output_are_pytorchs():
    q, k, v = (x.detach() for x in inputs(torch.float32, key_heads=1))
    arguments = q, k[:1], v[:1], SCORES["ALiBi"]
    options = {"scale": 0.2, "enable_gqa": True, "return_aux": flex.AuxRequest(lse=True)}
    got, expected = (
        own.flex_attention(
            *arguments,
            own.create_block_mask(RULES["a prefix"], B, H, QUERIES, KEYS, "cpu"),
            **options,
        )
        for own in (flex, theirs)
    )
    torch.testing.assert_close((got[0], got[1].lse), (expected[0], expected[1].lse))


@pytest.mark.parametrize("casts", [False, True])
def test_a_term_is_not_rounded_to_16_bits(casts):
    def by_position(s, b, h, i, j):
        return s + (j + 4000) / 4

    leaves = inputs(torch.bfloat16)
    with torch.autocast("cpu", enabled=casts):
        out = flex_attention(*(x.float() if casts else x for x in leaves), by_position)
    expected = by_every_pair(*(x.double() for x in leaves), by_position)[0]
    assert out.dtype is torch.bfloat16
    assert (out - expected).norm() < 2**-7 * expected.norm()


def test_it_runs_compiled_and_in_inference_mode():
    leaves = inputs()
    expected = by_every_pair(*leaves, SCORES["ALiBi"], dense(causal))[0]
    make, attend = (
        torch.compile(x, backend="aot_eager") for x in (create_block_mask, flex_attention)
    )
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            out = attend(*leaves, SCORES["ALiBi"], make(causal, None, None, QUERIES, KEYS, "cpu"))
        torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("name", ["causal", "packed texts", "a window for each head"])
def test_pytorchs_own_block_mask_is_taken(name):
    leaves = inputs()
    rule = flex.or_masks(RULES[name], lambda b, h, i, j: j == 0)
    mask = theirs.create_block_mask(rule, B, H, QUERIES, KEYS, "cpu", BLOCK_SIZE=(32, 20))
    got = flex_attention(*leaves, block_mask=mask, return_lse=True)
    assert_same_with_gradients(got, by_every_pair(*leaves, mask=dense(rule)), leaves)


def test_listed_blocks_are_whole_if_they_are_full_and_else_follow_the_rule():
    def lists(*rows):
        return torch.tensor([[[len(row) for row in rows]]]), torch.tensor(
            [[[[*row, 1, 1][:2] for row in rows]]]
        )

    mask = flex.BlockMask.from_kv_blocks(*lists([0], []), *lists([1], [0]), 2, causal)
    x = torch.eye(4)[None, None]
    out = flex_attention(0 * x, x, x, block_mask=mask)
    assert (out[0, 0] > 0).int().tolist() == [
        [1, 0, 1, 1],
        [1, 1, 1, 1],
        [1, 1, 0, 0],
        [1, 1, 0, 0],
    ]


def test_a_slice_of_the_mask_decodes_as_pytorchs_manual_shows():
    q, k, v = inputs()
    mask = create_block_mask(causal, None, None, QUERIES, KEYS, "cpu", BLOCK_SIZE=32)
    row = mask[:, :, 70 // 32]
    row.mask_mod, row.seq_lengths = (lambda b, h, i, j: j <= i + 70), (1, KEYS)
    expected = by_every_pair(q, k, v, mask=dense(causal))[0][:, :, 70:71]
    torch.testing.assert_close(flex_attention(q[:, :, 70:71], k, v, block_mask=row), expected)
    assert mask.kv_num_blocks.shape == (1, 1, 5)
    assert copy.deepcopy(mask).to("cpu").pattern == mask.pattern


def test_the_pattern_is_kept_until_what_the_rule_captures_changes():
    left, right = torch.tensor(5), [0]
    mask = create_block_mask(
        lambda b, h, i, j: (i - j <= left) & (j - i <= right[0]), 1, 1, 99, 99, "cpu"
    )
    assert mask.pattern is mask.pattern
    left.numpy()[...] = 40
    assert mask.pattern == ol.Pattern.window(99, 40)
    right[0] = 30
    assert mask.pattern == ol.Pattern.window(99, 40, 30)


def test_a_rule_sees_the_real_heads_even_if_its_mask_was_made_for_one():
    leaves, rule = inputs(), RULES["a window for each head"]
    out = flex_attention(
        *leaves, block_mask=create_block_mask(rule, None, None, QUERIES, KEYS, "cpu")
    )
    torch.testing.assert_close(out, by_every_pair(*leaves, mask=dense(rule))[0])


@pytest.mark.parametrize(
    ("score_mod", "reason"),
    [
        (lambda s, b, h, i, j: s.relu(), "applies relu to the score"),
        (lambda s, b, h, i, j: s * s, "scales the score by what depends on score"),
        (lambda s, b, h, i, j: 1 / s, "applies reciprocal"),
        (lambda s, b, h, i, j: s * SLOPES[h], "scales the score by what depends on h"),
        (lambda s, b, h, i, j: torch.tanh(s + j), "takes tanh of more than a multiple"),
        (lambda s, b, h, i, j: s + s.tanh(), "adds two functions of the score"),
        (lambda s, b, h, i, j: torch.where(s > 0, s, s + 1), "makes torch.bool"),
        (lambda s, b, h, i, j: torch.where(j > i, s, 0), "gives where two ways that use the score"),
        (lambda s, b, h, i, j: s.detach(), "applies detach"),
        (lambda s, b, h, i, j: s.view(1).add_(1).sum(), "changes a view"),
        (lambda s, b, h, i, j: s * float(np.arange(9)[j]), "not NumPy's"),
        (
            lambda s, b, h, i, j: s * LEARNT.exp(),
            "may need a gradient",
        ),
        (lambda s, b, h, i, j: s + torch.rand(()), "draws random numbers"),
    ],
)
def test_another_score_mod_is_refused_with_the_reason(score_mod, reason):
    with pytest.raises(NotImplementedError, match=f"flex_attention: score_mod.* {reason}"):
        flex_attention(*inputs(), score_mod)


@pytest.mark.parametrize(
    ("rule", "length", "error", "message"),
    [
        (lambda b, h, i, j: i / 2, 5, TypeError, r"mask_mod gives torch.float32 \[\] for one pair"),
        (lambda b, h, i, j: True, 5, TypeError, "mask_mod gives bool for one pair"),
        (lambda b, h, i, j: SOME[i], 5, ValueError, r"mask_mod gives torch.bool \[203\]"),
        (
            lambda b, h, i, j: i > 0 and j > 0,
            5,
            NotImplementedError,
            "reads a value of q_idx in Python",
        ),
        (
            lambda b, h, i, j: torch.tensor(np.arange(9)[i] == 0),
            5,
            NotImplementedError,
            "not NumPy's",
        ),
        (SOME, 5, TypeError, "mask_mod is of type Tensor, but must be a function"),
        (causal, -1, ValueError, "Q_LEN is -1, but must be from 0"),
        (causal, 2.5, TypeError, "Q_LEN"),
    ],
)
def test_a_wrong_rule_is_named(rule, length, error, message):
    with pytest.raises(error, match=f"create_block_mask: .*{message}"):
        create_block_mask(rule, None, None, length, 5, "cpu")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": torch.ones(3, 2)}, ValueError, r"query is \[3, 2\], but must be \[B, H, L, D\]"),
        ({"key": torch.ones(1, 1, 3, 2)}, ValueError, "key has 1 heads, but must have query's 2"),
        (
            {"value": torch.ones(1, 2, 3, 2).double()},
            TypeError,
            "value is torch.float64, but must be",
        ),
        ({"block_mask": SOME}, TypeError, "block_mask is of type Tensor"),
        (
            {"block_mask": create_block_mask(causal, 1, 1, 3, 4, "cpu")},
            ValueError,
            r"block_mask is \[1, 1, 3, 4\], but must be \[1, 2, 3, 3\]",
        ),
        (
            {"return_aux": flex.AuxRequest(max_scores=True)},
            NotImplementedError,
            "return_aux asks for max_scores",
        ),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    x = torch.ones(1, 2, 3, 2)
    with pytest.raises(error, match=f"flex_attention: {message}"):
        flex_attention(**{"query": x, "key": x, "value": x} | change)
