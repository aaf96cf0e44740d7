"""`use_oarlock` and its window, and a pattern for one call."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import oarlock as ol
from models import (
    CACHE,
    assert_same_gradients,
    assert_same_outputs,
    greedy,
    next_token_loss,
    padded,
    small,
    switched,
)
from oarlock.transformers import use_oarlock, use_pattern

CAUSAL, BARE = transformers.AutoModelForCausalLM, transformers.AutoModel
T5 = {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 1, "decoder_start_token_id": 0}


def window_of(reach, first_tokens, queries, keys):
    places, others = np.arange(keys - queries, keys)[:, None], np.arange(keys)
    return ol.Pattern.from_mask((abs(places - others) <= reach) | (others < first_tokens))


def windowed(kind, auto=CAUSAL, first_tokens=2, **options):
    """The first has the same pairs as a pattern."""
    theirs, ours = switched(kind, auto, **options)
    use_pattern(theirs, functools.partial(window_of, 3, first_tokens))
    return theirs, use_oarlock(ours, window=3, first_tokens=first_tokens)


def as_mask(pattern, batch, is_causal):
    keeps = torch.from_numpy(pattern.to_mask()) & batch["attention_mask"].bool()[:, None, None]
    return torch.where(keeps.tril() if is_causal else keeps, 0, -1e9)


@pytest.mark.parametrize(("kind", "is_causal"), [("llama", True), ("bert", False)])
@pytest.mark.parametrize(
    ("reach", "first_tokens"), [(0, 0), (3, 0), (3, 2), (2, 30), (2**63 - 1, 1)]
)
def test_a_token_sees_its_neighbours_and_the_first_tokens(kind, is_causal, reach, first_tokens):
    (theirs, ours), batch = switched(kind, BARE), padded([20, 9], "right")
    mask = as_mask(window_of(min(reach, 20), first_tokens, 20, 20), batch, is_causal)
    got = use_oarlock(ours, window=reach, first_tokens=first_tokens)(**batch)[0]
    kept = batch["attention_mask"].bool()
    wanted = theirs(batch["input_ids"], attention_mask=mask)[0]
    torch.testing.assert_close(got[kept], wanted[kept], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "auto", "options"),
    [
        ("gpt2", CAUSAL, {}),
        ("mistral", CAUSAL, {"sliding_window": 9}),
        ("gpt_oss", CAUSAL, {"num_local_experts": 2, "num_experts_per_tok": 1}),
        ("bert", BARE, {}),
        ("modernbert", BARE, {"local_attention": 12}),
        ("t5", transformers.AutoModelForTextEncoding, T5),
    ],
)
def test_the_first_tokens_count_from_after_the_padding(kind, auto, options):
    models, batch = windowed(kind, auto, **options), padded([20, 13, 2], "left")
    assert_same_outputs(models, batch)
    kept = batch["attention_mask"].bool()
    assert_same_gradients(models, lambda model: model(**batch)[0][kept].sin().sum())


@pytest.mark.parametrize("by_ends", [False, True])
def test_the_first_tokens_count_from_each_packed_texts_start(by_ends):
    ours, ids = windowed("llama")[1], padded([20], "right")["input_ids"]
    options = {"position_ids": torch.cat([torch.arange(8), torch.arange(12)])[None]}
    if by_ends:
        options |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 8, 20]))
    alone = torch.cat([ours(own).logits for own in ids.split([8, 12], 1)], 1)
    got = ours(ids, use_cache=False, **options).logits
    torch.testing.assert_close(got, alone, atol=1e-4, rtol=0)


def test_a_window_narrows_a_dense_mask():
    models, batch = windowed("llama"), padded([20, 13], "left")
    mask = as_mask(ol.Pattern.full(20), batch, is_causal=True)
    got, kept = models[1](batch["input_ids"], mask).logits, batch["attention_mask"].bool()
    torch.testing.assert_close(got[kept], models[0](**batch).logits[kept], atol=1e-4, rtol=0)


def test_a_model_with_no_mask_has_a_window_too():
    sizes = {"image_size": 8, "patch_size": 2}
    pixels = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    assert_same_outputs(windowed("vit", BARE, **sizes), {"pixel_values": pixels})


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("its_own", [None, 9])
def test_a_window_generates_what_it_does_with_no_cache(its_own, cache):
    ours, batch = windowed("mistral", sliding_window=its_own)[1], padded([7, 4], "left")
    assert greedy(ours, batch, cache_implementation=cache) == greedy(ours, batch, use_cache=False)


def test_cross_attention_has_no_window():
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 8}
    models = windowed("bart", transformers.AutoModelForSeq2SeqLM, **sizes)
    assert_same_outputs(models, padded([20, 13], "right"))


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_a_window_compiles_to_one_graph(kind):
    theirs, ours = windowed(kind, BARE)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same_outputs((theirs, compiled), padded([20, 13], "left"))


def test_a_window_comes_off_and_refuses_another_attention():
    (theirs, ours), batch = switched("llama", CAUSAL), padded([20], "right")
    use_oarlock(ours, window=2).set_attn_implementation("sdpa")
    with pytest.raises(RuntimeError, match=r"self_attn .* has a window, which .*'sdpa' would"):
        ours(**batch)
    assert_same_outputs((theirs, use_oarlock(ours)), batch)


def test_a_replay_under_another_window_is_refused():
    ours = windowed("llama")[1].train()
    ours.gradient_checkpointing_enable()
    loss = next_token_loss(ours, padded([20], "right"))
    use_oarlock(ours, window=5)
    with pytest.raises(RuntimeError, match="given another window since the forward pass"):
        loss.backward()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": -1}, ValueError, "window is -1, but must be 0 or more"),
        ({"window": 2.5}, TypeError, "window"),
        ({"window": 2, "first_tokens": -4}, ValueError, "first_tokens is -4"),
        ({"first_tokens": 4}, ValueError, "first_tokens is 4, but must be 0 unless a window"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=f"use_oarlock: {message}"):
        use_oarlock(small("llama")[0], **options)


def test_a_layer_out_of_reach_is_named_and_the_model_is_left_as_it_was():
    model = small("longt5", "eager", transformers.AutoModelForSeq2SeqLM, **T5)[0]
    before = copy.deepcopy(model.config.to_dict()), [set(vars(own)) for own in model.modules()]
    with pytest.raises(NotImplementedError, match=r"encoder.block.0.* \(LongT5LocalAttention"):
        use_oarlock(model, window=2)
    assert before == (model.config.to_dict(), [set(vars(own)) for own in model.modules()])
    assert model.decoder.config._attn_implementation == "eager"
    with pytest.raises(NotImplementedError, match="a Linear, which has no self-attention"):
        use_oarlock(torch.nn.Linear(2, 2))


def random_pattern(seed, *shape):
    keeps = np.random.default_rng(seed).random((*shape, 20, 20)) < 0.4
    return ol.Pattern.from_mask(keeps | np.eye(20, dtype=bool))


@pytest.mark.parametrize(("kind", "is_causal"), [("gpt2", True), ("llama", True), ("bert", False)])
@pytest.mark.parametrize("shape", [(), (2, 4)])
def test_a_pattern_holds_for_its_call_alone_by_the_batchs_positions(kind, is_causal, shape):
    (theirs, ours), batch = switched(kind, BARE), padded([20, 13], "left")
    pattern, kept = random_pattern(0, *shape), batch["attention_mask"].bool()
    wanted = theirs(batch["input_ids"], attention_mask=as_mask(pattern, batch, is_causal))[0]
    got = ours(**batch, attention_pattern=pattern)[0]
    torch.testing.assert_close(got[kept], wanted[kept], atol=1e-4, rtol=0)
    assert_same_outputs((theirs, ours), batch)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_each_replay_has_the_pattern_of_its_own_call(is_reentrant):
    (theirs, ours), batch = small("llama"), padded([20, 20], "right")
    ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    patterns = None, random_pattern(0), random_pattern(1)

    def logits(model, pattern):
        if model is ours or pattern is None:
            return model(**batch, attention_pattern=pattern).logits
        return model(batch["input_ids"], as_mask(pattern, batch, is_causal=True)).logits

    assert_same_gradients(
        (theirs, ours), lambda model: sum(logits(model, own).sin().mean() for own in patterns)
    )


def test_each_thread_has_its_own_pattern():
    ours, batch = switched("bert", BARE)[1], padded([20, 13], "right")

    def run(seed):
        return ours(**batch, attention_pattern=random_pattern(seed) if seed % 4 else None)[0]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, range(40)))
    assert all(torch.equal(got, run(seed)) for seed, got in enumerate(results))


def test_a_calls_pattern_narrows_the_window_and_follows_the_cache():
    ours, ids = windowed("llama")[1], padded([20], "right")["input_ids"]
    pattern = random_pattern(0)
    both = use_oarlock(copy.deepcopy(ours))
    wanted = both(ids, attention_pattern=pattern & window_of(3, 2, 20, 20)).logits
    places = np.arange(20)
    first = ours(ids[:, :15], attention_pattern=pattern.select(places[:15], places[:15]))
    later = pattern.select(places[15:], places)
    got = ours(ids[:, 15:], attention_pattern=later, **{CACHE: first[CACHE]}).logits
    torch.testing.assert_close(got, wanted[:, 15:], atol=1e-4, rtol=0)


def test_a_calls_pattern_is_never_ignored():
    ours, batch = switched("llama", BARE)[1], padded([20], "right")
    with pytest.raises(TypeError, match="LlamaModel: attention_pattern is of type Tensor"):
        ours(**batch, attention_pattern=torch.ones(20, 20))
    with pytest.raises(ValueError, match=r"is \[9, 9\], but must be \[..., 20, 20\]"):
        ours(**batch, attention_pattern=ol.Pattern.causal(9))
    dropping = ours.layers[1].register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_pattern": None}), with_kwargs=True
    )
    with pytest.raises(NotImplementedError, match=r"hand attention_pattern on to layers.1.self"):
        ours(**batch, attention_pattern=random_pattern(0))
    dropping.remove()
    ours.set_attn_implementation("sdpa")
    with pytest.raises(NotImplementedError, match=r"attention_pattern cannot reach layers.0.self"):
        ours(**batch, attention_pattern=random_pattern(0))
