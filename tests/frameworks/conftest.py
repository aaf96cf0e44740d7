import dataclasses
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

import oarlock as ol
from cases import CASES

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True, scope="session")
def _keep_builds_out_of_the_users_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OARLOCK_EXTENSIONS_DIR", str(tmp_path_factory.mktemp("extensions")))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(scope="session")
def ops():
    return ol.extension.load(
        "features", [ROOT / "tests/extensions/features.cc"], extra_cxx_cflags=["-O0"]
    )


@pytest.fixture(scope="session")
def contracts():
    return ol.extension.load(
        "contracts", [ROOT / "tests/extensions/contracts.cc"], extra_cxx_cflags=["-O0"]
    )


@pytest.fixture(scope="session")
def leaky_relu():
    return ol.extension.load("mine", [ROOT / "examples/custom_op/leaky_relu.cc"]).leaky_relu


@pytest.fixture(params=CASES)
def case(request, ops, contracts, leaky_relu):
    """With the extensions' operators already given to its function."""
    own = CASES[request.param]
    loaded = SimpleNamespace(**(vars(ops) | vars(contracts)), leaky_relu=leaky_relu)
    return dataclasses.replace(own, function=lambda *arrays: own.function(loaded, *arrays))


@pytest.fixture
def python():
    def run(code, **variables):
        command = [sys.executable, "-c", textwrap.dedent(code)]
        environment = os.environ | variables
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
