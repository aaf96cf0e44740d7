"""The benchmark that counts instructions, on a small listing and on a real kernel."""

import importlib
import os
import sys

import pytest

import needs

LISTING = """
/*0000*/ MOV R0, R1 ;
.L_x_0:
/*0010*/ @P0 BRA `(.L_x_1) ;
/*0020*/ HMMA.16816.F32.BF16 R0, R1, R2, R0 ;
.L_x_1:
/*0030*/ @P1 BRA `(.L_x_2) ;
/*0040*/ MUFU.TANH R0, R0 ;
/*0050*/ FMUL R0, R0, R1 ;
.L_x_2:
/*0060*/ @P2 BRA `(.L_x_0) ;
/*0070*/ EXIT ;
.L_x_3:
/*0080*/ BRA `(.L_x_3) ;
"""


@pytest.fixture
def counting(source, monkeypatch):
    monkeypatch.syspath_prepend(source / "bench")
    return importlib.import_module("gpu_instructions")


@pytest.mark.parametrize(("option", "length"), [(None, 4), ("soft cap", 6)])
def test_a_turn_has_the_products_and_only_the_option_in_use(counting, option, length):
    turn = counting.chunk_of(counting.blocks_of(LISTING), option)
    assert (len(turn.lines), turn.matrix_work()) == (length, 1)


@pytest.mark.parametrize("chip", ["sm_80", "sm_90a"])
def test_the_forward_loop_is_lean(counting, run, tmp_path, monkeypatch, chip):
    needs.gpu_toolkit("cuda")
    needs.package_index()
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"
    run(*pip, "--target", tmp_path, "nvidia-cuda-nvdisasm")
    monkeypatch.setenv("PATH", str(next(tmp_path.glob("nvidia/*/bin"))), prepend=os.pathsep)
    kernel = counting.Kernel(chip, "Forward", 128, rounds=True)
    turn = counting.chunk_of(counting.blocks_of(counting.disassemble(kernel)), None)
    counts = counting.counts_of(kernel, turn)
    assert (counts.products, counts.spills) == (2, 0)
    assert counts.for_each_useful <= 4
