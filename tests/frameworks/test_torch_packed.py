import copy
import gc
import logging
import weakref

import pytest
import safetensors.torch
import torch
import transformers
from transformers.pytorch_utils import Conv1D

import oarlock as ol
from oarlock.torch import Linear, PackedLinear, convert_linear, pack_linear
from test_torch import randn
from test_torch_modules import reloaded

MODES = ["float", "bfloat16", "int8", "int8_blocks", "int16", "int32", "int32_ll"]
IDS = torch.tensor([[5, 9, 2, 7]])


def mlp(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(70, 40), torch.nn.Tanh(), torch.nn.Linear(40, 9, bias=False)
    return torch.nn.Sequential(*layers).to(dtype)


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=50)
    return transformers.GPT2LMHeadModel(config).eval()


def packed_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, PackedLinear)]


@pytest.mark.parametrize("mode", MODES)
def test_a_packed_layer_is_linear_with_that_weight_and_holds_no_floats(mode):
    model, (x,) = mlp(), randn((2, 3, 70))
    weight = weakref.ref(model[0].weight.untyped_storage())
    expected = ol.linear(x, model[0].weight.T, model[0].bias, compute=mode).detach()
    assert pack_linear(model, mode) is model
    gc.collect()
    assert weight() is None
    assert torch.equal(model[0](x), expected)
    assert [(name, p.requires_grad) for name, p in model.named_parameters()] == [("0.bias", False)]


def test_the_mode_follows_each_layers_type_by_default():
    types = torch.bfloat16, torch.float16, torch.float32
    model = pack_linear(torch.nn.ModuleList(torch.nn.Linear(2, 2, dtype=each) for each in types))
    assert [layer.compute for layer in model] == ["bfloat16", "float", "float"]


def test_int8_blocks_takes_little_more_than_a_byte_for_a_weight():
    layer = pack_linear(torch.nn.Linear(576, 192, bias=False), "int8_blocks")
    stored = sum(tensor.nbytes for tensor in layer.state_dict().values())
    assert max(layer.packed.nbytes, stored) <= 1.15 * 576 * 192


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", ["float", "bfloat16", "int8_blocks", "int16"])
def test_it_comes_back_from_a_state_dict_a_file_and_a_copy(mode, dtype):
    model, (x,) = pack_linear(mlp(0, dtype), mode), randn((3, 70), dtype=dtype)
    state = model.state_dict()
    others = [reloaded(model, weights_only=False), copy.deepcopy(model)]
    safe = safetensors.torch.load(safetensors.torch.save(state))
    for stored in (reloaded(state, weights_only=True), safe):
        others.append(pack_linear(mlp(1, dtype), "int8"))
        others[-1].load_state_dict(stored)
    for other in others:
        assert repr(other) == repr(model)
        assert torch.equal(other(x), model(x))


def test_format_1_of_the_state_dict_still_opens():
    header = (
        b'{"version": 1, "compute": "int8_blocks", "dtype": "float32", "checksum": 3959290810, '
        b'"values": ["|i1", [2, 1], [2, 1]]}'
    )
    numbers = b"\x7f\xc0" + bytes.fromhex("0000000000001040") + bytes.fromhex("0000003c")
    data = bytearray(len(header).to_bytes(8, "little") + header + numbers)
    layer = pack_linear(torch.nn.Linear(2, 1, bias=False))
    layer.load_state_dict({"weight": torch.frombuffer(data, dtype=torch.uint8)})
    assert layer.packed.unpack().tolist() == [[127 / 32], [-2]]


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: x[:-1],
        lambda x: x[:-4],
        lambda x: x[:5],
        lambda x: x.float(),
        lambda x: torch.ones(70, 40),
        lambda x: x + 1,
        lambda x: x.index_put((torch.tensor([400]),), ~x[400]),
        lambda x: pack_linear(torch.nn.Linear(70, 41)).state_dict()["weight"],
    ],
)
def test_a_damaged_or_unfit_weight_is_refused(damage):
    layer = pack_linear(torch.nn.Linear(70, 40, bias=False), "int8_blocks")
    with pytest.raises(ValueError, match=r"^Packed(Linear|Weight): the stored"):
        layer.load_state_dict({"weight": damage(layer.state_dict()["weight"])})


def test_float_weights_are_packed_as_they_load_and_a_missing_one_is_noticed():
    model, floats = pack_linear(gpt2(), "int8_blocks"), gpt2()
    torch.nn.init.normal_(floats.transformer.h[0].mlp.c_fc.weight)
    state = floats.state_dict()
    model.load_state_dict(state)
    assert torch.equal(model(IDS).logits, pack_linear(floats, "int8_blocks")(IDS).logits)
    del state["lm_head.weight"]
    assert model.load_state_dict(state, strict=False) == (["lm_head.weight"], [])


