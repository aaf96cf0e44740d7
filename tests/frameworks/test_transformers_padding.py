"""Encoders that do no work on padding."""

import copy
import pickle

import pytest
import torch
import transformers

import oarlock as ol
from models import assert_same_gradients, padded, switched, window
from oarlock.torch import pack_linear
from oarlock.transformers import use_oarlock, use_pattern
from oarlock.transformers._padding import ENCODERS

KINDS = {
    "bert": {},
    "roberta": {},
    "xlm-roberta": {},
    "distilbert": {"hidden_dim": 48},
    "electra": {"embedding_size": 16},
    "modernbert": {"local_attention": 6, "global_attn_every_n_layers": 2},
    "camembert": {},
    "data2vec-text": {},
    "ernie": {"use_task_id": True},
    "roberta-prelayernorm": {},
    "xlm-roberta-xl": {},
}
MAIN_KINDS = list(KINDS)[:6]
LENGTHS = [20, 3, 11, 1]


def encoders(kind, auto=transformers.AutoModel, **options):
    return switched(kind, auto, **KINDS[kind] | options)


def batch_with(gaps):
    batch = padded(LENGTHS, "left" if gaps == "left" else "right")
    if gaps == "holes":
        batch["attention_mask"][:, 2:19:4] = 0
    return batch


def assert_same_states(ours, theirs, batch):
    is_real = batch["attention_mask"].bool()
    torch.testing.assert_close(ours[is_real], theirs[is_real], atol=1e-4, rtol=0)
    assert not ours[~is_real].any()


def rows_of_linear_layers(model):
    rows = set()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and "pooler" not in name:
            layer.register_forward_pre_hook(lambda _, xs: rows.add(xs[0].shape[:-1].numel()))
    return rows


def test_each_listed_encoder_is_tested():
    assert {type(encoders(kind)[0]).__name__ for kind in KINDS} == ENCODERS


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("gaps", ["right", "left", "holes"])
def test_only_the_real_tokens_are_computed(kind, gaps):
    (theirs, ours), batch = encoders(kind), batch_with(gaps)
    rows = rows_of_linear_layers(ours)
    wanted, got = (model(**batch, output_hidden_states=True) for model in (theirs, ours))
    # A pooler reads the first position, even if that is padding.
    firsts = (batch["attention_mask"][:, 0] == 0).sum() * ("pooler_output" in wanted)
    assert rows == {(batch["attention_mask"].sum() + firsts).item()}
    assert (type(got), list(got)) == (type(wanted), list(wanted))
    assert_same_states(got.last_hidden_state, wanted.last_hidden_state, batch)
    for states in zip(got.hidden_states, wanted.hidden_states, strict=True):
        assert_same_states(*states, batch)
    if "pooler_output" in wanted:
        torch.testing.assert_close(got.pooler_output, wanted.pooler_output, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", MAIN_KINDS)
@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "MaskedLM"])
def test_each_head_trains_as_the_stock_one_does(kind, head):
    models = encoders(kind, getattr(transformers, f"AutoModelFor{head}"))
    batch = batch_with("right")
    labels = (batch["input_ids"] % 2).masked_fill(batch["attention_mask"] == 0, -100)
    batch["labels"] = labels[:, 0] if head == "SequenceClassification" else labels
    models[1].gradient_checkpointing_enable({"use_reentrant": head == "MaskedLM"})
    assert_same_gradients(models, lambda model: model(**batch).loss)


@pytest.mark.parametrize("kind", MAIN_KINDS)
@pytest.mark.parametrize("head", ["SequenceClassification", "MultipleChoice"])
def test_a_classifier_reads_the_first_position_even_if_it_is_padding(kind, head):
    models = encoders(kind, getattr(transformers, f"AutoModelFor{head}"))
    batch = padded([20, 18, 19, 20], "left")
    if head == "MultipleChoice":
        batch = {name: own.unflatten(0, (2, 2)) for name, own in batch.items()}
    torch.testing.assert_close(*(model(**batch).logits for model in models), atol=1e-4, rtol=0)
    labels = torch.arange(len(batch["input_ids"])) % 2
    assert_same_gradients(models, lambda model: model(**batch, labels=labels).loss)


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_answers_are_those_of_each_text_alone(kind):
    theirs, ours = encoders(kind, transformers.AutoModelForQuestionAnswering)
    batch, places = batch_with("right"), torch.tensor([7, 2, 0, 5])  # The last is past its text.
    got = ours(**batch, start_positions=places, end_positions=places)
    alone = [
        theirs(ids[None, :length], start_positions=place[None], end_positions=place[None])
        for ids, length, place in zip(batch["input_ids"], LENGTHS, places, strict=True)
    ]
    torch.testing.assert_close(got.loss, sum(own.loss for own in alone[:3]) / 3, atol=1e-4, rtol=0)
    assert got.end_logits.argmax(1).tolist() == [own.end_logits.argmax() for own in alone]
    assert torch.equal(ours(**batch, return_dict=False)[0], got.start_logits)


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_no_answer_is_the_first_token_and_the_loss_keeps_its_scale(kind):
    theirs, ours = encoders(kind, transformers.AutoModelForQuestionAnswering)
    ids, zero = batch_with("right")["input_ids"][:1], torch.tensor([0])
    batch = {"input_ids": ids, "attention_mask": (torch.arange(20) >= 3)[None]}
    options = {"start_positions": zero, "end_positions": zero, "num_items_in_batch": 8}
    alone = theirs(ids[:, 3:], position_ids=torch.arange(3, 20)[None], **options)
    torch.testing.assert_close(ours(**batch, **options).loss, alone.loss, atol=1e-4, rtol=0)


