"""Exported programs, in the process that traced them and in another."""

import gc

import jax
import numpy as np
import pytest
import torch
import transformers

import oarlock as ol
import oarlock.jax
import oarlock.torch
from models import padded, switched, window
from oarlock._frameworks import torch_packing, torch_tokens
from oarlock._prepared import exported
from oarlock.transformers import use_oarlock, use_pattern

PATTERN = ol.Pattern.window(12, 2) | ol.Pattern.global_tokens(12, [0])


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 64)
        self.attend = oarlock.torch.SparseAttention(PATTERN)

    def forward(self, x):
        y = self.layer(x)
        return self.attend(self.attend(y, y, x), y, y)


def block(prepare=oarlock.torch.pack_linear):
    torch.manual_seed(0)
    return prepare(Block(), "int8").eval(), torch.randn(2, 12, 64)


def run_elsewhere(python, folder, loading, calls):
    """Each call is the arguments by name, and the first result."""
    torch.save(calls, folder / "calls.pt")
    python(f"""
        import os, torch, oarlock.torch
        os.chdir({str(folder)!r})
        program = {loading}
        for arguments, expected in torch.load("calls.pt"):
            with torch.no_grad():
                got = program(**arguments)
            got = got if torch.is_tensor(got) else got[0]
            torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    """)


@pytest.mark.parametrize("strict", [False, True])
def test_a_saved_program_runs_in_another_process(strict, python, tmp_path):
    model, x = block()
    sizes = {"x": {0: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(model, (), {"x": x}, dynamic_shapes=sizes, strict=strict)
    assert sum(own.nbytes for own in program.constants.values()) < 64 * 64 * 2
    torch.export.save(program, tmp_path / "block.pt2")
    calls = [({"x": own}, model(own)) for own in (x, x.repeat(3, 1, 1).sin())]
    run_elsewhere(python, tmp_path, 'torch.export.load("block.pt2").module()', calls)


def test_aot_inductors_package_runs_in_another_process(python, tmp_path):
    model, x = block()
    program = torch.export.export(model, (), {"x": x})
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "block.pt2"))
    loading = 'torch._inductor.aoti_load_package("block.pt2")'
    run_elsewhere(python, tmp_path, loading, [({"x": x}, model(x))])


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_model_keeps_its_window_and_its_packed_layers(kind, tmp_path):
    model = switched(kind, transformers.AutoModel, use_cache=False)[0]
    oarlock.torch.pack_linear(use_oarlock(model, window=3, first_tokens=1), "int16")
    batch, other = padded([9, 4], "right"), padded([20, 7, 12], "left")
    sizes = dict.fromkeys(batch, dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC))
    torch.export.save(
        torch.export.export(model, (), batch, dynamic_shapes=sizes), tmp_path / "m.pt2"
    )
    loaded, kept = torch.export.load(tmp_path / "m.pt2").module(), other["attention_mask"].bool()
    torch.testing.assert_close(loaded(**other)[0][kept], model(**other)[0][kept], atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_pattern_that_depends_on_the_padding_is_not_exported(kind):
    model = use_pattern(switched(kind, transformers.AutoModel, use_cache=False)[1], window)
    with pytest.raises(NotImplementedError, match="attention_mask, so this model cannot be export"):
        torch.export.export(model, (), padded([9, 4], "right"))


def test_each_constant_is_read_once_and_goes_with_its_program(monkeypatch, tmp_path):
    model, x = block(lambda model, _: oarlock.torch.pack_linear(model, "int16"))
    model.attend.pattern = ol.Pattern.window(12, 7)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "block.pt2")
    gc.collect()
    read, others = [], set(torch_tokens._BY_DIGEST)
    monkeypatch.setattr(
        torch_tokens, "from_bytes", lambda *xs: read.append(xs[0]) or exported.from_bytes(*xs)
    )
    loaded = torch.export.load(tmp_path / "block.pt2").module()
    for _ in range(3):
        assert torch.equal(loaded(x), model(x))
    assert read == ["linear: w", "sparse_attention: pattern"]
    del loaded
    gc.collect()
    assert set(torch_tokens._BY_DIGEST) <= others


def test_a_trainable_layer_is_packed_once_and_follows_its_weight(monkeypatch, tmp_path):
    model, x = block(oarlock.torch.convert_linear)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "block.pt2")
    loaded, packed = torch.export.load(tmp_path / "block.pt2").module(), []
    with torch.no_grad():
        expected = model(x)
        monkeypatch.setattr(
            torch_packing, "pack_weight", lambda *xs: packed.append(1) or ol.pack_weight(*xs)
        )
        assert all(torch.equal(loaded(x), expected) for _ in range(3))
        assert len(packed) == 1
        for own in model, loaded:
            own.layer.weight.neg_()
        assert torch.equal(loaded(x), model(x))
    for own in model, loaded:
        own(x).sum().backward()
    assert torch.equal(loaded.layer.weight.grad, model.layer.weight.grad)


def test_damaged_and_later_constants_are_refused(monkeypatch):
    x, data = torch.ones(12, 4), exported.to_bytes(ol.Pattern.causal(12))
    monkeypatch.setattr(exported, "_FORMAT_VERSION", 2)
    later = exported.to_bytes(PATTERN)
    monkeypatch.undo()
    for stored, message in ((data[:-8], "damaged"), (later, "is version 2")):
        token = torch.frombuffer(stored, dtype=torch.uint8)[None]
        with pytest.raises(ValueError, match=f"sparse_attention: pattern: .* {message}"):
            torch.ops.oarlock.sparse_attention(x, x, x, token)


def export_by_jax(function, *arguments):
    return jax.export.export(jax.jit(function), disabled_checks=oarlock.jax.DISABLED_CHECKS)(
        *arguments
    )


def test_a_program_of_jax_and_its_gradient_run_in_another_process(python, tmp_path):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((2, 12, 12), np.float32)
    packed = ol.pack_weight(weight, "int8")

    def loss(x):
        y = ol.linear(x, packed, activation="gelu")
        return ol.sparse_attention(y, y, x, PATTERN, scale=0.1).sum() + ol.inverse(x).sum()

    (tmp_path / "loss.bin").write_bytes(export_by_jax(loss, x).serialize(vjp_order=1))
    np.savez(tmp_path / "arrays.npz", x, *jax.value_and_grad(loss)(x))
    script = f"""
        import os, jax, numpy as np, oarlock.jax
        os.chdir({str(tmp_path)!r})
        loss = jax.export.deserialize(bytearray(open("loss.bin", "rb").read())).call
        x, *expected = np.load("arrays.npz").values()
        for got, wanted in zip(jax.value_and_grad(loss)(x), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)
    """
    python(script)


def test_jax_names_what_it_cannot_export_or_find(leaky_relu, monkeypatch):
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2, 2"), np.float32)
    with pytest.raises(TypeError, match=r"inverse: .* symbolic size"):
        export_by_jax(ol.inverse, any_batch)
    x = np.float32([-2, 4])
    program = export_by_jax(lambda x: leaky_relu(x, 0.5), x)
    with monkeypatch.context() as patch:
        patch.setattr("oarlock._calls.definitions._BY_KEY", {})
        with pytest.raises(Exception, match=r"calls leaky_relu_\w+, which is not loaded"):
            program.call(x)
    assert program.call(x).tolist() == [-1, 4]
