import copy
import ctypes
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import oarlock as ol
from cases import PATTERN, PER_HEAD
from oarlock._frameworks import torch_packing
from oarlock._prepared import tickets
from oarlock.torch import Linear, SparseAttention, convert_linear
from test_torch import randn


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def block(pattern):
    return torch.nn.ModuleList(
        [Linear(4, 4, compute="int8", activation="relu"), SparseAttention(pattern)]
    )


def run(model, x):
    return model[1](x, x, model[0](x))


def test_modules_come_back_from_a_state_dict_a_file_and_a_copy():
    model, fresh = block(PER_HEAD).eval(), block(PATTERN).eval()
    (x,) = randn((2, 6, 4))
    with torch.no_grad():
        expected = run(model, x)
        assert not torch.equal(run(fresh, x), expected)
        fresh.load_state_dict(reloaded(model.state_dict(), weights_only=True))
        for other in (fresh, reloaded(model, weights_only=False), copy.deepcopy(model)):
            assert torch.equal(run(other, x), expected)


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: x[:-1],
        lambda x: x[:-3],
        lambda x: x[:2],
        lambda x: x.float(),
        lambda x: x + 1,
        lambda x: -x,
    ],
)
def test_a_damaged_pattern_is_refused(damage):
    module = SparseAttention(PATTERN)
    with pytest.raises((ValueError, RuntimeError), match=r"Pattern|pattern is damaged"):
        module.load_state_dict({name: damage(x) for name, x in module.state_dict().items()})


@pytest.fixture
def packings(monkeypatch):
    made = []
    monkeypatch.setattr(
        torch_packing, "pack_weight", lambda *xs: made.append(1) or ol.pack_weight(*xs)
    )
    return made


def step_fused(layer):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.Adam([layer.weight], lr=1, fused=True).step()


WRITES = [
    lambda layer: layer.weight[1, 1].fill_(9),
    lambda layer: layer.weight.data[3].zero_(),
    lambda layer: layer.weight.detach().numpy()[5].fill(1),
    lambda layer: torch.from_dlpack(layer.weight.detach())[6].fill_(2),
    lambda layer: ctypes.memset(layer.weight.data_ptr() + 300, 0, 40),
    lambda layer: layer.load_state_dict(torch.nn.Linear(40, 30).state_dict()),
    lambda layer: setattr(layer.weight, "data", torch.randn(30, 40)),
    step_fused,
]


def assert_current(function, layer):
    (x,) = randn((3, 40))
    with torch.no_grad():
        expected = ol.linear(x, layer.weight.clone().T, layer.bias, compute=layer.compute)
        assert torch.equal(function(x), expected)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_weight_is_packed_once_and_again_after_any_write(packings, backend):
    layer = Linear(40, 30, compute="int8").eval()
    function = torch.compile(layer, fullgraph=True, backend=backend) if backend else layer
    assert_current(function, layer)
    for write in WRITES:
        packings.clear()
        with torch.no_grad():
            write(layer)
        assert_current(function, layer)
        assert_current(function, layer)
        assert len(packings) == 1


def from_numpy(layer):
    array = np.ones((30, 40), np.float32)
    layer.weight.data = torch.from_numpy(array)
    return array


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(
    "share",
    [
        from_numpy,
        lambda layer: layer.weight.detach().numpy(),
        lambda layer: torch.from_dlpack(layer.weight.detach()),
        lambda layer: torch.from_dlpack(torch.utils.dlpack.to_dlpack(layer.weight)),
    ],
)
def test_a_write_through_memory_that_was_shared_before_is_seen(share, backend):
    layer = torch.nn.Linear(40, 30).eval()
    shared = share(layer)
    convert_linear(layer, "int8")
    function = torch.compile(layer, fullgraph=True, backend=backend) if backend else layer
    for row in range(3):
        shared[row] = 5
        assert (layer.weight[row] == 5).all()
        assert_current(function, layer)


def test_a_weight_stays_packed_beside_an_old_loss_a_tie_and_in_inference_mode(packings):
    first, second = Linear(40, 30, compute="int8"), Linear(40, 30, compute="int16")
    second.weight = first.weight
    loss = first(torch.ones(40)).sum()
    loss.backward()
    with torch.inference_mode():
        third = Linear(40, 30)
        for layer in [first, second, third] * 2:
            assert_current(layer.eval(), layer)
        assert len(packings) == 3
        third.weight[7] = 0
        assert_current(third, third)


def test_a_weight_that_is_gathered_for_each_call_leaves_one_packed_copy():
    layer = Linear(40, 30, compute="int8").eval()
    storage, before = layer.weight.untyped_storage(), len(tickets._HELD)
    for _ in range(20):
        storage.resize_(0).resize_(30 * 40 * 4)
        layer.weight.data.normal_()
        assert_current(layer, layer)
    assert len(tickets._HELD) <= before + 1


