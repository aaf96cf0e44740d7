"""Real checkpoints of sentence-transformers, after one added line."""

import re
from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, MultiVectorEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Transformer
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask

import needs
import search
from oarlock.torch import pack_linear
from oarlock.transformers import use_oarlock

LICENSE = Path(__file__).parents[2] / "LICENSE"
TEXTS = search.paragraphs_of(LICENSE.read_text(encoding="utf-8"))[:10]
QUERY = "May I use the trademarks?"


@pytest.fixture(autouse=True)
def _have_the_models():
    needs.models(search.EMBEDDER, search.RERANKER)


@pytest.mark.parametrize(
    ("kind", "name", "run"),
    [
        (SentenceTransformer, search.EMBEDDER, lambda model: model.encode(TEXTS)),
        (CrossEncoder, search.RERANKER, lambda model: model.predict([(QUERY, x) for x in TEXTS])),
    ],
)
def test_the_results_stay_and_the_padding_goes(kind, name, run, tmp_path):
    model, rows = kind(name, device="cpu"), []
    layer = next(own for name, own in model.named_modules() if name.endswith("intermediate"))
    layer.register_forward_pre_hook(lambda _, xs: rows.append(xs[0].shape[:-1].numel()))
    expected = run(model)
    np.testing.assert_allclose(run(use_oarlock(model)), expected, atol=1e-4)
    assert rows[1] < rows[0] / 2

    expected = run(pack_linear(use_oarlock(model, window=8), "int8_blocks"))
    model.save(str(tmp_path))
    np.testing.assert_array_equal(run(kind(str(tmp_path), device="cpu")), expected)


def test_a_packed_model_with_a_dense_module_loads_again(tmp_path):
    model = SentenceTransformer(search.EMBEDDER, device="cpu")
    model.append(Dense(384, 8))
    expected = pack_linear(use_oarlock(model), "int8").encode(TEXTS)
    model.save(str(tmp_path))
    loaded = SentenceTransformer(str(tmp_path), device="cpu")
    np.testing.assert_array_equal(loaded.encode(TEXTS), expected)


def test_colbert_keeps_the_tokens_that_expand_a_query(tmp_path):
    encoder = Transformer(search.EMBEDDER, query_expansion={"strategy": "fixed", "length": 16})
    model = MultiVectorEncoder(modules=[encoder, MultiVectorMask()], device="cpu")
    expected = model.encode_query([QUERY])[0]
    pack_linear(use_oarlock(model)).save(str(tmp_path))
    for own in model, MultiVectorEncoder(str(tmp_path), device="cpu"):
        np.testing.assert_allclose(own.encode_query([QUERY])[0], expected, atol=1e-4)


def test_the_example_finds_the_paragraph_and_prints_both_speeds(tmp_path, capsys):
    file = tmp_path / "notes.txt"
    text = "Boats float.\n\nBread needs yeast\nto rise.\n \n\nThe moon has craters.\n"
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    search.main([str(file), "How do I bake a loaf?"])
    first, *_, stock, ours = capsys.readouterr().out.splitlines()
    assert first == "1. Bread needs yeast to rise."
    assert re.match(r"stock +embeds +[\d.]+ texts a second", stock)
    assert re.match(r"oarlock +embeds +[\d.]+ texts a second", ours)