def test_an_assigned_state_brings_its_type():
    model, other = pack_linear(mlp()), pack_linear(mlp(1, torch.bfloat16))
    model.load_state_dict(other.state_dict(), assign=True)
    (x,) = randn((3, 70), dtype=torch.bfloat16)
    assert torch.equal(model(x), other(x))


@pytest.mark.parametrize("mode", ["float", "bfloat16", "int8_blocks"])
def test_it_follows_the_model_to_another_type(mode):
    model, (x,) = pack_linear(mlp(), mode), randn((3, 70))
    expected = model(x)
    for dtype in (torch.float64, torch.bfloat16):
        got = model.to(dtype)(x.to(dtype))
        assert got.dtype is model[0].weight.dtype is dtype
        torch.testing.assert_close(got.float(), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_gradients_reach_the_input_and_a_new_state_is_used(backend):
    layer, other = (pack_linear(mlp(seed)[0], "int8_blocks") for seed in (0, 1))
    function = torch.compile(layer, fullgraph=True, backend=backend) if backend else layer
    (x,) = randn((3, 70), requires_grad=True)
    for _ in range(2):
        y = function(x)
        assert torch.equal(y, ol.linear(x, layer.packed, layer.bias))
        expected = torch.from_numpy(layer.packed.unpack()).sum(1).expand(3, 70)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], expected)
        layer.load_state_dict(other.state_dict())


def test_it_takes_inputs_as_they_are_held():
    layer, (x,) = pack_linear(torch.nn.Linear(4, 3)), randn((6, 4))
    expected = layer(x)
    negated = torch.complex(x, -x).conj().imag
    assert torch.equal(layer(negated), expected)
    assert torch.equal(layer(x.T.contiguous().T), expected)
    assert torch.equal(torch.vmap(layer)(x), expected)
    jagged = torch.nested.nested_tensor([x[:2], x[2:]], layout=torch.jagged)
    assert torch.equal(layer(jagged).values(), expected)
    with torch.autocast("cpu"):
        assert torch.equal(layer(x), expected.bfloat16())
    with pytest.raises(TypeError, match="w was packed from float32, but x is float64"):
        layer(x.double())


def test_hooks_activations_and_sharing_stay():
    shared, twin, seen = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), []
    twin.weight = shared.weight
    shared.register_forward_hook(lambda *_: seen.append(1))
    model = torch.nn.Sequential(shared, Linear(4, 4, activation="gelu"), shared, twin)
    (x,) = randn((3, 4))
    expected = model(x)
    torch.testing.assert_close(pack_linear(model)(x), expected)
    assert (len(seen), twin.packed is shared.packed) == (4, True)


def test_gpt2_is_packed_whole_and_its_tied_embedding_keeps_working():
    model = gpt2()
    expected = model.generate(IDS, max_new_tokens=4, do_sample=False)
    table = model.transformer.wte.weight.clone()
    assert len(packed_names(pack_linear(model, "int16"))) == 5
    assert torch.equal(model.transformer.wte.weight, table)
    assert torch.equal(model.generate(IDS, max_new_tokens=4, do_sample=False), expected)
    assert model.transformer.h[0].mlp.c_fc.weight.shape == (32, 128)


@pytest.mark.parametrize("part", ["", "transformer", "lm_head"])
def test_a_packed_checkpoint_never_loads_as_another_model(tmp_path, part):
    model = gpt2()
    pack_linear(model.get_submodule(part))
    with pytest.raises(RuntimeError, match="size mismatch"):
        gpt2().load_state_dict(model.state_dict(), strict=False)
    model.save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)


def test_the_children_that_peft_trains_are_left():
    class Wrapper(torch.nn.ModuleDict):
        adapter_layer_names = ("lora_A",)

    model = Wrapper({"base_layer": torch.nn.Linear(4, 4), "lora_A": Reader()})
    assert packed_names(pack_linear(model)) == ["base_layer"]


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_convert_linear_keeps_conv1d_trainable(backend):
    model = gpt2()
    expected, names = model(IDS).logits, list(model.state_dict())
    layer = convert_linear(model, "int16").transformer.h[0].mlp.c_fc
    assert (isinstance(layer, Linear), isinstance(layer, Conv1D)) == (True, True)
    assert list(reloaded(model, weights_only=False).state_dict()) == names
    assert 0 < (model(IDS).logits - expected).abs().max() < 1e-3
    function = torch.compile(layer, fullgraph=True, backend=backend) if backend else layer
    (x,) = randn((3, 32))
    (dw,) = torch.autograd.grad(function(x).sum(), layer.weight)
    torch.testing.assert_close(dw, x.sum(0)[:, None].expand(32, 128))
    with torch.no_grad():
        for _ in range(2):
            wanted = ol.linear(x, layer.weight.clone(), layer.bias, compute="int16")
            assert torch.equal(function(x), wanted)
            layer.weight[3] = 1
    assert len(packed_names(pack_linear(model))) == 5


