"""Users' own kernels, on the emulator's two devices."""

import ctypes
import os

import numpy as np
import pytest

import oarlock as ol

SOURCE = """
#include <oarlock/extension.h>
using namespace oarlock::extension;

static void check(const Call& call) {
  const auto current = reinterpret_cast<int (*)()>(call.attribute<int64_t>("current"));
  const auto compare = [&](int64_t, int64_t) {
    if (current() != call.device().index) fail("it would launch on device ", current());
  };
  compare(0, 0);
  call.parallel_for(100000, 1, compare);
  if (call.attribute<bool>("fails")) fail("the test asked for it");
}

OARLOCK_EXTENSION(ops) {
  ops.define("check").input("x", "N").attribute<int64_t>("current").attribute("fails", false)
      .output("y", "N").kernel<double>(kCuda, check).kernel<double>(kHip, check);
}
"""


@pytest.mark.usefixtures("emulator")
def test_a_kernel_and_its_tasks_run_with_their_arrays_device_current(device, tmp_path):
    current = ctypes.CDLL(os.environ["OARLOCK_TEST_GPU"]).emulator_current_device
    address = ctypes.cast(current, ctypes.c_void_p).value
    ops = ol.extension.load_inline(
        "mine", SOURCE, extra_cxx_cflags=["-O0"], build_directory=tmp_path
    )
    x = ol.to_device(np.ones(2), f"{device}:1")
    assert (ops.check(x, address).device, current()) == (f"{device}:1", 0)
    with pytest.raises(ValueError, match="the test asked for it"):
        ops.check(x, address, fails=True)
    assert current() == 0
