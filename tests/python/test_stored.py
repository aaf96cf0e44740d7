"""Pickled state that is damaged at random. The examples are the same in every run."""

import contextlib
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import oarlock as ol

MATRIX = np.triu(np.arange(1.0, 13).reshape(3, 4))
STORED = {
    "pattern": (ol.Pattern.window(9, 2, 1, dilation=2), lambda x: x.used_keys()),
    "weight": (ol.pack_weight(MATRIX, "int8"), lambda x: x.unpack()),
    "csr": (ol.Csr.from_dense(MATRIX), lambda x: ol.multiply(x, 2).values),
    "rows": (ol.RowSparse.from_dense(MATRIX), lambda x: ol.multiply(x, 2).values),
}
numbers = st.integers(-2, 12) | st.sampled_from([2**31 - 1, 2**31, -(2**31), 2**63, 2**70])
strangers = st.one_of(
    st.none(),
    numbers,
    st.floats(),
    st.text(max_size=3),
    st.lists(numbers, max_size=4).map(tuple),
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=4)),
)


@pytest.mark.parametrize("kind", STORED)
@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(data=st.data())
def test_damaged_state_is_refused_by_name_or_can_be_used(kind, data):
    whole, use = STORED[kind]
    state = pickle.loads(pickle.dumps(whole.__getstate__()))
    field = data.draw(st.sampled_from(sorted(state)))
    if isinstance(state[field], np.ndarray) and data.draw(st.booleans()):
        state[field] = state[field].copy()  # Pickle's protocol 5 keeps an array read-only.
        raw = state[field].reshape(-1).view(np.uint8)
        raw[data.draw(st.integers(0, raw.size - 1))] = data.draw(st.integers(0, 255))
    else:
        state[field] = data.draw(strangers)
    restored, message = object.__new__(type(whole)), None
    try:
        restored.__setstate__(state)
    except (TypeError, ValueError) as error:
        message = str(error)
    if message is not None:
        assert message.startswith(type(whole).__name__)
        return
    with contextlib.suppress(TypeError):  # Arithmetic does not take every type that is stored.
        np.testing.assert_array_equal(use(restored), use(pickle.loads(pickle.dumps(restored))))