def test_parents_that_read_only_a_weights_type_work():
    sizes = {"d_model": 16, "d_ff": 8, "d_kv": 4, "num_layers": 1, "vocab_size": 10}
    t5 = transformers.T5EncoderModel(transformers.T5Config(**sizes)).eval()
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True)
    encoder, (x,) = torch.nn.TransformerEncoder(layer, 1).eval(), randn((2, 5, 8))
    padding = torch.zeros(2, 5, dtype=torch.bool)
    with torch.no_grad():
        expected = t5(IDS).last_hidden_state, encoder(x)
        got = pack_linear(t5)(IDS).last_hidden_state, pack_linear(encoder)(x, None, padding)
        torch.testing.assert_close(got, expected)
        feed = t5.encoder.block[0].layer[1]
        (x,) = randn((2, 16))
        assert torch.equal(torch.compile(feed, fullgraph=True, backend="eager")(x), feed(x))


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Linear(4, 4)


@pytest.mark.parametrize(
    "use",
    [
        lambda layer: layer.weight @ torch.ones(4),
        lambda layer: torch.ones(4) @ layer.weight,
        lambda layer: torch.nn.functional.linear(torch.ones(4), weight=layer.weight),
        lambda layer: torch.cat([torch.ones(1, 4), layer.weight]),
        lambda layer: layer.weight.T,
        lambda layer: layer.weight[0],
        lambda layer: layer.weight.data.zero_(),
        lambda layer: torch.nn.init.normal_(layer.weight),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(torch.ones(4, 4))),
    ],
)
def test_a_parent_that_needs_the_values_is_named(use):
    model = pack_linear(torch.nn.Sequential(Reader()))
    with pytest.raises(RuntimeError, match=r"Reader.* 0.inner.weight.*skip=\['\*.inner'\]"):
        use(model[0].inner)


def test_it_logs_what_it_packed_and_what_it_left(caplog):
    normed = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4))
    parts = {"a": Reader(), "b": Reader(), "c": torch.nn.MultiheadAttention(4, 1), "d": normed}
    model = torch.nn.ModuleDict(parts | {"head": torch.nn.Linear(4, 4)})
    with caplog.at_level(logging.INFO, "oarlock"):
        assert packed_names(pack_linear(model, skip=["b", "he*"])) == ["a.inner"]
    packed, left = caplog.records
    assert packed.getMessage().endswith(": a.inner")
    assert left.levelname == "WARNING"
    assert "c.in_proj_weight" in left.getMessage().partition("(a parameter of no linear layer)")[0]
    assert "b.inner, head (in skip); c.out_proj, d (" in left.getMessage()
    convert_linear(model)
    assert "convert_linear: left a.inner (packed already); c.out_proj" in caplog.messages[-1]


@pytest.mark.parametrize(
    ("make", "options", "kind", "text"),
    [
        (torch.nn.ReLU, {}, ValueError, "nothing to pack in the ReLU. It has no Linear"),
        (mlp, {"skip": "*"}, ValueError, r"nothing to pack.*0, 2 \(in skip\)"),
        (lambda: pack_linear(mlp()), {}, ValueError, "nothing to pack.*packed already"),
        (mlp, {"skip": ["head"]}, ValueError, "skip has 'head', but no module has such a name"),
        (mlp, {"skip": [3]}, TypeError, "skip has a int, but must have names"),
        (mlp, {"compute": "int4"}, ValueError, "compute is 'int4', but must be one of"),
        (lambda: mlp().to("meta"), {}, ValueError, "weight of 0 is on the meta device"),
        (dict, {}, TypeError, "model is a dict, but must be a torch.nn.Module"),
    ],
)
def test_bad_arguments_are_named(make, options, kind, text):
    with pytest.raises(kind, match=f"^pack_linear: .*{text}"):
        pack_linear(make(), **options)


def test_a_refusal_leaves_the_model_as_it_was():
    model = mlp()
    model[2].double()
    with pytest.raises(ValueError, match="the weight of 2 is float64"):
        pack_linear(model, "bfloat16")
    assert packed_names(model) == []
