"""Modules and models that a released version stored still open, and compute what they did."""

import pytest
import torch

import oarlock as ol
import oarlock.torch
from conftest import ROOT

FORMATS = sorted(ROOT.glob("tests/released/format*"))


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name)
def folder(request, monkeypatch):
    monkeypatch.syspath_prepend(request.param.parent)
    return request.param


def test_state_dicts_load(folder):
    modules = {
        "attention": oarlock.torch.SparseAttention(ol.Pattern.causal(1), 0.3),
        "linear": oarlock.torch.Linear(4, 3, compute="int8"),
        "activated": oarlock.torch.Linear(4, 3, compute="int16", activation="gelu"),
        "converted": oarlock.torch.convert_linear(torch.nn.Linear(4, 3), "int8"),
    }
    stored = torch.load(folder / "state_dicts.pt", weights_only=True)
    assert stored.keys() == modules.keys()
    for name, (state, inputs, output) in stored.items():
        modules[name].load_state_dict(state)
        torch.testing.assert_close(modules[name](*inputs), output)


def test_pickled_modules_open(folder):
    stored = torch.load(folder / "modules.pt", weights_only=False)
    assert len(stored) == 4
    for module, inputs, output in stored.values():
        with torch.no_grad():
            torch.testing.assert_close(module(*inputs), output)
    assert not isinstance(stored["activated"][0], torch.nn.Linear)


def test_a_model_that_was_pickled_with_a_pattern_keeps_it(folder):
    assert b"oarlock.transformers._pairs\nChoice" in (folder / "model.pt").read_bytes()
    model, ids, hidden = torch.load(folder / "model.pt", weights_only=False)
    torch.testing.assert_close(model(ids).last_hidden_state, hidden)
    model.set_attn_implementation("sdpa")
    with pytest.raises(RuntimeError, match="has a pattern, which attn_implementation='sdpa'"):
        model(ids)
