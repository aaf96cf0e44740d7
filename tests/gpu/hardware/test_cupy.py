"""CuPy's own arrays, which need a real GPU."""

import numpy as np
import pytest

from attending import X, attend


def test_cupy_on_a_stream_of_its_own():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        np.testing.assert_allclose(attend(cupy.asarray(X)).get(), attend(X), atol=1e-5)
