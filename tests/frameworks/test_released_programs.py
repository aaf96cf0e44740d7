"""Checkpoints and programs that a released version stored still open, and compute what they did."""

import jax
import numpy as np
import pytest
import torch
import transformers

import oarlock.jax
import oarlock.torch
import oarlock.transformers
from conftest import ROOT
from released.released_writer import window_and_first

pytestmark = pytest.mark.parametrize(
    "folder", sorted(ROOT.glob("tests/released/shipped*")), ids=lambda folder: folder.name
)


def stored(folder, name):
    with np.load(folder / "arrays.npz") as arrays:
        return torch.tensor(arrays[name])


def test_a_checkpoint_has_its_window_and_its_layers(folder):
    model = transformers.AutoModel.from_pretrained(folder / "checkpoint")
    assert isinstance(model.h[0].attn.c_attn, oarlock.torch.PackedLinear)
    assert model.h[0].mlp.c_fc.compute == "int8"
    torch.testing.assert_close(model(stored(folder, "ids"))[0], stored(folder, "checkpoint"))


def test_a_checkpoint_that_had_a_pattern_waits_for_one(folder):
    model, ids = transformers.AutoModel.from_pretrained(folder / "marked"), stored(folder, "ids")
    with pytest.raises(RuntimeError, match="use_pattern"):
        model(ids)
    oarlock.transformers.use_pattern(model, window_and_first)
    torch.testing.assert_close(model(ids)[0], stored(folder, "marked"))


def test_a_program_of_pytorch_runs(folder):
    program = torch.export.load(folder / "block.pt2").module()
    torch.testing.assert_close(program(stored(folder, "x")), stored(folder, "block"))


def test_a_program_of_jax_runs(folder):
    program = jax.export.deserialize(bytearray((folder / "block.jax").read_bytes()))
    got = torch.tensor(np.asarray(program.call(stored(folder, "x").numpy())))
    torch.testing.assert_close(got, stored(folder, "block"))
