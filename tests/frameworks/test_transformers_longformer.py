"""Longformer and LED, whose attention code is their own."""

import pickle

import pytest
import torch
import transformers

import oarlock as ol
from models import assert_same_gradients, assert_same_outputs, greedy, padded, switched
from oarlock.torch import pack_linear
from oarlock.transformers import use_oarlock

LED = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_start_token_id": 1}
LED |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
GLOBAL_TOKENS = {
    "none": [[], [], []],
    "first": [[0], [0], [0]],
    "uneven": [[0, 9, 20], [], [1, 15]],
    "many": [range(0, 21, 2), [3], [0]],
}


def pair(kind, **options):
    auto = transformers.AutoModelForSeq2SeqLM if kind == "led" else transformers.AutoModel
    return switched(kind, auto, attention_window=[4, 8], **(LED if kind == "led" else {}) | options)


def batch_for(kind, tokens="uneven", side="right"):
    batch = padded([21, 13, 6], side)
    batch["global_attention_mask"] = torch.zeros_like(batch["input_ids"])
    for row, places in zip(batch["global_attention_mask"], GLOBAL_TOKENS[tokens], strict=True):
        row[list(places)] = 1
    return batch | ({"decoder_input_ids": batch["input_ids"].flip(1)} if kind == "led" else {})


@pytest.mark.parametrize("kind", ["longformer", "led"])
@pytest.mark.parametrize("tokens", GLOBAL_TOKENS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_outputs_and_gradients_are_eager_attentions(kind, tokens, side):
    models, batch = pair(kind), batch_for(kind, tokens, side)
    assert_same_outputs(models, batch)
    if side == "left":
        models[1].gradient_checkpointing_enable()
    kept = batch["attention_mask"].bool()
    assert_same_gradients(models, lambda model: model(**batch)[0][kept].sin().sum())


@pytest.mark.parametrize("beams", [1, 3])
def test_led_generates_eager_attentions_tokens(beams):
    theirs, ours = (greedy(own, batch_for("longformer"), num_beams=beams) for own in pair("led"))
    assert ours == theirs


def test_dropout_is_on_only_in_training():
    ours, batch = pair("longformer", attention_probs_dropout_prob=0.5)[1], batch_for("longformer")
    first, second = (ours.train()(**batch)[0] for _ in range(2))
    assert first.isfinite().all()
    assert (first != second)[0].any(-1).all()
    assert torch.equal(*(ours.eval()(**batch)[0] for _ in range(2)))


@pytest.mark.parametrize("kind", ["longformer", "led"])
def test_the_checkpoint_is_unchanged(kind, tmp_path):
    for name, model in zip("ab", pair(kind), strict=True):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "a").iterdir():
        assert file.read_bytes() == (tmp_path / "b" / file.name).read_bytes()


def test_it_is_pickled_packed_and_saved(tmp_path):
    (theirs, ours), batch = pair("longformer"), batch_for("longformer")
    ours = pack_linear(pickle.loads(pickle.dumps(ours)))
    ours.save_pretrained(tmp_path)
    loaded = type(ours).from_pretrained(tmp_path)
    assert list(map(type, loaded.modules())) == list(map(type, ours.modules()))
    assert_same_outputs((theirs, loaded), batch)


def test_what_it_cannot_do_is_refused():
    ours, batch = pair("longformer")[1], batch_for("longformer")
    with pytest.raises(NotImplementedError, match="output_attentions is not supported"):
        ours(**batch, output_attentions=True)
    with pytest.raises(NotImplementedError, match=r"must be None, as .*LongformerSelfAttention"):
        use_oarlock(ours, window=4)
    with pytest.raises(NotImplementedError, match="attention_pattern cannot reach"):
        ours(**batch, attention_pattern=ol.Pattern.causal(21))
