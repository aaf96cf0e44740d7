"""What a released version stored still opens, whole."""

import pickle

import numpy as np
import pytest

import oarlock as ol
from sources import ROOT

FORMATS = sorted(ROOT.glob("tests/released/format*"))


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name)
def load(request):
    return lambda kind: pickle.loads((request.param / f"{kind}.pickle").read_bytes())


def test_patterns_open(load):
    stored = load("patterns")
    assert len(stored) == 6
    for pattern, mask in stored.values():
        np.testing.assert_array_equal(pattern.to_mask(), mask)
        assert pattern == ol.Pattern.from_mask(mask)


def test_packed_weights_open(load):
    stored = load("weights")
    assert len(stored) == 20
    for (compute, dtype), (packed, rounded) in stored.items():
        assert (packed.compute, str(packed.dtype)) == (compute, dtype)
        np.testing.assert_array_equal(packed.unpack(), rounded)
        if dtype in ("float32", "float64"):
            np.testing.assert_allclose(ol.linear(np.eye(5, dtype=dtype), packed), rounded, 1e-6)


def test_sparse_arrays_open(load):
    stored = load("sparse")
    assert [type(array) for array, _ in stored.values()] == [ol.Csr, ol.Csr, ol.RowSparse]
    assert [array.nnz for array, _ in stored.values()] == [4, 1, 12]
    for array, dense in stored.values():
        np.testing.assert_array_equal(array.to_dense(), dense, strict=True)
