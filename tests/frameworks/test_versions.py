"""A library that is too old gets one clear message, before anything else fails."""

import re

import pytest

from conftest import ROOT
from oarlock._libraries.versions import OLDEST

# So little of a library that any other use of it would fail with another error.
STAND_IN = """
import sys, types, oarlock as ol
library = sys.modules[{module!r}] = types.ModuleType({module!r})
library.__version__ = {version!r}
x = type("Tensor", (), {{"__module__": {module!r}, "shape": (1, 1)}})()
try:
    {use}
except ImportError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("module", "version", "use"),
    [
        ("torch", "2.6.0+cpu", "ol.inverse(x)"),
        ("torch", "2.9.1", "ol.add(x, 1)"),
        ("torch", "2.6.0", "import oarlock.torch"),
        ("torch", "2.6.0", "import oarlock.distributed"),
        ("jax", "0.9.2", "ol.inverse(x)"),
        ("paddle", "3.2.2", "ol.inverse(x)"),
        ("transformers", "4.57.1", "import oarlock.transformers"),
    ],
)
def test_the_message_has_the_version_found_and_the_one_needed(python, module, version, use):
    title, needed = OLDEST[module]
    message = python(STAND_IN.format(module=module, version=version, use=use))
    assert message == f"oarlock: {title} is version {version}, but must be {needed} or later\n"


@pytest.mark.parametrize("module", OLDEST)
def test_the_oldest_version_is_the_one_that_is_tested_and_stated(module):
    title, needed = OLDEST[module]
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    assert re.search(rf'"({module})+=={re.escape(needed)}\.0"', project)
    assert f"| {title} | {needed}" in (ROOT / "docs/platforms.md").read_text(encoding="utf-8")
