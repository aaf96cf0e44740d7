"""The call that each library's arrays go through."""

import numpy as np

import oarlock as ol

X = np.random.default_rng(0).random((70, 16), np.float32)
PATTERN = ol.Pattern.window(70, 9)


def attend(x):
    return ol.sparse_attention(x, x, x, PATTERN)
