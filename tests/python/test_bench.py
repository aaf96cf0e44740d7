"""The race's own logic. Nothing here depends on how long anything takes."""

import re

import numpy as np
import pytest

import attention_cases
import extension_race
import race
import sweeps


@pytest.mark.parametrize(
    ("suite", "case", "peer"),
    [
        ("attention", "causal", "numpy"),
        ("linear", "int16-16-4096-4096", "numpy"),
        ("inverse", "float32-33-4000", "numpy"),
        ("elementwise", "csr+csr-1000-10", "scipy"),
        ("solve", "cholesky-64-1000", "numpy"),
        ("products", "matmul-small-64", "scipy"),
    ],
)
def test_a_race_gives_a_table_and_a_plot(capsys, tmp_path, suite, case, peer):
    plot = tmp_path / "race.png"
    options = [
        suite,
        "--cases",
        case,
        "--only",
        f"oarlock,{peer}",
        "--rounds",
        "1",
        "--seconds",
        "0",
    ]
    assert race.main([*options, "--plot", str(plot)]) == 0
    assert peer in capsys.readouterr().out
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_wrong_answer_is_noticed():
    case = attention_cases.make_case("scattered")
    assert not attention_cases.is_right(case, np.zeros_like(case.q))


@pytest.mark.needs_tools
def test_the_builders_race_times_a_build_a_load_and_calls():
    assert len(extension_race.measure("oarlock", rounds=1, seconds=0)) == 4


def test_a_sweep_gives_a_rate_for_each_point(capsys):
    sweeps.main(["elementwise", "--rows", "row, skew", "--seconds", "0"])
    assert re.search(r"csr \* row, skew +2:\S+ 8:\S+ 32:\S+", capsys.readouterr().out)
