"""What `save_pretrained` keeps: the window, and the linear layers."""

import json

import pytest
import torch
import transformers

from models import padded, switched
from oarlock.torch import PackedLinear, convert_linear, pack_linear
from oarlock.transformers import use_oarlock

BATCH = padded([20, 13], "left")
CAUSAL, MASKED = transformers.AutoModelForCausalLM, transformers.AutoModelForMaskedLM
T5 = {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 1, "decoder_start_token_id": 0}
MODELS = {
    "gpt2": (CAUSAL, {}),
    "llama": (CAUSAL, {"tie_word_embeddings": True}),
    "mixtral": (CAUSAL, {"num_local_experts": 2}),
    "bert": (MASKED, {}),
    "modernbert": (MASKED, {}),
    "t5": (transformers.AutoModelForSeq2SeqLM, T5),
}


def model_of(kind, **options):
    auto, sizes = MODELS[kind]
    return use_oarlock(switched(kind, auto, **sizes)[0], **options)


def output_of(model):
    labels = {"decoder_input_ids": BATCH["input_ids"]} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(**BATCH, **labels)[0]


def reloaded(model, folder, auto=None, **options):
    model.save_pretrained(folder, max_shard_size="20KB")
    return (auto or type(model)).from_pretrained(folder, **options)


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("mode", [None, "int8_blocks"])
def test_the_window_and_the_packed_layers_come_back(kind, mode, tmp_path):
    model = model_of(kind, window=3, first_tokens=2)
    if mode:
        pack_linear(model, mode)
    before = model.config.to_dict()
    loaded = reloaded(reloaded(model, tmp_path / "a"), tmp_path / "b", MODELS[kind][0])
    assert list(map(type, loaded.modules())) == list(map(type, model.modules()))
    assert torch.equal(output_of(loaded), output_of(model))
    assert not torch.equal(output_of(use_oarlock(loaded)), output_of(model))
    assert model.config.to_dict().keys() == before.keys()


@pytest.mark.parametrize("mode", ["float", "int8", "int16", "int32", "bfloat16"])
def test_each_mode_comes_back_beside_a_layer_that_was_skipped(mode, tmp_path):
    model = pack_linear(switched("llama", CAUSAL)[0], mode, skip="*.o_proj")
    loaded = reloaded(model, tmp_path, attn_implementation="eager")
    assert torch.equal(output_of(loaded), output_of(model))
    assert loaded.float().model.layers[0].self_attn.o_proj.weight.requires_grad


def test_the_mode_of_trainable_layers_comes_back(tmp_path):
    model = convert_linear(model_of("gpt2", window=3), "int8")
    loaded = reloaded(model, tmp_path)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert torch.equal(output_of(loaded), output_of(model))


def test_a_packed_checkpoint_takes_another_head_and_another_type(tmp_path):
    model = pack_linear(model_of("bert"), "int8")
    other = reloaded(model, tmp_path, transformers.AutoModelForTokenClassification)
    assert torch.equal(output_of(other.bert), output_of(model.bert))
    assert type(other.classifier) is torch.nn.Linear
    bare = transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert isinstance(bare.encoder.layer[0].output.dense, PackedLinear)
    assert output_of(bare).dtype is torch.bfloat16


def test_a_packed_head_gives_way_to_one_of_the_same_name(tmp_path):
    model = pack_linear(switched("roberta", transformers.AutoModelForTokenClassification)[1])
    other = reloaded(model, tmp_path, transformers.AutoModelForSequenceClassification)
    assert torch.equal(output_of(other.roberta), output_of(model.roberta))


def test_a_model_that_was_only_switched_is_a_stock_checkpoint(tmp_path):
    use_oarlock(model_of("bert", window=3)).save_pretrained(tmp_path)
    assert "oarlock" not in (tmp_path / "config.json").read_text()


def test_without_oarlock_a_checkpoint_is_refused(tmp_path, python):
    model_of("gpt2", window=3).save_pretrained(tmp_path / "window")
    pack_linear(switched("gpt2", CAUSAL)[0], "int8").save_pretrained(tmp_path / "packed")
    python(f"""
        import sys, pytest, transformers
        load = transformers.AutoModelForCausalLM.from_pretrained
        with pytest.raises(ValueError, match="oarlock"):
            load({str(tmp_path / "window")!r})
        with pytest.raises(RuntimeError, match="mismatch"):
            load({str(tmp_path / "packed")!r})
        assert "oarlock" not in sys.modules
    """)


def test_a_checkpoint_never_loads_as_another_model(tmp_path):
    model = pack_linear(model_of("gpt2", window=3), "int8")
    with pytest.raises(ValueError, match="has a window, which attn_implementation='sdpa' would"):
        reloaded(model, tmp_path, attn_implementation="sdpa")
    for key in "oarlock_window", "quantization_config":
        model.save_pretrained(tmp_path)
        edit_config(tmp_path, **{key: {"quant_method": "oarlock", "version": 2}})
        with pytest.raises(ValueError, match="reads only format 1"):
            type(model).from_pretrained(tmp_path)


def test_a_missing_packed_weight_is_refused(tmp_path):
    model = pack_linear(model_of("gpt2"), "int8")
    state = model.state_dict()
    del state["transformer.h.1.mlp.c_fc.weight"]
    model.save_pretrained(tmp_path, state_dict=state)
    with pytest.raises(ValueError, match=r"transformer.h.1.mlp.c_fc.weight is damaged"):
        type(model).from_pretrained(tmp_path)


def test_a_window_that_the_configuration_cannot_tell_is_refused(tmp_path):
    model = model_of("t5")
    use_oarlock(model.encoder, window=3)
    with pytest.raises(NotImplementedError, match=r"the window of encoder.block.0.* cannot be"):
        model.save_pretrained(tmp_path)


def test_a_towers_window_stays_with_that_tower(tmp_path):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes | {"image_size": 32})
    model = transformers.CLIPModel(config)
    use_oarlock(model.text_model, window=3)
    loaded = reloaded(model, tmp_path)
    windows = [name for name, own in loaded.named_modules() if vars(own).get("oarlock_window")]
    assert windows == ["text_model.encoder.layers.0.self_attn"]
