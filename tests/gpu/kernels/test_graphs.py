"""The sparse products and attention along edges on a GPU, beyond their tables of cases."""

import numpy as np
import pytest

import oarlock as ol
from oarlock._arrays.parts import CSR
from test_elementwise import moved, unchecked


def message_of(call, device):
    with pytest.raises(ValueError, match=" is ") as caught:
        call(lambda array: moved(array, device))
    return str(caught.value)


BAD = unchecked(CSR, [0, 1, 2], [0, 7], np.ones(2), (2, 2))
X = np.ones((2, 2))


@pytest.mark.parametrize(
    "call",
    [
        lambda to: ol.matmul(to(BAD), to(X)),
        lambda to: ol.matmul(to(X), to(BAD)),
        lambda to: ol.sampled_matmul(to(BAD), to(X), to(X)),
        lambda to: ol.sum(to(BAD)),
        lambda to: ol.edge_attention(*[to(X[None])] * 3, to(np.array([[0, 0], [0, 2**40]]))),
        lambda to: ol.edge_attention(*[to(X[None])] * 3, to(np.int32([[0, -1], [0, 0]]))),
    ],
)
def test_an_index_out_of_range_is_named_as_on_the_cpu(device, call):
    assert message_of(call, device) == message_of(call, "cpu")


@pytest.mark.parametrize("dtype", [np.uint8, np.uint64, np.float32, np.complex64])
def test_mixed_types_promote_as_on_the_cpu(device, dtype):
    dense = np.arange(12).reshape(3, 4) % 5
    a, x = ol.Csr.from_dense(dense.astype(dtype)), dense.T.astype(np.float64)
    for call in (
        lambda to: ol.matmul(to(a), to(x)),
        lambda to: ol.matmul(to(a), to(dense.T.astype(dtype))),
        lambda to: ol.sum(to(a), 0),
        lambda to: ol.sampled_matmul(to(a), to(dense), to(x @ dense)).values,
        lambda to: ol.matmul_backward(to(dense @ x), to(a), to(x))[0].values,
    ):
        got = ol.to_device(call(lambda array: moved(array, device)), "cpu")
        np.testing.assert_array_equal(got, call(lambda array: array), strict=True)
