"""Measuring what a backward pass adds to a fresh process's peak of memory."""

import textwrap

# `step(trains_bias)` runs attention forward and backward on q, a bias and a pattern.
_PROGRAM = """
import re, numpy as np, oarlock as ol
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
pattern = ol.Pattern.causal(2048)
q, bias = np.ones((16, 2048, 4), "float32"), np.ones((16, pattern.nnz), "float32")
size = bias.nbytes
{step}
for trains_bias in (False, True):
    open("/proc/self/clear_refs", "w").write("5")
    before = peak()
    step(trains_bias)
    print((peak() - before) / size)
"""


def assert_a_constant_bias_costs_no_gradient(python, step):
    constant, trained = map(float, python(_PROGRAM.format(step=textwrap.dedent(step))).split())
    assert constant < 0.5 < trained, (constant, trained)
