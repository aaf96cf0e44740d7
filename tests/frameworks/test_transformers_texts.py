"""Under a pattern, a text in a batch gives what it gives alone."""

import numpy as np
import pytest
import torch
import transformers

import oarlock as ol
from models import CACHE, greedy, padded, small, window, window_and_first
from oarlock.transformers import use_pattern

LENGTHS = 23, 2, 22, 14


def blocks_for_each_head(*shape):
    queries, keys = shape
    rows, columns = np.arange(keys - queries, keys)[:, None], np.arange(keys)
    return ol.Pattern.from_mask(np.stack([rows // n == columns // n for n in (3, 4, 5, 6)]))


def ends_and_middle(*shape):
    return window(*shape) | ol.Pattern.global_tokens(shape, [0, 5, shape[1] // 2, shape[1] - 1])


def texts_of(batch):
    ids, mask = batch["input_ids"], batch["attention_mask"]
    return [row[kept.bool()][None] for row, kept in zip(ids, mask, strict=True)]


def assert_as_alone(model, outputs, texts):
    alone = torch.cat([model(text)[0][0] for text in texts])
    torch.testing.assert_close(outputs, alone, atol=1e-3, rtol=0)


@pytest.mark.parametrize("make_pattern", [window_and_first, blocks_for_each_head, ends_and_middle])
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_pattern_counts_from_the_first_token_after_padding(kind, make_pattern):
    model = use_pattern(small(kind, auto=transformers.AutoModel)[1], make_pattern)
    batch = padded(LENGTHS, "left")
    kept = batch["attention_mask"].bool()
    outputs = model(**batch, position_ids=(kept.cumsum(1) - 1).clamp(min=0))[0]
    assert_as_alone(model, outputs[kept], texts_of(batch))


@pytest.mark.parametrize("make_pattern", [window_and_first, blocks_for_each_head])
@pytest.mark.parametrize("told_by", ["position_ids", "mask"])
def test_a_pattern_counts_from_the_start_of_each_packed_text(told_by, make_pattern):
    model = use_pattern(small(sliding_window=None)[1], make_pattern)
    lengths = [[11, 1, 18], [17, 13]]
    ids = padded([30, 30], "left")["input_ids"]
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    numbers = (positions == 0).cumsum(1)
    mask = (numbers[:, None, :, None] == numbers[:, None, None]).tril()
    options = {"attention_mask": mask} if told_by == "mask" else {"use_cache": False}
    outputs = model(ids, position_ids=positions, **options).logits.flatten(0, 1)
    assert_as_alone(model, outputs, ids.reshape(1, -1).split([*lengths[0], *lengths[1]], 1))


@pytest.mark.parametrize("padding_sees", ["nothing", "itself", "all"])
@pytest.mark.parametrize("hidden", [None, -1e4])
def test_a_pattern_counts_from_the_first_token_of_a_dense_mask(padding_sees, hidden):
    model, batch = use_pattern(small("llama")[1], window_and_first), padded(LENGTHS, "left")
    kept = batch["attention_mask"].bool()
    more = {"nothing": False, "itself": torch.eye(23).bool(), "all": ~kept[:, None, :, None]}
    mask = kept[:, None, None].expand(-1, -1, 23, -1).tril() | more[padding_sees]
    mask = mask if hidden is None else ~mask * hidden
    outputs = model(batch["input_ids"], attention_mask=mask).logits
    assert_as_alone(model, outputs[kept], texts_of(batch))


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}], ids=str
)
@pytest.mark.parametrize("sliding_window", [None, 12])
def test_a_padded_prompt_is_continued_as_it_is_alone(sliding_window, options):
    model = use_pattern(small(sliding_window=sliding_window)[1], window_and_first)
    batch = padded([9, 2], "left")
    together = [tokens[-12:] for tokens in greedy(model, batch, **options)]
    alone = [greedy(model, {"input_ids": text}, **options)[0][-12:] for text in texts_of(batch)]
    assert together == alone


def test_a_pattern_of_a_fixed_size_serves_shorter_texts():
    fixed, batch = window_and_first(23, 23), padded(LENGTHS, "left")
    model = small("llama")[1]
    outputs = use_pattern(model, lambda *_: fixed)(**batch).logits[batch["attention_mask"].bool()]
    assert_as_alone(use_pattern(model, window_and_first), outputs, texts_of(batch))


def test_a_pattern_with_a_batch_dimension_counts_the_padding():
    theirs, ours = small("llama")
    batch = padded([23, 14], "left")
    kept = batch["attention_mask"].bool()
    mask = torch.from_numpy(window_and_first(23, 23).to_mask()).tril() & kept[:, None, None]
    pattern = ol.Pattern.stack([ol.Pattern.stack([window_and_first(23, 23)])] * 2)
    got = use_pattern(ours, lambda *_: pattern)(**batch).logits
    expected = theirs(batch["input_ids"], attention_mask=mask).logits
    torch.testing.assert_close(got[kept], expected[kept], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("sliding_window", "keys", "message"),
    [(None, 21, "does not tell where the text starts"), (12, 12, "has dropped its first keys")],
)
def test_a_dense_mask_that_hides_where_a_cache_starts_is_refused(sliding_window, keys, message):
    model = use_pattern(small(sliding_window=sliding_window)[1], window_and_first)
    ids, cache = padded([20], "left")["input_ids"], transformers.DynamicCache(config=model.config)
    model(ids, **{CACHE: cache})
    mask = (torch.arange(keys) > 0).reshape(1, 1, 1, -1)
    with pytest.raises(NotImplementedError, match=message):
        model(ids[:, :1], attention_mask=mask, **{CACHE: cache})
