"""How near a GPU's results must be to the CPU's."""

import ml_dtypes
import numpy as np


def assert_close(got, on_the_cpu):
    for own, expected in zip(got, on_the_cpu, strict=True):
        assert own.dtype == expected.dtype
        # Both sum in at least 32 bits, so a 16-bit result differs by its last place at most.
        units = 2 if own.itemsize == 2 else 32
        own, expected, eps = (
            own.astype(float),
            expected.astype(float),
            ml_dtypes.finfo(own.dtype).eps,
        )
        largest = abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(own, expected, rtol=0, atol=units * float(eps) * largest)
