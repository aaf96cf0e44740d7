"""The names that pickles hold, which must not depend on how the package is divided."""

import inspect
import sys

from oarlock._ops.cholesky import CholeskyResults
from oarlock._ops.determinant import SlogdetResults
from oarlock._ops.inverse import InverseResults
from oarlock._ops.solve import SolveResults

# Pickles of format 1 name functions, a pattern's makers and `InverseResults` by these modules.
_IN_FORMAT_1 = "attention devices elementwise inverse linear packed_weight pattern sparse"


def settle(public: list[str]) -> None:
    package = sys.modules["oarlock"]
    results = CholeskyResults, InverseResults, SlogdetResults, SolveResults
    vars(package).update({named.__name__: named for named in results})
    values = [getattr(package, name) for name in public]
    makers = [maker for _, maker in inspect.getmembers(package.Pattern)]
    for named in (*results, *filter(inspect.isfunction, [*values, *makers])):
        named.__module__ = "oarlock"
    for name in _IN_FORMAT_1.split():
        sys.modules[f"oarlock._{name}"] = package
