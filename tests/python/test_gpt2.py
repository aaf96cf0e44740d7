"""The example on real weights, which are downloaded on first use."""

import re
from pathlib import Path

import numpy as np
import pytest

import gpt2
import needs

TEXT = Path(__file__).parents[2] / "LICENSE"


@pytest.fixture
def _weights():
    needs.models(gpt2.MODEL)


@pytest.mark.usefixtures("_weights")
def test_causal_logits_match_dense_numpy():
    model = gpt2.Gpt2()
    tokens = np.array(model.tokenizer.encode(TEXT.read_text()).ids[: model.context])
    assert len(tokens) == 1024
    runs = gpt2.attentions(window=256, first=4)
    sparse, dense = (model.logits(tokens, runs[name]) for name in ("causal", "dense NumPy"))
    assert sparse.dtype == np.float32
    assert np.abs(sparse - dense).max() <= 1e-3


@pytest.mark.usefixtures("_weights")
def test_first_tokens_win_back_what_a_window_loses(capsys, tmp_path):
    saved_on_windows = tmp_path / "text.txt"
    saved_on_windows.write_text(" ".join(TEXT.read_text().split()), encoding="utf-8-sig")
    assert gpt2.main([str(saved_on_windows), "--tokens", "300", "--window", "64"]) == 0
    dense, causal, window, with_first = map(
        float, re.findall(r"(\d+\.\d+) +[\d.]+ ms", capsys.readouterr().out)
    )
    assert causal == pytest.approx(dense, abs=0.011)
    assert causal < with_first < window
    assert causal < 100  # Chance is 50,257.


@pytest.mark.usefixtures("_weights")
def test_the_wider_modes_keep_the_perplexity(capsys):
    assert gpt2.main([str(TEXT), "--tokens", "100", "--compute", "all"]) == 0
    found = dict(re.findall(r"(\w+) +(\d+\.\d+) +[\d.]+ ms", capsys.readouterr().out))
    assert list(found) == ["NumPy", *gpt2.MODES]
    for mode in ("float", "int16", "int32", "int32_ll"):
        assert float(found[mode]) == pytest.approx(float(found["NumPy"]), rel=5e-3)
    assert found["int8"] != found["NumPy"]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (None, "No such file"),
        (b"", "has no text"),
        ("\r\n".encode("utf-8-sig"), "has no text"),
        *(("Two words".encode(form), "as UTF-8") for form in ("utf-16", "utf-16-le", "utf-32-be")),
        ("A café".encode("cp1252"), "as UTF-8 text, at byte 5"),
    ],
)
def test_a_file_that_is_no_text_gets_a_message_of_one_line(capsys, tmp_path, content, text):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        gpt2.main([str(tmp_path / "file")])
    (line,) = capsys.readouterr().err.splitlines()
    assert text in line