def test_a_head_that_averages_all_positions_gets_them():
    models = encoders("electra", transformers.AutoModelForMultipleChoice, summary_type="mean")
    batch = {name: own[None] for name, own in batch_with("right").items()}
    torch.testing.assert_close(*(model(**batch).logits for model in models), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_each_way_to_pass_the_tokens(kind):
    (theirs, ours), batch = encoders(kind), batch_with("left")
    ids, mask = batch.values()
    embeds = theirs.get_input_embeddings()(ids)
    calls = [
        lambda model: model(ids, mask.float(), ids % 2, return_dict=False)[0],
        lambda model: model.forward(inputs_embeds=embeds, attention_mask=mask.bool())[0],
        lambda model: model(ids, mask, position_ids=torch.arange(20).flip(0)[None])[0],
    ]
    for call in calls:
        assert_same_states(call(ours), call(theirs), batch)
    assert type(ours(ids, mask, return_dict=False)) is tuple


@pytest.mark.parametrize("lengths", [[5, 0, 2], [0, 0]])
def test_a_text_with_no_tokens_has_zeros(lengths):
    theirs, ours = encoders("bert")
    batch = {name: own[1:] for name, own in padded([6, *lengths], "right").items()}
    assert_same_states(ours(**batch)[0], theirs(**batch)[0], batch)


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
@pytest.mark.parametrize("gaps", ["left", "holes"])
def test_a_pattern_keeps_the_positions_of_the_padded_batch(kind, gaps):
    (theirs, ours), batch = encoders(kind), batch_with(gaps)
    rows = rows_of_linear_layers(use_pattern(ours, window))
    assert_same_states(ours(**batch)[0], use_pattern(theirs, window)(**batch)[0], batch)
    assert max(rows) < batch["attention_mask"].sum() + len(LENGTHS)


def test_padding_is_zeros_where_it_cannot_be_removed():
    (theirs, ours), batch = encoders("bert", chunk_size_feed_forward=4), batch_with("right")
    assert_same_states(ours(**batch)[0], theirs(**batch)[0], batch)
    theirs, ours = encoders("bert")
    mapped = torch.vmap(lambda ids, mask: ours(ids[None], mask[None])[0][0])(*batch.values())
    assert_same_states(mapped, theirs(**batch)[0], batch)


@pytest.mark.parametrize("kind", ["roberta", "modernbert"])
def test_it_compiles_to_one_graph(kind):
    theirs, ours = encoders(kind)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for batch in batch_with("right"), batch_with("holes"):
        with torch.no_grad():
            assert_same_states(compiled(**batch)[0], theirs(**batch)[0], batch)


def test_other_models_of_the_class_are_left_alone():
    (theirs, ours), batch = encoders("bert"), batch_with("right")
    assert theirs(**batch)[0].all()
    ours.set_attn_implementation("sdpa")
    assert ours(**batch)[0].all()


def test_a_decoder_keeps_its_layout():
    (theirs, ours), batch = encoders("bert", is_decoder=True), batch_with("right")
    torch.testing.assert_close(ours(**batch)[0], theirs(**batch)[0], atol=1e-4, rtol=0)


def test_a_copy_and_a_packed_model_skip_padding_too():
    (theirs, ours), batch = encoders("distilbert"), batch_with("right")
    for other in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), pack_linear(ours):
        assert_same_states(other(**batch)[0], theirs(**batch)[0], batch)


def test_a_window_of_bert_has_two_sides():
    (theirs, ours), batch = encoders("bert"), batch_with("right")
    keeps = torch.from_numpy(ol.Pattern.window(20, 2, 2).to_mask())
    mask = keeps & batch["attention_mask"].bool()[:, None, None]
    wanted = theirs(batch["input_ids"], torch.where(mask, 0, -1e9))[0]
    assert_same_states(use_oarlock(ours, window=2)(**batch)[0], wanted, batch)
