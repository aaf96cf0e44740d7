import copy
import io

import pytest
import torch

import oarlock as ol
from cases import PATTERN, PER_HEAD
from oarlock._frameworks import torch_packing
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


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_weight_is_packed_once_and_again_when_it_changes(packings, backend):
    layer = Linear(40, 30, compute="int8").eval()
    function = torch.compile(layer, fullgraph=True, backend=backend) if backend else layer
    (x,) = randn((3, 40))
    changes = [
        lambda: layer.weight[1, 1].fill_(9),
        lambda: layer.weight.data.mul_(2),
        lambda: layer.load_state_dict(torch.nn.Linear(40, 30).state_dict()),
        lambda: (layer.weight.data[1, 1].fill_(5), layer.eval()),
    ]
    with torch.no_grad():
        for count, change in enumerate(changes, 1):
            change()
            expected = ol.linear(x, layer.weight.T, layer.bias, compute="int8")
            assert torch.equal(function(x), expected)
            assert torch.equal(function(x), expected)
            assert len(packings) == count


def test_a_layer_learns_in_either_mode_and_a_frozen_one_passes_gradients():
    layer = Linear(4, 3, compute="int16")
    (x,) = randn((2, 4), requires_grad=True)
    for training in (True, False):
        (dw,) = torch.autograd.grad(layer.train(training)(x).sum(), layer.weight)
        torch.testing.assert_close(dw, x.sum(0).expand(3, 4))
    layer.requires_grad_(False)(x).sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand(2, 4), atol=1e-4, rtol=0)


def test_a_fused_optimisers_step_is_noticed():
    layer = Linear(40, 30).eval()
    x = torch.eye(40)[1]
    with torch.no_grad():
        layer(x)
    layer(x).sum().backward()
    torch.optim.Adam(layer.parameters(), fused=True).step()
    with torch.no_grad():
        torch.testing.assert_close(layer(x), layer.weight[:, 1] + layer.bias)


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
