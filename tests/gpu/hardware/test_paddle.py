"""Paddle's own arrays, which need a real GPU."""

import numpy as np
import pytest

from attending import X, attend


def test_paddle():
    paddle = pytest.importorskip("paddle")
    if not paddle.is_compiled_with_cuda():
        pytest.skip("this Paddle is for CPUs")
    np.testing.assert_allclose(attend(paddle.to_tensor(X, place="gpu")), attend(X), atol=1e-5)
