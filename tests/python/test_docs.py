import ast
import doctest
import importlib.resources
import inspect
import re

import numpy as np
import pytest
from matplotlib import pyplot

import draw_patterns
import needs
import oarlock as ol
from manual import FRAMEWORK_PAGES, PAGES, blocks
from oarlock import _core
from sources import ROOT, write

NEEDS = {"devices.md": needs.opencl, "extensions.md": lambda: needs.gpu_toolkit("cuda")}
BUILT = ".cc", ".cu", ".h", ".py", ".txt"


def without_blocks(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them: a heading's text without punctuation, and a number if it repeats."""
    found = []
    for heading in re.findall(r"(?m)^#{1,6} +(.*?)[ #]*$", without_blocks(page)):
        text = re.sub(r"\]\([^)]*\)", "", heading).lower()
        found.append(re.sub(r"[^\w -]", "", text).replace(" ", "-"))
    return {f"{name}-{n}" if n else name for name in found for n in range(found.count(name))}


def broken_links(page):
    def is_broken(target):
        file, has_section, section = target.partition("#")
        path = page.parent / file if file else page
        return not path.exists() or (has_section and section not in anchors(path))

    prose = re.sub(r"(?s)`.*?`", "", without_blocks(page))
    targets = re.findall(r"(?m)(?:\]\(|^\[[^]]+\]: +)(?!http)([^)\s]+)", prose)
    return list(filter(is_broken, targets))


def run_doctest(text, name, namespace):
    example = doctest.DocTestParser().get_doctest(text, namespace, name, None, 0)
    results = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(example)
    pyplot.close("all")
    assert results.failed == 0
    return results.attempted


@pytest.fixture(autouse=True)
def _run_from_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


PUBLIC = {
    name: getattr(module, name)
    for module in (ol, ol.extension)
    for name in module.__all__
    if not name.endswith(("Error", "extension"))
} | {
    f"{kind.__name__}.{name}" if name in ol.__all__ else name: getattr(kind, name)
    for kind in (ol.Pattern, ol.PackedWeight, ol.Csr)
    for name in dir(kind)
    if not name.startswith("_") and callable(getattr(kind, name))
}


def marked(value, name, compiles):
    return pytest.param(value, id=name, marks=[pytest.mark.needs_tools] if compiles else [])


@pytest.mark.parametrize("name", [marked(x, x, x in ol.extension.__all__) for x in PUBLIC])
def test_each_public_function_has_an_example_that_holds(name):
    assert run_doctest(PUBLIC[name].__doc__, name, {"np": np, "ol": ol}) > 0


@pytest.mark.parametrize("page", [marked(x, x.name, x.name in NEEDS) for x in PAGES])
def test_a_pages_examples_run(page):
    if page.name in NEEDS:
        NEEDS[page.name]()
    namespace = {}
    for code in blocks(page, "python"):
        exec(code, namespace)
    # The tests that have the frameworks, or a GPU, run the others.
    if page not in FRAMEWORK_PAGES and page.name != "gpu.md":
        run_doctest("\n".join(blocks(page, "pycon")), page.name, namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_other_code_is_from_real_files(page):
    # Other tests build and run these files.
    paths = [*ROOT.glob("examples/*/**/*.*"), *ROOT.glob("tests/extensions/*")]
    built = "".join(path.read_text(encoding="utf-8") for path in paths if path.suffix in BUILT)
    for code in blocks(page, "(?:cpp|cuda|cmake|py)"):
        assert " ".join(code.split()) in " ".join(built.split())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files_and_sections(page):
    assert broken_links(page) == []


def test_links_to_missing_files_and_sections_are_found(tmp_path):
    headings = "# A page", "## What's `new_one`, in [C++](a.md)?", "## Twice", "### Twice"
    write(tmp_path / "b.md", "\n".join([*headings, "```sh", "# A comment", "```"]))
    good = "b.md", "#own", "b.md#a-page", "b.md#whats-new_one-in-c", "b.md#twice-1"
    bad = "c.md", "c.md#own", "#a-page", "b.md#own", "b.md#twice-2", "b.md#a-comment"
    links = [f"[text]({target})" for target in (*good, *bad)]
    page = write(tmp_path / "a.md", "\n".join(["# Own", *links, "[name]: b.md#gone"]))
    assert broken_links(page) == [*bad, "b.md#gone"]


def test_the_picture_of_patterns_shows_each_way_to_make_one(tmp_path):
    makers = {
        name
        for name, own in vars(ol.Pattern).items()
        if isinstance(own, classmethod | staticmethod)
    }
    assert {name for name in makers if name[0] != "_"} - draw_patterns.patterns().keys() == {
        "stack"
    }
    draw_patterns.main([str(tmp_path / "patterns.png")])
    assert pyplot.imread(tmp_path / "patterns.png").std() > 0


def test_the_reference_names_all_that_is_public_with_its_true_arguments():
    text = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert {x.rpartition(".")[2] for x in PUBLIC} - set(re.findall(r"[`.](\w+)[`(]", text)) == set()
    headers = {path.name for path in ROOT.glob("include/oarlock/*.h")} - {"export.h"}
    assert headers - set(re.findall(r"oarlock/(\w+\.h)", text)) == set()
    for name, arguments in re.findall(r"`(?:\w+\.)?(\w+)\(([^`]*)\)`", text):
        parameters = inspect.signature(PUBLIC[name]).parameters.values()
        bare = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
        assert str(inspect.Signature(bare)) == f"({arguments})".replace('"', "'"), name


def test_the_installed_stubs_name_all_that_the_extension_has():
    package = importlib.resources.files("oarlock")
    assert (package / "py.typed").is_file()
    nodes = ast.walk(ast.parse((package / "_core.pyi").read_text()))
    declared = {
        node.target.id if isinstance(node, ast.AnnAssign) else node.name
        for node in nodes
        if isinstance(node, ast.AnnAssign | ast.ClassDef | ast.FunctionDef)
    }
    names = (
        *dir(_core),
        *dir(_core.Pattern),
        *dir(_core.PackedWeight),
        *dir(_core.Array),
        *dir(_core.Operator),
        *dir(_core.Trace),
        *dir(_core.Formula),
    )
    assert {name for name in declared ^ set(names) if name[0] != "_"} == set()