def test_threads_that_first_call_a_layer_together_share_one_packing(packings):
    layer, start = Linear(400, 300, compute="int8").eval(), threading.Barrier(8)

    def first_use(_):
        start.wait()
        return torch_packing.packed(layer.weight, layer.compute)

    with ThreadPoolExecutor(8) as pool:
        weights = list(pool.map(first_use, range(8)))
    assert len(packings) == 1
    assert all(weight is weights[0] for weight in weights)


def test_a_loaded_models_weights_stay_packed_and_current(packings, tmp_path):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 8}
    config = transformers.BertConfig(num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)
    model = convert_linear(transformers.BertModel.from_pretrained(tmp_path), "int8")
    with torch.no_grad():
        for _ in range(2):
            model(torch.tensor([[1, 2]]))
    assert len(packings) == sum(isinstance(module, Linear) for module in model.modules())
    layer = model.pooler.dense
    layer.weight.data.zero_()
    with torch.no_grad():
        assert torch.equal(convert_linear(layer, "int8")(torch.ones(8)), layer.bias)


def test_a_layer_with_an_activation_does_not_pass_for_a_linear_map():
    layer = Linear(4, 3, activation="gelu")
    others = copy.deepcopy(layer), convert_linear(reloaded(layer, weights_only=False))
    for each in (layer, type(layer)(4, 3, activation="gelu"), *others):
        assert isinstance(each, Linear)
        assert not isinstance(each, torch.nn.Linear)
    layer.activation = None
    assert isinstance(layer, torch.nn.Linear)
    with pytest.raises(TypeError, match="Mine: activation is 'relu', but must be None"):
        type("Mine", (Linear,), {})(4, 3, activation="relu")


@pytest.mark.parametrize("is_padded", [False, True])
def test_an_encoders_fast_path_does_not_skip_the_mode(is_padded):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True)
    model = copy.deepcopy(convert_linear(torch.nn.TransformerEncoder(layer, 2), "int8")).eval()
    (x,) = randn((2, 5, 8))
    kept = torch.arange(5) < torch.tensor([[5], [3]])
    padding = ~kept if is_padded else None
    expected = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(model(x, src_key_padding_mask=padding)[kept], expected[kept])


def test_a_layer_takes_jagged_tensors():
    layer, items = Linear(4, 3), randn((2, 4), (5, 4))
    x = torch.nested.nested_tensor(items, layout=torch.jagged)
    y = layer(x)
    assert y.shape[1] == x.shape[1]
    torch.testing.assert_close(y.unbind(), tuple(map(layer, items)))


def test_a_layer_learns_in_either_mode_and_a_frozen_one_passes_gradients():
    layer = Linear(4, 3, compute="int16")
    (x,) = randn((2, 4), requires_grad=True)
    for training in (True, False):
        (dw,) = torch.autograd.grad(layer.train(training)(x).sum(), layer.weight)
        torch.testing.assert_close(dw, x.sum(0).expand(3, 4))
    layer.requires_grad_(False)(x).sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand(2, 4), atol=1e-4, rtol=0)


def test_a_frozen_layer_works_under_torch_func():
    layer = Linear(4, 3).eval().requires_grad_(False)
    torch.testing.assert_close(torch.func.jacrev(layer)(torch.ones(4)), layer.weight.detach())


def test_a_compiled_layer_keeps_its_packing_for_the_backward_pass():
    layer = Linear(4, 3).eval().requires_grad_(False)
    (x,) = randn((4,), requires_grad=True)
    y = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    layer.train()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], layer.weight.sum(0))


def test_a_layer_that_was_made_for_inference_or_in_half_precision_runs():
    with torch.inference_mode():
        layer = Linear(4, 3, dtype=torch.bfloat16).eval()
        (x,) = randn((2, 4), dtype=torch.bfloat16)
        torch.testing.assert_close(
            layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias)
        )


def test_conversion_keeps_parameters_and_leaves_subclasses_alone():
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 8), torch.nn.TransformerEncoderLayer(8, 2, 16, 0)
    )
    (x,) = randn((5, 8))
    expected, parameters = model(x), list(model.parameters())
    assert convert_linear(model, compute="int16") is model
    assert [m.compute for m in model.modules() if isinstance(m, Linear)] == ["int16"] * 3
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert 0 < (model(x) - expected).norm() < 1e-3 * expected.norm()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="convert_linear: compute is 'int4', but must be one of"):
        convert_linear(torch.nn.Linear(1, 1), "int4")
    with pytest.raises(ValueError, match="Linear: activation is 'tanh'"):
        Linear(1, 1, activation="tanh")
    with pytest.raises(TypeError, match="SparseAttention: pattern is of type Tensor"):
        SparseAttention(torch.eye(2))
