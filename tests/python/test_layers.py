"""The rules of docs/architecture.md, held against the sources."""

import ast
import graphlib
import re

import oarlock as ol
from oarlock._calls.definitions import BUILTINS
from sources import ROOT

PACKAGE = ROOT / "python/oarlock"
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(path.read_text(encoding="utf-8"))
    )
    for path in PACKAGE.rglob("*.py")
}


def imported_by(tree):
    """Within functions too. The package itself is left out, as every module lies under it."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                names.add(inner if inner in MODULES else node.module)
    return names & MODULES.keys() - {"oarlock"}


def test_imports_make_no_circle():
    graph = {name: imported_by(tree) for name, tree in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_includes_point_down_the_layers():
    layers = ["base", "core", "ops", "backends", "check", "plugins", "python"]
    for rank, layer in enumerate(layers):
        for path in (ROOT / "src" / layer).rglob("*.[ch]*"):
            included = re.findall(r'#include "(\w+)/', path.read_text(encoding="utf-8"))
            assert set(included).isdisjoint(layers[rank + 1 :]), path


def test_no_bridge_names_an_operator_or_an_operand():
    names = {x for own in BUILTINS for x in (own.name, *own.names, *own.output_names)}
    assert {"linear", "grad", "seed", "dbias"} < names
    for module, tree in MODULES.items():
        if module.startswith(("oarlock._frameworks", "oarlock._calls")):
            texts = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
            assert texts & names == set(), module


def test_one_module_has_all_of_pytorchs_private_names():
    users = set()
    for module, tree in MODULES.items():
        paths = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                paths += [f"{getattr(node, 'module', '')}.{x.name}".lstrip(".") for x in node.names]
        if any(re.match(r"torch(\.\w+)*\._[a-zA-Z]", path) for path in paths):
            users.add(module)
    assert users == {"oarlock._libraries.torch_private"}


def test_the_package_offers_every_operator():
    assert {definition.name for definition in BUILTINS} <= set(ol.__all__)


def test_the_main_header_includes_every_other():
    folder = ROOT / "include/oarlock"
    included = re.findall(r'"oarlock/(.*)"', (folder / "oarlock.h").read_text())
    others = {path.name for path in folder.glob("*.h")} - set(included)
    assert others == {"abi.h", "dtype.h", "export.h", "extension.h", "oarlock.h"}
